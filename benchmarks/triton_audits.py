"""The Triton operators whose audits benchmarks/audit.py measures."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from extension_triton import ops


@triton.jit
def softmax_kernel(x: tl.const, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + i
    row = tl.load(x + at, i < width, float("-inf"))
    row = row if row.dtype == tl.float64 else row.to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), i < width)


@torch.library.custom_op("audit_benchmark::softmax", mutates_args=())
def softmax(x: Tensor) -> Tensor:
    """One program for each row."""
    out, (rows, width) = x.new_empty(x.shape), x.shape
    if x.numel():
        softmax_kernel[(rows,)](x.contiguous(), out, width, triton.next_power_of_2(width))
    return out


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    (y,) = ctx.saved_tensors
    return y * (grad - (grad * y).sum(1, keepdim=True))


softmax.register_fake(lambda x: x.new_empty(x.shape))
softmax.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output)
)


def _rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def cases() -> dict[str, dict[str, Any]]:
    """The arguments of `audit`. No sample limits its sizes."""
    x, heads = torch.randn(5, 3), [torch.randn(2, 3, length, 4) for length in (5, 7, 7)]
    return {
        "softmax": {
            "op": softmax,
            "samples": [(x,)],
            "reference": lambda x: x.softmax(1),
            "purpose": "training",
        },
        "rms_norm": {"op": ops.rms_norm, "samples": [(x, torch.randn(3))], "reference": _rms_norm},
        "attention": {"op": ops.attention, "samples": [(*heads, True)], "reference": _attention},
    }
