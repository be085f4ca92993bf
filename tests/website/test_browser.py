"""The built site, served on loopback and read in Chromium."""

import functools
import http.server
import io
import shutil
import threading
from urllib.parse import unquote, urldefrag, urlparse

import pytest
from PIL import Image, ImageStat

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH"),
]

SURVEY = """() => ({
    links: [...document.querySelectorAll('a[href]')].map(a => a.href),
    ids: [...document.querySelectorAll('[id]')].map(e => e.id),
    images: [...document.images].map(i => [i.src, i.alt, i.naturalWidth]),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    copy_buttons: document.querySelectorAll('.copybtn').length,
})"""


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def origin(html):
    handler = functools.partial(QuietHandler, directory=html)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture(scope="module")
def pages(html, origin, browser):
    """What each page holds and does, at phone width."""
    tab, errors, foreign, found = (
        browser.new_page(viewport={"width": 360, "height": 740}),
        [],
        [],
        {},
    )
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(str(error)))
    # A request to another host is noted, and never sent.
    tab.route(
        lambda url: not url.startswith(origin),
        lambda route: foreign.append(route.request.url) or route.abort(),
    )
    for file in sorted(html.rglob("*.html")):
        name = file.relative_to(html).as_posix()
        if not name.startswith("_"):
            tab.goto(origin + name)
            found[name] = tab.evaluate(SURVEY) | {"errors": errors[:], "foreign": foreign[:]}
            errors.clear()
            foreign.clear()
    assert len(found) > 30
    return found


@pytest.mark.parametrize("fault", ["errors", "foreign", "overflow"])
def test_no_console_error_foreign_request_or_sideways_scrolling(pages, fault):
    assert {name: page[fault] for name, page in pages.items() if page[fault]} == {}


def test_links_and_downloads_resolve(pages, html, origin):
    broken = set()
    for name, page in pages.items():
        for link in filter(lambda link: link.startswith(origin), page["links"]):
            address, anchor = urldefrag(link)
            target = unquote(urlparse(address).path).lstrip("/")
            if not (html / target).is_file() or (
                anchor and unquote(anchor) not in pages[target]["ids"]
            ):
                broken.add((name, link))
    assert broken == set()


def test_each_tutorial_has_downloads_and_copy_buttons(pages):
    for name, page in pages.items():
        if name.startswith("course/") and not name.endswith("index.html"):
            assert {".py", "ynb"} <= {link[-3:] for link in page["links"] if "_downloads" in link}
            assert page["copy_buttons"], name


def test_images_load_and_have_alt_text(pages):
    for name, page in pages.items():
        for source, alt, width in page["images"]:
            assert width, source
            # A gallery card's picture stands beside its title, and is rightly silent.
            assert len(alt) > 20 or source.endswith("_thumb.png"), (name, source)


def test_search_finds_an_error_message(origin, browser):
    tab = browser.new_page()
    tab.goto(origin + "index.html")
    tab.fill("input.sidebar-search", "libc10.so: cannot open shared object file")
    tab.keyboard.press("Enter")
    result = tab.locator("ul.search a[href*='troubleshooting']").first
    result.wait_for()
    assert result.inner_text()


def test_plots_are_readable_in_dark_mode(origin, browser):
    tab = browser.new_page(color_scheme="dark")
    tab.goto(origin + "course/cpp/fast_cpu_kernel.html")

    def brightness(selector):
        shot = Image.open(io.BytesIO(tab.locator(selector).first.screenshot())).convert("L")
        return ImageStat.Stat(shot).median[0], shot.getextrema()[0]

    assert brightness("h1")[0] < 60, "the page is not dark"
    paper, ink = brightness("img.sphx-glr-single-img")
    assert paper - ink > 180
