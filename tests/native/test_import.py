"""Importing extension_cpp where something is missing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import extension_cpp

pytestmark = pytest.mark.slow


def run(program, folder=None):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_a_cuda_library_that_fails_to_load_is_reported(tmp_path):
    package = shutil.copytree(Path(extension_cpp.__file__).parent, tmp_path / "extension_cpp")
    (package / "_cuda.abi3.so").write_text("not a library")
    (package / "_build_info.json").write_text(json.dumps({"nvcc": "12.8"}))
    result = run(
        "import torch, extension_cpp as e\n"
        "print(e.cuda_status(), e.ops.mymul(torch.ones(1), torch.ones(1)).item())",
        tmp_path,
    )
    assert "RuntimeWarning: extension_cpp: the CUDA kernels are not loaded" in result.stderr
    assert "built with CUDA 12.8" in result.stdout
    assert "_cuda.abi3.so" in result.stdout
    assert result.stdout.endswith(" 1.0\n")


def test_without_the_private_names_it_warns_and_still_trains():
    result = run("""
import torch, torch._functorch.utils
del torch._functorch.utils.enable_single_level_autograd_function
from extension_cpp import ops
x, w = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 3), (3,)])
for f in (ops.rms_norm, ops.mymul, lambda x, w: ops.mymuladd(x, w, 1.0)):
    assert torch.autograd.gradcheck(f, (x, w)) and torch.autograd.gradgradcheck(f, (x, w))
saved = torch.ones(3, dtype=torch.float64)
ops.myadd_out(saved, saved, saved)
assert saved.tolist() == [2] * 3
""")
    assert result.returncode == 0, result.stderr
    assert "Falling back to register_autograd" in result.stderr
    assert "forward mode will give zeros" in result.stderr
