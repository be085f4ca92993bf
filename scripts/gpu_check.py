"""`make gpu-check`: builds, tests and times the kernels on a GPU, and writes one record.

It needs torch, pytest, ninja and nvcc. It installs nothing and uses no network: the templates are
built in a temporary copy, and found through PYTHONPATH.
"""

import datetime
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from scripts.gpu_steps import Record, Result, Step, execute, not_run, run_step
from scripts.sources import ROOT, is_leftover, kernel_digest

RECORD = ROOT / "benchmarks" / "gpu_record.json"
# Seconds from the start by which each phase is stopped, so that the whole stays under ten minutes.
BUILD_BY, TESTS_BY, LARGE_BY, PAGES_BY, BENCHMARK_BY = 150, 330, 380, 480, 570
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
BUILD = "build extension_cpp"
LARGE_GB, GB_FOR_EACH_PROCESS = 16, 2


def tutorials_with_a_gpu_branch() -> list[Path]:
    pages = sorted(ROOT.glob("tutorials/*/*.py"))
    return [p for p in pages if re.search(r"(is_available|(kernel|each)_device)\(", p.read_text())]


def sanitize(tool: str, folder: Path, deadline: float) -> Result:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        return not_run("it is not on PATH")
    # With the caching allocator an overrun would land in memory that torch owns.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, f"--tool={tool}"]
    command += ["--error-exitcode=1", "--kernel-name=kns=extension_cpp"]
    # In some containers it refuses every program, which says nothing about our kernels.
    harmless = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    status, output = execute([*command, *harmless], folder, deadline)
    complaint = re.search(r"^=+ (?:Error|Internal Sanitizer Error): *(.+)", output, re.M)
    if status or complaint:
        cause = complaint[1] if complaint else f"exit status {status}"
        return not_run(f"it refused a program with none of our kernels: {cause}")
    command += [*PYTEST, "-m", "kernel and gpu", "tests/examples/cpp"]
    return run_step(f"compute-sanitizer {tool}", command, folder, deadline)


def check(work: Path, path: Path, facts: dict[str, Any], gigabytes: float) -> list[Result]:
    """Run every step in copies under `work`, with a GPU of this size, and write the record."""
    start = time.monotonic()
    cpp, triton = work / "extension_cpp", work / "extension_triton"
    for copy in (cpp, triton):
        shutil.copytree(
            ROOT / copy.name, copy, ignore=lambda _, names: list(filter(is_leftover, names))
        )
    os.environ["PYTHONPATH"] = os.pathsep.join(str(p / "src") for p in (cpp, triton, ROOT))
    os.environ |= {"USE_CUDA": "1", "MPLBACKEND": "Agg"}
    os.environ.pop("TRITON_INTERPRET", None)
    processes = max(1, min(os.cpu_count() or 1, int(gigabytes // GB_FOR_EACH_PROCESS)))

    def needing(template: Path | None, step: Step) -> Step:
        def run(deadline: float) -> Result:
            if template == cpp and record.results[BUILD]["outcome"] != "passed":
                return not_run("extension_cpp was not built")
            if template == triton and not importlib.util.find_spec("triton"):
                return not_run("Triton is not installed")
            return step(deadline)

        return run

    def step(name: str, command: list[str], folder: Path, needs: Path | None) -> dict[str, Step]:
        return {name: needing(needs, partial(run_step, name, command, folder))}

    if importlib.util.find_spec("xdist"):
        spread = [f"--numprocesses={max(1, processes // 2)}", "--dist=worksteal"]
    else:
        spread = []
        print("Without pytest-xdist, each template's tests run in one process, and may time out.")

    tests: dict[str, Step] = {}
    large: dict[str, Step] = {}
    # The CPU kernels are tested too, since every kernel must be. The emulator has no place here.
    for folder, wanted, proved, huge in [
        (cpp, "gpu or (kernel and not emulated)", "gpu and not large", "large and gpu"),
        (triton, "not slow", "not large", "large"),
    ]:
        command = [*PYTEST, *spread, "-m", wanted, "-p", "opwright.kernels.plugin"]
        command += [f"--check-kernels={folder.name}", f"--kernel-record={folder}.json"]
        tests |= step(f"{folder.name} tests", command, folder, folder)
        proofs = f"tests/examples/{folder.name.removeprefix('extension_')}"
        command = [*PYTEST, *spread, "-m", proved, proofs]
        tests |= step(f"{folder.name} against the built-ins", command, ROOT, folder)
        name = f"{folder.name} beyond 2^31 elements"
        large |= step(name, ["env", "LARGE_TESTS=1", *PYTEST, "-m", huge, proofs], ROOT, folder)
        if gigabytes < LARGE_GB:
            large[name] = lambda _: not_run(f"it needs a GPU with {LARGE_GB} GB")

    pages = {
        f"compute-sanitizer {tool}": needing(cpp, partial(sanitize, tool, ROOT))
        for tool in ("memcheck", "racecheck")
    }
    command = [
        "env",
        f"TORCH_EXTENSIONS_DIR={work / 'jit'}",
        *PYTEST,
        "-m",
        "gpu",
        "tests/emulator",
    ]
    pages |= step("the emulator's test kernels", command, ROOT, None)
    for page in tutorials_with_a_gpu_branch():
        needs = cpp if re.search("(import|from) extension_cpp", page.read_text()) else None
        pages |= step(f"tutorial {page.stem}", [sys.executable, str(page)], work, needs)

    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    bench = [sys.executable, "-m", "benchmarks", "--device", "cuda", "--short", "--out", str(work)]
    phases = [
        (step(BUILD, build, cpp, None), BUILD_BY, 1),
        (tests, TESTS_BY, 2),
        (large, LARGE_BY, 1),
        (pages, PAGES_BY, processes),
        (step("benchmark", bench, ROOT, cpp), BENCHMARK_BY, 1),
    ]
    record = Record(path, facts, [name for steps, _, _ in phases for name in steps])
    for steps, seconds, at_once in phases:
        record.run(steps, start + seconds, at_once, partial(gather, work))
    return list(record.results.values())


def gather(work: Path) -> dict[str, Any]:
    """Read what the steps have left so far: where the GPU kernels ran, and the benchmark."""
    figures = work / "results.json"
    kernels = [
        {field: kernel[field] for field in ("name", "kind", "states")}
        for path in sorted(work.glob("extension_*.json"))
        for kernel in json.loads(path.read_text())["kernels"]
        if kernel["kind"] in ("CUDA", "Triton")
    ]
    benchmarks = json.loads(figures.read_text()) if figures.exists() else None
    return {"kernels": kernels, "benchmarks": benchmarks}


def main() -> None:
    for package in ("torch", "pytest"):
        if not importlib.util.find_spec(package):
            sys.exit(f"error: {sys.executable} lacks {package}. Set PYTHON. No record was written.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU, so no record was written.")
    versions = {
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
    }
    if importlib.util.find_spec("triton"):
        versions["Triton"] = metadata.version("triton")
    facts = {
        "date": datetime.date.today().isoformat(),
        "gpu": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        "versions": versions,
        "sources": kernel_digest(),
    }
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: stopped; the record says how far."))
    gigabytes = torch.cuda.get_device_properties().total_memory / 1e9
    with tempfile.TemporaryDirectory() as work:
        results = check(Path(work), RECORD, facts, gigabytes)
    print(f"Wrote {RECORD.relative_to(ROOT)}")
    if any(step["outcome"] in ("failed", "timed out") for step in results):
        sys.exit("error: some steps did not pass; the record says which.")


if __name__ == "__main__":
    main()
