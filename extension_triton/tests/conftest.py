import importlib.util
import os

# The compiler's caches do not notice an edited backward or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

import pytest
import torch

# Triton reads the variable when it is imported. Set it yourself to interpret beside a GPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    """Say where the kernels ran, from what the tests that passed have recorded."""
    passed = terminalreporter.stats.get("passed", [])
    facts = [fact for report in passed for fact in report.user_properties]
    states = []
    if ("device", "cuda") in facts:
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if ("device", "cpu") in facts:
        states.append("ran on the CPU (interpreted)")
    if targets := {value[1] for name, value in facts if name == "compiled"}:
        states.append(f"compiled for {', '.join(sorted(targets))}")
    if not importlib.util.find_spec("triton"):
        states.append("not built, because Triton is not installed")
    terminalreporter.write_line(f"Triton kernels: {'; '.join(states) or 'not run'}")
