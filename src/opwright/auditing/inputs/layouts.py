"""The same values, laid out in memory in other ways."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opwright.auditing.calls import FLOATS, Call, Change
from opwright.auditing.inputs.values import bits, matrix_structure

_MAX_SINGLED_OUT = 4


def _place(t: Tensor, order: Sequence[int], step: int = 1, pad: int = 0, offset: int = 0) -> Tensor:
    """Copy `t` into a larger buffer, with its dimensions in `order`, outermost first."""
    strides = [0] * t.ndim
    extent = step
    for position, dim in enumerate(reversed(order)):
        strides[dim] = extent
        extent *= t.shape[dim] + (pad if position == 0 else 0)
    view = _buffer(t, offset + extent).as_strided(t.shape, strides, offset)
    return view.copy_(t)


def _buffer(t: Tensor, length: int) -> Tensor:
    """Return memory in which a kernel that ignores the layout reads wrong values, harmlessly."""
    # Integers may be indices, so the filling is made of the tensor's own values.
    filling = bits(t).flatten().flip(0)
    if t.dtype in FLOATS:
        filling = filling * 0.75 + 0.125
    return filling.repeat(length // t.numel() + 2).view(t.dtype)


def with_room(t: Tensor, before: int, after: int) -> Tensor:
    """Return a contiguous copy, with that many harmless elements on each side of it."""
    before = -(-before // 64) * 64  # It stays aligned.
    return _buffer(t, before + t.numel() + after)[before:][: t.numel()].view(t.shape).copy_(t)


def _transposed(t: Tensor) -> Tensor | None:
    return _place(t, [*range(t.ndim - 2), t.ndim - 1, t.ndim - 2]) if t.ndim >= 2 else None


def _reversed(t: Tensor) -> Tensor | None:
    return _place(t, range(t.ndim)[::-1]) if t.ndim >= 3 else None


def _channels_last(t: Tensor) -> Tensor | None:
    return _place(t, [0, *range(2, t.ndim), 1]) if t.ndim >= 4 else None


def _gapped(t: Tensor) -> Tensor | None:
    return _place(t, range(t.ndim), step=2) if t.ndim >= 1 else None


def _padded_rows(t: Tensor) -> Tensor | None:
    return _place(t, range(t.ndim), pad=3) if t.ndim >= 2 else None


def _offset(t: Tensor) -> Tensor | None:
    return _place(t, range(t.ndim), offset=1)


def _expanded(t: Tensor) -> Tensor | None:
    """Repeat the first slice with a stride of 0. This alone changes the values."""
    dims = [dim for dim, size in enumerate(t.shape) if size > 1]
    if not dims or not (t.is_floating_point() or t.is_complex() or t.dtype == torch.bool):
        return None
    if matrix_structure(t):
        return None
    first = t.narrow(dims[0], 0, 1)
    return _buffer(t, t.numel())[: first.numel()].view(first.shape).copy_(first).expand(t.shape)


LAYOUTS: dict[str, Callable[[Tensor], Tensor | None]] = {
    "transposed": _transposed,
    "with reversed dimensions": _reversed,
    "channels_last": _channels_last,
    "gapped": _gapped,
    "with padded rows": _padded_rows,
    "at an offset": _offset,
    "expanded": _expanded,
}


def relayouts(call: Call, indices: Sequence[int] | None = None) -> Iterator[Call]:
    """Yield the call with each layout, on all of its tensors and then on each alone."""
    for name, layout in LAYOUTS.items():
        changes = {}
        for i, t in call.operands.items():
            if not t.numel() or (indices is not None and i not in indices):
                continue
            if layout is _expanded and call.slots[i].written:
                continue
            if (view := layout(t)) is not None:
                changes[i] = view
        if changes:
            yield call.swap(changes, f"{call.names(changes)} {name}", Change.LAYOUT)
        if len(changes) > 1:
            for i in list(changes)[:_MAX_SINGLED_OUT]:
                yield call.swap({i: changes[i]}, f"{call.slots[i].name} {name}", Change.LAYOUT)


def contiguous(call: Call) -> Call:
    memory_format = torch.contiguous_format
    dense = call.swap({i: t.clone(memory_format=memory_format) for i, t in call.tensors.items()})
    return replace(dense, changes=tuple(c for c in call.changes if c != Change.LAYOUT))
