"""Runs the CUDA sources on the CPU, for tests. It needs a C++ compiler, but no nvcc or GPU.

Each `.cu` file is compiled unchanged, launcher included, with `cuda/platform.cuh` from this folder
in place of the real one. It shows wrong indexing, tails, alignment, dtypes and missing barriers.
It cannot show what nvcc makes of the code, streams, device guards, races between blocks, or speed.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
NAMESPACE = "extension_cpp"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
# After each emulated call, each of these gets the operator's name, its args, its kwargs and its
# result, and returns the result. That is how a tool learns which kernels ran here.
OBSERVERS: list[Callable[..., Any]] = []


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


# [emulate]
@contextlib.contextmanager
def emulate(reverse: bool = False, csrc: Path = CSRC) -> Iterator[Counter[str]]:
    """Inside the block, the operators run their CUDA kernels on CPU tensors.

    `reverse` runs blocks, warps and lanes last to first. Yields the number of calls of each kernel.
    """
    calls: Counter[str] = Counter()

    def run(source: Path, name: str, *args: Any, **kwargs: Any) -> Any:
        calls[name] += 1
        result = overload(_load(source), name)(*args, **kwargs)
        for observe in OBSERVERS:
            result = observe(name, args, kwargs, result)
        return result

    # The real CPU kernels come back when this library is destroyed.
    library = torch.library.Library(NAMESPACE, "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for source in sorted(Path(csrc, "cuda").glob("*.cu")):
                for name in operators(source):
                    library.impl(name, functools.partial(run, source, name), "CPU")
        with mock.patch.dict(os.environ, CUDA_EMULATOR_ORDER="reverse" if reverse else "forward"):
            yield calls
    finally:
        library._destroy()
    # [/emulate]


def sanitizer_environment() -> dict[str, str]:
    """The variables under which a new process emulates with ASan and UBSan; none without them."""
    if sys.platform != "linux":
        return {}
    # Each compiler has its own ASan, and Clang's has had two names.
    is_clang = "clang" in subprocess.check_output([*compiler(), "--version"], text=True)
    clangs = ["libclang_rt.asan.so", f"libclang_rt.asan-{platform.machine()}.so"]
    runtimes = [
        subprocess.check_output([*compiler(), f"-print-file-name={name}"], text=True).strip()
        # ASan must find the C++ runtime at start-up.
        for name in (*(clangs if is_clang else ["libasan.so"]), "libstdc++.so")
    ]
    runtimes = list(filter(os.path.isabs, runtimes))
    if len(runtimes) < 2:
        return {}
    return {
        "CUDA_EMULATOR_SANITIZE": "1",
        "LD_PRELOAD": ":".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0",
    }


def operators(source: Path) -> list[str]:
    """The names of the operators that a `.cu` file registers, such as `add` and `add.out`."""
    return re.findall(r'\.impl\(\s*"([\w.]+)"', source.read_text())


def overload(namespace: Any, name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(namespace, packet), variant or "default")


@functools.cache
def _load(source: Path) -> Any:
    """Compile and load one `.cu` file, and return the `torch.ops` namespace of its kernels."""
    library = build(source, sanitize=os.environ.get("CUDA_EMULATOR_SANITIZE") == "1")
    if str(library) not in torch.ops.loaded_libraries:
        for name in operators(source):
            schema = str(overload(getattr(torch.ops, NAMESPACE), name)._schema)
            torch.library.define(f"{library.stem}::{name}", schema[schema.index("(") :])
        torch.ops.load_library(str(library))
    return getattr(torch.ops, library.stem)


def build(source: Path, sanitize: bool = False) -> Path:
    """Compile one `.cu` file with the host compiler, unless the cache has this very code."""
    csrc, torch_home = source.parents[1], Path(torch.__file__).parent
    flags = ["-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += ["-DTORCH_TARGET_VERSION=0x020a000000000000", *(SANITIZE if sanitize else [])]
    flags += [f"-I{torch_home / 'include'}"]
    if sys.platform == "darwin":  # before any header, or ucontext_t has no room for the registers
        flags += ["-D_XOPEN_SOURCE=700", "-D_DARWIN_C_SOURCE", "-Wno-deprecated-declarations"]
    includes = [f"-I{HERE}", f"-I{csrc}"]

    # The preprocessor's output holds all of the code, whichever headers it came from.
    code = _compile(source, *flags, *includes, "-E", "-P")
    digest = hashlib.sha256(repr((compiler(), flags, code)).encode()).hexdigest()[:16]
    library = _cache() / f"emulated_{source.stem}_{digest}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            partial = Path(folder, library.name)
            link = [f"-L{torch_home / 'lib'}", "-ltorch_cpu", "-o", str(partial)]
            _compile(source, *flags, *includes, f"-DEMULATED_NAMESPACE={library.stem}", *link)
            partial.replace(library)
    return library


def _cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default, "cuda_emulator").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _compile(source: Path, *flags: str) -> str:
    # A __FILE__ without the folder lets a copy of the project share the cache.
    maps = [f"-fmacro-prefix-map={folder}/=" for folder in (source.parents[1], HERE)]
    command = [*compiler(), "-x", "c++", str(source), *maps, *flags]
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode != 0:
        errors = [line for line in result.stderr.splitlines() if "error" in line] or [result.stderr]
        raise RuntimeError(
            f"The CUDA emulator cannot compile {source.name}. If nvcc can, the file uses a CUDA "
            "feature that is not emulated, such as <<<...>>> (call launch()), dynamic shared "
            "memory, inline PTX or a CUDA library. What is emulated is defined in "
            "tests/emulator/cuda/platform.cuh; add to it, or test this kernel on a GPU.\n"
            + "\n".join(errors[:5])
        )
    return result.stdout
