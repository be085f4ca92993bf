"""Should an output with no gradient have one? Ask the reference, or else finite differences."""

from contextlib import suppress

import torch

from opwright.auditing.calls import Call, Outputs
from opwright.auditing.oracles.gradients import functional, generic_point, inexact, with_grad
from opwright.auditing.oracles.slopes import SlopeTest, weights_for
from opwright.auditing.subject import Subject
from opwright.auditing.verdicts import Mismatch, NotRun, Refused


def differentiable_in_reference(subject: Subject, call: Call) -> list[str] | None:
    """Name the reference's outputs that have a gradient other than zero.

    Return None if there is no reference, or autograd cannot follow it.
    """
    if subject.reference is None:
        return None
    live = with_grad(call, call.differentiable)
    inputs, found = [live.values[i] for i in call.differentiable], []
    try:
        outputs = _returned(call, functional(subject.invoke_reference)(live))
        tracked = {name: t for name, t in outputs.items() if t.requires_grad}
        for name, weight in weights_for(tracked, subject.seed).items():
            with subject.trying("the reference's backward", call, by_reference=True):
                grads = torch.autograd.grad(
                    tracked[name], inputs, weight, retain_graph=True, allow_unused=True
                )
            found += [name] * any(grad is not None and grad.to_dense().any() for grad in grads)
    except Refused:
        return None
    return found if tracked else None


def dropped_gradient(subject: Subject, call: Call) -> Mismatch | None:
    """For a call of which no output requires grad, return the evidence that one should."""
    target = subject.target
    if (names := differentiable_in_reference(subject, call)) is not None:
        wanted = "an output that requires grad, as the reference's does"
        return Mismatch(wanted, "none does") if names else None
    if target.has_autograd_kernel or target.is_autograd_function:
        return None  # Such a rule has to mark its outputs as not differentiable, so it is meant.
    point, function = generic_point(subject, call), functional(subject.invoke)
    weights = weights_for(_returned(point, function(point.copy())), subject.seed)
    for i in point.differentiable:
        with suppress(NotRun):
            test = SlopeTest(lambda c: function(c.copy()), point, i, weights)
            if mismatch := test.refute(lambda direction: 0.0, subject.seed):
                return Mismatch(mismatch.expected, "no output requires grad")
    return None


def _returned(call: Call, outputs: Outputs) -> Outputs:
    left_out = {slot.name for slot in call.slots if slot.written or slot.no_grad}
    return {name: t for name, t in inexact(outputs).items() if name not in left_out}
