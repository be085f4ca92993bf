"""Every private name of torch that the tool uses. When a new release breaks one, repair it here.

The exceptions are `emulator/device` and `emulator/program`, which replace torch's own functions.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.library import Library
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensorMode", "OpOverload", "OpOverloadPacket", "is_fake", "pytree"]

# Operators. A name has the form my_ops::add or my_ops::add.out.


def operator_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def overload(name: str) -> OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant or "default")


def overload_of(op: torch.library.CustomOpDef) -> OpOverload:
    return op._opoverload


def schema(op: OpOverload) -> Any:
    return op._schema


def current_schema(name: str) -> Any:
    """The schema that the dispatcher has now, or None. An `OpOverload` keeps its first one."""
    packet, _, variant = name.partition(".")
    try:
        return torch._C._dispatch_find_schema_or_throw(packet, variant).schema()
    except RuntimeError:
        return None


# Kernels


def has_kernel(name: str, *keys: str) -> bool:
    return torch._C._dispatch_has_kernel(name) and any(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys
    )


def is_fallthrough(name: str, key: str) -> bool:
    parsed = torch._C._dispatch_key_parse(key)
    return torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, parsed)


def is_from_python(name: str, key: str) -> bool:
    """Whether anyone but `override` has registered a Python function under `key`."""
    return f"{name.replace('::', '/')}/{key}" in torch.library._impls


def override(name: str, key: str, kernel: Callable[..., Any]) -> Library:
    """For overrides.py. `kernel` stays for as long as the library that is returned."""
    library: Any = Library(name.partition("::")[0], "IMPL")
    # `Library.impl` would keep a record, by which PyTorch refuses another kernel from Python.
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.m.impl(name, key, kernel, True)
    return library


def destroy(library: Library) -> None:
    library._destroy()


_PYTHON_KERNELS: dict[tuple[str, str], Callable[..., Any]] = {}


@functools.cache
def remember_python_kernels() -> None:
    """Keep each kernel that is registered from Python from now on, for `original`.

    PyTorch's own handle for such a kernel will not do. While a graph is traced, it calls whichever
    Python function was registered last, which would be the one in front.
    """
    register = Library.impl

    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        register(library, op_name, fn, dispatch_key, **options)
        name = op_name if isinstance(op_name, str) else op_name.name()
        key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
        _PYTHON_KERNELS[f"{library.ns}::{name.rpartition('::')[2]}", key] = (
            fn if options.get("with_keyset") else lambda _, /, *args, **kw: fn(*args, **kw)
        )

    Library.impl = impl  # type: ignore[method-assign, assignment]


def original(name: str, key: str) -> Callable[..., Any]:
    """Return the kernel under `key`, as a function of a set of dispatch keys and the arguments."""
    if kernel := _PYTHON_KERNELS.get((name, key)):
        return kernel
    handle = kernel_handle(name, key)
    # With no mode on, the handle calls its own function.
    return _disable_current_modes()(handle) if is_from_python(name, key) else handle


def kernel_handle(name: str, key: str) -> Callable[..., Any]:
    # A kernel for any device is what serves a device that nobody writes one for.
    asked = "Lazy" if key.startswith("Composite") else "AutogradLazy" if key == "Autograd" else key
    return torch.library.get_kernel(overload(name), asked).call_boxed


# Tensors


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def has_storage(t: Tensor) -> bool:
    return torch._C._has_storage(t)


def address_in_cpp(t: Tensor) -> int:
    """The address of the tensor's `TensorImpl`."""
    return t._cdata


def relabelled(t: Tensor, device: torch.device) -> Tensor:
    """Return a flat CPU tensor's memory as that of `device`: the CPU, or an emulated GPU."""
    if device.type == "cpu":
        return t
    storage: Any = torch._C._construct_storage_from_data_pointer(t.data_ptr(), device, t.nbytes)
    storage.owner = t
    with _disable_current_modes():
        return torch.empty(0, dtype=t.dtype, device=device).set_(storage)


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
        devices = {t.device.type for t in tensors_in((args, kwargs))}
        if not devices or devices - {"cpu", "cuda"}:
            return func(*args, **kwargs)
        key = torch.DispatchKey.CUDA if "cuda" in devices else torch.DispatchKey.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


class Onlooker(TorchDispatchMode):
    """Tells `see(op, args, kwargs, result)` of each custom operator that has returned."""

    def __init__(self, see: Callable[..., object]) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace not in ("aten", "prim", "prims", "profiler"):
            self.see(func, args, kwargs or {}, result)
        return result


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


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, for a program that may never import the compiler."""
    disabled = torch._disable_dynamo(function)
    return lambda *args: (disabled if "torch._dynamo" in sys.modules else function)(*args)


@contextmanager
def compiler_settings(inductor: bool = False) -> Iterator[None]:
    import torch._dynamo
    import torch._functorch.config

    with ExitStack() as stack:
        captures = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
        stack.enter_context(torch._dynamo.config.patch({**captures, "suppress_errors": False}))
        # The caches do not notice that a backward or a fake kernel was edited.
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        # A backward that reuses the memory of saved tensors refuses `retain_graph`.
        stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
        if inductor:
            import torch._inductor.config as config

            stack.enter_context(config.patch(fx_graph_cache=False, fallback_random=True))
        yield


def keep_symbolic(t: Tensor, dim: int) -> None:
    """Have the next compilation try to serve every size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(t, dim)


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


def with_graphs_shown(function: Callable[..., Any], show: Callable[[Any], None]) -> Any:
    """Return `function`, traced as for a compiler. `show` gets its graph, and its backward's."""
    from functorch.compile import aot_function, make_boxed_func

    def compiler(graph: torch.fx.GraphModule, example_inputs: Any) -> Any:
        show(graph.graph)
        return make_boxed_func(graph)

    return aot_function(function, compiler)


# Triton kernels in a graph


def triton_launch(node: Any) -> tuple[Any, dict[str, Any], list[str]] | None:
    """For a node that is a launch: its kernel, its arguments, and the names of those it writes."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    if "kernel_idx" not in (launch := node.kwargs):
        return None
    traced = torch.fx.node.map_arg(launch["kwargs"], lambda argument: argument.meta["val"])
    constants = kernel_side_table.get_constant_args(launch["constant_args_idx"])
    kernel = kernel_side_table.get_kernel(launch["kernel_idx"])
    return kernel, {**traced, **constants}, sorted(launch["tensors_to_clone"])
