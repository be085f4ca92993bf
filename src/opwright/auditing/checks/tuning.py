"""Is a Triton kernel right with each autotune config, and does it fit in a common GPU?"""

from contextlib import suppress
from itertools import accumulate

from opwright import events
from opwright.auditing.calls import Call
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import against_reference
from opwright.auditing.inputs.work import BUDGET
from opwright.auditing.oracles.gradients import Pullback, pullback
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Fault, Inapplicable, Mismatch, NotRun, Unsupported
from opwright.emulator.news import Interpreted, Tuned
from opwright.emulator.state import tuning, using_config

_COMMON_CARD = 99 * 1024  # bytes of shared memory for one program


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
    '(triton.cdiv(n, config["BLOCK"]),)`, and assume no block size elsewhere. Or drop that config.',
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
    every = range(max(len(tuner.constants) for tuner in tuners))
    # Configs that differ only in their warps or stages compute alike at every size.
    constants = {tuple(t.constants[n % len(t.constants)] for t in tuners): n for n in every[::-1]}
    distinct = sorted(constants.values())
    large = sorted(trial.inputs.large, key=lambda variant: variant.cost)
    totals = accumulate(variant.cost * len(distinct) for variant in large)
    chosen = [v for v, total in zip(large, totals, strict=True) if total <= BUDGET] or large[:1]
    sizes = [*trial.inputs.bases[len(trial.samples) :], *(variant.call for variant in chosen)]
    trial.search(trial.samples, lambda call: _compare(trial, call, list(every)))
    tried = trial.search(sizes, lambda call: _compare(trial, call, distinct), optional=True)
    return f"right with {len(every)} configs on the samples, and {len(distinct)} at {tried} sizes"


def _compare(trial: Trial, call: Call, numbers: list[int]) -> None:
    subject, gradients = trial.subject, _both_passes(trial, call)
    names, failures = {}, dict[int, Failed]()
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
        names[number] = ", ".join(dict.fromkeys(f"{t.config} of {t.kernel}" for t in used))
        mismatch = (
            trial.compare(got, subject.run, call) if number and not subject.reference else None
        )
        if gradients and grads and not failures:
            mismatch = mismatch or trial.compare(grads, gradients, gradients.call)
        if mismatch:
            raise Failed(f"{names[number]} gives another result than {names[0]}", call, mismatch)
    if len(failures) == len(numbers):
        raise NotRun("it is wrong with every config")
    for number, first in failures.items():
        raise Failed(f"with {names[number]}, {first.message}", call, first.mismatch)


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
            number, count = number + 1, max((len(t.constants) for t in tuners), default=0)
        if not launches:
            raise Inapplicable("no Triton kernel ran in the emulator")
        (_, kernel), need = max(needs.items(), key=lambda item: item[1], default=((0, ""), 0))
        if need > _COMMON_CARD:
            limit = f"at most {_COMMON_CARD:,} bytes, as on an RTX 3090, an RTX 4090 or an L4"
            message = f"kernel {kernel} needs more shared memory than a common GPU has"
            raise Failed(message, call, Mismatch(limit, f"{need:,} bytes"))
        most = max(most, need)

    with tuning(None):
        for sample in trial.samples:
            trial.subject.announce(sample)
            probe(sample)
    return f"compiled for sm_89, where a program needs {most:,} of {_COMMON_CARD:,} shared bytes"
