"""Are the reverse-mode derivatives right?"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Change, Outputs
from opwright.auditing.checks.contracts import mutation, stale_state, version_counter
from opwright.auditing.checks.declaring import ANY_USE, TRAINING, check
from opwright.auditing.checks.edge_cases import wrong_result
from opwright.auditing.checks.results import reference
from opwright.auditing.inputs.edges import Edge
from opwright.auditing.inputs.layouts import contiguous, relayouts
from opwright.auditing.oracles.compare import not_finite
from opwright.auditing.oracles.derivatives import wrong_gradient
from opwright.auditing.oracles.gradients import (
    BrokenBackward,
    Detached,
    Pullback,
    functional,
    inexact,
    of_reference,
    precise_pullback,
    pullback,
    with_grad,
)
from opwright.auditing.oracles.slopes import weights_for
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Mismatch, NotRun, Refused

_NO_BACKWARD = (
    "Register a backward (register_autograd), or wrap the kernel in an autograd.Function. If it is "
    'never trained through, pass purpose="inference".'
)


def _judge(
    trial: Trial, ours: Pullback, theirs: Pullback | None, message: str, closely: bool = False
) -> None:
    if mismatch := wrong_gradient(trial.compare, ours, theirs, trial.random, closely):
        raise Failed(message, ours.call, mismatch)


@check(
    "backward",
    "The backward must use the gradient of every output, and return one for every floating-point "
    "input. Name an input that has none in no_grad=. If the gradient is a surrogate on purpose, "
    "pass a reference that has the same one.",
    follows=(reference, mutation, stale_state),
    level=TRAINING,
)
def backward(trial: Trial) -> str:
    trial.need_repeatable()
    subject, target, inputs = trial.subject, trial.target, trial.inputs
    checked: dict[str, None] = {}
    unregistered = target.op and not target.composite
    unregistered = unregistered and not target.has_kernel("Autograd", "AutogradCPU", "AutogradCUDA")

    def judge(gradients: Pullback, closely: bool = False) -> None:
        try:
            _judge(trial, gradients, of_reference(gradients), "the gradient is wrong", closely)
        except Failed as failure:
            if unregistered:
                failure.message += ": no backward is registered"
                failure.hint = _NO_BACKWARD
            elif trial.compare.plainly(
                gradients(gradients.call), gradients.first or {}, gradients.call
            ):
                failure.message = "two backward passes on one input give different gradients"
                failure.hint = (
                    "Look for a race, for a sum that starts from uninitialised memory, or for an "
                    "autotuned kernel that adds to a gradient without reset_to_zero."
                )
            elif Change.SIZE in failure.changes:
                failure.hint = (
                    "It is right at the sample's size, so look at the backward's tail, its grid, "
                    "and any sum over rows that is split between blocks."
                )
            elif any(t.is_complex() for t in gradients.call.tensors.values()):
                failure.hint = "Multiply the incoming gradient by the conjugate of the derivative."
            raise

    def probe(call: Call) -> None:
        try:
            gradients = precise_pullback(subject, call)
        except Detached:
            _not_silently_detached(trial, call)
            raise
        judge(gradients, closely=True)
        if call in trial.samples:
            checked.update(dict.fromkeys(call.slots[i].name for i in gradients.inputs))
            _same_when_alone(trial, gradients)
            if left := call.names(i for i in call.differentiable if i not in gradients.inputs):
                trial.note(f"It gives {left} no gradient. If that is meant, say so with no_grad=")

    def as_it_is(call: Call) -> None:
        """The sample's own dtype may have a kernel of its own. It also costs the fewest calls."""
        gradients = pullback(subject, call)
        theirs = of_reference(gradients)
        if gradients.first and theirs and theirs.first:
            if not trial.compare.plainly(gradients.first, theirs.first, call, dtypes=False):
                return
            if all(t.itemsize >= 4 for t in call.floats.values()):
                return judge(gradients)
        if call not in inputs.bases:
            judge(precise_pullback(subject, call))

    trial.search(inputs.bases + inputs.tiny, probe, shrink=True)
    larger = [v.call for v in inputs.large]
    if subject.reference is None:  # Finite differences take many calls.
        cheap = [v for v in inputs.large if v.is_cheap]
        larger = [v.call for v in cheap if max(v.sizes.values()) < 2048 or v is cheap[-1]]
    ones = [v.call for v in inputs.small if 1 in v.sizes.values()]
    trial.search(inputs.bases + ones + larger, as_it_is, shrink=True, optional=True)
    if not trial.random:
        edges = {edge.call: edge for edge in inputs.edges if edge.kind not in ("huge", "small")}
        trial.search(edges, lambda call: _at_an_edge(trial, edges[call]), optional=True)
    return f"right gradients for {', '.join(checked)}"


def _at_an_edge(trial: Trial, edge: Edge) -> None:
    if trial.subject.reference and wrong_result(trial, edge):
        return  # The result is wrong already, which the check of edge cases reports.
    try:
        ours = pullback(trial.subject, edge.call)
    except BrokenBackward:
        return  # On such an input, an error is a refusal.
    theirs = of_reference(ours)
    message = "the gradient is wrong for an unusual input"
    if ours.first and theirs and theirs.first:
        if not all(t.isfinite().all() for t in theirs.first.values()):
            return
        if mismatch := not_finite(ours.first, theirs.first):
            hint = "Guard the backward against overflow and 0 / 0, as the forward is guarded."
            raise Failed(message, ours.call, mismatch, hint)
    # At zeros and far out, a kink or a tie can make two different gradients equally right.
    if edge.kind in ("large", "zeros") or any(t.itemsize < 4 for t in edge.call.floats.values()):
        return
    if mismatch := wrong_gradient(trial.compare, ours, theirs, trial.random):
        hint = (
            "Add up the gradients of all the uses of an element, as with a repeated index or a "
            "broadcast operand, and give zero to one that is not used."
        )
        raise Failed(message, ours.call, mismatch, hint)


def _not_silently_detached(trial: Trial, call: Call) -> None:
    subject = trial.subject
    if subject.reference is None or trial.target.builtin or trial.random:
        return
    with suppress(Refused):
        live = with_grad(call, call.differentiable)
        outputs = inexact(functional(subject.invoke_reference)(live))
        written = {call.slots[i].name for i in call.written}
        weights = weights_for({k: t for k, t in outputs.items() if k not in written}, subject.seed)
        live = live.extend({f"grad of {name}": w for name, w in weights.items()})
        theirs = Pullback(subject, subject.invoke_reference, call, call.differentiable, [*weights])
        if weights and any(grad.any() for grad in theirs.back(outputs, live).values()):
            mismatch = Mismatch(
                "an output that requires grad, as the reference's does", "none does"
            )
            raise Failed("the gradient is silently dropped", call, mismatch, _NO_BACKWARD)


def _same_when_alone(trial: Trial, gradients: Pullback) -> None:
    """Catch a backward that misreads `ctx.needs_input_grad`."""
    call = gradients.call
    for i in gradients.inputs[:8] if len(gradients.inputs) > 1 else []:
        try:
            got = replace(gradients, inputs=[i])(call)
        except Refused:
            continue
        (name,) = got
        if mismatch := trial.compare(got, lambda c, k=name: {k: gradients(c)[k]}, call):  # type: ignore[misc]
            message = f"the gradient is wrong when only {call.slots[i].name} requires grad"
            raise Failed(
                message, call, mismatch, "Read ctx.needs_input_grad at each input's place."
            )


@check(
    "backward_layouts",
    "The incoming gradient and the saved tensors can have any strides (sum() sends an "
    "expanded gradient): call .contiguous() on them before a raw kernel reads them.",
    needs=backward,
    level=TRAINING,
)
def backward_layouts(trial: Trial) -> str:
    subject = trial.subject

    def probe(base: Call) -> None:
        gradients = pullback(subject, contiguous(base))
        call, incoming = gradients.call, gradients.weight_indices
        # The forward never sees these layouts, so a wrong result of its own cannot explain them.
        calls = [replace(c, changes=call.changes) for c in relayouts(call, incoming)]
        # This is the gradient that sum() sends.
        constant = {i: call.values[i] for i in incoming if call.values[i].numel()}
        constant = {i: t.flatten().clone()[0].expand(t.shape) for i, t in constant.items()}
        calls.append(call.swap(constant, "each gradient expanded from one element"))
        if not trial.random:
            calls += relayouts(call, range(len(base.values)))

        def same_as_contiguous(variant: Call) -> None:
            dense = contiguous(variant)
            try:
                if Change.LAYOUT in variant.changes and trial.compare.plainly(
                    subject.run(variant), subject.run(dense), variant
                ):
                    return  # The check of layouts reports this.
                expected = gradients(dense)
            except Refused:
                return
            got = gradients(variant)
            if trial.compare.plainly(got, expected, dense) and (
                mismatch := trial.compare(got, gradients, dense)
            ):
                raise Failed("the gradient changes with the memory layout", variant, mismatch)

        trial.search(calls, same_as_contiguous)

    medium = [survey.medium or survey.sample for survey in trial.inputs.surveys]
    sure = [call for call in medium if not call.guess]
    trial.search(sure if len(sure) == len(medium) else trial.samples, probe, shrink=True)
    return "the same gradients in every layout"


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
        _judge(trial, second, theirs, message, closely=True)

    trial.search(trial.samples + trial.inputs.tiny, probe, shrink=True)
    return "right second derivatives"


@check(
    "mutation_grad",
    "Autograd does not record the write. Raise an error when an argument requires grad, as "
    "out= operators do, or wrap the operator in an autograd.Function that calls ctx.mark_dirty. "
    "If the tensor is a cache or a buffer, name it in no_grad=, or pass "
    'purpose="inference".',
    follows=(reference, version_counter),
    level=TRAINING,
)
def mutation_grad(trial: Trial) -> str:
    subject = trial.subject
    if not subject.mutates:
        raise NotRun("the operator writes to no argument")
    trial.need_repeatable()

    def probe(call: Call) -> None:
        if not call.written.keys() & call.differentiable:
            raise NotRun("it writes no floating-point tensor that may have a gradient")
        gradients = precise_pullback(subject, call, not subject.returns_what_it_writes)
        message = "it writes to a tensor that requires grad, and the gradient is then wrong"
        _judge(trial, gradients, None, message)

    trial.search(trial.inputs.bases, probe, shrink=True)
    return "right gradients through the write"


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
