"""The parts of `make gpu-check` that need no GPU."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from scripts import gpu_check, gpu_steps
from scripts.sources import ROOT, kernel_digest
from sphinxext import gpu_record


@pytest.mark.slow
def test_without_a_gpu_it_stops_and_writes_nothing():
    def record():
        return gpu_check.RECORD.read_text() if gpu_check.RECORD.exists() else None

    before, command = record(), ["make", "gpu-check", f"PYTHON={sys.executable}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "sees no GPU" in result.stderr
    assert record() == before


@pytest.mark.parametrize(
    ("program", "seconds", "outcome", "detail"),
    [
        ("print('3 passed, 1 skipped in 2s')", 60, "passed", "3 passed, 1 skipped"),
        ("print('1 failed'); exit(1)", 60, "failed", "1 failed"),
        ("import time; time.sleep(60)", 0.2, "timed out", ""),
        ("print('9 skipped')", 60, "not run", "every test was skipped"),
        ("exit('This page needs scipy.')", 60, "not run", "This page needs scipy."),
    ],
)
def test_a_step_reports_what_happened(tmp_path, program, seconds, outcome, detail):
    step = gpu_steps.run_step(
        "x", [sys.executable, "-c", program], tmp_path, time.monotonic() + seconds
    )
    assert (step["outcome"], step["detail"]) == (outcome, detail)


STOPPED = """
import signal, sys, time
from functools import partial
from pathlib import Path
from scripts.gpu_steps import Record, Step, run_step

signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
folder = Path(sys.argv[1])
endless = "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(600)"
programs = {"first": "print('2 passed')", "second": endless, "third": ""}
steps = [
    Step(name, "tests", partial(run_step, name, [sys.executable, "-c", program], folder))
    for name, program in programs.items()
]
record = Record(folder / "record.json", {"gpu": "a GPU"}, steps, folder / "logs")
record.run(steps, time.monotonic() + 600, 1, dict)
"""


def test_a_check_that_is_stopped_keeps_its_results_and_leaves_no_process(tmp_path):
    pid = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", STOPPED, tmp_path], cwd=ROOT) as process:
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    record = json.loads((tmp_path / "record.json").read_text())
    assert [step["outcome"] for step in record["results"]] == ["passed", "not run", "not run"]
    assert record["results"][0]["detail"] == "2 passed"
    assert "output" not in record["results"][0]
    assert (tmp_path / "logs/first.log").read_text() == "2 passed\n"
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


@pytest.mark.parametrize(
    ("on_any_program", "on_our_tests", "outcome", "detail"),
    [
        ("echo '========= Error: Device not supported'; exit 1", "", "not run", "not supported"),
        ("echo '========= Error: Device not supported'", "", "not run", "not supported"),
        ("", "echo '7 passed'; exit 1", "failed", "7 passed"),
        ("", "echo '7 passed'", "passed", "7 passed"),
    ],
)
def test_a_sanitizer(tmp_path, monkeypatch, on_any_program, on_our_tests, outcome, detail):
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        f'#!/bin/sh\ncase "$*" in *"-m pytest"*) {on_our_tests};; *) {on_any_program};; esac'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = gpu_check.sanitize("memcheck", tmp_path, time.monotonic() + 60)
    assert result["outcome"] == outcome
    assert detail in result["detail"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Runs the check with steps that only note their commands. Each takes a second of its clock."""
    state = SimpleNamespace(now=0, commands={}, outcomes={}, path=tmp_path / "record.json")

    def run_step(name, command, folder, deadline):
        state.now = deadline if state.outcomes.get(name) == "timed out" else state.now + 1
        state.commands[name] = " ".join(command)
        if name == "extension_cpp tests":
            kernel = {"name": "ours::add", "kind": "CUDA", "states": ["ran on a GPU (T4)"]}
            # As the plugin does, since another step's thread may be reading the records.
            (partial := folder.with_suffix(".partial")).write_text(
                json.dumps({"kernels": [kernel]})
            )
            partial.replace(folder.with_suffix(".json"))
        return {"outcome": state.outcomes.get(name, "passed"), "detail": ""}

    def check(phases=gpu_check.PHASES, seconds=600, gpu="T4"):
        state.commands = {}
        return gpu_check.check(tmp_path / "work", state.path, {"gpu": gpu}, 80, phases, seconds)

    monkeypatch.setattr(gpu_check, "run_step", run_step)
    monkeypatch.setattr(gpu_check, "sanitize", lambda tool, *rest: run_step(tool, [], *rest))
    monkeypatch.setattr(gpu_check.importlib.util, "find_spec", lambda name: True)
    for module in (gpu_check, gpu_steps):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    state.check = check
    return state


def test_several_short_runs_make_one_record(machine):
    machine.outcomes["extension_triton tests"] = "timed out"  # in every run
    ran = []
    while None in machine.check(seconds=9).values():
        ran += machine.commands
        assert len(ran) < 100
    assert ran.count(gpu_check.BUILD) > 2 and ran.count("extension_cpp tests") == 1
    record = json.loads(machine.path.read_text())
    unfinished = [step["name"] for step in record["results"] if step["outcome"] != "passed"]
    assert unfinished == ["extension_triton tests"]
    assert [kernel["name"] for kernel in record["kernels"]] == ["ours::add"]
    machine.outcomes.clear()
    assert set(machine.check().values()) == {"passed"}
    assert list(machine.commands) == [gpu_check.BUILD, "extension_triton tests"]


def test_a_step_that_takes_every_run_holds_up_no_other_retry(machine):
    machine.outcomes["benchmark"] = "failed"
    machine.check(["benchmark"])
    machine.outcomes = {"extension_triton beyond 2^31 elements": "timed out"}
    machine.check(["large"])
    assert machine.check(["large", "benchmark"])["benchmark"] == "passed"


def test_a_chosen_phase_runs_alone_and_the_record_lists_the_rest(machine):
    assert set(machine.check(["sanitizers"]).values()) == {"passed"}
    assert set(machine.commands) == {gpu_check.BUILD, "memcheck", "racecheck"}
    results = json.loads(machine.path.read_text())["results"]
    assert results[-1] == {"name": "benchmark"} | gpu_steps.not_run("no run has reached it yet")


def test_a_result_holds_only_for_its_gpu_and_its_page(machine, monkeypatch):
    machine.check()
    digest, page = gpu_check.digest, "tutorials/python/vmap.py"
    monkeypatch.setattr(
        gpu_check, "digest", lambda paths: "new" if page in paths else digest(paths)
    )
    machine.check()
    assert list(machine.commands) == [gpu_check.BUILD, "tutorial vmap"]
    machine.check(["benchmark"], gpu="H100")
    record = json.loads(machine.path.read_text())
    assert [step["outcome"] for step in record["results"]].count("passed") == 2
    assert record["kernels"] == []


@pytest.mark.parametrize("builds", [True, False])
def test_the_plan(machine, builds):
    machine.outcomes[gpu_check.BUILD] = "passed" if builds else "failed"
    assert None not in machine.check().values()
    commands = machine.commands
    assert "--numprocesses=4" in commands["extension_triton tests"]
    assert "LARGE_TESTS=1" in commands["extension_triton beyond 2^31 elements"]
    for name in ("against the built-ins", "beyond 2^31 elements"):
        assert commands[f"extension_triton {name}"].endswith(" tests/examples/triton")
    assert "tutorial triton_rms_norm" in commands
    assert commands["the emulator's test kernels"].endswith("-m gpu tests/emulator")
    for name in ("extension_cpp tests", "tutorial cuda_kernel", "benchmark"):
        assert (name in commands) == builds


def test_the_site_says_whether_there_is_a_record_and_whether_it_holds(tmp_path):
    path = tmp_path / "record.json"
    assert "There is no GPU record" in gpu_record.describe(path)
    assert "no GPU figure" in gpu_record.describe_benchmarks(path)

    step = {"name": "a step", "outcome": "failed", "detail": "1 failed"}
    record = {"date": "a day", "gpu": "a GPU", "versions": {"torch": "2.11"}, "results": [step]}
    for sources, stale in [(kernel_digest(), False), ("another hash", True)]:
        path.write_text(json.dumps(record | {"sources": sources, "benchmarks": None}))
        for text in (gpu_record.describe(path), gpu_record.describe_benchmarks(path)):
            assert "a GPU" in text
            assert ("stale" in text) == stale
        assert "| a step | failed" in gpu_record.describe(path)

    kernel = {"name": "ours::add.out", "kind": "CUDA", "states": ["ran on a GPU (T4)"]}
    path.write_text(json.dumps(record | {"sources": "", "kernels": [kernel]}))
    assert "| `add.out` | CUDA | **ran on a GPU** (T4) |" in gpu_record.describe(path)


def test_the_hash_follows_the_kernels_alone(tmp_path):
    kernel = tmp_path / "extension_cpp/csrc/cuda/a.cu"
    kernel.parent.mkdir(parents=True)
    kernel.write_text("one")
    before = kernel_digest(tmp_path)
    (tmp_path / "extension_cpp/README.md").write_text("words")
    assert kernel_digest(tmp_path) == before
    kernel.write_text("two")
    assert kernel_digest(tmp_path) != before
