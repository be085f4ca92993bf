"""`load` and `load_inline`, as in torch.utils.cpp_extension."""

import os
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opwright.emulator.cuda import cache, library
from opwright.emulator.cuda.build import Build
from opwright.emulator.cuda.given_flags import harmful, linker_flags, preprocessor_flags
from opwright.emulator.cuda.operators import Service
from opwright.emulator.cuda.units import Source
from opwright.emulator.faults import BuildError
from opwright.emulator.state import STATE

StrPath = str | os.PathLike[str]


def load(
    name: str,
    sources: StrPath | Sequence[StrPath],
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Build and load source files, as `torch.utils.cpp_extension.load` does, with no nvcc.

    The CUDA kernels take CPU tensors, or CUDA tensors under `opwright emulate`. Of the flags, those
    for the preprocessor are used. Builds are kept in the emulator's cache, whatever
    `build_directory` says.
    """
    if with_sycl or is_standalone:
        raise BuildError("The emulator builds neither SYCL nor a standalone program.")
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not paths:
        raise ValueError("`sources` is empty")
    paths = [Path(path).resolve() for path in paths]
    root = Path(os.path.commonpath([Path(path).parent for path in paths]))
    common = [f"-DTORCH_EXTENSION_NAME={name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    common += [f"-I{shlex.quote(os.fspath(path))}" for path in extra_include_paths or ()]

    on_cpu = not STATE.gpus

    def source(path: Path) -> Source:
        extra = extra_cuda_cflags if path.suffix in (".cu", ".cuh") else extra_cflags
        return Source(path, tuple(preprocessor_flags([*common, *(extra or ())])), on_cpu)

    for warning in harmful([*(extra_cflags or ()), *(extra_cuda_cflags or ())]):
        warnings.warn(warning, stacklevel=2)
    objects = Build([source(Path(path)) for path in paths], root).finish()
    loaded = library.load(objects, root, on_cpu, linker_flags(extra_ldflags or ()))
    Service(on_cpu).serve(loaded, with_cpu_kernels=True)
    if verbose:
        print(f"Loaded {name} from {loaded.path}. Its CUDA kernels are emulated on the CPU.")
    return loaded.module if is_python_module else str(loaded.path)


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    sycl_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | dict[str, str] | None = None,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
) -> Any:
    """Build and load source strings, as `torch.utils.cpp_extension.load_inline` does, with no nvcc.

    The CUDA kernels take CPU tensors, or CUDA tensors under `opwright emulate`. Reports call the
    strings `main.cpp` and `cuda.cu`, and count lines from the start of each.
    """
    files = {"main.cpp": _joined(cpp_sources), "cuda.cu": _joined(cuda_sources or "")}
    if functions is not None:
        names = [functions] if isinstance(functions, str) else functions
        documented = names if isinstance(names, dict) else {name: name for name in names}
        wrap = "torch::wrap_pybind_function" if with_pytorch_error_handling else ""
        lines = [f'm.def("{f}", {wrap}({f}), "{doc}");' for f, doc in documented.items()]
        files["main.cpp"] += "\n".join(
            ["\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]
        )
    files = {file: text for file, text in files.items() if text.strip()}
    folder = cache.folder_of("inline", files)
    implicit = not no_implicit_headers
    return load(
        name,
        [folder / file for file in files],
        ["-include torch/extension.h"] * implicit + list(extra_cflags or ()),
        ["-include torch/types.h"] * implicit + list(extra_cuda_cflags or ()),
        extra_ldflags=extra_ldflags,
        extra_include_paths=[*(extra_include_paths or ()), *filter(None, [build_directory])],
        verbose=verbose,
        with_sycl=with_sycl or bool(sycl_sources),
        is_python_module=is_python_module,
    )


def _joined(sources: str | Sequence[str]) -> str:
    texts = [sources] if isinstance(sources, str) else sources
    return "\n".join(text.removeprefix("\ufeff") for text in texts)
