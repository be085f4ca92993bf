# Support file: `opwright update` replaces it, unless you have edited it.
"""Lets PyTorch trace kernels that Triton interprets. Imported only under TRITON_INTERPRET=1.

Neither library has a public way to do this, so this file replaces a few of their private functions.
"""

import threading
from typing import Any

import numpy
import torch
import torch._higher_order_ops.triton_kernel_wrap as kernel_wrap
import torch.export._trace as export_trace
import triton
import triton.language as tl
from torch._inductor.virtualized import NullHandler, V
from triton.runtime import Autotuner, interpreter

_lock = threading.Lock()  # the interpreter keeps the running program's state in globals


class _Traceable(triton.JITFunction):
    """Wraps an interpreted kernel in a JITFunction, the class that PyTorch can trace."""

    def __init__(self, interpreted: Any) -> None:
        super().__init__(interpreted.fn)
        self.interpreted = interpreted

    def __hash__(self) -> int:
        return id(self)  # Triton's own hash cannot follow a call to an interpreted function

    def run(self, *args: Any, **kwargs: Any) -> None:
        with _lock, numpy.errstate(all="ignore"):  # a GPU does not warn about NaN either
            self.interpreted.run(*args, **kwargs)


def adapt(kernel: Any) -> Any:
    """Make an interpreted `triton.jit` or `triton.autotune` kernel usable with `wrap_triton`."""
    if not isinstance(kernel, Autotuner):
        return _Traceable(kernel)
    kernel.fn = _Traceable(kernel.fn)
    kernel.do_bench = lambda launch, quantiles: [0.0] * 3  # nothing to time: the first config wins
    return kernel


def _written(kernel_idx: int, constant_args_idx: int, kwargs: dict[str, Any], *rest: Any) -> Any:
    """Return the arguments that a kernel writes. PyTorch finds them by compiling the kernel. For
    an interpreted kernel, assume instead that it writes every pointer not marked `tl.const`."""
    kernel = kernel_wrap.kernel_side_table.get_kernel(kernel_idx)
    kernel = kernel.fn if isinstance(kernel, Autotuner) else kernel
    if not isinstance(kernel, _Traceable):
        return _analyse(kernel_idx, constant_args_idx, kwargs, *rest)
    names = [p.name for p in kernel.params if not p.is_const]
    return [name for name in names if isinstance(kwargs.get(name), torch.Tensor)]


def _stays_whole() -> bool:
    """Whether to keep a triton_op as one opaque call instead of exposing its kernels. Under
    Inductor the answer is yes, because Inductor cannot compile an interpreted kernel."""
    return not isinstance(V.fake_mode, NullHandler) or _export_keeps_it()


def _convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
    """Round float32 to the nearest bfloat16, as a GPU does. The interpreter would truncate."""
    if (source, target, rounding) != (tl.float32, tl.bfloat16, None):
        return _truncate(data, source, target, rounding)
    return torch.tensor(data).view(torch.float32).bfloat16().view(torch.uint16).numpy()


def _dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    """Cast bfloat16 to float32 first. The interpreter would multiply the raw bits as integers."""
    if a.dtype.scalar == tl.bfloat16:
        a, b = builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32)
    return _dot_first(builder, a, b, *rest)


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Triton 3.6 cannot loop over `range(n)` with NumPy 2.4 and later."""
    _patch_tensor_first(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


_analyse = kernel_wrap.get_mutated_tensors
_export_keeps_it = export_trace.custom_triton_ops_decomposition_disabled
_truncate = interpreter._convert_float
_dot_first = interpreter.InterpreterBuilder.create_dot
_patch_tensor_first = interpreter._patch_lang_tensor

kernel_wrap.get_mutated_tensors = _written  # type: ignore[assignment]
export_trace.custom_triton_ops_decomposition_disabled = _stays_whole
interpreter._convert_float = _convert
interpreter.InterpreterBuilder.create_dot = _dot
interpreter._patch_lang_tensor = _patch_tensor
