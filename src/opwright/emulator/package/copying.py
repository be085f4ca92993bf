"""Gives a setup.py a copy of its project, in which it may write what it likes."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# A project may hold gigabytes of these. Each is a link, until the script opens it for writing.
_DATA = {".png", ".jpg", ".jpeg", ".exr", ".mp4", ".npy", ".npz", ".ply", ".obj", ".bin", ".pt"}
_LARGE = 10**6  # bytes, for any other file


def copy_of(root: Path, top: Path) -> Path:
    """The copy lies below `top` as the project does below `/`, among links to its neighbours."""

    def left_out(folder: str, names: list[str]) -> list[str]:
        if folder != str(root) and not {"pyvenv.cfg", "conda-meta"}.isdisjoint(names):
            return names
        scratch = [name for name in names if Path(folder, name) == top.parent]
        return [".git", "__pycache__", "node_modules", *scratch]

    def copy_file(source: str, target: str) -> None:
        is_small = os.path.isfile(source) and os.path.getsize(source) < _LARGE
        is_copied = is_small and Path(source).suffix.lower() not in _DATA
        shutil.copy(source, target) if is_copied else os.symlink(source, target)

    def before_writing(event: str, arguments: Any) -> None:
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and not isinstance(arguments[0], int):
            _replace_links(Path(os.path.abspath(os.fsdecode(arguments[0]))), top)

    copy = top / root.relative_to("/")
    with contextlib.suppress(shutil.Error):  # a file that cannot be read is not needed either
        shutil.copytree(root, copy, symlinks=True, ignore=left_out, copy_function=copy_file)
    for parent in root.parents:
        _link_contents(parent, top / parent.relative_to("/"))
    # Many scripts ask git for the version. The clone borrows the history, and cannot change it.
    repository = next((each for each in (root, *root.parents) if (each / ".git").exists()), None)
    if repository and shutil.which("git"):
        clone = str(top.with_name("git"))
        subprocess.run(["git", "clone", "--quiet", "--bare", "--shared", repository, clone])
        os.environ["GIT_DIR"] = clone
    sys.addaudithook(before_writing)
    return copy


def _link_contents(folder: Path, into: Path) -> None:
    with contextlib.suppress(PermissionError):
        for entry in folder.iterdir():
            if not os.path.lexists(into / entry.name):
                (into / entry.name).symlink_to(entry)


def _replace_links(file: Path, top: Path) -> None:
    """See that a write to this file stays below `top`."""
    for path in (*reversed(file.parents), file):
        if (
            top in path.parents
            and path.is_symlink()
            and top not in (real := path.resolve()).parents
        ):
            path.unlink()
            if real.is_dir():
                path.mkdir()
                _link_contents(real, path)
            elif real.is_file():
                shutil.copy(real, path)
