"""Is a Triton kernel right with each autotune config, and does it fit in a common GPU?"""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from opwright import events
from opwright.auditing.calls import Call
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import against_reference
from opwright.auditing.inputs.work import BUDGET
from opwright.auditing.oracles.gradients import Pullback, pullback
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import (
    Failed,
    Fault,
    Inapplicable,
    Mismatch,
    NotRun,
    Refused,
    Unsupported,
)
from opwright.emulator.device.gpu import posing_as_sm_89
from opwright.emulator.news import Interpreted, Tuned
from opwright.emulator.state import tuning, using_config

_COMMON_CARD = 99 * 1024  # bytes of shared memory for one program
_BLOCKS = range(16, 2**16)  # A constant of this size is taken for the side of a block.
_EVERY_CONFIG_HINT = (
    "This size fills only a part of the last block. Mask each load and store, and take a path "
    "without masks only if the size is a multiple of the config's own block."
)

Choice = Callable[[list[Tuned]], list[int]]
"""Picks the numbers of some configs, given the autotuners that a call has met."""


def _both_passes(trial: Trial, call: Call) -> Pullback | None:
    """Run the operator, and its backward if there is one to check."""
    with suppress(Unsupported, NotRun):
        if trial.trains:
            return pullback(trial.subject, call)
    trial.subject.run(call)
    return None


def _need_triton(trial: Trial) -> None:
    if not trial.emulated:
        raise Inapplicable("no Triton kernel ran in the emulator")


@check(
    "configs",
    "Any config may win on a GPU. Compute the grid from the config, as in `lambda config: "
    '(triton.cdiv(n, config["BLOCK"]),)`, and assume no block size elsewhere. Name what any '
    "config adds to in reset_to_zero, and what it updates in restore_value. Or drop that config.",
    about_values=False,
)
def configs(trial: Trial) -> str:
    _need_triton(trial)
    with events.collected(Tuned) as tuners:
        for call in trial.inputs.bases:
            with suppress(Unsupported, NotRun):
                _both_passes(trial, call)
    if not tuners:
        raise Inapplicable("no Triton autotuner chose among configs")
    trial.need_deterministic()
    count = len(_distinct(tuners))
    large = sorted(trial.inputs.large, key=lambda variant: variant.cost)
    totals = accumulate(variant.cost * count for variant in large)
    chosen = [v for v, total in zip(large, totals, strict=True) if total <= BUDGET] or large[:1]
    sizes = [*trial.inputs.bases[len(trial.samples) :], *(variant.call for variant in chosen)]
    trial.search(trial.samples, lambda call: _compare(trial, call, _every))
    tried = trial.search(sizes, lambda call: _compare(trial, call, _distinct), optional=True)
    cuts, left = _cutting_blocks(trial, tuners)
    tried += trial.search(
        cuts, lambda call: _compare(trial, call, cuts[call], is_new=True), optional=True
    )
    return (
        f"right with {len(_every(tuners))} configs on the samples, and {count} at up to {tried} "
        "more sizes" + f". {left} others would take too long" * bool(left)
    )


def _constants(tuners: list[Tuned], number: int) -> list[dict[str, Any]]:
    return [tuner.constants[number % len(tuner.constants)] for tuner in tuners]


def _every(tuners: list[Tuned]) -> list[int]:
    return list(range(max((len(tuner.constants) for tuner in tuners), default=1)))


def _distinct(tuners: list[Tuned]) -> list[int]:
    """Configs that differ only in their warps or stages compute alike at every size."""
    return sorted({str(_constants(tuners, n)): n for n in _every(tuners)[::-1]}.values())


def _blocks(constants: list[dict[str, Any]]) -> set[int]:
    return {n for each in constants for n in each.values() if type(n) is int and n in _BLOCKS}


def _having(block: int) -> Choice:
    return lambda tuners: [
        n for n in _distinct(tuners) if n == 0 or block in _blocks(_constants(tuners, n))
    ]


def _cutting_blocks(trial: Trial, tuners: list[Tuned]) -> tuple[dict[Call, Choice], int]:
    """Each size alone at one and a half of each block, and just past two of the largest.

    Return the cheapest of those calls, each with its configs, and how many did not fit the budget.
    """
    blocks = sorted(_blocks([each for tuner in tuners for each in tuner.unpruned]))
    plan = [(block * 3 // 2, _having(block)) for block in blocks]
    plan += [(2 * block + 3, _distinct) for block in blocks[-1:]]
    found: list[tuple[float, Call, Choice]] = []
    left = 0
    for survey in trial.inputs.surveys:
        known = len(survey.faults)
        for axis in survey.free:
            for done, (size, choice) in enumerate(plan, 1):
                if variant := survey.thin(axis, size):
                    found.append((variant.cost * len(choice(tuners)), variant.call, choice))
                    if found[-1][0] > BUDGET / 4:
                        left += len(plan) - done
                        break
        found += [(0, fault.call, _distinct) for fault in survey.faults[known:] if fault.call]
    found.sort(key=lambda item: item[0])
    fitting = sum(total <= BUDGET for total in accumulate(cost for cost, *_ in found))
    return {call: choice for _, call, choice in found[:fitting]}, left + len(found) - fitting


def _compare(trial: Trial, call: Call, choice: Choice, is_new: bool = False) -> None:
    """`is_new` says that no other check tries this call."""
    with events.collected(Tuned) as tuners:
        subject, gradients = trial.subject, _both_passes(trial, call)
    numbers, names, failures = choice(tuners), {}, dict[int, Failed]()
    for number in numbers:
        with events.collected(Tuned) as used:
            try:
                with using_config(number):
                    got = subject.run(call)
                    if subject.reference:
                        against_reference(trial, call, got)
                    grads = gradients(gradients.call) if gradients and number else None
            except Fault:
                raise
            except Failed as failure:
                failures[number], grads = failure, None
            except Refused as refusal:  # On a GPU this error ends the tuning, whichever would win.
                if not number or isinstance(refusal.error, NotImplementedError):
                    raise
                raise Failed(f"with {_name(used[-1:])}, {refusal.message}", call) from None
        names[number] = _name(used)
        mismatch = (
            trial.compare(got, subject.run, call) if number and not subject.reference else None
        )
        if gradients and grads and not failures:
            mismatch = mismatch or trial.compare(grads, gradients, gradients.call)
        if mismatch:
            raise Failed(f"{names[number]} gives another result than {names[0]}", call, mismatch)
    hint = _EVERY_CONFIG_HINT * (len(failures) == len(numbers))
    if hint and not is_new:
        raise NotRun("it is wrong with every config")
    for number, first in failures.items():
        raise Failed(f"with {names[number]}, {first.message}", call, first.mismatch, hint)


def _name(used: list[Tuned]) -> str:
    return ", ".join(dict.fromkeys(f"{tuner.config} of {tuner.kernel}" for tuner in used))


@check(
    "shared_memory",
    "Use smaller blocks or a smaller num_stages, or give an autotuner one config that is so small. "
    'If you support only larger GPUs, pass ignore="shared_memory".',
    compiles=True,
)
def shared_memory(trial: Trial) -> str:
    _need_triton(trial)
    most = 0

    def probe(call: Call) -> None:
        nonlocal most
        # An autotuner passes over a config that does not fit, so one that does is enough.
        needs: dict[tuple[int, str], int] = {}
        number = count = 0
        while number == 0 or (number < count and max(needs.values(), default=0) > _COMMON_CARD):
            with (
                using_config(number),
                events.collected(Interpreted) as launches,
                events.collected(Tuned) as tuners,
            ):
                _both_passes(trial, call)
            for position, launch in enumerate(launches):
                key, need = (position, launch.function.__name__), launch.shared_memory()
                needs[key] = min(need, needs.get(key, need))
            number, count = number + 1, len(_every(tuners))
        if not launches:
            raise Inapplicable("no Triton kernel ran in the emulator")
        (_, kernel), need = max(needs.items(), key=lambda item: item[1], default=((0, ""), 0))
        if need > _COMMON_CARD:
            limit = f"at most {_COMMON_CARD:,} bytes, as on an RTX 3090, an RTX 4090 or an L4"
            message = f"kernel {kernel} needs more shared memory than a common GPU has"
            raise Failed(message, call, Mismatch(limit, f"{need:,} bytes"))
        most = max(most, need)

    with tuning(None), posing_as_sm_89(_COMMON_CARD):
        for sample in trial.samples:
            trial.subject.announce(sample)
            probe(sample)
    return f"compiled for sm_89, where a program needs {most:,} of {_COMMON_CARD:,} shared bytes"
