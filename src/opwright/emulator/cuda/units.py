"""Turns one source file into an object, in two steps: it is preprocessed, and then compiled."""

import contextlib
import itertools
import os
import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from opwright.emulator.cuda import architecture, cache, compiler, nvcc, prelude, unchanged
from opwright.emulator.cuda.compiler import HERE
from opwright.emulator.cuda.flags import AS_CUDA, COMMON, NO_HALF_OPERATORS, for_compiling
from opwright.emulator.cuda.given_flags import RELOCATABLE
from opwright.emulator.cuda.rewrite import rewrite, stretches
from opwright.emulator.faults import BuildError

# Taken at import, since it is the code in memory that rewrites a source.
_EMULATOR = unchanged.stamps(sorted([*HERE.glob("**/*.py"), *HERE.glob("include/**/*")]))
# A source with an error is not compiled again, but a full disk or a killed compiler may pass.
_ABOUT_THE_SOURCE = re.compile(r":\d+:\d+: error: |: the emulator does not support ")
_ONLY_CHANGES_MEANING = re.compile(
    r"\A(?s:(?!.*error: (?![^\n]*changes meaning)).*changes meaning)"
)
_REJECTED: dict[Path, str] = {}


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...] = ()  # for the preprocessor
    on_cpu: bool = True  # make it take CPU tensors for the GPU's
    instances: tuple[str, ...] | None = None  # for load_kernels: these and its plain kernels

    @property
    def macros(self) -> list[str]:
        """Those that torch's build gives CUDA. A bare kernel is built as plain nvcc would."""
        return NO_HALF_OPERATORS * (self.instances is None)

    @property
    def nvcc_flags(self) -> list[str]:
        return [*compiler.includes(ours=False), *self.macros, *self.flags]


@dataclass(frozen=True)
class Object:
    source: Source
    path: Path
    files: frozenset[str]  # the user's, named from the root where they lie below it
    is_cuda: bool
    module: str | None  # the Python module that it defines


class Unit:
    """A source in a project whose files are named from `root`. `known` is its object, if that
    needs no compiler."""

    def __init__(self, source: Source, root: Path) -> None:
        if not source.path.is_file():
            raise FileNotFoundError(f"there is no source file {source.path}")
        self.source, self._root = source, root
        self._is_cuda = source.path.suffix in (".cu", ".cuh")
        self._first = "cuda_runtime.h" if self._is_cuda else "opwright/tensors.h"
        self._ours = [*COMMON, *compiler.includes(), "-D__OPWRIGHT_EMULATOR__"]
        self._ours += (AS_CUDA + source.macros) * self._is_cuda
        self._judge = nvcc.find() if self._is_cuda and not source.on_cpu else None
        self.prelude: prelude.Prelude | None = None
        self._original = self._text = ""  # preprocessed, and then rewritten

        paths = [os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH")]
        folders = [flag[2:] for flag in (*source.flags, *compiler.command()) if flag[:2] == "-I"]
        folders += filter(None, os.pathsep.join(paths).split(os.pathsep))
        self._searched = list(map(os.path.abspath, folders))
        # The compiler looks for the file of an `-include` in the current folder first.
        forced = [name for flag, name in itertools.pairwise(source.flags) if flag == "-include"]
        nearby = [os.path.abspath(name) for name in (self._first, *forced) if os.path.exists(name)]
        facts = source, root, self._ours, self._searched, nearby, self._judge, _EMULATOR
        self._note = compiler.product("note.json", facts)
        self.known: Object | None = None
        if (known := unchanged.recall(self._note)) and cache.use(Path(known[0])):
            self.known = Object(
                source, Path(known[0]), frozenset(known[1]), self._is_cuda, known[2]
            )

    def preprocess(self) -> None:
        """This takes a second or two, and finds missing headers and what is not emulated."""
        path = self.source.path
        self.prelude = prelude.find(path, self._first, self._ours, self.source.flags, self._is_cuda)
        if self.prelude and cache.use(self.prelude.folder):
            with contextlib.suppress(BuildError):
                return self._preprocess(self.prelude.flags)
        self._preprocess([])

    def compile(self) -> Object:
        with ThreadPoolExecutor(1) as pool:
            verdict = pool.submit(self._ask_nvcc, self._original)
            result = self._compile_with_prelude() or self._compile()
            if excuse := verdict.result():  # no note is made, so that the next run asks again
                warnings.warn(f"nvcc could not check {self.source.path}: {excuse}", stacklevel=1)
                return result
        known = [str(result.path), sorted(result.files), result.module]
        unchanged.remember(self._note, known, self._began, self._read, self._searched)
        self._original = self._text = ""  # a large project would fill the memory
        return result

    def _ask_nvcc(self, text: str) -> str:
        source = self.source
        return nvcc.check(self._judge, source.nvcc_flags, source.path, text) if self._judge else ""

    def _preprocess(self, prelude_flags: list[str]) -> None:
        self._has_prelude, self._began = bool(prelude_flags), time.time_ns()
        flags = [*self._ours, *prelude_flags, "-include", self._first, *self.source.flags]
        flags += ["-include", "opwright/bare.h"] * (self.source.instances is not None)
        flags += ["-E", "-x", "c++", str(self.source.path)]
        self._read = read = _files_in(text := compiler.run(*flags))
        own = [Path(file) for file, is_users in read.items() if is_users and os.path.isfile(file)]
        if self._is_cuda and any(b"__CUDA_ARCH__" in path.read_bytes() for path in own):
            with contextlib.suppress(SyntaxError):  # the compiler will name a lost bracket
                for_host = compiler.run(*flags, "-U__CUDA_ARCH__")
                text, self._read = architecture.merged(text, for_host), _files_in(for_host) | read
        # Without the root's name in it, a copy of the project shares the cache.
        escaped = f"{self._root}/".replace("\\", "\\\\").replace('"', '\\"')
        self._original = text.replace(f'"{escaped}', '"')
        on_cpu, is_relocatable = self.source.on_cpu, RELOCATABLE in self.source.flags
        settings = self._is_cuda, on_cpu, is_relocatable, self.source.instances
        text, self._files = rewrite(self._original, *settings)
        self._text = f"{text}\n[[gnu::weak]] extern const bool opwright_on_cpu = {on_cpu:d};\n"

    def _compile_with_prelude(self) -> Object | None:
        """If that fails, the cause may be the order of the headers, or a disk with no room."""
        if not self.prelude:
            return None
        try:
            if not self._has_prelude:
                self.prelude.make()
                self._preprocess(self.prelude.flags)
            return self._compile()
        except BuildError:
            self._preprocess([])
            return None

    def _compile(self) -> Object:
        is_clang, text, root = compiler.is_clang(), self._text, self._root
        options = for_compiling(self._is_cuda, is_clang)

        def make(product: Path) -> None:
            unit = product.with_suffix(".ii")
            unit.write_bytes(text.encode(errors="surrogateescape"))
            command = [*COMMON, *options, f"-fdebug-prefix-map={root}=."]
            if self._is_cuda and is_clang:
                as_written = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
                code = compiler.run(*command, *as_written, unit, "-o", "-", folder=root)
                unit = product.with_suffix(".ll")
                unit.write_text(_check_copies(code))
            try:
                compiler.run(*command, "-c", unit, "-o", product, folder=root)
            except BuildError as error:  # nvcc accepts `using Scan = Scan<T>` in a class
                if not (self._is_cuda and _ONLY_CHANGES_MEANING.search(str(error))):
                    raise
                compiler.run(*command, "-fpermissive", "-c", unit, "-o", product, folder=root)

        path = compiler.product(f"{self.source.path.stem}.o", (options, text))
        if path in _REJECTED:
            raise BuildError(_REJECTED[path])
        try:
            cache.get(path, make)
        except BuildError as error:
            if _ABOUT_THE_SOURCE.search(str(error)):
                _REJECTED[path] = str(error)
            raise
        module = re.search(r"PyInit_(\w+)\s*\((void)?\)\s*\{", text)
        return Object(
            self.source, path, frozenset(self._files), self._is_cuda, module and module[1]
        )


def _files_in(text: str) -> dict[str, bool]:
    """The files that the preprocessor has read, each with whether it is the user's."""
    return {part.file: part.is_users for part in stretches(text) if part.file[:1] != "<"}


def _check_copies(code: str) -> str:
    """Clang checks no alignment where it copies a struct, such as a float4. Add that to its IR."""

    def check(copy: re.Match[str]) -> str:
        pointers = re.findall(r"ptr align (\d+) (%[\w.]+)", copy[0])
        call = "  call void @opwright_check_alignment(ptr {}, i64 {}){}\n"
        return "".join(call.format(p, n, copy[1]) for n, p in pointers if n != "1") + copy[0]

    code = re.sub(r"  call void @llvm.memcpy.p0.p0.*\)(, !dbg !\d+)", check, code)
    return code + "\ndeclare void @opwright_check_alignment(ptr nocapture readnone, i64) nounwind\n"
