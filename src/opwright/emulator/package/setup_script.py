"""Runs a setup.py as if it had a GPU and nvcc, and writes down what it passes to `setup()`.

This is a process of its own. The script runs in a copy of the project, since it may write files.
"""

import filecmp
import json
import os
import runpy
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opwright.emulator.cuda.given_flags import harmful, preprocessor_flags
from opwright.emulator.package import copying
from opwright.emulator.package.description import Extension, Package
from opwright.emulator.program import setting_up

_NATIVE = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl"}
_NATIVE |= {".def", ".ipp", ".tcc", ""}


def _pretend_a_toolkit(home: Path) -> None:
    setting_up.add_gpus(1)
    import torch

    version = torch.version.cuda = torch.version.cuda or "12.8"
    (home / "bin").mkdir(parents=True)
    answer = f"Cuda compilation tools, release {version}, V{version}.0"
    (home / "bin/nvcc").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (home / "bin/nvcc").chmod(0o755)
    os.environ.update(CUDA_HOME=str(home), PATH=f"{home}/bin{os.pathsep}{os.environ['PATH']}")
    from torch.utils import cpp_extension

    cpp_extension.CUDA_HOME = str(home)  # which is None with a torch that has no CUDA


def _arguments(extension: Any, tool: str) -> list[str]:
    given = extension.extra_compile_args or []
    return [
        shlex.quote(str(flag))
        for flag in (given.get(tool, []) if isinstance(given, dict) else given)
    ]


class _Describer:
    """Turns the paths of the copy into those of the project."""

    def __init__(self, root: Path, top: Path, copy: Path) -> None:
        from opwright.emulator.cuda import cache

        self._root, self._top, self._copy = root, top, copy
        files = [p for p in copy.rglob("*") if p.suffix in {*_NATIVE, ".py"} and p.is_file()]
        files = [path for path in files if path.suffix or path.stat().st_size < 10**6]
        written = [
            path
            for path in files
            if not (twin := root / path.relative_to(copy)).exists() or not filecmp.cmp(path, twin)
        ]
        # A header is found beside the file that includes it, so all are kept if one is new.
        self._has_new_source = any(path.suffix in _NATIVE - {""} for path in written)
        written += [path for path in files if self._has_new_source and path.suffix != ".py"]
        self._kept = cache.folder_of(
            "generated", {str(p.relative_to(copy)): p.read_bytes() for p in written}
        )

    def _original(self, path: Any) -> str:
        whole = Path(os.path.abspath(path))
        return str("/" / whole.relative_to(self._top) if self._top in whole.parents else whole)

    def _source(self, path: Any) -> str:
        name = os.path.relpath(path, self._copy)
        is_kept = self._has_new_source and name[:2] != ".." and (self._kept / name).exists()
        return str(self._kept / name) if is_kept else self._original(path)

    def _flags(self, extension: Any, tool: str) -> Iterator[str]:
        given = _arguments(extension, tool)
        flags = [shlex.quote(f"-I{folder}") for folder in extension.include_dirs]
        for name, *value in extension.define_macros:
            flags.append(shlex.quote(f"-D{name}" + (f"={value[0]}" if value != [None] else "")))
        flags += [f"-U{name}" for name in extension.undef_macros]
        for flag in preprocessor_flags(flags + given):
            if not flag.startswith("-I"):
                yield self._source(flag) if os.path.isfile(flag) else flag
            elif not flag.startswith(f"-I{os.environ['CUDA_HOME']}"):
                yield f"-I{self._source(flag[2:])}"

    def extension(self, given: Any, prefix: str) -> Extension:
        link = [f"-L{self._original(folder)}" for folder in given.library_dirs]
        link = [flag for flag in link if not flag.startswith(f"-L{os.environ['CUDA_HOME']}")]
        link += [f"-Wl,-rpath,{folder[2:]}" for folder in link]
        link += [*map(self._original, given.extra_objects), *(f"-l{n}" for n in given.libraries)]
        return Extension(
            name=prefix + given.name,
            sources=list(map(self._source, given.sources)),
            cxx=[shlex.join(self._flags(given, "cxx"))],
            nvcc=[shlex.join(self._flags(given, "nvcc"))],
            link=[shlex.join(link), *given.extra_link_args],
        )

    def package(self, ext_modules: Any = (), **settings: Any) -> Package:
        given = (settings.get("package_dir") or {}).items()
        folders = {name: self._original(folder) for name, folder in given}
        has_src = any(self._root.glob("src/*/__init__.py"))
        prefix = f"{settings['ext_package']}." if settings.get("ext_package") else ""
        flags = [f for e in ext_modules or () for t in ("cxx", "nvcc") for f in _arguments(e, t)]
        return Package(
            warnings=harmful(flags),
            root=str(self._root),
            generated=str(self._kept),
            extensions=[self.extension(each, prefix) for each in ext_modules or () if each.sources],
            path=[folders.pop("", str(self._root / ("src" * has_src)))],
            folders=folders,
        )


def main(root: Path, scratch: Path) -> None:
    import setuptools  # which also provides distutils

    def setup(**settings: Any) -> None:
        package = _Describer(root, scratch / "copy", copy).package(**settings)
        (scratch / "answer.json").write_text(json.dumps(package))
        sys.exit()

    setuptools.setup = sys.modules["distutils.core"].setup = setup  # type: ignore[attr-defined]
    _pretend_a_toolkit(scratch / "cuda")
    os.chdir(copy := copying.copy_of(root, scratch / "copy"))
    sys.argv = ["setup.py", "build_ext"]
    sys.path.insert(0, str(copy))
    runpy.run_path(str(copy / "setup.py"), run_name="__main__")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
