"""Sound kernels give the right answer and no alarm: emulated, and on a GPU where there is one."""

import re
from pathlib import Path

import pytest
import torch

from opwright import emulator

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parent / "kernels" / "sound.cu"


@pytest.fixture(scope="module", params=["forward", "reverse"])
def run(request):
    emulator.load("sound", SOURCE, None, ["-DUSE_CUDA"], is_python_module=False)

    def launch(name, x, shared=256):
        out = torch.zeros(256)
        with emulator.emulate(reverse=request.param == "reverse"):
            torch.ops.sound.run(name, x.clone(), out, 4, 1, 64, shared)
        return out

    return launch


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
    assert capfd.readouterr().out == f"thread 1 of block 1 has {x[65]:.1f}\n"
