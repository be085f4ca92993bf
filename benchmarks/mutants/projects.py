"""Builds a template with one edit in it, and judges its operator in a process of its own."""

import importlib.util
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.mutants.sources import Mutant
from opwright import events
from opwright.auditing.command.supervisor import USUAL_LIMIT
from opwright.new.manifest import Template
from scripts.sources import ROOT

DOES_NOT_BUILD = "does not build"


def judge(mutant: Mutant) -> dict[str, str | None]:
    """Return what the audit and `opcheck` object to. `opcheck` cannot run a CUDA kernel here."""
    package = f"extension_{mutant.template}"
    with tempfile.TemporaryDirectory(prefix="opwright-mutant-") as name:
        folder = Path(name)
        for path, text in Template(mutant.template).select([mutant.example]).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(text)
        if mutant.file:
            (folder / mutant.file).write_text(mutant.text)
        paths = os.pathsep.join(map(str, [folder / "src", folder / "tests", ROOT]))
        variables = {"PYTHONPATH": paths, "USE_CUDA": "0", "TRITON_INTERPRET": "1", "MAX_JOBS": "1"}
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

        def python(*arguments: str) -> subprocess.CompletedProcess[str]:
            command, environment = [sys.executable, *arguments], os.environ | variables
            return subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True
            )

        if mutant.language == "C++":
            if python("setup.py", "build_ext", "--inplace").returncode != 0:
                return {"audit": DOES_NOT_BUILD, "opcheck": None}
        elif mutant.template == "cpp":  # The installed library will do.
            installed = importlib.util.find_spec(package)
            assert installed and installed.origin, "run `make extensions` first"
            for pattern in ("_cpu*.so", "_cuda*.so", "_build_info.json"):
                for built in Path(installed.origin).parent.glob(pattern):
                    shutil.copy(built, folder / "src" / package)
        result = python("-m", __name__, package, mutant.example, mutant.language)
        if result.returncode != 0:
            raise RuntimeError(f"{mutant} could not be judged:\n{result.stderr[-3000:]}")
        return json.loads(result.stdout.splitlines()[-1])


def _in_a_fork(work: Callable[[], str]) -> str:
    """A crash or a hang is an objection too. `opwright audit` reports both as failures."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(work()))
    process.start()
    process.join()
    if (status := process.exitcode or 0) > 0:
        sys.exit("the judge itself failed")
    return "a hang" if status == -signal.SIGPROF else "a crash" if status else str(ours.recv())


def _start_the_clock(step: object = None) -> None:
    """As in `opwright audit`, each step has a minute, after which the process is ended."""
    signal.setitimer(signal.ITIMER_PROF, USUAL_LIMIT)


def _main(package: str, example: str, language: str) -> None:
    """Take the operator, its reference and its sample from the example's own test file."""
    import torch

    from benchmarks.mutants.judges import audit_objects, opcheck_objects
    from opwright.auditing.subject import Stepping
    from opwright.emulator import BuildError

    tests = importlib.import_module(f"test_{example}")
    assert Path(sys.modules[package].__file__ or "").is_relative_to(Path.cwd().resolve())
    torch.manual_seed(0)
    sample = tests.sample()
    emulate: Any = package == "extension_triton"
    if language == "CUDA":
        emulate = {"csrc": "csrc", "namespaces": [package]}

    def audit() -> str:
        events.listen(Stepping, _start_the_clock)
        try:
            return audit_objects(tests.op, sample, tests.reference, emulate)
        except ValueError as error:
            return DOES_NOT_BUILD if isinstance(error.__cause__, BuildError) else "the sample"

    def opcheck() -> str:
        _start_the_clock()
        return opcheck_objects(tests.op, sample)

    verdicts = {
        "audit": _in_a_fork(audit),
        "opcheck": None if language == "CUDA" else _in_a_fork(opcheck),
    }
    print("\n" + json.dumps(verdicts))


if __name__ == "__main__":
    _main(*sys.argv[1:])
