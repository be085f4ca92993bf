"""Tell from a sample what its tensors are for, so that derived inputs keep their relations.

A role is a guess. It only narrows what is tried, and never makes a check fail.
"""

import re

from torch import Tensor

from opwright.auditing.calls import FLOATS, INDICES, Call, Role

_INDEX = re.compile(
    r"ind(ex|ices)|idx|(^|_)(ids?|slots?|labels?|targets?|batch|perm|order)($|_)", re.I
)
_OFFSETS = re.compile(r"offset|ptr|^cu_|cumu|cumsum|splits|bounds|(^|_)(starts?|ends?)($|_)", re.I)
_LENGTHS = re.compile(r"len(gth)?s?($|_)|counts?($|_)|sizes|shapes|(^|_)num_|repeats|_per_", re.I)
_COORDINATES = re.compile(r"box|(^|_)rois?($|_)|coord", re.I)
_NEVER_A_SIZE = re.compile(
    r"(dim|dims|dimension|axis|axes)\d?|(start|end|batch|seq|source|target|split|cat)_dim"
    r"|\w+_ax[ie]s|kernel_size|stride|(output_)?padding|dilation|reduction|mode|seed"
)
_A_SIZE = re.compile(
    r"(dim_)?sizes?|shape|len|length|numel|(n_?|num_)?(rows|cols|elements|tokens|segments|nodes)"
)


def with_roles(call: Call) -> Call:
    for i, t in call.operands.items():
        if t.dtype in INDICES and t.numel():
            call = call.relabel([i], role=_integer_role(call, i))
        elif t.dtype in FLOATS and t.numel() and _holds_coordinates(call, i):
            call = call.relabel([i], role="coordinates")
    return call


def integers(call: Call) -> dict[int, int]:
    """Return the integer arguments that may be sizes, or positions along a dimension."""
    return {
        i: value
        for i, (slot, value) in enumerate(zip(call.slots, call.values, strict=True))
        if type(value) is int
        and "int" in slot.type.lower()
        and not _NEVER_A_SIZE.fullmatch(slot.argument)
    }


def named_as_a_size(call: Call, i: int) -> bool:
    return bool(_A_SIZE.fullmatch(call.slots[i].argument))


def extents(call: Call, beside: int | None = None) -> set[int]:
    """Return all that an integer may count up to: sizes, numbers of rows, integer arguments."""
    found = set(integers(call).values())
    for i, t in call.tensors.items():
        if i != beside:
            found |= {*t.shape, t.numel(), t.shape[:2].numel()}
    return {extent for extent in found if extent > 0}


def _integer_role(call: Call, i: int) -> Role:
    t, name, known = call.values[i], call.slots[i].argument, extents(call, beside=i)
    rising = t.ndim == 1 and len(t) > 1 and bool((t.diff() >= 0).all()) and t[0] >= 0
    if _OFFSETS.search(name) and rising:
        return "offsets"
    if _LENGTHS.search(name) or _OFFSETS.search(name):
        return "lengths"
    if not _INDEX.search(name) and t.ndim == 1 and len(t) > 1:
        one_a_row = any(o.shape[:1] == t.shape for j, o in call.inexact.items() if j != i)
        if rising and int(t[-1]) in known and not (one_a_row and (t.diff() <= 1).all()):
            return "offsets"
        if t.sort().values.tolist() == list(range(len(t))):
            return "index"
        if t.min() >= 0 and int(t.sum()) in known and int(t.sum()) > t.max() and not one_a_row:
            return "lengths"
    return "index" if t.max() <= max(extents(call), default=0) or _INDEX.search(name) else "data"


def _holds_coordinates(call: Call, i: int) -> bool:
    """Boxes, points in pixels, or labels: numbers that point into another tensor."""
    t: Tensor = call.values[i]
    others = [o for j, o in call.operands.items() if j != i and o.shape != t.shape]
    if _COORDINATES.search(call.slots[i].argument):
        return True
    if not others or t.min() < 0 or t.max() < 2 or i == min(call.floats):
        return False
    few_columns = t.ndim >= 2 and t.shape[-1] <= 6 and any(o.ndim >= 3 for o in others)
    return few_columns or (t.equal(t.round()) and bool(t.min() < t.max()))
