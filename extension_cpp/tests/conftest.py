import os

# Inductor's caches do not notice an edited backward formula or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

import emulator
import pytest
import torch

import extension_cpp

pytest.register_assert_rewrite("contract", "elementwise", "helpers")

GPU = pytest.mark.skipif(
    extension_cpp.kernel_device() != "cuda",
    reason="needs a GPU"
    if extension_cpp.cuda_status() == "loaded"
    else f"the CUDA kernels are {extension_cpp.cuda_status()}",
)
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, GPU])
EMULATED = [
    pytest.mark.emulated,
    pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.HOW_TO_INSTALL),
]


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    request.node.user_properties.append(("backend", request.param))
    return request.param


@pytest.fixture(params=[CUDA])
def gpu(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated", marks=EMULATED),
        pytest.param("emulated_reverse", marks=[*EMULATED, pytest.mark.reverse]),
        CUDA,
    ]
)
def backend(request):
    """A device again, but also for the CUDA sources on the CPU, in both thread orders."""
    # torch.empty now fills with NaN, so an element that a kernel skips cannot be right by luck.
    # This is the switch behind use_deterministic_algorithms, which would also import Inductor.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
    request.node.user_properties.append(("backend", request.param))
    if request.param.startswith("emulated"):
        with emulator.emulate(reverse=request.param.endswith("reverse")) as calls:
            yield "cpu"
        assert calls, "no CUDA kernel ran: does the operator have a .cu file?"
    else:
        yield request.param


@pytest.fixture(params=[pytest.param("emulated", marks=EMULATED)])
def far_end(request):
    """Emulates only the last block of each launch. A tensor from torch.empty takes no memory until
    it is touched, so that tests offsets beyond 2**31 cheaply."""
    import opwright.emulator

    request.node.user_properties.append(("backend", request.param))
    with emulator.emulate(few_blocks=False), opwright.emulator.far_end():
        yield


def pytest_terminal_summary(terminalreporter):
    import helpers

    info, states = extension_cpp.build_info(), []
    if "cuda" in helpers.recorded(terminalreporter, "backend"):
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if {"emulated", "emulated_reverse"} & helpers.recorded(terminalreporter, "backend"):
        states.append("ran on the CPU (emulated)")
    if "no_cuda" in info:
        states.append(f"not built, because {info['no_cuda']}")
    else:
        states.append(f"compiled for {', '.join(info['architectures'])}")
    terminalreporter.write_line(f"CUDA kernels: {'; '.join(states)}")
