"""Puts lines of the user's source in place of the addresses in the runtime's reports."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

# For each loaded library: the folder that its files are named from, and those that are the user's.
SOURCES: dict[str, tuple[Path, frozenset[str]]] = {}
_OURS = str(Path(__file__).resolve().with_name("include"))
_PLACE = re.compile(r"<<(.*?)\|(.*?)>>")


def with_source(detail: str) -> str:
    return _PLACE.sub(lambda match: _lines(match[1], match[2]), detail)


def lines_differ(detail: str) -> bool:
    """Whether the two places in this report are known to be reached through different lines."""
    one, other = (_resolve(name, tuple(place.split())) for name, place in _PLACE.findall(detail))
    are_known = all(re.search(r":[1-9]\d*$", line) for line in one + other)
    return are_known and any(a != b for a, b in zip(one, other, strict=False))


def _lines(library: str, place: str) -> str:
    root, files = SOURCES.get(library, (Path(), frozenset()))
    is_code = not place or place.startswith(" 0x")
    places = _resolve(library, tuple(place.split())) if is_code else [place]
    own = {os.path.normpath(file) for file in files}
    found = [
        (os.path.normpath(file), line) for file, _, line in (p.rpartition(":") for p in places)
    ]
    found = [(file, line) for file, line in found if line.isdigit() and line != "0"]
    if not found:
        return "\n    (no source line; is addr2line, from binutils, installed?)"
    shown = list(dict.fromkeys(each for each in found if each[0] in own))
    shown = shown or [each for each in found[:1] if not each[0].startswith(_OURS)]
    return "".join(
        f"\n    {'called from ' * (i > 0)}{file}:{line}: {_text(root / file, int(line))}"
        for i, (file, line) in enumerate(shown[:4])
    )


@functools.cache
def _resolve(library: str, addresses: tuple[str, ...]) -> list[str]:
    """The line of each address and of the calls that were inlined there, innermost first."""
    tool = shutil.which("addr2line") or shutil.which("llvm-addr2line")
    if not (tool and addresses):
        return []
    command = [tool, "-i", "-e", library, *addresses]
    output = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    return [line.partition(" (discriminator")[0] for line in output.splitlines()]


def _text(file: Path, line: int) -> str:
    try:
        return file.read_text("utf-8-sig", "replace").split("\n")[line - 1].strip()[:160]
    except (OSError, IndexError):
        return ""
