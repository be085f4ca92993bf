"""Makes a registered operator, a function or a module of a set of rules."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from extension_cpp._derivatives import register_derivatives, register_out_rules
from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks.mutants.kinds import Args, Kind, Rules, Tensors, floats

LIBRARY = torch.library.Library("mutants", "FRAGMENT")
_numbers = itertools.count()


def _run(kind: Kind, rules: Rules, args: Args) -> Any:
    if not kind.in_place:
        return kind.returned(rules.kernel(args))
    (args[0] if rules.tells_autograd else args[0].data).copy_(rules.kernel(args)[0])
    return None


def _save(rules: Rules, ctx: Any, args: Args, outputs: Any) -> None:
    ctx.args = args
    ctx.shapes = [t.shape for t in pytree.tree_leaves(outputs)]
    leaves = pytree.tree_leaves(args)
    if rules.saves_for_backward:
        ctx.args = pytree.tree_map_only(Tensor, lambda t: ..., args)
        ctx.save_for_backward(*(t for t in leaves if isinstance(t, Tensor)))


def _saved(ctx: Any) -> Args:
    tensors = iter(ctx.saved_tensors)
    return pytree.tree_map(lambda value: next(tensors) if value is ... else value, ctx.args)


def _gradients(rules: Rules, ctx: Any, grads: Any) -> Args:
    assert rules.backward is not None
    args = _saved(ctx)
    pairs = zip(grads, ctx.shapes, strict=True)
    grads = tuple(floats(args)[0].new_zeros(shape) if g is None else g for g, shape in pairs)
    found = iter(rules.backward(args, grads))
    return pytree.tree_map(lambda t: next(found) if floats((t,)) else None, args)


def _tangents(rules: Rules, args: Args, tangents: Any) -> Tensors:
    pairs = zip(pytree.tree_leaves(args), pytree.tree_leaves(tangents), strict=True)
    return rules.jvp(
        args, tuple(torch.zeros_like(t) if d is None else d for t, d in pairs if floats((t,)))
    )


def operator(kind: Kind, rules: Rules) -> Any:
    name = f"op{next(_numbers)}"
    LIBRARY.define(name + kind.schema)
    op = getattr(torch.ops.mutants, name).default
    LIBRARY.impl(name, kind.named(lambda args: _run(kind, rules, args)), "CPU")
    if fake := rules.fake:

        def describe(args: Args) -> Any:
            results = fake(args)
            return None if kind.in_place else kind.returned(results)

        torch.library.register_fake(op, kind.named(describe, rules.fake_has_defaults), lib=LIBRARY)
    if kind.in_place:
        if rules.tells_autograd:
            register_out_rules(op)
        return op

    def batched(info: Any, dims: Args, *args: Any) -> Any:
        args = kind.named(tuple)(*args)  # The dispatcher leaves out defaults.
        dims = (*dims, *[None] * (len(args) - len(dims)))
        outputs = rules.vmap(
            lambda a: tuple(pytree.tree_leaves(op(*a))), info.batch_size, dims, args
        )
        return kind.returned(outputs), kind.returned((0, 0))

    torch.library.register_vmap(op, batched, lib=LIBRARY)
    if rules.backward is None:  # As a kernel that works through pointers, with no rule, is.
        LIBRARY.impl(name, kind.named(lambda args: _untracked(op, args)), "Autograd")
        return op
    register_derivatives(
        op,
        lambda ctx, *grads: _gradients(rules, ctx, grads),
        lambda args, tangents: kind.returned(_tangents(rules, args, tangents)),
        setup_context=lambda ctx, inputs, output: _save(rules, ctx, inputs, output),
    )
    return op


def _untracked(op: Any, args: Args) -> Any:
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def function(kind: Kind, rules: Rules) -> Callable[..., Any]:
    def call(args: Args) -> Any:
        if kind.in_place:
            return _run(kind, rules, args)
        if rules.backward is None:
            return _run(kind, rules, pytree.tree_map_only(Tensor, Tensor.detach, args))
        leaves, spec = pytree.tree_flatten(args)
        return kind.returned(autograd_function(spec).apply(*leaves))

    def autograd_function(spec: pytree.TreeSpec) -> Any:
        """Autograd does not look into lists, so this one takes the arguments flattened."""

        def nested(leaves: Any) -> Args:
            return pytree.tree_unflatten(list(leaves), spec)

        class Rule(torch.autograd.Function):
            @staticmethod
            def forward(*leaves: Any) -> Tensors:
                return rules.kernel(nested(leaves))

            @staticmethod
            def setup_context(ctx: Any, inputs: Args, output: Tensors) -> None:
                _save(rules, ctx, nested(inputs), output)
                ctx.save_for_forward(*(t for t in inputs if isinstance(t, Tensor)))

            @staticmethod
            def backward(ctx: Any, *grads: Tensor) -> Any:
                return tuple(pytree.tree_leaves(_gradients(rules, ctx, grads)))

            @staticmethod
            def jvp(ctx: Any, *tangents: Any) -> Tensors:
                transforms = torch._C._functorch.get_interpreter_stack() or []
                if sum(each.key().name == "Jvp" for each in transforms) > 1:
                    raise NotImplementedError("PyTorch would make this second derivative zero")
                return _tangents(rules, _saved(ctx), tangents)

            @staticmethod
            def vmap(info: Any, dims: Args, *leaves: Any) -> Any:
                def op(args: Args) -> Tensors:
                    return Rule.apply(*pytree.tree_leaves(args))

                outputs = rules.vmap(op, info.batch_size, nested(dims), nested(leaves))
                return outputs, (0,) * len(outputs)

        return Rule

    return kind.named(call)


def module(kind: Kind, rules: Rules) -> torch.nn.Module:
    layer, inner = torch.nn.Module(), function(kind, rules)
    if not kind.in_place:
        layer.gain = torch.nn.Parameter(torch.tensor(1.0))
    layer.forward = kind.named(lambda args: _with_gain(layer, inner(*args)))
    return layer


def _with_gain(layer: Any, result: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda t: layer.gain * t, result)


def reference(kind: Kind, subject: Any) -> Callable[..., Any]:
    def call(args: Args) -> Any:
        result = kind.returned(kind.compute(args))
        return _with_gain(subject, result) if hasattr(subject, "gain") else result

    return kind.named(call)


FORMS: dict[str, Callable[[Kind, Rules], Any]] = {
    "operator": operator,
    "function": function,
    "module": module,
}
