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


# Each instruction set adds up a row in its own order, so the last bits show which one ran.
LAST_BITS = """
import hashlib, torch, extension_cpp
x = (torch.arange(64 * 1000) * 7919 % 10007).view(64, 1000) / 1024
x, backward = x.half(), torch.ops.extension_cpp.rms_norm_backward
bits = hashlib.sha256(backward(x, x, torch.ones(1000), 1e-6)[1].numpy()).hexdigest()
"""


@pytest.mark.slow
def test_each_narrower_instruction_set():
    exec(LAST_BITS, here := {})
    seen = {here["bits"]}
    narrower = {"AVX512": ["avx2", "default"], "AVX2": ["default"]}
    for capability in narrower.get(torch.backends.cpu.get_cpu_capability(), []):
        program = LAST_BITS + "import pytest; print(bits); raise SystemExit(pytest.main())"
        command = [sys.executable, "-c", program, "-qxs", "-m", "kernel and not (emulated or gpu)"]
        environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
        result = subprocess.run([*command, TESTS], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        assert (bits := result.stdout.split()[0]) not in seen, f"{capability} took a wider path"
        seen.add(bits)
    if len(seen) == 1:
        pytest.skip("this CPU has only the instruction set that the other tests use")


def test_cuda_kernels_are_registered_if_they_were_built():
    built = "no_cuda" not in extension_cpp.build_info() and torch.version.cuda is not None
    assert (extension_cpp.cuda_status() == "loaded") == built
    code = "".join(path.read_text() for path in ROOT.glob("extension_cpp/csrc/cuda/*.cu"))
    names = re.findall(r'^\s*m\.impl\(\s*"(\w+)\.?(\w*)"', code, re.MULTILINE)
    assert names
    for name, overload in names:
        op = getattr(getattr(torch.ops.extension_cpp, name), overload or "default")
        assert op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA) == built
