"""The places where extension_cpp's kernels run."""

import functools

import pytest
import torch

import extension_cpp
import opwright.emulator
from scripts.sources import ROOT

GPU = pytest.mark.skipif(
    extension_cpp.kernel_device() != "cuda",
    reason="needs a GPU"
    if extension_cpp.cuda_status() == "loaded"
    else f"the CUDA kernels are {extension_cpp.cuda_status()}",
)
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, GPU])
EMULATED = pytest.param("emulated", marks=pytest.mark.emulated)
REVERSE = pytest.param("emulated_reverse", marks=[pytest.mark.emulated, pytest.mark.reverse])
# With so few blocks, a small input takes a kernel round its grid-stride loop.
FEW_BLOCKS = ["-DEXTENSION_CPP_MAX_BLOCKS=5"]


def emulate(**options):
    csrc = ROOT / "extension_cpp" / "csrc"
    return opwright.emulator.emulate(csrc, namespaces=["extension_cpp"], **options)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[CUDA])
def gpu(request):
    return request.param


@pytest.fixture(params=["cpu", EMULATED, REVERSE, CUDA])
def backend(request):
    """A device again, but also for the CUDA sources on the CPU, in both thread orders."""
    # torch.empty now fills with NaN, so an element that a kernel skips cannot be right by luck.
    # This is the switch behind use_deterministic_algorithms, which would also import Inductor.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
    if request.param.startswith("emulated"):
        with emulate(reverse=request.param.endswith("reverse"), flags=FEW_BLOCKS) as calls:
            yield "cpu"
        assert calls, "no CUDA kernel ran: does the operator have a .cu file?"
    else:
        yield request.param


@pytest.fixture(params=[EMULATED])
def emulated():
    """Gives `emulate`, for a test that runs only a part of itself in the emulator."""
    return functools.partial(emulate, flags=FEW_BLOCKS)


@pytest.fixture(params=[EMULATED])
def far_end():
    """Emulates only the last block of each launch. A tensor from torch.empty takes no memory until
    it is touched, so that tests offsets beyond 2**31 cheaply."""
    with emulate(), opwright.emulator.far_end():
        yield
