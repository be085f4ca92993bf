"""Runs every kernel of extension_cpp and extension_triton against its reference."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

import extension_cpp
from benchmarks.tables import markdown
from scripts.sources import ROOT
from sphinxext.provenance import describe_run


def passed_tests(template: str) -> Counter[tuple[str, str]]:
    """Run the template's kernel tests, and count the passes of each operator and backend."""
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-qx", "-m", "kernel", f"--junitxml={xml}"]
        result = subprocess.run(command, cwd=ROOT / template, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(
                f"{result.stdout[-6000:]}{result.stderr[-2000:]}\nA kernel of {template} is wrong."
            )
        cases = ElementTree.parse(xml).iter("testcase")
    passed: Counter[tuple[str, str]] = Counter()
    for case in cases:
        if case.find("skipped") is None:
            operator = case.attrib["classname"].split(".")[1].removeprefix("test_")
            backend = re.search(r"\b(emulated|cuda)", case.attrib["name"])
            passed[operator, backend[1] if backend else "cpu"] += 1
    return passed


def main() -> None:
    info, rows = extension_cpp.build_info(), []
    gpu = f"**ran on a GPU** ({torch.cuda.get_device_name()})" if torch.cuda.is_available() else ""

    passed = passed_tests("extension_cpp")
    for source in sorted(ROOT.glob("extension_cpp/csrc/*/*.c[pu]*")):
        if source.suffix == ".cpp":
            backends, state = ["cpu"], "ran on the CPU"
        elif source.suffix == ".cu":
            if "no_cuda" in info:
                state = f"**not built** for a GPU ({info['no_cuda']})"
            else:
                state = gpu or f"**compiled only** for {', '.join(info['architectures'])}"
            backends, state = ["emulated", "cuda"], f"**ran on the CPU**, emulated; {state}"
        else:
            continue
        if not passed[source.stem, backends[0]]:
            sys.exit(
                f"No test with the marker `kernel` in test_{source.stem}.py runs {source.name}."
            )
        tests = sum(passed[source.stem, backend] for backend in backends)
        rows.append([f"`{source.parent.name}/{source.name}`", state, tests])
    print("### extension_cpp\n")
    print(markdown(["Source", "State", "Tests passed"], rows))

    print("### extension_triton\n")
    if importlib.util.find_spec("triton"):
        totals = Counter(operator for operator, _ in passed_tests("extension_triton").elements())
        state = gpu or "**ran on the CPU**, interpreted"
        rows = [[f"`{operator}`", state, tests] for operator, tests in sorted(totals.items())]
        print(markdown(["Operator", "State", "Tests passed"], rows))
    else:
        print("These kernels were **not built** and not run, because Triton is not installed.\n")
    print(describe_run())


if __name__ == "__main__":
    main()
