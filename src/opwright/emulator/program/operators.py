"""Gives a tensor that is said to be on the GPU to an operator's CUDA kernel, and never its CPU one.

The choice is made under the dispatch key BackendSelect, which is the last before a device's kernel.
"""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _pytree as pytree

from opwright.emulator.cuda.operators import is_emulated
from opwright.emulator.program import places
from opwright.emulator.program.patching import Call, Function, replace
from opwright.emulator.program.places import GPU, HOST
from opwright.internals import original, overload, tensors_in

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
# PyTorch's own namespaces: those that it adds when it compiles, and those that it starts with.
_TORCH = {"inductor", "_inductor_test", "quantized_decomposed"}
# For each operator: the libraries that gave it a CPU kernel, each with the one kept for the host.
_overrides: dict[str, list[tuple[Any, Function | None]]] = defaultdict(list)
_is_keeping = False


def pretend() -> None:
    _TORCH.update(namespaces())
    replace(torch.library.Library, "impl", _impl)
    replace(torch._ops._Ops, "load_library", _load_library)
    # A library that is imported as a module is noticed when one of its operators is looked up.
    replace(torch._ops.OpOverloadPacket, "__init__", _look_up)


def namespaces() -> set[str]:
    return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}


@contextlib.contextmanager
def keeping_cpu_kernels() -> Iterator[None]:
    """The emulator puts CUDA kernels in place of CPU kernels. Tensors on the host still need those,
    or a test that compares the two would compare one with itself."""
    global _is_keeping
    _is_keeping = True
    try:
        yield
    finally:
        _is_keeping = False


def _kernel_before(name: str, new: Function) -> Function:
    return original(overload(name), "CPU") if _has_kernel(name, "CPU") else new


def _impl(
    call: Call, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **kw: Any
) -> None:
    key = dispatch_key or library.dispatch_key
    name = op_name if isinstance(op_name, str) else op_name.name()
    name = f"{library.ns}::{name.rpartition('::')[2]}"
    if key == "AutocastCPU" and _is_from_python(name, "AutocastCUDA"):
        return  # there is one autocast, and the rule for CUDA wins
    if key == "CPU":
        _overrides[name].append((library, _kernel_before(name, fn) if _is_keeping else None))
    call.original(library, op_name, fn, dispatch_key, **kw)
    if key == "AutocastCUDA":

        def rule(*args: Any, **kwargs: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
                return fn(*args, **kwargs)

        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            call.original(library, op_name, rule, "AutocastCPU", **kw | {"allow_override": True})
    elif key in ("CPU", "CUDA"):
        _watch(name)


def _load_library(call: Call, *args: Any, **kwargs: Any) -> None:
    call.original(*args, **kwargs)
    for name in torch._C._dispatch_get_all_op_names():
        _watch(name)


def _look_up(call: Call, packet: Any, *args: Any, **kwargs: Any) -> None:
    call.original(packet, *args, **kwargs)
    for variant in packet._overload_names:
        _watch(f"{packet._qualified_op_name}.{variant}".removesuffix("."))


def _watch(name: str) -> None:
    namespace = name.partition("::")[0]
    is_private = "__emulated_" in namespace  # where the emulator loads a library's own operators
    if namespace in _TORCH or is_private or not torch._C._dispatch_has_kernel(name):
        return
    has_devices = _has_kernel(name, "CPU") or _has_kernel(name, "CUDA")
    if has_devices and not _has_kernel(name, "BackendSelect"):
        select = functools.partial(_select, name)
        _library(namespace).impl(name, select, "BackendSelect", with_keyset=True)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def _is_from_python(name: str, key: str) -> bool:
    return f"{name.replace('::', '/')}/{key}" in torch.library._impls


def _select(name: str, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    op, keys = overload(name), keys & _BELOW
    if keys.highestPriorityTypeId() != DispatchKey.CPU:
        return op.redispatch(keys, *args, **kwargs)
    kept = next((kernel for library, kernel in _overrides[name][::-1] if library.m), None)
    tensors, kernel = tensors_in((args, kwargs)), op.redispatch
    place = _place(name, tensors)
    if place is not GPU:
        kernel = kept or kernel
    elif _is_from_python(name, "CUDA") and not is_emulated(name):
        keys = DispatchKeySet(DispatchKey.CUDA)
    elif kept or is_emulated(name):
        pass  # the emulator has the CUDA kernel, or says why it has none
    elif _has_kernel(name, "CUDA") or not _is_from_python(name, "CPU"):
        # A torch without CUDA does not even load a package's CUDA kernels.
        raise NotImplementedError(
            f"{name} got a tensor on the emulated GPU, but has no emulated CUDA kernel, and its "
            "CPU kernel would prove nothing. Pass its CUDA sources: `opwright emulate --csrc DIR "
            "--import PACKAGE ...`. If you meant the CPU kernel, call .cpu() on the arguments."
        )
    elif any(places.known(x) is GPU for x in tensors):
        keys = DispatchKeySet(DispatchKey.CUDA)  # for a kernel for any device, or PyTorch's error
    else:
        place = None  # it has a kernel for the CPU alone, so that is where they probably are
    result = kernel(keys, *args, **kwargs)
    return pytree.tree_map(lambda x: x if places.known(x) else places.mark(x, place), result)


def _place(name: str, tensors: list[torch.Tensor]) -> torch.device | None:
    known = [places.known(x) for x in tensors]
    if GPU in known:
        return GPU
    if None not in known:
        return HOST if tensors else None
    # A tensor from the host tells where the unmarked ones are, unless it is a scalar.
    if _has_kernel(name, "CPU") and any(places.known(x) and x.dim() for x in tensors):
        return HOST
    return places.assumed()
