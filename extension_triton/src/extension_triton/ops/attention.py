from typing import Any

import torch
import triton
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .._checks import message
from .._derivatives import call
from .._launch import AUTOGRAD_KEYS, check_runnable, compute_capability, is_empty, on_device_of
from ..kernels.attention import attention_grad_kv_kernel, attention_grad_q_kernel, attention_kernel
from .attention_rules import (
    WIDTHS,
    check_arguments,
    check_backward_arguments,
    register_rules,
    statistics_dtype,
)

_NAME = "extension_triton::attention"
_BACKWARD_NAME = "extension_triton::attention_backward"


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """Return `softmax(q @ k.mT / sqrt(width)) @ v` for (batch, heads, length, width) tensors.

    With `causal`, query i sees the keys 0 to i. A width may be at most 128. Float32 products use
    TF32, which keeps 10 of the 23 bits of each factor's fraction, only if `torch.matmul` may:
    see `torch.set_float32_matmul_precision`. Second derivatives and forward mode raise an error.
    """
    if not isinstance(causal, bool):  # the dispatcher would take a mask or a number for its truth
        raise TypeError(message(_NAME, "causal", "type bool", type(causal).__name__))
    out, _ = call(_op, q, k, v, causal)
    return out


# [settings]
def _block(q: Tensor, v: Tensor) -> int:
    """The rows of a tile. tl.dot passes its tiles through shared memory, which they must fit."""
    if (compute_capability(q) or 80) >= 80:
        return 128 // q.element_size()  # a wider dtype gets fewer rows
    # A T4 has only 64 KB.
    if q.dtype != torch.float64 or (q.shape[3] <= 64 and v.shape[3] <= 64):
        return 16
    if triton.__version__.startswith(("3.6", "3.7")):  # 3.6 needs 16 rows, and 3.7 is untried
        raise NotImplementedError(
            f"{_NAME}: on a T4 or another GPU before sm_80, float64 heads wider than 64 need "
            "Triton 3.8 or later. Use float32, or narrower heads."
        )
    return 8


def _settings(q: Tensor, v: Tensor, causal: bool) -> dict[str, Any]:
    """The sizes and constants that all three kernels take."""
    return {
        "queries": q.shape[2],
        "keys": v.shape[2],
        "width": q.shape[3],
        "v_width": v.shape[3],
        "CAUSAL": causal,
        # PyTorch's own matmul reads this setting. Each way to allow TF32 shows up in it.
        "TF32": q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        # No constant depends on a length, so one compiled graph serves all lengths.
        "BLOCK": _block(q, v),
        "WIDTH": next(n for n in WIDTHS if q.shape[3] <= n),
        "V_WIDTH": next(n for n in WIDTHS if v.shape[3] <= n),
        # Each stage holds another copy of the tiles. Two fit the 99 KB of an RTX card.
        "num_stages": 2,
        # Without TF32, float32 products use no tensor cores, and need more threads' registers.
        "num_warps": 8 if q.dtype == torch.float32 else 4,
    }


def _grid(t: Tensor, settings: dict[str, Any]) -> tuple[int]:
    """One program for every BLOCK rows of every head of `t`."""
    batch, heads, length, _ = t.shape
    return (batch * heads * triton.cdiv(length, settings["BLOCK"]),)
    # [/settings]


# [forward]
@triton_op(_NAME, mutates_args=())
def _launch(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> tuple[Tensor, Tensor]:
    check_runnable(_NAME, q=q, k=k, v=v)
    check_arguments(_NAME, q, k, v)
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    # Autograd can save only inputs and outputs, so what the backward needs is a second output.
    logsumexp = q.new_empty(q.shape[:3], dtype=statistics_dtype(q))
    if is_empty(logsumexp):
        return out, logsumexp

    inputs = [t.contiguous() for t in (q, k, v)]
    settings = _settings(q, v, causal)
    with on_device_of(q):
        wrap_triton(attention_kernel)[_grid(q, settings)](*inputs, out, logsumexp, **settings)
    return out, logsumexp
    # [/forward]


# [backward]
@triton_op(_BACKWARD_NAME, mutates_args=())
def _launch_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, logsumexp: Tensor, mean: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check_runnable(_BACKWARD_NAME, grad=grad, q=q, k=k, v=v, logsumexp=logsumexp, mean=mean)
    check_backward_arguments(_BACKWARD_NAME, grad, q, k, v, logsumexp, mean)
    if is_empty(logsumexp) or is_empty(k) and is_empty(v):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)

    grad_q, grad_k, grad_v = (t.new_empty(t.shape) for t in (q, k, v))
    inputs = [t.contiguous() for t in (grad, q, k, v, logsumexp, mean)]
    settings = _settings(q, v, causal)
    with on_device_of(q):
        wrap_triton(attention_grad_q_kernel)[_grid(q, settings)](*inputs, grad_q, **settings)
        wrap_triton(attention_grad_kv_kernel)[_grid(k, settings)](
            *inputs, grad_k, grad_v, **settings
        )
    return grad_q, grad_k, grad_v
    # [/backward]


_op = torch.ops.extension_triton.attention.default
register_rules(_op, torch.ops.extension_triton.attention_backward.default, keys=AUTOGRAD_KEYS)
