"""One access of one thread, as the pictures need it."""

from typing import NamedTuple


class Memory(NamedTuple):
    """A tensor, or a piece of shared memory."""

    name: str
    start: int  # its address
    size: int  # in bytes
    itemsize: int  # or 0 if that is unknown


class Touch(NamedTuple):
    memory: Memory
    address: int
    width: int  # in bytes
    block: int  # these two count from 0, along x first. In Triton, a program and a position
    thread: int
    turn: int = 0  # the pass through the banks that serves it
    action: str = ""  # in a fault, who does what

    @property
    def element(self) -> int:
        return (self.address - self.memory.start) // (self.memory.itemsize or 1)
