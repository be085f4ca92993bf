"""Faults in an operator that is written in C++."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from audit_operators import randn

from opwright import audit

pytestmark = pytest.mark.slow

SOURCE = r"""
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

// Ignores strides, and handles only whole vectors of 8.
at::Tensor twice(const at::Tensor& x) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  const float* in = x.data_ptr<float>();
  for (int64_t i = 0; i < x.numel() / 8 * 8; ++i) out.data_ptr<float>()[i] = 2 * in[i];
  return out;
}

at::Tensor twice_meta(const at::Tensor& x) { return at::empty(x.sizes(), x.options()); }

TORCH_LIBRARY(audit_native, m) {
  m.def("twice(Tensor x) -> Tensor");
  m.impl("twice", c10::DispatchKey::CPU, twice);
  m.impl("twice", c10::DispatchKey::Meta, twice_meta);
}
"""


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_faults_of_a_cpp_operator(tmp_path):
    root = Path(torch.__file__).parent
    (tmp_path / "twice.cpp").write_text(SOURCE)
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "twice.cpp", "-o", "twice.so"]
    command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    torch.ops.load_library(tmp_path / "twice.so")

    report = audit(torch.ops.audit_native.twice.default, [(randn(4, 8),)])
    failed = {failure.check for failure in report.failures}
    assert failed >= {"layouts", "sizes", "dynamic_shapes", "backward", "forward_ad"}, report
    assert report.outcomes["dtype_float64"] == "unsupported"
