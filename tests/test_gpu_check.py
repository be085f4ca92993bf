"""The parts of `make gpu-check` that need no GPU."""

import json
import os
import subprocess
import sys
import time

import pytest

from scripts import gpu_check
from scripts.sources import ROOT, kernel_digest
from sphinxext import gpu_record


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
    ],
)
def test_a_step_reports_what_happened(tmp_path, program, seconds, outcome, detail):
    step = gpu_check.run_step(
        "x", [sys.executable, "-c", program], tmp_path, time.monotonic() + seconds
    )
    assert step == {"name": "x", "outcome": outcome, "detail": detail}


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


def test_the_hash_follows_the_kernels_alone(tmp_path):
    kernel = tmp_path / "extension_cpp/csrc/cuda/a.cu"
    kernel.parent.mkdir(parents=True)
    kernel.write_text("one")
    before = kernel_digest(tmp_path)
    (tmp_path / "extension_cpp/README.md").write_text("words")
    assert kernel_digest(tmp_path) == before
    kernel.write_text("two")
    assert kernel_digest(tmp_path) != before
