"""Is the result, and its gradient, right in each dtype that the operator accepts?"""

from contextlib import suppress

import torch

from opwright.auditing.calls import FLOATS, Call, Function, Outputs, dtype_name
from opwright.auditing.compare import coarsest, metadata_mismatch, widen
from opwright.auditing.differentiation import pullback
from opwright.auditing.subject import Subject
from opwright.auditing.survey import Survey
from opwright.auditing.values import cast, generator, magnitude, vary
from opwright.auditing.verdicts import (
    Failed,
    Mismatch,
    NotRun,
    Unsupported,
    Verdict,
    refusal,
)


def main_dtype(call: Call) -> torch.dtype | None:
    """Return the dtype of the first floating-point tensor, or else of a dtype argument."""
    dtypes = [t.dtype for t in call.floats.values()]
    dtypes += [value for value in call.values if isinstance(value, torch.dtype) and value in FLOATS]
    return dtypes[0] if dtypes else None


def one_dtype(subject: Subject, dtype: torch.dtype) -> str:
    name = dtype_name(dtype)
    compared = False

    def probe(base: Call) -> None:
        nonlocal compared
        own = main_dtype(base)
        if own is None:
            raise NotRun("no argument is a floating-point tensor or dtype")
        call = cast(base, dtype, only=own)
        if dtype == torch.float64 and own != dtype:  # Use the digits that the sample lacks.
            call = vary(call, generator(subject.seed), spread=1e-3)
        with refusal(name, call):
            got = subject.run(call)
        if subject.random:
            return
        compared = True
        if own == dtype:
            return
        _check_values(subject, call, got, cast(call, own, only=dtype), f"in {name}")
        if dtype == torch.float64 and subject.reference and subject.in_domain(call):
            _check_digits(call, got, subject.run_reference(call), subject.compare.rtol or 1e-10)
        _check_gradients(subject, call, own, dtype)

    subject.search(subject.bases, probe)
    if subject.reference is not None and dtype.itemsize == 2 and not subject.random:
        for survey in subject.surveys:
            _check_long_sums(subject, survey, dtype)
    if all(main_dtype(sample) == dtype for sample in subject.samples):
        return "the samples' own dtype, which the other checks use"
    if not compared:
        return "runs; values not compared, as the operator is random"
    return "agrees with the reference" if subject.reference else "agrees with the samples' dtype"


def _check_values(subject: Subject, call: Call, got: Outputs, usual: Call, where: str) -> None:
    """Compare with the reference, or else with the operator on `usual`, in the sample's dtypes."""
    precision = coarsest([*call.floats.values(), *usual.floats.values()])
    oracle: Function = subject.run
    if subject.reference is not None and subject.in_domain(call):
        expected = subject.run_reference(call)
        if not subject.compare.plainly(got, expected, call, precision=precision):
            return
        # The reference rounds too, and either may be the closer one, so ask it in more digits.
        precise = cast(call, torch.float64)
        oracle, usual = subject.run_reference, precise if subject.in_domain(precise) else call
        if metadata_mismatch(oracle(usual), expected, dtypes=False):
            usual = call
        if not metadata_mismatch(got, expected, dtypes=False):
            _check_output_dtypes(call, got, expected, where)
            if _no_worse(got, expected, oracle(usual)):
                return
    try:
        expected = oracle(usual)
    except Exception as error:
        raise NotRun("the rounded values are outside the operator's domain") from error
    if oracle == subject.run and metadata_mismatch(got, expected, dtypes=False):
        raise NotRun("the output's shape depends on the dtype")
    if mismatch := subject.compare(got, oracle, usual, dtypes=False, precision=precision):
        raise Failed(f"the result is wrong {where}", call, mismatch)


def _check_long_sums(subject: Subject, survey: Survey, dtype: torch.dtype) -> None:
    """Accumulating in half precision shows only along a long dimension."""
    for variant in survey.grow():
        own = main_dtype(variant.call)
        if own is None or own == dtype or variant.slow or max(variant.sizes.values()) < 1024:
            continue
        call = cast(variant.call, dtype, only=own)
        try:
            got = subject.run(call)
        except Exception:
            continue
        if subject.in_domain(call):
            with suppress(NotRun):
                _check_values(subject, call, got, call, f"in {dtype_name(dtype)}")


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


def _check_gradients(subject: Subject, call: Call, own: torch.dtype, dtype: torch.dtype) -> None:
    try:
        gradients = pullback(subject, call)
        got = gradients(gradients.call)
        usual = pullback(subject, cast(call, own, only=dtype))
        # The same incoming gradients, each in the dtype of its own output.
        weights = {
            i: gradients.call.values[i].to(usual.call.values[i]) for i in usual.weight_indices
        }
        point = usual.call.swap(weights)
        expected = usual(point)
    except (Verdict, RuntimeError, IndexError):
        return  # The backward check reports a gradient that cannot be had.
    if metadata_mismatch(got, expected, dtypes=False):
        return
    # A backward in half precision chains several roundings, so only a gross error counts.
    limit = 0.1 if min(own.itemsize, dtype.itemsize) == 2 else 0.01
    scale = max(0.01, *map(magnitude, expected.values()))
    gross = [k for k, t in expected.items() if magnitude(got[k].double() - t) > limit * scale]
    gross += [k for k, t in expected.items() if t.isfinite().any() and got[k].isnan().all()]

    def pick(grads: Outputs) -> Outputs:
        return {name: grads[name] for name in gross}

    if gross and (
        mismatch := subject.compare(pick(got), lambda c: pick(usual(c)), point, False, dtype)
    ):
        raise Failed(f"the gradient is wrong in {dtype_name(dtype)}", call, mismatch)


def mixed(subject: Subject) -> str:
    subject.need_deterministic()
    other = {torch.int64: torch.int32, torch.int32: torch.int64, torch.float64: torch.float32}
    accepted = 0
    refused: list[Unsupported] = []

    def probe(base: Call) -> None:
        nonlocal accepted
        if len(base.tensors) < 2:
            raise NotRun("there is no second tensor")
        for i, t in list(base.tensors.items())[:4]:
            if t.dtype in other and not t.is_floating_point():
                if not base.floats or not t.equal(t.int().to(t.dtype)):
                    continue
            elif t.dtype not in FLOATS or len(base.floats) < 2:
                continue
            changed = t.to(other.get(t.dtype, torch.float64))
            call = base.swap({i: changed}, f"{base.slots[i].name} in another dtype")
            try:
                with refusal("a tensor in another dtype", call):
                    got = subject.run(call)
            except Unsupported as verdict:
                refused.append(verdict)
                continue
            accepted += 1
            if mismatch := subject.compare(got, subject.run, base, False, torch.float32):
                raise Failed("the result changes with one argument's dtype", call, mismatch)

    subject.search(subject.samples, probe)
    if not accepted:
        raise refused[0] if refused else NotRun("no two tensors have dtypes to mix")
    return f"right for {accepted} mixes of dtypes" + f", refuses {len(refused)}" * bool(refused)
