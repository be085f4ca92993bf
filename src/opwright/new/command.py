"""The command lines of `opwright new`, `opwright add` and `opwright update`."""

import argparse
import functools
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opwright.new import adding, creating, project, record, updating, writing
from opwright.new.manifest import Template
from opwright.new.project import Files
from opwright.templates import TEMPLATES, template_path

_STATUS = "Exit status: 0 if all was written, 1 if writing failed, 2 for bad use."


class _Help(argparse.Action):
    """`--help`, followed by the examples, which are read only if it is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.format_help(), end="")
        for template in TEMPLATES:
            print(f"\nthe examples of the {template} template show how to:")
            for stem, example in Template(template).examples.items():
                print(f"  {stem:17}{example.shows}")
        parser.exit()


def add_parsers(subcommands: Any) -> None:
    def parser_for(name: str, command: Callable[..., list[str]], summary: str, text: str) -> Any:
        parser = subcommands.add_parser(
            name, help=summary, description=f"{text} {_STATUS}", add_help=name == "update"
        )
        if name != "update":
            parser.add_argument("-h", "--help", action=_Help, nargs=0, help="show this and exit")
        parser.set_defaults(run=functools.partial(_run, name, command))
        return parser

    text = "Write a project that builds and passes its tests as it is."
    new = parser_for("new", _new, "start a project from a template", text)
    new.add_argument("name", metavar="NAME", help="my-ops gives the package my_ops")
    new.add_argument(
        "--template",
        choices=TEMPLATES,
        default="cpp",
        help="cpp: C++ and CUDA kernels on the stable ABI (default); triton: Triton kernels; "
        "aten: every rule in C++, usable with no Python",
    )
    new.add_argument(
        "--examples",
        metavar="STEM",
        nargs="+",
        action="extend",
        help="the example operators to include: all (default), none, or their stems",
    )
    new.add_argument(
        "--dir", metavar="PATH", type=Path, help="a new or empty folder (default: ./NAME)"
    )

    text = "Copy an example operator of the project's template, with its tests, under a new name."
    add = parser_for("add", _add, "add an operator to a project, as a copy of an example", text)
    add.add_argument("name", metavar="NAME", help="the new operator, such as my_norm")
    add.add_argument("--like", metavar="STEM", required=True, help="the example to copy")

    text = "Replace the support files that you have not edited, and show how the others differ."
    update = parser_for("update", _update, "bring a project's support files up to date", text)
    for parser in (add, update):
        parser.add_argument(
            "--dir", metavar="PATH", type=Path, default=Path(), help="the project (default: here)"
        )


def _run(name: str, command: Callable[..., list[str]], arguments: argparse.Namespace) -> int:
    try:
        report = command(arguments)
    except ValueError as error:
        print(f"opwright {name}: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"opwright {name}: nothing was written: {error}", file=sys.stderr)
        return 1
    print("\n".join(report))
    return 0


def _new(arguments: argparse.Namespace) -> list[str]:
    folder = (arguments.dir or Path(arguments.name)).expanduser()
    made, files = creating.plan(arguments.name, arguments.template, arguments.examples or ["all"])
    project.write(files, folder)

    report = [f"Wrote the package {made.package} to {folder}. Next:\n"]
    report += [f"    cd {shlex.quote(str(folder))}"] if folder.resolve() != Path.cwd() else []
    report += [f"    {command}" for command in Template(made.template, made.package).commands]
    report += ["\nThere, `opwright add NAME --like STEM` starts your operator from an example."]
    if made.source is None:
        report += ["For CI to use Opwright, fill in OPWRIGHT_SOURCE in .github/workflows/ci.yml."]
    return report


def _add(arguments: argparse.Namespace) -> list[str]:
    with writing.locked(root := _project(arguments.dir)):
        made = record.load(root)
        addition = adding.plan(root, made, arguments.name, arguments.like)
        _write(root, made, addition.created, addition.replaced)
    return [
        *(f"created   {path}" for path in addition.created),
        *(f"changed   {path}" for path in addition.replaced),
        *(f"kept      {path}, which you have edited and the copy uses" for path in addition.edited),
        *(["If the copy fails, `opwright update` shows what to merge."] if addition.edited else []),
        f"\nops.{arguments.name} is a copy of {arguments.like}. Install the project again and run "
        f"`pytest tests/test_{arguments.name}.py`, then make it yours.",
    ]


def _update(arguments: argparse.Namespace) -> list[str]:
    with writing.locked(root := _project(arguments.dir)):
        made = record.load(root)
        update = updating.plan(root, made)
        _write(root, made, update.created, update.replaced)
    report = [
        *update.edited.values(),
        *(f"replaced  {path}" for path in update.replaced),
        *(f"created   {path}" for path in update.created),
        *(f"left out  {path}, which you have deleted" for path in update.deleted),
        *(f"kept      {path}, which you have edited" for path in update.edited),
        *(f"left      {path}, which is behind a link" for path in update.linked),
        *(f"held back {path}, which needs {what}" for path, what in update.waiting.items()),
    ]
    if update.lacks_summary:
        report += ["tests/conftest.py does not import tests/summary.py, so a tag will not publish."]
        report += ["Opwright's CHANGELOG.md has the line to add."]
    if update.edited:
        report += ["Above, `-` marks your lines and `+` Opwright's. Merge what you want of those."]
    if update.created or update.replaced:
        return [*report, "Install the project again, and run its tests."]
    return [*report, "No support file was changed." if report else "All support files are current."]


def _project(start: Path) -> Path:
    root = record.find(start.expanduser())
    if root in map(template_path, TEMPLATES):
        raise ValueError(f"{root} is Opwright's own template. Start with `opwright new`.")
    return root


def _write(root: Path, made: record.Record, created: Files, replaced: Files) -> None:
    if not (root / record.PATH).exists():
        created = created | {record.PATH: made.encode()}
    elif record.load(root) != made:
        replaced = replaced | {record.PATH: made.encode()}
    for path in created | replaced:
        if not (target := (root / path).resolve()).is_relative_to(root):
            raise ValueError(
                f"a link leads {path} out of the project, to {target}, so nothing was written. "
                "Put a copy in the place of the link."
            )
    writing.write(root, created, replaced)
