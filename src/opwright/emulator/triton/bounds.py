"""Checks that an access stays inside the tensor that its pointer came from."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from opwright.emulator import alive, waiving
from opwright.emulator.faults import KernelFault
from opwright.emulator.touches import Memory, Touch
from opwright.emulator.triton.sites import Lanes, Site
from opwright.emulator.triton.ttir import Operation, place

_ACCESS = {"loads": "a load", "polls": "a load", "stores": "a store"}


class Span(NamedTuple):
    """The memory of an argument, from its first element to its last."""

    name: str
    start: int
    end: int
    itemsize: int

    @classmethod
    def of(cls, name: str, t: torch.Tensor) -> "Span":
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        length = last + 1 if t.numel() else 0
        return cls(name, t.data_ptr(), t.data_ptr() + length * t.itemsize, t.itemsize)

    @property
    def memory(self) -> Memory:
        return Memory(f"`{self.name}`", self.start, self.end - self.start, self.itemsize)


class Bounds:
    """The checks of one launch."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.reached: dict[tuple[Span, ...], int] = {}  # the highest address in each tensor

    def check(self, site: Site, lanes: Lanes, spans: tuple[Span, ...], program: object) -> Any:
        """If the launch goes on after a fault, return which lanes to leave out.

        A pointer has several `spans` after a `tl.where`, and none if it was an integer.
        """
        addresses, _, width, low, high = lanes
        self.reached[spans] = max(self.reached.get(spans, 0), high)
        ranges = [(span.start, span.end) for span in spans] or self._storages_at(addresses)
        if (low | high) % width == 0 and any(
            start <= low and high + width <= end for start, end in ranges
        ):
            return None
        where = (
            f"{_ACCESS.get(site.kind, 'an atomic')} at {place(site.lines)}, in program {program},"
        )
        outside = np.all(
            [(addresses < start) | (addresses > end - width) for start, end in ranges], 0
        )
        if outside.any():
            at = int(addresses[outside][0])
            nearest = sorted(spans, key=lambda span: max(span.start - at, at - span.end))[:1]
            action = f"program {program} {site.kind}"
            touches = tuple(Touch(span.memory, at, width, 0, 0, action=action) for span in nearest)
            detail = f"{where} {_describe(at, nearest, outside.sum())}"
            waiving.report(KernelFault("out_of_bounds", self.kernel, detail, touches))
        if (low | high) % width:
            detail = f"moves {width} bytes at an address that is no multiple of {width}."
            raise KernelFault("misaligned", self.kernel, f"{where} {detail}")
        return outside if outside.any() else None

    def check_gather(self, op: Operation, index: Any) -> None:
        size = op.operands[0].shape[int(op.attribute("axis"))]
        for i in (index.min(), index.max()):
            if not 0 <= i < size:
                detail = f"tl.gather at {place(op.lines)} takes element {i} of an axis of {size}."
                raise KernelFault("out_of_bounds", self.kernel, detail)

    def _storages_at(self, addresses: Any) -> list[tuple[int, int]]:
        """All that is known of a pointer from a table is that it belongs in some tensor."""
        nearest = np.searchsorted(self._storages[:, 0], addresses, side="right") - 1
        return [(start, end) for start, end in self._storages[np.unique(nearest)].tolist()]

    @functools.cached_property
    def _storages(self) -> Any:
        storages = (t.untyped_storage() for t in alive.tensors())
        rows = np.array(sorted([(0, 0), *((s.data_ptr(), s.nbytes()) for s in storages)]))
        rows[:, 1] = np.maximum.accumulate(rows.sum(axis=1))  # one may lie inside another
        return rows


def _describe(address: int, nearest: list[Span], count: int) -> str:
    others = f" ({count} of its addresses are outside)" if count > 1 else ""
    if not nearest:
        return f"is at address {address:#x}, made from an integer, where no tensor is{others}."
    (span,) = nearest
    offset = (address - span.start) // span.itemsize
    length = (span.end - span.start) // span.itemsize
    text = f"is at offset {offset} of `{span.name}`, which spans {length} elements{others}."
    if offset < 0 and offset % 2**32 < length:
        text += (
            " It looks like a 32-bit offset that wrapped. Widen before multiplying, as in "
            "`tl.program_id(0).to(tl.int64) * stride`."
        )
    return text
