"""A sample at other sizes. Sizes that were equal stay equal, and indices stay valid."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from opwright.auditing.calls import Call
from opwright.auditing.values import draw, is_sorted, permutation, tile

Sizes = Mapping[int, int]
"""Maps each size in the sample to the size that replaces it."""

_NEVER_A_SIZE = re.compile(
    r"(\w+_)?(dim|dims|dimension|axis|axes)\d?|kernel_size|stride|(output_)?padding|dilation|reduction|mode|seed"
)


def sizes_of(call: Call) -> list[int]:
    """Return the distinct sizes, smallest first. Sizes 0 and 1 mean something, and are kept."""
    return sorted({size for t in call.tensors.values() for size in t.shape if size > 1})


def integers(call: Call) -> dict[int, int]:
    """Return the integer arguments that may be sizes, or positions along a dimension."""
    return {
        i: value
        for i, (slot, value) in enumerate(zip(call.slots, call.values, strict=True))
        if type(value) is int
        and "int" in slot.type.lower()
        and not _NEVER_A_SIZE.fullmatch(slot.name.partition("[")[0])
    }


def resize(call: Call, sizes: Sizes, rng: torch.Generator, follow: bool) -> Call | None:
    """Return the call at other sizes, or None if it cannot be kept valid.

    With `follow`, an integer argument that equals a size, or a tensor's number of elements,
    changes with it.
    """
    shapes = {i: [sizes.get(size, size) for size in t.shape] for i, t in call.tensors.items()}
    extents = {t.numel(): math.prod(shapes[i]) for i, t in call.tensors.items() if t.numel() > 1}
    extents |= {size: sizes.get(size, size) for size in sizes_of(call)} | dict(sizes)

    changes: dict[int, object] = {}
    limits = list(extents.items())
    for i, value in integers(call).items():
        if follow and value in extents:
            changes[i] = extents[value]
            continue
        limits.append((value, value))
        # It may be a position, or a count, along a dimension that is now too short for it.
        if any(0 < new <= abs(value) < old for old, new in sizes.items()):
            return None

    for i, t in call.tensors.items():
        if t.dtype in (torch.int64, torch.int32) and t.numel() and math.prod(shapes[i]):
            changes[i] = _indices(t, shapes[i], limits, rng)
            if changes[i] is None:
                return None
        else:
            changes[i] = draw(t, shapes[i], rng)
    note = ", ".join(f"{old} to {new}" for old, new in sizes.items() if old != new)
    return call.swap(changes, f"sizes changed from {note}")


def _indices(
    t: Tensor, shape: list[int], limits: list[tuple[int, int]], rng: torch.Generator
) -> Tensor | None:
    """Resize integers so that they stay below every extent that they were below."""
    top = int(t.max())
    tiled = tile(t, shape)
    bound = min((new for old, new in limits if old > top), default=None)
    ends = [new for old, new in limits if old == top]

    if t.ndim == 1 and is_sorted(t) and t[0] == 0 and ends:  # Offsets, from 0 to a length.
        if shape[0] < 2:
            return None
        return (torch.arange(shape[0]) * ends[0] // (shape[0] - 1)).to(t)
    if ends and ends[0] < top:  # Perhaps lengths.
        tiled = tiled.clamp(max=ends[0])
    if bound is None:
        return tiled.sort().values if is_sorted(t) else tiled
    if bound == 0:
        return None

    # A scatter's result is defined only while its indices are distinct.
    if t.ndim and t.min() >= 0:
        if t.unique().numel() == t.numel() and tiled.numel() <= bound:
            distinct = permutation(bound, rng)[: tiled.numel()].view(shape).to(t)
            if is_sorted(t):
                distinct = distinct.sort().values
                distinct[..., 0] *= int(t[..., 0].any())  # Offsets start at 0.
            return distinct
        for dim in reversed(range(t.ndim)):
            if t.shape[dim] > 1 and t.sort(dim).values.diff(dim=dim).all():
                if shape[dim] > bound:
                    return None
                ranks = torch.rand(shape, generator=rng, device="cpu").argsort(dim)
                return (ranks.sort(dim).values if is_sorted(t) else ranks).to(t)

    # A value far below zero is a marker, such as a loss's ignore_index.
    wrapped = torch.where(tiled < -max(old for old, _ in limits), tiled, tiled.fmod(bound))
    return wrapped.sort().values if is_sorted(t) else wrapped
