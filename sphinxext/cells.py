"""Splits a tutorial into cells, and works out which lines of each the reader sees.

docs/writing.md describes the kinds of cell.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from sphinx_gallery.py_source_parser import remove_config_comments, split_code_and_text_blocks

from sphinxext import steps
from sphinxext.steps import Commands, File

KINDS = ("lesson", "setup", "hidden", "test", "finished")
_HEADER = re.compile(r"# ?%% *(\w*):? *(.*)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Cell:
    kind: str
    """One of KINDS, or "text"."""
    source: str
    line: int
    title: str = ""
    steps: tuple[File | Commands, ...] = ()
    """The files and commands that the page shows in place of the cell's Python."""

    @cached_property
    def shown(self) -> str:
        """The Python that the page shows."""
        if self.kind in ("hidden", "text") or self.steps:
            return ""
        if self.kind in ("finished", "setup"):
            return self.source
        lines: dict[int, str] = dict(enumerate(self.source.splitlines(), 1))
        _hide_checks(ast.parse(self.source).body, lines, self.kind == "lesson", is_top=True)
        text = "\n".join(lines.values())
        return re.sub(r"\n{4,}", "\n\n\n", text).strip("\n")

    @property
    def is_wrong(self) -> bool:
        return "WRONG:" in self.shown

    @property
    def fails(self) -> bool:
        """Whether the page shows a call that is meant to raise."""
        statements = _statements(ast.parse(self.source).body) if self.shown else ()
        return self.kind != "setup" and any(map(is_expected_failure, statements))

    @property
    def can_be_copied(self) -> bool:
        return bool(self.shown) and not self.is_wrong and not self.fails


def read(script: Path) -> list[Cell]:
    """Return one cell for each of Sphinx-Gallery's blocks. The first is the docstring."""
    return list(_read(script, script.read_text()))


@cache  # the site asks once for each cell that it shows
def _read(script: Path, text: str) -> list[Cell]:
    lines = text.splitlines()
    cells = []
    files: dict[str, str] = {}
    for block in split_code_and_text_blocks(script)[1]:
        if block.type == "text":
            cells.append(Cell("text", block.content, block.lineno))
            continue
        headers = filter(None, map(_HEADER.fullmatch, reversed(lines[: block.lineno - 1])))
        kind, title = next((header.groups() for header in headers), ("", ""))
        source = remove_config_comments(block.content).strip("\n")
        shown = () if kind else tuple(steps.read(source, files))
        cells.append(Cell(kind or "lesson", source, block.lineno, title, shown))
    return cells


def is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func).rpartition(".")[2].startswith("assert_")
    return isinstance(node, ast.Assert)


def is_expected_failure(node: ast.AST) -> bool:
    """Whether this is a `try` whose `else` objects that nothing was raised."""
    return isinstance(node, ast.Try) and any(
        ast.unparse(statement).startswith("raise AssertionError") for statement in node.orelse
    )


def _bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    if not isinstance(statement, _DEFINITIONS):
        yield from filter(None, (getattr(statement, name, []) for name in ("body", "orelse")))


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Every statement that runs when the cell does, which leaves out the insides of functions."""
    for statement in body:
        yield statement
        for inner in _bodies(statement):
            yield from _statements(inner)


def _hide_checks(
    body: list[ast.stmt], lines: dict[int, str], assertions_too: bool, is_top: bool = False
) -> None:
    can_hide = assertions_too and (is_top or not all(map(is_assertion, body)))
    for statement in body:
        first, last = statement.lineno, statement.end_lineno or statement.lineno
        shares_a_line = any(
            other is not statement and first <= (other.end_lineno or 0) and other.lineno <= last
            for other in body
        )
        if can_hide and is_assertion(statement) and not shares_a_line:
            while lines.get(first - 1, "").lstrip().startswith("#"):  # the comment above it
                first -= 1
            for number in range(first, last + 1):
                del lines[number]
        elif isinstance(statement, ast.Try) and is_expected_failure(statement):
            handler = statement.handlers[0]
            kind = ast.unparse(handler.type) if handler.type else "Exception"
            error = "an error" if kind == "Exception" or "," in kind else kind.rpartition(".")[2]
            lines[first] = f"{' ' * statement.col_offset}# This raises {error}."
            for number in range(first + 1, handler.lineno):
                lines[number] = lines[number].removeprefix("    ")
            for number in range(handler.lineno, last + 1):
                del lines[number]
        else:
            for inner in _bodies(statement):
                _hide_checks(inner, lines, assertions_too)
