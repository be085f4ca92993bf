"""Puts lines of the user's source in place of the addresses in the runtime's reports."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opwright.emulator.cuda.units import Object
from opwright.emulator.touches import Memory, Touch

# For each loaded library: the folder that its files are named from, and what it was linked from.
SOURCES: dict[str, tuple[Path, Sequence[Object]]] = {}
_OURS = str(Path(__file__).resolve().with_name("include"))
_PLACE = re.compile(r"<<(.*?)\|(.*?)>>")
_TOUCH = re.compile(r"<\[(.*?)\|(.*?)\|([-\d ]+)\]>")
_RESOLVED: dict[tuple[str, str], list[str]] = {}


def with_source(detail: str) -> str:
    return _PLACE.sub(lambda match: _lines(match[1], match[2]), _TOUCH.sub("", detail))


def touches(detail: str) -> tuple[Touch, ...]:
    """The accesses that a report holds for its picture."""
    found = []
    for name, action, numbers in _TOUCH.findall(detail):
        start, size, itemsize, address, width, block, thread, turn = map(int, numbers.split())
        memory = Memory(name, start, size, itemsize)
        found.append(Touch(memory, address, width, block, thread, turn, action))
    return tuple(found)


def lines_differ(detail: str) -> bool:
    """Whether the two places in this report are known to be reached through different lines."""
    one, other = (_resolve(name, place.split()) for name, place in _PLACE.findall(detail))
    are_known = all(re.search(r":[1-9]\d*$", line) for line in one + other)
    return are_known and any(a != b for a, b in zip(one, other, strict=False))


def code_in(place: str) -> tuple[str, list[str]]:
    """The library and the addresses that one place of a report names."""
    library, addresses = _PLACE.findall(place)[0]
    return library, addresses.split()


def first_lines(library: str, places: list[str]) -> list[tuple[str, int, str]]:
    """For each place, the innermost line of the user's that leads there: file, number and text."""
    codes = [code_in(place)[1] for place in places]
    _resolve(library, [address for code in codes for address in code])  # all with one program
    unknown = "?", 0, "(no source line; is addr2line, from binutils, installed?)"
    return [next(iter(_shown(library, _resolve(library, code))), unknown) for code in codes]


def objects_with(library: str, file: str) -> tuple[Object, ...]:
    """Those that were compiled as CUDA, from this file among others."""
    objects = [each for each in SOURCES[library][1] if each.is_cuda]
    return tuple(each for each in objects if file in map(os.path.normpath, each.files))


def _lines(library: str, place: str) -> str:
    is_code = not place or place.startswith(" 0x")
    places = _resolve(library, place.split()) if is_code else [place]
    if not any(re.search(r":[1-9]\d*$", each) for each in places):
        return "\n    (no source line; is addr2line, from binutils, installed?)"
    return "".join(
        f"\n    {'called from ' * (i > 0)}{file}:{line}: {text}"
        for i, (file, line, text) in enumerate(_shown(library, places)[:4])
    )


def _shown(library: str, places: list[str]) -> list[tuple[str, int, str]]:
    root, objects = SOURCES.get(library, (Path(), ()))
    own = {os.path.normpath(file) for each in objects for file in each.files}
    parts = (place.rpartition(":") for place in places)
    found = [(os.path.normpath(file), int(n)) for file, _, n in parts if n.isdigit() and n != "0"]
    shown = list(dict.fromkeys(each for each in found if each[0] in own))
    shown = shown or [each for each in found[:1] if not each[0].startswith(_OURS)]
    return [(file, line, _text(root / file, line)) for file, line in shown]


def _resolve(library: str, addresses: list[str]) -> list[str]:
    """The line of each address and of the calls that were inlined there, innermost first."""
    new = [address for address in dict.fromkeys(addresses) if (library, address) not in _RESOLVED]
    if new and (tool := shutil.which("addr2line") or shutil.which("llvm-addr2line")):
        command = [tool, "-a", "-i", "-e", library, *new]
        output = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
        for address, lines in zip(new, re.split(r"(?m)^0x\w+\n", output)[1:], strict=False):
            places = [line.partition(" (discriminator")[0] for line in lines.splitlines()]
            _RESOLVED[library, address] = places
    return [line for address in addresses for line in _RESOLVED.get((library, address), ())]


def _text(file: Path, line: int) -> str:
    try:
        return file.read_text("utf-8-sig", "replace").split("\n")[line - 1].strip()[:160]
    except (OSError, IndexError):
        return ""
