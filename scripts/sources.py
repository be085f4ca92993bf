"""Hashes of source files, for deciding what is out of date. Standard library only."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEMPLATES = ("extension_cpp", "extension_triton", "extension_aten")


def is_leftover(name: str) -> bool:
    """Whether a file or folder of this name is made by a build, a test run or an editor."""
    return (
        name in ("build", "dist", "__pycache__")
        or name.startswith(".")
        or name.endswith((".egg-info", ".so", "~"))
    )


def source_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not is_leftover(name))
        yield from (Path(folder, name) for name in sorted(names) if not is_leftover(name))


def digest(paths: Iterable[str], *facts: object, root: Path = ROOT) -> str:
    """Hash the names and contents of the files under `paths`, and some further facts."""
    sha = hashlib.sha256(repr(facts).encode())
    for path in paths:
        for file in source_files(root / path):
            sha.update(file.relative_to(root).as_posix().encode())
            sha.update(hashlib.sha256(file.read_bytes()).digest())
    return sha.hexdigest()


def kernel_digest(root: Path = ROOT) -> str:
    """What the GPU record is valid for."""
    found = (*root.glob("extension_cpp/*.py"), *root.glob("extension_cpp/src/**/*.py"))
    python = sorted(str(path.relative_to(root)) for path in found)
    return digest(["extension_cpp/csrc", *python, "extension_triton/src"], root=root)[:16]
