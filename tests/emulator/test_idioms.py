"""Sound kernels give the right answer and no alarm: emulated, and on a GPU where there is one."""

import contextlib
import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from opwright import emulator

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parent / "kernels" / "sound.cu"


GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=["forward", "reverse", GPU])
def run(request):
    device, loader = ("cuda", cpp_extension) if request.param == "cuda" else ("cpu", emulator)
    name = f"sound_{device}"
    flags = ["-DUSE_CUDA", f"-DNAMESPACE={name}"]
    loader.load(name, [str(SOURCE)], extra_cuda_cflags=flags, is_python_module=False)

    def launch(kernel, x, shared=256):
        out = torch.zeros(256, device=device)
        on_cpu = emulator.emulate(reverse=request.param == "reverse")
        with on_cpu if device == "cpu" else contextlib.nullcontext():
            getattr(torch.ops, name).run(kernel, x.to(device, copy=True), out, 4, 1, 64, shared)
        return out.cpu()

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
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"thread 1 of block 1 has {x[65]:.1f}\n"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("name", ["sound.cu", "faulty.cu"])
@pytest.mark.exhaustive
def test_nvcc_takes_these_kernels_for_cuda(name, tmp_path):
    command = ["nvcc", "-cuda", "-std=c++20", "-arch=compute_80", "-DUSE_CUDA", "-w"]
    command += ["--expt-relaxed-constexpr"]  # as torch's own build passes it
    command += [f"-I{Path(torch.__file__).parent / 'include'}", "-o", tmp_path / "out"]
    result = subprocess.run([*command, SOURCE.with_name(name)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
