"""Says why a line wastes transactions, from the addresses of its worst request, and what helps."""

import itertools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opwright.emulator.counting import Line

_WASTEFUL, _IDLE = 1.1, 0.5  # times the least, and the share of active lanes
_SECTOR, _ALL_BANKS = 32, 128  # bytes


def cure(line: "Line", is_cuda: bool) -> str:
    if line.transactions > _WASTEFUL * line.least:
        return _in_shared(line) if line.space == "shared" else _in_global(line, is_cuda)
    if is_cuda and line.active < _IDLE:
        return (
            "most lanes of a warp take no part. If the line runs often, give the work to "
            "neighbouring threads, and make the block a multiple of 32."
        )
    return ""


def _in_global(line: "Line", is_cuda: bool) -> str:
    width = max(touch.width for touch in line.worst)
    starts = sorted({touch.address for touch in line.worst})
    steps = [after - before for before, after in itertools.pairwise(starts)]
    run = len(starts) * width // (1 + sum(step > width for step in steps))  # its mean length
    if run >= _SECTOR * 3 // 4 or not any(step > width for step in steps):
        return (
            "the addresses are neighbours, but they do not start on a 32-byte boundary, so a "
            "sector is only partly used. If the data's layout is yours, align its rows to 32 bytes."
        )
    if not is_cuda:
        return (
            "the block's addresses lie far apart, so most of each 32-byte sector is wasted. Let a "
            "block run along the tensor's contiguous dimension."
        )
    if 4 * len(starts) <= len(line.worst):
        return (
            f"the lanes of a warp share only {len(starts)} addresses, each in a sector of its own. "
            "Load a tile of this data into shared memory once, and read it from there."
        )
    if len(set(steps)) == 1 and steps[0] <= _SECTOR:
        return (
            f"the lanes are {steps[0]} bytes apart, but each takes only {width} at a time. Let "
            "neighbouring lanes take neighbouring elements, or move each lane's bytes as one "
            "aligned vector. If these are the members of one, such as a float4, nvcc does that by "
            "itself."
        )
    if run > width:
        return (
            f"the addresses come in runs of only {run} bytes, and a sector has 32. Make the block "
            "wider along x."
        )
    return (
        "the lanes of a warp use addresses that lie far apart, so most of each 32-byte sector is "
        "wasted. Let threadIdx.x run along the last dimension, or reorder the data in shared "
        "memory."
    )


def _in_shared(line: "Line") -> str:
    one, other = min(
        (
            (a, b)
            for a, b in itertools.combinations(sorted(line.worst, key=lambda t: t.thread), 2)
            if a.address // 4 != b.address // 4 and (a.address // 4 - b.address // 4) % 32 == 0
        ),
        key=lambda pair: pair[1].thread - pair[0].thread,
        default=(line.worst[0], line.worst[-1]),
    )
    cause = (
        f"lanes {one.thread % 32} and {other.thread % 32} want different words from one bank, and "
        "must take turns. This is a bank conflict. "
    )
    is_a_column = other.thread - one.thread == 1 and (other.address - one.address) % _ALL_BANKS == 0
    if is_a_column and line.transactions >= 4 * line.least:
        return f"{cause}If they go down a column, make each row {max(4, one.width)} bytes longer."
    return (
        f"{cause}The banks repeat every {_ALL_BANKS} bytes. Let neighbouring lanes use "
        "neighbouring words, or try other lengths for the array's rows. The launch's picture() "
        "shows the clash."
    )
