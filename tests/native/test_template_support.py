"""A template's tests/support.py serves operators unlike the examples, with Opwright and without."""

import importlib.util
import re
import shutil
import sys

import forking
import pytest

from scripts.sources import ROOT

pytestmark = pytest.mark.slow

KERNEL = """
#include <torch/csrc/stable/library.h>

#include "cuda/platform.cuh"
#include "layout.h"

namespace extension_cpp {

__global__ void kernel(const float* x, float* below, float* above) {
  below[threadIdx.x] = x[threadIdx.x] - 1;
  above[threadIdx.x] = x[threadIdx.x] + 1;
}

std::tuple<Tensor, Tensor> cuda_only(const Tensor& x) {
  Tensor below = torch::stable::empty_like(x), above = torch::stable::empty_like(x);
  kernel<<<1, x.numel(), 0, current_stream(x)>>>(
      x.const_data_ptr<float>(), below.mutable_data_ptr<float>(), above.mutable_data_ptr<float>());
  return {below, above};
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("cuda_only", TORCH_BOX(&cuda_only));
  // m.impl("cpu_only", TORCH_BOX(&cuda_only));
}

}  // namespace extension_cpp
"""
TEST = """
import pytest, torch
from support import audit, each_device

def reference(x):
    return x - 1, x + 1

torch.library.define("extension_cpp::{name}", "(Tensor x) -> (Tensor, Tensor)")
if "{name}" == "cpu_only":
    torch.library.impl("extension_cpp::{name}", "CPU", reference)
op = torch.ops.extension_cpp.{name}.default
device = each_device(op)

@pytest.mark.kernel
def test_result(device):
    x = torch.randn(5, device=device)
    torch.testing.assert_close(op(x), reference(x))

test_audit = audit(op, [(torch.randn(5),)], reference, only=["reference"])
"""


def passed(project, tool, *selection):
    """Run pytest, which must succeed, and return the tests that passed and its output."""
    hide = "" if tool else "sys.modules['opwright'] = None; "
    command = [sys.executable, "-c", f"import sys, pytest; {hide}sys.exit(pytest.main())", "-v"]
    result = forking.run([*command, *selection], cwd=project)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    return set(re.findall(r"^tests/test_(\S+) PASSED", result.stdout, re.M)), result.stdout


@pytest.mark.parametrize("tool", [True, False], ids=["opwright", "torch alone"])
def test_two_outputs_on_the_cpu_only_and_on_cuda_only(tmp_path, monkeypatch, tool):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the new kernel is not in the built library
    template = ROOT / "extension_cpp"
    shutil.copytree(template / "csrc", tmp_path / "csrc", ignore=shutil.ignore_patterns("*.cu"))
    shutil.copytree(template / "tests", tmp_path / "tests", ignore=shutil.ignore_patterns("test_*"))
    shutil.copy(template / "pyproject.toml", tmp_path)
    (tmp_path / "csrc/cuda/cuda_only.cu").write_text(KERNEL)
    for name in ("cpu_only", "cuda_only"):
        (tmp_path / f"tests/test_{name}.py").write_text(TEST.format(name=name))

    expected = {"cpu_only.py::test_result[cpu]"}
    if tool:
        expected.add("cpu_only.py::test_audit[cpu]")
        expected |= {f"cuda_only.py::test_{test}[emulated]" for test in ("result", "audit")}
    tests, output = passed(tmp_path, tool)
    assert tests == expected
    assert ("ran on the CPU (emulated)" in output) == tool


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.exhaustive
def test_two_outputs_in_triton_with_torch_alone():
    """The site's build runs the same file with Opwright, whose emulator replaces the adapter."""
    selection = "tests/test_attention.py", "-k", "bfloat16 or audit"
    tests, output = passed(ROOT / "extension_triton", False, *selection)
    assert len(tests) == 2 and all("test_results_and_gradients" in test for test in tests)
    assert "this needs Opwright" in output
