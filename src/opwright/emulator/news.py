"""The events that the emulator sends, besides the `Launch` of counting.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Effort:
    """What the emulator has just done, whether or not it found a fault."""

    kind: Literal["CUDA", "Triton"]
    launches: int
    accesses: int  # the elements that were loaded or stored
    programs: int = 0  # of Triton's


@dataclass(frozen=True)
class Warned:
    """A launch has ended without a fault, but may go wrong on a GPU.

    An overflowing cast or shift is a fault, unless someone listens for this and judges it instead.
    """

    kernel: str
    message: str


@dataclass(frozen=True)
class Waived:
    """A launch has gone on after a fault, because of this waiver."""

    kind: str
    line: str


@dataclass(frozen=True)
class Reached:
    """For each tensor of a launch under `far_end`, about the highest address that it used."""

    addresses: tuple[int, ...]
    is_cut: bool  # short, by `stopping_after`


@dataclass(frozen=True)
class Tuned:
    """A Triton autotuner is about to launch its kernel with one of its configs."""

    kernel: str
    config: str
    constants: list[dict[str, Any]]  # of each config that it may choose for this launch
    unpruned: list[dict[str, Any]]  # and of each that it has


@dataclass(frozen=True)
class Interpreted:
    """A Triton launch has ended without a fault."""

    function: Callable[..., Any]  # the one under `triton.jit`
    rounds_to_tf32: bool  # in a `tl.dot`
    shared_memory: Callable[[], int]
    """Compiles the kernel for a common GPU, and returns the bytes that one program needs there."""


@dataclass
class Called:
    """An operator's emulated CUDA kernel has returned."""

    name: str  # such as my_ops::add.out
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # the caller gets what this holds once the listeners have run
