"""Reads a template, renames it in memory, and writes all of it or nothing."""

import os
import re
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from pathlib import Path

from opwright.templates import template_path

Files = dict[Path, bytes]

# What building and testing leave behind. pyproject.toml keeps the same out of the tool's wheel.
LEFTOVERS = (
    *("*.egg-info", "*.o", "*.pyc", "*.so", ".*_cache", ".DS_Store", ".git", ".venv"),
    *("__pycache__", "_build_info.json", "build", "dist", "uv.lock", "venv", "wheelhouse"),
)


def read(template: str) -> Files:
    """Return a template's files by their relative paths, without build leftovers."""

    def wanted(names: list[str]) -> list[str]:
        return sorted(n for n in names if not any(fnmatch(n, pattern) for pattern in LEFTOVERS))

    root, files = template_path(template), {}
    for parent, folders, names in os.walk(root):
        folders[:] = wanted(folders)
        for path in (Path(parent, name) for name in wanted(names)):
            files[path.relative_to(root)] = path.read_bytes()
    return files


def rename(files: Files, template: str, package: str) -> Files:
    """Put `package` wherever the template's name is, in paths and in contents."""
    spellings = {
        f"extension_{template}".encode(): package,
        f"extension-{template}".encode(): package.replace("_", "-"),
        f"extension_{template}".upper().encode(): package.upper(),
    }
    old = re.compile(b"|".join(spellings))

    def renamed(text: bytes) -> bytes:
        return old.sub(lambda match: spellings[match[0]].encode(), text)

    return {Path(os.fsdecode(renamed(bytes(path)))): renamed(text) for path, text in files.items()}


def write(files: Files, folder: Path) -> None:
    """Write into a new or empty folder. After a failure or Ctrl-C, all is as it was before."""
    folder = Path(os.path.realpath(folder))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} exists and is not a folder. Choose another with --dir.")
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose a new or empty folder with --dir.")

    with ExitStack() as undo:
        for name, content in files.items():
            path = folder / name
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    undo.callback(_remove_if_empty, parent)
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(content)
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
