"""Integer tensors at other sizes: indices stay in range, and offsets and lengths still add up."""

import math

import torch
from torch import Tensor

from opwright.auditing.calls import Role
from opwright.auditing.inputs.values import is_sorted, permutation, tile


class Limits(list[tuple[int, int]]):
    """Each extent that an integer may count up to, as it was and as it will be."""

    def above(self, value: int) -> int | None:
        """Return the least new extent of those that were above `value`."""
        return min((new for old, new in self if old > value), default=None)

    def at(self, value: int) -> int | None:
        return next((new for old, new in self if old == value), None)


def resize_integers(
    t: Tensor, role: Role, shape: list[int], limits: Limits, rng: torch.Generator, writes: bool
) -> Tensor | None:
    """Return the tensor in a new shape, or None if no valid one follows."""
    if role == "offsets":
        return _offsets(t, shape[0], limits, rng)
    if role == "lengths":
        return _lengths(t, shape, limits, rng)
    return _indices(t, shape, limits, rng, writes)


def _split(total: int, parts: int, least: int, rng: torch.Generator) -> Tensor | None:
    """Return `parts` uneven lengths that add up to `total`."""
    spare = total - parts * least
    if spare < 0 or parts < 1:
        return None
    cuts = torch.randint(spare + 1, (parts - 1,), generator=rng, device="cpu").sort().values
    return cuts.diff(prepend=cuts.new_zeros(1), append=cuts.new_full((1,), spare)) + least


def _offsets(t: Tensor, count: int, limits: Limits, rng: torch.Generator) -> Tensor | None:
    last, from_zero = int(t[-1]), int(t[0] == 0)
    total = limits.at(last)
    if total is None:  # They hold only where each segment starts.
        total = last if (bound := limits.above(last)) is None else bound - 1
    if (count, total) == (len(t), last):
        return t
    lengths = _split(total, count - from_zero, int(t.diff().min() > 0), rng)
    if lengths is None:
        return None
    return torch.cat([lengths.new_zeros(from_zero), lengths.cumsum(0)]).to(t)


def _lengths(t: Tensor, shape: list[int], limits: Limits, rng: torch.Generator) -> Tensor | None:
    total, top, least = int(t.sum()), int(t.max()), int(t.min() > 0)
    if t.numel() > 1 and t.min() >= 0 and (new := limits.at(total)) is not None:
        same = (new, shape) == (total, list(t.shape))
        lengths = t if same else _split(new, math.prod(shape), least, rng)
        return None if lengths is None else lengths.reshape(shape).to(t)
    # Each is at most some size. They may also have to fit into one together.
    longest = limits.above(top - 1)
    lengths = tile(t, shape) if longest is None else tile(t, shape).clamp(max=longest)
    room = limits.above(total)
    return None if lengths.min() < least or (room is not None and lengths.sum() > room) else lengths


def _indices(
    t: Tensor, shape: list[int], limits: Limits, rng: torch.Generator, writes: bool
) -> Tensor | None:
    """Keep them below every extent that they were below."""
    top = int(t.max())
    tiled = tile(t, shape)
    bound = limits.above(top)
    end = limits.at(top)
    same_bound = bound == min((old for old, _ in limits if old > top), default=None)
    if same_bound and t.shape == tiled.shape and (end is None or end >= top):
        return t
    if end is not None and end < top:  # Perhaps lengths.
        tiled = tiled.clamp(max=end)
    if bound is None:
        return tiled.sort().values if is_sorted(t) else tiled
    if bound == 0:
        return None

    # A scatter's result is defined only while its indices are distinct.
    valid = t[t >= 0]
    if t.ndim and valid.numel() > 1 and valid.unique().numel() == valid.numel():
        if tiled.numel() <= bound:
            distinct = permutation(bound, rng)[: tiled.numel()].view(shape).to(t)
            distinct = torch.where(tiled < 0, tiled.clamp(min=-bound), distinct)
            return _sorted_like(t, _with_markers(distinct, tiled, limits))
        if t.ndim == 1 or writes:
            return None
    for dim in reversed(range(t.ndim)) if t.min() >= 0 else ():
        if t.shape[dim] > 1 and t.sort(dim).values.diff(dim=dim).all():
            if shape[dim] > bound:
                return None
            ranks = torch.rand(shape, generator=rng, device="cpu").argsort(dim)
            return (ranks.sort(dim).values if is_sorted(t) else ranks).to(t)

    if limits.at(top + 1) is not None:  # They named the last row, so let them reach the new ones.
        tiled = torch.where(tiled == top, bound - 1, tiled)
    wrapped = _with_markers(tiled.fmod(bound), tiled, limits)
    if t.min() > 0:  # Zero may be invalid, as it is for a divisor or a length.
        wrapped = wrapped.clamp(min=1)
        if bound == 1:
            return None
    return wrapped.sort().values if is_sorted(t) else wrapped


def _with_markers(indices: Tensor, tiled: Tensor, limits: Limits) -> Tensor:
    """A value far below zero is a marker, such as a loss's ignore_index, and so is -1."""
    return torch.where((tiled == -1) | (tiled < -max(old for old, _ in limits)), tiled, indices)


def _sorted_like(t: Tensor, indices: Tensor) -> Tensor:
    if not is_sorted(t):
        return indices
    indices = indices.sort().values
    indices[..., 0] *= int(t[..., 0].any())  # It may be offsets, which start at 0.
    return indices
