"""Shows the record that `make gpu-check` writes, and whether it still holds."""

import json
from pathlib import Path

from benchmarks.tables import markdown, ratio_table
from opwright.kernels import states
from scripts.gpu_check import RECORD
from scripts.sources import kernel_digest
from sphinxext.reports.kernels import short_name

_NONE = "**There is no GPU record.** `make gpu-check` has not been run on a GPU"


def _heading(record: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    text = f"`make gpu-check` ran on **{record['gpu']}** with {versions}, last on {record['date']}."
    if record["sources"] != kernel_digest():
        return (
            f"**This record is stale:** the kernel sources had the hash `{record['sources']}` "
            f"then, and have `{kernel_digest()}` now. {text}"
        )
    return f"{text} The kernel sources (hash `{record['sources']}`) have not changed since."


def describe(path: Path = RECORD) -> str:
    if not path.exists():
        return f"{_NONE}, so nothing here vouches for the kernels on one.\n"
    record = json.loads(path.read_text())
    rows = [[step["name"], step["outcome"], step["detail"]] for step in record["results"]]
    parts = [f"{_heading(record)}\n", markdown(["Step", "Outcome", "Detail"], rows)]
    if kernels := record.get("kernels"):
        rows = [
            [f"`{short_name(k['name'])}`", k["kind"], states.describe(k["states"], "**")]
            for k in kernels
        ]
        parts.append(markdown(["Kernel", "Kind", "State"], rows))
    return "\n".join(parts)


def describe_benchmarks(path: Path = RECORD) -> str:
    if not path.exists():
        return f"{_NONE}, so there is no GPU figure.\n"
    record = json.loads(path.read_text())
    if not record["benchmarks"]:
        return f"{_heading(record)} Its benchmark did not finish.\n"
    figures = record["benchmarks"]
    left = figures.get("cases_left")
    stopped = f" Its benchmark was stopped with {left} cases left." if left else ""
    tables = ratio_table(figures["results"], figures.get("too_busy", []))
    return f"{_heading(record)}{stopped}\n\n{tables}"
