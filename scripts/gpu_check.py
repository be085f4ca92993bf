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
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from scripts.sources import ROOT, is_leftover, kernel_digest

RECORD = ROOT / "benchmarks" / "gpu_record.json"
# Seconds from the start by which each phase is stopped, so that the whole stays under ten minutes.
BUILD_BY, TESTS_BY, BENCHMARK_BY = 150, 420, 560
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def run_step(name: str, command: list[str], folder: Path, deadline: float) -> dict[str, str]:
    print(f"{name}: started", flush=True)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "passed" if process.wait(deadline - time.monotonic()) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        output = log.read()
    detail = ", ".join(re.findall(r"\d+ (?:passed|failed|skipped|errors?)\b", output[-400:]))
    print(f"{name}: {outcome} {detail}", "" if outcome == "passed" else output[-5000:], flush=True)
    return {"name": name, "outcome": outcome, "detail": detail}


def not_run(name: str, reason: str) -> dict[str, str]:
    print(f"{name}: not run, because {reason}", flush=True)
    return {"name": name, "outcome": "not run", "detail": reason}


def check(work: Path, device: str = "cuda") -> tuple[list[dict[str, str]], Any]:
    """Run every step in copies under `work`. Return their results, and the benchmark's figures."""
    start = time.monotonic()
    cpp, triton = work / "extension_cpp", work / "extension_triton"
    for copy in (cpp, triton):
        shutil.copytree(
            ROOT / copy.name, copy, ignore=lambda _, names: list(filter(is_leftover, names))
        )
    os.environ["PYTHONPATH"] = os.pathsep.join(str(p / "src") for p in (cpp, triton, ROOT))
    os.environ["USE_CUDA"] = "1"
    os.environ.pop("TRITON_INTERPRET", None)

    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    results = [run_step("build extension_cpp", build, cpp, start + BUILD_BY)]
    if results[0]["outcome"] != "passed":
        return results, None

    # The CUDA cases are those with the device in their name. One process an operator saves time.
    on_device = [*PYTEST, "-k", f"{device} and not asan"]
    steps = [
        (f"extension_cpp {file.stem}", [*on_device, str(file)], cpp)
        for file in sorted(cpp.glob("tests/test_*.py"))
    ]
    if importlib.util.find_spec("triton"):
        steps += [
            (f"extension_triton {file.stem}", [*PYTEST, str(file)], triton)
            for file in sorted(triton.glob("tests/test_*.py"))
        ]
    else:
        results.append(not_run("extension_triton", "Triton is not installed"))
    sanitizer = shutil.which("compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        if sanitizer:
            # With the caching allocator an overrun would land in memory that torch owns.
            command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, f"--tool={tool}"]
            command += ["--error-exitcode=1", "--kernel-name=kns=extension_cpp"]
            steps.append((f"compute-sanitizer {tool}", [*command, *on_device, "-m", "kernel"], cpp))
        else:
            results.append(not_run(f"compute-sanitizer {tool}", "it is not on PATH"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        running = [pool.submit(run_step, *step, deadline=start + TESTS_BY) for step in steps]
    results += [step.result() for step in running]

    bench = [sys.executable, "-m", "benchmarks", "--device", device, "--short", "--out", str(work)]
    results.append(run_step("benchmark", bench, ROOT, start + BENCHMARK_BY))
    figures = work / "results.json"
    return results, json.loads(figures.read_text()) if figures.exists() else None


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
    record = {
        "date": datetime.date.today().isoformat(),
        "gpu": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        "versions": versions,
        "sources": kernel_digest(),
    }
    with tempfile.TemporaryDirectory() as work:
        results, benchmarks = check(Path(work))
    RECORD.write_text(
        json.dumps(record | {"results": results, "benchmarks": benchmarks}, indent=1) + "\n"
    )
    print(f"Wrote {RECORD.relative_to(ROOT)}")
    if any(step["outcome"] in ("failed", "timed out") for step in results):
        sys.exit("error: some steps did not pass; the record says which.")


if __name__ == "__main__":
    main()
