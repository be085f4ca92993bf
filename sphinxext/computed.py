"""Writes the parts of the pages that a build computes, as Markdown files in _build/reports.

A page includes such a file by name. A report that fails fails the build.
"""

import subprocess
import sys

from sphinx.application import Sphinx

from scripts.sources import ROOT
from sphinxext import gpu_record, template_tests
from sphinxext.freshness import fingerprint
from sphinxext.reports import kernels, support
from sphinxext.template_tests import FOLDER

REPORTS = ("kernels", "support", "benchmarks")
_NOT_RUN = "This was **not run**, because this build ran only the page {}.\n"


def run_reports(app: Sphinx) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    _write("gpu_record", gpu_record.describe())
    _write("gpu_benchmarks", gpu_record.describe_benchmarks())
    if "kernels" in REPORTS:
        _report_tests(app.config.page)
    if "benchmarks" in REPORTS:
        _report_benchmarks(app.config.page)


def _report_tests(only: str) -> None:
    asked = only in ("kernels", "support")
    records = template_tests.collect(asked) if asked or not only else template_tests.current()
    parts = {"kernels": kernels.table, "summary": kernels.summary, "support": support.table}
    for name, render in parts.items():
        _write(name, render(records) if records else _NOT_RUN.format(only))


def _report_benchmarks(only: str) -> None:
    """In a process of its own, since the pages are forks of Sphinx's."""
    stamp, state = FOLDER / "benchmarks.uses", fingerprint(ROOT / "sphinxext/reports/benchmarks.py")
    if stamp.exists() and stamp.read_text() == state and only != "benchmarks":
        return
    stamp.unlink(missing_ok=True)
    if only not in ("", "benchmarks"):
        _write("benchmarks", _NOT_RUN.format(only))
        return
    print("Running the benchmark", flush=True)
    command = [sys.executable, "-m", "sphinxext.reports.benchmarks"]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        # Not an ExtensionError, which Sphinx would bury in a report about itself.
        sys.exit("error: the report for docs/benchmarks.md failed; the cause is above")
    _write("benchmarks", result.stdout)
    stamp.write_text(state)


def _write(name: str, text: str) -> None:
    path = FOLDER / f"{name}.md"
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
