"""What only the emulator can see: a faulty launch, and an offset that wraps at 32 bits."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from opwright import events
from opwright.auditing import messages
from opwright.auditing.calls import Call, Change
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import against_reference, reference
from opwright.auditing.checks.sizes import raise_fault_at_some_size
from opwright.auditing.inputs import far
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.values import widen
from opwright.auditing.subject import named
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Fault, Mismatch, NotRun, Unsupported, Verdict
from opwright.emulator.faults import Kind
from opwright.emulator.news import Effort
from opwright.emulator.state import far_end

FAULT_HINTS: dict[Kind, str] = {
    "race": "Put a barrier (__syncthreads) between the two accesses, or make the update atomic.",
    "out_of_bounds": "Compare the index with the size before the access, or mask it, and check on "
    "the host that the tensors have the shapes and strides that the kernel assumes.",
    "misaligned": "Use the wide type only if the pointer and the row length allow it.",
    "uninitialized": "Write the shared memory, and wait at a barrier, before any thread reads it.",
    "barrier": "Every thread of a block must reach the same barrier, and every lane in a shuffle's "
    "mask the shuffle.",
    "launch": "Return before the launch if there is no work, and keep the grid, the block and the "
    "shared memory within a GPU's limits by looping.",
}
_NOT_EMULATED = "no kernel ran in the emulator"
_MAX_ACCESSES = 2**15
"""The most that the last block may load and store at a trial size, if it is to get a huge one."""


@check(
    "large_offsets",
    "Compute offsets in 64 bits: int64_t in CUDA, and tl.program_id(0).to(tl.int64) in Triton, "
    "before any multiplication. Or raise an error for a tensor that reaches 2**31 elements.",
    owns=Change.FAR,
    follows=(reference,),
)
def large_offsets(trial: Trial) -> str:
    if not trial.emulated:
        raise NotRun(_NOT_EMULATED + ", which alone makes such inputs cheap")
    samples = [contiguous(sample) for sample in trial.samples]
    controls: dict[Call, Call] = {}
    for sample in samples:
        controls |= zip(far.far_apart(sample), far.far_apart(sample, 2**12), strict=True)
    tried = trial.search(controls, lambda c: _strided(trial, c, controls[c]), optional=True)
    for sample, survey in zip(samples, trial.inputs.surveys, strict=True):
        for size in far.leading_sizes(sample):
            with suppress(NotRun, Unsupported):
                tried += _contiguous(trial, sample, size, survey.by_chance)
    if not tried:
        raise NotRun("it refuses such inputs, or they would not be cheap for this kernel")
    return f"no fault in {tried} call{'s' * (tried > 1)} with offsets past 2**31"


def _launch(trial: Trial, call: Call, backward: bool = False) -> object:
    subject = trial.subject
    if backward:
        call = call.swap({i: call.values[i].detach().requires_grad_() for i in call.differentiable})
    with far.untouched():
        result = subject.result(call, what="a huge input")
        if backward:
            outputs = [t for t in named(result).values() if t.requires_grad]
            if not outputs:
                raise NotRun("no output is differentiable")
            weights = [far.zeros(t, list(t.shape)) for t in outputs]
            inputs = [call.values[i] for i in call.differentiable]
            with subject.trying("the backward", call):
                torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return result


@contextmanager
def _past_the_limit(call: Call) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        if _is_grid_limit(fault):
            raise Unsupported("a GPU refuses its grid at this size", call) from None
        raise Failed(f"past 2**31 elements, {fault.message}", call, fault.mismatch) from None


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
        got = subject.keep(_launch(trial, call), call)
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

    tried = 0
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
        tried += trial.search([at(far.FAR)], probe, optional=True)
    return tried


class _Block(NamedTuple):
    accesses: int
    reaches_the_end: bool


def _last_block(trial: Trial, call: Call, backward: bool) -> _Block:
    with far_end(), events.collected(Effort) as efforts:
        result = _launch(trial, call, backward)
    rows = max(len(t) for t in call.operands.values() if t.ndim)
    # New memory of a huge size holds zeros. The inputs' last rows are the sample's, and do not.
    tensors = [*named(result).values(), *call.written.values()]
    ends = [t[-8:] for t in tensors if t.shape[:1] == (rows,) and not backward]
    return _Block(sum(effort.accesses for effort in efforts), any(widen(end).any() for end in ends))


def _is_right(trial: Trial, call: Call) -> bool:
    """Whether the sample grows in this way at all."""
    with suppress(Verdict):
        if trial.inputs.is_valid(call):
            got = trial.subject.run(call)
            if trial.subject.reference:
                against_reference(trial, call, got)
            return True
    return False


@check("kernel_fault", "Run the kernel in the emulator, with emulate=, or --emulate.")
def kernel_fault(trial: Trial) -> str:
    """A fault that any other check meets becomes this one's finding too. See findings.py."""
    if not trial.emulated:
        raise NotRun(_NOT_EMULATED)
    raise_fault_at_some_size(trial)
    return "no fault at the sizes tried, emulated on the CPU"
