"""Every private name of torch that the audit uses, and every message that it matches.

When a new release breaks the audit, the repair belongs in this file.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "OpOverload", "OpOverloadPacket", "pytree"]

# Messages

ALIASED_OUTPUT = re.compile(r"may not alias any inputs")
BROKEN_BACKWARD = re.compile(r"invalid gradient|incorrect number of gradients|same structure")
COMPILED_ASSERTION = re.compile(r"expected size|wrong number of dimensions|aligned")
COMPILER_MISSING = re.compile(r"CppCompileError|InvalidCxxCompiler")
VMAP_FALLBACK = re.compile(r"fallback")
NO_FAKE = re.compile(
    r"no fake impl|UnsupportedOperatorException|DynamicOutputShapeException"
    r"|DataDependentOutputException|'Meta' backend",
    re.IGNORECASE,
)
GPU_LOST = re.compile(
    r"illegal (memory access|instruction)|unspecified launch failure"
    r"|CUDA( error|\]).*(device-side assert|misaligned address|illegal address|timed out)",
    re.IGNORECASE,
)
"""After one of these, every CUDA call in the process raises."""
TRITON_NEEDS_A_GPU = re.compile(r"0 active drivers|cannot be accessed from Triton|NVIDIA driver")
GRID_LIMIT = re.compile(r"y and z stop at|a GPU takes 0 to")
EMULATOR_FAULT = re.compile(
    r"\b(race|out_of_bounds|misaligned|uninitialized|barrier|launch) in kernel (.+?): (.*)", re.S
)
"""A `KernelFault` that has passed through C++ keeps only its text."""

# Operators


def schema(op: OpOverload) -> Any:
    return op._schema


def overload_of(op: torch.library.CustomOpDef) -> OpOverload:
    return op._opoverload


def has_kernel(op: OpOverload, *keys: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and any(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys
    )


def version(t: Tensor) -> int:
    return t._version


def is_transformed(t: Tensor) -> bool:
    """Whether `torch.func` has wrapped this tensor."""
    return _functorch.is_functorch_wrapped_tensor(t)


class Spy(TorchDispatchMode):
    """Runs each built-in operator through `see(op, args, kwargs)`, inside a custom one too."""

    def __init__(self, see: Callable[..., Any]) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("aten", "prims"):
            return self.see(func, args, kwargs)
        leaves = pytree.tree_leaves((args, kwargs))
        devices = {t.device.type for t in leaves if isinstance(t, Tensor)}
        if not devices or devices - {"cpu", "cuda"}:
            return func(*args, **kwargs)
        key = torch.DispatchKey.CUDA if "cuda" in devices else torch.DispatchKey.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


# Settings


@contextmanager
def poisoned_memory(enabled: bool) -> Iterator[None]:
    """Have `torch.empty` and its kin, in C++ too, fill new memory with NaN, or not.

    Only deterministic mode fills. An operator may take another path in that mode, so what is to
    try its usual path must turn this off.
    """
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fill = torch._C._get_deterministic_fill_uninitialized_memory()
    # The public switch would also change Inductor's settings.
    torch._C._set_deterministic_algorithms(enabled, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(enabled)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)
        torch._C._set_deterministic_fill_uninitialized_memory(fill)


def allow_tf32_in_cudnn(allowed: bool) -> None:
    torch._C._set_cudnn_allow_tf32(allowed)


@contextmanager
def without_vmap_fallback() -> Iterator[None]:
    enabled = _functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined]
    _functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(enabled)  # type: ignore[attr-defined]


# Wherever there is a GPU, these save its generator and ask for its stream, even for a CPU graph.
MODULES_THAT_START_CUDA = (
    "torch._dynamo.convert_frame",
    "torch._dynamo.utils",
    "torch._dynamo.variables.streams",
    "torch.testing._utils",
)
# Dynamo and export ask these for every graph, and each starts CUDA to learn how new the GPU is.
QUESTIONS_THAT_START_CUDA = (
    ("torch._dynamo.utils", "has_triton"),
    ("torch._export.serde.serialize", "has_triton"),
    ("torch.utils._triton", "has_triton"),
    ("torch.utils._triton", "has_triton_experimental_host_tma"),
    ("torch.utils._triton", "has_triton_tensor_descriptor_host_tma"),
)

# Tracing and compiling. What these import takes seconds, so they wait until they are needed.


@contextmanager
def compiler_settings(inductor: bool = False) -> Iterator[None]:
    import torch._dynamo
    import torch._functorch.config

    with ExitStack() as stack:
        captures = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
        stack.enter_context(torch._dynamo.config.patch({**captures, "suppress_errors": False}))
        # The caches do not notice that a backward or a fake kernel was edited.
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        if inductor:
            import torch._inductor.config as config

            stack.enter_context(config.patch(fx_graph_cache=False, fallback_random=True))
        yield


def backend_that_shows(inspect: Callable[..., Any]) -> Any:
    """Return a backend that hands the graph, as a compiler would get it, to `inspect`."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=inspect)


def fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv())


def symbolic_tensor(mode: FakeTensorMode, t: Tensor, variable: set[int]) -> Tensor:
    """Return a fake of `t`, in which each size in `variable` is a symbol."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    kinds = [DimDynamic.DUCK if size in variable else DimDynamic.STATIC for size in t.shape]
    return mode.from_tensor(t, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds))


def symbolic_int(env: Any, name: str, value: int) -> torch.SymInt:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=value)


def symbol_of(size: torch.SymInt) -> Any:
    return size.node._expr
