"""Draws which thread touched which memory. svg.py has the shapes."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from opwright.emulator.svg import BAD, GOOD, LEFT, RIGHT, Canvas, Picture
from opwright.emulator.touches import Memory, Touch

if TYPE_CHECKING:
    from opwright.emulator.counting import Launch, Line

_SECTOR, _BANKS, _WORD = 32, 32, 4
_GAP = 0.5  # stands for cells that are left out, as a share of a cell


class Strip(NamedTuple):
    """A row of equal cells of memory, each with its left edge."""

    lefts: dict[tuple[Memory, int], float]
    width: float


def of_line(launch: "Launch", line: "Line", by_element: bool) -> Picture:
    canvas = Canvas(f"{line.file.rpartition('/')[2]}:{line.line}: {line.text}")
    if by_element:
        return _elements(canvas, launch, line)
    return _sectors(canvas, launch, line) if line.space == "global" else _banks(canvas, line)


def _elements(canvas: Canvas, launch: "Launch", line: "Line") -> Picture:
    touches, size = line.first, math.prod(launch.block)
    threads = sorted((touch.block, touch.thread) for touch in touches)
    if launch.code and math.prod(launch.grid) * size <= 32:  # there is room for the idle ones
        threads = list(itertools.product(range(math.prod(launch.grid)), range(size)))
    block, thread = ("block", "thread") if launch.code else ("program", "position")
    middles = _threads(canvas, threads, touches, thread, block)
    spans = [range(t.element, t.element + max(1, t.width // t.memory.itemsize)) for t in touches]
    cells = {(t.memory, i) for t, span in zip(touches, spans, strict=True) for i in span}
    strip = _strip(canvas, sorted(cells), 150, "element")
    for touch, span in zip(touches, spans, strict=True):
        left, width = strip.lefts[touch.memory, span[0]], strip.width * len(span)
        canvas.box(left, 150, width, 26, GOOD)
        canvas.line(middles[touch.block, touch.thread], 92, left + width / 2, 150, GOOD)
    caption = f"The element that each {thread} {line.kind}s first, in {_names(touches)}."
    idle = len(threads) - len(touches)
    return canvas.finish(192, caption + f" {_some(idle, thread)} took no part." * (idle > 0))


def _sectors(canvas: Canvas, launch: "Launch", line: "Line") -> Picture:
    touches, word = line.worst, "lane" if launch.code else "position"
    if launch.code:
        touches = tuple(touch._replace(thread=touch.thread % 32) for touch in touches)
    lanes = range(32) if launch.code else [touch.thread for touch in touches]
    middles = _threads(canvas, [(touches[0].block, lane) for lane in lanes], touches, word)
    cells = [(t.memory, t.address // _SECTOR - t.memory.start // _SECTOR) for t in touches]
    strip = _strip(canvas, sorted(set(cells)), 130, "sector", widest=170)
    places = {(touch.address, touch.width) for touch in touches}
    size = sum(width for _, width in places)
    least = math.ceil(size / _SECTOR)
    colour, scale = BAD if len(strip.lefts) > least else GOOD, strip.width / _SECTOR
    for touch, cell in zip(touches, cells, strict=True):
        left, width = strip.lefts[cell] + touch.address % _SECTOR * scale, touch.width * scale
        if (touch.address, touch.width) in places:
            places.remove((touch.address, touch.width))
            canvas.box(left, 130, width, 26, colour)
        canvas.line(middles[touch.block, touch.thread], 66, left + width / 2, 130, colour)
    who = "One warp" if launch.code else f"A block, in {_some(len(touches), word)},"
    verdict = f"{least} would do" if colour == BAD else "no fewer would do"
    return canvas.finish(
        178,
        f"{who} {line.kind}s the {size} coloured bytes of {_names(touches)}. They lie in "
        f"{_some(len(strip.lefts), 'sector')} of 32 bytes, and {verdict}.",
    )


def _banks(canvas: Canvas, line: "Line") -> Picture:
    served: dict[tuple[int, int, int], list[int]] = {}
    for touch in line.worst:
        place = touch.turn, touch.address // _WORD % _BANKS, max(1, touch.width // _WORD)
        served.setdefault(place, []).append(touch.thread % 32)
    passes = max(turn for turn, _, _ in served) + 1
    width, height = (RIGHT - LEFT) / _BANKS, 22 if passes <= 8 else 13
    colour = BAD if line.transactions > line.least else GOOD
    canvas.label(46, "bank")
    for bank in range(_BANKS):
        canvas.text(LEFT + (bank + 0.5) * width, 46, bank, size=11)
        canvas.rule(LEFT + bank * width, 56, 56 + passes * height)
    canvas.box(LEFT, 56, RIGHT - LEFT, passes * height)
    for turn in range(passes):
        canvas.label(56 + (turn + 0.5) * height, f"pass {turn + 1}", size=11)
    for (turn, bank, words), lanes in served.items():
        left, top = LEFT + bank * width, 56 + turn * height
        canvas.box(left, top, words * width, height, colour)
        name = f"{min(lanes)}{'+' * (len(lanes) > 1)}"
        canvas.text(left + words * width / 2, top + height / 2, name, size=10)
    several = " A + stands for more lanes." * any(len(each) > 1 for each in served.values())
    return canvas.finish(
        62 + passes * height,
        f"One warp's {line.kind} in {_names(line.worst)} takes {_some(passes, 'pass')} through the "
        f"banks. A box holds the number of the lane that is served there.{several}",
    )


def of_fault(title: str, touches: Sequence[Touch]) -> Picture:
    """Two accesses that race, or one that is out of bounds."""
    canvas, touch = Canvas(title), touches[-1]
    memory, at = touch.memory, touch.element
    word, step = "element" if memory.itemsize else "byte", memory.itemsize or 1
    length, count = memory.size // step, max(1, touch.width // step)
    nearest = min(max(at, 0), length - 1)
    inside = range(max(nearest - 4, 0), min(nearest + 5, length))
    wanted = range(at, at + (1 if len(touches) > 1 else min(count, 16)))
    cells = [(memory, i) for i in sorted({*inside, *wanted})]
    strip = _strip(canvas, cells, 120, word, length, widest=140)
    for i in wanted:
        canvas.box(strip.lefts[memory, i], 120, strip.width, 26, BAD, not 0 <= i < length)
    target = strip.lefts[memory, at] + strip.width * len(wanted) / 2
    half = (RIGHT - LEFT) / 2
    lefts = (
        [LEFT, LEFT + half + 5] if touches[1:] else [min(max(target - half / 2, LEFT), LEFT + half)]
    )
    for left, each in zip(lefts, touches, strict=True):
        canvas.box(left, 44, half - 5, 34, BAD)
        canvas.text(left + half / 2, 61, each.action, room=half * 1.15)
        canvas.line(left + half / 2, 78, target, 120, BAD)
    if len(touches) > 1:
        return canvas.finish(
            162, f"Nothing orders two accesses to {word} {at} of {_names(touches)}."
        )
    whole = f"{_names(touches)}, which has {_some(length, word)}"
    return canvas.finish(162, f"An access at {word} {at} of {whole}. A dashed cell lies outside.")


def _threads(
    canvas: Canvas,
    threads: list[tuple[int, int]],
    touches: Sequence[Touch],
    word: str,
    group: str = "",
) -> dict[tuple[int, int], float]:
    """Draw a row of threads, beneath their blocks if `group` names those. Return their middles."""
    width, top = min(52, (RIGHT - LEFT) / len(threads)), 66 if group else 40
    lefts = {thread: LEFT + i * width for i, thread in enumerate(threads)}
    active = {(touch.block, touch.thread) for touch in touches}
    canvas.label(top + 13, word)
    for thread, left in lefts.items():
        canvas.box(left, top, width, 26, is_dashed=thread not in active)
        canvas.text(left + width / 2, top + 13, thread[1], size=11, room=width)
    if group:
        canvas.label(49, group)
        for block, members in itertools.groupby(threads, lambda thread: thread[0]):
            own = [lefts[thread] for thread in members]
            canvas.box(own[0], 36, len(own) * width, 26)
            canvas.text(own[0] + len(own) * width / 2, 49, block)
    return {thread: left + width / 2 for thread, left in lefts.items()}


def _strip(
    canvas: Canvas,
    cells: list[tuple[Memory, int]],
    top: float,
    word: str,
    length: int | None = None,
    widest: float = 52,
) -> Strip:
    """Draw numbered cells in order. Those outside the `length` are dashed."""
    apart = [(a[0], a[1] + 1) != b for a, b in itertools.pairwise(cells)]
    width = min(widest, (RIGHT - LEFT) / (len(cells) + _GAP * sum(apart)))
    steps = itertools.accumulate((1 + _GAP * is_apart for is_apart in apart), initial=0.0)
    lefts = {cell: LEFT + step * width for cell, step in zip(cells, steps, strict=True)}
    canvas.label(top + 13, word)
    digits = max(len(str(number)) for _, number in cells)
    every = math.ceil((7 * digits + 2) / width)  # a long number needs the room of several cells
    is_inside = every == 1 and word != "sector"
    for i, ((_, number), left) in enumerate(lefts.items()):
        canvas.box(left, top, width, 26, is_dashed=length is not None and not 0 <= number < length)
        if i % every == 0:
            canvas.text(left + width / 2, top + (13 if is_inside else 36), number, size=11)
        if i and apart[i - 1]:
            canvas.text(left - _GAP * width / 2, top + 13, "…", size=11, room=_GAP * width)
    return Strip(lefts, width)


def _names(touches: Sequence[Touch]) -> str:
    names = dict.fromkeys(touch.memory.name for touch in touches)
    return " and ".join(name.partition(", a tensor")[0] for name in names)


def _some(count: int, word: str) -> str:
    return f"{count:,} {word}" + ("" if count == 1 else "es" if word[-1] == "s" else "s")
