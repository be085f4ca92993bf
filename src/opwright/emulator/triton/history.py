"""Remembers which accesses have used each address, for races.py."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opwright.emulator.triton.sites import Lanes

_PAGE_BITS = 24


class History:
    """The accesses of one kind and width, in one page. Each array has a cell for each element."""

    def __init__(self, width: int) -> None:
        untouched = mmap.mmap(-1, 5 * 4 * (1 << _PAGE_BITS) // width, mmap.MAP_PRIVATE)
        rows = np.frombuffer(untouched, np.int32).reshape(5, -1)
        self.last, self.place = rows[:2]  # the latest, and the element's position in its block
        self.beside = rows[2]  # the latest before it from another position
        self.earlier = rows[3]  # the latest from another program
        self.changed = rows[4]  # the latest store of a new value

    def add(self, cells: Any, places: Any, number: int, owns: Callable[[Any], Any]) -> Any:
        """If several lanes share a cell, return for each lane the position that its cell kept."""
        if np.count_nonzero(last := self.last[cells]):
            is_own = owns(last)
            self.earlier[cells[~is_own]] = last[~is_own]
            has_moved = is_own & (self.place[cells] != places)
            self.beside[cells[has_moved]] = last[has_moved]
        self.last[cells], self.place[cells] = number, places
        kept = self.place[cells]
        if not np.count_nonzero(is_shared := kept != places):
            return None
        self.beside[cells[is_shared]] = number
        return kept


Part = tuple[History, Any, Any]  # with the cells there of some lanes, and an index of those lanes


class Memory:
    def __init__(self) -> None:
        self._pages: dict[tuple[str, int], dict[int, History]] = defaultdict(dict)

    def own(self, kind: str, lanes: Lanes) -> Iterator[Part]:
        """Where this access belongs."""
        for page, offsets, part in _by_page(lanes):
            histories = self._pages[kind, page]
            if lanes.width not in histories:
                histories[lanes.width] = History(lanes.width)
            yield histories[lanes.width], offsets // lanes.width, part

    def overlapping(self, kind: str, lanes: Lanes) -> Iterator[Part]:
        """Where those are that share a byte with it."""
        pages = range(lanes.low >> _PAGE_BITS, (lanes.high >> _PAGE_BITS) + 1)
        if len(pages) == 1 and (kind, pages[0]) not in self._pages:
            return
        for page, offsets, part in _by_page(lanes):
            for width, history in self._pages.get((kind, page), {}).items():
                for byte in range(0, lanes.width, width):
                    yield history, (offsets + byte) // width, part


def _by_page(lanes: Lanes) -> Iterator[tuple[int, Any, Any]]:
    offsets = lanes.addresses & (1 << _PAGE_BITS) - 1
    if lanes.low >> _PAGE_BITS == lanes.high >> _PAGE_BITS:
        yield lanes.low >> _PAGE_BITS, offsets, slice(None)
        return
    pages = lanes.addresses >> _PAGE_BITS
    for page in np.unique(pages).tolist():
        part = np.flatnonzero(pages == page)
        yield page, offsets[part], part
