"""Runs the steps of `make gpu-check`, and keeps the record on disk up to date as they end."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

Result = dict[str, str]
Step = Callable[[float], Result]
"""Takes the time by which it must end, and returns an outcome and a detail."""

GRACE = 5  # seconds for a step that is interrupted to say how far it got
_STOP = threading.Event()


def not_run(reason: str) -> Result:
    return {"outcome": "not run", "detail": reason}


def execute(command: list[str], folder: Path, deadline: float) -> tuple[int | None, str]:
    """Return the command's exit status, or None if it had to be stopped, and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
        while (status := process.poll()) is None and time.monotonic() < deadline:
            if _STOP.wait(0.05):
                break
        if status is None:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return status, log.read()


def run_step(name: str, command: list[str], folder: Path, deadline: float) -> Result:
    if time.monotonic() >= deadline:
        return {"name": name} | not_run("the time was up before it could start")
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
        print(f"== {name}\n{output[-5000:]}", flush=True)
    return {"name": name} | result


class Record:
    """The JSON file. It lists every step from the first write on, so it is whole at any moment."""

    def __init__(self, path: Path, facts: dict[str, Any], names: list[str]) -> None:
        self.path = path
        self.facts: dict[str, Any] = facts | {"kernels": [], "benchmarks": None}
        unfinished = not_run("the check was stopped before this step ended")
        self.results = {name: {"name": name} | unfinished for name in names}

    def write(self) -> None:
        partial = self.path.with_suffix(".partial")
        record = self.facts | {"results": list(self.results.values())}
        partial.write_text(json.dumps(record, indent=1) + "\n")
        partial.replace(self.path)

    def run(
        self, steps: dict[str, Step], deadline: float, at_once: int, gather: Callable[[], Any]
    ) -> None:
        """Run some steps. After each, add the facts that `gather` returns, and write the file."""
        pool = ThreadPoolExecutor(at_once)
        try:
            running = {pool.submit(step, deadline): name for name, step in steps.items()}
            for future in as_completed(running):
                name, result = running[future], future.result()
                print(f"{name}: {result['outcome']} {result['detail']}", flush=True)
                self.results[name] |= result
                self.facts |= gather()
                self.write()
        except BaseException:
            _STOP.set()  # leave no process behind on the GPU
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            _STOP.clear()
