"""A sample at other sizes. Equal sizes stay equal, and what points into them stays valid."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations, product

import torch
from torch import Tensor

from opwright.auditing.calls import INDICES, Call, Change
from opwright.auditing.inputs.indices import Limits, resize_integers
from opwright.auditing.inputs.roles import integers, named_as_a_size
from opwright.auditing.inputs.values import draw, generator, tile

Sizes = Mapping[int, int]
"""Maps each size in the sample to the size that replaces it."""


def sizes_of(call: Call) -> list[int]:
    """Return the distinct sizes that may change, smallest first.

    Sizes 0 and 1 mean something, and so do a module's own sizes and the columns of a box.
    """
    if not call.tensors:  # A factory's sizes are integer arguments.
        return sorted({value for value in integers(call).values() if 1 < value < 1024})
    sizes, fixed = set(), {0, 1}
    for i, t in call.tensors.items():
        sizes |= {size - _fence_post(call, i) for size in t.shape}
        if call.slots[i].state:
            fixed |= set(t.shape)
        elif call.slots[i].role == "coordinates" and t.ndim > 1:
            fixed.add(t.shape[-1])
    return sorted(sizes - fixed)


def _fence_post(call: Call, i: int) -> int:
    """Return 1 for offsets that have one entry more than another tensor has rows, or else 0."""
    t = call.values[i]
    if call.slots[i].role != "offsets" or t[0] != 0:
        return 0
    others = {size for j, o in call.tensors.items() if j != i for size in o.shape}
    named = {value for j, value in integers(call).items() if named_as_a_size(call, j)}
    return int(len(t) - 1 in others | named and len(t) not in others)


def shapes_at(call: Call, sizes: Sizes) -> dict[int, list[int]]:
    shapes = {i: list(t.shape) for i, t in call.tensors.items()}
    for i, t in call.operands.items():
        post = _fence_post(call, i)
        shapes[i] = [sizes.get(size - post, size - post) + post for size in t.shape]
    return shapes


def resized(call: Call, sizes: Sizes, seed: int, by_chance: bool = False) -> Iterator[Call]:
    """Yield the call at other sizes, in each way that keeps it valid, the likeliest first.

    An integer argument that equals a size may be that size. With `by_chance`, only one that is
    named like a size is likely to be.
    """
    every = set(integers(call))
    named = {i for i in every if named_as_a_size(call, i) or not call.tensors}
    options: dict[tuple[object, ...], Call] = {}
    following, by_name, staying = (
        options.setdefault(tuple(c.values[i] for i in every), c) if c else None
        for c in (_resize(call, sizes, generator(seed), group) for group in (every, named, set()))
    )
    if following is not None and following is not by_name:
        moved = call.names(i for i in every - named if following.values[i] != call.values[i])
        guess = f"{moved} is a size" * bool(moved and not by_name)
        following = replace(following, rival=by_name, guess=guess)
        if by_chance and any(following.values[i] > call.values[i] for i in every - named):
            following = None  # It may count steps or samples, and then a large one is costly.
    likeliest = (by_name, following) if by_chance else (following, by_name)
    yield from dict.fromkeys(filter(None, (*likeliest, staying)))


def resized_but_for(call: Call, sizes: Sizes, seed: int, staying: int) -> Call | None:
    """Return the call at other sizes, with one integer as it was and the indices still below it."""
    return _resize(call, sizes, generator(seed), set(integers(call)) - {staying})


def _resize(call: Call, sizes: Sizes, rng: torch.Generator, following: set[int]) -> Call | None:
    shapes = shapes_at(call, sizes)
    extents = {}
    for i, t in call.tensors.items():
        extents[t.numel()] = math.prod(shapes[i])
    extents |= {size: sizes.get(size, size) for t in call.tensors.values() for size in t.shape}
    extents = {old: new for old, new in (extents | dict(sizes)).items() if old > 1}

    values: dict[int, object] = {}
    limits = list(extents.items())
    limits += [  # A paged cache is indexed by its first two dimensions together.
        (t.shape[:2].numel(), math.prod(shapes[i][:2]))
        for i, t in call.tensors.items()
        if t.ndim > 2
    ]
    for i, value in integers(call).items():
        if i in following and value in extents:
            values[i] = extents[value]
            continue
        limits.append((value, value))
        # It may be a position, or a count, along a dimension that is now too short for it.
        if any(0 < new <= abs(value) <= old != new for old, new in sizes.items()):
            return None

    for i, t in call.operands.items():
        role = call.slots[i].role
        if t.dtype in INDICES and t.numel() and math.prod(shapes[i]):
            values[i] = resize_integers(t, role, shapes[i], Limits(limits), rng, bool(call.written))
        elif role == "coordinates":
            shrunk = [new for old, new in sizes.items() if new < old and old not in t.shape[:-1]]
            inside = not t.numel() or all(new > t.max() + 1 for new in shrunk)
            values[i] = tile(t, shapes[i]) if inside else None
        elif role in ("offsets", "lengths") and any(new for _, new in limits):
            return None  # No segment is left to hold the rows.
        elif t.numel() == 1 and shapes[i] == list(t.shape):
            values[i] = t  # It is a scalar, such as a scale.
        else:
            values[i] = draw(t, shapes[i], rng)
        if values[i] is None:
            return None

    note = ", ".join(f"{old} to {new}" for old, new in sizes.items() if old != new)
    kind = Change.SIZE if all(sizes.values()) else Change.EMPTY
    result = call.swap(values, f"sizes changed from {note}", Change.VALUES, kind)
    kept = _with_ranges(call, result, sizes)
    return with_longest(call, kept) if kept and _fits_its_pages(call, kept) else None


def _with_ranges(call: Call, result: Call, sizes: Sizes) -> Call | None:
    """Keep pairs of tensors, such as starts and ends, in which one never exceeds the other."""
    pointers = [i for i, t in call.operands.items() if t.dtype in INDICES and t.numel() > 1]
    for i, j in permutations(pointers, 2):
        low, high = call.values[i], call.values[j]
        if low.shape != high.shape or not (low <= high).all() or low.equal(high):
            continue
        strict = int((low < high).all())
        a, b = result.values[i], result.values[j]
        if a.shape != b.shape or not (a + strict <= b).all():
            shrunk = any(new <= high.max() and new < old for old, new in sizes.items())
            if shrunk or {call.slots[k].role for k in (i, j)} != {"index"}:
                return None  # Repeating the sample's pairs would break another relation.
            result = result.swap({k: tile(call.values[k], a.shape) for k in (i, j)})
    return result


def _fits_its_pages(call: Call, result: Call) -> bool:
    """A length must not exceed a table's columns times the size of a page, whichever that is."""
    tables = [i for i, t in call.operands.items() if t.dtype in INDICES and t.ndim == 2]
    pages = [(value, result.values[i]) for i, value in integers(call).items()]
    for i, t in call.operands.items():
        pages += zip(t.shape[1:], result.values[i].shape[1:], strict=True) if t.ndim > 2 else ()
    for table, (old_page, new_page) in product(tables, pages):
        old, new = old_page * call.values[table].shape[1], new_page * result.values[table].shape[1]
        for i, t in call.operands.items():
            is_length = t.dtype in INDICES and t.ndim == 1 and call.slots[i].role != "offsets"
            if (
                is_length
                and result.values[i].numel()
                and t.max() <= old > new < result.values[i].max()
            ):
                return False
    return True


def with_longest(call: Call, result: Call) -> Call:
    """Keep an argument such as `max_len` as large as the longest segment."""
    for i in call.operands:
        if call.slots[i].role not in ("offsets", "lengths") or not result.values[i].numel():
            continue
        old, new = (_longest(c.values[i], call.slots[i].role) for c in (call, result))
        for j, value in integers(call).items():
            bounds = "max" in call.slots[j].name or (value == old and result.values[j] == value)
            if bounds and value >= old and new > result.values[j]:
                result = result.swap({j: new})
    return result


def _longest(t: Tensor, role: str) -> int:
    return int((t.diff() if role == "offsets" and len(t) > 1 else t).max())
