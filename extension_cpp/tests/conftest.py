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

GPU = torch.cuda.is_available()
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not GPU, reason="needs a GPU"))
RAN = set()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    RAN.add(request.param)
    return request.param


@pytest.fixture(params=[CUDA])
def gpu(request):
    return request.param


@pytest.fixture(params=["cpu", "emulated", "emulated_reverse", CUDA])
def backend(request):
    """A device again, but also for the CUDA sources on the CPU, in both thread orders."""
    RAN.add(request.param)
    # torch.empty now fills with NaN, so an element that a kernel skips cannot be right by luck.
    # This is the switch behind use_deterministic_algorithms, which would also import Inductor.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    if request.param.startswith("emulated"):
        with emulator.emulate(reverse=request.param.endswith("reverse")) as calls:
            yield "cpu"
        assert calls, "no CUDA kernel ran: does the operator have a .cu file?"
    else:
        yield request.param
    torch._C._set_deterministic_algorithms(False)


def pytest_terminal_summary(terminalreporter):
    info = extension_cpp.build_info()
    states = []
    if "cuda" in RAN:
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if RAN & {"emulated", "emulated_reverse"}:
        states.append("ran on the CPU (emulated)")
    if "no_cuda" in info:
        states.append(f"not built for a GPU ({info['no_cuda']})")
    elif "cuda" not in RAN:
        states.append(f"compiled only for {', '.join(info['architectures'])}")
    terminalreporter.write_line(f"CUDA kernels: {'; '.join(states)}")
