"""The built site, served on loopback and read in Chromium."""

import functools
import http.server
import shutil
import threading

import pytest

from scripts.sources import ROOT

# That suite sets TRITON_INTERPRET for its whole process, so it runs only when it is named.
collect_ignore = ["examples"]


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def parse_request(self):
        if len(self.raw_requestline) > 8000:  # the usual limit of a web server
            self.requestline, self.request_version, self.command = "", "", ""
            return self.send_error(414)
        return super().parse_request()


@pytest.fixture(scope="session")
def html():
    if not (ROOT / "_build" / "html.ok").exists():
        pytest.skip("the site is not built: run `make html`")
    return ROOT / "_build" / "html"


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

    names = ["chromium", "chromium-browser", "google-chrome"]
    if not (chromium := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture(scope="module")
def search(origin, browser):
    """Paste a text into the search box, and return the links to the results."""
    tab = browser.new_page()

    def results(text):
        tab.goto(origin + "genindex.html")
        tab.fill("input.sidebar-search", text)
        with tab.expect_event("load"):
            tab.keyboard.press("Enter")
        tab.locator("p.search-summary", has_text="search").wait_for()
        return tab.locator("ul.search > li > a")

    return results
