"""The rules of rms_norm that do not depend on its kernels: checks, derivatives and vmap.

Throughout, r = 1 / rms(x) and z = x * r, so that rms_norm is z * weight. A `d` marks a tangent.
The formulas use built-in operators, so autograd can differentiate them to any order.
"""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_device, check_floating, check_has_rows, check_shape
from .._derivatives import call, register_derivatives


def check_arguments(op: str, x: Tensor, weight: Tensor) -> None:
    check_floating(op, "x", x)
    check_floating(op, "weight", weight)
    check_device(op, "weight", weight, x)
    check_has_rows(op, "x", x)
    check_shape(op, "weight", weight, x.shape[-1:])


def call_with_defaults(op: Any, x: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
    """Call the operator with what the built-in puts in the place of None."""
    check_floating(op.name(), "x", x)
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return op(x, x.new_ones(x.shape[-1:]) if weight is None else weight, eps)


def _mean(t: Tensor) -> Tensor:
    return t.mean(-1, keepdim=True)


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return z and r, in float32 or wider. What they are multiplied with is promoted to that."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    r = torch.rsqrt(_mean(x * x) + eps)
    return x * r, r


def _project(t: Tensor, z: Tensor, r: Tensor) -> Tensor:
    """Multiply by the Jacobian of z. It is symmetric, so this serves both modes."""
    return (t - z * _mean(t * z)) * r


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """What the backward kernel computes."""
    z, r = _normalize(x, eps)
    grad_x = _project(grad.to(z.dtype) * weight, z, r)
    return grad_x.to(x.dtype), (grad * z).sum_to_size(weight.shape).to(weight.dtype)


def _jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    (x, weight, eps), (dx, dweight, _) = inputs, tangents
    z, r = _normalize(x, eps)
    if dx is None:
        return (z * dweight).to(x.dtype)
    dy = _project(dx, z, r) * weight
    return (dy if dweight is None else dy + z * dweight).to(x.dtype)


def _hessian_product(
    inputs: tuple[Any, ...], dx: Tensor | None, dweight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """How the two gradients change when x and weight move. A Hessian is symmetric, so this is
    both the forward and the reverse derivative of the backward operator."""
    grad, x, weight, eps = inputs
    z, r = _normalize(x, eps)
    grad = grad.to(z.dtype)
    for_x, for_weight = torch.zeros_like(z), torch.zeros_like(weight)
    if dweight is not None:
        for_x = _project(grad * dweight, z, r)
    if dx is not None:
        h, dz = grad * weight, _project(dx, z, r)
        for_x = for_x - r * (
            _mean(dx * z) * _project(h, z, r) + dz * _mean(h * z) + z * _mean(h * dz)
        )
        for_weight = (grad * dz).sum_to_size(weight.shape)
    return for_x.to(x.dtype), for_weight.to(weight.dtype)


def _sample(t: Tensor, dim: int | None) -> Tensor:
    """A stand-in, without memory of its own, for one sample of a batch."""
    return t if dim is None else t.new_empty(()).expand(t.shape[:dim] + t.shape[dim + 1 :])


def _batch_first(t: Tensor, dim: int | None, batch_size: int) -> Tensor:
    return t.expand(batch_size, *t.shape) if dim is None else t.movedim(dim, 0)


def _across_rows(weights: Tensor, x: Tensor) -> Tensor:
    """View a batch of weights so that it broadcasts against the batch `x`."""
    return weights[(slice(None), *[None] * (x.dim() - 2))]


def register_rules(op: Any, backward_op: Any, keys: tuple[str, ...] = ("Autograd",)) -> None:
    """Register derivatives and vmap rules for rms_norm and for its fused backward."""

    # [derivatives]
    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.eps = inputs
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # The kernel is an operator too, so that torch.compile can trace this function.
        grad_x, grad_weight = call(backward_op, grad, *ctx.saved_tensors, ctx.eps)
        return grad_x, grad_weight, None

    register_derivatives(op, backward, _jvp, setup_context=save_inputs, keys=keys)
    # [/derivatives]

    def second_backward(ctx: Any, dx: Tensor | None, dweight: Tensor | None) -> tuple[Any, ...]:
        inputs = (*ctx.saved_tensors, ctx.eps)
        return _jvp(inputs[1:], (dx, dweight, None)), *_hessian_product(inputs, dx, dweight), None

    def backward_jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        dgrad, dx, dweight, _ = tangents
        for_x, for_weight = _hessian_product(inputs, dx, dweight)
        if dgrad is None:
            return for_x, for_weight
        linear_x, linear_weight = _gradients(dgrad, *inputs[1:])
        return for_x + linear_x, for_weight + linear_weight

    register_derivatives(
        backward_op, second_backward, backward_jvp, setup_context=save_inputs, keys=keys
    )

    # [vmap]
    @torch.library.register_vmap(op)
    def batched(
        info: Any, in_dims: tuple[Any, ...], x: Tensor, weight: Tensor, eps: float = 1e-6
    ) -> tuple[Tensor, int]:
        x_dim, weight_dim = in_dims[:2]
        check_arguments(op.name(), _sample(x, x_dim), _sample(weight, weight_dim))
        x = _batch_first(x, x_dim, info.batch_size)
        if weight_dim is None:
            return op(x, weight, eps), 0  # a batch is just more rows

        # A weight for each sample: normalise with the kernel, scale outside it, and round once.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        ones = torch.ones(x.shape[-1], dtype=wide.dtype, device=x.device)
        return (op(wide, ones, eps) * _across_rows(weight.movedim(weight_dim, 0), x)).to(x.dtype), 0

    @torch.library.register_vmap(backward_op)
    def batched_backward(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        # Each sample needs its own weight gradient, and the kernel would add them all up.
        grad, x, weight = (
            _batch_first(t, dim, info.batch_size)
            for t, dim in zip(args[:3], in_dims[:3], strict=True)
        )
        grad_x, grad_weight = _gradients(grad, x, _across_rows(weight, x), args[3])
        return (grad_x, grad_weight.reshape(weight.shape)), (0, 0)
        # [/vmap]
