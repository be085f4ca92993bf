"""One whole run, written to a folder as results.json, results.md and results.png."""

import importlib.util
import json
import platform
import re
import sys
from pathlib import Path

import torch

from benchmarks.cases import cases
from benchmarks.measure import measure
from benchmarks.tables import Result, ratio_table


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def run(device: str, short: bool, out: Path) -> str:
    """Return the results as Markdown. Progress goes to stderr."""
    machine, todo = hardware(device), cases(device, short)
    results: list[Result] = []
    too_busy: list[Result] = []
    record = {"hardware": machine, "torch": torch.__version__}
    out.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(todo, 1):
        print(f"[{number}/{len(todo)}] {case.operator} {case.dtype} {case.shape}", file=sys.stderr)
        for result in measure(case, device, rounds=15 if short else 31):
            (results if "microseconds" in result else too_busy).append(result)
        # After each case, so that a run that is stopped keeps what it has measured.
        whole = record | {
            "results": results,
            "too_busy": too_busy,
            "cases_left": len(todo) - number,
        }
        (out / "results.partial").write_text(json.dumps(whole, indent=1) + "\n")
        (out / "results.partial").replace(out / "results.json")

    text = f"Our time over theirs on {machine}, with torch {torch.__version__}.\n\n"
    text += ratio_table(results, too_busy)
    (out / "results.md").write_text(text)
    (out / "results.png").unlink(missing_ok=True)
    if results and importlib.util.find_spec("matplotlib"):
        from benchmarks.plots import plot

        plot(results, out / "results.png")
    return text
