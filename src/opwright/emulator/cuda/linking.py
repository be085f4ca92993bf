"""Builds the emulator's own libraries, and links the user's objects with them."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from opwright.emulator.cuda import cache, compiler
from opwright.emulator.cuda.compiler import HERE
from opwright.emulator.cuda.flags import COMMON, MACOS
from opwright.emulator.cuda.headers import TORCH


def _libraries(*names: str) -> list[str]:
    return [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", *(f"-l{name}" for name in names)]


def _own_library(name: str, sources: list[Path], optimisation: str) -> Path:
    units = [source for source in sources if source.suffix == ".cpp"]

    def make(product: Path) -> None:
        own = f"-Wl,-install_name,@rpath/{product.name}" if MACOS else f"-Wl,-soname,{product.name}"
        compiler.run(*options, *includes, "-shared", own, *units, *libraries, "-o", product)

    options = [*COMMON, optimisation, "-DNDEBUG"]  # without which some of torch's classes differ
    includes = [*compiler.includes(ours=False), "-isystem", HERE / "include"]
    libraries = [*_libraries("c10", "torch_cpu"), "-ldl", "-pthread"]
    return cache.get(compiler.product(name, [options, *map(Path.read_bytes, sources)]), make)


@functools.cache
def runtime() -> Path:
    """The library of runtime/. A process has one, which all kernels share."""
    sources = sorted([*HERE.glob("runtime/*"), HERE / "include/opwright/runtime.h"])
    return _own_library("runtime.so", sources, "-O2")


def device() -> Path:
    """The library that gives PyTorch the GPUs of `opwright emulate`."""
    return _own_library("device.so", sorted(HERE.parent.glob("device/*.[ch]*")), "-O1")


def link(objects: Iterable[Path], flags: Sequence[str] = ()) -> Path:
    options = [*objects, runtime(), f"-Wl,-rpath,{runtime().parent}", *flags]
    options += _libraries("c10", "torch_cpu", "torch", "torch_python")
    if MACOS:
        options += ["-undefined", "dynamic_lookup"]
    else:
        options += ["-Wl,-Bsymbolic,--wrap=memcpy,--wrap=memmove,--wrap=memset"]
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-L")]
    names = [f"lib{flag[2:]}.a" for flag in flags if flag.startswith("-l")]
    static = [*map(Path, flags), *(folder / name for folder in folders for name in names)]
    archives = [
        path.read_bytes() for path in static if path.suffix in (".a", ".o") and path.exists()
    ]
    product = compiler.product("kernels.so", (options, archives))
    return cache.get(product, lambda out: compiler.run("-shared", *options, "-o", out))
