"""The command line of `opwright new`."""

import argparse
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from opwright.new import names, project
from opwright.templates import TEMPLATES


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "new",
        help="start a project from a template",
        description="Write a project that builds and passes its tests as it is. "
        "Exit status: 0 if it was written, 1 if writing failed, 2 for bad use.",
    )
    parser.add_argument("name", metavar="NAME", help="my-ops gives the package my_ops")
    parser.add_argument(
        "--template",
        choices=TEMPLATES,
        default="cpp",
        help="cpp: C++ and CUDA kernels on the stable ABI (default); triton: Triton kernels; "
        "aten: every rule in C++, usable with no Python",
    )
    parser.add_argument(
        "--dir", metavar="PATH", type=Path, help="a new or empty folder (default: ./NAME)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    folder = (arguments.dir or Path(arguments.name)).expanduser()
    try:
        files = project.read(arguments.template)
        package = names.package_name(arguments.name, arguments.template, files)
        files = project.rename(files, arguments.template, package)
        project.write(files, folder)
    except ValueError as error:
        print(f"opwright new: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"opwright new: nothing was written to {folder}: {error}", file=sys.stderr)
        return 1

    print(f"Wrote the package {package} to {folder}. Next:\n")
    if folder.resolve() != Path.cwd():
        print(f"    cd {shlex.quote(str(folder))}")
    for command in first_commands(files[Path("README.md")].decode()):
        print(f"    {command}")
    print("\nREADME.md shows how to add your operator and how to remove the examples.")
    return 0


def first_commands(readme: str) -> list[str]:
    """A template's README opens with the commands that install and test it."""
    block = re.search(r"^```(?:sh|bash|shell)\n(.*?)^```", readme, re.M | re.S)
    return block[1].splitlines() if block else []
