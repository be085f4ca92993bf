"""What a project builds, and the options of the command line that say so."""

import argparse
import glob
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

from opwright.emulator.cuda.given_flags import preprocessor_flags
from opwright.emulator.faults import BuildError


class Extension(TypedDict):
    name: str  # by which it is imported, or "" if it only registers operators
    sources: list[str]
    cxx: list[str]  # this and the next two are flags, with whole paths
    nvcc: list[str]
    link: list[str]


class Package(TypedDict):
    root: str
    generated: str  # a folder like `root`, with the files that setup.py writes
    extensions: list[Extension]
    path: list[str]  # the folders that hold its Python packages
    folders: dict[str, str]  # for a package that lies elsewhere
    warnings: list[str]  # about flags that would break its real build


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--package", metavar="DIR", help="build the extensions that DIR/setup.py lists"
    )
    parser.add_argument(
        "--source",
        metavar="FILE",
        action="append",
        default=[],
        help="build this file, or those that match it, for a project with no setup.py (repeatable)",
    )
    parser.add_argument("--csrc", metavar="DIR", help="build every source in this folder")
    parser.add_argument(
        "--pybind",
        metavar="NAME",
        help="the name by which the module of --source or --csrc is imported, such as my_ops._C",
    )
    parser.add_argument(
        "--flags", default="", help='more flags to compile with, as in --flags="-DFAST -Iinclude"'
    )


def from_options(given: argparse.Namespace) -> Package | None:
    """Return the package that --package or --source names."""
    if sum(map(bool, (given.package, given.source, given.csrc))) > 1:
        raise BuildError("choose one of --package, --source and --csrc")
    if given.csrc and not Path(given.csrc).is_dir():
        raise BuildError(f"--csrc expects a folder, but got {given.csrc}")
    if given.pybind and not (given.csrc or given.source):
        raise BuildError("--pybind needs --csrc DIR or --source FILE")
    if given.flags and not (given.csrc or given.source or given.package):
        raise BuildError("--flags needs --package DIR, --csrc DIR or --source FILE")
    if not (given.package or given.source):
        return None
    package = _read(Path(given.package).resolve()) if given.package else _named(given)
    for warning in package["warnings"]:
        print(f"opwright: warning: in setup.py, {warning}", file=sys.stderr)
    for extension in package["extensions"]:
        for flags in (extension["cxx"], extension["nvcc"]):
            flags.append(shlex.join(preprocessor_flags([given.flags])))
    return package


def _named(given: argparse.Namespace) -> Package:
    files: list[str] = []
    for pattern in given.source:
        found = [pattern] if Path(pattern).is_file() else sorted(glob.glob(pattern, recursive=True))
        if not found:
            raise BuildError(f"--source names no file: {pattern}")
        files += [str(Path(file).resolve()) for file in found]
    only = Extension(name=given.pybind or "", sources=files, cxx=[], nvcc=[], link=[])
    root = str(Path.cwd())
    return Package(root=root, generated=root, extensions=[only], path=[], folders={}, warnings=[])


def _read(root: Path) -> Package:
    if not (root / "setup.py").is_file():
        raise BuildError(
            f"there is no setup.py in {root}. For a project with another build system, name its "
            "files with --source, and its module with --pybind."
        )
    with tempfile.TemporaryDirectory(prefix="opwright-setup-") as scratch:
        command: list[str | Path] = [
            sys.executable,
            "-P",
            "-B",
            "-m",
            f"{__package__}.setup_script",
            root,
            scratch,
        ]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if not (answer := Path(scratch, "answer.json")).exists():
            output = (
                (done.stdout + done.stderr).decode(errors="replace").replace(f"{scratch}/copy", "")
            )
            ending = f"failed:\n{output.strip()}" if done.returncode else "never calls setup()."
            raise BuildError(f"{root / 'setup.py'} {ending}")
        package: Package = json.loads(answer.read_text())
    if not package["extensions"]:
        raise BuildError(
            f"{root / 'setup.py'} lists no extension that has sources. If it builds one only when "
            "an environment variable is set, set that. If it hands the build to another tool, name "
            "the files with --source, and the module with --pybind."
        )
    return package
