"""Starts a worker and watches it. After a crash or a hang, another carries on from there."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from opwright import processes
from opwright.auditing.report import Finding, Report

USUAL_LIMIT = 60.0
SLOW_STEPS = 5
"""A step that may compile has this many times the limit, and importing the cases twice that. A
limit below the usual one is meant for kernels, and does not shorten these."""


class BadUse(Exception):
    pass


@dataclass
class Progress:
    show: Callable[[Report], object]
    reports: list[Report] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """What the checks of the unfinished case have found."""
    cases: int = 0
    step: dict[str, Any] | None = None
    restart: dict[str, Any] | None = None
    done: bool = False

    def take(self, event: dict[str, Any]) -> None:
        if "error" in event:
            raise BadUse(event["error"])
        if "report" in event:
            body = event["report"]
            findings = list(map(Finding.from_json, body["findings"]))
            self.reports.append(Report(**body | {"findings": findings}))
            self.results, self.step = [], None
            _show("")
            self.show(self.reports[-1])
        elif "result" in event:
            self.results.append(event["result"])
        elif "check" in event:
            self.step = event
        elif "importing" not in event:  # which only shows that the time is not the kernel's
            vars(self).update(event)


def audit_in_workers(job: dict[str, Any], timeout: float, show: Callable[[Report], object]) -> None:
    """Audit each case, and hand its report to `show` as soon as there is one."""
    progress, crash = Progress(show), None
    while True:
        progress = Progress(show, progress.reports, progress.results)
        known = {"done": len(progress.reports), "results": progress.results, "crash": crash}
        try:
            status = _work(job | known, progress, timeout)
        except (KeyboardInterrupt, SystemExit):
            _show_unfinished(progress)
            raise
        ending = _ending(status, _limit(progress, timeout))
        if progress.done:
            if status != 0:
                print(f"opwright audit: afterwards the process {ending}", file=sys.stderr)
            return
        if not progress.cases:
            raise BadUse(f"the process {ending} while importing {job['target']}")
        if progress.restart:
            crash = progress.restart
        elif step := progress.step:
            crash = {key: step[key] for key in ("check", "call", "by_reference", "on_sample")}
            crash |= {"ending": f"the process {ending}", "hung": status is None}
        else:
            raise BadUse(f"the process {ending} outside any check")


def _show_unfinished(progress: Progress) -> None:
    findings = (Finding.from_json(result["finding"]) for result in progress.results)
    if failures := [str(finding) for finding in findings if finding.outcome == "failed"]:
        heading = f"opwright audit: stopped in case {len(progress.reports)}. It had failed so far:"
        print(heading, *failures, sep="\n", file=sys.stderr)


def _limit(progress: Progress, timeout: float) -> float:
    slow = SLOW_STEPS * max(timeout, USUAL_LIMIT)
    if progress.step is None:
        return 2 * slow
    return slow if progress.step["slow"] else timeout


def _work(job: dict[str, Any], progress: Progress, timeout: float) -> int | None:
    """Run a worker to its end and return its status, or None if it had to be stopped."""
    with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
        log, order = Path(folder, "events.jsonl"), Path(folder, "job.json")
        log.touch()
        order.write_text(json.dumps(job), encoding="utf-8")
        with _worker(order, log) as process, log.open("rb") as events:
            unread, last = b"", time.monotonic()
            while True:
                status = process.poll()
                *lines, unread = (unread + events.read()).split(b"\n")
                for line in lines:
                    progress.take(json.loads(line))
                last = time.monotonic() if lines else last
                waited = time.monotonic() - last
                if status is not None or waited > _limit(progress, timeout):
                    return status
                _show(_describe(progress, waited))
                time.sleep(0.05)


@contextlib.contextmanager
def _worker(order: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """However the block ends, the worker and all that it started end too."""

    def stop(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            with contextlib.suppress(ValueError):  # Only the main thread may handle signals.
                stack.callback(signal.signal, number, signal.signal(number, stop))
        # What the operator prints goes to stderr, so that stdout holds only the report.
        command = [sys.executable, "-m", "opwright.auditing.command.worker", str(log)]
        stack.callback(_show, "")
        with order.open("rb") as job, processes.group(command, stdin=job, stdout=2) as process:
            yield process


def _describe(progress: Progress, waited: float) -> str:
    text = "importing the cases"
    if step := progress.step:
        case = f"{len(progress.reports) + 1}/{progress.cases}"
        text = f"{case} {step['operator']}: {step['running']}"
    return text + f", waiting for {waited:.0f} s" * (waited >= 2)


def _show(text: str) -> None:
    """Keep one line of progress, on a terminal only."""
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r\x1b[K{text[:width]}\r", end="", file=sys.stderr, flush=True)


def _ending(status: int | None, limit: float) -> str:
    if status is None:
        return f"was stopped after {limit:g} seconds without progress"
    if status < 0 and -status in list(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
