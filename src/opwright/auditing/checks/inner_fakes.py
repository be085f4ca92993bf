"""Do the fake kernels of the operators that a backward calls describe their real kernels?"""

from functools import partial
from typing import Any

from opwright.auditing.calls import Call, Change
from opwright.auditing.checks.backward import backward, others_with_gradients
from opwright.auditing.checks.declaring import TRAINING, check
from opwright.auditing.checks.fakes import difference, fake
from opwright.auditing.inputs.layouts import contiguous, relayouts
from opwright.auditing.oracles.gradients import pullback
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, NotRun, Unsupported
from opwright.internals import Onlooker, pytree


@check(
    "backward_fake",
    "A compiled backward trusts the fake kernel of each operator that it calls. " + fake.hint,
    needs=backward,
    about_values=False,
    level=TRAINING,
    traces=True,
)
def backward_fake(trial: Trial) -> str:
    subject, inputs = trial.subject, trial.inputs
    names: dict[str, None] = {}

    def probe(call: Call, run: Any = None) -> None:
        seen: list[tuple[Any, ...]] = []
        try:
            with Onlooker(lambda *called: seen.append(called)):
                (run or partial(pullback, subject))(call)
        except Unsupported as refusal:  # The checks of the backward report that.
            raise NotRun(refusal.message) from None
        for op, args, kwargs, result in seen:
            if op is trial.target.op:  # The fake check has that one.
                continue
            names[op.name()] = None
            traced = trial.fake.trace_other(op, args, kwargs, call)
            if mismatch := difference(pytree.tree_leaves(result), traced, strides=True):
                message = f"the fake kernel of {op.name()} does not describe its real output"
                raise Failed(message, call, mismatch)

    count = trial.search(trial.samples, probe)
    if not names:
        raise Inapplicable("its backward calls no other custom operator")
    for sample in trial.samples:
        gradients = pullback(subject, contiguous(sample))
        layouts = relayouts(gradients.call)
        count += trial.search(layouts, partial(probe, run=gradients), optional=True)
    dtypes = [run.call for run in inputs.forms if Change.LAYOUT not in run.call.changes]
    sizes = inputs.small + [variant for variant in inputs.large if variant.is_cheap]
    calls = dtypes[1:] + [variant.call for variant in sizes] + others_with_gradients(trial)
    count += trial.search(calls, probe, optional=True)
    return f"the fakes of {', '.join(names)} describe the real outputs for {count} inputs"
