import os

# The compiler's caches do not notice an edited backward or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

import pytest
import torch

import extension_cpp


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    """Say where the CUDA kernels ran, from what the tests that passed have recorded."""
    passed = terminalreporter.stats.get("passed", [])
    facts = [fact for report in passed for fact in report.user_properties]
    info, states = extension_cpp.build_info(), []
    if ("backend", "cuda") in facts:
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if ("backend", "emulated") in facts:
        states.append("ran on the CPU (emulated)")
    if "no_cuda" in info:
        states.append(f"not built, because {info['no_cuda']}")
    else:
        states.append(f"compiled for {', '.join(info['architectures'])}")
    terminalreporter.write_line(f"CUDA kernels: {'; '.join(states)}")
