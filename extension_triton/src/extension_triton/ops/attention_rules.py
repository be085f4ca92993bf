"""The rules of attention that do not depend on its kernels: checks, derivatives, autocast, vmap."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._checks import check_device, check_floating, check_shape, fail, message
from .._derivatives import call, register_derivatives

# The widths that a tile may have. tl.dot needs at least 16, and shared memory sets the limit.
WIDTHS = (16, 32, 64, 128)


def statistics_dtype(q: Tensor) -> torch.dtype:
    """The dtype that the kernels sum in. An error in the logsumexp would scale every gradient."""
    return torch.promote_types(q.dtype, torch.float32)


def _check(
    op: str, argument: str, t: Tensor, q: Tensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    check_device(op, argument, t, q)
    if t.dtype != dtype:
        fail(op, argument, f"dtype {dtype}", t.dtype)
    check_shape(op, argument, t, shape)


def _check_rank_and_width(op: str, argument: str, t: Tensor) -> None:
    if t.dim() != 4:
        fail(op, argument, "the dimensions (batch, heads, length, width)", f"shape {list(t.shape)}")
    torch._check(
        t.shape[3] <= WIDTHS[-1],
        lambda: message(op, argument, f"a width of at most {WIDTHS[-1]}", t.shape[3]),
    )


def check_arguments(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    check_floating(op, "q", q)
    for argument, t in (("q", q), ("k", k), ("v", v)):
        _check_rank_and_width(op, argument, t)
    batch, heads, _, width = q.shape
    _check(op, "k", k, q, q.dtype, (batch, heads, k.shape[2], width))
    _check(op, "v", v, q, q.dtype, (batch, heads, k.shape[2], v.shape[3]))


def check_backward_arguments(
    op: str, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, logsumexp: Tensor, mean: Tensor
) -> None:
    check_arguments(op, q, k, v)
    _check(op, "grad", grad, q, q.dtype, (*q.shape[:3], v.shape[3]))
    _check(op, "logsumexp", logsumexp, q, statistics_dtype(q), q.shape[:3])
    _check(op, "mean", mean, q, statistics_dtype(q), q.shape[:3])


# [autocast]
def _autocast(op: Any, device_type: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """As for a matmul, cast to autocast's dtype unless a tensor is float64. `register_autocast`
    would pin one dtype, whichever the user asked autocast for."""
    dtype = torch.get_autocast_dtype(device_type)
    q, k, v = (
        t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in (q, k, v)
    )
    with torch.autocast(device_type, enabled=False):
        return op(q, k, v, *rest)
    # [/autocast]


# [vmap]
def _batched(op: Any, info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
    """Every tensor of both operators starts with the batch, so vmap's dimension can join that."""
    tensors = [
        t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(args, in_dims, strict=True)
        if isinstance(t, Tensor)
    ]
    results = op(*(t.flatten(0, 1) for t in tensors), *args[len(tensors) :])
    return tuple(t.unflatten(0, tensors[0].shape[:2]) for t in results), 0
    # [/vmap]


def register_rules(op: Any, backward_op: Any, keys: tuple[str, ...] = ("Autograd",)) -> None:
    """Register derivatives, autocast and vmap rules for attention and for its fused backward."""

    # [derivatives]
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        q, k, v, ctx.causal = inputs
        ctx.save_for_backward(q, k, v, *output)

    def backward(ctx: Any, grad: Tensor | None, grad_logsumexp: Tensor | None) -> tuple[Any, ...]:
        q, k, v, out, logsumexp = ctx.saved_tensors
        if grad is None:  # only the second output was used
            grad = torch.zeros_like(out)
        # A softmax's backward needs each row's weighted mean of grad_weights = grad @ v.T. Since
        # out = weights @ v, that mean is grad times out, and needs no pass over the keys.
        mean = (grad.to(logsumexp.dtype) * out).sum(-1)
        if grad_logsumexp is not None:
            # The logsumexp's derivative by a score is that score's weight, so its share of
            # grad_scores = weights * (grad_weights - mean) fits into the same formula.
            mean = mean - grad_logsumexp
        return *call(backward_op, grad, q, k, v, logsumexp, mean, ctx.causal), None

    # There is no `jvp`, so forward mode raises an error.
    register_derivatives(op, backward, setup_context=save, keys=keys)
    # [/derivatives]

    def refuse(ctx: Any, *grads: Tensor | None) -> NoReturn:
        raise NotImplementedError(f"{op.name()}: second derivatives are not implemented")

    register_derivatives(backward_op, refuse, keys=keys)

    torch.library.impl(op.name(), "AutocastCPU", partial(_autocast, op, "cpu"))
    torch.library.impl(op.name(), "AutocastCUDA", partial(_autocast, op, "cuda"))
    torch.library.register_vmap(op, partial(_batched, op))
    torch.library.register_vmap(backward_op, partial(_batched, backward_op))
