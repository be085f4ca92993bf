# Support file: `opwright update` replaces it, unless you have edited it.
"""Lets PyTorch trace kernels that Triton interprets, and corrects the interpreter's bfloat16.

Neither library has a public way to do this, so this file wraps a few of their private functions.
Each wrapper calls what was there before, so several packages can each install their copy.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy
import torch
import torch._higher_order_ops.triton_kernel_wrap as kernel_wrap
import torch._library.triton as triton_op
import torch.export._trace as export_trace
import triton
import triton.language as tl
from torch._inductor.virtualized import NullHandler, V
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

# The interpreter keeps the running program's state in globals. All copies share this lock.
LOCK = vars(interpreter).setdefault("_launch_lock", threading.RLock())
# Kernels are compiled for an RTX 4090 or an L4, which has float8 but little shared memory.
TARGET = GPUTarget("cuda", 89, 32)
_compiler = SimpleNamespace(is_running=False)
outside_the_graph = functools.partial(
    torch.compiler.disable,
    reason="an interpreted Triton kernel can be part of a graph only inside a "
    "torch.library.triton_op. Put the launch in one, or compile without fullgraph=True.",
)


def install(is_active: Callable[[], object] = lambda: True) -> None:
    """The wrappers stay for good, but change nothing while `is_active()` is false."""
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (kernel_wrap, "get_mutated_tensors", _written),
        (export_trace, "custom_triton_ops_decomposition_disabled", _stays_whole),
        (InterpretedFunction, "__getattribute__", _attribute),
        (InterpretedFunction, "run", _run),
        (interpreter, "_convert_float", _convert),
        (InterpreterBuilder, "create_dot", _dot),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
    ]
    if hasattr(triton_op, name := "_has_interpreted_triton_autotuner"):  # it would not be traced
        wrappers.append((triton_op, name, lambda *args: False))
    for owner, name, wrapper in wrappers:
        wrap(owner, name, wrapper, is_active)


def wrap(owner: Any, name: str, around: Callable[..., Any], when: Callable[[], object]) -> None:
    """Replace a function with `around`, which gets that function as its first argument."""
    before = getattr(owner, name)

    @outside_the_graph
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(before, *args, **kwargs) if when() else before(*args, **kwargs)

    setattr(owner, name, wrapper)


def as_jit(kernel: Any) -> Any:
    """Return what `triton.jit` would have made of this function without TRITON_INTERPRET."""
    if type(kernel) is not InterpretedFunction:
        return kernel
    if "_as_jit" not in vars(kernel):
        kernel._as_jit = JITFunction(kernel.fn, **kernel.kwargs)
    return kernel._as_jit


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Inside the block, Triton's compiler works, even with no GPU and under TRITON_INTERPRET=1."""
    driver = SimpleNamespace(get_current_target=lambda: TARGET)
    with LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_compiler, "is_running", True))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.dict(vars(triton.knobs.runtime), interpret=False))
        for name, function in vars(tl.standard).items():
            if type(function) is InterpretedFunction and hasattr(tl.tensor, name):  # as `x.sum()`
                stack.enter_context(mock.patch.object(tl.tensor, name, as_jit(function)))
        # When one interpreted function calls another, Triton leaves its patches in tl.core.
        for name, value in vars(tl.core).items():
            if callable(value):
                patched = getattr(value, "__kwdefaults__", None) or {}
                setattr(tl.core, name, patched.get("member", getattr(tl, name, value)))
        yield


def _attribute(get: Callable[..., Any], kernel: Any, name: str) -> Any:
    """PyTorch traces only a JITFunction, so an interpreted function passes for one. Triton's own
    functions do so only for the compiler, because programs look at them to learn Triton's mode."""
    if name in ("__class__", "__module__"):
        is_tritons = kernel.fn.__module__.startswith("triton.")
        if _compiler.is_running or not is_tritons:
            return getattr(as_jit(kernel), name)
    try:
        return get(kernel, name)
    except AttributeError:
        if "kwargs" not in vars(kernel):  # it is still being made
            raise
        return getattr(as_jit(kernel), name)


def _run(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with LOCK, numpy.errstate(all="ignore"):  # a GPU does not warn about NaN either
        return run(*args, **kwargs)


def _written(analyse: Callable[..., Any], *args: Any) -> Any:
    """PyTorch compiles a kernel to find the arguments that it writes."""
    with compiling():
        return analyse(*args)


def _stays_whole(export_keeps_it: Callable[[], bool]) -> bool:
    """Whether to keep a triton_op as one opaque call instead of exposing its kernels. Under
    Inductor the answer is yes, because Inductor cannot compile an interpreted kernel."""
    return not isinstance(V.fake_mode, NullHandler) or export_keeps_it()


def _convert(truncate: Callable[..., Any], data: Any, *types_and_rounding: Any) -> Any:
    """Round float32 to the nearest bfloat16, as a GPU does. The interpreter would truncate."""
    if types_and_rounding != (tl.float32, tl.bfloat16, None):
        return truncate(data, *types_and_rounding)
    return torch.tensor(data).view(torch.float32).bfloat16().view(torch.uint16).numpy()


def _dot(dot: Callable[..., Any], builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    """Cast bfloat16 to float32 first. The interpreter would multiply the raw bits as integers."""
    if a.dtype.scalar == tl.bfloat16:
        a, b = builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32)
    return dot(builder, a, b, *rest)


def _patch_tensor(patch: Callable[..., None], tensor: Any, scope: Any) -> None:
    """Triton 3.6 cannot loop over `range(n)` with NumPy 2.4 and later."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
