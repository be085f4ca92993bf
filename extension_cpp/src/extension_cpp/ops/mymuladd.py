from typing import Any

import torch
from torch import Tensor

from .. import _elementwise
from .._checks import check_floating, check_like, check_number
from .._derivatives import call, register_derivatives
from .._native import explain_missing_kernels

# [wrapper]
_NAME = "extension_cpp::mymuladd"
_op = torch.ops.extension_cpp.mymuladd.default


def mymuladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    """Return `a * b + c` in one pass over memory, with its broadcasting and type promotion."""
    check_number(_NAME, "c", c)
    if _elementwise.alike(a, b):
        return call(_op, a, b, c)
    return _elementwise.broadcasting_call(_op, _NAME, a, b, c)
    # [/wrapper]


# [fake]
@torch.library.register_fake(_op)
def _fake(a: Tensor, b: Tensor, c: float) -> Tensor:
    # The kernel's checks and the kernel's allocation, so the same errors and the same strides.
    check_floating(_NAME, "a", a)
    check_like(_NAME, "b", b, a)
    return _elementwise.fake_result(a)  # torch.empty_like(a)
    # [/fake]


# [derivatives]
def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _ = inputs
    need_a, need_b = ctx.needs_input_grad[:2]
    # Save what the formulas read. In a product, each gradient needs only the other input.
    ctx.save_for_backward(a if need_b else None, b if need_a else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b = ctx.saved_tensors
    grad_a = None if b is None else grad * b
    grad_b = None if a is None else grad * a
    return grad_a, grad_b, None


def _jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    (a, b, _), (da, db, _) = inputs, tangents
    if da is None:
        return a * db
    return da * b if db is None else da * b + a * db


register_derivatives(_op, _backward, _jvp, setup_context=_setup_context)
# [/derivatives]

# [rules]
_elementwise.register_elementwise_vmap(_op)
_elementwise.register_promoting_autocast(_op)
explain_missing_kernels(_op)
# [/rules]
