"""The `opwright` command. Each subcommand adds its own parser, and sets `run` on it."""

import argparse
from collections.abc import Sequence

from opwright.auditing.command import parser as audit_command
from opwright.emulator.program import command as emulate_command
from opwright.exercises import command as exercise_command
from opwright.new import command as new_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="opwright", description="Tools for PyTorch custom operators."
    )
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    audit_command.add_parser(subcommands)
    emulate_command.add_parser(subcommands)
    exercise_command.add_parser(subcommands)
    new_command.add_parsers(subcommands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
