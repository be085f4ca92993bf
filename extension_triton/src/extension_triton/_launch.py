# Support file: `opwright update` replaces it, unless you have edited it.
"""Helpers for launching kernels: device checks, memory layouts, and full-precision scalars."""

import contextlib
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ._checks import message
from ._compile_cache import add_package_to_key
from ._gpu import is_emulated, lacks_kernels

# triton_op registers its own kernel for the Autograd dispatch key. These keys take priority.
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")

_INTERPRETED = bool(triton.knobs.runtime.interpret)
if isinstance(tl.sum, triton.JITFunction) == _INTERPRETED:
    raise ImportError(
        "extension_triton: TRITON_INTERPRET changed after Triton was imported, which leaves half "
        "of Triton in the other mode. Set it before Python starts, or before the first import."
    )
if _INTERPRETED:
    from . import _interpreter

    _interpreter.install()
add_package_to_key()


def kernel_mode() -> Literal["native", "interpreted"]:
    """Return "native" if the kernels are compiled for a GPU, or "interpreted" if Triton's
    interpreter runs them on the CPU because `TRITON_INTERPRET=1` was set before the import."""
    return "interpreted" if _INTERPRETED else "native"


def kernel_device() -> Literal["cuda", "cpu"]:
    """Return the device that the kernels run on: "cpu" if they are interpreted, even if there is
    a GPU, and otherwise "cuda", as also under `opwright emulate`. Raise a RuntimeError if they
    cannot run on this machine."""
    if _INTERPRETED:
        return "cuda" if is_emulated() else "cpu"
    if reason := lacks_kernels() if torch.cuda.is_available() else "torch sees no GPU":
        raise RuntimeError(
            f"extension_triton cannot run its kernels, because {reason}. Set TRITON_INTERPRET=1 "
            "before Python starts to run them slowly on the CPU."
        )
    return "cuda"


def interpretable(kernel: Any) -> Any:
    """Put this outermost on every kernel. It does nothing unless kernels are interpreted."""
    if _INTERPRETED and isinstance(kernel, triton.runtime.Autotuner):
        kernel.do_bench = lambda launch, quantiles: [0.0] * 3  # no timing: the first config wins
    return kernel


def check_runnable(op: str, **tensors: Tensor) -> None:
    for name, t in tensors.items():
        if t.layout is not torch.strided or t.is_nested:
            found = "a nested tensor" if t.is_nested else t.layout
            raise NotImplementedError(message(op, name, "a dense layout", found))
        if not (t.is_cuda or t.is_meta or (t.is_cpu and _INTERPRETED)):
            raise NotImplementedError(
                f"{op}: Triton kernels run on a GPU, but {name} is on {t.device}. Move it to "
                "'cuda', or set TRITON_INTERPRET=1 before Python starts to run the kernels "
                "slowly on the CPU."
            )


def on_device_of(t: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context that makes `t`'s GPU the current one. Triton launches on the current GPU
    and its current stream, wherever the tensors are."""
    # A fake CUDA tensor can exist without a GPU to switch to.
    if t.is_cuda and torch.cuda.is_initialized():
        return torch.cuda.device(t.device)
    return contextlib.nullcontext()


def compute_capability(t: Tensor) -> int | None:
    """Return the compute capability of Triton's target NVIDIA GPU (75 for a T4), or None."""
    if _INTERPRETED:
        return None
    try:
        with on_device_of(t):
            target = triton.runtime.driver.active.get_current_target()
    except RuntimeError:  # a program can be traced where there is no GPU
        return None
    return target.arch if target.backend == "cuda" else None


def is_empty(t: Tensor) -> bool:
    """Whether `t` is empty, so the launch can be skipped. False if its size is data-dependent."""
    return guard_or_false(t.numel() == 0)


def laid_out_as(t: Tensor, like: Tensor) -> Tensor:
    """Return `t` in the memory order of the dense tensor `like`, copying only if it differs."""
    dims = zip(t.shape, t.stride(), like.stride(), strict=True)
    if all(statically_known_true(x == y) or statically_known_true(n == 1) for n, x, y in dims):
        return t
    return torch.empty_like(like).copy_(t)


# [scalar]
def scalar_for(t: Tensor, value: float) -> Tensor | float:
    """Prepare a number for `read_scalar`. Triton passes a Python float as float32, and Inductor
    ignores a `tl.float64` annotation, so a float64 kernel gets the number in a tensor."""
    return t.new_full((1,), value) if t.dtype == torch.float64 else value


@triton.jit
def read_scalar(value: tl.const, t: tl.const) -> tl.tensor:
    # The result has the dtype to compute in: float64 for a float64 `t`, and otherwise float32.
    return tl.load(value) if t.dtype.element_ty == tl.float64 else tl.cast(value, tl.float32)
    # [/scalar]
