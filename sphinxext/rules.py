"""What makes a tutorial a lesson, as far as a program can tell. A broken rule fails the build."""

import ast
import builtins
import re
import symtable
from collections.abc import Iterator

from sphinxext import opening
from sphinxext.cells import KINDS, Cell, is_assertion
from sphinxext.steps import Commands, calls

_PLOTTING = re.compile(r"\b(?:plt|fig|ax|axes)\.\w")
_DEFINES = re.compile(r"\b(?:custom_op|triton_op|library\.define)\(")


def broken_by(cells: list[Cell]) -> Iterator[str]:
    try:
        opening.read(cells[0].source)
    except ValueError as error:
        yield str(error)
    code = [cell for cell in cells if cell.kind != "text"]
    count = sum(cell.kind == "finished" for cell in code)
    # A page that works in a terminal has shown its finished files whole.
    if count > 1 or not (count or any(cell.steps for cell in code)):
        yield f"a page needs one cell that starts with '# %% finished', but this has {count}"
    for cell in code:
        yield from (f"line {cell.line}: {problem}" for problem in _broken_in(cell, code))


def _broken_in(cell: Cell, page: list[Cell]) -> Iterator[str]:
    if cell.kind not in KINDS:
        yield f"'{cell.kind}' is not a kind of cell; the kinds are {', '.join(KINDS[1:])}"
    if cell.steps:
        yield from _broken_in_terminal(cell)
    elif cell.kind != "hidden" and calls(cell.source):
        yield f"a {cell.kind} cell cannot use the terminal"
    if cell.kind == "lesson" and any(map(is_assertion, ast.walk(ast.parse(cell.shown)))):
        yield "an assertion would be shown; move it to a hidden cell, or make this a test cell"
    if cell.kind != "setup" and _PLOTTING.search(cell.shown):
        yield "plotting code would be shown; move it to a hidden cell"

    if cell.kind == "finished":
        sources, where = [cell], "in it, but the finished cell must run alone"
        if not cell.can_be_copied:
            yield "the finished cell holds a mistake"
        if _DEFINES.search(cell.shown) and "cache_key_tag" not in cell.shown:
            yield "the finished operator must set cache_key_tag, or an edit to it is ignored"
    elif cell.can_be_copied:
        # The finished cell repeats much of the lesson, so it would hide a gap in earlier cells.
        usable = (other for other in page if other.kind != "finished" or other.line < cell.line)
        sources = [other for other in usable if other.can_be_copied]
        where = "in a cell that the reader can copy"
    else:
        sources, where = page, "in a cell that the reader can see"
    defined = {name for other in [cell, *sources] for name in _globals(other.shown)[0]}
    if missing := sorted(_globals(cell.shown)[1] - defined - {*dir(builtins), "__file__"}):
        yield f"{', '.join(missing)}: not defined {where}"


def _broken_in_terminal(cell: Cell) -> Iterator[str]:
    if any(isinstance(step, Commands) for step in cell.steps[:-1]):
        yield "the output follows the cell, so terminal.run must be its last step"
    for statement in ast.parse(cell.source).body:
        is_plain = isinstance(statement, ast.Expr | ast.Assign)
        if not (is_assertion(statement) or is_plain and calls(ast.unparse(statement))):
            yield "a terminal cell's Python is not shown, so it may hold only steps and checks"


def _globals(code: str) -> tuple[set[str], set[str]]:
    """Return the global names that the code defines, and those that it uses."""
    tables = [symtable.symtable(code, "<cell>", "exec")]
    defined = {s.get_name() for s in tables[0].get_symbols() if s.is_assigned() or s.is_imported()}
    for table in tables:
        tables += table.get_children()
    symbols = [symbol for table in tables for symbol in table.get_symbols()]
    return defined, {s.get_name() for s in symbols if s.is_global() and s.is_referenced()}
