# Support file: `opwright update` replaces it, unless you have edited it.
"""Find the shared library, check that this torch built it, and load it."""

import re
from pathlib import Path

import torch

from ._compile_cache import add_package_to_key

HOW_TO_REBUILD = (
    "Rebuild it in its source folder, with this Python (add -e for an editable install):\n"
    "    pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir ."
)


def library_path() -> Path:
    """Return the shared library, to link into a C++ program or give to `torch.ops.load_library`."""
    return Path(__file__).with_name("libextension_aten.so")


def load() -> None:
    """Load the library, which registers the operators. An ImportError says why that failed."""
    path = library_path()
    if not path.is_file():
        raise ImportError(f"extension_aten is not built: {path} is missing. {HOW_TO_REBUILD}")

    # [version]
    # Read the torch version from the file's bytes, before loading the library. Under another torch
    # release, loading may fail, or crash later.
    stamp = re.search(rb"built with torch ([^\0]+)\0", path.read_bytes())
    built = stamp[1].decode() if stamp else "(unknown)"
    # The CPU and CUDA builds of one release differ only after the "+", and share an ABI.
    if built.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"extension_aten was built with torch {built} and works with no other release, "
            f"but this is torch {torch.__version__}. {HOW_TO_REBUILD}"
        )
    # [/version]

    try:
        torch.ops.load_library(path)
    except OSError as error:
        raise ImportError(
            f"extension_aten could not load its library: {error.__cause__ or error}. "
            f"{HOW_TO_REBUILD}"
        ) from error
    add_package_to_key()
