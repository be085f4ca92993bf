"""Are the reverse-mode derivatives right?"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from opwright.auditing import errors
from opwright.auditing.calls import Call, Change
from opwright.auditing.checks.contracts import mutation, stale_state, version_counter
from opwright.auditing.checks.declaring import TRAINING, check
from opwright.auditing.checks.edge_cases import wrong_result
from opwright.auditing.checks.results import reference, wrong_in_this_layout
from opwright.auditing.inputs.edges import Edge
from opwright.auditing.inputs.layouts import contiguous, relayouts
from opwright.auditing.oracles.compare import not_finite
from opwright.auditing.oracles.derivatives import wrong_gradient
from opwright.auditing.oracles.detached import differentiable_in_reference, dropped_gradient
from opwright.auditing.oracles.gradients import (
    BrokenBackward,
    Detached,
    Pullback,
    of_reference,
    precise_pullback,
    pullback,
)
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, NotRun, Refused

_NO_BACKWARD = (
    "Register a backward (register_autograd), or wrap the kernel in an autograd.Function. If it is "
    'never trained through, pass purpose="inference".'
)


def require_right(
    trial: Trial, ours: Pullback, theirs: Pullback | None, message: str, closely: bool = False
) -> None:
    if mismatch := wrong_gradient(trial.compare, ours, theirs, trial.random, closely):
        raise Failed(message, ours.call, mismatch)


@check(
    "backward",
    "Check the backward's formula for that input. It must use the gradient of every output, and "
    "return one for every floating-point input. Name an input that has none in no_grad=. If the "
    "gradient is a surrogate on purpose, pass a reference that has the same one.",
    follows=(reference, mutation, stale_state),
    level=TRAINING,
)
def backward(trial: Trial) -> str:
    trial.need_repeatable()
    subject, inputs = trial.subject, trial.inputs
    checked: dict[str, None] = {}

    def judge(gradients: Pullback, closely: bool = False) -> None:
        theirs = of_reference(gradients)
        try:
            require_right(trial, gradients, theirs, "the gradient is wrong", closely)
        except Failed as failure:
            _explain(trial, failure, gradients, theirs, right_on_sample=bool(checked))
            raise

    def probe(call: Call) -> None:
        with _never_silently_detached(trial, call):
            gradients = precise_pullback(subject, call)
        judge(gradients, closely=True)
        if call in trial.samples:
            checked.update(dict.fromkeys(call.slots[i].name for i in gradients.inputs))
            _same_when_alone(trial, gradients)
            _note_what_has_no_gradient(trial, call, gradients)

    def as_it_is(call: Call) -> None:
        """The sample's own dtype may have a kernel of its own. It also costs the fewest calls."""
        with _never_silently_detached(trial, call):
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
    others = trial.others_for_derivatives
    trial.search(others + trial.large_others(others), as_it_is, optional=True)
    if flags := {other.names for other in inputs.others.values() if other.sets_gradients}:
        trial.leave(f"the other value of {', '.join(sorted(flags))}, until a sample has it")
    if not trial.random:
        edges = {edge.call: edge for edge in inputs.edges if edge.kind not in ("huge", "small")}
        trial.search(edges, lambda call: _at_an_edge(trial, edges[call]), optional=True)
    return f"right gradients for {', '.join(checked)}"


def _explain(
    trial: Trial, failure: Failed, ours: Pullback, theirs: Pullback | None, right_on_sample: bool
) -> None:
    """Give a wrong gradient the hint that fits what has been seen of it."""
    target, call, grads = trial.target, ours.call, ours.first or {}
    right = (theirs and theirs.first) or {}
    missing = [k for k, t in grads.items() if not t.any() and (k not in right or right[k].any())]
    if target.op and not target.composite and not target.has_autograd_kernel:
        failure.message += ": no backward is registered"
        failure.hint = _NO_BACKWARD
    elif trial.compare.plainly(ours(call), grads, call):
        failure.message = "two backward passes on one input give different gradients"
        failure.hint = (
            "Look for a race, for a sum that starts from uninitialised memory, or for an "
            "autotuned kernel that adds to a gradient without reset_to_zero."
        )
    elif missing and not (right_on_sample and _has_them_on_the_sample(trial, missing)):
        names = ", ".join(name.removesuffix(".grad") for name in missing)
        failure.hint = (
            f"The backward gives None or zeros for {names}. Return the gradient. If there is none "
            "on purpose, name the argument in no_grad=."
        )
    elif Change.ARGUMENT in failure.changes:
        failure.hint = (
            "It is right for the sample's flags and scalars. Save each of them in setup_context, "
            "and use it in the backward as the forward does."
        )
    elif Change.SIZE in failure.changes and right_on_sample:
        failure.hint = (
            "It is right at the sample's size, so look at the backward's tail, its grid, "
            "and any sum over rows that is split between blocks."
        )
    elif any(t.is_complex() for t in call.tensors.values()):
        failure.hint = "Multiply the incoming gradient by the conjugate of the derivative."


def _has_them_on_the_sample(trial: Trial, names: list[str]) -> bool:
    grads = pullback(trial.subject, trial.samples[0]).first or {}
    return all(name in grads and grads[name].any() for name in names)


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


@contextmanager
def _never_silently_detached(trial: Trial, call: Call) -> Iterator[None]:
    try:
        yield
    except Detached:
        if not trial.target.builtin and (seen := dropped_gradient(trial.subject, call)):
            raise Failed("the gradient is silently dropped", call, seen, _NO_BACKWARD) from None
        raise


def _note_what_has_no_gradient(trial: Trial, call: Call, gradients: Pullback) -> None:
    if left := call.names(i for i in call.differentiable if i not in gradients.inputs):
        trial.note(f"It gives {left} no gradient. If that is meant, say so with no_grad=")
    theirs = differentiable_in_reference(trial.subject, call) or ()
    if left := ", ".join(name for name in theirs if name not in gradients.outputs):
        trial.note(
            f"No gradient flows back from {left}, although it does in the reference. If that is "
            "meant, detach it there too"
        )


def _same_when_alone(trial: Trial, gradients: Pullback) -> None:
    """Catch a backward that misreads `ctx.needs_input_grad`."""
    call = gradients.call
    for i in gradients.inputs[:8] if len(gradients.inputs) > 1 else []:
        when = f" when only {call.slots[i].name} requires grad"
        try:
            got = replace(gradients, inputs=[i])(call)
        except Refused as refusal:
            if not errors.is_deliberate(refusal.error):
                raise BrokenBackward(call, refusal.error, when) from None
            trial.leave(f"{refusal.message},{when}")
            continue
        if mismatch := trial.compare(got, gradients.only(*got), call):
            hint = "Read ctx.needs_input_grad at each input's place."
            raise Failed(f"the gradient is wrong{when}", call, mismatch, hint)


@check(
    "backward_layouts",
    "The incoming gradient and the saved tensors can have any strides (sum() sends an "
    "expanded gradient): call .contiguous() on them before a raw kernel reads them.",
    needs=backward,
    level=TRAINING,
)
def backward_layouts(trial: Trial) -> str:
    subject, tried = trial.subject, 0

    def probe(base: Call) -> None:
        nonlocal tried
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
                if Change.LAYOUT in variant.changes:
                    result, usual = subject.run(variant), subject.run(dense)
                    differs = trial.compare.plainly(result, usual, variant)
                    if differs and not wrong_in_this_layout(trial, variant, result, usual):
                        raise NotRun("the result may depend on the layout, and so the gradient too")
                expected = gradients(dense)
            except Refused as refusal:  # The check of layouts reports that.
                raise NotRun(refusal.message) from None
            got = gradients(variant)
            if trial.compare.plainly(got, expected, dense) and (
                mismatch := trial.compare(got, gradients, dense)
            ):
                raise Failed("the gradient changes with the memory layout", variant, mismatch)

        tried += trial.search(calls, same_as_contiguous)

    medium = [survey.medium or survey.sample for survey in trial.inputs.surveys]
    sure = [call for call in medium if not call.guess]
    trial.search(sure if len(sure) == len(medium) else trial.samples, probe, shrink=True)
    return f"the same gradients in {tried} layouts"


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
        raise Inapplicable("the operator writes to no argument")
    trial.need_repeatable()

    def probe(call: Call) -> None:
        if not call.written.keys() & call.differentiable:
            raise Inapplicable("it writes no floating-point tensor that may have a gradient")
        gradients = precise_pullback(subject, call, not subject.returns_what_it_writes)
        message = "it writes to a tensor that requires grad, and the gradient is then wrong"
        require_right(trial, gradients, None, message)

    trial.search(trial.inputs.bases, probe, shrink=True)
    return "right gradients through the write"
