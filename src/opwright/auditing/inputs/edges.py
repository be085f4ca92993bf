"""The values that break kernels: extremes, zeros, empty masks, odd indices and odd operands."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from opwright.auditing.calls import FLOATS, Call, Change, Outputs
from opwright.auditing.inputs.casts import main_dtype, run_in
from opwright.auditing.inputs.layouts import contiguous, with_room
from opwright.auditing.inputs.resizing import with_longest
from opwright.auditing.inputs.roles import extents, integers
from opwright.auditing.inputs.survey import Survey
from opwright.auditing.inputs.values import (
    bits,
    free_values,
    is_sorted,
    magnitude,
    matrix_structure,
    same_results,
    widen,
)
from opwright.auditing.subject import Subject
from opwright.auditing.verdicts import Avoided, Fault, Refused
from opwright.emulator.state import STATE

Kind = Literal[
    "large", "huge", "small", "zeros", "mask", "index", "negative", "marker", "size 1", "member"
]

_MAX_SINGLED_OUT = 4
_A_MARKER = re.compile(r"ignore_|pad(ding)?_(idx|id|index|slot)", re.I)
_A_PROBABILITY = re.compile(r"prob|opac|alpha", re.I)
_A_PERMUTATION = re.compile(r"perm|order|inverse|uniq", re.I)


class Edge(NamedTuple):
    kind: Kind
    call: Call


def edges(subject: Subject, survey: Survey) -> Iterator[Edge]:
    """Yield those for which the reference has a finite answer. Without one, each is a guess."""
    sample, medium = contiguous(survey.sample), survey.medium
    candidates = [*_indices(subject, sample), *_masks(sample)]
    if subject.reference is not None:
        candidates += [*_magnitudes(sample), *_in_float16(subject, sample), *_zeros(sample)]
        candidates += [*_negative_indices(subject, sample), *_segments(sample)]
        candidates += [*_sizes_of_one(subject, sample), *_empty_members(sample)]
        candidates += [
            *_skipped_indices(sample),
            *_integer_limits(sample),
            *_one_long_segment(survey),
        ]
        # A vectorised loop and its tail are separate code, and a small sample reaches only one.
        if medium is not None:
            candidates += [*_indices(subject, medium), *_zeros(medium)]
            candidates += [edge for edge in _magnitudes(medium) if edge.kind == "large"]
    for kind, call in candidates:
        if subject.reference is None:
            yield Edge(kind, replace(call, guess="the operator is meant to take such an input"))
        elif (expected := subject.expected(call)) is not None and _is_finite(expected):
            yield Edge(kind, call)


def _edge(kind: Kind, call: Call, values: dict[int, Tensor], what: str, guess: str = "") -> Edge:
    changes = (Change.VALUES, Change.EDGE)
    return Edge(kind, call.swap(values, f"{call.names(values)} {what}", *changes, guess=guess))


def _is_finite(outputs: Outputs) -> bool:
    return all(widen(t).isfinite().all() for t in outputs.values())


def _groups(tensors: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """Each of the first few alone, and all together."""
    alone = [{i: t} for i, t in list(tensors.items())[:_MAX_SINGLED_OUT]]
    return alone + [tensors] * (len(tensors) > 1)


def _unconstrained(call: Call) -> dict[int, Tensor]:
    """Leave out masks, probabilities, unit vectors and special matrices, which must stay so."""

    def is_constrained(t: Tensor) -> bool:
        if t.is_complex() or t.ndim == 0 or t.shape[-1] < 2:
            return False
        wide = t.double()
        norms = (wide.sum(-1), wide.square().sum(-1), wide.exp().sum(-1))
        two_valued = ((t == 0) | (t == 1)).all() and t.any() and not t.all()
        special = two_valued or matrix_structure(t) or t.isinf().any()
        return bool(special) or any(((norm - 1).abs() < 1e-2).all() for norm in norms)

    def is_probability(i: int, t: Tensor) -> bool:
        named = _A_PROBABILITY.search(call.slots[i].name)
        return bool(named and ((widen(t) >= 0) & (widen(t) <= 1)).all())

    tensors = {i: t for i, t in free_values(call).items() if t.numel()}
    return {i: t for i, t in tensors.items() if not is_constrained(t) and not is_probability(i, t)}


def _magnitudes(call: Call) -> Iterator[Edge]:
    # exp overflows from 89, an int32 from 2e9, and a square in float32 from 2e19.
    scales: list[tuple[Kind, float]] = [("large", 1e2), ("huge", 1e4), ("huge", 1e12)]
    scales += [("small", 1e-4), ("small", 1e-12), ("huge", 1e25), ("small", 1e-25)]
    for group in _groups(_unconstrained(call)):
        for kind, scale in scales:
            values = {i: t * (scale / (magnitude(t) or 1.0)) for i, t in group.items()}
            if all(t.isfinite().all() and t.any() for t in values.values()):
                usual = 1e-20 < scale < 1e20
                guess = "" if usual else "it should take values whose square float32 cannot hold"
                yield _edge(kind, call, values, f"scaled to about {scale:g}", guess)
        if len(group) == 1 and all(t.dtype in FLOATS and t.min() < 0 for t in group.values()):
            for shift in (200, -200):
                values = {i: t + shift for i, t in group.items()}
                yield _edge("large", call, values, f"shifted by {shift}")


def _in_float16(subject: Subject, call: Call) -> Iterator[Edge]:
    """A square overflows float16 from 256, and vanishes below 0.0002."""
    if main_dtype(call) in (None, torch.float16):
        half = call
    else:
        try:
            half = run_in(subject, call, torch.float16).call
        except (Refused, Avoided, Fault):
            return
    data = {i: t for i, t in _unconstrained(half).items() if t.dtype == torch.float16}
    for i, t in list(data.items())[:2]:
        scaled = (t.double() * (500 / (magnitude(t) or 1.0))).half()
        yield _edge("huge", half, {i: scaled}, "scaled to about 500")
        yield _edge("zeros", half, {i: _first_row(t, 0)}, "with a row of zeros")


def _first_row(t: Tensor, value: float) -> Tensor:
    changed = t.clone(memory_format=torch.contiguous_format)
    changed.view(-1, t.shape[-1] if t.ndim > 1 else 1)[0] = value
    return changed


def _zeros(call: Call) -> Iterator[Edge]:
    for group in _groups(_unconstrained(call)):
        yield _edge(
            "zeros", call, {i: _first_row(t, 0) for i, t in group.items()}, "with a row of zeros"
        )
        yield _edge("zeros", call, {i: torch.zeros_like(t) for i, t in group.items()}, "all zeros")


def _masks(call: Call) -> Iterator[Edge]:
    for i, t in call.operands.items():
        if not t.numel() or call.slots[i].written or bits(t) is not t or t.is_complex():
            continue
        named = "mask" in call.slots[i].name
        fillings: tuple[float, ...] = ()
        if t.dtype == torch.bool or (named and ((t == 0) | (t == 1)).all()):
            fillings = (0, 1)  # Either may mean "keep".
        elif t.dtype in FLOATS and (t == -torch.inf).any():
            fillings = (-torch.inf,)
        for value in fillings:
            shown = bool(value) if t.dtype == torch.bool else value
            yield _edge("mask", call, {i: _first_row(t, value)}, f"with a row that is all {shown}")
            yield _edge("mask", call, {i: torch.full_like(t, value)}, f"all {shown}")


def _index_tensors(call: Call) -> dict[int, Tensor]:
    return {
        i: t
        for i, t in call.operands.items()
        if call.slots[i].role == "index" and not call.slots[i].written and t.max() >= 0
    }


def _answer(subject: Subject, call: Call) -> Outputs | None:
    with suppress(Refused, Avoided, Fault):
        return (subject.run_reference if subject.reference else subject.run)(call)
    return None


def _indices(subject: Subject, call: Call) -> Iterator[Edge]:
    """One index many times, which also leaves the others unused."""
    for i, t in _index_tensors(call).items():
        if t.numel() < 2 or _overwrites(subject, call, i):
            continue
        guess = ""
        if _A_PERMUTATION.search(call.slots[i].name) and t.unique().numel() == t.numel():
            guess = f"{call.slots[i].name} need not be a permutation"
        # The first of a row is valid for the whole row, even if rows count different things.
        repeated = t[..., :1].expand(t.shape).contiguous()
        if t.ndim > 1 and t.shape[-1] <= 4 < t.shape[0]:
            repeated = t[:1].expand(t.shape).contiguous()
        if repeated.min() >= 0:
            yield _edge("index", call, {i: repeated}, "with one index repeated", guess)
        if t.ndim == 1 and t.min() < t.max():
            last = torch.where(t == t[t >= 0].min(), t.max(), t)
            last = last.sort().values if is_sorted(t) else last
            yield _edge("index", call, {i: last}, "with its lowest index unused", guess)


def _overwrites(subject: Subject, call: Call, i: int) -> bool:
    """Whether the last of two equal indices wins. On a GPU either may, so repeats mean nothing."""
    t = call.values[i]
    valid = t[t >= 0]
    low, high = int(valid.min()), int(valid.max())
    if low == high:
        return False
    for dim in range(t.ndim):
        if t.shape[dim] < 2:
            continue
        if t.shape[dim] == 2:  # Too short to tell, so only an operator that writes is suspected.
            if call.written or t.ndim == 1:
                return bool(call.written)
            continue
        before = torch.full_like(t, low)
        before.select(dim, -1).fill_(high)
        after = before.clone()
        after.select(dim, 0).fill_(high)  # This entry is overwritten later, whichever it is.
        if same_results(
            _answer(subject, call.swap({i: before})), _answer(subject, call.swap({i: after}))
        ):
            return True
    return False


def _negative_indices(subject: Subject, call: Call) -> Iterator[Edge]:
    for i, t in _index_tensors(call).items():
        # A GPU kernel refuses with an assertion, after which the process cannot use the GPU.
        if t.min() < 0 or not (t.is_cpu or STATE.gpus):
            continue
        minus_one, zero = (_answer(subject, call.swap({i: _with_one(t, -1, n)})) for n in (-1, 0))
        if same_results(minus_one, zero):
            continue  # It is a count, or it is clamped.
        # It replaces the highest, so that the last row is not named twice.
        negative = _with_one(t, 0 if is_sorted(t) else int(t.argmax()), -1)
        # A kernel that takes -1 as it comes then reads the room before a tensor, and no more.
        tensors = {j: o for j, o in call.operands.items() if o.ndim and o.numel()}
        roomy = call.swap({j: with_room(o, o[:1].numel(), 0) for j, o in tensors.items()})
        yield _edge("negative", roomy, {i: negative}, "with an index of -1")


def _with_one(t: Tensor, position: int, value: int) -> Tensor:
    changed = t.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[position] = value
    return changed


def _skipped_indices(call: Call) -> Iterator[Edge]:
    """The marker for an entry to skip, which the sample holds or an argument names."""
    named = [v for i, v in integers(call).items() if _A_MARKER.search(call.slots[i].name)]
    for i, t in _index_tensors(call).items():
        for marker in named[:1] or t[t < 0].tolist()[:1]:
            yield _edge("marker", call, {i: _with_one(t, 0, marker)}, f"with one {marker}")
            if not call.written:  # If it is no marker, but the last row, that would repeat.
                yield _edge("marker", call, {i: torch.full_like(t, marker)}, f"all {marker}")


def _integer_limits(call: Call) -> Iterator[Edge]:
    """Quantised data at the ends of its range, where a narrow sum or a negation wraps."""
    for i, t in call.operands.items():
        if t.dtype in (torch.int8, torch.uint8, torch.int16) and t.numel() and t.max() > 1:
            for value in (torch.iinfo(t.dtype).min, torch.iinfo(t.dtype).max):
                yield _edge("huge", call, {i: _first_row(t, value)}, f"with a row of {value}")


def _segments(call: Call) -> Iterator[Edge]:
    for i, t in call.operands.items():
        role, moved = call.slots[i].role, t.clone(memory_format=torch.contiguous_format)
        if role == "offsets" and len(t) > 2:
            moved[1] = t[0] if t[0] == 0 else t[2]
        elif role == "lengths" and t.numel() > 1:
            moved.view(-1)[0] = 0
            if int(t.sum()) in extents(call, beside=i):
                moved.view(-1)[1] += t.flatten()[0]
        else:
            continue
        edge = _edge("index", call, {i: moved}, "with an empty segment")
        yield edge._replace(call=with_longest(call, edge.call))


def _one_long_segment(survey: Survey) -> Iterator[Edge]:
    """A kernel may split a long segment between threads, and an uneven split hardly makes one."""
    for i in (i for i, slot in enumerate(survey.sample.slots) if slot.role == "offsets"):
        calls = [survey.sample, *(variant.call for variant in survey.large if variant.is_cheap)]
        call = max(calls, key=lambda call: int(call.values[i][-1]))
        moved = call.values[i].clone(memory_format=torch.contiguous_format)
        moved[1:] = moved[-1].item()
        edge = _edge("index", call, {i: moved}, "with all rows in the first segment")
        yield edge._replace(call=with_longest(call, edge.call))


def _sizes_of_one(subject: Subject, call: Call) -> Iterator[Edge]:
    """If the reference broadcasts such an operand, the kernel must do so too, or refuse it."""
    operands = {i: t for i, t in call.operands.items() if t.ndim and t.numel()}
    for i, t in list(operands.items())[:_MAX_SINGLED_OUT]:
        if call.slots[i].written or call.slots[i].role not in ("data", "index"):
            continue
        for dim in (0, 1) if t.ndim > 3 else (0,):  # The batch, and the heads or channels.
            others = [o for j, o in operands.items() if j != i and o.ndim > dim]
            if t.shape[dim] > 1 and any(o.shape[dim] == t.shape[dim] for o in others):
                one = with_room(t.narrow(dim, 0, 1), 0, t.numel())
                edge = _edge("size 1", call, {i: one}, f"of size 1 in dimension {dim}")
                whole = call.swap({i: one.expand(t.shape).contiguous()})
                if same_results(_answer(subject, edge.call), _answer(subject, whole), rtol=1e-2):
                    yield edge


def _empty_members(call: Call) -> Iterator[Edge]:
    lists: dict[str, list[int]] = {}
    for i, t in call.operands.items():
        if call.slots[i].argument != call.slots[i].name and t.ndim:
            lists.setdefault(call.slots[i].argument, []).append(i)
    for position in (0, 1, -1):
        members = {indices[position] for indices in lists.values() if len(indices) > abs(position)}
        for dim in range(min((call.values[i].ndim for i in members), default=0)):
            values = {i: call.values[i].narrow(dim, 0, 0).clone() for i in sorted(members)}
            yield _edge("member", call, values, "empty")
