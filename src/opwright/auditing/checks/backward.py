"""Are the reverse-mode derivatives right, and does the backward keep autograd's rules?"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Function, Outputs
from opwright.auditing.compare import widen
from opwright.auditing.differentiation import (
    Pullback,
    backpropagate,
    functional,
    generic_point,
    inexact,
    pullback,
    with_grad,
)
from opwright.auditing.layouts import contiguous, relayouts
from opwright.auditing.slopes import SlopeTest, weights_for
from opwright.auditing.subject import Subject
from opwright.auditing.values import draw, generator, vary
from opwright.auditing.verdicts import Failed, Mismatch, NotRun, Unsupported, Verdict, refusal

_MAX_GRADCHECK_ELEMENTS = 40


def _precise_pullback(subject: Subject, call: Call, through_writes: bool = False) -> Pullback:
    try:
        return pullback(subject, generic_point(subject, call), through_writes)
    except Unsupported:  # The backward may lack the float64 that the forward has.
        return pullback(subject, generic_point(subject, call, float64=False), through_writes)


def _refute(subject: Subject, gradients: Pullback, each_element: bool) -> Mismatch | None:
    call = gradients.call
    grads = gradients(call)
    inconclusive = []
    for i, grad in zip(gradients.inputs, grads.values(), strict=True):

        def claim(direction: Tensor, grad: Tensor = grad) -> float:
            return (widen(grad) * direction)[direction != 0].sum().item()

        test = SlopeTest(lambda c: gradients.function(c.copy()), call, i, gradients.weights(call))
        try:
            if mismatch := test.refute(claim, subject.seed, each_element):
                return mismatch
        except NotRun as verdict:
            inconclusive.append(verdict)
    if len(inconclusive) == len(grads):
        raise inconclusive[0]
    return None


def _gradcheck_objects(gradients: Pullback, checker: Callable[..., bool]) -> bool:
    """Ask PyTorch's checker about the whole Jacobian, where that is affordable.

    It also objects to kinks and to float32 arithmetic, so an objection only starts a closer look.
    """
    call = gradients.call
    if call.numel > _MAX_GRADCHECK_ELEMENTS:
        return False
    if any(call.values[i].dtype != torch.float64 for i in gradients.inputs):
        return False

    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        live = call.copy().swap(dict(zip(gradients.inputs, inputs, strict=True)))
        outputs = gradients.function(live)
        return tuple(outputs[name] for name in gradients.outputs)

    inputs = tuple(call.values[i].clone().requires_grad_() for i in gradients.inputs)
    try:
        return not checker(function, inputs, raise_exception=False, check_undefined_grad=False)
    except Exception:
        return True


def _of_reference(subject: Subject, gradients: Pullback) -> Pullback | None:
    """Return the same gradients of the reference, if autograd can differentiate it."""
    if subject.reference is None:
        return None
    theirs = replace(gradients, function=functional(subject.invoke_reference))
    with suppress(Exception):
        outputs = theirs.function(with_grad(theirs.call, theirs.inputs))
        if any(outputs[name].requires_grad for name in theirs.outputs):
            theirs(theirs.call)
            return theirs
    return None


def _judge(
    subject: Subject, ours: Pullback, theirs: Pullback | None, closely: bool, message: str
) -> None:
    """A gradient is right if the reference's agrees with it, or else finite differences do."""
    call = ours.call
    disagreement = None
    if theirs is not None:
        with suppress(Exception):
            disagreement = subject.compare(ours(call), theirs, call, dtypes=False)
            if disagreement is None:
                return
    try:
        mismatch = _refute(subject, ours, closely)
    except NotRun:
        if disagreement is None or subject.random:
            raise
        mismatch = disagreement
    if mismatch:
        raise Failed(message, call, mismatch)


def backward(subject: Subject) -> str:
    subject.need_repeatable()
    names = ""

    def probe(call: Call) -> None:
        nonlocal names
        try:
            gradients = _precise_pullback(subject, call)
        except Unsupported as verdict:
            if verdict.message == "no output is differentiable":
                _not_silently_detached(subject, call)
            raise
        names = names or call.names(gradients.inputs)
        message = "the gradient is wrong"
        if not any(map(subject.has_kernel, ("Autograd", "AutogradCPU", "AutogradCUDA"))):
            message += "" if subject.composite else ": no backward is registered"
        closely = _gradcheck_objects(gradients, torch.autograd.gradcheck)
        _judge(subject, gradients, _of_reference(subject, gradients), closely, message)
        if call in subject.samples:
            _same_when_alone(subject, gradients)

    calls = list(subject.bases)
    for survey in subject.surveys:
        calls += [survey.tiny] if survey.tiny else []
    subject.search(calls, probe)
    for survey in subject.surveys:
        largest = [variant.call for variant in survey.grow() if not variant.slow][-1:]
        with suppress(NotRun, Unsupported):
            subject.search(largest, probe)
    return f"right gradients for {names}"


def _not_silently_detached(subject: Subject, call: Call) -> None:
    if subject.reference is None or subject.builtin or subject.random:
        return
    grads: list[Tensor] = []
    with suppress(Exception):
        live = with_grad(call, list(call.floats))
        outputs = inexact(functional(subject.invoke_reference)(live))
        weights = weights_for(outputs, subject.seed)
        grads = backpropagate(outputs, list(live.floats.values()), weights)
    if any(grad.any() for grad in grads):
        mismatch = Mismatch("an output that requires grad, as the reference's does", "none does")
        raise Failed("the gradient is silently dropped", call, mismatch)


def _same_when_alone(subject: Subject, gradients: Pullback) -> None:
    """Catch a backward that misreads `ctx.needs_input_grad`."""
    call = gradients.call
    for i in gradients.inputs if len(gradients.inputs) > 1 else []:
        try:
            got = replace(gradients, inputs=[i])(call)
        except Exception:
            continue
        (name,) = got
        if mismatch := subject.compare(got, lambda c, k=name: {k: gradients(c)[k]}, call):  # type: ignore[misc]
            message = f"the gradient is wrong when only {call.slots[i].name} requires grad"
            raise Failed(message, call, mismatch)


def mutation_grad(subject: Subject) -> str:
    if not subject.mutates:
        raise NotRun("the operator writes to no argument")
    subject.need_repeatable()

    def probe(call: Call) -> None:
        if not call.floats.keys() & call.written.keys():
            raise NotRun("it writes no floating-point tensor")
        gradients = _precise_pullback(
            subject, call, through_writes=not subject.returns_what_it_writes
        )
        message = "it writes to a tensor that requires grad, and the gradient is then wrong"
        _judge(subject, gradients, None, False, message)

    subject.search(subject.bases, probe)
    return "right gradients through the write"


def backward_layouts(subject: Subject) -> str:
    def probe(base: Call) -> None:
        gradients = pullback(subject, contiguous(base))
        call, incoming = gradients.call, gradients.weight_indices
        calls = list(relayouts(call, incoming))
        # This is the gradient that sum() sends.
        constant = {i: call.values[i] for i in incoming if call.values[i].numel()}
        constant = {i: t.flatten().clone()[0].expand(t.shape) for i, t in constant.items()}
        calls.append(call.swap(constant, "each gradient expanded from one element"))
        if not subject.random and "layouts" not in subject.crashed:
            calls += relayouts(call, range(len(base.values)))

        refused: Verdict | None = None
        for variant in calls:
            subject.announce(variant)
            try:
                if subject.compare.plainly(
                    subject.run(variant), subject.run(contiguous(variant)), variant
                ):
                    continue  # The layouts check reports this.
                gradients(contiguous(variant))
            except Exception:
                continue
            try:
                with refusal("the backward, in another layout,", variant):
                    got = gradients(variant)
            except Unsupported as verdict:
                refused = refused or verdict
                continue
            if mismatch := subject.compare(got, gradients, contiguous(variant)):
                raise Failed("the gradient changes with the memory layout", variant, mismatch)
        if refused:
            raise refused

    medium = [survey.medium or survey.sample for survey in subject.surveys]
    subject.search(medium, probe)
    return "the same gradients in every layout"


def _pullback_or_not_run(subject: Subject, call: Call) -> Pullback:
    try:
        return pullback(subject, contiguous(call))
    except (Unsupported, Failed) as verdict:
        raise NotRun("the operator has no backward that runs") from verdict


def _changed(now: Tensor, before: Tensor) -> bool:
    return bool(((widen(now) != widen(before)) & ~widen(before).isnan()).any())


def backward_writes(subject: Subject) -> str:
    def probe(base: Call) -> None:
        gradients = _pullback_or_not_run(subject, base)
        call = gradients.call
        live = with_grad(call, gradients.inputs)
        outputs = gradients.function(live)
        watched = {live.slots[i].name: t for i, t in live.tensors.items()} | outputs
        before = {name: t.detach().clone() for name, t in watched.items()}
        inputs = [live.values[i] for i in gradients.inputs]
        first = [grad.clone() for grad in backpropagate(outputs, inputs, gradients.weights(live))]
        for name, t in watched.items():
            if _changed(t, before[name]):
                mismatch = Mismatch(f"{name} unchanged", f"{name} was overwritten")
                raise Failed(f"the backward writes to {name}", call, mismatch)
        with refusal("a second backward through one graph", call):
            second = backpropagate(outputs, inputs, gradients.weights(live))
        mismatch_again = subject.compare.plainly(
            gradients.name(second), gradients.name(first), call
        )
        if mismatch_again and not subject.random:
            message = "a second backward through one graph gives another gradient"
            raise Failed(message, call, mismatch_again)

    subject.search(subject.samples, probe)
    return "the backward writes to nothing that it is given"


def saved_tensors(subject: Subject) -> str:
    subject.need_repeatable()

    def probe(base: Call) -> None:
        gradients = _pullback_or_not_run(subject, base)
        call = gradients.call
        expected = gradients(call)
        targets = [call.slots[i].name for i in base.tensors] + gradients.outputs
        for target in dict.fromkeys(targets):
            live = with_grad(call, gradients.inputs)
            outputs = gradients.function(live)
            tensors = {live.slots[i].name: t for i, t in live.tensors.items()} | outputs
            inputs = [live.values[i] for i in gradients.inputs]
            try:
                _edit(tensors[target], subject.seed)
                got = gradients.name(backpropagate(outputs, inputs, gradients.weights(live)))
            except RuntimeError:
                continue  # Autograd noticed.
            if mismatch := subject.compare.plainly(got, expected, call):
                raise Failed(
                    f"editing {target} between forward and backward silently changes the gradient",
                    base,
                    Mismatch(f"autograd's error, or {mismatch.expected}", mismatch.actual),
                )

        live = with_grad(call, gradients.inputs)
        outputs = gradients.function(live)
        with suppress(Exception):
            gradients.function(with_grad(vary(call, generator(subject.seed)), gradients.inputs))
        inputs = [live.values[i] for i in gradients.inputs]
        with refusal("a backward after a second forward", base):
            got = gradients.name(backpropagate(outputs, inputs, gradients.weights(live)))
        if not subject.random and (mismatch := subject.compare.plainly(got, expected, call)):
            hint = "Keep what the backward needs on ctx, not in memory that calls share."
            raise Failed("a second forward changes the first one's gradient", base, mismatch, hint)

    subject.search(subject.bases, probe)
    return "an edit after the forward is noticed, or harmless"


def _edit(t: Tensor, seed: int) -> None:
    with torch.no_grad():
        if t.dtype == torch.bool:
            t.logical_not_()
        elif t.is_floating_point():
            t.copy_(0.25 - draw(t, t.shape, generator(seed)))
        else:  # Indices stay valid.
            t.copy_(t.flatten().roll(1).view(t.shape))


def double_backward(subject: Subject) -> str:
    def second_order(first: Pullback) -> Pullback:
        inputs = first.inputs + [i for i in first.weight_indices if i in first.call.floats]
        weights = weights_for(first(first.call), subject.seed + 1)
        call = first.call.extend({f"grad of {name}": w for name, w in weights.items()})
        return Pullback(first, call, inputs, list(weights))

    def probe(call: Call) -> None:
        first = _precise_pullback(subject, call)
        second = second_order(first)
        with refusal("a second derivative", call):
            second(second.call)
        theirs = _of_reference(subject, first)
        closely = _gradcheck_objects(first, torch.autograd.gradgradcheck)
        message = "the second derivative is wrong, as in a gradient penalty or a Hessian"
        _judge(subject, second, theirs and replace(second, function=theirs), closely, message)

    subject.search(subject.samples + [s.tiny for s in subject.surveys if s.tiny], probe)
    return "right second derivatives"


def func_grad(subject: Subject) -> str:
    def probe(base: Call) -> None:
        gradients = pullback(subject, contiguous(base))
        call = gradients.call
        function: Function = gradients.function

        def outputs_of(*inputs: Tensor) -> Outputs:
            outputs = function(live.swap(dict(zip(gradients.inputs, inputs, strict=True))))
            return {name: outputs[name] for name in gradients.outputs}

        live = call.copy()
        weights = gradients.weights(live)
        with refusal("torch.func.vjp", base):
            pull = torch.func.vjp(outputs_of, *(live.values[i] for i in gradients.inputs))[1]
            got = gradients.name(pull(weights))
        if mismatch := subject.compare(got, gradients, call):
            raise Failed("torch.func.vjp differs from autograd", call, mismatch)

        with refusal("vmap over the backward, as in jacrev,", base):
            batch = {name: torch.stack([-w, w, 2 * w]) for name, w in weights.items()}
            got = gradients.name([grad[1] for grad in torch.vmap(pull)(batch)])
        if mismatch := subject.compare(got, gradients, call):
            raise Failed("vmap over the backward, as in jacrev, is wrong", call, mismatch)

    subject.search(subject.samples, probe)
    return "torch.func.vjp, and vmap over it, agree with autograd"
