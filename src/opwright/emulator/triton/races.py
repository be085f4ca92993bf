"""Finds accesses to the same memory that nothing orders, whatever order the programs ran in.

Each access of a launch gets a number, from 1. history.py keeps numbers for each address.

Inside a program, the compiler deals each block's elements out to the warps. The same position in
two blocks is taken to get the same thread, and any other position to get another warp.
"""

import array
import linecache
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opwright.emulator import waiving
from opwright.emulator.faults import KernelFault
from opwright.emulator.touches import Touch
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


@dataclass(eq=False)
class Program:
    place: tuple[int, ...]  # in the grid
    index: int  # in the order of starting, from 1
    first: int  # the number of its first access
    barrier: int  # and of its first since the warps last waited for each other
    has_paused: bool = False
    releases: list[int] = field(default_factory=list)  # its atomics that publish what came before
    acquired: set[int] = field(default_factory=set)  # the releases that it has waited for
    before_claims: set[int] = field(default_factory=set)  # those that came before a task's claim
    exchanged: dict[int, int] = field(default_factory=dict)  # the next access, for some sites
    locks: set[int] = field(default_factory=set)  # the addresses of those that it may hold
    excused: KernelFault | None = None  # a fault, unless it turns out to hold a lock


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
        self._owners = array.array("i", [0])  # the index of each access's program
        self._started = 0
        self._reported: set[tuple[Site, Site]] = set()  # the races that the launch went on after
        self._memory = Memory()
        self._released: dict[int, set[int]] = defaultdict(set)  # at each address

    def start(self, place: tuple[int, ...]) -> Program:
        self._started += 1
        self._program = Program(place, self._started, len(self._accesses), len(self._accesses))
        return self._program

    def resume(self, program: Program) -> None:
        self._program, program.has_paused = program, True

    def end(self) -> None:
        if self._program.excused:
            waiving.report(self._program.excused)

    def barrier(self) -> None:
        self._program.barrier = len(self._accesses)

    def exchange(self, sites: int) -> None:
        """Threads hand each other what these sites have loaded, so those loads must have ended."""
        self._program.exchanged[sites] = len(self._accesses)

    def changed(self, site: Site, address: int) -> None:
        """An atomic operation has changed this one number, and so may take or free a lock."""
        program = self._program
        if address in program.locks:
            program.locks.remove(address)
            program.excused = None
        elif site.acquires and site.update in ("cas", "exch", "or"):
            program.locks.add(address)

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
        self._owners.append(self._program.index)
        if (is_copied := self._is_in_every_warp(site)) or site.size == 1:
            place = _EVERY_WARP if is_copied else _ONE_THREAD
            lanes = lanes._replace(places=np.full(lanes.places.size, place))
        self._check(access, lanes, changes)
        for history, cells, part in self._memory.own(site.kind, lanes):
            places = lanes.places[part]
            kept = history.add(cells, places, access.number, self._owns)
            if site.kind == "stores":
                history.changed[cells[changes[part]]] = access.number
                if kept is not None and (differs := bits[kept] != bits[places]).any():
                    self._report(access, access, lanes.addresses[part][differs][0])
        if (site.acquires or site.releases) and lanes.addresses.size <= WARP:
            self._synchronise(access, lanes)

    def _owns(self, numbers: Any) -> Any:
        """Which of these accesses are the running program's."""
        if self._program.has_paused:
            return np.frombuffer(self._owners, np.intc)[numbers] == self._program.index
        return numbers >= self._program.first

    def _is_in_every_warp(self, site: Site) -> bool:
        is_used_by_all = site.kind in ("loads", "polls") and (site.is_spread or site.is_tested)
        return is_used_by_all and site.size < self._threads

    def _synchronise(self, access: Access, lanes: Lanes) -> None:
        """It may take or free a lock, or count the programs that have finished."""
        program, site = self._program, access.site
        words = [self._released[address] for address in lanes.addresses.tolist()]
        if site.acquires:
            (program.before_claims if site.claims else program.acquired).update(*words)
        if site.acquires and site.kind != "polls":
            self.barrier()  # one thread does it, and all warps wait for its result
        if site.releases:
            program.releases.append(access.number)
            for word in words:
                word.update(
                    program.acquired, [access.number], () if site.claims else program.before_claims
                )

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
                        stored_it_too = ~self._owns(numbers) & self._owns(history.last[cells])
                        numbers = numbers * ((history.changed[cells] > 0) & ~stored_it_too)
                    for number in np.unique(numbers[numbers > 0]).tolist():
                        if not self._is_ordered(earlier := self._accesses[number], access.site):
                            address = lanes.addresses[part][np.argmax(numbers == number)]
                            self._report(earlier, access, address)

    def _report(self, earlier: Access, later: Access, address: int) -> None:
        program, site = self._program, earlier.site
        # Under a lock it is usual to branch on a count and then to change it, with no barrier.
        is_count = site.is_tested and not site.is_spread and site.size == later.site.size == 1
        if is_count and earlier.program is program and program.locks:
            program.excused = self._fault(earlier, later, address)
        elif (site, later.site) not in self._reported:
            waiving.report(self._fault(earlier, later, address))
            self._reported.add((site, later.site))

    def _changed_at(self, lanes: Lanes) -> Any:
        numbers = np.zeros(lanes.addresses.size, np.int32)
        for history, cells, part in self._memory.overlapping("stores", lanes):
            numbers[part] = history.changed[cells]
        return numbers

    def _candidates(self, history: History, cells: Any, places: Any) -> Iterator[Any]:
        """For each lane, an earlier access that may race with it, or 0."""
        if not np.count_nonzero(last := history.last[cells]):
            return
        found = [np.where(self._owns(last), history.earlier[cells], last)]
        if self._threads > WARP:
            near = last * (history.place[cells] != places), history.beside[cells]
            found += [numbers * (numbers >= self._program.barrier) for numbers in near]
        yield from filter(np.count_nonzero, found)

    def _is_ordered(self, earlier: Access, later: Site) -> bool:
        if earlier.program is not (program := self._program):
            after = [number for number in earlier.program.releases if number >= earlier.number]
            # That a task ended before another was claimed is chance, so it orders no two tasks.
            is_before_claim = not (later.is_in_a_task or program.before_claims.isdisjoint(after))
            return is_before_claim or not program.acquired.isdisjoint(after)
        if earlier.number < program.barrier:
            return True
        site = earlier.site
        since = [sites for sites, number in program.exchanged.items() if number > earlier.number]
        # After any exchange, the compiler may have the warp that uses an element store it too.
        if site.size > 1 and self._is_in_every_warp(site):
            return bool(since)
        return site.kind in ("loads", "polls") and any(site.bit & sites for sites in since)

    def _fault(self, earlier: Access, later: Access, address: int) -> KernelFault:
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
        report, touches = [f"{title}, and nothing orders them."], []
        for name, access in zip(names, (earlier, later), strict=True):
            report.append(f"{name} {access.site.kind} it")
            action = f"{name} {access.site.kind}"
            touches += [
                Touch(s.memory, address, s.itemsize, 0, 0, action=action) for s in spans[:1]
            ]
            for i, (file, line) in enumerate(access.site.lines):
                text = linecache.getline(file, line).strip()
                report.append(f"    {'called from ' * (i > 0)}{file}:{line}: {text}")
        return KernelFault("race", self._kernel, "\n".join([*report, remedy]), tuple(touches))
