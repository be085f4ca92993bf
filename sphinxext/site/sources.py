"""Shows excerpts of the project's files, and gives each such file a page of its own."""

import html
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pygments
from docutils import nodes
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.docutils import ReferenceRole, SphinxDirective

from scripts.sources import ROOT, TEMPLATES
from sphinxext import native
from sphinxext.site import downloads


def setup(app: Sphinx) -> None:
    app.add_directive("native", NativeDirective)
    app.add_role("source", SourceRole())
    app.connect("html-collect-pages", _pages)


def page_of(path: str) -> str:
    return "source/" + re.sub(r"(^|/)\.", r"\1dot-", path)  # hosts leave out hidden folders


def _link(env: BuildEnvironment, path: str, marker: str | None, text: nodes.Node) -> nodes.Node:
    env.note_dependency(str(ROOT / path))
    env.metadata[env.docname].setdefault("sources", []).append(path)
    address = f"{'../' * env.docname.count('/')}{page_of(path)}.html"
    return nodes.reference("", "", text, refuri=f"{address}#{marker}" if marker else address)


class NativeDirective(SphinxDirective):
    """`native:: PATH MARKER` shows an excerpt, or without a marker the whole file."""

    required_arguments = 1
    optional_arguments = 1

    def run(self) -> list[nodes.Node]:
        path, marker = [*self.arguments, None][:2]
        assert path is not None
        try:
            code, numbers = native.excerpt(path, marker), native.line_numbers(path, marker)
        except ValueError as error:
            self.env.note_reread()
            raise self.error(str(error)) from error
        title = path
        if marker:
            first, last = numbers[0], numbers[-1]
            title += f", line {first}" if first == last else f", lines {first} to {last}"
        caption = nodes.caption("", "", _link(self.env, path, marker, nodes.Text(title)))
        block = nodes.literal_block(code, code, language=native.language(path), force=True)
        wrapper = nodes.container(
            "", caption, block, literal_block=True, classes=["literal-block-wrapper"]
        )
        self.state.document.note_implicit_target(wrapper)
        return [wrapper]


class SourceRole(ReferenceRole):
    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        if not (ROOT / self.target).is_file():
            text = f"{self.target} does not exist"
            return [], [self.inliner.reporter.error(text, line=self.lineno)]
        title = nodes.Text(self.title) if self.has_explicit_title else nodes.literal("", self.title)
        return [_link(self.env, self.target, None, title)], []


def _pages(app: Sphinx) -> Iterator[tuple[str, dict[str, Any], str]]:
    paths = {path for page in app.env.metadata.values() for path in page.get("sources", ())}
    waiting = list(paths)
    while waiting:  # and the headers that those include
        waiting += (headers := set(_headers(waiting.pop()).values()) - paths)
        paths |= headers
    for path in sorted(paths):
        root, copy = "../" * page_of(path).count("/"), f"{downloads.FOLDER}/{page_of(path)}"
        Path(app.outdir, copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / path, Path(app.outdir, copy))
        about = f'<a href="{root}{copy}" download>Download this file</a>.'
        if (folder := path.partition("/")[0]) in TEMPLATES:
            about += f' It is part of <a href="{root}docs/{folder}.html">the {folder} template</a>.'
        body = f"<h1>{html.escape(path)}</h1><p>{about}</p>"
        body += f'<div class="source"><div class="highlight"><pre>{_code(path)}</pre></div></div>'
        yield page_of(path), {"title": path, "body": body}, "page.html"


def _headers(path: str) -> dict[str, str]:
    """The project's files that this one includes, by the names that it gives them."""
    file = ROOT / path
    folders = [file.parent, *(folder for folder in file.parents if folder.name == "csrc")]
    return {
        name: (folder / name).resolve().relative_to(ROOT).as_posix()
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.M)
        for folder in reversed(folders)
        if (folder / name).is_file()
    }


def _code(path: str) -> str:
    """Return the highlighted lines. Each excerpt's are in an element with its marker as the id."""
    text = (ROOT / path).read_text()
    lexer = get_lexer_by_name(native.language(path), stripnl=False)
    markup = pygments.highlight(text, lexer, HtmlFormatter(nowrap=True))
    for name, header in _headers(path).items():
        address = f"{'../' * page_of(path).count('/')}{page_of(header)}.html"
        pattern = f'<span class="cpf">(&quot;|"){re.escape(name)}\\1</span>'
        markup = re.sub(pattern, rf'<a class="name" href="{address}">\g<0></a>', markup)
    lines = markup.splitlines()
    result = ""
    for line, marker in zip(lines, native.markers(text.splitlines()), strict=True):
        line = f'<span class="line">{line}\n</span>'
        if marker and marker.startswith("/"):
            line = f"</span>{line}"
        elif marker:
            line += f'<span class="excerpt" id="{marker}">'
        result += line
    return result
