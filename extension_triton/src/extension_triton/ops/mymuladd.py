from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .. import _elementwise
from .._checks import check_floating, check_like, check_number
from .._derivatives import call, register_derivatives
from .._launch import AUTOGRAD_KEYS, check_runnable, is_empty, laid_out_as, on_device_of, scalar_for
from ..kernels.mymuladd import mymuladd_kernel

_NAME = "extension_triton::mymuladd"
_BLOCK = 1024


def mymuladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    """Return `a * b + c` from one kernel, with its broadcasting and type promotion."""
    check_number(_NAME, "c", c)
    if _elementwise.alike(a, b):
        return call(_op, a, b, c)
    return _elementwise.broadcasting_call(_op, _NAME, a, b, c)


# [launcher]
@triton_op(_NAME, mutates_args=())
def _launch(a: Tensor, b: Tensor, c: float) -> Tensor:
    # This is also the fake kernel, and what the compiler traces: sizes may be symbolic.
    check_floating(_NAME, "a", a)
    check_like(_NAME, "b", b, a)
    check_runnable(_NAME, a=a, b=b)
    out = _elementwise.fake_result(a)  # torch.empty_like(a), with the same strides real or fake
    if is_empty(out):
        return out
    # The kernel walks through memory, so all three must have their elements in the same order.
    a, b = laid_out_as(a, out), laid_out_as(b, out)
    grid = (triton.cdiv(out.numel(), _BLOCK),)
    with on_device_of(a):
        wrap_triton(mymuladd_kernel)[grid](a, b, scalar_for(a, c), out, out.numel(), BLOCK=_BLOCK)
    return out
    # [/launcher]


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


_op = torch.ops.extension_triton.mymuladd.default
register_derivatives(_op, _backward, _jvp, setup_context=_setup_context, keys=AUTOGRAD_KEYS)
_elementwise.register_elementwise_vmap(_op)
_elementwise.register_promoting_autocast(_op)
