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
    # After each call of an operator's emulated CUDA kernel, each of these gets the operator's name,
    # its args, its kwargs and its result, and returns the result.
    observers: list[Callable[..., Any]] = field(default_factory=list)


STATE = State()


@contextlib.contextmanager
def far_end() -> Iterator[None]:
    """Inside the block, each emulated launch runs only the last block of its grid.

    A tensor from `torch.empty` takes no memory until it is touched. So this tests the offsets at
    the end of a tensor of more than 2**31 elements, in little time and memory.
    """
    with mock.patch.object(STATE, "far_end", True):
        yield
