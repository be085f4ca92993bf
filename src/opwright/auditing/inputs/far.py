"""Inputs whose offsets pass 2**31, made of memory that is hardly touched and so costs nothing.

Only the emulator can be given these, since it stops an access whose offset has wrapped. They must
never be copied, filled or read whole.
"""

import math
import mmap
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Change
from opwright.auditing.inputs.roles import integers, named_as_a_size
from opwright.auditing.verdicts import NotRun
from opwright.internals import Spy, poisoned_memory, pytree, relabelled, schema, tensors_in

FAR = 2**31 + 2**16
FARTHER = 9 * 2**30
"""So many elements that an unsigned 32-bit offset cannot reach the second half of them."""
_HUGE = 2**27
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it from Python 3.13 on.
_ALLOCATES = re.compile(r"aten::(new_)?(empty|zeros)\w*(\.\w+)?")
_A_POSITION = re.compile(r"pos|slot|index|idx|(^|_)row$", re.I)


@contextmanager
def untouched() -> Iterator[None]:
    """Let no built-in operator touch a huge tensor. All new memory holds zeros, and so does a
    floating-point result that it would take a huge tensor to compute."""

    def see(op: Any, args: Any, kwargs: Any) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        sizes = [t.numel() for t in tensors_in((args, kwargs))]
        lists = [a for a in args if isinstance(a, list | tuple)]
        sizes += [math.prod(a) for a in lists if all(type(n) is int for n in a)]
        if "arange" in op.name():
            sizes += [n for n in args if type(n) is int]
        allocates = _ALLOCATES.fullmatch(op.name())
        if max(sizes, default=0) <= _HUGE:
            result = op(*args, **kwargs)
            if allocates:
                result.untyped_storage().fill_(0)
            return result
        args_on_meta, options = pytree.tree_map_only(Tensor, _on_meta, (args, kwargs))
        if any(argument.name == "device" for argument in schema(op).arguments):
            options["device"] = torch.device("meta")
        plan = op(*args_on_meta, **options)
        is_data = isinstance(plan, Tensor) and (allocates or plan.is_floating_point())
        if not is_data or schema(op).is_mutable:  # Zeros would not do for indices or conditions.
            raise MemoryError(f"{op.name()} would touch all of a huge tensor")
        length = plan.untyped_storage().nbytes() // plan.itemsize
        device = kwargs.get("device") or next((t.device for t in tensors_in(args)), "cpu")
        memory = zeros(plan.new_empty(0, device=device), [length])
        return memory.as_strided(plan.shape, plan.stride()).detach()

    # A later tensor at a freed one's address would be credited with the accesses to that one.
    kept = []

    def see_and_keep(op: Any, args: Any, kwargs: Any) -> Any:
        result = see(op, args, kwargs)
        if _ALLOCATES.fullmatch(op.name()):
            kept.append(result.untyped_storage())
        return result

    with poisoned_memory(False), Spy(see_and_keep):
        yield


def _on_meta(t: Tensor) -> Tensor:
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")


def _mapped(dtype: torch.dtype, length: int) -> Tensor:
    """Return zeros that take no memory until they are touched. Linux would refuse an ordinary
    allocation that is larger than all of its memory."""
    try:
        memory = mmap.mmap(-1, length * dtype.itemsize, mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        raise NotRun("this machine does not lend the address space for such a tensor") from error
    return torch.frombuffer(memory, dtype=dtype)


def far_apart(call: Call, reach: int = FAR) -> Iterator[Call]:
    """Yield the call with the rows of one tensor so far apart that the last lies past `reach`."""
    for i, t in list(call.operands.items())[:4]:
        if t.ndim > 1 and t.shape[0] > 2 and t.numel() and call.slots[i].role == "data":
            row = t[0].contiguous()
            # With three rows or more, the stride itself fits into 32 bits.
            stride = (max(reach // (t.shape[0] - 1), row.numel()) // 64 + 1) * 64
            memory = zeros(t, [stride * (t.shape[0] - 1) + row.numel()])
            spread = memory.as_strided(t.shape, (stride, *row.stride())).copy_(t)
            note = f"{call.slots[i].name} with its rows far apart"
            yield call.copy().swap({i: spread}, note, Change.FAR)


def _axis(t: Tensor, size: int) -> int | None:
    """Return the dimension of this size, if only dimensions of size 1 come before it."""
    dim = t.shape.index(size) if size in t.shape and t.numel() > 1 else None
    return dim if dim is not None and t.shape[:dim].numel() == 1 else None


def rows_for(call: Call, size: int, elements: int) -> int:
    """Return the size at which a tensor that has this size first has that many elements."""
    row = max(t.numel() // size for t in call.operands.values() if _axis(t, size) is not None)
    return (elements // row // size + 2) * size


def leading_sizes(call: Call) -> list[int]:
    """Return the sizes that only ever come first after any 1s, where no length depends on them."""
    if any(slot.role in ("lengths", "coordinates") for slot in call.slots):
        return []
    tensors = [t for i, t in call.operands.items() if t.numel() and call.slots[i].role != "offsets"]
    shapes = [[size for size in t.shape if size > 1] for t in tensors]
    later = {size for shape in shapes for size in shape[1:]}
    later |= {size for i, t in call.tensors.items() if call.slots[i].state for size in t.shape}
    batch_of_one = {t.shape[0] for t in tensors if t.numel() > 1} == {1}
    return [1] * batch_of_one + sorted({shape[0] for shape in shapes if shape} - later)


def index_shifts(call: Call, size: int) -> list[int]:
    """Return how far an index may move for each new row: by a page, by one, or not at all."""
    indices = [t for i, t in call.operands.items() if call.slots[i].role == "index"]
    if not (indices or _positions(call, size)) or any(size in t.shape for t in indices):
        return [0]
    pages = [t.shape[1] for t in call.operands.values() if t.ndim > 2 and t.shape[0] == size]
    return [*pages[:1], 1, 0]


def _positions(call: Call, size: int) -> dict[int, int]:
    named = {i: n for i, n in integers(call).items() if _A_POSITION.search(call.slots[i].name)}
    return {i: value for i, value in named.items() if 0 <= value < size}


def zeros(like: Tensor, shape: list[int]) -> Tensor:
    """Return zeros, without touching them if they are many."""
    if (count := math.prod(shape)) > _HUGE:
        return relabelled(_mapped(like.dtype, count), like.device).view(shape).detach()
    memory = torch.zeros(count * like.itemsize, dtype=torch.uint8, device=like.device)
    return memory.view(like.dtype).view(shape)


def grown(call: Call, size: int, rows: int, shift: int, by_chance: bool) -> Call:
    """Return the call with `rows` in place of `size`. The sample's rows are the last ones.

    Each index moves by `shift` for every new row, so that it still points at them.
    """
    values: dict[int, Any] = {}
    for i, t in call.operands.items():
        if call.slots[i].role != "offsets" and (dim := _axis(t, size)) is not None:
            values[i] = zeros(t, [*t.shape[:dim], rows, *t.shape[dim + 1 :]])
            values[i].narrow(dim, rows - size, size).copy_(t)
        elif call.slots[i].role == "index":
            _must_fit(t, int(t.max()) + shift * (rows - size))
            values[i] = torch.where(t < 0, t, t + shift * (rows - size))
        elif call.slots[i].role == "offsets" and t[-1] == size:
            # The first segment takes the new rows, and the last one at least a row of the sample's.
            _must_fit(t, rows)
            values[i] = t.clamp(max=size - 1) + rows - size
            values[i][0], values[i][-1] = t[0], rows
    counts = {t.numel(): values[i].numel() for i, t in call.tensors.items() if i in values}
    counts[size] = rows
    for i, value in integers(call).items():
        if value > 1 and value in counts and (named_as_a_size(call, i) or not by_chance):
            values[i] = counts[value]
    values |= {i: value + shift * (rows - size) for i, value in _positions(call, size).items()}
    return call.copy().swap(values, f"size {size} grown to {rows}", Change.SIZE, Change.FAR)


def _must_fit(t: Tensor, largest: int) -> None:
    if largest > torch.iinfo(t.dtype).max:
        raise NotRun(f"indices of {t.dtype} cannot point that far")
