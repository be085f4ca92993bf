"""What a translated kernel calls while it runs: its accesses, its loops, assertions and prints."""

import functools
import random
import re
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from opwright.emulator.state import STATE, CutShort
from opwright.emulator.triton import ttir
from opwright.emulator.triton.arithmetic import BINARY
from opwright.emulator.triton.blocks import full
from opwright.emulator.triton.bounds import Bounds, Span
from opwright.emulator.triton.floats import decode, encode
from opwright.emulator.triton.flow import UNKNOWN
from opwright.emulator.triton.races import Program, Races
from opwright.emulator.triton.sites import Lanes, Site
from opwright.emulator.triton.traffic import Tally

LEAST_ACCESSES = 256  # what one load or store counts as, since a smaller one takes as long
_MOST_AT_ONCE = 128  # programs. An RTX 4090 has that many multiprocessors
_LOWEST = 4096  # address. NumPy would take 0 for no address at all
_UPDATES = {"add": "addi", "fadd": "addf", "and": "andi", "or": "ori", "xor": "xori"}
_UPDATES |= {"max": "maxsi", "min": "minsi", "umax": "maxui", "umin": "minui"}


@functools.cache
def _memory(dtype: Any) -> Any:
    """The whole of the process's memory, as one array."""
    layout = {"data": (_LOWEST, False), "shape": (2**57 // dtype.itemsize,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


class Run:
    """One launch. `spans` has the memory of each parameter, or None if it is no tensor."""

    def __init__(
        self,
        kernel: str,
        grid: tuple[int, ...],
        warps: int,
        sites: list[Site],
        spans: list[Span | None],
    ) -> None:
        self.kernel, self.grid = kernel, tuple(map(np.int32, grid))
        self.bounds, self.races = Bounds(kernel), Races(kernel, warps)
        self.traffic: Tally | None = None
        self.accesses = self.programs = 0
        self._spans = {site: _spans_of(site, spans) for site in sites}
        # Nothing can race in a tensor that no site writes.
        written = [self._spans[site] for site in sites if site.kind not in ("loads", "polls")]
        self._watched = {s for s in sites if any(_may_overlap(self._spans[s], w) for w in written)}

    def run_all(self, places: Iterator[tuple[int, ...]], body: Callable[[], Any]) -> None:
        """Programs run one after another, but take turns where they wait or claim tasks.

        Otherwise the first would wait for ever, or do all tasks, so that no race between two
        showed. `body` returns an iterable that gives each site that listens, before it runs.
        """
        paused, dice = deque[tuple[Program, Iterator[Site]]](), random.Random(0)
        while (place := len(paused) < _MOST_AT_ONCE and next(places, None)) or paused:
            if place:
                self.programs += 1
                self._enter(program := self.races.start(place))
                sites = iter(body())
                next(sites, None)  # so that a program with only one such site never pauses
            else:
                program, sites = paused.popleft()
                self.races.resume(program)
                self._enter(program)
            for passed, site in enumerate(sites):
                if program.locks and passed < _MOST_AT_ONCE:  # the others could only spin
                    continue
                # In a fixed order, every nth task would go to the same program.
                turn = dice.randint(1, len(paused) or 1) if site.update == "add" else len(paused)
                paused.insert(turn, (program, sites))
                break
            else:
                self.races.end()

    def _enter(self, program: Program) -> None:
        self.program, self.index = program.place, tuple(map(np.int32, program.place))

    def turns(self, start: Any, stop: Any, step: Any) -> Iterator[Any]:
        turns = range(start, stop, step) if step > 0 else range(0)
        is_too_long = 0 < STATE.most_accesses < LEAST_ACCESSES * len(turns)
        yield from map(start.dtype.type, turns[-1:] if is_too_long else turns)
        if is_too_long:
            raise CutShort

    def _check(self, site: Site, pointers: Any, mask: Any, values: Any = None) -> tuple[Lanes, Any]:
        """Return the lanes of an access, and their indices in `_memory`."""
        self.accesses += max(site.size, LEAST_ACCESSES)
        if 0 < STATE.most_accesses < self.accesses:
            raise CutShort
        lanes, spans = Lanes.of(site, pointers, mask), self._spans[site]
        cells = (lanes.addresses - _LOWEST) >> lanes.width.bit_length() - 1
        if not cells.size:
            return lanes, cells
        if (outside := self.bounds.check(site, lanes, spans, self.program)) is not None:
            inside = np.zeros(site.size, bool)
            inside[lanes.places[~outside]] = True
            return self._check(site, pointers, inside.reshape(site.shape), values)
        if self.traffic:
            number = int(np.ravel_multi_index(self.program, self.grid, order="F"))
            self.traffic.add(site, lanes, spans, number)
        if values is not None:
            bits = full(values, site.shape).ravel().view(f"u{lanes.width}")
            changes = bits[lanes.places] != _memory(bits.dtype)[cells]
            self.races.access(site, lanes, spans, bits, changes)
        elif site in self._watched:
            self.races.access(site, lanes, spans)
        return lanes, cells

    def load(self, site: Site, pointers: Any, mask: Any = None, other: Any = 0) -> Any:
        lanes, cells = self._check(site, pointers, mask)
        return _scattered(site, lanes, _memory(site.dtype)[cells], other)

    def store(self, site: Site, pointers: Any, values: Any, mask: Any = None) -> None:
        lanes, cells = self._check(site, pointers, mask, values)
        _memory(site.dtype)[cells] = lanes.pick(site, values)

    def atomic(self, site: Site, pointers: Any, first: Any, second: Any = None) -> Any:
        """The operands are the value and the mask, or for `cas` the expected and the new value."""
        lanes, cells = self._check(site, pointers, None if site.update == "cas" else second)
        memory, given = _memory(site.dtype), lanes.pick(site, first)
        before = np.empty_like(given)
        for some in _without_repeats(cells):
            old = before[some] = memory[cells[some]]
            if site.update == "cas":
                is_expected = old.view(f"u{lanes.width}") == given[some].view(f"u{lanes.width}")
                new = np.where(is_expected, lanes.pick(site, second)[some], old)
            elif site.update == "exch":
                new = given[some]
            else:
                operands = decode(old, site.element), decode(given[some], site.element)
                new = encode(BINARY[_UPDATES[site.update]](*operands), site.element)
            memory[cells[some]] = new
        if cells.size == 1 and memory[cells] != before:
            self.races.changed(site, lanes.low)
        return _scattered(site, lanes, before, 0)

    def require(self, op: ttir.Operation, condition: Any) -> None:
        if not condition.all():
            message = ttir.first_string(op) if op.name == "tt.assert" else "tl.assume is wrong"
            raise AssertionError(
                f"kernel {self.kernel} stopped: program {self.program}: device-side assert "
                f"triggered at {ttir.place(op.lines)}: {message}"
            )

    def show(self, op: ttir.Operation, *values: Any) -> None:
        start, as_hex = (
            f"{self.program}{ttir.first_string(op).rstrip()}",
            op.attribute("hex") == "true",
        )
        signs = re.findall(r"\b\d", op.attribute("isSigned"))
        for value, operand, sign in zip(values, op.operands, signs, strict=True):
            value = np.asarray(full(value, operand.shape))
            is_bits = as_hex or (sign == "0" and value.dtype.kind == "i")
            value = value.view(f"u{value.itemsize}") if is_bits else decode(value, operand.element)
            print(start, np.array2string(value, formatter={"int": hex} if as_hex else None))
        if not values:
            print(start)


def _spans_of(site: Site, spans: list[Span | None]) -> tuple[Span, ...]:
    own = [span for i, span in enumerate(spans) if site.bases & UNKNOWN << 1 + i]
    return () if site.bases & UNKNOWN or None in own else tuple(filter(None, own))


def _may_overlap(these: tuple[Span, ...], those: tuple[Span, ...]) -> bool:
    pairs = ((a, b) for a in these for b in those)
    return not (these and those) or any(a.start < b.end and b.start < a.end for a, b in pairs)


def _scattered(site: Site, lanes: Lanes, values: Any, other: Any) -> Any:
    """The block that has these values in the lanes, and `other` elsewhere."""
    if values.size < site.size:
        block = np.empty(site.shape, site.dtype)
        block[...] = other
        block.ravel()[lanes.places] = values
        values = block
    return values.reshape(site.shape)[()]


def _without_repeats(cells: Any) -> list[Any]:
    """Split the lanes into groups, in none of which an address occurs twice."""
    if cells.size < 2:
        return [slice(None)]
    order = cells.argsort(kind="stable")
    repeats = np.arange(cells.size) - np.searchsorted(cells[order], cells[order])
    ends = np.bincount(repeats).cumsum()
    return list(np.split(order[repeats.argsort(kind="stable")], ends[:-1]))
