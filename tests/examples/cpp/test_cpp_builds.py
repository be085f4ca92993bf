"""The kernel tests again, on builds that a plain run does not reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import extension_cpp

TESTS = Path(__file__).parent


def run_kernel_tests(selection, **environment):
    command = [sys.executable, "-m", "pytest", "-qxs", "-m", f"kernel and {selection}", str(TESTS)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("there are no kernel tests")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.slow
def test_baseline_instruction_set():
    run_kernel_tests("not (emulated or gpu)", ATEN_CPU_CAPABILITY="default")


def test_cuda_kernels_are_registered_if_they_were_built():
    built = "no_cuda" not in extension_cpp.build_info() and torch.version.cuda is not None
    assert (extension_cpp.cuda_status() == "loaded") == built
    code = "".join(path.read_text() for path in TESTS.parent.glob("csrc/cuda/*.cu"))
    for name, overload in re.findall(r'^\s*m\.impl\(\s*"(\w+)\.?(\w*)"', code, re.MULTILINE):
        op = getattr(getattr(torch.ops.extension_cpp, name), overload or "default")
        assert op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA) == built
