"""Tells that preprocessing a source again would give the same text, without running the compiler.

A note holds for as long as no file that was read has changed, and no file has appeared where the
compiler would find it first.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from opwright.emulator.cuda import cache

CLOCK_STEP = 2 * 10**7  # in nanoseconds. A file's date may be this much too early
_INCLUDE = re.compile(rb'include(?:_next)?\W*?["<]([^">\n]+)[">]')


def stamps(paths: Iterable[str | Path]) -> list[tuple[int, ...]]:
    """What any edit changes. The first number is the time of that edit, which nobody can set."""
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in map(os.stat, paths)]


def _state(libraries: list[str], candidates: list[str], searched: list[str]) -> str:
    own = [(path, Path(path).read_bytes()) for path in candidates if os.path.isfile(path)]
    # A header or a folder here could hide one that a library's header includes.
    names = [sorted(os.listdir(folder)) if os.path.isdir(folder) else [] for folder in searched]
    names = [[n for n in each if re.fullmatch(r"(?!__py)[\w+-]+(\.h\w*)?", n)] for each in names]
    return hashlib.sha256(repr((stamps(libraries), own, names)).encode()).hexdigest()


def recall(note: Path) -> Any:
    """Return what was given to `remember`, or None if the note is missing or no longer holds."""
    with suppress(OSError, ValueError):
        watched, digest, result = json.loads(note.read_text())
        if _state(*watched) == digest and cache.use(note):
            return result
    return None


def remember(
    note: Path, result: Any, began: int, read: dict[str, bool], searched: list[str]
) -> None:
    """The compiler started at the time `began`, and `read` files, each with whether it is the
    user's. The user told it to look in the folders `searched`. It also looks beside each file."""
    with suppress(OSError):  # as when `#line` names a file that does not exist
        own, candidates = [os.path.abspath(file) for file in read if read[file]], set[str]()
        for file in own:
            names = [*map(os.fsdecode, _INCLUDE.findall(Path(file).read_bytes()))]
            names += [os.path.relpath(file, f) for f in searched if file.startswith(f + os.sep)]
            folders = [os.path.dirname(file), *searched]
            candidates |= {file, *(os.path.join(f, name) for f in folders for name in names)}
        libraries = [file for file in read if not read[file]]
        digest = _state(*(watched := (libraries, sorted(candidates), searched)))
        existing = [*libraries, *filter(os.path.isfile, candidates)]
        if max(stamps(existing))[0] < began - CLOCK_STEP:
            note.unlink(missing_ok=True)
            cache.get(note, lambda path: path.write_text(json.dumps([watched, digest, result])))
