"""Runs each template's kernel tests and audits, and keeps the record of what they showed.

Every table of kernels and audits on the site is made from these records.
"""

import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opwright.kernels.record import Record
from scripts.sources import ROOT, TEMPLATES
from sphinxext.freshness import fingerprint_of

FOLDER = ROOT / "_build" / "reports"
SIDE_BY_SIDE = {"OMP_WAIT_POLICY": "PASSIVE"}  # or idle threads spin on another process's core
Records = dict[str, Record | None]
"""By template. None stands for the Triton template where there is no Triton."""


def check(project: Path, package: str, path: Path) -> Record:
    """Run the tests, and write their record to `path`. Exit if a kernel is or could be wrong."""
    command = [sys.executable, "-m", "pytest", "-qx", "-rfE", "-m", "kernel or audit"]
    command += ["-p", "opwright.kernels.plugin", f"--check-kernels={package}"]
    path.unlink(missing_ok=True)
    command.append(f"--kernel-record={path}")
    environment = os.environ | SIDE_BY_SIDE
    result = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        cause = "is wrong" if result.returncode == 1 else "could not be tested"
        shown = result.stdout[-6000:] + result.stderr[-2000:]
        if gaps := re.findall(r"^UNCHECKED .*", result.stdout, re.MULTILINE):
            cause, shown = "has no check that can fail", "\n".join(gaps)
        # Not an ExtensionError, which Sphinx would bury in a report about itself.
        sys.exit(f"{shown}\nerror: A kernel of {package} {cause}.")
    record = Record().add_json(path.read_text())
    operators = {entry.name for entry in record.kernels.values() if "::" in entry.name}
    if missing := sorted(operators - {audit.operator for audit in record.audits.values()}):
        sys.exit(f"error: no test with the marker `audit` audits {', '.join(missing)}.")
    print(f"{package}: {result.stdout.splitlines()[-1]}", flush=True)
    return record


def current() -> Records | None:
    """Return the records, if none is out of date."""
    return collect() if all(map(_is_current, filter(_can_run, TEMPLATES))) else None


def collect(again: bool = False) -> Records:
    """Return the records, after running the tests that are out of date, or all of them `again`."""

    def record(template: str) -> Record | None:
        path, stamp = (FOLDER / f"{template}.{suffix}" for suffix in ("json", "uses"))
        if not _can_run(template):
            return None
        if _is_current(template) and not again:
            return Record().add_json(path.read_text())
        stamp.unlink(missing_ok=True)
        print(f"Testing the kernels of {template}", flush=True)
        state, result = _state(template), check(ROOT / template, template, path)
        stamp.write_text(state)
        return result

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(TEMPLATES, pool.map(record, TEMPLATES), strict=True))


def _can_run(template: str) -> bool:
    return template != "extension_triton" or bool(importlib.util.find_spec("triton"))


def _state(template: str) -> str:
    return fingerprint_of([template, "src/opwright"])


def _is_current(template: str) -> bool:
    stamp = FOLDER / f"{template}.uses"
    return stamp.exists() and stamp.read_text() == _state(template)
