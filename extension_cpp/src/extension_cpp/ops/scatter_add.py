from typing import Any

import torch
from torch import Tensor

from .._checks import check_floating, check_has_rows, check_indices, check_shape, message
from .._derivatives import register_derivatives
from .._native import explain_missing_kernels, obey_determinism

# [wrapper]
_NAME = "extension_cpp::scatter_add"
_op = torch.ops.extension_cpp.scatter_add.default  # csrc/cpu/scatter_add.cpp has defined it


def scatter_add(src: Tensor, index: Tensor, size: int, *, deterministic: bool = False) -> Tensor:
    """Return `src.new_zeros(size, *src.shape[1:]).index_add(0, index, src)`.

    `index` is int32 or int64, and has one value from 0 to `size - 1` for each row of `src`.
    `deterministic` makes a GPU add in a fixed order, as `torch.use_deterministic_algorithms` does.
    """
    return _op(src, index, size, deterministic=deterministic)
    # [/wrapper]


# [fake]
# torch.compile and torch.export run this in place of the kernel, on tensors that have no data.
@torch.library.register_fake(_op)
def _fake(src: Tensor, index: Tensor, size: int, *, deterministic: bool = False) -> Tensor:
    check_floating(_NAME, "src", src)
    check_has_rows(_NAME, "src", src)
    check_indices(_NAME, "index", index, src)
    check_shape(_NAME, "index", index, src.shape[:1])
    torch._check(size >= 0, lambda: message(_NAME, "size", "a value of 0 or more", size))
    return src.new_empty((size, *src.shape[1:]))
    # [/fake]


# [derivatives]
def _setup_context(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any
) -> None:
    _, index, _ = inputs
    ctx.save_for_backward(index)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    # Each row gets the gradient of the row that it was added to. Integers have no gradient.
    (index,) = ctx.saved_tensors
    return grad.index_select(0, index), None, None


def _jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    # This is forward mode. The operator is linear, so the tangent is added up as `src` is.
    _, index, size, deterministic = inputs
    return _op(tangents[0], index, size, deterministic=deterministic)


register_derivatives(_op, _backward, _jvp, setup_context=_setup_context)
# [/derivatives]


# [vmap]
@torch.library.register_vmap(_op)
def _vmap(
    info: Any, in_dims: tuple[Any, ...], src: Tensor, index: Tensor, size: int, **options: bool
) -> tuple[Tensor, int]:
    src_dim, index_dim, _ = in_dims  # where the batch is in each argument, or None
    src = src.expand(info.batch_size, *src.shape) if src_dim is None else src.movedim(src_dim, 0)
    if index_dim is None and src.dim() > 1:
        return _op(src.transpose(0, 1), index, size, **options), 1  # a batch is just wider rows
    indices = [index] * info.batch_size if index_dim is None else index.unbind(index_dim)
    return torch.stack([_op(s, i, size, **options) for s, i in zip(src, indices, strict=True)]), 0
    # [/vmap]


obey_determinism(_op)  # sets `deterministic` under torch.use_deterministic_algorithms(True)
explain_missing_kernels(_op)
