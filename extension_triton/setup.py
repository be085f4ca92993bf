# Support file: `opwright update` replaces it, unless you have edited it.
"""There is nothing to compile, so pyproject.toml describes the package. This file adds a lock."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import setuptools

ROOT = Path(__file__).resolve().parent


@contextlib.contextmanager
def exclusive_build() -> Iterator[None]:
    """Make builds take turns, because each packs whatever it finds in the same folders. The system
    frees this kind of lock when its process ends, even if that was killed."""
    if sys.platform == "win32" or "develop" in sys.argv:  # develop runs this file again, inside
        yield
        return
    import fcntl

    folder = os.open(ROOT, os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another build in {ROOT}", file=sys.stderr, flush=True)
            fcntl.flock(folder, fcntl.LOCK_EX)
        # These may hold a module that has since been deleted, or half of a killed build's work.
        for pattern in ("lib", "lib.*", "bdist.*"):
            for staging in ROOT.glob(f"build/{pattern}"):
                shutil.rmtree(staging)
        yield
    finally:
        os.close(folder)


with exclusive_build():
    setuptools.setup()
