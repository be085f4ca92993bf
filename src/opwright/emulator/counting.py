"""`count`, which records what each emulated launch asks of a GPU."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from opwright import events


@dataclass(frozen=True)
class Traffic:
    """The loads or the stores of one launch, in global memory."""

    #: How many the threads made. Each moves up to 16 bytes.
    accesses: int
    #: The bytes that they moved. A byte counts each time that a thread moves it.
    bytes: int
    #: The 32-byte sectors that a warp touched with one instruction, added up over all of them.
    transactions: int


@dataclass(frozen=True)
class Launch:
    """One emulated launch, of CUDA or Triton. These are counts, and not times."""

    #: The kernel's name, without its template arguments.
    kernel: str
    #: The number of blocks, or of Triton programs, along x, y and z.
    grid: tuple[int, int, int]
    #: The number of threads in a block along x, y and z.
    block: tuple[int, int, int]
    #: What the threads read.
    loads: Traffic
    #: What the threads wrote.
    stores: Traffic

    @property
    def warps(self) -> int:
        """The number of warps in the whole grid."""
        return math.prod(self.grid) * math.ceil(math.prod(self.block) / 32)


@contextlib.contextmanager
def count() -> Iterator[list[Launch]]:
    """Inside the block, each emulated launch is added to the list that the block gets.

    The emulator has no caches, and sees the loads and stores that the C++ compiler made of the
    source, not those that nvcc would. For Triton it assumes the best division of each block among
    the threads. Launches that fault are left out.
    """
    with events.collected(Launch) as launches:
        yield launches
