"""The kernel tests again, on builds that a plain run does not reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import extension_cpp
from scripts.sources import ROOT

TESTS = Path(__file__).parent


@pytest.mark.slow
def test_baseline_instruction_set():
    command = [sys.executable, "-m", "pytest", "-qxs", "-m", "kernel and not (emulated or gpu)"]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    result = subprocess.run([*command, TESTS], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_cuda_kernels_are_registered_if_they_were_built():
    built = "no_cuda" not in extension_cpp.build_info() and torch.version.cuda is not None
    assert (extension_cpp.cuda_status() == "loaded") == built
    code = "".join(path.read_text() for path in ROOT.glob("extension_cpp/csrc/cuda/*.cu"))
    names = re.findall(r'^\s*m\.impl\(\s*"(\w+)\.?(\w*)"', code, re.MULTILINE)
    assert names
    for name, overload in names:
        op = getattr(getattr(torch.ops.extension_cpp, name), overload or "default")
        assert op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA) == built
