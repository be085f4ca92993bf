"""Counts what a Triton launch loads and stores, for `count`."""

import numpy as np

from opwright.emulator.counting import Traffic
from opwright.emulator.triton.sites import Lanes


class Tally:
    """The compiler decides which thread takes which element. These counts assume the best."""

    def __init__(self) -> None:
        self._loads, self._stores = np.zeros((2, 3), np.int64)

    def add(self, kind: str, lanes: Lanes) -> None:
        pieces, sectors = (np.unique(lanes.addresses // size).size for size in (16, 32))
        counts = pieces, lanes.addresses.size * lanes.width, sectors
        if kind != "stores":
            self._loads += counts
        if kind in ("stores", "atomically updates"):
            self._stores += counts

    def totals(self) -> tuple[Traffic, Traffic]:
        return Traffic(*self._loads.tolist()), Traffic(*self._stores.tolist())
