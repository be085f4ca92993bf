"""Reverse-mode derivatives of the operator, as functions of a call."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opwright.auditing import errors
from opwright.auditing.calls import COMPLEX, FLOATS, Call, Change, Function, Outputs, cloned
from opwright.auditing.inputs.casts import casts, in_float64
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.values import generator, vary
from opwright.auditing.oracles.slopes import weights_for
from opwright.auditing.subject import Subject
from opwright.auditing.verdicts import (
    Failed,
    Inapplicable,
    Mismatch,
    NotRun,
    Refused,
    Unsupported,
    brief,
)


class Detached(Unsupported):
    """No output needs a gradient, although an input does."""


class BrokenBackward(Failed):
    """The backward raises an error that no input explains."""

    def __init__(self, call: Call, error: Exception, when: str = "") -> None:
        mismatch = Mismatch("one gradient for each input, in its shape", brief(error, 500))
        hint = (
            "Return one gradient, or None, for each input. To refuse a gradient on purpose, raise "
            "NotImplementedError."
        )
        super().__init__(f"the backward is broken{when}", call, mismatch, hint)


def inexact(outputs: Outputs) -> Outputs:
    return {name: t for name, t in outputs.items() if t.dtype in FLOATS + COMPLEX}


def functional(invoke: Function) -> Function:
    """Make a function write to clones, since autograd forbids writing to a leaf."""
    return lambda live: invoke(live.swap({i: t.clone() for i, t in live.written.items()}))


def generic_point(subject: Subject, call: Call, float64: bool = True) -> Call:
    """Return the call moved off any tie or kink, and in float64 if the operator takes that."""
    candidates = [*casts(call, torch.float64)] if float64 else []
    if float64 and not any(slot.keeps_dtype for slot in call.slots):
        candidates.insert(0, in_float64(call).swap({}, "", torch.float64))
    for candidate in (*candidates, call):
        point = vary(contiguous(candidate), generator(subject.seed), spread=0.1)
        if subject.accepts(point):
            return point
    return contiguous(call)


def with_grad(call: Call, indices: Sequence[int]) -> Call:
    """Return a copy in which these arguments are leaves that need a gradient."""
    live = call.copy()
    for i in indices:
        live.values[i].requires_grad_()
    return live


@dataclass(frozen=True)
class Pullback:
    """The gradients of `function`, as a function of its arguments and its outputs' gradients."""

    subject: Subject
    function: Function
    call: Call
    """The arguments, followed by one gradient for each of `outputs`."""
    inputs: list[int]
    outputs: list[str]
    first: Outputs | None = None
    """The gradients at `call`, as they came when they were first asked for."""
    of_reference: bool = False

    @property
    def weight_indices(self) -> list[int]:
        return list(range(len(self.call.values)))[-len(self.outputs) :]

    def weights(self, call: Call) -> Outputs:
        return {k: call.values[i] for k, i in zip(self.outputs, self.weight_indices, strict=True)}

    def name(self, grads: Sequence[Tensor]) -> Outputs:
        pairs = zip(self.inputs, grads, strict=True)
        return {f"{self.call.slots[i].name}.grad": grad for i, grad in pairs}

    def back(self, outputs: Outputs, live: Call, create_graph: bool = False) -> Outputs:
        """Run the backward of a forward that has run. Give zeros where no gradient arrives."""
        inputs, weights = [live.values[i] for i in self.inputs], self.weights(live)
        names = [name for name in weights if outputs[name].requires_grad]
        grads: Sequence[Tensor | None] = [None] * len(inputs)
        with self.subject.trying("the backward", self.call, self.of_reference):
            if names:
                grads = torch.autograd.grad(
                    [outputs[name] for name in names],
                    inputs,
                    [weights[name] for name in names],
                    allow_unused=True,
                    retain_graph=True,
                    create_graph=create_graph,
                )
        pairs = zip(grads, inputs, strict=True)
        return self.name([torch.zeros_like(t) if g is None else g.to_dense() for g, t in pairs])

    def only(self, name: str) -> Function:
        """Return the function that gives just this one of the gradients."""
        return lambda call: {name: self(call)[name]}

    def __call__(self, call: Call) -> Outputs:
        """Return the gradients. They are differentiable if `call` already needs gradients."""
        tracked = any(t.requires_grad for t in call.tensors.values())
        live = call if tracked else with_grad(call, self.inputs)
        return self.back(self.function(live), live, tracked)


def pullback(subject: Subject, call: Call, through_writes: bool = False) -> Pullback:
    """Differentiate in as many arguments as the operator allows, or raise the reason for none.

    The outputs are what it returns, or, with `through_writes`, the arguments that it writes.
    """
    candidates = call.differentiable
    if not candidates:
        raise Inapplicable("no argument is a floating-point tensor that may have a gradient")
    function = functional(subject.invoke)
    written = {call.slots[i].name for i in call.written}
    constant = {slot.name for slot in call.slots if slot.no_grad}

    def attempt(inputs: list[int]) -> Pullback:
        live = with_grad(call, inputs)
        outputs = {
            name: t
            for name, t in inexact(function(live)).items()
            if (name in written) == through_writes and name not in constant
        }
        if not outputs:
            verb = "writes" if through_writes else "returns"
            raise Inapplicable(f"it {verb} no floating-point tensor")
        weights = weights_for({k: t for k, t in outputs.items() if t.requires_grad}, subject.seed)
        if not weights:
            raise Detached("no output is differentiable", call)
        extra = {f"grad of {name}": w for name, w in weights.items()}
        result = Pullback(subject, function, call.extend(extra), inputs, list(weights))
        first = cloned(result.back(outputs, live.extend(cloned(extra))))
        # By custom, the boxes of a pooling operator and their like are constants.
        pairs = zip(inputs, first.values(), strict=True)
        kept = [i for i, grad in pairs if call.slots[i].role != "coordinates" or grad.any()]
        return attempt(kept) if kept and kept != inputs else replace(result, first=first)

    try:
        return attempt(candidates)
    except Refused as refusal:
        error = refusal.error
        # Any error may refuse another dtype, size or layout, but not the sample itself.
        is_sample = set(call.changes) <= {Change.VALUES, Change.ARGUMENT}
        is_sample &= not subject.target.builtin
        must_run = is_sample and refusal.what == "the backward" and not through_writes
        in_own_dtype = not any(isinstance(change, torch.dtype) for change in call.changes)
        if (in_own_dtype and errors.is_typo(error)) or (must_run and errors.is_accident(error)):
            raise BrokenBackward(call, error) from error

    # Some arguments, such as a loss's class weights, refuse a gradient while the others have one.
    accepted = None
    for i in candidates if len(candidates) > 1 else []:
        with suppress(Unsupported, NotRun):
            accepted = attempt([*(accepted.inputs if accepted else []), i])
    if accepted is None and must_run and not errors.is_deliberate(error):
        raise BrokenBackward(call, error)
    if accepted is None:
        raise Refused("asking for a gradient", call, error, by_rule=False)
    return accepted


def precise_pullback(subject: Subject, call: Call, through_writes: bool = False) -> Pullback:
    try:
        return pullback(subject, generic_point(subject, call), through_writes)
    except Unsupported:  # The backward may lack the float64 that the forward has.
        return pullback(subject, generic_point(subject, call, float64=False), through_writes)


def of_reference(gradients: Pullback) -> Pullback | None:
    """Return the same gradients of the reference, if autograd can differentiate it."""
    subject = gradients.subject
    if subject.reference is None:
        return None
    theirs = replace(gradients, function=functional(subject.invoke_reference), of_reference=True)
    with suppress(Refused):
        live = with_grad(theirs.call, theirs.inputs)
        outputs, weights = theirs.function(live), theirs.weights(live)
        fits = all(k in outputs and outputs[k].shape == w.shape for k, w in weights.items())
        if fits and any(outputs[name].requires_grad for name in theirs.outputs):
            return replace(theirs, first=theirs.back(outputs, live))
    return None
