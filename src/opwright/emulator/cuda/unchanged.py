"""Tells that preprocessing a source again would give the same text, without running the compiler.

A note holds for as long as nothing changes in the libraries' headers that were read, or anywhere in
the folders where the user's own headers could be. If a header could also come from elsewhere, the
note is kept in memory, and serves only this process.
"""

import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

CLOCK_STEP = 2 * 10**9  # in nanoseconds. Two edits this close may leave a file with the same date
MOST_FILES = 2000  # in the user's folders. With more, preprocessing is as quick as looking at them
_LEAVES_ITS_FOLDER = re.compile(rb'include\W*["<](/|[^">]*\.\./)')
_IN_MEMORY: dict[Path, list[Any]] = {}


def stamps(paths: Iterable[str | Path]) -> list[tuple[int, ...]]:
    """What any edit changes. The first number is the time of that edit, which nobody can set."""
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in map(os.stat, paths)]


def _state(files: list[str], folders: list[str]) -> tuple[str, int]:
    """Return a digest of the files and of all that is in the folders, and the last edit's time."""
    inside = (
        os.path.join(parent, name)
        for folder in folders
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in ("", *names)
    )
    if len(paths := sorted(itertools.islice(inside, MOST_FILES))) == MOST_FILES:
        raise ValueError("too many files to watch")
    found = stamps(files + paths)
    return hashlib.sha256(repr(found).encode()).hexdigest(), max(found)[0]


def recall(note: Path) -> Any:
    """Return what was given to `remember`, or None if the note is missing or no longer holds."""
    with suppress(OSError, ValueError):
        files, folders, digest, result = _IN_MEMORY.get(note) or json.loads(note.read_text())
        if _state(files, folders)[0] == digest:
            return result
    return None


def remember(
    note: Path, result: Any, began: int, read: dict[str, bool], searched: list[str], lasts: bool
) -> None:
    """The compiler started at the time `began`, and `read` files, each with whether it is the
    user's. The user told it to look in the folders `searched`. It also looks beside each file.
    The note is written only if it `lasts`."""
    own = list(filter(read.get, read))
    files, folders = sorted(read), sorted({*searched, *(os.path.dirname(p) or "." for p in own)})
    _IN_MEMORY.pop(note, None)
    with suppress(OSError):  # as when `#line` names a file that does not exist
        try:
            digest, last_edit = _state(files, folders)
        except ValueError:
            (digest, last_edit), folders, lasts = _state(files, []), [], False
        if last_edit >= began - CLOCK_STEP:
            return
        record = [files, folders, digest, result]
        if not lasts or any(_LEAVES_ITS_FOLDER.search(Path(path).read_bytes()) for path in own):
            _IN_MEMORY[note] = record
            return
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as file:
            json.dump(record, file)
        os.replace(file.name, note)
