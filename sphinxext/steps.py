"""Reads the files and commands of a tutorial that works in a terminal. See docs/writing.md."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from opwright.terminal import edited


@dataclass(frozen=True)
class File:
    path: str
    text: str
    before: str | None
    """What the page last wrote there, if anything."""


@dataclass(frozen=True)
class Commands:
    text: str
    fails: bool
    is_shortened: bool
    """Whether the page leaves out some lines of the output."""


def calls(source: str) -> list[ast.Call]:
    """Return the calls of `terminal.write`, `edit` and `run`, in the order in which they stand."""
    names = ("terminal.write", "terminal.edit", "terminal.run")
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    found = [node for node in nodes if ast.unparse(node.func) in names]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def read(source: str, files: dict[str, str]) -> Iterator[File | Commands]:
    """Yield the steps of one cell. `files` holds what earlier cells wrote, and is updated."""
    for call in calls(source):
        method = ast.unparse(call.func).removeprefix("terminal.")
        try:
            first, *rest = map(ast.literal_eval, call.args)
            options = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
        except ValueError:
            raise ValueError(
                f"the page shows the arguments of {method}, so write them out"
            ) from None
        if method == "run":
            yield Commands(first.strip("\n"), options.get("fails", False), "keep" in options)
            continue
        before = files.get(first)
        if method == "write":
            files[first] = rest[0].removeprefix("\n")
        elif before is None:
            raise ValueError(f"the page edits {first}, but has not written it")
        else:
            files[first] = edited(first, before, *rest)
        yield File(first, files[first], before)
