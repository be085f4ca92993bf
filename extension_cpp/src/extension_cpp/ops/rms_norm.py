import torch
from torch import Tensor

from .._checks import check_like, check_number
from .._derivatives import call
from .._native import explain_missing_kernels
from .rms_norm_rules import call_with_defaults, check_arguments, register_rules

_NAME = "extension_cpp::rms_norm"
_op = torch.ops.extension_cpp.rms_norm.default
_backward_op = torch.ops.extension_cpp.rms_norm_backward.default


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


# [fake]
@torch.library.register_fake(_op)
def _fake(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    check_arguments(_NAME, x, weight)
    return x.new_empty(x.shape)


@torch.library.register_fake(_backward_op)
def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    check_arguments(_backward_op.name(), x, weight)
    check_like(_backward_op.name(), "grad", grad, x)
    return x.new_empty(x.shape), weight.new_empty(weight.shape)
    # [/fake]


register_rules(_op, _backward_op)
explain_missing_kernels(_op)
explain_missing_kernels(_backward_op)
