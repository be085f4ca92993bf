"""Checks that an access stays inside the tensor that its pointer came from."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from opwright.emulator.faults import KernelFault
from opwright.emulator.state import STATE, CutShort
from opwright.emulator.triton.language import LEAST_ACCESSES, source_lines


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


class Pointer(tl.pointer_type):
    """A pointer's type, which also says where the pointer came from. The interpreter hands a type
    on through arithmetic, broadcasts, block pointers and descriptors, and so hands this on too."""

    def __init__(self, plain: Any, spans: tuple[Span, ...]) -> None:
        super().__init__(plain.element_ty, plain.address_space, plain.const)
        self.spans = spans  # several after a `tl.where`; none if it was made from an integer


def spans_of(handle: Any) -> tuple[Span, ...]:
    return getattr(handle.dtype, "spans", ())


class Bounds:
    """The checks of one launch."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.accesses = 0
        self.reached: dict[tuple[Span, ...], int] = {}  # the highest address in each tensor

    def check(self, access: str, pointers: Any, mask: Any, program: tuple[int, ...]) -> None:
        addresses = pointers.data.view(np.int64)
        self.accesses += max(addresses.size, LEAST_ACCESSES)
        if 0 < STATE.most_accesses < self.accesses:
            raise CutShort
        if mask is not None:
            addresses = addresses[np.broadcast_to(np.asarray(mask.data, bool), addresses.shape)]
        if not addresses.size:
            return
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        low, high = int(addresses.min()), int(addresses.max()) + width
        spans = spans_of(pointers)
        self.reached[spans] = max(self.reached.get(spans, 0), high - width)
        ranges = [(span.start, span.end) for span in spans] or self._mapped
        if any(start <= low and high <= end for start, end in ranges):
            return
        for start, end in ranges:
            addresses = addresses[(addresses < start) | (addresses > end - width)]
        if addresses.size:
            where = f"{access} at {source_lines()}, in program {program},"
            detail = _describe(int(addresses[0]), spans, addresses.size)
            raise KernelFault("out_of_bounds", self.kernel, f"{where} {detail}")

    @functools.cached_property
    def _mapped(self) -> list[tuple[int, int]]:
        """All that is known of a pointer from a table is whether the process has such memory."""
        maps = Path("/proc/self/maps")
        if not maps.exists():
            return [(4096, 2**63 - 1)]
        ranges: list[tuple[int, int]] = []
        for addresses, rights, *_ in map(bytes.split, maps.read_bytes().splitlines()):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if rights.startswith(b"r"):
                ranges.append(
                    (ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end)
                )
        return ranges


def _describe(address: int, spans: tuple[Span, ...], count: int) -> str:
    others = f" ({count} of its addresses are outside)" if count > 1 else ""
    if not spans:
        return f"is at address {address:#x}, made from an integer, where no memory is{others}."
    span = min(spans, key=lambda span: max(span.start - address, address - span.end))
    offset = (address - span.start) // span.itemsize
    length = (span.end - span.start) // span.itemsize
    text = f"is at offset {offset} of `{span.name}`, which spans {length} elements{others}."
    if offset < 0 and offset % 2**32 < length:
        text += (
            " It looks like a 32-bit offset that wrapped. Widen before multiplying, as in "
            "`tl.program_id(0).to(tl.int64) * stride`."
        )
    return text
