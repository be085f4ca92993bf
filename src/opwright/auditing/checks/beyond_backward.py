"""Does the backward also serve second derivatives and torch.func?"""

from dataclasses import replace

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Outputs
from opwright.auditing.checks.backward import backward, require_right
from opwright.auditing.checks.declaring import ANY_USE, check
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.oracles.gradients import (
    Pullback,
    of_reference,
    precise_pullback,
    pullback,
)
from opwright.auditing.oracles.slopes import weights_for
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Refused


@check(
    "double_backward",
    "Save the inputs and compute the slope in backward, from differentiable operators: not "
    "in setup_context, and not under once_differentiable. A backward that is an operator of "
    "its own raises, rather than gives zero, until it has a backward too. If nobody needs second "
    'derivatives, pass purpose="training".',
    needs=backward,
    level=ANY_USE,
)
def double_backward(trial: Trial) -> str:
    subject = trial.subject

    def probe(base: Call) -> None:
        first = precise_pullback(subject, base)
        inputs = first.inputs + [i for i in first.weight_indices if i in first.call.inexact]
        weights = weights_for(first.first or {}, subject.seed + 1)
        call = first.call.extend({f"grad of {name}": w for name, w in weights.items()})
        second = Pullback(subject, first, call, inputs, list(weights))
        try:
            second = replace(second, first=second(call))
        except Refused as refusal:
            raise Refused("a second derivative", base, refusal.error) from None
        theirs = of_reference(first)
        theirs = theirs and replace(second, function=theirs, first=None, of_reference=True)
        message = "the second derivative is wrong, as in a gradient penalty or a Hessian"
        require_right(trial, second, theirs, message, closely=True)

    trial.search(trial.samples + trial.inputs.tiny, probe, shrink=True)
    trial.search(trial.small_others(trial.others_for_derivatives), probe, optional=True)
    return "right second derivatives"


@check(
    "func_grad",
    "torch.func refuses register_autograd. Register an Autograd kernel as the Opwright "
    "templates do, or have callers go through an autograd.Function with setup_context.",
    function_hint="Give the autograd.Function a setup_context, and a backward that vmap can batch.",
    needs=backward,
    level=ANY_USE,
)
def func_grad(trial: Trial) -> str:
    subject = trial.subject

    def probe(base: Call) -> None:
        gradients = pullback(subject, contiguous(base))
        call = gradients.call

        def outputs_of(*inputs: Tensor) -> Outputs:
            values = dict(zip(gradients.inputs, inputs, strict=True))
            outputs = gradients.function(live.swap(values))
            return {name: outputs[name] for name in gradients.outputs}

        live = call.copy()
        weights = gradients.weights(live)
        with subject.trying("torch.func.vjp", base):
            pull = torch.func.vjp(outputs_of, *(live.values[i] for i in gradients.inputs))[1]
            got = gradients.name(pull(weights))
        if mismatch := trial.compare(got, gradients, call):
            raise Failed("torch.func.vjp differs from autograd", call, mismatch)

        batch = {name: torch.stack([-w, w, 2 * w]) for name, w in weights.items()}
        with subject.trying("vmap over the backward, as in jacrev,", base):
            got = gradients.name([grad[1] for grad in torch.vmap(pull)(batch)])
        if mismatch := trial.compare(got, gradients, call):
            hint = "The backward calls an operator whose vmap rule is wrong. Audit that one too."
            raise Failed("vmap over the backward, as in jacrev, is wrong", call, mismatch, hint)

    trial.search(trial.samples, probe, shrink=True)
    return "torch.func.vjp, and vmap over it, agree with autograd"
