import functools
from typing import Any

import torch
from torch import Tensor

from .._checks import check_floating, check_has_rows, check_indices, check_like, message
from .._derivatives import call, register_derivatives
from .._native import explain_missing_kernels

_op = torch.ops.extension_cpp.segment_softmax.default
_backward_op = torch.ops.extension_cpp.segment_softmax_backward.default


def segment_softmax(x: Tensor, offsets: Tensor) -> Tensor:
    """Return `softmax(0)` of each `x[offsets[i]:offsets[i + 1]]`, in one tensor like `x`.

    `offsets` is int32 or int64. Its values run from 0 to `len(x)` and never fall.
    """
    return call(_op, x, offsets)


def _check(op: str, name: str, x: Tensor, offsets: Tensor) -> None:
    check_floating(op, name, x)
    check_has_rows(op, name, x)
    check_indices(op, "offsets", offsets, x)
    expected = "a start for each segment and then the end"
    torch._check(
        offsets.shape[0] > torch.sym_min(x.shape[0], 1),
        lambda: message(op, "offsets", expected, f"shape {list(offsets.shape)}"),
    )


@torch.library.register_fake(_op)
def _fake(x: Tensor, offsets: Tensor) -> Tensor:
    _check(_op.name(), "x", x, offsets)
    return x.new_empty(x.shape)


@torch.library.register_fake(_backward_op)
def _fake_backward(grad: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    _check(_backward_op.name(), "y", y, offsets)
    check_like(_backward_op.name(), "grad", grad, y)
    return y.new_empty(y.shape)


# [derivatives]
def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # An output is saved as an input is. As an attribute of ctx, it would keep itself alive.
    ctx.save_for_backward(output, inputs[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    # The backward kernel is an operator too, so that torch.compile can trace this function.
    return call(_backward_op, grad, *ctx.saved_tensors), None


def _jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    # The Jacobian of a softmax is symmetric, so the backward kernel serves forward mode as well.
    x, offsets = inputs
    return _backward_op(tangents[0], _op(x, offsets), offsets)


register_derivatives(_op, _backward, _jvp, setup_context=_save_output)
# [/derivatives]


# [second]
# A second derivative is a derivative of the backward operator, y * (grad - total(grad * y)).
def _total(t: Tensor, offsets: Tensor) -> Tensor:
    """Give each row the sum of its segment. No size here depends on the values of `offsets`."""
    rows = torch.arange(t.shape[0], device=t.device)
    segment = torch.searchsorted(offsets.contiguous(), rows, right=True) - 1
    return t.new_zeros((offsets.shape[0], *t.shape[1:])).index_add(0, segment, t)[segment]


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _second_backward(ctx: Any, u: Tensor) -> tuple[Tensor, Tensor, None]:
    grad, y, offsets = ctx.saved_tensors
    for_grad = _backward_op(u, y, offsets)
    grad, y, u = _widen(grad, y, u)
    for_y = u * (grad - _total(grad * y, offsets)) - grad * _total(u * y, offsets)
    return for_grad, for_y.to(for_grad.dtype), None


def _backward_jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    (grad, y, offsets), (dgrad, dy, _) = inputs, tangents
    if dy is None:
        return _backward_op(dgrad, y, offsets)
    from_grad = 0 if dgrad is None else _backward_op(dgrad, y, offsets)
    grad, y, dy = _widen(grad, y, dy)
    from_y = dy * (grad - _total(grad * y, offsets)) - y * _total(grad * dy, offsets)
    return (from_grad + from_y).to(inputs[0].dtype)


register_derivatives(_backward_op, _second_backward, _backward_jvp, setup_context=_save_inputs)
# [/second]


def _vmap(op: Any, info: Any, in_dims: tuple[Any, ...], *args: Tensor) -> tuple[Tensor, int]:
    *data, offsets = (
        t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(args, in_dims, strict=True)
    )
    if in_dims[-1] is None and data[0].dim() > 1:
        return op(*(t.transpose(0, 1) for t in data), args[-1]), 1  # a batch is just more columns
    return torch.stack([op(*sample) for sample in zip(*data, offsets, strict=True)]), 0


for _each in (_op, _backward_op):
    torch.library.register_vmap(_each, functools.partial(_vmap, _each))
    explain_missing_kernels(_each)
torch.library.register_autocast(_op, "cuda", torch.float32)  # as the built-in softmax does there
