"""Counts what a Triton launch loads and stores, for `count`."""

import linecache
from collections.abc import Iterator
from typing import Any

import numpy as np

from opwright.emulator.counting import Line
from opwright.emulator.touches import Memory, Touch
from opwright.emulator.triton.bounds import Span
from opwright.emulator.triton.sites import Lanes, Site


class Tally:
    """The compiler decides which thread takes which element. These counts assume the best."""

    def __init__(self) -> None:
        self._sums: dict[Site, Any] = {}
        self._first: dict[Site, tuple[Touch, ...]] = {}
        self._worst: dict[Site, tuple[int, tuple[Touch, ...]]] = {}

    def add(self, site: Site, lanes: Lanes, spans: tuple[Span, ...], program: int) -> None:
        addresses, width = lanes.addresses, lanes.width
        elements, pieces, sectors = (np.unique(addresses // n).size for n in (width, 16, 32))
        least, requests = -(-elements * width // 32), -(-pieces // 32)
        active = requests * addresses.size / site.size
        counts = sectors, least, requests, pieces, addresses.size * width, active
        self._sums[site] = self._sums.get(site, 0) + np.array(counts)
        if site not in self._worst or sectors - least > self._worst[site][0]:
            self._worst[site] = sectors - least, _touches(lanes, spans, program)
        first = self._first.get(site, ())
        if len(first) < 32 and all(touch.block != program for touch in first):
            self._first[site] = (*first, *_touches(lanes, spans, program))[:32]

    def lines(self) -> Iterator[Line]:
        for site, (*sums, active) in self._sums.items():
            file, number = site.lines[0] if site.lines else ("?", 0)
            transactions, least, requests, accesses, size = map(int, sums)
            counts = transactions, least, requests, accesses, size, float(active) / requests
            text = linecache.getline(file, number).strip()
            rest = (*counts, text, self._worst[site][1], self._first[site])
            if site.kind != "stores":
                yield Line(file, number, "global", "load", *rest)
            if site.kind in ("stores", "atomically updates"):
                yield Line(file, number, "global", "store", *rest)


def _touches(lanes: Lanes, spans: tuple[Span, ...], program: int) -> tuple[Touch, ...]:
    """Those of the first 32 positions."""
    unknown = Memory(
        "memory that a table points to", lanes.low, lanes.high - lanes.low, lanes.width
    )
    touches = []
    for address, place in zip(lanes.addresses[:32].tolist(), lanes.places.tolist(), strict=False):
        memory = next((span.memory for span in spans if span.start <= address < span.end), unknown)
        touches.append(Touch(memory, address, lanes.width, program, place))
    return tuple(touches)
