"""What all the processes of one run have launched, and the faults that they have gone on after."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from opwright import events
from opwright.emulator.faults import KernelFault
from opwright.emulator.news import Effort
from opwright.emulator.state import STATE


class Record(NamedTuple):
    folder: str
    keeps_going: bool

    def keep(self) -> None:
        """Add to it from this process."""
        with contextlib.suppress(FileNotFoundError):  # the first program has ended
            tally = os.open(Path(self.folder, "launches"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            events.listen(
                Effort, lambda done: os.write(tally, done.kind[0].encode() * done.launches)
            )
            if self.keeps_going:  # with a copy of stderr, which pytest does not capture
                STATE.instead_of_raising = functools.partial(self._report_once, os.dup(2))

    def launches(self) -> str:
        """A letter for each: C for CUDA and T for Triton."""
        return Path(self.folder, "launches").read_text()

    def faults(self) -> int:
        return len(list(Path(self.folder).glob("*.fault")))

    def _report_once(self, stderr: int, fault: KernelFault) -> None:
        identity = repr((fault.kind, sorted(fault.lines) or fault.kernel)).encode()
        with contextlib.suppress(FileExistsError):
            Path(self.folder, f"{hashlib.sha256(identity).hexdigest()}.fault").touch(exist_ok=False)
            os.write(stderr, f"\nKernelFault: {fault}\n".encode())
