"""How many of a kernel's warps fit in a multiprocessor, from what nvcc says that it needs."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from opwright.emulator.faults import BuildError

_REGISTERS, _QUARTERS = 65_536, 4  # of a multiprocessor. A warp's registers lie in one quarter
_REGISTER_STEP = 256  # a warp gets a multiple of this


class Card(NamedTuple):
    """The limits of one multiprocessor, from the CUDA programming guide."""

    capability: int
    warps: int
    blocks: int
    shared_kb: int


CARDS = {
    "T4": Card(75, 32, 16, 64),
    "A100": Card(80, 64, 32, 164),
    "RTX 3090": Card(86, 48, 16, 100),
    "RTX 4090": Card(89, 48, 24, 100),
    "H100": Card(90, 64, 32, 228),
}


class Needs(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


class Code(Protocol):
    """A launch's CUDA kernel."""

    def can_be_compiled(self) -> bool: ...

    def needs(self, capability: int) -> Needs: ...


@dataclass(frozen=True)
class Occupancy:
    """What nvcc makes of a kernel for one card. The kernel was compiled, and not run there."""

    #: The card's name.
    card: str
    #: The registers of each thread.
    registers: int
    #: The bytes that a thread stores in slow memory, because it has too few registers.
    spilled_bytes: int
    #: The shared memory of each block, static and dynamic.
    shared_bytes: int
    #: How many warps fit in one multiprocessor at once.
    warps: int
    #: How many warps a multiprocessor can hold at best.
    most_warps: int
    #: What keeps one more block out: `"registers"`, `"shared memory"` or `"the block size"`.
    limit: str

    def __str__(self) -> str:
        why = f", limited by {self.limit}" * (self.warps < self.most_warps)
        return (
            f"Compiled by nvcc for the {self.card}, it has {self.registers} registers a thread, "
            f"{self.spilled_bytes:,} bytes spilled and {self.shared_bytes:,} bytes of shared "
            f"memory a block. So {self.warps} of {self.most_warps} warps fit in a multiprocessor, "
            f"an occupancy of {self.warps / self.most_warps:.0%}{why}."
        )


def of(code: Code | None, threads: int, card: str) -> Occupancy:
    if card not in CARDS:
        raise ValueError(f"the cards are {', '.join(CARDS)}, but got {card!r}")
    if code is None:
        raise BuildError("nvcc can tell the occupancy of a CUDA kernel only.")
    needs, warps = code.needs(CARDS[card].capability), math.ceil(threads / 32)
    limits = block_limits(CARDS[card], needs, warps)
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(card, *needs, limits[limit] * warps, CARDS[card].warps, limit)


def block_limits(card: Card, needs: Needs, warps: int) -> dict[str, int]:
    """How many blocks of that many warps each resource has room for."""
    registers = _rounded_up(32 * needs.registers, _REGISTER_STEP)
    reserved, step = (1024, 128) if card.capability >= 80 else (0, 256)
    shared = _rounded_up(needs.shared_bytes + reserved, step)
    return {
        "the block size": min(card.warps // warps, card.blocks),
        "registers": _REGISTERS // _QUARTERS // registers * _QUARTERS // warps,
        "shared memory": 1024 * card.shared_kb // shared,
    }


def _rounded_up(n: int, step: int) -> int:
    return max(1, math.ceil(n / step)) * step
