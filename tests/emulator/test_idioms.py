"""Sound kernels give the right answer and no alarm: emulated, and on a GPU where there is one."""

import ctypes
import re
import shutil
from pathlib import Path

import by_name
import pytest
import torch

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parent / "kernels" / "sound.cu"


@pytest.fixture(scope="module", params=by_name.PLACES)
def run(request):
    launch = by_name.load(SOURCE, request.param)
    return lambda kernel, x, shared=256: launch(kernel, x, 256, 4, 64, shared)


@pytest.fixture
def x():
    return torch.randperm(256, generator=torch.Generator().manual_seed(0)).float()


@pytest.mark.parametrize("kernel", re.findall(r"KERNEL\((sum_\w+)\)", SOURCE.read_text()))
def test_sums(run, x, kernel):
    assert [run(kernel, x)[0] for _ in range(2)] == [255 * 256 / 2] * 2


def test_a_flag_that_many_threads_set_to_one_value(run, x):
    assert run("flag_of_one_value", x)[0] == 1


def test_a_peek_before_an_atomic_maximum(run, x):
    assert run("peek_before_maximum", x)[0] == 255


def test_neighbouring_bytes(run, x):
    assert run("neighbouring_bytes", x).view(torch.uint8)[:256].tolist() == list(range(256))


def test_more_shared_memory_after_opting_in(run, x):
    assert torch.equal(run("opted_in", x, shared=64 << 10), x)


def test_printf(run, x, capfd):
    run("prints", x)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"thread 1 of block 1 has {x[65]:.1f}\n"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("name", ["sound.cu", "faulty.cu"])
@pytest.mark.exhaustive
def test_nvcc_takes_these_kernels_for_cuda(name, tmp_path):
    by_name.compile_with_nvcc(SOURCE.with_name(name), tmp_path)
