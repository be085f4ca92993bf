# Support file: `opwright update` replaces it, unless you have edited it.
"""Loads the compiled libraries, and gives a clear error when a kernel is missing."""

import json
import warnings
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch  # import first: our libraries need the shared libraries that torch loads

from ._compile_cache import add_package_to_key
from ._gpu import is_emulated, lacks_kernels

_FOLDER = Path(__file__).resolve().parent


def build_info() -> dict[str, Any]:
    """Return the build's record. Its keys are `torch`, `compiler`, `debug`, `sources` (a hash of
    each file), and either `nvcc` and `architectures`, or `no_cuda` (why CUDA was not built)."""
    try:
        return json.loads((_FOLDER / "_build_info.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            "extension_cpp is not built. Run `pip install .` in the folder that holds its setup.py."
        ) from None


def cuda_status() -> str:
    """Return "loaded" if the CUDA kernels are registered, or else the reason why they are not."""
    return _CUDA_STATUS


def kernel_device() -> Literal["cuda", "cpu"]:
    """Return "cuda" if the CUDA kernels are loaded and the GPU can run them, and otherwise "cpu".

    Ask this, not `torch.cuda.is_available()`: a machine with a GPU often has no nvcc, and then the
    package was built without its CUDA kernels. If torch or this package was not compiled for the
    GPU, a warning says so.
    """
    if _CUDA_STATUS != "loaded" or not torch.cuda.is_available() or is_emulated():
        return "cpu"
    if reason := lacks_kernels(_INFO.get("architectures", ())):
        warnings.warn(f"extension_cpp uses the CPU, because {reason}", RuntimeWarning, stacklevel=2)
        return "cpu"
    return "cuda"


# [load]
def _load(name: str) -> None:
    # Loading runs the library's registration blocks. It is not a Python module.
    torch.ops.load_library(str(_FOLDER / f"{name}.abi3.so"))
    # [/load]


def _load_cuda(info: dict[str, Any]) -> str:
    if "no_cuda" in info:
        return f"not built, because {info['no_cuda']}"
    if torch.version.cuda is None:
        return f"not loaded, because torch {torch.__version__} has no CUDA support"
    try:
        _load("_cuda")
    except OSError as error:
        status = (
            f"not loaded, because the library (built with CUDA {info['nvcc']}; torch has "
            f"{torch.version.cuda}) failed: {error.__cause__ or error}"
        )
        warnings.warn(f"extension_cpp: the CUDA kernels are {status}", RuntimeWarning, stacklevel=2)
        return status
    return "loaded"


def explain_missing_kernels(op: Any) -> None:
    """Make a call with no kernel raise an error that says why, instead of listing every backend."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
        if any(t.is_cuda for t in tensors) and is_emulated():
            raise NotImplementedError(
                f"{op.name()}: got a tensor on the emulated GPU. Pass the CUDA sources: "
                "`opwright emulate --csrc DIR --import extension_cpp ...`."
            )
        if any(t.is_cuda for t in tensors) and _CUDA_STATUS != "loaded":
            raise NotImplementedError(
                f"{op.name()}: got a CUDA tensor, but the CUDA kernels were {_CUDA_STATUS}. "
                "Reinstall with USE_CUDA=1 and --no-build-isolation, or move it to the CPU."
            )
        found = ", ".join(f"{t.layout} on {t.device}" for t in tensors)
        raise NotImplementedError(
            f"{op.name()}: expected dense tensors on a device that has a kernel, but got {found}"
        )

    # This dispatch key covers every backend that has no kernel of its own.
    torch.library.impl(op.name(), "CompositeExplicitAutograd", refuse)


def obey_determinism(op: Any) -> None:
    """Pass `deterministic=True` (a keyword-only argument) to the operator whenever the user has
    called `torch.use_deterministic_algorithms(True)`. The stable ABI cannot read that setting."""

    def tell(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.are_deterministic_algorithms_enabled():
            kwargs["deterministic"] = True
        return op.redispatch(keyset.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

    # BackendSelect is the last key before the kernel, so compiled and exported programs run it too.
    _LIBRARY.impl(op.name(), tell, "BackendSelect", with_keyset=True)


_LIBRARY = torch.library.Library("extension_cpp", "FRAGMENT")
_INFO = build_info()
_load("_cpu")
_CUDA_STATUS = _load_cuda(_INFO)
add_package_to_key()
