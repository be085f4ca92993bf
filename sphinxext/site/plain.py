"""Writes a Markdown copy of each page beside it, and llms.txt, which lists them."""

import re
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from docutils import nodes
from markdownify import MarkdownConverter
from sphinx.application import Sphinx

_ONLY_FOR_THE_PAGE = ".headerlink, .sphx-glr-footer, .sphx-glr-download-link-note"


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", _write_copy, priority=600)
    app.connect("build-finished", _write_list)


def parse(markup: str) -> BeautifulSoup:
    """Return a page's HTML without what Markdown cannot show."""
    soup = BeautifulSoup(markup, "html.parser")
    for element in soup.select(_ONLY_FOR_THE_PAGE):
        element.decompose()
    for picture in soup.select(".picture svg"):
        picture.replace_with(f"Picture: {picture['aria-label']}")
    for link in soup.select("pre a"):
        link.unwrap()
    for term in soup.select("dt"):  # Jupyter's Markdown has no definition lists
        term.name = "strong"
        term.wrap(soup.new_tag("p"))
    for element in soup.select("dl, dd"):
        element.name = "div"
    return soup


class _Converter(MarkdownConverter):
    """A hint or an answer stays folded."""

    def convert_details(self, element: Any, text: str, **_: Any) -> str:
        is_folded = "folded" in element.get("class", ())
        return f"\n\n<details>{text.strip()}\n\n</details>\n\n" if is_folded else text

    def convert_summary(self, element: Any, text: str, **_: Any) -> str:
        is_folded = "folded" in element.parent.get("class", ())
        return f"<summary>{text}</summary>\n\n" if is_folded else text


def markdown(soup: BeautifulSoup) -> str:
    converter = _Converter(heading_style="ATX", code_language_callback=_language)
    return converter.convert_soup(soup).strip()


def _language(pre: Any) -> str:
    classes = " ".join(pre.parent.parent.get("class", ()))
    return "".join(re.findall(r"highlight-(\w+)", classes)).replace("cuda", "cpp")


def _write_copy(app: Sphinx, page: str, _: str, context: dict[str, Any], doctree: Any) -> None:
    if doctree is not None:
        (path := Path(app.outdir, f"{page}.md")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(markdown(parse(context["body"])) + "\n")


def _write_list(app: Sphinx, error: Exception | None) -> None:
    if error:
        return
    promise = next(app.env.get_doctree("index").findall(nodes.paragraph), nodes.Text("")).astext()
    lines = [f"# {app.config.project}", "", f"> {promise}", "", "## Pages", ""]
    for page in app.env.collect_relations():  # in the order of the sidebar
        lines.append(
            f"- [{app.env.titles[page].astext()}]({app.config.addresses['site']}{page}.md)"
        )
    Path(app.outdir, "llms.txt").write_text("\n".join(lines) + "\n")
