"""The template's tests can fail: each test plants a fault in a copy of its CUDA sources."""

import shutil
import sys

import forking
import pytest
import torch

from extension_cpp import ops
from opwright import emulator
from opwright.emulator import BuildError, KernelFault, far_end
from scripts.sources import ROOT

TESTS = ROOT / "extension_cpp" / "tests"
CSRC = ROOT / "extension_cpp" / "csrc"

pytestmark = pytest.mark.slow


def emulate(csrc, reverse=False, few_blocks=True):
    """With the flags of the template's tests, so that the builds are shared."""
    flags = ["-DEXTENSION_CPP_MAX_BLOCKS=5"] if few_blocks else []
    return emulator.emulate(csrc, reverse=reverse, flags=flags, namespaces=["extension_cpp"])


def replace(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def plant(tmp_path):
    def edit(file, old, new, keep="mymul.cu"):
        csrc = shutil.copytree(CSRC, tmp_path / "csrc")
        for source in set(csrc.glob("cuda/*.cu")) - set(csrc.glob(f"cuda/{keep}")):
            source.unlink()
        replace(csrc / "cuda" / file, old, new)
        return csrc

    return edit


def test_a_dropped_tail_fails_the_templates_tests(plant, tmp_path):
    plant("elementwise.cuh", "if (tail < n)", "if (false)")
    shutil.copytree(TESTS, tmp_path / "tests")
    command = [sys.executable, "-m", "pytest", "-qx", "tests/test_mymul.py", "-k", "test_result"]
    result = forking.run(command, cwd=tmp_path)
    assert "FAILED tests/test_mymul.py::test_result[emulated-(5, 3)-torch.float32]" in result.stdout
    assert "not close" in result.stdout


@pytest.mark.exhaustive
def test_a_missing_barrier_is_a_race(plant):
    csrc = plant("reduce.cuh", "__syncthreads();  // every warp has written", "//", "rms_norm.cu")
    for reverse in (False, True):
        with emulate(csrc, reverse), pytest.raises(KernelFault, match="race.*warp_sums"):
            ops.rms_norm(torch.randn(1, 1024), torch.randn(1024))


def test_three_bad_accesses(plant):
    """They share a build, and each call reaches only one of them."""
    csrc = plant("elementwise.cuh", "if (tail < n)", "if (tail <= n)")
    replace(csrc / "cuda/elementwise.cuh", "if (aligned(x, y, z))", "if (true)")
    replace(csrc / "cuda/elementwise.cuh", "(int64_t i = thread * N;", "(int i = thread * N;")
    huge = torch.empty(2**32, dtype=torch.float16)
    with emulate(csrc, few_blocks=False):
        with pytest.raises(KernelFault, match="^out_of_bounds"):
            ops.mymul(torch.ones(37), torch.ones(37))
        with pytest.raises(KernelFault, match="^misaligned"):
            ops.mymul(torch.ones(38)[1:], torch.ones(37))
        with far_end(), pytest.raises(KernelFault, match="32-bit index has overflowed"):
            ops.mymul(huge, huge)


def test_inline_ptx_stops_only_the_operators_of_its_file(plant):
    csrc = plant("mymul.cu", "return x * y;", 'asm("exit;"); return x;', "mymul*.cu")
    with emulate(csrc):
        assert ops.mymuladd(torch.ones(1), torch.ones(1), 2).item() == 3
        with pytest.raises(BuildError, match=r"cuda/mymul.cu:\d+: .*inline PTX"):
            ops.mymul(torch.ones(3), torch.ones(3))


def test_an_operator_without_a_cuda_kernel_does_not_use_its_cpu_kernel(plant):
    csrc = plant("mymul.cu", 'm.impl("mymul"', '// m.impl("mymul"')
    with emulate(csrc), pytest.raises(NotImplementedError, match="no CUDA kernel"):
        ops.mymul(torch.ones(3), torch.ones(3))


def test_emulation_ends_with_its_block():
    with emulate(CSRC) as calls:
        ops.mymul(torch.ones(3), torch.ones(3))
    assert ops.mymul(torch.ones(1), torch.full((1,), 2.0)).item() == 2
    assert calls == {"mymul": 1}
