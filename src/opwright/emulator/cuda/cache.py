"""Keeps what is built. Each product is named after all that went into it, and is made only once."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from filelock import FileLock, Timeout  # which torch depends on

MOST_BYTES = 4 * 10**9
_IN_USE = 600  # seconds. A build that is still running may need what was used this recently
_UNFINISHED = ".unfinished-"


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    found = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default, "opwright_emulator").resolve()
    found.mkdir(parents=True, exist_ok=True)
    return found


def path_of(name: str, ingredients: object) -> Path:
    key = ascii((torch.__file__, torch.__version__, ingredients))
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}_{name}"


def use(product: Path) -> bool:
    """Return whether it exists, and keep it from being the next to go."""
    try:
        os.utime(product)
    except OSError:
        return product.exists()
    return True


def get(product: Path, make: Callable[[Path], object]) -> Path:
    if not use(product):
        # The system frees the lock of a process that dies, and nobody sees half of a file.
        with FileLock(f"{product}.lock"):
            if not product.exists():
                with tempfile.TemporaryDirectory(prefix=f"{product}{_UNFINISHED}") as scratch:
                    make(Path(scratch, product.name))
                    Path(scratch, product.name).replace(product)
    return product


def folder_of(name: str, files: Mapping[str, str | bytes]) -> Path:
    """A folder that holds these texts."""

    def write(target: Path) -> None:
        target.mkdir()
        for file, text in files.items():
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (target / file).write_bytes(text.encode() if isinstance(text, str) else text)

    return get(path_of(name, files), write)


def tidy() -> None:
    """Remove what killed builds have left, and then the least recently used, down to the limit."""
    entries = []
    for path in folder().iterdir():
        with contextlib.suppress(OSError, Timeout):  # another process is at work on it
            if _UNFINISHED in path.name:
                with FileLock(f"{str(path).rpartition(_UNFINISHED)[0]}.lock", timeout=0):
                    _remove(path)
            else:
                files = path.rglob("*") if path.is_dir() else [path]
                size = sum(max(file.stat().st_size, 4096) for file in files)
                entries.append((path.stat().st_mtime, size, path))
    total = sum(size for _, size, _ in entries)
    for used, size, path in sorted(entries):
        if total <= MOST_BYTES or used > time.time() - _IN_USE:
            break
        _remove(path)
        total -= size


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
