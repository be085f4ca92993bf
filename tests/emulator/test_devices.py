"""The host's memory and the GPU's are told apart. test_programs.py runs this file on two emulated
GPUs too."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

from opwright import emulator
from opwright.emulator import KernelFault, StreamWarning
from opwright.emulator.state import STATE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]

CSRC = Path(__file__).parent / "kernels" / "launchers"
SOURCE = (CSRC / "launchers.cu").read_text()
HOST = torch.tensor([1.0, 2.0, 3.0, 4.0])


def run(name, device="cuda" if STATE.gpus else "cpu"):
    with contextlib.nullcontext() if STATE.gpus else emulator.emulate(CSRC):
        return getattr(torch.ops.launchers, name)(HOST.to(device, copy=True), HOST)


def marked_line(name):
    return re.search(rf"(?s)Tensor {name}\(.*?\n *([^\n]*// !)", SOURCE)[1]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reads_the_gpus_memory", r"wrong_device in host code: the host reads .* shape \[4\]"),
        ("reads_it_in_a_cpp_file", r"reader.cpp:\d+: return x.accessor"),
        ("writes_its_own_allocation", "the host writes an allocation"),
        ("clears_too_much", "out_of_bounds in host code: cudaMemset is given 32 bytes"),
        ("tests_the_architecture", "depends on __CUDA_ARCH__"),
        ("uses_the_kernels_constant", "depends on __CUDA_ARCH__"),
    ],
)
def test_a_fault_in_host_code(name, words):
    with pytest.raises(KernelFault, match=words) as caught:
        run(name)
    assert marked_line(name) in str(caught.value)


def test_a_result_with_no_device():
    with pytest.raises(KernelFault, match="wrong_device in kernel scale_kernel: .* on the CPU"):
        run("result_with_no_device")


@pytest.mark.parametrize("name", ["clears_on_no_stream", "fetches_without_waiting"])
def test_a_transfer_on_another_stream(name):
    with pytest.warns(StreamWarning, match=re.escape(marked_line(name))):
        assert torch.equal(run(name).cpu(), 2 * HOST)


@pytest.mark.parametrize("name", re.findall(r"Tensor (sound_\w+)", SOURCE))
def test_a_sound_launcher(name):
    assert torch.equal(run(name).cpu(), 2 * HOST)


def test_philox_follows_torchs_seed():
    torch.manual_seed(0)
    first, second = run("draws"), run("draws")
    torch.manual_seed(0)
    assert torch.equal(run("draws"), first) and not (first == second).any()
    if STATE.gpus:  # Random123 publishes this answer for a key and a counter of zero
        assert first[0].item() == pytest.approx(0x6627E8D5 / 2**32)


if STATE.gpus:

    def test_the_second_gpu_needs_a_guard():
        assert run("sound_with_a_guard", "cuda:1").device == torch.device("cuda:1")
        with pytest.raises(KernelFault, match="is on cuda:1, but the kernel runs on cuda:0"):
            run("sound_with_the_hosts_macros", "cuda:1")
        with torch.cuda.device(1):
            assert torch.equal(run("sound_with_the_hosts_macros", "cuda:1").cpu(), 2 * HOST)
