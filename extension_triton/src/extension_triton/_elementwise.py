# Support file: `opwright update` replaces it, unless you have edited it.
"""The rules that elementwise operators share: broadcasting, promotion, autocast and vmap.

Their kernels need tensors of the same shape, dtype and device. These functions convert the
arguments with built-in operators, which autograd and the compiler already understand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checks import check_device, check_floating, fail


def alike(a: Tensor, b: Tensor) -> bool:
    """Whether the kernel can take `a` and `b` without conversion. This runs on every call."""
    if torch.compiler.is_compiling():
        return False  # comparing symbolic sizes would specialise the graph on the result
    try:
        return a.shape == b.shape and a.dtype is b.dtype and a.device == b.device
    except (AttributeError, RuntimeError, torch.fx.proxy.TraceError):
        return False  # an argument is not a dense tensor; `broadcasting_call` handles that


def broadcast_and_promote(op: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """Return `a` and `b` as the kernel needs them, and the dtype that `a * b` would have."""
    check_floating(op, "a", a)
    check_floating(op, "b", b)
    # A 0-dim CPU tensor counts as a number, so it can be combined with a tensor on any device.
    if b.dim() == 0 and b.is_cpu:
        b = b.to(a.device)
    elif a.dim() == 0 and a.is_cpu:
        a = a.to(b.device)
    check_device(op, "b", b, a)

    dtype = compute = torch.promote_types(a.dtype, b.dtype)
    if (a.dim() == 0) != (b.dim() == 0) and a.dtype != b.dtype:
        # A 0-dim tensor does not widen the result's dtype, but must not be rounded to half first.
        dtype = b.dtype if a.dim() == 0 else a.dtype
        compute = torch.promote_types(dtype, torch.float32)

    a, b = (t if t.dtype == compute else t.to(compute) for t in (a, b))
    try:
        a, b = torch.broadcast_tensors(a, b)
    except RuntimeError:
        fail(op, "b", f"a shape that broadcasts with {list(a.shape)}", list(b.shape))
    return a, b, dtype


@torch.fx.wrap  # torch.fx.symbolic_trace has no shapes, so it records this call as one node
def broadcasting_call(op: Any, name: str, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """Call a binary operator with the broadcasting and type promotion of `a * b`."""
    a, b, dtype = broadcast_and_promote(name, a, b)
    result = op(a, b, *rest)
    return result if result.dtype == dtype else result.to(dtype)


def fake_result(a: Tensor) -> Tensor:
    """`torch.empty_like(a)` for fake kernels. On a real, dense `a`, `empty_like` keeps even the
    meaningless strides (size 0 or 1). On a fake one it changes them; this function keeps them."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true as known  # slow import

    out = torch.empty_like(a)
    dims = zip(a.shape, a.stride(), out.stride(), strict=True)
    if known(a.numel() == 0) or all(known(n == 1) or known(x == y) for n, x, y in dims):
        return a.new_empty_strided(a.shape, a.stride())
    return out


# [autocast]
def register_promoting_autocast(op: Any) -> None:
    """Under autocast, promote mixed dtypes. `register_autocast` would force one fixed dtype."""

    def rule(device_type: str) -> Callable[..., Tensor]:
        def promote(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
            with torch.autocast(device_type, enabled=False):
                if a.dtype != b.dtype and a.is_floating_point() and b.is_floating_point():
                    dtype = torch.promote_types(a.dtype, b.dtype)
                    a, b = a.to(dtype), b.to(dtype)
                return op(a, b, *rest)

        return promote

    torch.library.impl(op.name(), "AutocastCPU", rule("cpu"))
    torch.library.impl(op.name(), "AutocastCUDA", rule("cuda"))
    # [/autocast]


# [vmap]
def register_elementwise_vmap(op: Any) -> None:
    """Register a vmap rule that puts the batch dimension first in both tensors, then calls once."""

    def rule(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        a, b = (
            t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(args[:2], in_dims[:2], strict=True)
        )
        return op(a, b, *args[2:]), 0

    torch.library.register_vmap(op, rule)
    # [/vmap]
