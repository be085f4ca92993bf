from typing import Any

import torch
from torch import Tensor

from .. import _elementwise
from .._checks import check_floating, check_like
from .._derivatives import call, register_derivatives
from .._native import explain_missing_kernels

_NAME = "extension_cpp::mymul"
_op = torch.ops.extension_cpp.mymul.default


def mymul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a * b`, with its broadcasting and type promotion."""
    if _elementwise.alike(a, b):
        return call(_op, a, b)
    return _elementwise.broadcasting_call(_op, _NAME, a, b)


@torch.library.register_fake(_op)
def _fake(a: Tensor, b: Tensor) -> Tensor:
    check_floating(_NAME, "a", a)
    check_like(_NAME, "b", b, a)
    return _elementwise.fake_result(a)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (a, b), (need_a, need_b) = inputs, ctx.needs_input_grad[:2]
    # The gradient for each input needs only the other one. Most formulas need both to be saved.
    ctx.save_for_backward(a if need_b else None, b if need_a else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    return None if b is None else _op(grad, b), None if a is None else _op(grad, a)


def _jvp(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    (a, b), (da, db) = inputs, tangents
    if da is None:
        return a * db
    return da * b if db is None else da * b + a * db


register_derivatives(_op, _backward, _jvp, setup_context=_setup_context)
_elementwise.register_elementwise_vmap(_op)
_elementwise.register_promoting_autocast(_op)
explain_missing_kernels(_op)
