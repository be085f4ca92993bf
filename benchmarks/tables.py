"""Results as Markdown tables. Standard library only."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]
RIVAL_NAMES = {"eager": "Eager", "inductor": "Inductor", "limit": "Memory limit"}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def work(result: Result) -> str:
    return f"{result['operator']}, {result['work']}"


def label(result: Result) -> str:
    notes = [result["dtype"], "×".join(map(str, result["shape"]))]
    notes += ["transposed"] * result["transposed"] + ["1 thread"] * (result["threads"] == 1)
    notes += [result["template"]] * (result["template"] != "extension_cpp")
    return ", ".join(notes)


def _ratio(result: Result, rival: str) -> str:
    if not (found := result["versus"].get(rival)):
        return ""
    loses = round(found["ratio"], 2) > 1 and rival != "limit"
    value = f"**{found['ratio']:.2f}**" if loses else f"{found['ratio']:.2f}"
    return f"{value} ±{(found['high'] - found['low']) / 2:.2f}"


def ratio_table(results: list[Result]) -> str:
    """One table for each kind of work. A ratio in bold is a loss to eager or to Inductor."""
    header = ["Case", *RIVAL_NAMES.values(), "µs", "GB/s", "Peak MB (eager)"]
    ordered = sorted(results, key=lambda r: (work(r), r["dtype"], r["output_mb"]))
    text = ""
    for title, group in itertools.groupby(ordered, work):
        rows = [
            [
                label(r),
                *(_ratio(r, rival) for rival in RIVAL_NAMES),
                f"{r['microseconds']:.0f}",
                f"{r['gb_per_second']:.0f}",
                f"{r['peak_mb']:.1f} ({r['eager_peak_mb']:.1f})",
            ]
            for r in group
        ]
        text += f"**{title}**\n\n{markdown(header, rows)}\n"
    return text
