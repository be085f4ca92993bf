"""The emulator can fail: each test plants a fault in a copy of extension_cpp's CUDA sources."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from extension_cpp import ops
from scripts.sources import ROOT

TESTS = ROOT / "extension_cpp" / "tests"
sys.path.append(str(TESTS))
import emulator  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def plant(tmp_path):
    def edit(file, old, new):
        csrc = shutil.copytree(emulator.CSRC, tmp_path / "csrc")
        text = (csrc / "cuda" / file).read_text()
        assert text.count(old) == 1
        (csrc / "cuda" / file).write_text(text.replace(old, new))
        return csrc

    return edit


def test_a_dropped_tail_fails_the_templates_tests(plant, tmp_path):
    plant("elementwise.cuh", "if (tail < n)", "if (false)")
    shutil.copytree(TESTS, tmp_path / "tests")
    command = [sys.executable, "-m", "pytest", "-qx", "tests/test_mymul.py", "-k", "test_sizes"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "FAILED tests/test_mymul.py::TestMymul::test_sizes[emulated-float32]" in result.stdout
    assert "not close" in result.stdout


def test_a_missing_barrier_shows(plant):
    csrc = plant("reduce.cuh", "__syncthreads();  // every warp has written", "//")
    x, weight = torch.randn(1, 1024), torch.randn(1024)
    expected = ops.rms_norm(x, weight)
    for reverse in (False, True):
        with emulator.emulate(reverse):
            torch.testing.assert_close(ops.rms_norm(x, weight), expected)
        x, expected = 2 * x, ops.rms_norm(2 * x, weight)  # shared memory must not hold the answer
        with emulator.emulate(reverse, csrc):
            assert not torch.allclose(ops.rms_norm(x, weight), expected, rtol=0.01)


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("if (tail < n)", "if (tail <= n)", "heap-buffer-overflow"),
        ("if (aligned(x, y, z))", "if (true)", "misaligned address"),
    ],
)
def test_the_sanitizers_catch(plant, old, new, report):
    if not (environment := emulator.sanitizer_environment()):
        pytest.skip("needs Linux, and the compiler's ASan library")
    program = f"""
import emulator, torch
from extension_cpp import ops
with emulator.emulate(csrc={str(plant("elementwise.cuh", old, new))!r}):
    ops.mymul(torch.ones(38)[1:], torch.ones(37))
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(
        command, cwd=TESTS, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert report in result.stderr


def test_an_unsupported_feature_is_named(plant):
    csrc = plant("mymul.cu", "return x * y;", "return __ballot_sync(~0u, x > y);")
    with (
        emulator.emulate(csrc=csrc),
        pytest.raises(RuntimeError, match="(?s)not emulated.*__ballot_sync"),
    ):
        ops.mymul(torch.ones(3), torch.ones(3))


def test_emulation_ends_with_its_block():
    with emulator.emulate() as calls:
        ops.mymul(torch.ones(3), torch.ones(3))
    assert ops.mymul(torch.ones(1), torch.full((1,), 2.0)).item() == 2
    assert calls == {"mymul": 1}
