"""Is the result right with the flags, optional arguments and scalars that the samples lack?"""

from contextlib import suppress
from dataclasses import replace

import torch

from opwright.auditing import errors
from opwright.auditing.calls import Call, Change, Outputs
from opwright.auditing.checks.contracts import stale_state
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import against_reference, reference
from opwright.auditing.checks.sizes import all_written, sizes
from opwright.auditing.inputs.arguments import Other, never_tried
from opwright.auditing.inputs.casts import run_in
from opwright.auditing.subject import Run
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Broken, Failed, Fault, Inapplicable, NotRun, Refused


@check(
    "other_arguments",
    "The kernel is right for the sample's flags and scalars, but not for these. If the operator "
    "is not meant to take them, have it and the reference raise an error.",
    owns=Change.ARGUMENT,
    follows=(reference, sizes, stale_state),
)
def other_arguments(trial: Trial) -> str:
    subject, others = trial.subject, trial.inputs.others
    left = never_tried(trial.target, trial.samples)
    never = f"no sample gives {' or '.join(left)}, so add one that does"
    right: dict[str, None] = {}
    uncompared = dict(trial.inputs.refused_by_the_fake)
    if not (others or left or uncompared):
        raise Inapplicable("no other flag or scalar is valid for it")

    def probe(call: Call) -> None:
        other = others[call]
        try:
            run = _record(trial, other)
            all_written(trial, run)
            if subject.reference is None:
                raise NotRun("no reference was given")
            subject.run_reference(call)
            if call not in trial.steady_others:
                raise NotRun("the operator is then random")
            _against_reference(trial, other, run.outputs)
            if call.written and not (other.is_flag or other.is_default):
                _in_half_precision(trial, call)
            right[other.names] = None
        except (Refused, NotRun) as verdict:
            uncompared.setdefault(other.names, verdict.message)

    def at_a_large_size(call: Call) -> None:
        other = trial.inputs.large_others[call]
        _against_reference(trial, other, _record(trial, other).outputs)

    trial.search(others, probe, optional=True)
    trial.search(trial.large_others(trial.steady_others), at_a_large_size, optional=True)
    gaps = [f"{names}: {reason}" for names, reason in uncompared.items()] + [never] * bool(left)
    if not right:
        raise NotRun("; ".join(gaps) or "what it saw rests on a guess: see the note")
    if gaps:
        trial.leave("; ".join(gaps))
    return f"equals the reference with other values of {'; '.join(right)}"


def _record(trial: Trial, other: Other) -> Run:
    try:
        return trial.subject.record(other.call)
    except Refused as refusal:
        subject, error = trial.subject, refusal.error
        # Two optional arguments may be valid only together, and the reference then refuses too.
        is_valid = subject.expected(other.call) if subject.reference else other.is_default
        is_broken = errors.is_typo(error) and (is_valid or isinstance(error, NameError))
        if is_broken and not trial.target.builtin:
            hint = f"Handle this value of {other.names}, or refuse it with a `raise` of your own."
            raise Broken(refusal, hint) from None
        raise


def _in_half_precision(trial: Trial, call: Call) -> None:
    """With the usual small scalars, these dtypes round a whole update away, right or wrong."""
    for dtype in (torch.float16, torch.bfloat16):
        with suppress(Refused):  # The check of that dtype reports a refusal.
            run = run_in(trial.subject, call, dtype)
            against_reference(trial, run.call, run.outputs)


def _against_reference(trial: Trial, other: Other, got: Outputs) -> None:
    """A reference may have been written for the sample's own value, and ignore the argument."""
    subject, call = trial.subject, other.call
    try:
        against_reference(trial, call, got)
    except Failed as failure:
        now, before = map(subject.run_reference, (call, other.base))
        if not isinstance(failure, Fault) and not trial.compare.plainly(now, before, call):
            failure.call = replace(call, guess=f"the reference is right to ignore {other.names}")
        raise
