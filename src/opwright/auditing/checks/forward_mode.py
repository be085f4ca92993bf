"""Are the forward-mode derivatives right, or at least refused?"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad as dual

from opwright.auditing.calls import Call, Function, Outputs
from opwright.auditing.checks.declaring import ANY_USE, check
from opwright.auditing.inputs.values import narrow
from opwright.auditing.oracles.gradients import (
    functional,
    generic_point,
    inexact,
    pullback,
    with_grad,
)
from opwright.auditing.oracles.slopes import SlopeTest, random_direction, weigh, weights_for
from opwright.auditing.subject import Subject
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, NotRun, Refused, Unsupported, Verdict

Push = Callable[[Function, Call, int, Tensor], Outputs]
"""Returns the tangent of each output, given the tangent of the argument at an index."""


def _with_duals(function: Function, call: Call, index: int, tangent: Tensor) -> Outputs:
    with dual.dual_level():
        outputs = function(call.swap({index: dual.make_dual(call.values[index], tangent)}))
        tangents = {name: dual.unpack_dual(t).tangent for name, t in inexact(outputs).items()}
        return {name: t.clone() for name, t in tangents.items() if t is not None}


def _with_jvp(function: Function, call: Call, index: int, tangent: Tensor) -> Outputs:
    def of_one(x: Tensor) -> Outputs:
        return inexact(function(call.swap({index: x})))

    return torch.func.jvp(of_one, (call.values[index],), (tangent,))[1]


def _with_vmap(function: Function, call: Call, index: int, tangent: Tensor) -> Outputs:
    batched = torch.vmap(lambda t: _with_jvp(function, call, index, t), randomness="same")
    return {name: t[1] for name, t in batched(torch.stack([-tangent, tangent])).items()}


_MODES: dict[str, Push] = {
    "a dual tensor": _with_duals,
    "torch.func.jvp": _with_jvp,
    "vmap over jvp, as in jacfwd,": _with_vmap,
}


@check(
    "forward_ad",
    "register_autograd covers reverse mode only. Register an Autograd kernel that has a jvp, "
    "as the Opwright templates do, or have callers go through an autograd.Function with a "
    'jvp. If nobody needs forward mode, pass purpose="training" or purpose="inference", or accept '
    'just this with ignore=["forward_ad"].',
    function_hint="Give the autograd.Function a right jvp. If nobody needs forward mode, pass "
    'purpose="training" or purpose="inference".',
    level=ANY_USE,
)
def forward_ad(trial: Trial) -> str:
    trial.need_repeatable()
    subject, builtin = trial.subject, trial.target.builtin
    function = functional(subject.invoke)

    def probe(base: Call, modes: Iterable[str] = _MODES) -> None:
        if not base.differentiable:
            raise Inapplicable("no argument is a floating-point tensor that may have a gradient")
        call = generic_point(subject, base)
        weights = weights_for(_differentiable_outputs(subject, call), subject.seed)
        if not weights:
            raise Inapplicable("no output is differentiable")

        refusals: list[Verdict] = []
        working, any_works = [], False
        indices = call.differentiable
        with suppress(Verdict):  # An argument that refuses a gradient is a constant.
            indices = pullback(subject, call).inputs
        for index in indices:
            try:
                for mode in modes:
                    with trial.rules():
                        _test(subject, function, call, index, weights, mode, _MODES[mode])
                    any_works = True
                working.append(index)
            except (Unsupported, NotRun) as verdict:
                refusals.append(verdict)
                trial.leave(f"a tangent of {call.slots[index].name}: {verdict.message}")
        if not any_works:
            raise refusals[0]
        if len(working) > 1:
            _all_at_once(trial, function, call, working)
        # Several built-in operators have no right second derivative in forward mode.
        try:
            with trial.rules():
                if working and not builtin and modes is _MODES:
                    _second_order(subject, function, call, working, weights)
        except Unsupported as refusal:
            trial.leave(refusal.message)

    trial.search(trial.samples, probe, shrink=True)
    others = trial.small_others(trial.others_for_derivatives)
    trial.search(others, partial(probe, modes=["a dual tensor"]), optional=True)
    if trial.unchecked:
        return "right with dual tensors, and wherever else it gives a derivative"
    return "right with dual tensors, jvp and jacfwd" + ", also nested" * (not builtin)


def _differentiable_outputs(subject: Subject, call: Call) -> Outputs:
    """Leave out the outputs that are marked as not differentiable."""
    function = functional(subject.invoke)
    constant = {slot.name for slot in call.slots if slot.no_grad}
    outputs = {k: t for k, t in inexact(function(call.copy())).items() if k not in constant}
    for inputs in (call.differentiable, call.differentiable[:1]):
        with suppress(Refused):
            tracked = function(with_grad(call, inputs))
            return {name: t for name, t in outputs.items() if tracked[name].requires_grad}
    return outputs


def _test(
    subject: Subject,
    function: Function,
    call: Call,
    index: int,
    weights: Outputs,
    mode: str,
    push: Push,
) -> None:
    def claim(direction: Tensor, function: Function = function) -> float:
        live, tangent = call.copy(), narrow(direction, call.values[index])
        with subject.trying(mode, call):
            tangents = push(function, live, index, tangent)
        return weigh(tangents, weights)

    mismatch = SlopeTest(lambda c: function(c.copy()), call, index, weights).refute(
        claim, subject.seed
    )
    if mismatch is None:
        return
    direction = random_direction(call.values[index], subject.seed)
    ours = claim(direction)
    if subject.reference is not None and "nested" not in mode:  # A surrogate on purpose?
        with suppress(Verdict):
            theirs = claim(direction, functional(subject.invoke_reference))
            if theirs and abs(ours - theirs) <= 1e-3 * abs(theirs):
                return
    what = "wrong" if ours else "zero"
    raise Failed(f"{mode} silently gives a {what} derivative", call, mismatch)


def _all_at_once(trial: Trial, function: Function, call: Call, indices: list[int]) -> None:
    """A rule has other branches for several tangents. Its result must be the sum of each one's."""
    subject = trial.subject
    tangents = {
        i: narrow(random_direction(call.values[i], subject.seed + i), call.values[i])
        for i in indices
    }

    def pushed(live: Call, given: Iterable[int]) -> Outputs:
        with subject.trying("dual tensors", call), dual.dual_level():
            duals = {i: dual.make_dual(live.values[i], tangents[i].clone()) for i in given}
            outputs = inexact(function(live.swap(duals)))
            found = {name: dual.unpack_dual(t).tangent for name, t in outputs.items()}
        return {k: torch.zeros_like(outputs[k]) if t is None else t for k, t in found.items()}

    def summed(point: Call) -> Outputs:
        parts = [pushed(point.copy(), [i]) for i in indices]
        return {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]}

    if mismatch := trial.compare(
        pushed(call.copy(), indices), summed, call, precision=torch.float32
    ):
        message = f"the derivative is wrong when {call.names(indices)} all have tangents"
        raise Failed(message, call, mismatch)


def _second_order(
    subject: Subject, function: Function, call: Call, indices: list[int], weights: Outputs
) -> None:
    """Push tangents through the first derivatives, as jacfwd(jacfwd) and hessian do."""
    inner = indices[0]
    tangent = narrow(random_direction(call.values[inner], subject.seed + 1), call.values[inner])

    def slope(live: Call) -> Outputs:
        with subject.trying("jvp", call):
            return _with_jvp(function, live, inner, tangent)

    def gradient(live: Call) -> Outputs:
        def outputs_of(*inputs: Tensor) -> Outputs:
            outputs = function(live.swap(dict(zip(indices, inputs, strict=True))))
            return {name: outputs[name] for name in weights}

        with subject.trying("vjp", call):
            outputs, pull = torch.func.vjp(outputs_of, *(live.values[i] for i in indices))[:2]
            # As from a real loss, the incoming gradients depend on the outputs.
            grads = pull({k: w * (1 + 0.5 * outputs[k].tanh()) for k, w in weights.items()})
        return {f"gradient {i}": grad for i, grad in zip(indices, grads, strict=True)}

    nested: dict[str, Function] = {"jvp nested in jvp, as in jacfwd(jacfwd),": slope}
    with suppress(Verdict):
        pullback(subject, call)
        nested["vjp nested in jvp, as in hessian,"] = gradient
    for mode, derivative in nested.items():
        with subject.trying(mode, call):
            first = derivative(call.copy())
        first = {name: t for name, t in first.items() if derivative is gradient or name in weights}
        for index in indices:
            with suppress(NotRun):
                outer = weights_for(first, subject.seed + 1)
                _test(subject, derivative, call, index, outer, mode, _with_jvp)
