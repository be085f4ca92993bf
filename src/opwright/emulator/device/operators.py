"""The operators for which the emulated GPU needs more than a CPU kernel."""

import functools
import re
import warnings
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from opwright import internals

# The CPU has no kernel for these, or one that lacks CUDA's half-to-float mode, or one that would
# not use the GPU's generator. PyTorch can express them with other operators.
_DECOMPOSED = (
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data "
    "_fused_rms_norm_backward native_dropout _fused_dropout"
)
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in _DECOMPOSED.split():
            _library.impl(name, functools.partial(_decomposed, name), "CUDA")
        _library.impl("_linalg_svd", _svd, "CUDA")
        _library.impl("record_stream", lambda *args: None, "CUDA")
        for name in internals.operator_names():
            if re.match(r"aten::_use_\w+_ctc_loss", name):  # whether to use cuDNN's, or AMD's
                _library.impl(name, lambda *args: False, "CUDA")
        _library.impl("_conv_depthwise2d", _depthwise, "CUDA")
        _library.impl("conv_depthwise3d", _depthwise, "CUDA")
        for key in ("CUDA", "AutogradCUDA"):
            _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
            _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    torch.backends.mha.set_fastpath_enabled(False)  # whose kernels for nested tensors call CUDA


def strict_about_devices() -> Iterator[str]:
    """Those whose CUDA kernels take no CPU tensor, not even a single number."""
    table = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    for entry in table.read_text("utf-8").split("\n- func: ")[1:]:
        has_kernel = re.search(r"\n +(structured_delegate:|(\w+, )*CUDA\b)", entry)
        if has_kernel and "device_check: NoCheck" not in entry:
            yield "aten::" + entry.partition("(")[0]


def _decomposed(name: str, x: Tensor, *args: Any) -> Any:
    if not x.is_floating_point():
        raise NotImplementedError(f'"{name}" not implemented for {x.dtype}')
    return decomposition_table[internals.overload(f"aten::{name}")](x, *args)


def _svd(x: Tensor, *args: Any, driver: str | None = None) -> Any:
    """CUDA lays out the last factor by rows, and compiled code relies on that."""
    u, s, vh = torch.ops.aten._linalg_svd(x.cpu(), *args)
    return u.to(x.device), s.to(x.device), vh.contiguous().to(x.device)


def _depthwise(x: Tensor, weight: Tensor, size: Any, bias: Any, *steps: Any) -> Tensor:
    torch.cat([t.flatten()[:0] for t in (x, weight, bias) if t is not None])  # are they on one GPU?
    tensors = x.cpu(), weight.cpu(), bias if bias is None else bias.cpu()
    result = torch.convolution(*tensors, *steps, False, [0], x.shape[1])  # type: ignore[call-arg]
    return result.contiguous().to(x.device)


def _plus(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(x: Tensor, h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    gates = _plus(x, x_bias) + _plus(h, h_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    c = forget.sigmoid() * c + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * c.tanh(), c, gates


def _gru_cell(x: Tensor, h: Tensor, state: Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    xs, hs = _plus(x, x_bias).chunk(3, 1), _plus(h, h_bias).chunk(3, 1)
    reset, update = (xs[0] + hs[0]).sigmoid(), (xs[1] + hs[1]).sigmoid()
    candidate = (xs[2] + reset * hs[2]).tanh()
    return candidate + update * (state - candidate), candidate
