"""Runs the reports: scripts that compute a part of a look-up page during the build.

`sphinxext/reports/NAME.py` prints Markdown, and `docs/NAME.md` includes it. A report that fails
fails the build.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sphinx.application import Sphinx
from sphinx.util import logging

from scripts.sources import ROOT
from sphinxext import gpu_record
from sphinxext.freshness import fingerprint

REPORTS = ("kernels", "support", "benchmarks")
FOLDER = ROOT / "_build" / "reports"


def run_reports(app: Sphinx) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    _write("gpu_record", gpu_record.describe())
    _write("gpu_benchmarks", gpu_record.describe_benchmarks())
    run = partial(_run, app.config.page)
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, [name for name in REPORTS if name != "benchmarks"]))
    if "benchmarks" in REPORTS:
        run("benchmarks")  # with the machine to itself


def _run(only: str, name: str) -> None:
    stamp, state = FOLDER / f"{name}.uses", fingerprint(ROOT / f"sphinxext/reports/{name}.py")
    if stamp.exists() and stamp.read_text() == state and only != name:
        return
    stamp.unlink(missing_ok=True)
    if only and only != name:
        _write(name, f"This was **not run**, because this build ran only the page {only}.")
        return
    logging.getLogger(__name__).info(f"running the report for docs/{name}.md")
    command = [sys.executable, "-m", f"sphinxext.reports.{name}"]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        # Not an ExtensionError, which Sphinx would bury in a report about itself.
        sys.exit(f"error: the report for docs/{name}.md failed; the cause is above")
    _write(name, result.stdout)
    stamp.write_text(state)


def _write(name: str, text: str) -> None:
    path = FOLDER / f"{name}.md"
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
