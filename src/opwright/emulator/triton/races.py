"""Finds accesses to the same memory that nothing orders, whatever order the programs ran in.

Each access of a launch gets a number, from 1. Programs run one after another, so a number below the
first of the running program belongs to another program, or to this one before it was paused.
history.py keeps numbers for each address.

Inside a program, the compiler deals each block's elements out to the warps. The same position in
two blocks is taken to get the same thread, and any other position to get another warp.
"""

import contextlib
import linecache
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opwright.emulator.faults import KernelFault
from opwright.emulator.triton.bounds import Span
from opwright.emulator.triton.flow import WARP
from opwright.emulator.triton.history import History, Memory
from opwright.emulator.triton.sites import Kind, Lanes, Site

_RIVALS: dict[Kind, tuple[Kind, ...]] = {
    "loads": ("stores", "atomically updates"),
    "stores": ("loads", "stores", "atomically updates", "polls"),
    "atomically updates": ("loads", "stores"),
    "polls": ("stores",),
}
# Two more positions. One thread stores a scalar. But a block with fewer elements than there are
# threads is loaded by every warp that uses it.
_ONE_THREAD, _EVERY_WARP = -1, -2
_BETWEEN = (
    "Programs run in any order, and at the same time. Use an atomic operation, a second buffer or "
    "a second launch."
)
_INSIDE = "The warps of a program do not run in step. Put tl.debug_barrier() between the two."
_IN_ONE_STORE = "It is not defined which of the values is kept. Use an atomic operation, or a mask."


class Program(NamedTuple):
    place: tuple[int, ...]  # in the grid
    first: int  # the number of its first access
    releases: list[int]  # those of its atomic operations that publish what came before them


class Access(NamedTuple):
    number: int
    site: Site
    program: Program
    spans: tuple[Span, ...]


class Races:
    """The checks of one launch."""

    def __init__(self, kernel: str, warps: int) -> None:
        self._kernel, self._threads = kernel, WARP * warps
        self._accesses: list[Any] = [None]
        self._memory = Memory()
        self._released: dict[int, set[int]] = defaultdict(set)  # at each address

    def start(self, place: tuple[int, ...]) -> None:
        self._program = Program(place, len(self._accesses), [])
        self._acquired: set[int] = set()  # the releases that this program has waited for
        self._exchanged: dict[int, int] = {}  # for some sites, the number of the next access
        self.barrier()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Other programs may run inside the block."""
        program, acquired = self._program, self._acquired
        yield
        self.start(program.place)
        self._program = self._program._replace(releases=program.releases)
        self._acquired = acquired

    def barrier(self) -> None:
        self._barrier = len(self._accesses)

    def exchange(self, sites: int) -> None:
        """Threads hand each other what these sites have loaded, so those loads must have ended."""
        self._exchanged[sites] = len(self._accesses)

    def access(
        self,
        site: Site,
        lanes: Lanes,
        spans: tuple[Span, ...],
        bits: Any = None,
        changes: Any = None,
    ) -> None:
        """A store also gives its block's `bits`, and the lanes in which it `changes` the memory."""
        access = Access(len(self._accesses), site, self._program, spans)
        self._accesses.append(access)
        if (is_copied := self._is_in_every_warp(site)) or site.size == 1:
            place = _EVERY_WARP if is_copied else _ONE_THREAD
            lanes = lanes._replace(places=np.full(lanes.places.size, place))
        self._check(access, lanes, changes)
        for history, cells, part in self._memory.own(site.kind, lanes):
            places = lanes.places[part]
            kept = history.add(cells, places, access.number, self._program.first)
            if site.kind == "stores":
                history.changed[cells[changes[part]]] = access.number
                if kept is not None and (differs := bits[kept] != bits[places]).any():
                    self._fail(access, access, lanes.addresses[part][differs][0])
        if (site.acquires or site.releases) and lanes.addresses.size <= WARP:
            self._synchronise(access, lanes)

    def _is_in_every_warp(self, site: Site) -> bool:
        return site.kind == "loads" and site.is_spread and site.size < self._threads

    def _synchronise(self, access: Access, lanes: Lanes) -> None:
        """It may take or free a lock, or count the programs that have finished."""
        words = [self._released[address] for address in lanes.addresses.tolist()]
        if access.site.acquires:
            self._acquired.update(*words)
            self.barrier()  # all warps wait for its result
        if access.site.releases:
            self._program.releases.append(access.number)
            for word in words:
                word.update(self._acquired, [access.number])

    def _check(self, access: Access, lanes: Lanes, changes: Any) -> None:
        own = access.site.kind
        for kind in _RIVALS[own]:
            for history, cells, part in self._memory.overlapping(kind, lanes):
                for numbers in self._candidates(history, cells, lanes.places[part]):
                    # To store the value that is there harms nobody who has seen that value.
                    if own == "stores" and kind != "atomically updates":
                        is_stale = kind != "stores" and self._changed_at(lanes)[part] > numbers
                        numbers = numbers * (changes[part] | is_stale)
                    elif kind == "stores" and own != "atomically updates":
                        first = self._program.first
                        stored_it_too = (numbers < first) & (history.last[cells] >= first)
                        numbers = numbers * ((history.changed[cells] > 0) & ~stored_it_too)
                    for number in np.unique(numbers[numbers > 0]).tolist():
                        if not self._is_ordered(earlier := self._accesses[number]):
                            address = lanes.addresses[part][np.argmax(numbers == number)]
                            self._fail(earlier, access, address)

    def _changed_at(self, lanes: Lanes) -> Any:
        numbers = np.zeros(lanes.addresses.size, np.int32)
        for history, cells, part in self._memory.overlapping("stores", lanes):
            numbers[part] = history.changed[cells]
        return numbers

    def _candidates(self, history: History, cells: Any, places: Any) -> Iterator[Any]:
        """For each lane, an earlier access that may race with it, or 0."""
        if not np.count_nonzero(last := history.last[cells]):
            return
        found = [np.where(last < self._program.first, last, history.earlier[cells])]
        if self._threads > WARP:
            near = last * (history.place[cells] != places), history.beside[cells]
            found += [numbers * (numbers >= self._barrier) for numbers in near]
        yield from filter(np.count_nonzero, found)

    def _is_ordered(self, earlier: Access) -> bool:
        if earlier.program.place != self._program.place:
            after = (number for number in earlier.program.releases if number >= earlier.number)
            return not self._acquired.isdisjoint(after)
        if earlier.number < self._barrier:
            return True
        site = earlier.site
        since = [sites for sites, number in self._exchanged.items() if number > earlier.number]
        # After any exchange, the compiler may have the warp that uses an element store it too.
        if site.size > 1 and self._is_in_every_warp(site):
            return bool(since)
        return site.kind == "loads" and any(site.bit & sites for sites in since)

    def _fail(self, earlier: Access, later: Access, address: int) -> NoReturn:
        spans = [span for span in later.spans if span.start <= address < span.end]
        names = (f"element {(address - s.start) // s.itemsize} of `{s.name}`" for s in spans)
        what = next(names, f"address {address:#x}")
        if earlier.program is not later.program:
            title, remedy = f"two programs use {what}", _BETWEEN
            names = (f"program {access.program.place}" for access in (earlier, later))
        else:
            title = f"two parts of program {later.program.place} use {what}"
            remedy = _IN_ONE_STORE if earlier is later else _INSIDE
            names = (name for name in ("one part", "another part"))
        report = [f"{title}, and nothing orders them."]
        for name, access in zip(names, (earlier, later), strict=True):
            report.append(f"{name} {access.site.kind} it")
            for i, (file, line) in enumerate(access.site.lines):
                text = linecache.getline(file, line).strip()
                report.append(f"    {'called from ' * (i > 0)}{file}:{line}: {text}")
        raise KernelFault("race", self._kernel, "\n".join([*report, remedy]))
