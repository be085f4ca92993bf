"""What every page of the built site does in a browser, on a phone and on a laptop."""

import io
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlparse

import pytest
from PIL import Image, ImageStat

from scripts.sources import ROOT
from sphinxext import cells
from sphinxext.native import excerpt

pytestmark = pytest.mark.slow

SURVEY = """() => ({
    links: [...document.querySelectorAll('a[href]')].map(a => a.href),
    ids: [...document.querySelectorAll('[id]')].map(e => e.id),
    images: [...document.images].map(i => [i.src, i.alt, i.naturalWidth]),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    copy_buttons: document.querySelectorAll('.copybtn').length,
    copyable_mistakes: document.querySelectorAll('.mistake .copybtn').length,
    closed_figures: [...document.querySelectorAll('article img.sphx-glr-single-img')]
        .filter(image => !image.closest('a[href$=".png"]')).map(image => image.src),
    wrong_hints: [...document.querySelectorAll('article .table-wrapper')]
        .filter(box => box.previousSibling.hidden == box.scrollWidth > box.clientWidth + 1).length,
    hints: document.querySelectorAll('.scroll-hint:not([hidden])').length,
})"""
CUT = """() => {
    document.querySelectorAll('details').forEach(box => box.open = true);
    return [...document.querySelectorAll('article pre')]
        .filter(e => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight + 1)
        .map(e => e.innerText.slice(0, 80));
}"""
NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def pages(html, origin, browser):
    """What each page holds and does, at phone width, and which code is cut on a laptop."""
    tab, errors, foreign, found = browser.new_page(), [], [], {}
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
            tab.set_viewport_size({"width": 360, "height": 740})
            tab.goto(origin + name)
            tab.evaluate(NEXT_FRAME)
            found[name] = tab.evaluate(SURVEY) | {"errors": errors[:], "foreign": foreign[:]}
            tab.set_viewport_size({"width": 1385, "height": 900})  # 1400, less a scroll bar
            found[name]["cut"] = tab.evaluate(CUT)
            found[name]["overflow"] += tab.evaluate(SURVEY)["overflow"]
            errors.clear()
            foreign.clear()
    assert len(found) > 30
    return found


@pytest.mark.parametrize(
    "fault",
    ["errors", "foreign", "overflow", "cut", "copyable_mistakes", "closed_figures", "wrong_hints"],
)
def test_no_page_has_the_fault(pages, fault):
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
            assert len(alt) > 20 or source.endswith(("_thumb.png", "_thumb.svg")), (name, source)


def test_a_wide_table_says_that_it_scrolls(pages):
    assert pages["docs/choosing.html"]["hints"]


def test_every_released_page_keeps_its_address(pages):
    released = Path(__file__).with_name("addresses.txt").read_text().split()
    assert released and sorted(set(released) - pages.keys()) == []


def test_a_caption_leads_to_those_lines_of_the_whole_file(origin, browser):
    tab, path = browser.new_page(), "extension_cpp/csrc/cuda/rms_norm.cu"
    tab.goto(origin + "course/cpp/cuda_kernel.html")
    tab.click(f".code-block-caption a[href$='{path}.html#launcher']")
    marked = tab.locator(":target")
    assert marked.text_content().split() == excerpt(path, "launcher").split()
    tab.wait_for_function("document.querySelector(':target').getBoundingClientRect().y < 300")
    assert tab.locator("article pre").text_content() == (ROOT / path).read_text()


def test_a_link_in_code_looks_like_one_and_is_not_copied(origin, browser):
    tab = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    tab.goto(origin + "course/python/autograd.html")
    link = tab.locator(".finished pre a", has_text="torch.library.custom_op").first
    assert link.get_attribute("href").endswith("/library.html#torch.library.custom_op")
    assert link.evaluate("a => getComputedStyle(a).textDecorationLine") == "underline"
    tab.click(".finished .copybtn")
    page = cells.read(ROOT / "tutorials/python/autograd.py")
    (finished,) = (cell.source for cell in page if cell.kind == "finished")
    assert tab.evaluate("navigator.clipboard.readText()") == finished


def test_search_still_finds_pages(search):
    assert "course/python/vmap.html" in search("batching vmap").first.get_attribute("href")


@pytest.mark.parametrize(
    ("words", "page"),
    [("cheat sheet", "docs/cheat_sheet.html"), ("backward", "course/python/autograd.html")],
)
def test_a_topic_finds_its_page_first(search, words, page):
    assert search(words).first.get_attribute("href").startswith(page)


@pytest.mark.parametrize("width", [360, 1385])
def test_a_link_to_a_heading_beneath_tables_lands_on_it(origin, browser, width):
    tab = browser.new_page(viewport={"width": width, "height": 800})
    tab.goto(origin + "docs/audit.html#derivatives")
    tops = [None]
    while len(tops) < 3 or tops[-1] != tops[-2]:  # until the smooth scrolling has ended
        tab.wait_for_timeout(300)
        tops.append(tab.locator("#derivatives").bounding_box()["y"])
    assert -1 < tops[-1] < 150


def test_the_support_table_keeps_its_names_when_scrolled(origin, browser):
    tab = browser.new_page(viewport={"width": 360, "height": 600})
    tab.goto(origin + "docs/support.html")
    box = tab.locator(".table-wrapper").first
    box.evaluate("box => box.scrollTo(300, 300)")
    assert box.evaluate("box => [box.scrollLeft, box.scrollTop]") == [300, 300]
    assert abs(box.locator("th").last.bounding_box()["y"] - box.bounding_box()["y"]) < 3
    assert abs(box.locator("td").first.bounding_box()["x"] - box.bounding_box()["x"]) < 3


def test_a_source_page_links_to_the_headers_that_it_includes(pages):
    links = pages["source/extension_cpp/csrc/cuda/rms_norm.cu.html"]["links"]
    assert any(link.endswith("source/extension_cpp/csrc/layout.h.html") for link in links)


def test_a_function_of_several_templates_links_only_to_the_one_that_is_meant(pages):
    def linked(page):
        return {urldefrag(a)[1] for a in pages[page]["links"] if a.endswith(".ops.mymuladd")}

    assert linked("docs/extension_triton.html") == {"extension_triton.ops.mymuladd"}
    assert linked("docs/support.html") == linked("docs/benchmarks.html") == set()


def test_an_unknown_error_leads_to_troubleshooting(search):
    assert search("KeyError: 'zebra'").all_inner_texts() == ["Troubleshooting"]


def test_plots_are_readable_in_dark_mode(origin, browser):
    tab = browser.new_page(color_scheme="dark")
    tab.goto(origin + "course/cpp/fast_cpu_kernel.html")

    def brightness(selector):
        shot = Image.open(io.BytesIO(tab.locator(selector).first.screenshot())).convert("L")
        return ImageStat.Stat(shot).median[0], shot.getextrema()[0]

    assert brightness("h1")[0] < 60, "the page is not dark"
    paper, ink = brightness("img.sphx-glr-single-img")
    assert paper - ink > 180
