"""Reads the records of runtime/counts.h, and asks nvcc about the kernel that they are for."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opwright.emulator.counting import Launch, Line
from opwright.emulator.cuda import nvcc, reports
from opwright.emulator.cuda.units import Object
from opwright.emulator.faults import BuildError
from opwright.emulator.occupancy import Needs


@dataclass(frozen=True)
class Kernel:
    library: str
    address: int  # of some code in it
    root: Path
    objects: tuple[Object, ...]  # those that it may be in
    dynamic_bytes: int = field(compare=False)

    def can_be_compiled(self) -> bool:
        return bool(nvcc.find())

    def needs(self, capability: int) -> Needs:
        wanted = self._name()
        for each in self.objects:
            source, files = each.source, [self.root / file for file in sorted(each.files)]
            state = each.path, [file.read_bytes() for file in files if file.is_file()]
            found = nvcc.needs(
                capability, source.nvcc_flags, source.path, source.instances or (), state
            )
            # Its parameters tell overloads apart, but a type may be spelled in two ways.
            alike = [name for name in found if _up_to_parameters(name) == _up_to_parameters(wanted)]
            if wanted in found or len(alike) == 1:
                needs = found.get(wanted) or found[alike[0]]
                return needs._replace(shared_bytes=needs.shared_bytes + self.dynamic_bytes)
        raise BuildError(f"nvcc made no kernel {wanted}.")

    def _name(self) -> str:
        command = ["nm", "-nC", "--defined-only", self.library]
        symbols = subprocess.check_output(command, text=True, errors="replace").splitlines()
        rows = (symbol.split(" ", 2) for symbol in symbols)
        *_, name = (name for start, _, name in rows if int(start, 16) <= self.address)
        return name.partition(" [clone")[0]


def _up_to_parameters(name: str) -> str:
    """The name with its template arguments. `name` is demangled, or is plain for `extern "C"`."""
    return re.sub(r"\((?:[^()]|\([^()]*\))*\)$", "", name)


def launch_of(name: str, text: str) -> Launch:
    (entry, sizes), *records = (record.split("\x1f") for record in text.split("\x1e"))
    *shape, dynamic_bytes = map(int, re.findall(r"\d+", sizes))
    library, (address,) = reports.code_in(entry)
    places = reports.first_lines(library, [entry, *(record[0] for record in records)])
    objects = reports.objects_with(library, places[0][0])
    kernel = Kernel(library, int(address, 16), reports.SOURCES[library][0], objects, dynamic_bytes)
    lines = [_line(place, *record[1:]) for place, record in zip(places[1:], records, strict=True)]
    return Launch.of(name, tuple(shape[:3]), tuple(shape[3:]), lines, kernel)


def _line(place: tuple[str, int, str], counts: str, worst: str, first: str) -> Line:
    file, number, text = place
    words: list[Any] = counts.split()
    transactions, least, requests, accesses, size = map(int, words[2:])
    numbers = transactions, least, requests, accesses, size, accesses / requests / 32
    touches = reports.touches(worst), reports.touches(first)
    return Line(file, number, words[0], words[1], *numbers, text, *touches)
