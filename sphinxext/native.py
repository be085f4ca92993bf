"""Cuts excerpts out of the files that the build compiles, so that nothing is pasted.

An excerpt is the lines between the comments `[MARKER]` and `[/MARKER]`, or a whole file.
"""

import re
import textwrap
from pathlib import PurePath

from scripts.sources import ROOT

_MARKER = re.compile(r"\s*(?://|#) \[(/?\w[\w-]*)\]\s*")
_LANGUAGES = {
    ".c": "c",
    ".cpp": "cpp",
    ".h": "cpp",
    ".cu": "cuda",
    ".cuh": "cuda",
    ".py": "python",
    ".toml": "toml",
    ".txt": "cmake",
    ".yml": "yaml",
}


def language(path: str) -> str:
    return _LANGUAGES.get(PurePath(path).suffix, "text")


def markers(lines: list[str]) -> list[str | None]:
    """Return, for each line, the marker that it is: `name`, `/name` or None."""
    return [match[1] if (match := _MARKER.fullmatch(line)) else None for line in lines]


def line_numbers(path: str, marker: str | None = None) -> list[int]:
    """Return the numbers of an excerpt's lines, counting from 1."""
    if not (ROOT / path).is_file():
        raise ValueError(f"{path} does not exist")
    found = markers((ROOT / path).read_text().splitlines())
    begin, end = 0, len(found)
    if marker:
        for name in (marker, f"/{marker}"):
            if found.count(name) != 1:
                raise ValueError(
                    f"{path} has the marker [{name}] {found.count(name)} times, not once"
                )
        begin, end = found.index(marker), found.index(f"/{marker}")
    return [i + 1 for i in range(begin, end) if not found[i]]


def excerpt(path: str, marker: str | None = None) -> str:
    numbers = line_numbers(path, marker)
    lines = (ROOT / path).read_text().splitlines()
    text = textwrap.dedent("\n".join(lines[number - 1] for number in numbers))
    if not text.strip():
        raise ValueError(f"{path} has nothing between [{marker}] and [/{marker}]")
    return text.strip("\n")
