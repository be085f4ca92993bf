"""Acts when a module is imported, so that a program pays only for the modules that it uses."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with this module once it has been imported, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self.name, self.action = name, action
        self.loader: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.name:
            return None
        self.name = ""  # so that the other finders answer
        if (spec := importlib.util.find_spec(name)) and spec.loader:
            self.loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        self.name = name  # the caller may only be asking whether the module exists
        return spec

    def create_module(self, spec: Any) -> Any:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        self.name = ""
        module.__loader__ = module.__spec__.loader = self.loader
        module.__loader__.exec_module(module)
        self.action(module)
