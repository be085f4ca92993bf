"""`count`, which records what each emulated launch asks of a GPU."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from opwright import events
from opwright.emulator import occupancy, pictures, tables
from opwright.emulator.touches import Touch


@dataclass(frozen=True)
class Traffic:
    """The loads or the stores of one launch, in global memory."""

    #: How many the threads made. Each moves up to 16 bytes.
    accesses: int
    #: The bytes that they moved. A byte counts each time that a thread moves it.
    bytes: int
    #: The 32-byte sectors that a warp touched with one instruction, added up over all of them.
    transactions: int


@dataclass(frozen=True)
class Line:
    """The loads or the stores of one line of source, in one kind of memory."""

    #: The file, named as in a fault's report.
    file: str
    #: The line's number.
    line: int
    #: `"global"` or `"shared"`.
    space: Literal["global", "shared"]
    #: `"load"` or `"store"`. An atomic operation is both.
    kind: Literal["load", "store"]
    #: Sectors of 32 bytes in global memory, and passes through the 32 banks in shared memory.
    transactions: int
    #: The fewest transactions in which each request could have got its bytes.
    least: int
    #: How many loads or stores the warps ran. Each is one instruction for all 32 lanes.
    requests: int
    #: How many the threads made. Each moves up to 16 bytes.
    accesses: int
    #: The bytes that they moved.
    bytes: int
    #: The share of the lanes that took part in the requests, from 0 to 1.
    active: float
    #: The line's source.
    text: str = ""
    worst: tuple[Touch, ...] = field(default=(), repr=False, compare=False)  # of its requests
    first: tuple[Touch, ...] = field(default=(), repr=False, compare=False)  # of each thread


@dataclass(frozen=True)
class Launch:
    """One emulated launch, of CUDA or Triton. These are counts, and not times.

    `print(launch)` shows its lines as a table, with the usual cure for the worst.
    """

    #: The kernel's name, without its template arguments.
    kernel: str
    #: The number of blocks, or of Triton programs, along x, y and z.
    grid: tuple[int, int, int]
    #: The number of threads in a block along x, y and z.
    block: tuple[int, int, int]
    #: What the threads read.
    loads: Traffic
    #: What the threads wrote.
    stores: Traffic
    #: A record for each line, space and kind of access. The one that wastes most comes first.
    lines: tuple[Line, ...] = field(default=(), repr=False, compare=False)
    code: occupancy.Code | None = field(default=None, repr=False, compare=False)  # not in Triton

    @classmethod
    def of(cls, kernel: str, grid: Any, block: Any, lines: Iterable[Line], code: Any) -> "Launch":
        """:meta private:"""
        merged = _merged(lines)
        return cls(
            kernel, grid, block, _total(merged, "load"), _total(merged, "store"), merged, code
        )

    @property
    def warps(self) -> int:
        """The number of warps in the whole grid."""
        return math.prod(self.grid) * math.ceil(math.prod(self.block) / 32)

    def occupancy(self, card: str = "A100") -> occupancy.Occupancy:
        """Compile the CUDA kernel with nvcc, and say how many of its warps fit in a multiprocessor.

        :param card: `"T4"`, `"A100"`, `"RTX 3090"`, `"RTX 4090"` or `"H100"`.
        :raises BuildError: If there is no nvcc, or it cannot compile the kernel.
        """
        return occupancy.of(self.code, math.prod(self.block), card)

    def picture(
        self,
        line: int | str | None = None,
        kind: Literal["load", "store"] | None = None,
        by: Literal["element", "sector", "bank"] | None = None,
    ) -> pictures.Picture:
        """Draw which thread touched what. Of several records that match, it takes the worst.

        :param line: The line's number, or a piece of its text.
        :param kind: `"load"` or `"store"`.
        :param by: `"sector"` and `"bank"` show the request that wasted most, and are the defaults
            for global and shared memory. `"element"` shows the first access of up to 32 threads.
        """
        if by not in (None, "element", "sector", "bank"):
            raise ValueError(f"by must be 'element', 'sector' or 'bank', but got {by!r}")
        space = {"sector": "global", "bank": "shared"}.get(by or "")
        for each in self.lines:
            is_it = line in each.text if isinstance(line, str) else line in (None, each.line)
            if is_it and kind in (None, each.kind) and space in (None, each.space):
                return pictures.of_line(self, each, by == "element")
        wanted = " ".join(filter(None, [space, kind or "access"]))
        known = ", ".join(f"{e.line} ({e.space} {e.kind})" for e in self.lines) or "none"
        place = "" if line is None else f" at the line {line!r}"
        raise ValueError(f"{self.kernel} made no {wanted}{place}. Its lines are: {known}")

    def __str__(self) -> str:
        return tables.table(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))


def together(launches: list[Launch]) -> Launch:
    """The largest of one kernel's launches, with the counts of them all."""
    largest = max(launches, key=lambda launch: launch.warps)
    lines = (line for launch in launches for line in launch.lines)
    return Launch.of(largest.kernel, largest.grid, largest.block, lines, largest.code)


def _merged(parts: Iterable[Line]) -> tuple[Line, ...]:
    groups: dict[object, list[Line]] = {}
    for part in sorted(parts, key=_badness):
        groups.setdefault((part.file, part.line, part.space, part.kind), []).append(part)
    lines = []
    for group in groups.values():
        names = ("transactions", "least", "requests", "accesses", "bytes")
        sums: Any = {name: sum(getattr(part, name) for part in group) for name in names}
        active = sum(part.active * part.requests for part in group) / sums["requests"]
        lines.append(replace(group[0], active=active, **sums))
    return tuple(sorted(lines, key=_badness))


def _badness(line: Line) -> tuple[Any, ...]:
    return line.least - line.transactions, -line.transactions, line.file, line.line, line.kind


def _total(lines: Iterable[Line], kind: str) -> Traffic:
    own = [line for line in lines if (line.space, line.kind) == ("global", kind)]
    names = ("accesses", "bytes", "transactions")
    return Traffic(*(sum(getattr(line, name) for line in own) for name in names))


@contextlib.contextmanager
def count() -> Iterator[list[Launch]]:
    """Inside the block, each emulated launch is added to the list that the block gets.

    The emulator has no caches, and sees the loads and stores that the C++ compiler made of the
    source, not those that nvcc would. For Triton it assumes the best division of each block among
    the threads. Launches that fault are left out.
    """
    with events.collected(Launch) as launches:
        yield launches
