"""Importing extension_cpp where something is missing."""

import json
import shutil
import sys
from pathlib import Path

import forking
import pytest
import torch

import extension_cpp

pytestmark = pytest.mark.slow


def run(program, folder=None):
    command = [sys.executable, "-c", program]
    return forking.run(command, cwd=folder)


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


# Each name is hidden only while the package is imported, since torch itself still uses it.
WITHOUT = """
import torch, torch._functorch.utils, pytest
from torch.autograd import forward_ad
with pytest.MonkeyPatch.context() as patch:
    for name in {names}:
        patch.delattr(name)
    from extension_cpp import ops
x, w = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 3), (3,)])
functions = ops.rms_norm, ops.mymul, lambda x, w: ops.mymuladd(x, w, 1.0)
for f in functions:
    assert torch.autograd.gradcheck(f, (x, w)) and torch.autograd.gradgradcheck(f, (x, w))
saved = torch.ones(3, dtype=torch.float64)
ops.myadd_out(saved, saved, saved)
assert saved.tolist() == [2] * 3 and saved._version == 1
x, w = x.detach(), w.detach()
"""


def test_without_a_private_name_it_warns_trains_and_refuses_tangents():
    names = ["torch._functorch.utils.enable_single_level_autograd_function"]
    program = """
for f in functions:
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="lacks a private name"):
        f(forward_ad.make_dual(x, x), w)
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        with pytest.raises(RuntimeError):
            transform(f)(x, w)
"""
    result = run(WITHOUT.format(names=names) + program)
    assert result.returncode == 0, result.stderr
    assert "forward mode and torch.func will raise errors" in result.stderr


def test_without_the_names_that_serve_speed_it_loses_nothing_else():
    guards = "_AutoDispatchBelowAutograd", "_AutoDispatchBelowADInplaceOrView"
    names = [f"torch._C.{n}" for n in (*guards, "_DisableTorchDispatch", "_any_requires_grad")]
    program = """
expected = torch.func.hessian(lambda x: torch.nn.functional.rms_norm(x, [3], w, 1e-6))(x)
torch.testing.assert_close(torch.func.hessian(ops.rms_norm)(x, w), expected)
with forward_ad.dual_level():
    assert forward_ad.unpack_dual(ops.mymul(forward_ad.make_dual(x, x), w)).tangent.equal(x * w)
"""
    result = run(WITHOUT.format(names=[*names, "torch._unpack_dual"]) + program)
    assert result.returncode == 0, result.stderr
    assert "RuntimeWarning" not in result.stderr
