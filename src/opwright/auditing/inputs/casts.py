"""A call in other dtypes."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from opwright.auditing.calls import COMPLEX, FLOATS, Call, dtype_name
from opwright.auditing.subject import Run, Subject
from opwright.auditing.verdicts import Refused


def main_dtype(call: Call) -> torch.dtype | None:
    """Return the dtype of the largest floating-point tensor, or else of a dtype argument."""
    tensors = [t for i, t in call.floats.items() if not call.slots[i].keeps_dtype]
    if tensors:
        return max(tensors, key=lambda t: t.numel()).dtype
    return next((v for v in call.values if isinstance(v, torch.dtype) and v in FLOATS), None)


def in_float64(call: Call) -> Call:
    """Return the call with every tensor in all the digits that there are, for the reference."""
    values: dict[int, object] = {
        i: t.to(torch.complex128 if t.dtype in COMPLEX else torch.float64)
        for i, t in call.inexact.items()
    }
    return call.swap(values | _dtype_arguments(call, FLOATS, torch.float64))


def casts(call: Call, dtype: torch.dtype) -> Iterator[Call]:
    """Yield the call with its data in `dtype`: first all of it, then with fewer of its tensors.

    Many kernels want a scale, a weight or statistics in float32, whatever the data's dtype.
    """
    own = main_dtype(call)
    if own is None or own == dtype:
        yield call
        return
    data = {
        i: t for i, t in call.floats.items() if t.dtype == own and not call.slots[i].keeps_dtype
    }
    ranked = sorted(data, key=lambda i: -data[i].numel())
    largest = data[ranked[0]].numel() if data else 0
    groups = [
        ranked,
        [i for i in ranked if data[i].numel() > 1],
        [i for i in ranked if data[i].ndim == data[ranked[0]].ndim and data[i].numel() > 1],
        [i for i in ranked if data[i].numel() == largest],
        [i for i in ranked if not call.slots[i].written],
        *([i for i in ranked if i != kept] for kept in ranked[:0:-1][:4]),
        ranked[:1],
        list(data)[:1],
    ]
    for group in dict.fromkeys(tuple(g) for g in groups if g or not data):
        kept = call.names(i for i in data if i not in group)
        values = {i: data[i].to(dtype) for i in group} | _dtype_arguments(call, (own,), dtype)
        yield call.swap(values, kept and f"{kept} kept in {dtype_name(own)}", dtype)


def run_in(subject: Subject, call: Call, dtype: torch.dtype) -> Run:
    """Run the first of the casts that the operator takes, or raise its refusal of the first."""
    candidates = casts(call, dtype)
    try:
        return subject.record(next(candidates), what=dtype_name(dtype))
    except Refused:
        for candidate in candidates:
            with suppress(Refused):
                return subject.record(candidate)
        raise


def cast_like(call: Call, model: Call) -> Call:
    """Return `call` in the dtypes of `model`."""
    values: dict[int, object] = {i: call.values[i].to(t.dtype) for i, t in model.floats.items()}
    return call.swap(values | {i: v for i, v in enumerate(model.values) if type(v) is torch.dtype})


def _dtype_arguments(
    call: Call, old: tuple[torch.dtype, ...], new: torch.dtype
) -> dict[int, torch.dtype]:
    return {i: new for i, v in enumerate(call.values) if isinstance(v, torch.dtype) and v in old}
