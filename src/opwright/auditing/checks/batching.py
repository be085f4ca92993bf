"""Does vmap give what a loop gives, wherever the batch dimension is?"""

import torch
from torch import Tensor

from opwright import internals
from opwright.auditing import errors, messages
from opwright.auditing.calls import Call, Outputs
from opwright.auditing.checks.contracts import mutation, stale_state
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import layouts
from opwright.auditing.checks.sizes import sizes
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.values import bits, draw, edited, generator
from opwright.auditing.oracles.compare import metadata_mismatch
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Broken, Failed, Inapplicable, NotRun, Refused, Unsupported

InDims = dict[int, int]
"""The batch dimension of each batched argument."""


@check(
    "vmap",
    "In the rule (register_vmap), move each batched argument with movedim(in_dim, 0), handle "
    "an in_dim of None, shift dim arguments, and return where the batch is in each output.",
    follows=(layouts, sizes, mutation, stale_state),
)
def vmap(trial: Trial) -> str:
    tried = 0

    def probe(base: Call) -> None:
        nonlocal tried
        if not base.operands:
            raise Inapplicable("no argument is a tensor")
        base = contiguous(base)
        leading = dict.fromkeys(base.operands, 0)
        # A batch as long as another dimension turns a rule's shape error into a wrong result.
        sizes = [n for t in base.operands.values() for n in t.shape if 1 < n <= 16]
        plans = [(in_dims, (3,)) for in_dims in _in_dims(base)] + [(leading, (2, 3))]
        plans += [(in_dims, (n,)) for n in {*sizes[:1], *sizes[-1:]} for in_dims in _in_dims(base)]
        batches = {_batch(trial, base, *plan): (plan[0], len(plan[1])) for plan in plans}

        first = next(iter(batches))
        if trial.target.op and not trial.target.has_kernel("FuncTorchBatched"):
            _against_loop(trial, first, *batches[first])
            if _falls_back(trial, first, leading):
                raise Unsupported("no batching rule: vmap falls back to a slow loop", base)
        tried += trial.search(batches, lambda call: _against_loop(trial, call, *batches[call]))

    def once(base: Call) -> None:
        leading = dict.fromkeys(base.operands, 0)
        _against_loop(trial, _batch(trial, contiguous(base), leading, (3,)), leading, 1)

    trial.search(trial.samples, probe, shrink=True)
    if trial.random:
        return f"the right shapes for {tried} batchings; values not compared, as it is random"
    # A rule has to pass every argument on.
    tried += trial.search(trial.small_others(trial.steady_others), once, optional=True)
    return f"equals a loop for {tried} batchings"


def _in_dims(call: Call) -> list[InDims]:
    ranks = {i: t.ndim for i, t in call.operands.items()}
    groups = [list(ranks)]
    # What is written must be batched whenever anything is.
    groups += [sorted({i, *ranks.keys() & call.written}) for i in list(ranks)[:4]]
    plans = []
    for group in groups:
        plans.append(dict.fromkeys(group, 0))
        plans.append({i: ranks[i] for i in group})
        plans.append({i: min(1, ranks[i]) for i in group})
    plans.append({i: ranks[i] if n % 2 else 0 for n, i in enumerate(ranks)})
    plans.append({i: 0 if n % 2 else ranks[i] for n, i in enumerate(ranks)})
    return [plan for n, plan in enumerate(plans) if plan not in plans[:n]]


def _batch(trial: Trial, base: Call, in_dims: InDims, sizes: tuple[int, ...]) -> Call:
    rng = generator(trial.subject.seed)

    def stack(i: int, dim: int, sizes: tuple[int, ...], other: bool = False) -> Tensor:
        t = base.values[i]
        if sizes:
            members = [bits(stack(i, dim, sizes[1:], n == 1)) for n in range(sizes[0])]
            return torch.stack(members, dim).view(t.dtype)
        if base.slots[i].role == "data" and i in base.inexact:
            return draw(t, t.shape, rng)
        # Members whose indices were all alike would hide a rule that uses only the first one's.
        return edited(base, i, rng) if other and base.slots[i].role in ("data", "index") else t

    shown = tuple(in_dims.get(i) for i in base.operands)
    note = f"{'nested ' * (len(sizes) > 1)}vmap with in_dims={shown}"
    return base.swap({i: stack(i, dim, sizes) for i, dim in in_dims.items()}, note)


def _vmapped(trial: Trial, call: Call, in_dims: InDims, depth: int) -> Outputs:
    live = call.copy()

    def function(*tensors: Tensor) -> Outputs:
        return trial.subject.invoke(live.swap(dict(zip(in_dims, tensors, strict=True))))

    randomness = "different" if trial.random else "same"
    for _ in range(depth):
        function = torch.vmap(function, tuple(in_dims.values()), randomness=randomness)
    with trial.subject.trying("vmap", call):
        return function(*(live.values[i] for i in in_dims))


def _looped(trial: Trial, call: Call, in_dims: InDims, depth: int) -> Outputs:
    if depth == 0:
        return trial.subject.run(contiguous(call))
    slices = zip(*(call.values[i].unbind(dim) for i, dim in in_dims.items()), strict=True)
    members = [call.swap(dict(zip(in_dims, tensors, strict=True))) for tensors in slices]
    results = [_looped(trial, member, in_dims, depth - 1) for member in members]
    if any(metadata_mismatch(result, results[0]) for result in results):
        raise NotRun("the members of a batch have results of different shapes")
    return {
        name: torch.stack([bits(result[name]) for result in results]).view(t.dtype)
        for name, t in results[0].items()
    }


def _against_loop(trial: Trial, call: Call, in_dims: InDims, depth: int) -> None:
    try:
        expected = _looped(trial, call, in_dims, depth)
    except Refused as refusal:
        raise NotRun("the operator refuses the derived values") from refusal
    try:
        got = _vmapped(trial, call, in_dims, depth)
    except Refused as refusal:
        # Without a rule of its own, the error is PyTorch's way to say that it cannot batch this.
        if trial.target.has_kernel("FuncTorchBatched") and errors.is_accident(refusal.error):
            raise Broken(refusal) from None
        raise
    mismatch = metadata_mismatch(got, expected)
    if not trial.random and trial.compare.plainly(got, expected, call):
        mismatch = trial.compare(got, lambda c: _looped(trial, c, in_dims, depth), call)
    if mismatch:
        raise Failed("vmap differs from a loop over the batch", call, mismatch)


def _falls_back(trial: Trial, call: Call, in_dims: InDims) -> bool:
    try:
        with internals.without_vmap_fallback():
            _vmapped(trial, call, in_dims, 1)
    except Refused as refusal:
        return bool(messages.VMAP_FALLBACK.search(str(refusal.error)))
    return False
