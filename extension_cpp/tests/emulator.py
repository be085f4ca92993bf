"""Runs this project's CUDA kernels on the CPU, in Opwright's emulator. It needs no nvcc or GPU."""

import importlib.util
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"
NAMESPACE = "extension_cpp"
AVAILABLE = importlib.util.find_spec("opwright") is not None
HOW_TO_INSTALL = "the emulator needs opwright: run `pip install .` in an Opwright checkout"


def emulate(
    reverse: bool = False, csrc: Path = CSRC, few_blocks: bool = True
) -> AbstractContextManager[Counter[str]]:
    """Inside the block, the operators run their CUDA kernels on CPU tensors.

    `reverse` runs blocks, warps and lanes last to first. `few_blocks` makes grids so small that a
    small input takes a kernel round its grid-stride loop. Yields how often each kernel ran.
    """
    if not AVAILABLE:
        raise ModuleNotFoundError(HOW_TO_INSTALL, name="opwright")
    import opwright.emulator

    flags = ["-DEXTENSION_CPP_MAX_BLOCKS=5"] if few_blocks else []
    return opwright.emulator.emulate(csrc, reverse=reverse, flags=flags, namespaces=[NAMESPACE])
