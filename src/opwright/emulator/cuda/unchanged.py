"""Tells that preprocessing a source again would give the same text, without running the compiler.

A note lists the files that were read, and the folders where a new header could take the place of
one of them. It holds for as long as none of those changes. In any doubt, no note is written.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

CLOCK_STEP = 2 * 10**9  # in nanoseconds. Two edits this close may leave a file with the same date


def stamps(paths: Iterable[str | Path]) -> list[tuple[int, ...]]:
    """What any edit changes. The first number is the time of that edit, which nobody can set."""
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in map(os.stat, paths)]


def _digest(found: list[tuple[int, ...]]) -> str:
    return hashlib.sha256(repr(found).encode()).hexdigest()


def recall(note: Path) -> Any:
    """Return what was given to `remember`, or None if the note is missing or no longer holds."""
    with suppress(OSError):
        paths, digest, result = json.loads(note.read_text())
        if _digest(stamps(paths)) == digest:
            return result
    return None


def remember(
    note: Path, result: Any, began: int, read: set[str], own: set[str], searched: Sequence[str]
) -> None:
    """The compiler started at the time `began`. Of the files that it `read`, `own` are the user's.
    It looked for headers in the folders `searched`, and beside each file."""
    folders = {*searched, *map(os.path.dirname, own)}
    parents = set(map(os.path.dirname, read))
    below = {p[len(f) + 1 :] for p in parents for f in folders if f"{p}/".startswith(f"{f}/")}
    rivals = {os.path.join(folder, name) for folder in folders for name in {"", *below}}
    paths = sorted({*read, *filter(os.path.isdir, rivals)})
    with suppress(OSError):  # as when `#line` names a file that does not exist
        # What `__has_include` looked for in vain, or in a folder not yet made, leaves no trace.
        if not all(map(os.path.isdir, searched)) or any(map(_looks_for_headers, own)):
            return
        found = stamps(paths)
        if max(found)[0] < began - CLOCK_STEP:
            with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as file:
                json.dump([paths, _digest(found), result], file)
            os.replace(file.name, note)


def _looks_for_headers(path: str) -> bool:
    return b"__has_include" in Path(path).read_bytes()
