"""`opwright audit`. The operators run in a worker process, so that a crash is only a finding."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opwright.auditing.report import CRASHED, Finding, Report

_CRASH_HINT = (
    "Look for a read or write out of bounds, a pointer cast to the wrong dtype, a misaligned "
    "load or a division by zero. Memory that an earlier input corrupted can also crash a later one."
)


class BadUse(Exception):
    pass


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "audit",
        help="find the faults in an operator that opcheck passes",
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
        ("require", "fail if CHECK is unsupported or not run"),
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
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    names = ("require", "ignore", "only", "inductor", "seed")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    try:
        reports = _audit_in_workers(arguments.target, options)
    except BadUse as error:
        print(f"opwright audit: error: {error}", file=sys.stderr)
        return 2
    ok = all(report.ok for report in reports)
    if arguments.json:
        bodies = [json.loads(report.to_json()) for report in reports]
        print(json.dumps({"ok": ok, "reports": bodies}, indent=2))
    else:
        print("\n\n".join(map(str, reports)))
    return 0 if ok else 1


def _audit_in_workers(target: str, options: dict[str, Any]) -> list[Report]:
    """Start a worker, and after each crash another, which carries on from there."""
    found: dict[int, dict[str, Any]] = {}
    while True:
        status, events = _work({"target": target, "options": options, "found": found})
        plan, step = None, None
        for event in events:
            if "error" in event:
                raise BadUse(event["error"])
            if "operators" in event:
                plan = event
            elif "finding" in event:
                found.setdefault(event["case"], {})[event["finding"]["check"]] = event["finding"]
            elif "check" in event:
                step = event
        if plan is None:
            raise BadUse(f"the process {_ending(status)} while importing {target}")
        if "done" in events[-1]:
            if status != 0:
                print(f"opwright audit: afterwards the process {_ending(status)}", file=sys.stderr)
            break
        if step is None or _crashed_before(found.get(step["case"], {}), step["check"]):
            raise BadUse(f"the process {_ending(status)} outside any check")
        _record_crash(found.setdefault(step["case"], {}), step, plan["checks"], status)

    return [
        Report(name, [Finding(**found[case][check]) for check in plan["checks"]], plan["torch"])
        for case, name in enumerate(plan["operators"])
    ]


def _crashed_before(findings: dict[str, Any], check: str) -> bool:
    return check in findings and findings[check]["message"].startswith(CRASHED)


def _record_crash(
    findings: dict[str, Any], step: dict[str, Any], checks: list[str], status: int
) -> None:
    crash = Finding(
        step["check"],
        "failed",
        CRASHED,
        _CRASH_HINT,
        step["input"],
        "a result, or an error",
        f"the process {_ending(status)}",
        ignored=step["ignored"],
    )
    earlier = [finding["input"] for finding in findings.values() if finding["message"] == CRASHED]
    findings[crash.check] = asdict(crash)
    # Later checks start from the same inputs, so each would only crash in the same way.
    if step["on_sample"] or crash.input in earlier:
        for check in checks:
            reason = f"{CRASHED} in the {crash.check} check"
            findings.setdefault(check, asdict(Finding(check, "not run", reason)))


def _work(job: dict[str, Any]) -> tuple[int, list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
        log = Path(folder, "events.jsonl")
        log.touch()
        # What the operator prints goes to stderr, so that stdout holds only the report.
        process = subprocess.run(
            [sys.executable, "-m", "opwright.auditing.worker", str(log)],
            input=json.dumps(job).encode(),
            stdout=2,
        )
        lines = log.read_text(encoding="utf-8").splitlines(keepends=True)
    return process.returncode, [json.loads(line) for line in lines if line.endswith("\n")]


def _ending(status: int) -> str:
    if status < 0 and -status in list(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
