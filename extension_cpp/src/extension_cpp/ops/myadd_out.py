import torch
from torch import Tensor

from .._checks import check_floating, check_like, fail
from .._derivatives import register_out_rules
from .._elementwise import alike, broadcast_and_promote
from .._native import explain_missing_kernels

_NAME = "extension_cpp::myadd_out"
_op = torch.ops.extension_cpp.myadd_out.default


def myadd_out(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Write `a + b` to `out`, as `torch.add(a, b, out=out)` does, but never resize `out`."""
    if alike(a, b) and alike(a, out):
        _op(a, b, out)
    else:
        _broadcast_and_add(a, b, out)


@torch.fx.wrap  # torch.fx.symbolic_trace knows no shapes, so it records this call whole
def _broadcast_and_add(a: Tensor, b: Tensor, out: Tensor) -> None:
    a, b, dtype = broadcast_and_promote(_NAME, a, b)
    check_floating(_NAME, "out", out)
    if a.dim() == 0 and a.is_cpu:
        a, b = a.to(out.device), b.to(out.device)
    if out.dtype == dtype == a.dtype:
        _op(a, b, out)
        return
    # Another dtype: compute into a temporary, and cast.
    result = torch.empty_like(a)
    _op(a, b, result)
    result = result.to(dtype).to(out.dtype)
    _op(result, result, out)  # only for its checks of `out`, since `copy_` would broadcast
    out.copy_(result)


@torch.library.register_fake(_op)
def _fake(a: Tensor, b: Tensor, out: Tensor) -> None:
    check_floating(_NAME, "a", a)
    check_like(_NAME, "b", b, a)
    check_like(_NAME, "out", out, a)
    dimensions = zip(out.shape, out.stride(), strict=True)
    if any(stride == 0 and size > 1 for size, stride in dimensions) and out.numel() > 0:
        fail(
            _NAME,
            "out",
            "a memory location for each element",
            "an expanded tensor, whose elements overlap",
        )


register_out_rules(_op)
explain_missing_kernels(_op)
