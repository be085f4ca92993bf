"""Does vmap give what a loop gives, wherever the batch dimension is?"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import _functorch

from opwright.auditing.calls import Call, Outputs
from opwright.auditing.compare import metadata_mismatch
from opwright.auditing.layouts import contiguous
from opwright.auditing.subject import Subject
from opwright.auditing.values import draw, generator
from opwright.auditing.verdicts import Failed, NotRun, Unsupported, Verdict, refusal

InDims = dict[int, int]
"""The batch dimension of each batched argument."""


def vmap(subject: Subject) -> str:
    tried = 0

    def probe(base: Call) -> None:
        nonlocal tried
        if not base.tensors:
            raise NotRun("no argument is a tensor")
        base = contiguous(base)
        leading = dict.fromkeys(base.tensors, 0)
        # A batch as long as another dimension turns a rule's shape error into a wrong result.
        sizes = [n for t in base.tensors.values() for n in t.shape if 1 < n <= 16]
        plans = [(in_dims, (3,)) for in_dims in _in_dims(base)] + [(leading, (2, 3))]
        plans += [(in_dims, (n,)) for n in {*sizes[:1], *sizes[-1:]} for in_dims in _in_dims(base)]

        refused: Verdict | None = None
        for in_dims, batch in plans:
            try:
                _against_loop(subject, base, in_dims, batch)
                tried += 1
            except Unsupported as verdict:
                refused = refused or verdict
                if not tried and in_dims == leading and not subject.has_kernel("FuncTorchBatched"):
                    raise
            except NotRun:
                continue
            if tried == 1 and _falls_back(subject, base, leading):
                raise Unsupported("no batching rule: vmap falls back to a slow loop", base)
        if refused:
            raise refused
        if not tried:
            raise NotRun("the operator refuses the derived values")

    subject.search(subject.samples, probe)
    if subject.random:
        return f"the right shapes for {tried} batchings; values not compared, as it is random"
    return f"equals a loop for {tried} batchings"


def _in_dims(call: Call) -> list[InDims]:
    ranks = {i: t.ndim for i, t in call.tensors.items()}
    groups = [list(ranks)]
    # What is written must be batched whenever anything is.
    groups += [sorted({i, *call.written}) for i in list(ranks)[:4]]
    plans = []
    for group in groups:
        plans.append(dict.fromkeys(group, 0))
        plans.append({i: ranks[i] for i in group})
        plans.append({i: min(1, ranks[i]) for i in group})
    plans.append({i: ranks[i] if n % 2 else 0 for n, i in enumerate(ranks)})
    plans.append({i: 0 if n % 2 else ranks[i] for n, i in enumerate(ranks)})
    return [plan for n, plan in enumerate(plans) if plan not in plans[:n]]


def _batch(subject: Subject, base: Call, in_dims: InDims, sizes: tuple[int, ...]) -> Call:
    rng = generator(subject.seed)

    def stack(t: Tensor, dim: int, sizes: tuple[int, ...]) -> Tensor:
        if not sizes:
            return draw(t, t.shape, rng)
        return torch.stack([stack(t, dim, sizes[1:]) for _ in range(sizes[0])], dim)

    shown = tuple(in_dims.get(i) for i in base.tensors)
    note = f"{'nested ' * (len(sizes) > 1)}vmap with in_dims={shown}"
    return base.swap({i: stack(base.values[i], dim, sizes) for i, dim in in_dims.items()}, note)


def _vmapped(subject: Subject, call: Call, in_dims: InDims, depth: int) -> Outputs:
    live = call.copy()

    def function(*tensors: Tensor) -> Outputs:
        return subject.invoke(live.swap(dict(zip(in_dims, tensors, strict=True))))

    randomness = "different" if subject.random else "same"
    for _ in range(depth):
        function = torch.vmap(function, tuple(in_dims.values()), randomness=randomness)
    return function(*(live.values[i] for i in in_dims))


def _looped(subject: Subject, call: Call, in_dims: InDims, depth: int) -> Outputs:
    if depth == 0:
        return {name: t.clone() for name, t in subject.run(contiguous(call)).items()}
    slices = zip(*(call.values[i].unbind(dim) for i, dim in in_dims.items()), strict=True)
    members = [call.swap(dict(zip(in_dims, tensors, strict=True))) for tensors in slices]
    results = [_looped(subject, member, in_dims, depth - 1) for member in members]
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def _against_loop(subject: Subject, base: Call, in_dims: InDims, sizes: tuple[int, ...]) -> None:
    call = _batch(subject, base, in_dims, sizes)
    subject.announce(call)
    with refusal("vmap", call):
        got = _vmapped(subject, call, in_dims, len(sizes))
    try:
        expected = _looped(subject, call, in_dims, len(sizes))
    except Exception as error:
        raise NotRun("the loop fails") from error
    if subject.random:
        mismatch = metadata_mismatch(got, expected)
    else:
        mismatch = subject.compare(got, lambda c: _looped(subject, c, in_dims, len(sizes)), call)
    if mismatch:
        raise Failed("vmap differs from a loop over the batch", call, mismatch)


def _falls_back(subject: Subject, base: Call, in_dims: InDims) -> bool:
    try:
        with _without_fallback():
            _vmapped(subject, _batch(subject, base, in_dims, (3,)), in_dims, 1)
    except RuntimeError as error:
        return "fallback" in str(error)
    return False


@contextmanager
def _without_fallback() -> Iterator[None]:
    enabled = _functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined]
    _functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(enabled)  # type: ignore[attr-defined]
