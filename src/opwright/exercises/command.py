"""The command line."""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import Any

from opwright.exercises.catalogue import Exercise, exercises


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "exercise",
        help="list the exercises, start one, or check your answer",
        description="With no name, list the exercises. With a name, write that exercise's stub "
        "into the current folder. Exit status: 0, or 1 for a wrong answer, or 2 for bad use.",
        allow_abbrev=False,
    )
    parser.add_argument("name", metavar="NAME", nargs="?", help="the exercise")
    parser.add_argument("--check", action="store_true", help="check the file in the current folder")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    known = exercises()
    if arguments.name is None and not arguments.check:
        print(*(f"{each.name}  {each.teaches}" for each in known.values()), sep="\n")
        return 0
    if arguments.name not in known:
        problem = (
            f"there is no exercise {arguments.name!r}" if arguments.name else "name an exercise"
        )
        return _refuse(f"{problem}. They are {', '.join(known)}")
    exercise = known[arguments.name]
    return (_check if arguments.check else _start)(exercise, Path(exercise.stub.name))


def _start(exercise: Exercise, path: Path) -> int:
    try:
        with path.open("xb") as file:
            file.write(exercise.stub.read_bytes())
    except FileExistsError:
        return _refuse(f"{path} exists, and was left as it is. To start again, delete or rename it")
    except OSError as error:
        return _refuse(f"cannot write {path}: {error.strerror}")
    task = textwrap.fill(" ".join(exercise.task.split()), 100)
    print(f"Wrote {path}.\n\n{task}\n\nThen type: opwright exercise {exercise.name} --check")
    return 0


def _check(exercise: Exercise, path: Path) -> int:
    if not path.is_file():
        print(f"There is no {path} here. To write it, type: opwright exercise {exercise.name}")
        return 1
    from opwright.exercises.checking import check  # which imports torch

    is_right, text = check(exercise, path)
    print(f"{path} is right. {text}" if is_right else f"{path} is not right yet.\n\n{text}")
    return int(not is_right)


def _refuse(reason: str) -> int:
    print(f"opwright exercise: error: {reason}", file=sys.stderr)
    return 2
