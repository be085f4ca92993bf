"""Compiles and links. Each product is named after all that went into it, and is made only once."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock  # which torch depends on

from opwright.emulator.cuda import architecture, nvcc, unchanged
from opwright.emulator.cuda.flags import AS_CUDA, COMMON, MACOS, NO_HALF_OPERATORS, for_compiling
from opwright.emulator.cuda.headers import HEADERS
from opwright.emulator.cuda.rewrite import REFUSAL, feature_of, rewrite, stretches, unsupported
from opwright.emulator.faults import BuildError

HERE, TORCH = Path(__file__).resolve().parent, Path(torch.__file__).resolve().parent
# Taken at import, since it is the code in memory that rewrites a source.
_EMULATOR = unchanged.stamps(sorted([*HERE.glob("*.py"), *HERE.glob("include/**/*")]))
# A source with an error is not compiled again, but a full disk or a killed compiler may pass.
_ABOUT_THE_SOURCE = re.compile(r":\d+:\d+: error: |: the emulator does not support ")
_REJECTED: dict[Path, str] = {}


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...] = ()  # for the preprocessor
    on_cpu: bool = True  # make it take CPU tensors for the GPU's


@dataclass(frozen=True)
class Object:
    path: Path
    files: frozenset[str]  # the user's, named from the root where they lie below it
    is_cuda: bool
    module: str | None  # the Python module that it defines


def compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    if not shutil.which(command[0]):
        raise BuildError(f"no C++ compiler: {command[0]!r} was not found. Install g++, or set CXX.")
    return subprocess.run([*command, "--version"], capture_output=True, text=True).stdout


def _in_cache(name: str, ingredients: object) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default, "opwright_emulator").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    key = ascii((_version(compiler()), COMMON, str(TORCH), torch.__version__, ingredients))
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}_{name}"


def _cached(name: str, ingredients: object, make: Callable[[Path], object]) -> Path:
    product = _in_cache(name, ingredients)
    folder = product.parent
    if product in _REJECTED:
        raise BuildError(_REJECTED[product])
    if not product.exists():
        # The system frees the lock of a process that dies, and nobody sees half of a file.
        with FileLock(f"{product}.lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not product.exists():
                try:
                    make(Path(scratch, product.name))
                except BuildError as error:
                    if _ABOUT_THE_SOURCE.search(str(error)):
                        _REJECTED[product] = str(error)
                    raise
                Path(scratch, product.name).replace(product)
    return product


def _run(*arguments: object, folder: Path | None = None) -> str:
    result = subprocess.run(
        [*compiler(), *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
    )
    if result.returncode == 0:
        return result.stdout.decode(errors="surrogateescape")
    report = result.stderr.decode(errors="replace")
    if refused := re.search(REFUSAL + "([0-9a-f]+)", report):
        raise BuildError(bytes.fromhex(refused[1]).decode())
    missing = re.search(r"^(.+?:\d+):\d+: fatal error: '?(\w+)/", report, re.MULTILINE)
    if missing and (feature := feature_of(missing[2])):
        raise unsupported(missing[1], feature)
    lines = [line[:400] for line in report.splitlines()]
    if re.search(r"error: .*(not declared|undeclared|No such file|not found|no member)", report):
        lines.insert(0, "(If nvcc accepts it, the missing name is a part of CUDA not emulated.)")
    raise BuildError("\n".join(["The source does not compile for the emulator.", *lines[:40]]))


def folder_of(name: str, files: dict[str, str]) -> Path:
    """A folder in the cache that holds these texts."""

    def write(folder: Path) -> None:
        folder.mkdir()
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(text.encode())

    return _cached(name, files, write)


def _includes(ours: bool = True) -> list[str]:
    folders = [HERE / "include", folder_of("include", HEADERS)] if ours else []
    folders += [TORCH / "include", TORCH / "include/torch/csrc/api/include"]
    folders += [Path(sysconfig.get_path("include"))]
    return [flag for folder in folders for flag in ("-isystem", str(folder))]


def _libraries(*names: str) -> list[str]:
    return [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", *(f"-l{name}" for name in names)]


def _own_library(name: str, sources: list[Path], optimisation: str) -> Path:
    units = [source for source in sources if source.suffix == ".cpp"]

    def make(product: Path) -> None:
        own = f"-Wl,-install_name,@rpath/{product.name}" if MACOS else f"-Wl,-soname,{product.name}"
        _run(*options, *_includes(), "-shared", own, *units, *libraries, "-o", product)

    options = [*COMMON, optimisation, "-DNDEBUG"]  # without which some of torch's classes differ
    libraries = [*_libraries("c10", "torch_cpu"), "-ldl", "-pthread"]
    return _cached(name, [options, *(source.read_bytes() for source in sources)], make)


@functools.cache
def runtime() -> Path:
    """The library of runtime/. A process has one, which all kernels share."""
    sources = sorted([*HERE.glob("runtime/*"), HERE / "include/opwright/runtime.h"])
    return _own_library("runtime.so", sources, "-O2")


def device() -> Path:
    """The library that gives PyTorch the GPUs of `opwright emulate`."""
    return _own_library("device.so", sorted(HERE.parent.glob("device/*.[ch]*")), "-O1")


def _compile(source: Source, root: Path) -> Object:
    is_cuda = source.path.suffix == ".cu"
    if not source.path.is_file():
        raise FileNotFoundError(f"there is no source file {source.path}")
    first = "cuda_runtime.h" if is_cuda else "opwright/tensors.h"
    flags = [
        *COMMON,
        *_includes(),
        "-D__OPWRIGHT_EMULATOR__",
        *(AS_CUDA + NO_HALF_OPERATORS) * is_cuda,
    ]
    flags += [f"-D__opwright_on_cpu={source.on_cpu:d}"]
    flags += ["-include", first, *source.flags, "-E", "-x", "c++", str(source.path)]
    # The compiler looks for the file of an `-include` in the current folder first.
    forced = [name for flag, name in itertools.pairwise(flags) if flag == "-include"]
    nearby = [os.path.abspath(name) for name in forced if os.path.exists(name)]
    paths = [os.environ.get(name) for name in ("CPATH", "CPLUS_INCLUDE_PATH")]
    judge = nvcc.find() if is_cuda and not source.on_cpu else None
    note = _in_cache("note.json", (compiler(), flags, root, nearby, paths, judge, _EMULATOR))
    if (known := unchanged.recall(note)) and Path(known[0]).exists():
        return Object(Path(known[0]), frozenset(known[1]), is_cuda, known[2])

    began, text = time.time_ns(), _run(*flags)
    read = _files_in(text)
    own = [Path(file) for file, is_users in read.items() if is_users and os.path.isfile(file)]
    if is_cuda and any(b"__CUDA_ARCH__" in path.read_bytes() for path in own):
        with contextlib.suppress(SyntaxError):  # the compiler will name a lost bracket
            for_host = _run(*flags, "-U__CUDA_ARCH__")
            text, read = architecture.merged(text, for_host), _files_in(for_host) | read
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(_ask_nvcc, judge, source, text)
        result = _compile_text(text, source, root)
        try:
            verdict.result()
        except subprocess.CalledProcessError as error:
            reason = error.stderr.strip().partition("\n")[0]
            warnings.warn(f"nvcc could not check {source.path}: {reason}", stacklevel=1)
            return result  # with no note, so that the next run asks again
    searched = [flag[2:] for flag in source.flags if flag.startswith("-I")]
    known = [str(result.path), sorted(result.files), result.module]
    # With these set, there may be folders that no flag names.
    lasts = not any(paths) and len(compiler()) == 1
    unchanged.remember(note, known, began, read, searched, lasts)
    return result


def _files_in(text: str) -> dict[str, bool]:
    """The files that the preprocessor has read, each with whether it is the user's."""
    return {part.file: part.is_users for part in stretches(text) if part.file[:1] != "<"}


def _ask_nvcc(judge: str | None, source: Source, text: str) -> None:
    def ask(verdict: Path) -> None:
        arguments = [*_includes(ours=False), *NO_HALF_OPERATORS, *source.flags, str(source.path)]
        verdict.write_text(nvcc.objections(str(judge), arguments))

    if judge and (objections := _cached("nvcc.txt", (judge, text), ask).read_text()):
        raise BuildError(f"nvcc refuses the source.\n{objections}")


def _compile_text(text: str, source: Source, root: Path) -> Object:
    """Compile what the preprocessor has made of `source`."""
    is_cuda = source.path.suffix == ".cu"
    # Without the root's name in it, a copy of the project shares the cache.
    escaped = f"{root}/".replace("\\", "\\\\").replace('"', '\\"')
    text, files = rewrite(text.replace(f'"{escaped}', '"'), is_cuda, source.on_cpu)

    is_clang = "clang" in _version(compiler())
    options = for_compiling(is_cuda, is_clang)

    def make(product: Path) -> None:
        unit = product.with_suffix(".ii")
        unit.write_bytes(text.encode(errors="surrogateescape"))
        command = [*COMMON, *options, f"-fdebug-prefix-map={root}=."]
        if is_cuda and is_clang:
            as_written = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
            code = _run(*command, *as_written, unit, "-o", "-", folder=root)
            unit = product.with_suffix(".ll")
            unit.write_text(_check_copies(code))
        _run(*command, "-c", unit, "-o", product, folder=root)

    module = re.search(r"PyInit_(\w+)\s*\((void)?\)\s*\{", text)
    path = _cached(f"{source.path.stem}.o", (options, text), make)
    return Object(path, frozenset(files), is_cuda, module and module[1])


def _check_copies(code: str) -> str:
    """Clang checks no alignment where it copies a struct, such as a float4. Add that to its IR."""

    def check(copy: re.Match[str]) -> str:
        pointers = re.findall(r"ptr align (\d+) (%[\w.]+)", copy[0])
        call = "  call void @opwright_check_alignment(ptr {}, i64 {}){}\n"
        return "".join(call.format(p, n, copy[1]) for n, p in pointers if n != "1") + copy[0]

    code = re.sub(r"  call void @llvm.memcpy.p0.p0.*\)(, !dbg !\d+)", check, code)
    return code + "\ndeclare void @opwright_check_alignment(ptr nocapture readnone, i64) nounwind\n"


def compile_all(sources: Sequence[Source], root: Path) -> list["Future[Object]"]:
    """Compile side by side. Each result holds an object, or the error."""
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        futures = [pool.submit(_compile, source, root) for source in sources]
        pool.submit(runtime).result()
    return futures


def link(objects: Iterable[Object], flags: Sequence[str] = ()) -> Path:
    # Of two copies of an inline function the linker keeps the first, which must have the checks.
    paths = [each.path for each in sorted(objects, key=lambda each: not each.is_cuda)]
    options = [runtime(), f"-Wl,-rpath,{runtime().parent}", *flags]
    options += _libraries("c10", "torch_cpu", "torch", "torch_python")
    if MACOS:
        options += ["-undefined", "dynamic_lookup"]
    else:
        options += ["-Wl,-Bsymbolic,--wrap=memcpy,--wrap=memmove,--wrap=memset"]
    return _cached(
        "kernels.so", (paths, options), lambda out: _run("-shared", *paths, *options, "-o", out)
    )
