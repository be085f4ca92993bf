"""Is the result right at other sizes?"""

from contextlib import nullcontext

from opwright.auditing.calls import Call, Change
from opwright.auditing.checks import tuning
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import (
    against_reference,
    instability,
    poisoned,
    reference,
    usual_mode,
)
from opwright.auditing.inputs.survey import GRAIN, Variant
from opwright.auditing.oracles.compare import metadata_mismatch
from opwright.auditing.oracles.shuffling import Shuffler
from opwright.auditing.state import several_threads
from opwright.auditing.subject import Run
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, Mismatch, NotRun, Uncompared
from opwright.internals import poisoned_memory


@check(
    "sizes",
    "Handle the elements after the last full vector or block: round the grid up, and mask.",
    owns=Change.SIZE,
    follows=(reference, tuning.configs),
)
def sizes(trial: Trial) -> str:
    subject, surveys = trial.subject, trial.inputs.surveys
    variants = {variant.call: variant for variant in trial.inputs.variants}
    shufflers: dict[Call, Shuffler] = {}
    for survey in surveys:
        shuffler = Shuffler(survey, trial.compare)
        shufflers |= {variant.call: shuffler for variant in (*survey.small, *survey.large)}
    compared = 0

    def probe(call: Call) -> None:
        nonlocal compared
        variant = variants.get(call) or Variant({}, subject.record(call))
        with several_threads() if variant.largest > GRAIN else nullcontext():
            all_written(trial, variant.first)
            if subject.reference is not None:
                against_reference(trial, call, variant.first.outputs)
                if variant.is_cheap:
                    _again(trial, variant.first)
                compared += 1
            elif not trial.random and not trial.target.tagged_random:
                _repeatable(trial, variant.first)
                compared += call in shufflers and shufflers[call].test(variant)

    for run in trial.inputs.first_runs:
        all_written(trial, run)
    raise_fault_at_some_size(trial)
    try:
        trial.search(variants, probe, optional=True)
    except Failed as failure:
        failure.hint = failure.hint or (_hint(failure.call) if failure.call else "")
        raise

    refusals = [refusal for survey in surveys for refusal in survey.refusals]
    if refusals and not variants:
        raise refusals[0]
    if subject.reference is not None:  # Without one, a size that is refused may well be invalid.
        trial.leave_refused(refusals)
    if not variants:
        raise NotRun(
            "no other valid size follows from the samples: give a function that makes them"
        )
    extent = f"{len(variants)} sizes, up to {max(v.largest for v in variants.values())} elements"
    if not compared:
        return Uncompared(f"runs at {extent}; values not compared")
    if subject.reference is None:
        return f"consistent with itself at {extent}"
    return f"equals the reference at {extent}"


def _hint(call: Call) -> str:
    """The smallest size that fails says where to look."""
    if max((size for t in call.operands.values() for size in t.shape), default=0) > 100:
        return (
            "It is right at small sizes. Loop if a row is longer than a block, keep the grid large "
            "enough, and give each thread its own range and scratch memory."
        )
    if any(slot.role != "data" for slot in call.slots):
        return (
            "The indices were derived for this size too. Look at rows that no index names or that "
            "several do, and at the elements after the last full vector or block."
        )
    return ""


def raise_fault_at_some_size(trial: Trial) -> None:
    for fault in trial.inputs.faults:
        if fault.call and not trial.is_doubtful(fault, fault.call, trial.subject.run):
            raise fault


def all_written(trial: Trial, run: Run) -> None:
    """Find elements that are NaN only because new memory was filled with NaN."""
    if trial.target.builtin:  # Some leave an output unwritten by design, as `empty` does.
        return
    suspects = {name: poisoned(t) for name, t in run.outputs.items()}
    if not any(mask.any() for mask in suspects.values()) or not trial.repeatable:
        return
    # A reference that leaves the same elements unwritten shows that they are meant to be.
    for name, t in (trial.subject.expected(run.call) or {}).items():
        if name in suspects and t.shape == suspects[name].shape:
            suspects[name] &= ~poisoned(t).to(suspects[name].device)
    with poisoned_memory(False):
        for _ in range(4):
            for name, t in trial.subject.invoke(run.call.copy()).items():
                if t.shape != suspects[name].shape:
                    continue
                if (unwritten := suspects[name] & ~poisoned(t)).any():
                    first = unwritten.nonzero()[0].tolist()
                    count = f"{int(unwritten.sum())} of {t.numel()} elements"
                    mismatch = Mismatch(
                        f"every element of {name} computed",
                        f"{count} hold whatever was in memory, from {name}{first}",
                    )
                    hint = (
                        "Write every element, also those after the last full vector or block. "
                        "Start from zeros, not from empty, if the kernel adds or skips."
                    )
                    raise Failed(
                        "the result comes from uninitialised memory", run.call, mismatch, hint
                    )
                # The next call is likely to be given this memory again.
                t.zero_()


def _again(trial: Trial, run: Run) -> None:
    """Call again, now that an autotuner has chosen, and outside deterministic mode."""
    with usual_mode(run.outputs):
        got = trial.subject.run(run.call)
        if trial.compare.plainly(got, run.outputs, run.call):
            against_reference(trial, run.call, got)


def _repeatable(trial: Trial, run: Run) -> None:
    mismatch = trial.compare.plainly(run.outputs, trial.subject.run(run.call), run.call)
    if mismatch and (failure := instability(trial, run.call, run.outputs, mismatch)):
        raise failure


@check(
    "empty",
    "Return early, with an output of the right shape.",
    owns=Change.EMPTY,
    follows=(reference,),
)
def empty(trial: Trial) -> str:
    subject = trial.subject
    if not trial.inputs.empty:
        raise Inapplicable("no valid empty input follows from the samples")

    def probe(call: Call) -> None:
        got = subject.run(call, what="an empty input")
        expected = subject.run_reference(call) if subject.reference else got
        if mismatch := metadata_mismatch(got, expected, dtypes=False):
            raise Failed("the result differs from the reference's", call, mismatch)

    count = trial.search(trial.inputs.empty, probe)
    message = f"takes {count} empty input{'s' * (count > 1)}"
    return message if subject.reference else Uncompared(message)
