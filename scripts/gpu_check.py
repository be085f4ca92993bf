"""`make gpu-check`: builds, tests and times the kernels on a GPU, and writes one record.

It needs torch, pytest, ninja and nvcc. It installs nothing and uses no network: the templates are
built in a copy under _build, and found through PYTHONPATH. Each run goes on where the last stopped.
"""

import argparse
import importlib.util
import itertools
import json
import os
import platform
import re
import runpy
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from scripts.gpu_steps import Record, Result, Step, execute, not_run, run_step
from scripts.sources import ROOT, digest, is_leftover, kernel_digest

RECORD = ROOT / "benchmarks" / "gpu_record.json"
PHASES = ("tests", "large", "tutorials", "sanitizers", "benchmark")
ALONE = ("large", "benchmark")  # a step of these needs the GPU's memory, or its time, to itself
TEMPLATES = ("extension_cpp", "extension_triton")
SPARE = 30  # seconds of a run's time that are kept for starting, and for stopping the last steps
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


def plan(work: Path, gigabytes: float, processes: int) -> list[Step]:
    """Return every step. They run in the copies under `work`, with a GPU of this size."""
    cpp, triton = (work / name for name in TEMPLATES)
    steps = []

    def add(
        name: str, phase: str, run: Callable[[float], Result], needs: Path | None, *inputs: str
    ) -> None:
        def checked(deadline: float) -> Result:
            if needs == cpp and not (work / "built").exists():
                return not_run("extension_cpp was not built")
            if needs == triton and not importlib.util.find_spec("triton"):
                return not_run("Triton is not installed")
            return run(deadline)

        steps.append(Step(name, phase, checked, digest(inputs)[:16]))

    def build(deadline: float) -> Result:
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        if (result := run_step(BUILD, command, cpp, deadline))["outcome"] == "passed":
            (work / "built").touch()
        return result

    def too_small(deadline: float) -> Result:
        return not_run(f"it needs a GPU with {LARGE_GB} GB")

    add(BUILD, "build", build, None)
    if importlib.util.find_spec("xdist"):
        spread = [f"--numprocesses={max(1, processes // 4)}", "--dist=worksteal"]
    else:
        spread = []
        print("Without pytest-xdist, each template's tests run in one process, and may time out.")

    # The CPU kernels are tested too, since every kernel must be. The emulator has no place here.
    for folder, wanted, proved, huge in [
        (cpp, "gpu or (kernel and not emulated)", "gpu and not large", "large and gpu"),
        (triton, "not slow", "not large", "large"),
    ]:
        name, command = f"{folder.name} tests", [*PYTEST, *spread, "-m", wanted]
        command += ["-p", "opwright.kernels.plugin", f"--check-kernels={folder.name}"]
        run = partial(run_step, name, [*command, f"--kernel-record={folder}.json"], folder)
        add(name, "tests", run, folder, f"{folder.name}/tests", "src/opwright")

        proofs = f"tests/examples/{folder.name.removeprefix('extension_')}"
        name = f"{folder.name} against the built-ins"
        run = partial(run_step, name, [*PYTEST, *spread, "-m", proved, proofs], ROOT)
        add(name, "tests", run, folder, "tests/examples")

        name = f"{folder.name} beyond 2^31 elements"
        run = partial(run_step, name, ["env", "LARGE_TESTS=1", *PYTEST, "-m", huge, proofs], ROOT)
        add(name, "large", run if gigabytes >= LARGE_GB else too_small, folder, "tests/examples")

    name, command = "the emulator's test kernels", ["env", f"TORCH_EXTENSIONS_DIR={work / 'jit'}"]
    run = partial(run_step, name, [*command, *PYTEST, "-m", "gpu", "tests/emulator"], ROOT)
    add(name, "tests", run, None, "tests/emulator")
    for tool in ("memcheck", "racecheck"):
        run = partial(sanitize, tool, ROOT)
        add(f"compute-sanitizer {tool}", "sanitizers", run, cpp, "tests/examples")
    for page in tutorials_with_a_gpu_branch():
        name = f"tutorial {page.stem}"
        needs = cpp if re.search("(import|from) extension_cpp", page.read_text()) else None
        run = partial(run_step, name, [sys.executable, str(page)], work)
        add(name, "tutorials", run, needs, str(page.relative_to(ROOT)))
    bench = [sys.executable, "-m", "benchmarks", "--device", "cuda", "--short", "--out", str(work)]
    sources = (f"benchmarks/{path.name}" for path in sorted(ROOT.glob("benchmarks/*.py")))
    add("benchmark", "benchmark", partial(run_step, "benchmark", bench, ROOT), cpp, *sources)
    return steps


def prepare(work: Path) -> None:
    """Copy the templates to `work`. What an earlier run has compiled there is used again."""
    for leftover in (work / "built", *work.glob("*.json")):
        leftover.unlink(missing_ok=True)
    shutil.rmtree(work / "jit", ignore_errors=True)  # a build that was stopped leaves a lock
    for name in TEMPLATES:
        for part in ("csrc", "src", "tests"):
            shutil.rmtree(work / name / part, ignore_errors=True)
        shutil.copytree(
            ROOT / name,
            work / name,
            ignore=lambda _, names: list(filter(is_leftover, names)),
            dirs_exist_ok=True,
        )
    folders = (*(work / name for name in TEMPLATES), ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(str(folder / "src") for folder in folders)
    os.environ |= {"USE_CUDA": "1", "MPLBACKEND": "Agg", "OMP_WAIT_POLICY": "PASSIVE"}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or every step starts a pool of workers
    os.environ.pop("TRITON_INTERPRET", None)


def check(
    work: Path,
    path: Path,
    facts: dict[str, Any],
    gigabytes: float,
    phases: Sequence[str],
    seconds: float,
) -> dict[str, str | None]:
    """Run the steps of `phases` that have not passed. Return the outcome of each of their steps."""
    deadline = time.monotonic() + seconds
    prepare(work)
    processes = max(1, min(os.cpu_count() or 1, int(gigabytes // GB_FOR_EACH_PROCESS)))
    build, *steps = plan(work, gigabytes, processes)
    record = Record(path, facts, [build, *steps], work / "logs")
    chosen = [step for step in steps if step.phase in phases]
    due = [step for step in chosen if record.outcome(step) != "passed"]
    if due:
        record.run([build], deadline, 1, partial(gather, work))
    # Those that have waited longest go first, so that one that takes a whole run holds up no other.
    turn = {step: (record.last_run(step), step.phase in ALONE) for step in due}
    for (_, alone), group in itertools.groupby(sorted(due, key=turn.__getitem__), turn.__getitem__):
        at_once = 1 if alone else min(processes, 2 + processes // 2)
        record.run(list(group), deadline, at_once, partial(gather, work))
    return {step.name: record.outcome(step) for step in (build, *chosen)}


def gather(work: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """Add what the steps have left so far to `facts`: where the kernels ran, and the benchmark."""
    kernels = {kernel["name"]: kernel for kernel in facts["kernels"]} | {
        kernel["name"]: {field: kernel[field] for field in ("name", "kind", "states")}
        for path in sorted(work.glob("extension_*.json"))
        for kernel in json.loads(path.read_text())["kernels"]
        if kernel["kind"] in ("CUDA", "Triton")
    }
    figures = work / "results.json"
    benchmarks = json.loads(figures.read_text()) if figures.exists() else facts["benchmarks"]
    return {"kernels": list(kernels.values()), "benchmarks": benchmarks}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    parser.add_argument("phases", nargs="*", metavar="PHASE", help=f"some of: {', '.join(PHASES)}")
    parser.add_argument("--minutes", type=float, default=10, help="how long this run may take")
    options = parser.parse_args()
    if unknown := [phase for phase in options.phases if phase not in PHASES]:
        parser.error(f"there is no phase {unknown[0]!r}. The phases are: {', '.join(PHASES)}")
    if options.minutes < 1:
        parser.error("a run needs at least one minute")
    for package in ("torch", "pytest"):
        if not importlib.util.find_spec(package):
            sys.exit(f"error: {sys.executable} lacks {package}. Set PYTHON. No record was written.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU, so no record was written.")
    gpu = runpy.run_path(str(ROOT / "extension_cpp/src/extension_cpp/_gpu.py"))
    if reason := gpu["lacks_kernels"]():
        sys.exit(f"error: {reason}, so no record was written.")
    versions = {
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
    }
    if importlib.util.find_spec("triton"):
        versions["Triton"] = metadata.version("triton")
    facts = {
        "gpu": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        "versions": versions,
        "sources": kernel_digest(),
    }
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: stopped; the record says how far."))
    gigabytes = torch.cuda.get_device_properties().total_memory / 1e9
    phases, seconds = options.phases or PHASES, 60 * options.minutes - SPARE
    work = ROOT / "_build" / "gpu_check"
    outcomes = list(check(work, RECORD, facts, gigabytes, phases, seconds).values())
    failed, left = outcomes.count("failed"), outcomes.count(None) + outcomes.count("timed out")
    print(
        f"{RECORD.relative_to(ROOT)}, for these phases: {outcomes.count('passed')} steps passed, "
        f"{failed} failed, {outcomes.count('not run')} could not run here, and {left} are left."
    )
    if left or failed:
        print(f"The whole output of each step is in {work.relative_to(ROOT) / 'logs'}.")
        sys.exit("error: run `make gpu-check` again, to go on with the steps that have not passed.")


if __name__ == "__main__":
    main()
