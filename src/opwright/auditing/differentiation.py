"""Reverse-mode derivatives of the operator, as functions of a call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Function, Outputs
from opwright.auditing.layouts import contiguous
from opwright.auditing.slopes import weights_for
from opwright.auditing.subject import Subject
from opwright.auditing.values import cast, generator, vary
from opwright.auditing.verdicts import Failed, Mismatch, NotRun, Unsupported, brief

_BROKEN_BACKWARD = re.compile(r"invalid gradient|incorrect number of gradients|same structure")


def inexact(outputs: Outputs) -> Outputs:
    return {name: t for name, t in outputs.items() if t.is_floating_point() or t.is_complex()}


def functional(invoke: Function) -> Function:
    """Make a function write to clones, since autograd forbids writing to a leaf."""
    return lambda live: invoke(live.swap({i: t.clone() for i, t in live.written.items()}))


def generic_point(subject: Subject, call: Call, float64: bool = True) -> Call:
    """Return the call moved off any tie or kink, and in float64 if the operator takes that."""
    float64 = float64 and "dtype_float64" not in subject.crashed
    for candidate in (cast(call, torch.float64), call) if float64 else (call,):
        point = vary(contiguous(candidate), generator(subject.seed), spread=0.1)
        try:
            subject.run(point)
        except Exception:
            continue
        return point
    return contiguous(call)


def with_grad(call: Call, indices: Sequence[int]) -> Call:
    """Return a copy in which these arguments are leaves that need a gradient."""
    live = call.copy()
    for i in indices:
        live.values[i].requires_grad_()
    return live


def backpropagate(
    outputs: Outputs, inputs: Sequence[Tensor], weights: Outputs, create_graph: bool = False
) -> list[Tensor]:
    """Like `torch.autograd.grad`, with zeros wherever no gradient arrives."""
    names = [name for name in weights if outputs[name].requires_grad]
    if not names:
        return [torch.zeros_like(t) for t in inputs]
    grads = torch.autograd.grad(
        [outputs[name] for name in names],
        inputs,
        [weights[name] for name in names],
        allow_unused=True,
        retain_graph=True,
        create_graph=create_graph,
    )
    pairs = zip(grads, inputs, strict=True)
    return [torch.zeros_like(t) if grad is None else grad.to_dense() for grad, t in pairs]


@dataclass(frozen=True)
class Pullback:
    """The gradients of `function`, as a function of its arguments and its outputs' gradients."""

    function: Function
    call: Call
    """The arguments, followed by one gradient for each of `outputs`."""
    inputs: list[int]
    outputs: list[str]

    @property
    def weight_indices(self) -> list[int]:
        return list(range(len(self.call.values)))[-len(self.outputs) :]

    def weights(self, call: Call) -> Outputs:
        return {k: call.values[i] for k, i in zip(self.outputs, self.weight_indices, strict=True)}

    def name(self, grads: Sequence[Tensor]) -> Outputs:
        pairs = zip(self.inputs, grads, strict=True)
        return {f"{self.call.slots[i].name}.grad": grad for i, grad in pairs}

    def __call__(self, call: Call) -> Outputs:
        """Return the gradients. They are differentiable if `call` already needs gradients."""
        tracked = any(t.requires_grad for t in call.tensors.values())
        live = call if tracked else with_grad(call, self.inputs)
        inputs = [live.values[i] for i in self.inputs]
        return self.name(backpropagate(self.function(live), inputs, self.weights(live), tracked))


def pullback(subject: Subject, call: Call, through_writes: bool = False) -> Pullback:
    """Differentiate in as many arguments as the operator allows, or raise the reason for none.

    The outputs are what it returns, or, with `through_writes`, the arguments that it writes.
    """
    candidates = list(call.floats)
    if not candidates:
        raise NotRun("no argument is a floating-point tensor")
    function = functional(subject.invoke)
    written = {call.slots[i].name for i in call.written}

    def attempt(inputs: list[int]) -> Pullback:
        outputs = inexact(function(with_grad(call, inputs)))
        outputs = {name: t for name, t in outputs.items() if (name in written) == through_writes}
        if not outputs:
            raise NotRun(f"it {'writes' if through_writes else 'returns'} no floating-point tensor")
        weights = weights_for({k: t for k, t in outputs.items() if t.requires_grad}, subject.seed)
        if not weights:
            raise Unsupported("no output is differentiable", call)
        extended = call.extend({f"grad of {name}": w for name, w in weights.items()})
        result = Pullback(function, extended, inputs, list(weights))
        result(extended)
        return result

    try:
        return attempt(candidates)
    except (NotRun, Unsupported):
        raise
    except Exception as error:
        if isinstance(error, NameError | AttributeError) or _BROKEN_BACKWARD.search(str(error)):
            mismatch = Mismatch("one gradient for each input, in its shape", brief(error))
            raise Failed("the backward is broken", call, mismatch) from error
        refused = Unsupported(f"asking for a gradient raises {brief(error)}", call)

    # Some arguments, such as a loss's class weights, refuse a gradient while the others have one.
    accepted = None
    for i in candidates if len(candidates) > 1 else []:
        try:
            accepted = attempt([*(accepted.inputs if accepted else []), i])
        except Exception:
            continue
    if accepted is None:
        raise refused
    return accepted
