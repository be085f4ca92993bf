"""Does an offset wrap at 32 bits? Only the emulator makes such large inputs cheap."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opwright import events
from opwright.auditing import messages
from opwright.auditing.calls import Call, Change, Outputs
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.emulated import need_the_emulator
from opwright.auditing.checks.results import against_reference, reference
from opwright.auditing.inputs import far
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.values import widen
from opwright.auditing.subject import named
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Fault, Mismatch, NotRun, Unsupported, Verdict
from opwright.emulator.news import Effort, Reached
from opwright.emulator.state import far_end, stopping_after

_MAX_ACCESSES = 2**15
"""The most that the last block may load and store at a trial size, if it is to get a huge one."""
_MAX_FAR_ACCESSES = 2**20
"""The same at 2**31 elements, if it is to get a still larger one."""


@check(
    "large_offsets",
    "Compute offsets in 64 bits: int64_t in CUDA, and tl.program_id(0).to(tl.int64) in Triton, "
    "before any multiplication. Mind that blockIdx.x has 32 bits. Or raise an error for a tensor "
    "that reaches 2**31 elements.",
    owns=Change.FAR,
    follows=(reference,),
)
def large_offsets(trial: Trial) -> str:
    need_the_emulator(trial)
    samples = [contiguous(sample) for sample in trial.samples]
    controls: dict[Call, Call] = {}
    for sample in samples:
        controls |= zip(far.far_apart(sample), far.far_apart(sample, 2**12), strict=True)
    tried = trial.search(controls, lambda c: _strided(trial, c, controls[c]), optional=True)
    grown = 0
    for sample, survey in zip(samples, trial.inputs.surveys, strict=True):
        for size in far.leading_sizes(sample):
            with suppress(NotRun, Unsupported):
                grown += _contiguous(trial, sample, size, survey.by_chance)
    if not (tried := tried + grown):
        raise NotRun("it refuses such inputs, or they would not be cheap for this kernel")
    if not grown:
        trial.leave("a contiguous tensor of 2**31 elements, which it refuses or would read much of")
    return f"no fault in {tried} call{'s' * (tried > 1)} with offsets past 2**31"


def _launch(trial: Trial, call: Call, backward: bool = False) -> tuple[object, Outputs]:
    """Return the result, and by name each tensor that went into or came out of the kernels."""
    subject = trial.subject
    if backward:
        call = call.swap({i: call.values[i].detach().requires_grad_() for i in call.differentiable})
    with far.untouched():
        result = subject.result(call, what="a huge input")
        tensors = {call.slots[i].name: t for i, t in call.tensors.items()} | named(result)
        if backward:
            outputs = [t for t in named(result).values() if t.requires_grad]
            if not outputs:
                raise NotRun("no output is differentiable")
            weights = [far.zeros(t, list(t.shape)) for t in outputs]
            inputs = [call.values[i] for i in call.differentiable]
            with subject.trying("the backward", call):
                grads = torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
            tensors |= {f"the gradient of {name}": t for name, t in named(weights).items()}
            pairs = zip(call.differentiable, grads, strict=True)
            tensors |= {f"{call.slots[i].name}.grad": t for i, t in pairs if t is not None}
    return result, tensors


@contextmanager
def _past_the_limit(call: Call, bits: int = 31) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        detail = fault.mismatch.actual
        if _is_grid_limit(fault) or (bits == 32 and messages.GRID_TOO_LONG.search(detail)):
            raise Unsupported("a GPU refuses its grid at this size", call) from None
        what = "a loop never ends" if messages.ENDLESS_LOOP.search(detail) else fault.message
        raise Failed(f"past 2**{bits} elements, {what}", call, fault.mismatch) from None


def _is_grid_limit(fault: Fault) -> bool:
    return fault.kind == "launch" and bool(messages.GRID_LIMIT.search(fault.mismatch.actual))


def _strided(trial: Trial, call: Call, control: Call) -> None:
    subject = trial.subject
    try:
        expected = subject.run(control)
    except Fault:
        raise NotRun("it goes wrong at small strides too") from None
    if trial.random or trial.compare.plainly(expected, subject.run(contiguous(control)), control):
        raise NotRun("it goes wrong at small strides too")
    with _past_the_limit(call):
        got = subject.keep(_launch(trial, call)[0], call)
    if mismatch := trial.compare.plainly(got, expected, control):
        raise Failed("the result changes when a row lies past 2**31 elements", call, mismatch)


def _contiguous(trial: Trial, sample: Call, size: int, by_chance: bool) -> int:
    """Grow one size until a tensor has 2**31 elements, and run only the last block."""
    doubled = partial(far.grown, sample, size, 2 * size, by_chance=by_chance)
    shifts = (n for n in far.index_shifts(sample, size) if _is_right(trial, doubled(n)))
    if (shift := next(shifts, None)) is None:
        return 0
    guess = f"its indices point into the size {size}" * bool(shift and not trial.subject.reference)

    def at(elements: int, more: int = 0) -> Call:
        rows = far.rows_for(sample, size, elements) + more
        return far.grown(sample, size, rows, shift, by_chance).swap({}, guess=guess)

    def probe(call: Call) -> None:
        with _past_the_limit(call):
            block = _last_block(trial, call, backward)
            far_blocks.append(block)
            ends = all(usual.reaches_the_end for usual in trials)
            loops = not backward and trials[1].accesses > 4 * trials[0].accesses
            if block.reaches_the_end or not (ends or loops):
                return
            # Once may be a grid that has a block to spare.
            blocks = [block, _last_block(trial, at(far.FAR, size), backward)]
        least = min(usual.accesses for usual in trials)
        if all(b.accesses < least and not b.reaches_the_end for b in blocks):
            seen = Mismatch("work for the last block, as at smaller sizes", "none")
            raise Failed("past 2**31 elements, the kernel's last block does nothing", call, seen)
        if ends and all(b.accesses < 8 * least and not b.reaches_the_end for b in blocks):
            trial.note(f"If the grid is capped and no block loops, the end is left out on {call}")

    def unsigned(call: Call) -> None:
        """An unsigned offset wraps to a place inside the tensor, so no access is out of bounds."""
        with _past_the_limit(call, 32), stopping_after(16 * far_blocks[-1].accesses + 2**20):
            names = _stops_short(trials[-1], _last_block(trial, call, backward))
            if names:  # Once may be a grid that has a block to spare.
                names &= _stops_short(
                    trials[-1], _last_block(trial, at(far.FARTHER, size), backward)
                )
        if names:
            seen = Mismatch(f"accesses near the end of {min(names)}", "only in its first half")
            message = "past 2**32 elements, an offset wraps round to the start of its tensor"
            raise Failed(message, call, seen)

    tried = 0
    far_blocks: list[_Block] = []
    for backward in (False, True) if trial.trains and not sample.written else (False,):
        trials: list[_Block] = []
        try:
            for elements in (2**16, 2**22):
                trials.append(_last_block(trial, at(elements), backward))
                if not 0 < trials[-1].accesses <= _MAX_ACCESSES:
                    return tried
        except Fault as fault:  # Otherwise it may need the blocks that were left out.
            if _is_grid_limit(fault):
                trial.note(f"If the size {size} can exceed 65,535, put it on the grid's x axis")
            break
        except (NotRun, Unsupported):
            break
        if not trial.search([at(far.FAR)], probe, optional=True):
            continue
        tried += 1
        if far_blocks[-1].accesses > _MAX_FAR_ACCESSES:
            trial.leave("offsets past 2**32, since the kernel's last block would do too much work")
        else:
            tried += trial.search([at(far.FARTHER)], unsigned, optional=True)
    return tried


class _Block(NamedTuple):
    accesses: int
    reaches_the_end: bool
    reach: dict[str, list[float]]
    """For each launch that used a large tensor, how far into it the launch came, from 0 to 1."""


def _stops_short(usual: _Block, huge: _Block) -> set[str]:
    """Whatever the grid's size, the last block of a loop over a tensor gets past its middle."""
    return {
        name
        for name, reach in huge.reach.items()
        if sum(r > 0.48 for r in reach) < sum(r > 0.85 for r in usual.reach.get(name, ()))
    }


def _last_block(trial: Trial, call: Call, backward: bool) -> _Block:
    with far_end(), events.collected(Effort) as efforts, events.collected(Reached) as launches:
        result, used = _launch(trial, call, backward)
    addresses = [address for launch in launches for address in launch.addresses]
    reach = {name: _reach(t, addresses) for name, t in used.items() if t.numel() > 2**14}
    rows = max(len(t) for t in call.operands.values() if t.ndim)
    # New memory of a huge size holds zeros. The inputs' last rows are the sample's, and do not.
    tensors = [*named(result).values(), *call.written.values()]
    ends = [t[-8:] for t in tensors if t.shape[:1] == (rows,) and not backward]
    accesses = sum(effort.accesses for effort in efforts)
    return _Block(accesses, any(widen(end).any() for end in ends), reach)


def _reach(t: Tensor, addresses: list[int]) -> list[float]:
    shares = ((address - t.data_ptr()) / t.nbytes for address in addresses)
    return [share for share in shares if 0 <= share < 1]


def _is_right(trial: Trial, call: Call) -> bool:
    """Whether the sample grows in this way at all."""
    with suppress(Verdict):
        if trial.inputs.is_valid(call):
            got = trial.subject.run(call)
            if trial.subject.reference:
                against_reference(trial, call, got)
            return True
    return False
