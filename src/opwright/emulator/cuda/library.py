"""Loads a linked library, once."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from opwright import internals
from opwright.emulator.cuda import linking, reports, runtime
from opwright.emulator.cuda.units import Object
from opwright.emulator.faults import BuildError


@dataclass(frozen=True)
class Library:
    path: Path
    suffix: str  # of the private namespaces that it has registered its operators in
    module_name: str | None
    on_cpu: bool  # it was built to take CPU tensors for the GPU's

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return runtime.call(function, args, kwargs, self.on_cpu)

    @functools.cached_property
    def operators(self) -> list[str]:
        """Their names in the private namespaces."""
        return [name for name in internals.operator_names() if f"{self.suffix}::" in name]

    @functools.cached_property
    def module(self) -> ModuleType:
        if self.module_name is None:
            raise BuildError(
                "The sources define no Python module. Add PYBIND11_MODULE or name the `functions`, "
                "or pass is_python_module=False if they register operators."
            )
        # pybind11 remembers a module by its name, so edited source needs another.
        name = f"opwright{self.suffix}.{self.module_name}"
        loader = importlib.machinery.ExtensionFileLoader(name, str(self.path))
        spec = importlib.machinery.ModuleSpec(name, loader, origin=str(self.path))
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        _wrap_functions(module, self.call)
        return module


def _wrap_functions(owner: ModuleType | type, call: Callable[..., Any]) -> None:
    for name, value in list(vars(owner).items()):
        if inspect.isbuiltin(value):
            setattr(owner, name, functools.wraps(value)(functools.partial(call, value)))
        elif type(value).__name__ == "instancemethod" and (name[0] != "_" or name == "__call__"):
            setattr(owner, name, _method(functools.partial(call, value)))
        elif isinstance(value, ModuleType | type) and not name.startswith("__"):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if isinstance(owner, ModuleType) and home.startswith(owner.__name__):
                _wrap_functions(value, call)


def _method(function: Callable[..., Any]) -> object:
    return lambda *args, **kwargs: function(*args, **kwargs)


_LOADED: dict[Path, Library | str] = {}  # or why not, since a library registers only once
_LOCK = threading.Lock()


def load(objects: Sequence[Object], root: Path, on_cpu: bool, flags: Sequence[str] = ()) -> Library:
    # Of two copies of an inline function the linker keeps the first, which must have the checks.
    in_order = sorted(objects, key=lambda each: not each.is_cuda)
    path = linking.link([each.path for each in in_order], flags)
    reports.SOURCES[str(path)] = root, objects
    with _LOCK:
        if path not in _LOADED:
            module = next((each.module for each in objects if each.module), None)
            _LOADED[path] = _open(path, module, on_cpu)
    if isinstance(loaded := _LOADED[path], str):
        raise BuildError(loaded)
    return loaded


def _open(path: Path, module: str | None, on_cpu: bool) -> Library | str:
    native, _ = runtime.library()
    try:
        ctypes.CDLL(str(path), os.RTLD_NOW)
    except OSError as error:
        symbol = str(error).partition("undefined symbol: ")[2]
        if not symbol:
            raise
        name = subprocess.run(["c++filt", symbol], capture_output=True, text=True).stdout.strip()
        raise BuildError(
            f"{name} is declared, but no source defines it. If it is yours, compare the "
            "declaration with the definition. If it is from a CUDA library, it is not emulated."
        ) from None
    suffix = f"__emulated_{path.name.partition('_')[0]}"
    if problem := native.opwright_register(suffix.encode()):
        return f"The operators cannot be registered: {problem.decode()}"
    return Library(path, suffix, module, on_cpu)
