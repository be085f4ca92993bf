"""Reads a template or a project, renames a template in memory, and writes it to a new folder."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from opwright.new import writing
from opwright.templates import template_path

Files = dict[Path, bytes]
CPP = (".cpp", ".cc", ".cu", ".h", ".hpp", ".cuh")

# What building and testing leave behind. pyproject.toml keeps the same out of the tool's wheel.
LEFTOVERS = (
    *("*.egg-info", "*.o", "*.pyc", "*.so", ".*_cache", ".DS_Store", ".git", ".venv"),
    *("__pycache__", "_build_info.json", "build", "dist", "uv.lock", "venv", "wheelhouse"),
)
# The comments by which the site cuts excerpts out of a source file.
_SITE_MARKER = re.compile(rb"^[ \t]*(?://|#) \[/?\w[\w-]*\][ \t]*\n", re.M)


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


def plain(text: bytes) -> bytes:
    """Return `text` without the site's markers, and with Unix line ends."""
    return _SITE_MARKER.sub(b"", text.replace(b"\r\n", b"\n"))


def read_plain(template: str) -> Files:
    return {path: plain(text) for path, text in read(template).items()}


def read_sources(root: Path, folders: list[str]) -> Files:
    """Return the C++, CUDA and Python files in these folders of a project."""
    paths = (path for folder in folders for path in sorted((root / folder).rglob("*")))
    sources = (path for path in paths if path.suffix in (*CPP, ".py") and path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in sources}


def spellings(package: str) -> list[bytes]:
    """The name as that of a package, a distribution and a macro."""
    return [name.encode() for name in (package, package.replace("_", "-"), package.upper())]


def rename(files: Files, template: str, package: str) -> Files:
    """Put `package` wherever the template's name is, in paths and in contents."""
    new = dict(zip(spellings(f"extension_{template}"), spellings(package), strict=True))
    old = re.compile(b"|".join(new))

    def renamed(text: bytes) -> bytes:
        return old.sub(lambda match: new[match[0]], text)

    return {Path(os.fsdecode(renamed(bytes(path)))): renamed(text) for path, text in files.items()}


def write(files: Files, folder: Path) -> None:
    """Write into a new or empty folder. After a failure or a signal, all is as it was before."""
    folder = Path(os.path.realpath(folder))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} exists and is not a folder. Choose another with --dir.")
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose a new or empty folder with --dir.")
    writing.write(folder, files, {})
