"""The settings that the CUDA side and the Triton side share. They hold for the whole process."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from opwright.emulator.faults import KernelFault


@dataclass
class State:
    gpus: int = 0  # how many `opwright emulate` has given this process
    takes_cpu_tensors: bool = False  # Triton's launches do, as inside `emulate()`
    reverse: bool = False  # run blocks, warps and lanes from the last to the first
    far_end: bool = False  # run only the last block of each grid
    most_accesses: int = 0  # see `stopping_after`; 0 is no limit
    tuned: dict[Any, Any] | None = None  # see `tuning`
    config: int = 0  # see `using_config`
    waivers: tuple[tuple[str, str], ...] = ()  # see `waive`
    instead_of_raising: Callable[[KernelFault], None] | None = None  # for --keep-going

    @property
    def goes_on(self) -> bool:
        """Whether a launch may be wanted to go on after a fault."""
        return bool(self.waivers or self.instead_of_raising)


STATE = State()


@contextlib.contextmanager
def tuning(tuned: dict[Any, Any] | None) -> Iterator[None]:
    """Inside the block, an autotuner launches its kernel twice for a key that is not in `tuned`.

    On a GPU it tries every config, so a kernel that updates an argument does so more than once.
    """
    with mock.patch.object(STATE, "tuned", tuned):
        yield


@contextlib.contextmanager
def using_config(number: int) -> Iterator[None]:
    """Inside the block, this config wins in each autotuner. A shorter list wraps round."""
    with mock.patch.object(STATE, "config", number):
        yield


class CutShort(Exception):
    """Ends a Triton launch that has done as much as `stopping_after` allows."""


@contextlib.contextmanager
def stopping_after(accesses: int) -> Iterator[None]:
    """Inside the block, a launch ends quietly after that many loads and stores.

    A Triton loop that is too long for that runs its last turn, whose offsets are the largest.
    """
    with mock.patch.object(STATE, "most_accesses", accesses):
        yield


@contextlib.contextmanager
def far_end() -> Iterator[None]:
    """Inside the block, each emulated launch runs only the last block of its grid.

    A tensor from `torch.empty` takes no memory until it is touched. So this tests the offsets at
    the end of a tensor of more than 2**31 elements, in little time and memory.
    """
    with mock.patch.object(STATE, "far_end", True):
        yield
