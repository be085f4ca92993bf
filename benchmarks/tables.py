"""Results as Markdown tables. Standard library only."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]
RIVAL_NAMES = {
    "eager": "Eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "dense": "Dense softmax",
    "limit": "Memory limit",
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def work(result: Result) -> str:
    return f"{result['operator']}, {result['work']}"


def label(result: Result) -> str:
    notes = [result["dtype"], "×".join(map(str, result["shape"])), *result.get("notes", [])]
    notes += ["transposed"] * result["transposed"] + ["1 thread"] * (result["threads"] == 1)
    notes += [result["template"]] * (result["template"] != "extension_cpp")
    return ", ".join(notes)


def _ratio(result: Result, rival: str) -> str:
    if not (found := result["versus"].get(rival)):
        return "busy" * (rival in result.get("unsteady", []))
    # A loss is one that three rounds in four agree on.
    loses = round(min(found["ratio"], found["low"]), 2) > 1 and rival != "limit"
    value = f"**{found['ratio']:.2f}**" if loses else f"{found['ratio']:.2f}"
    return f"{value}\N{NO-BREAK SPACE}±{(found['high'] - found['low']) / 2:.2f}"


def _faults(result: Result) -> str:
    faults = result.get("page_faults")
    return f"{faults[result['template']]:.0f} ({faults['eager']:.0f})" if faults else ""


def ratio_table(results: list[Result], too_busy: Sequence[Result] = ()) -> str:
    """One table for each kind of work, with a loss in bold. `too_busy` has cases with no time."""
    ordered = sorted(results, key=lambda r: (work(r), r["dtype"], r["output_mb"]))
    text = ""
    for title, each in itertools.groupby(ordered, work):
        group = list(each)
        rivals = [rival for rival in RIVAL_NAMES if any(_ratio(r, rival) for r in group)]
        header = ["Case", *map(RIVAL_NAMES.__getitem__, rivals)]
        header += ["µs", "GB/s", "Page faults (eager)", "Peak MB (eager)"]
        rows = [
            [
                label(r),
                *(_ratio(r, rival) for rival in rivals),
                f"{r['microseconds']:.0f}",
                f"{r['gb_per_second']:.0f}",
                _faults(r),
                f"{r['peak_mb']:.1f} ({r['eager_peak_mb']:.1f})",
            ]
            for r in group
        ]
        text += f"**{title}**\n\n{markdown(header, rows)}\n"
    if any(r.get("unsteady") for r in results):
        text += (
            'Where a cell says "busy", the machine was too busy to time that rival steadily.\n\n'
        )
    if too_busy:
        text += "The machine was too busy for a steady timing of these, so they have no figure:\n\n"
        text += "".join(f"- {work(r)}: {label(r)}\n" for r in too_busy) + "\n"
    return text
