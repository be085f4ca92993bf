"""Runs the steps of `make gpu-check`, and keeps the record on disk up to date as they end."""

import datetime
import json
import re
import runpy
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.sources import ROOT

Result = dict[str, Any]
group = runpy.run_path(str(ROOT / "src/opwright/processes.py"))["group"]  # it may not be installed

GRACE = 5  # seconds for a step that is interrupted to say how far it got
_STOP = threading.Event()


@dataclass(frozen=True)
class Step:
    name: str
    phase: str
    run: Callable[[float], Result]  # takes the time by which it must end
    inputs: str = ""  # a digest of its tests or its page. An edit to those voids its result


def not_run(reason: str) -> Result:
    return {"outcome": "not run", "detail": reason}


def execute(command: list[str], folder: Path, deadline: float) -> tuple[int | None, str]:
    """Return the command's exit status, or None if it had to be stopped, and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with group(command, GRACE, cwd=folder, stdout=log, stderr=log) as process:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                if _STOP.wait(0.05):
                    break
        log.seek(0)
        return status, log.read()


def run_step(name: str, command: list[str], folder: Path, deadline: float) -> Result:
    status, output = execute(command, folder, deadline)
    counts = re.findall(r"\d+ (?:passed|failed|skipped|errors?)\b", output[-400:])
    result = {"outcome": "failed" if status else "passed", "detail": ", ".join(counts)}
    if status is None:
        result["outcome"] = "timed out"
    elif status and (needs := re.search(r"^This page needs .*", output, re.M)):
        result = not_run(needs[0])
    elif not status and "skipped" in result["detail"] and "passed" not in result["detail"]:
        result = not_run("every test was skipped")
    if result["outcome"] in ("failed", "timed out"):
        print(f"== {name}\n{output[-2000:]}", flush=True)
    return {"name": name, "output": output} | result


class Record:
    """The JSON file. It lists every step from the first write on, so it is whole at any moment.

    It takes over the results that the file has for the same `facts`: GPU, versions and sources.
    All that a step prints goes to a file in `logs`.
    """

    def __init__(self, path: Path, facts: dict[str, Any], steps: list[Step], logs: Path) -> None:
        earlier = json.loads(path.read_text()) if path.exists() else {}
        if any(earlier.get(name) != value for name, value in facts.items()):
            earlier = {}
        self.path, self.logs = path, logs
        logs.mkdir(exist_ok=True)
        self.runs = 1 + max((r.get("run", 0) for r in earlier.get("results", [])), default=0)
        self.facts: dict[str, Any] = facts | {
            "date": datetime.date.today().isoformat(),
            "kernels": earlier.get("kernels", []),
            "benchmarks": earlier.get("benchmarks"),
        }
        kept = {(r["name"], r.get("inputs")): r for r in earlier.get("results", [])}
        waiting = not_run("no run has reached it yet")
        self.results = {
            s.name: kept.get((s.name, s.inputs), {"name": s.name} | waiting) for s in steps
        }

    def outcome(self, step: Step) -> str | None:
        """Return None for a step that has not been tried."""
        return self.results[step.name]["outcome"] if self.last_run(step) else None

    def last_run(self, step: Step) -> int:
        """Return the number of the run that last tried the step, or 0."""
        return self.results[step.name].get("run", 0)

    def write(self) -> None:
        partial = self.path.with_suffix(".partial")
        record = self.facts | {"results": list(self.results.values())}
        partial.write_text(json.dumps(record, indent=1) + "\n")
        partial.replace(self.path)

    def run(
        self, steps: list[Step], deadline: float, at_once: int, gather: Callable[[Any], Any]
    ) -> None:
        """Run the steps that time allows. After each, `gather` renews the facts for the file."""

        def attempt(step: Step) -> Result | None:
            if (began := time.monotonic()) >= deadline:
                return None
            result = step.run(deadline)
            log = self.logs / (re.sub(r"\W+", "_", step.name) + ".log")
            log.write_text(result.pop("output", ""))
            return result | {"seconds": round(time.monotonic() - began)}

        pool = ThreadPoolExecutor(at_once)
        try:
            running = {pool.submit(attempt, step): step for step in steps}
            for future in as_completed(running):
                step, result = running[future], future.result()
                if result:
                    print(f"{step.name}: {result['outcome']} {result['detail']}", flush=True)
                    self.results[step.name] |= result | {"inputs": step.inputs, "run": self.runs}
                    self.facts |= gather(self.facts)
                    self.write()
        except BaseException:
            _STOP.set()  # leave no process behind on the GPU
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            _STOP.clear()
