"""What the CUDA side and the Triton side of the emulator share. It holds for the whole process."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock


@dataclass
class State:
    reverse: bool = False  # run blocks, warps and lanes from the last to the first
    far_end: bool = False  # run only the last block of each grid
    launches: Counter[str] = field(default_factory=Counter)  # so far, of "CUDA" and of "Triton"
    accesses: Counter[str] = field(default_factory=Counter)  # elements loaded or stored, likewise
    programs: int = 0  # of Triton's, so far
    counts: tuple[list[Any], ...] = ()  # the list of each `count` block that is open
    tuned: dict[Any, Any] | None = None  # see `tuning`
    # After each call of an operator's emulated CUDA kernel, each of these gets the operator's name,
    # its args, its kwargs and its result, and returns the result.
    observers: list[Callable[..., Any]] = field(default_factory=list)


STATE = State()


@contextlib.contextmanager
def tuning(tuned: dict[Any, Any]) -> Iterator[None]:
    """Inside the block, an autotuner tries two configs for a key that is not yet in `tuned`.

    On a GPU it tries them all, so a kernel that updates an argument does so more than once.
    """
    with mock.patch.object(STATE, "tuned", tuned):
        yield


@contextlib.contextmanager
def far_end() -> Iterator[None]:
    """Inside the block, each emulated launch runs only the last block of its grid.

    A tensor from `torch.empty` takes no memory until it is touched. So this tests the offsets at
    the end of a tensor of more than 2**31 elements, in little time and memory.
    """
    with mock.patch.object(STATE, "far_end", True):
        yield
