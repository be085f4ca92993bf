"""Does the backward keep autograd's rules on what it saves and what it writes?"""

from contextlib import suppress

import torch
from torch import Tensor

from opwright.auditing.calls import Call, cloned
from opwright.auditing.checks.backward import backward
from opwright.auditing.checks.contracts import aliasing, mutation
from opwright.auditing.checks.declaring import TRAINING, check
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.values import edited, generator, vary, widen
from opwright.auditing.oracles.gradients import BrokenBackward, Pullback, pullback, with_grad
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, Mismatch, Refused, Unsupported


def _gradients(trial: Trial, call: Call) -> Pullback:
    try:
        return pullback(trial.subject, contiguous(call))
    except (Unsupported, BrokenBackward) as verdict:
        raise Inapplicable("the operator has no backward that runs") from verdict


def _changed(now: Tensor, before: Tensor) -> bool:
    return bool(((widen(now) != widen(before)) & ~widen(before).isnan()).any())


@check(
    "backward_writes",
    "Do not write to the incoming gradient or to a saved tensor: other nodes of the graph "
    "read the same memory.",
    follows=(mutation, backward),
    level=TRAINING,
)
def backward_writes(trial: Trial) -> str:
    def probe(base: Call) -> None:
        gradients = _gradients(trial, base)
        call = gradients.call
        live = with_grad(call, gradients.inputs)
        outputs = gradients.function(live)
        watched = {live.slots[i].name: t for i, t in live.tensors.items()} | outputs
        before = cloned(watched)
        first = cloned(gradients.back(outputs, live))
        for name, t in watched.items():
            if _changed(t, before[name]):
                mismatch = Mismatch(f"{name} unchanged", f"{name} was overwritten")
                raise Failed(f"the backward writes to {name}", call, mismatch)
        again = trial.compare.plainly(gradients.back(outputs, live), first, call)
        if again and not trial.random:
            raise Failed("a second backward through one graph gives another gradient", call, again)

    trial.search(trial.samples, probe, shrink=True)
    return "the backward writes to nothing that it is given"


@check(
    "saved_tensors",
    "Keep tensors with ctx.save_for_backward, not as attributes of ctx, so that autograd "
    "notices an edit.",
    follows=(mutation, aliasing, backward),
    level=TRAINING,
)
def saved_tensors(trial: Trial) -> str:
    trial.need_repeatable()
    rng = generator(trial.subject.seed)

    def probe(base: Call) -> None:
        gradients = _gradients(trial, base)
        call = gradients.call
        expected = gradients(call)
        arguments = {call.slots[i].name: i for i in list(base.tensors)[:8]}
        for target in dict.fromkeys([*arguments, *gradients.outputs]):
            live = with_grad(call, gradients.inputs)
            outputs = gradients.function(live)
            t = outputs[target] if target in outputs else live.values[arguments[target]]
            if any(size > 1 and not step for size, step in zip(t.shape, t.stride(), strict=True)):
                continue
            is_data = target in outputs or call.slots[arguments[target]].role == "data"
            with suppress(Refused):  # Autograd noticed.
                with torch.no_grad(), trial.subject.trying("an edit", call):
                    if t.dtype == torch.bool:
                        t.logical_not_()
                    elif is_data and t.itemsize > 1 and (t.is_floating_point() or t.is_complex()):
                        t.copy_(0.25 - 1.5 * t)
                    else:  # Indices stay valid.
                        t.copy_(edited(call, arguments[target], rng))
                if mismatch := trial.compare.plainly(gradients.back(outputs, live), expected, call):
                    raise Failed(
                        f"editing {target} before the backward silently changes the gradient",
                        base,
                        Mismatch(f"autograd's error, or {mismatch.expected}", mismatch.actual),
                    )

        live = with_grad(call, gradients.inputs)
        outputs = gradients.function(live)
        with suppress(Refused):
            gradients.function(with_grad(vary(call, rng), gradients.inputs))
        got = gradients.back(outputs, live)
        if not trial.random and (mismatch := trial.compare.plainly(got, expected, call)):
            hint = "Keep what the backward needs on ctx, not in memory that calls share."
            raise Failed("a second forward changes the first one's gradient", base, mismatch, hint)

    trial.search(trial.inputs.bases, probe, shrink=True)
    return "an edit after the forward is noticed, or harmless"
