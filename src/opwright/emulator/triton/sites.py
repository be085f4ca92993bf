"""A load, a store or an atomic operation in a kernel's source, and its addresses in one run."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from opwright.emulator.triton.blocks import full
from opwright.emulator.triton.floats import storage
from opwright.emulator.triton.flow import Flow
from opwright.emulator.triton.ttir import Lines, Operation

Kind = Literal["loads", "stores", "atomically updates", "polls"]  # the last is a volatile load


@dataclass(frozen=True, eq=False)
class Site:
    kind: Kind
    shape: tuple[int, ...]
    size: int
    element: str
    dtype: Any
    lines: Lines
    update: str  # that of an atomic operation, such as `fadd` or `cas`
    bases: int  # this and the next are sets. See flow.py
    bit: int
    is_spread: bool  # whether all warps compute with its result
    is_tested: bool  # whether they all branch on it
    decides: bool  # whether its result steers a branch, or gives an address or a mask
    claims: bool  # whether it takes a task from a counter
    is_in_a_task: bool  # whether its address comes from such a claim
    acquires: bool  # whether its program waits for what others have released at its address
    releases: bool

    @property
    def listens(self) -> bool:
        """Whether a program may use it to wait for others, or to share out work with them."""
        return self.decides and self.kind in ("atomically updates", "polls")

    @classmethod
    def of(cls, op: Operation, flow: Flow) -> "Site":
        pointer, bit, words = op.operands[0], flow.bits[op], re.findall(r"\w+", op.text)
        kind: Kind = "stores" if op.name == "tt.store" else "loads"
        update, order, scope = "", "", ""
        if op.attribute("isVolatile") == "true":
            kind, order = "polls", "acquire"
        elif "atomic" in op.name:
            kind, (update, order, scope, *_) = (
                "atomically updates",
                ["cas"] * ("cas" in op.name) + words,
            )
        return cls(
            kind,
            pointer.shape,
            math.prod(pointer.shape),
            pointer.element,
            storage(pointer.element),
            op.lines,
            update,
            flow.bases[pointer],
            bit,
            is_spread=bool(bit & flow.spread),
            is_tested=bool(bit & flow.tested),
            decides=(decides := bool(bit & flow.deciding)),
            claims=bool(bit & flow.claims),
            is_in_a_task=bool(flow.sources[pointer] & flow.claims),
            acquires=order in ("acquire", "acq_rel") and scope != "cta" and decides,
            releases=order in ("release", "acq_rel") and scope != "cta",
        )


class Lanes(NamedTuple):
    """The elements of one access that its mask lets through."""

    addresses: Any
    places: Any  # their positions in the flattened block
    width: int  # in bytes
    low: int  # the lowest address
    high: int  # and the highest

    @classmethod
    def of(cls, site: Site, pointers: Any, mask: Any) -> "Lanes":
        addresses = full(pointers, site.shape).ravel()
        if mask is None:
            places = np.arange(site.size)
        else:
            places = full(mask, site.shape).ravel().nonzero()[0]
            addresses = addresses if places.size == site.size else addresses[places]
        if not places.size:
            return cls(addresses, places, site.dtype.itemsize, 0, 0)
        low, high = addresses[addresses.argmin()], addresses[addresses.argmax()]
        return cls(addresses, places, site.dtype.itemsize, int(low), int(high))

    def pick(self, site: Site, values: Any) -> Any:
        return full(values, site.shape).ravel()[self.places]
