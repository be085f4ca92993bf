"""Runs CUDA and Triton kernels on the CPU, and names their faults."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opwright.emulator.counting import Launch, Line, Traffic, count
from opwright.emulator.faults import BuildError, KernelFault, StreamWarning
from opwright.emulator.occupancy import Occupancy
from opwright.emulator.state import far_end
from opwright.emulator.svg import Picture
from opwright.emulator.waiving import waive

if TYPE_CHECKING:
    from opwright.emulator.cuda.bare import load_kernels
    from opwright.emulator.cuda.loaders import load, load_inline
    from opwright.emulator.session import emulate

__all__ = [
    "BuildError",
    "KernelFault",
    "Launch",
    "Line",
    "Occupancy",
    "Picture",
    "StreamWarning",
    "Traffic",
    "count",
    "emulate",
    "far_end",
    "load",
    "load_inline",
    "load_kernels",
    "waive",
]

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {"emulate": "session", "load": "cuda.loaders", "load_inline": "cuda.loaders"}
_LAZY |= {"load_kernels": "cuda.bare"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
