"""Is the result, and its gradient, right in each dtype that the operator accepts?"""

from functools import partial

import torch

from opwright.auditing.calls import FLOATS, Call, Change, Function, Outputs, dtype_name
from opwright.auditing.checks.declaring import Check, check
from opwright.auditing.checks.results import instability, reference
from opwright.auditing.inputs.casts import cast_like, in_float64, main_dtype, run_in
from opwright.auditing.inputs.values import generator, magnitude, vary, widen
from opwright.auditing.oracles.compare import coarsest, metadata_mismatch
from opwright.auditing.oracles.gradients import Detached, pullback
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import (
    Failed,
    Fault,
    Inapplicable,
    Mismatch,
    NotRun,
    Refused,
    Uncompared,
    Unsupported,
    Verdict,
)


def _one_dtype(trial: Trial, dtype: torch.dtype) -> str:
    subject, name = trial.subject, dtype_name(dtype)
    kept: set[str] = set()

    def probe(base: Call) -> None:
        own = main_dtype(base)
        if own is None:
            raise Inapplicable("no argument is a floating-point tensor or dtype")
        call, _, _, got = run_in(subject, base, dtype)
        if trial.random or own == dtype:
            return
        kept.update(call.slots[i].name for i, t in call.floats.items() if t.dtype == own)
        if dtype == torch.float64:  # Use the digits that the sample lacks.
            call = vary(call, generator(subject.seed), spread=1e-3)
            got = subject.run(call, what=name)
        _check_values(trial, call, got, cast_like(call, base), f"in {name}")
        if dtype == torch.float64 and not kept and (expected := subject.expected(call)):
            _check_digits(call, got, expected, trial.compare.rtol or 1e-10)
        if trial.trains:
            _check_gradients(trial, call, cast_like(call, base), own, dtype)

    def long_sum(base: Call) -> None:
        """Accumulating in half precision shows only along a long dimension."""
        call, _, _, got = run_in(subject, base, dtype)
        if subject.expected(call):
            _check_values(trial, call, got, call, f"in {name}")

    def when_empty(base: Call, sample: Call) -> None:
        """An early return may come before the cast to the result's dtype."""
        usual, run = (run_in(subject, call, dtype) for call in (sample, base))
        wanted, got = ([dtype_name(t.dtype) for t in r.outputs.values()] for r in (usual, run))
        alike = all(t.dtype == usual.call.values[i].dtype for i, t in run.call.tensors.items())
        theirs = [dtype_name(t.dtype) for t in (subject.expected(run.call) or {}).values()]
        if alike and got not in (wanted, theirs) and not trial.target.builtin:
            seen = Mismatch(f"{', '.join(wanted)}, as for other inputs", ", ".join(got))
            raise Failed("the result of an empty input has another dtype", run.call, seen)

    trial.search(trial.inputs.bases, probe, shrink=True)
    for survey in trial.inputs.surveys:
        trial.search(survey.empty, partial(when_empty, sample=survey.sample), optional=True)
    if subject.reference is not None and dtype.itemsize == 2 and not trial.random:
        long = [v.call for v in trial.inputs.large if max(v.sizes.values()) >= 1024 and v.is_cheap]
        trial.search(filter(main_dtype, long), long_sum, optional=True)
    if all(main_dtype(sample) == dtype for sample in trial.samples):
        return Uncompared("the samples' own dtype, which the other checks use")
    if trial.random:
        return Uncompared("runs; values not compared, as the operator is random")
    oracle = "the reference" if subject.reference else "the samples' dtype"
    return f"agrees with {oracle}" + f", with {', '.join(sorted(kept))} left as it was" * bool(kept)


def _declare(dtype: torch.dtype) -> Check:
    hint = (
        "Dispatch on the dtype, and accumulate half precision in float32. "
        "Raise an error for a dtype that the kernel does not handle."
    )
    declare = check(f"dtype_{dtype_name(dtype)}", hint, owns=dtype, follows=(reference,))
    return declare(partial(_one_dtype, dtype=dtype))


float64, float32, float16, bfloat16 = map(_declare, FLOATS)


def _check_values(trial: Trial, call: Call, got: Outputs, usual: Call, where: str) -> None:
    """Compare with the reference, or else with the operator on `usual`, in the sample's dtypes."""
    subject = trial.subject
    precision = coarsest([*call.floats.values(), *usual.floats.values()])
    oracle: Function = subject.run
    if expected := subject.expected(call):
        if not trial.compare.plainly(got, expected, call, precision=precision):
            return
        # The reference rounds too, and either may be the closer one, so ask it in more digits.
        oracle, usual = subject.run_reference, in_float64(call)
        exact = subject.expected(usual)
        if exact is None or metadata_mismatch(exact, expected, dtypes=False):
            usual, exact = call, expected
        if not metadata_mismatch(got, expected, dtypes=False):
            _check_output_dtypes(call, got, expected, where)
            if exact is not expected and _no_worse(got, expected, exact):
                return
    try:
        expected = oracle(usual)
    except Refused as refusal:
        raise NotRun("the rounded values are outside the operator's domain") from refusal
    if oracle == subject.run and metadata_mismatch(got, expected, dtypes=False):
        raise NotRun("the output's shape depends on the dtype")
    if mismatch := trial.compare(got, oracle, usual, dtypes=False, precision=precision):
        if oracle == subject.run and trial.signs_may_be_free(got, expected, call):
            raise NotRun("the signs in its result depend on the dtype: see the note")
        raise _wrong(trial, f"the result is wrong {where}", call, got, mismatch)


def _wrong(trial: Trial, message: str, call: Call, got: Outputs, mismatch: Mismatch) -> Failed:
    """An autotuner tunes again for each dtype, so a wrong first call is no fault of the dtype's."""
    if failure := instability(trial, call, got, mismatch):
        failure.changes += (Change.SIZE,)  # The check of sizes looks for that, and comes first.
    return failure or Failed(message, call, mismatch)


def _no_worse(got: Outputs, rival: Outputs, exact: Outputs) -> bool:
    """Return whether `got` is about as close to `exact` as `rival` is."""
    for a, b, c in zip(got.values(), rival.values(), exact.values(), strict=True):
        a, b, c = widen(a), widen(b).to(a.device), widen(c).to(a.device)
        if (b.isfinite() & ~a.isfinite()).any() or magnitude(a - c) > 4 * magnitude(b - c):
            return False
    return True


def _check_output_dtypes(call: Call, got: Outputs, expected: Outputs, where: str) -> None:
    """Only the first output counts: statistics beside it are often kept in more digits."""
    first = [dict(list(outputs.items())[:1]) for outputs in (got, expected)]
    follows_input = all(t.dtype == main_dtype(call) for t in first[0].values())
    if not follows_input and (mismatch := metadata_mismatch(first[0], first[1])):
        raise Failed(f"the result's dtype differs from the reference's {where}", call, mismatch)


def _check_digits(call: Call, got: Outputs, expected: Outputs, rtol: float) -> None:
    for (name, a), b in zip(got.items(), expected.values(), strict=True):
        if a.dtype == b.dtype == torch.float64 and a.numel() > 3:
            finite = a.isfinite() & b.isfinite()
            a, b = a[finite], b[finite]
            if a.equal(a.float().double()) and (b != b.float()).sum() > max(3, b.numel() // 4):
                error = ((a - b).abs().max() / b.abs().max()).item()
                if error > rtol:
                    mismatch = Mismatch(f"{name} to float64's digits", f"an error of {error:.1g}")
                    raise Failed("a float64 result is rounded to float32", call, mismatch)


def _check_gradients(
    trial: Trial, call: Call, usual_call: Call, own: torch.dtype, dtype: torch.dtype
) -> None:
    try:
        usual = pullback(trial.subject, usual_call)
    except Fault:
        raise
    except Verdict:
        return  # The backward check reports a gradient that cannot be had in any dtype.
    try:
        gradients = pullback(trial.subject, call)
        if (gradients.inputs, gradients.outputs) != (usual.inputs, usual.outputs):
            return trial.leave(f"the gradients: it gives other ones than in {dtype_name(own)}")
        # The same incoming gradients, each in the dtype of its own output.
        weights = {
            i: gradients.call.values[i].to(usual.call.values[i]) for i in usual.weight_indices
        }
        point = usual.call.swap(weights)
        got, expected = gradients(gradients.call), usual(point)
        results = [trial.subject.run(c) for c in (call, usual_call)]
    except Detached:
        seen = Mismatch(f"an output that requires grad, as in {dtype_name(own)}", "none does")
        raise Failed(
            f"the gradient is silently dropped in {dtype_name(dtype)}", call, seen
        ) from None
    except (Unsupported, NotRun) as verdict:
        return trial.leave(f"the gradient: {verdict.message}")
    # Results that differ, as the signs of eigenvectors may, have other gradients too.
    apart = trial.compare.plainly(results[0], results[1], call, False, torch.bfloat16)
    if apart or metadata_mismatch(got, expected, dtypes=False):
        return
    # A backward in half precision chains several roundings, so only a gross error counts.
    limit = 0.1 if min(own.itemsize, dtype.itemsize) == 2 else 0.01
    scale = max(0.01, *map(magnitude, expected.values()))
    gross = [k for k, t in expected.items() if magnitude(widen(got[k]) - widen(t)) > limit * scale]
    gross += [k for k, t in expected.items() if t.isfinite().any() and got[k].isnan().all()]

    def pick(grads: Outputs) -> Outputs:
        return {name: grads[name] for name in gross}

    if gross and (
        mismatch := trial.compare(pick(got), lambda c: pick(usual(c)), point, False, dtype)
    ):
        raise Failed(f"the gradient is wrong in {dtype_name(dtype)}", call, mismatch)


@check(
    "dtype_mixed",
    "Check the dtype of every tensor, not only the first.",
    owns=Change.MIXED_DTYPES,
    follows=(reference,),
)
def mixed(trial: Trial) -> str:
    trial.need_deterministic()
    subject = trial.subject
    other = {torch.int64: torch.int32, torch.int32: torch.int64, torch.float64: torch.float32}
    bases = {}
    for base in trial.samples:
        for i, t in list(base.operands.items())[:4] if len(base.tensors) > 1 else ():
            if t.dtype in other and not t.is_floating_point():
                if not base.floats or not t.equal(t.int().to(t.dtype)):
                    continue
            elif t.dtype not in FLOATS or len(base.floats) < 2:
                continue
            if not base.slots[i].keeps_dtype:
                values = {i: t.to(other.get(t.dtype, torch.float64))}
                note = f"{base.slots[i].name} in another dtype"
                bases[base.swap(values, note, Change.MIXED_DTYPES)] = base
    if not bases:
        raise Inapplicable("no two tensors have dtypes to mix")

    def probe(call: Call) -> None:
        got = subject.run(call, what="a tensor in another dtype")
        if mismatch := trial.compare(got, subject.run, bases[call], False, torch.float32):
            raise _wrong(trial, "the result changes with one argument's dtype", call, got, mismatch)

    accepted = trial.search(bases, probe, optional=True) or trial.search(bases, probe)
    refused = len(bases) - accepted
    return f"right for {accepted} mixes of dtypes" + f", refuses {refused}" * bool(refused)
