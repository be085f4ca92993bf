"""Keeps the emulated GPU's tensors from code that nvcc has compiled.

Its kernels would fail to launch, and not every package checks for that.
"""

import functools
import inspect
import mmap
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch

from opwright import internals, overrides

_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def install() -> None:
    builtins = set(internals.operator_names())

    def registered() -> set[tuple[str, str]]:
        names = set(internals.operator_names()) - builtins
        return {(name, torch._C._dispatch_dump(name)) for name in names}

    def load(original: Callable[..., Any], path: str, *args: Any) -> Any:
        if not _needs_a_gpu(path):
            return original(*args)
        before, loaded = registered(), original(*args)
        for name, _ in registered() - before:
            for key in _KEYS:
                if internals.has_kernel(name, key) and not internals.is_from_python(name, key):
                    overrides.watch(name, key, functools.partial(_guard, name))
        return loaded

    def exec_module(loader: Any, module: Any) -> None:
        execute(loader, module)
        for name, value in list(vars(module).items()) if _needs_a_gpu(loader.path) else ():
            if inspect.isbuiltin(value):
                guarded = functools.partial(_guard, f"{module.__name__}.{name}", value)
                setattr(module, name, functools.wraps(value)(guarded))

    ops: Any = torch._ops._Ops
    loader: Any = ExtensionFileLoader
    load_library, create, execute = ops.load_library, loader.create_module, loader.exec_module
    ops.load_library = lambda self, path: load(load_library, path, self, path)
    loader.create_module = lambda self, spec: load(create, self.path, self, spec)
    loader.exec_module = exec_module


def _needs_a_gpu(library: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            signs = (b"__cudaRegisterFatBinary", b"libcudart", b"libc10_cuda")
            return data.find(b"libtorch") >= 0 and any(data.find(sign) >= 0 for sign in signs)
    except (OSError, ValueError):
        return False  # the loader will say why


def _guard(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(t.is_cuda for t in internals.tensors_in((args, kwargs))):
        raise NotImplementedError(
            f"{name} got a tensor on the emulated GPU, but was compiled for a real one. Pass its "
            "sources: `opwright emulate --package DIR`, or --csrc DIR with --import or --pybind."
        )
    return function(*args, **kwargs)
