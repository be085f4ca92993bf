"""Builds a package's extensions, and has Python find them in place of the real ones."""

import functools
import os
import warnings
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opwright.emulator.cuda import library
from opwright.emulator.cuda.build import Build
from opwright.emulator.cuda.given_flags import linker_flags, preprocessor_flags
from opwright.emulator.cuda.operators import Service
from opwright.emulator.cuda.units import Object, Source
from opwright.emulator.faults import BuildError
from opwright.emulator.package.description import Extension, Package


def compile_all(package: Package) -> list[list[Object] | BuildError]:
    """The objects of each extension. One that fails stops the program only if it is imported."""
    builds = [_preprocessed(each, _root_of(package)) for each in package["extensions"]]
    results: list[list[Object] | BuildError] = []
    for build in builds:
        try:
            results.append(build.finish())
        except BuildError as error:
            results.append(error)
    if all(isinstance(result, BuildError) for result in results):
        raise BuildError("\n".join(map(str, results)))
    return results


def _root_of(package: Package) -> Path:
    """The folder from which reports name the sources."""
    is_generated = package["extensions"][0]["sources"][0].startswith(package["generated"])
    return Path(package["generated" if is_generated else "root"])


def _preprocessed(extension: Extension, root: Path) -> Build:
    common = [f"-DTORCH_EXTENSION_NAME={extension['name'].rpartition('.')[2] or '_C'}"]
    common += ["-DTORCH_API_INCLUDE_EXTENSION_H"]
    sources = []
    for path in map(Path, dict.fromkeys(extension["sources"])):
        if not path.is_file():
            raise BuildError(f"{extension['name']} is built from {path}, but there is no such file")
        flags = extension["nvcc"] if path.suffix in (".cu", ".cuh") else extension["cxx"]
        sources.append(Source(path, tuple(preprocessor_flags(common + flags)), on_cpu=False))
    return Build(sources, root)


class _Loader(Loader):
    def __init__(self, built: library.Library | BuildError) -> None:
        self._built = built
        self.origin = None if isinstance(built, BuildError) else str(built.path)

    @functools.cached_property
    def served(self) -> library.Library:
        """As with a real library, its operators appear when it is loaded."""
        if isinstance(self._built, BuildError):
            raise self._built
        Service(on_cpu=False).serve(self._built, with_cpu_kernels=True)
        return self._built

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.served.module if self.served.module_name else None

    def exec_module(self, module: ModuleType) -> None: ...


def install(package: Package) -> None:
    loaders, root = {}, _root_of(package)
    for extension, objects in zip(package["extensions"], compile_all(package), strict=True):
        if isinstance(objects, BuildError):
            warnings.warn(f"{extension['name']} is not emulated. {objects}", stacklevel=1)
            loaders[extension["name"]] = _Loader(objects)
        else:
            built = library.load(objects, root, False, linker_flags(extension["link"]))
            loaders[extension["name"]] = _Loader(built)
    if nameless := loaders.pop("", None):
        _ = nameless.served
    _answer_imports(loaders, package)
    _answer_load_library(loaders)


def _loader_in(loaders: dict[str, _Loader], folder: str, name: str) -> _Loader | None:
    """Some packages look for their library in their own folder, by the last part of its name."""
    ending = f".{Path(folder).name}.{name}"
    return next((each for whole, each in loaders.items() if f".{whole}".endswith(ending)), None)


def _answer_imports(loaders: dict[str, _Loader], package: Package) -> None:
    find = PathFinder.find_spec

    def find_spec(cls: type, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        in_folders = (_loader_in(loaders, folder, name) for folder in path or ())
        if loader := loaders.get(name) or next(filter(None, in_folders), None):
            spec = ModuleSpec(name, loader, origin=loader.origin or name)
            spec.has_location = True
            return spec
        if (folder := package["folders"].get(name)) and Path(folder, "__init__.py").exists():
            return spec_from_file_location(name, Path(folder, "__init__.py"))
        generated = [
            str(each).replace(package["root"], package["generated"], 1) for each in path or ()
        ]
        found = find(name, path, target) or find(name, generated)
        if found or not any(each.startswith(f"{name}.") for each in loaders):
            return found
        return ModuleSpec(name, None, is_package=True)  # one that holds nothing but an extension

    PathFinder.find_spec = classmethod(find_spec)  # type: ignore[method-assign, assignment]


def _answer_load_library(loaders: dict[str, _Loader]) -> None:
    load = torch.ops.load_library

    def load_library(self: Any, path: str | os.PathLike[str]) -> None:
        folder, file = os.path.split(path)
        ours = (each for name, each in loaders.items() if str(path) == (each.origin or name))
        loader = next(ours, None) or _loader_in(loaders, folder, file.partition(".")[0])
        _ = loader.served if loader else load(path)  # type: ignore[no-untyped-call]

    type(torch.ops).load_library = load_library  # type: ignore[method-assign]
