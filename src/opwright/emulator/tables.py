"""Writes a launch's counts as a table, with the usual cure for what wastes most."""

import os
import re
import textwrap
from typing import TYPE_CHECKING

from opwright.emulator import cures
from opwright.emulator.faults import BuildError

if TYPE_CHECKING:
    from opwright.emulator.counting import Launch, Line

_WIDTH = 95


def table(launch: "Launch", times: int = 1) -> str:
    """With several `times`, the counts are those of all the kernel's launches."""
    what = f"{times} launches, the largest with " * (times > 1)
    heading = f"{launch.kernel}: {what}grid {launch.grid}, block {launch.block}"
    files = {line.file for line in launch.lines}
    column = os.path.basename(*files) if len(files) == 1 else "line"
    rows = [(column, "access", "transactions", "least", "requests", "active", "source")]
    rows += [_row(line, launch) for line in launch.lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>><", widths, strict=True))
    lines = [_shortened(layout.format(*row).rstrip()) for row in rows]
    notes = [*_cures(launch), *_resources(launch)]
    notes = [textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in notes]
    lines = lines if launch.lines else ["It used neither global nor shared memory."]
    return "\n".join([f"{heading}. Counted on the CPU, not timed.", *lines, *notes])


def _place(line: "Line", launch: "Launch") -> str:
    name = line.file.rpartition("/")[2]
    is_clear = all(o.file == line.file or o.file.rpartition("/")[2] != name for o in launch.lines)
    return f"{name if is_clear else line.file}:{line.line}"


def _row(line: "Line", launch: "Launch") -> tuple[str, str, str, str, str, str, str]:
    transactions, least, requests = (
        f"{n:,}" for n in (line.transactions, line.least, line.requests)
    )
    access, active = f"{line.space} {line.kind}", f"{line.active:.0%}"
    is_alone = all(other.file == line.file for other in launch.lines)
    place = f"line {line.line}" if is_alone else _place(line, launch)
    return place, access, transactions, least, requests, active, line.text


def _shortened(row: str) -> str:
    return row if len(row) <= _WIDTH else row[: _WIDTH - 3] + "..."


def _cures(launch: "Launch") -> list[str]:
    """Each cure once, for the worst line that needs it."""
    found: dict[str, str] = {}
    for line in launch.lines:
        if cure := cures.cure(line, is_cuda=launch.code is not None):
            found.setdefault(re.sub(r"\d+", "", cure), f"At {_place(line, launch)}, {cure}")
    return list(found.values())


def _resources(launch: "Launch") -> list[str]:
    if not (launch.code and launch.code.can_be_compiled()):
        return []
    try:
        return [str(launch.occupancy())]
    except BuildError as error:
        return [f"The occupancy is unknown: {error}"]
