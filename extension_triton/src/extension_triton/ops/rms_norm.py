import math

import torch
import triton
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .._checks import check_like, check_number
from .._derivatives import call
from .._launch import AUTOGRAD_KEYS, check_runnable, is_empty, on_device_of, scalar_for
from ..kernels.rms_norm import BACKWARD_TILES, rms_norm_backward_kernel, rms_norm_kernel
from .rms_norm_rules import call_with_defaults, check_arguments, register_rules

_NAME = "extension_triton::rms_norm"
_BACKWARD_NAME = "extension_triton::rms_norm_backward"
_MAX_PROGRAMS = 512  # enough to fill a large GPU; it bounds the backward's scratch memory


torch.fx.wrap("call_with_defaults")  # torch.fx.symbolic_trace cannot look inside it


def rms_norm(x: Tensor, weight: Tensor | None, eps: float | None = 1e-6) -> Tensor:
    """Return `F.rms_norm(x, weight.shape, weight, eps)` for a 1-D weight of any floating dtype.

    The result is contiguous and has the dtype of `x`, under autocast too. As in the built-in, None
    stands for a weight of ones, or for the machine epsilon.
    """
    check_number(_NAME, "eps", eps)
    if weight is None or eps is None:
        return call_with_defaults(_op, x, weight, eps)
    return call(_op, x, weight, eps)


# [forward]
@triton_op(_NAME, mutates_args=())
def _launch(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    check_arguments(_NAME, x, weight)
    check_runnable(_NAME, x=x, weight=weight)
    out = x.new_empty(x.shape)
    if is_empty(x):
        return out
    rows, n = math.prod(x.shape[:-1]), weight.shape[0]

    def grid(config: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, config["ROWS"]),)

    with on_device_of(x):
        wrap_triton(rms_norm_kernel)[grid](
            x.contiguous(), weight.contiguous(), scalar_for(x, eps), out, rows, n
        )
    return out
    # [/forward]


# [backward]
def _tile_for(n: int | torch.SymInt, dtype: torch.dtype) -> triton.Config:
    """The widest tile that a row fills. The tile sets the order in which the weight's gradient is
    summed, so an autotuner, whose choice depends on timing, would change its bits between runs."""
    if isinstance(n, torch.SymInt):
        return BACKWARD_TILES[1]  # comparing n would compile one graph for each range of lengths
    # In float64 the narrowest tile would spill registers.
    tiles = BACKWARD_TILES[1:] if dtype == torch.float64 else BACKWARD_TILES
    return next((tile for tile in reversed(tiles) if tile.kwargs["BLOCK"] <= n), tiles[0])


@triton_op(_BACKWARD_NAME, mutates_args=())
def _launch_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    check_arguments(_BACKWARD_NAME, x, weight)
    check_like(_BACKWARD_NAME, "grad", grad, x)
    check_runnable(_BACKWARD_NAME, grad=grad, x=x, weight=weight)
    grad_x = x.new_empty(x.shape)
    if is_empty(x):
        return grad_x, weight.new_zeros(weight.shape)
    rows, n = math.prod(x.shape[:-1]), weight.shape[0]
    tile = _tile_for(n, x.dtype)
    # At least two, because the compiler makes a separate graph for a size of one.
    programs = torch.sym_max(triton.cdiv(rows, tile.kwargs["ROWS"]), 2)
    programs = torch.sym_min(programs, _MAX_PROGRAMS)
    partial = x.new_zeros((programs, n), dtype=torch.promote_types(x.dtype, torch.float32))

    inputs = grad.contiguous(), x.contiguous(), weight.contiguous(), scalar_for(x, eps)
    with on_device_of(x):
        wrap_triton(rms_norm_backward_kernel)[(programs,)](
            *inputs, grad_x, partial, rows, n, **tile.kwargs, num_warps=tile.num_warps
        )
    return grad_x, partial.sum(0).to(weight.dtype)
    # [/backward]


_op = torch.ops.extension_triton.rms_norm.default
register_rules(_op, torch.ops.extension_triton.rms_norm_backward.default, keys=AUTOGRAD_KEYS)
