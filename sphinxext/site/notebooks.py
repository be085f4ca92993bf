"""Replaces Sphinx-Gallery's downloads, which hold raw rST, with ones that stand alone.

A notebook's text is the finished page's HTML, turned into Markdown.
"""

import re
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from sphinx.application import Sphinx

from sphinxext import cells, opening
from sphinxext.site import install, labels, lesson, plain, scripts
from sphinxext.site.addresses import Addresses

_CELL = re.compile(r"<!--cell (\d+)-->.*?<!--/cell-->", re.S)
_ONLY_FOR_THE_PAGE = ".provenance, .opening > :nth-child(n + 7)"
_HOW_TO_FOLLOW = (
    "The cells build on each other, so run them all, in order. The collapsed ones hold set-up, "
    "checks and plotting code."
)
_IN_A_TERMINAL = (
    " `terminal` writes the files and types the commands in a temporary folder. To go back a step, "
    "start again from the first cell."
)
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
_bodies: dict[str, str] = {}


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", _keep_body, priority=600)
    app.connect("build-finished", _write)


def _keep_body(app: Sphinx, page: str, _: str, context: dict[str, Any], doctree: Any) -> None:
    if page.startswith("course/") and lesson.script_of(page).exists():
        _bodies[page] = context["body"]


def _write(app: Sphinx, error: Exception | None) -> None:
    titles = {name: title.astext() for name, title in app.env.titles.items()}
    for page, body in () if error else _bodies.items():
        script, notebook, archive = (
            Path(app.outdir, "_downloads", app.env.dlfiles[Path(f"{page}.{suffix}")][1])
            for suffix in ("py", "ipynb", "zip")
        )
        script.write_text(scripts.make(lesson.script_of(page), titles, app.config.addresses))
        nbformat.write(make(page, body, app.config.addresses), notebook)
        with zipfile.ZipFile(archive, "w") as both:
            for file in (script, notebook):
                both.write(file, file.name)


def make(page: str, body: str, addresses: Addresses) -> nbformat.NotebookNode:
    script = cells.read(lesson.script_of(page))
    first, *pieces = _CELL.split(body)
    how = _HOW_TO_FOLLOW + _IN_A_TERMINAL * any(cell.steps for cell in script)
    result = [new_markdown_cell(f"{_markdown(first, page, addresses)}\n\n{how}")]
    if any(addresses.values()):
        needs = opening.read(script[0].source).needs
        result.append(new_code_cell(install.notebook_cell(needs, addresses)))
    for number, markup in zip(pieces[::2], pieces[1::2], strict=True):
        result.append(_code_cell(script[int(number)]))
        if text := _markdown(markup, page, addresses):
            result.append(new_markdown_cell(text))
    for number, cell in enumerate(result):
        cell["id"] = f"cell-{number}"  # not random, so that a second build gives the same file
    return new_notebook(cells=result, metadata={"kernelspec": _KERNEL})


def _code_cell(cell: cells.Cell) -> nbformat.NotebookNode:
    if cell.kind in ("setup", "hidden"):
        title = cell.title or ("Figure" if "plt.show()" in cell.source else "Set-up and checks")
        # Jupyter and Colab each have their own way to collapse a cell.
        metadata = {"jupyter": {"source_hidden": True}, "cellView": "form", "tags": [cell.kind]}
        return new_code_cell(f"# @title {title}\n{cell.source}", metadata=metadata)
    warning = f"# {labels.WRONG}\n" * cell.is_wrong
    tags = [cell.kind] + ["terminal"] * bool(cell.steps)
    return new_code_cell(warning + cell.source, metadata={"tags": tags})


def _markdown(markup: str, page: str, addresses: Addresses) -> str:
    soup = plain.parse(markup)
    for element in soup.select(_ONLY_FOR_THE_PAGE):
        element.decompose()
    for link in soup.select("a[href]"):
        if urlsplit(address := str(link["href"])).scheme:
            continue
        if addresses["site"]:
            link["href"] = addresses["site"] + urljoin(f"{page}.html", address)
        else:  # from a downloaded file it would lead nowhere
            link.unwrap()
    return plain.markdown(soup)
