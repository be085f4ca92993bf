"""Inductor's own code round our Triton operators. It is compiled for sm_90 here, and not run."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import forking
import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
    pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch"),
]


@pytest.fixture(scope="module")
def built():
    script = Path(__file__).with_name("inductor_for_a_gpu.py")
    result = forking.run([sys.executable, script])
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_inductor_builds_our_kernels_and_its_own(built, dtype):
    kernels = built[f"torch.{dtype}"]
    names = {kernel["name"] for kernel in kernels}
    assert {"mymuladd_kernel", "rms_norm_kernel", "rms_norm_backward_kernel"} <= names
    for operation in ("sin", "relu", "tanh", "cos"):
        assert any(re.match(f"triton_.*{operation}", name) for name in names), names
    assert all(".target sm_90" in kernel["ptx"] and kernel["cubin"] for kernel in kernels)


def test_float64_stays_float64_in_inductors_build_of_our_kernels(built):
    ours = [k for k in built["torch.float64"] if not k["name"].startswith("triton_")]
    assert ours
    assert not [kernel["name"] for kernel in ours if re.search(r"\.f32|approx", kernel["ptx"])]


def test_inductor_builds_attention_with_tf32_when_that_is_allowed(built):
    ours = [kernel for kernel in built["attention"] if kernel["name"].startswith("attention")]
    assert len({kernel["name"] for kernel in ours}) == 3
    assert all(re.search(r"mma\S*\.tf32", kernel["ptx"]) and kernel["cubin"] for kernel in ours)


def test_inductor_builds_a_write_to_a_float8_cache_for_an_a100(built):
    assert built["float8"] and all(kernel["cubin"] for kernel in built["float8"])
