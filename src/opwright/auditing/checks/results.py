"""Is the result right, and the same in every layout and grad mode?"""

from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from opwright.auditing.calls import COMPLEX, FLOATS, INDICES, Call, Change, Outputs
from opwright.auditing.checks.declaring import check
from opwright.auditing.inputs.layouts import contiguous, relayouts
from opwright.auditing.inputs.values import generator, vary
from opwright.auditing.oracles.compare import metadata_mismatch
from opwright.auditing.oracles.gradients import functional, with_grad
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, Mismatch, NotRun, Refused
from opwright.internals import poisoned_memory


def poisoned(t: Tensor) -> Tensor:
    """Which elements hold the value that `poisoned_memory` fills in."""
    if t.dtype in INDICES:
        return t == torch.iinfo(t.dtype).max
    return t.isnan() if t.dtype in FLOATS + COMPLEX else t.new_zeros(t.shape, dtype=torch.bool)


def usual_mode(first: Outputs) -> AbstractContextManager[None]:
    """Leave deterministic mode, unless the result may have a part that is unwritten on purpose, as
    the reference's then is. Without the filling, the two would differ there."""
    return poisoned_memory(any(poisoned(t).any() for t in first.values()))


def against_reference(trial: Trial, call: Call, got: Outputs | None = None) -> None:
    """Compare a result with the reference's. `got` may be that of the first call at this size."""
    subject, compare = trial.subject, replace(trial.compare, strict=True)
    got = subject.run(call) if got is None else got
    expected = subject.run_reference(call)
    if not got and not expected:
        raise NotRun("it returns and writes no tensor or number")
    dtypes = not answers_in_float64(call, got, expected)
    if not compare.plainly(got, expected, call, dtypes):
        return
    if trial.random:
        mismatch = metadata_mismatch(got, expected, dtypes)
        seeds = range(subject.seed + 1, subject.seed + 8)
        if not mismatch or any(metadata_mismatch(subject.run(call, n), got) for n in seeds):
            raise NotRun("the operator is random, and draws other numbers than the reference")
    else:
        mismatch = compare(got, subject.run_reference, call, dtypes)
    if mismatch:
        raise instability(trial, call, got, mismatch) or Failed(
            "the result differs from the reference's", call, mismatch
        )


def instability(trial: Trial, call: Call, first: Outputs, mismatch: Mismatch) -> Failed | None:
    """Return the failure to report if later calls give another result than the first."""
    if trial.random or not trial.compare.plainly(trial.subject.run(call), first, call):
        return None
    if trial.varies(call, [trial.subject.seed] * 3):
        hint = "Look for a race, such as a missing barrier or atomic, or for uninitialised memory."
        return Failed("two calls on one input give different results", call, mismatch, hint)
    hint = (
        "An autotuner runs the kernel once for each config on the first call. Name what the kernel "
        "updates in restore_value, or what it adds to in reset_to_zero."
    )
    return Failed(
        "the first call at a size gives another result than later ones", call, mismatch, hint
    )


def answers_in_float64(call: Call, got: Outputs, expected: Outputs) -> bool:
    """A reference may work in float64 to be exact, and not round its answer."""
    inputs = {t.dtype for t in call.inexact.values()}
    exact = (torch.float64, torch.complex128)
    pairs = zip(got.values(), expected.values(), strict=False)
    return all(a.dtype == b.dtype or (a.dtype in inputs and b.dtype in exact) for a, b in pairs)


@check(
    "reference",
    "Fix the kernel, or the reference. If the kernel approximates on purpose, pass rtol= "
    "and atol=.",
)
def reference(trial: Trial) -> str:
    if trial.subject.reference is None:
        raise NotRun("no reference was given")
    first = {run.call: run.outputs for run in trial.inputs.first_runs}

    def probe(call: Call) -> None:
        got = first.get(call) or trial.subject.run(call)
        against_reference(trial, call, got)
        with usual_mode(got):
            against_reference(trial, call)

    trial.search(trial.samples, probe)
    return "equals the reference on the samples"


def wrong_in_this_layout(trial: Trial, call: Call, got: Outputs, usual: Outputs) -> Mismatch | None:
    """For a result that differs from that of contiguous inputs, say whether nothing excuses it."""
    subject = trial.subject
    # A random kernel may draw in memory order, so only agreement proves anything.
    trial.need_deterministic()
    mismatch = trial.compare(got, subject.run, contiguous(call))
    # The reference may depend on the layout in the same way.
    excused = subject.expected(call) and not trial.compare(got, subject.run_reference, call)
    return (
        None if not mismatch or excused or trial.signs_may_be_free(got, usual, call) else mismatch
    )


@check(
    "layouts",
    "Index with the strides and start from data_ptr(), or call .contiguous() on each input. "
    "Write a non-contiguous output through a temporary and copy_().",
    owns=Change.LAYOUT,
)
def layouts(trial: Trial) -> str:
    trial.need_repeatable()
    subject, tried = trial.subject, 0

    def same_as_contiguous(call: Call) -> None:
        nonlocal tried
        dense = contiguous(call)
        try:
            expected = subject.run(dense)
        except Refused:
            raise NotRun("the operator refuses the derived values") from None
        got = subject.run(call, what="another layout")
        differs = trial.compare.plainly(got, expected, dense)
        if differs and (mismatch := wrong_in_this_layout(trial, call, got, expected)):
            raise Failed("the result changes with the memory layout of the input", call, mismatch)
        tried += bool(got)

    def probe(base: Call) -> None:
        if not any(t.numel() for t in base.operands.values()):
            raise Inapplicable("no argument is a tensor with elements")
        trial.search(relayouts(base), same_as_contiguous)

    if trial.random:
        for sample in trial.samples:
            for call in relayouts(sample):
                same_as_contiguous(call)
    else:
        # Varied values as well, since a constant sample reads the same in any order.
        varied = [vary(sample, generator(subject.seed)) for sample in trial.samples]
        bases = trial.inputs.bases
        trial.search(bases if len(bases) > len(varied) else bases + varied, probe, shrink=True)
    if not tried:
        raise Inapplicable("it takes no tensor with elements, or gives none")
    return f"the same result{' from the same seed' * trial.random} in {tried} layouts"


@check(
    "inference_mode",
    "Register the kernel for the device, not only for Autograd, and compute the same result "
    "whether or not a gradient is needed.",
    function_hint="Compute the same result whether or not a gradient is needed.",
)
def inference_mode(trial: Trial) -> str:
    trial.need_repeatable()
    subject = trial.subject

    def probe(call: Call) -> None:
        with torch.inference_mode():
            got = subject.run(call, what="inference mode")
        if not got:
            raise NotRun("it returns and writes no tensor or number")
        if mismatch := trial.compare({k: t.clone() for k, t in got.items()}, subject.run, call):
            raise Failed("the result changes under inference mode", call, mismatch)
        if trial.random or not trial.trains:
            return
        with suppress(Refused):  # The backward check reports a refusal.
            got = functional(subject.invoke)(with_grad(call, call.differentiable))
            # Some operators return what their backward needs only when there will be one.
            if metadata_mismatch(got, subject.run(call)):
                return
            if mismatch := trial.compare(got, subject.run, call):
                raise Failed("the result changes when an input requires grad", call, mismatch)

    trial.search(trial.samples, probe)
    return "the same result with and without autograd"
