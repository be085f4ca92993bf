"""What the processes of one run have launched and counted, and the faults they went on after."""

import contextlib
import functools
import hashlib
import os
import pickle
import threading
from pathlib import Path
from typing import NamedTuple

from opwright import events
from opwright.emulator.counting import Launch
from opwright.emulator.faults import KernelFault
from opwright.emulator.news import Effort
from opwright.emulator.state import STATE


class Record(NamedTuple):
    folder: str
    keeps_going: bool
    counts: bool

    def keep(self, stderr: int | None = None) -> None:
        """Add to it from this process. Faults go to `stderr` at once, or else wait here."""
        with contextlib.suppress(FileNotFoundError):  # the first program has ended
            tally = os.open(Path(self.folder, "launches"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            events.listen(
                Effort, lambda done: os.write(tally, done.kind[0].encode() * done.launches)
            )
            if self.counts:
                events.listen(Launch, self._store)
            if self.keeps_going:
                STATE.instead_of_raising = functools.partial(self._report_once, stderr)

    def launches(self) -> str:
        """A letter for each: C for CUDA and T for Triton."""
        return Path(self.folder, "launches").read_text()

    def faults(self) -> list[str]:
        """The report of each, which is empty if it has been shown."""
        files = sorted(Path(self.folder).glob("*.fault"), key=os.path.getmtime)
        return [file.read_text("utf-8") for file in files]

    def counted(self) -> list[list[Launch]]:
        """The launches of each kernel. The instances of a template count as different kernels."""
        kernels: dict[object, list[Launch]] = {}
        for path in sorted(Path(self.folder).glob("*.counts")):
            with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while launch := pickle.load(file):
                    code = launch.code or frozenset(line.file for line in launch.lines)
                    kernels.setdefault((launch.kernel, code), []).append(launch)
        return list(kernels.values())

    def _store(self, launch: Launch) -> None:
        path = Path(self.folder, f"{os.getpid()}-{threading.get_ident()}.counts")
        with contextlib.suppress(FileNotFoundError), path.open("ab") as file:
            pickle.dump(launch, file)

    def _report_once(self, stderr: int | None, fault: KernelFault) -> None:
        identity = repr((fault.kind, sorted(fault.lines) or fault.kernel)).encode()
        path = Path(self.folder, f"{hashlib.sha256(identity).hexdigest()}.fault")
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            os.write(stderr or file.fileno(), f"\nKernelFault: {fault}\n".encode())
