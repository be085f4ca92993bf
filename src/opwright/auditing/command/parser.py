"""The command line of `opwright audit`."""

import argparse
import json
import sys
import textwrap
from typing import Any

from opwright.auditing.command.supervisor import SLOW_STEPS, USUAL_LIMIT, BadUse, audit_in_workers
from opwright.auditing.report import Report
from opwright.emulator.faults import BuildError
from opwright.emulator.package import description
from opwright.emulator.program import setting_up


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "audit",
        help="find bugs in an operator that opcheck does not report",
        description="Audit operators. Exit status: 0 if ok, 1 for failures, 2 for bad use.",
    )
    parser.add_argument(
        "target",
        metavar="MODULE:NAME",
        help="NAME holds a list of cases, each (op, samples), (op, samples, reference) or a dict "
        "of audit's arguments. MODULE is a module's name or the path of a .py file",
    )
    parser.add_argument("--json", action="store_true", help="print the reports as JSON")
    for option, text in (
        ("require", "fail if CHECK is unsupported, not run or passed in part"),
        ("ignore", "show a failure of CHECK, but accept it"),
        ("only", "run just CHECK"),
    ):
        parser.add_argument(
            f"--{option}",
            metavar="CHECK",
            action="extend",
            type=lambda names: names.split(","),
            help=f"{text} (repeat it, or separate names with commas)",
        )
    parser.add_argument(
        "--inductor", action="store_true", default=None, help="also compile with Inductor (slow)"
    )
    parser.add_argument("--seed", type=int, help="seed for the derived inputs (default: 0)")
    parser.add_argument(
        "--purpose",
        choices=("inference", "training"),
        help="leave out every derivative, or all but the first one in reverse mode",
    )
    parser.add_argument(
        "--eager-only",
        action="store_true",
        default=None,
        help="the operators need not work under torch.compile or torch.export",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=USUAL_LIMIT,
        help=f"the limit for one call (default: 60). One that may compile gets {SLOW_STEPS} times "
        "as long, and at least five minutes",
    )
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="run CUDA and Triton kernels on the CPU, as `opwright emulate` does",
    )
    description.add_options(parser)
    parser.add_argument(
        "--waive",
        metavar="KIND:FILE:LINE",
        action="append",
        type=lambda text: text.partition(":")[::2],
        help="accept a fault that the emulator finds there, as in out_of_bounds:scan.cu:41",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    names = ("require", "ignore", "only", "inductor", "seed", "purpose", "eager_only", "waive")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    reports: list[Report] = []
    ok = False

    def show(report: Report) -> None:
        """Print at once, so that a run that is stopped keeps what it has found."""
        if arguments.json:
            start = ",\n" if reports else '{\n  "reports": [\n'
            print(start + textwrap.indent(report.to_json(), "    "), end="", flush=True)
        else:
            print("\n" * bool(reports) + str(report), flush=True)
        reports.append(report)

    try:
        job = {"target": arguments.target, "options": options, "emulator": _emulator(arguments)}
        audit_in_workers(job, arguments.timeout, show)
        ok = all(report.ok for report in reports)
    except (BadUse, BuildError) as error:
        print(f"opwright audit: error: {error}", file=sys.stderr)
        return 2
    finally:
        if arguments.json and reports:
            print(f'\n  ],\n  "ok": {json.dumps(ok)}\n}}', flush=True)
    return 0 if ok else 1


def _emulator(arguments: argparse.Namespace) -> dict[str, Any] | None:
    sources = setting_up.sources_from(arguments)
    if sources["package"]:  # here there is no time limit
        from opwright.emulator.package import importing

        importing.compile_all(sources["package"])
    return sources if arguments.emulate or sources["csrc"] or sources["package"] else None


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, but got {text}")
    return float(text)
