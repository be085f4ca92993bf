"""Decides which faults stop a program."""

import contextlib
import re
from collections.abc import Iterator
from typing import get_args
from unittest import mock

from opwright import events
from opwright.emulator.faults import KernelFault, Kind
from opwright.emulator.news import Waived
from opwright.emulator.state import STATE


@contextlib.contextmanager
def waive(kind: Kind, line: str) -> Iterator[None]:
    """Inside the block, a fault of this kind at this line does not raise, and its launch goes on.

    A store out of bounds is still held back.

    :param line: as in the fault's report, such as `scan.cu:41`. Folders may be left out.
    """
    with mock.patch.object(STATE, "waivers", (*STATE.waivers, checked(kind, line))):
        yield


def checked(kind: str, line: str) -> tuple[str, str]:
    if kind not in get_args(Kind):
        raise ValueError(f"{kind!r} is no kind of fault. They are {', '.join(get_args(Kind))}")
    if not (isinstance(line, str) and re.fullmatch(r".+:\d+", line)):
        raise ValueError(f"expected a file and a line, as in 'scan.cu:41', but got {line!r}")
    return kind, line


def is_waived(fault: KernelFault) -> bool:
    for kind, line in STATE.waivers:
        ending = f"/{line.lstrip('/')}"
        if kind == fault.kind and any(f"/{own}".endswith(ending) for own in fault.lines):
            events.send(Waived(kind, line))
            return True
    return False


def is_excused(fault: KernelFault, has_ended: bool = False) -> bool:
    """One that has ended its launch is not waived, or a wrong result would pass in silence."""
    if not has_ended and is_waived(fault):
        return True
    if STATE.instead_of_raising:
        STATE.instead_of_raising(fault)
    return bool(STATE.instead_of_raising)


def report(fault: KernelFault) -> None:
    if not is_excused(fault):
        raise fault
