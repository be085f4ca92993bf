import importlib.util
import os

# Inductor's caches do not notice an edited backward formula or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"

import pytest
import torch

pytest.register_assert_rewrite("contract", "elementwise", "helpers", "launches", "triton_contract")

TRITON = importlib.util.find_spec("triton") is not None
# Triton reads the variable when it is imported. Set it yourself to interpret beside a GPU.
NATIVE = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
os.environ["TRITON_INTERPRET"] = "0" if NATIVE else "1"
RAN = set()
COMPILED = set()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where the kernels run: natively on "cuda", or else interpreted on "cpu"."""
    RAN.add("cuda" if NATIVE else "cpu")
    return "cuda" if NATIVE else "cpu"


@pytest.fixture
def gpu():
    if not NATIVE:
        pytest.skip("needs a GPU")
    RAN.add("cuda")
    return "cuda"


@pytest.fixture
def backend(device):
    """The device again, with guard bands round every tensor that a kernel gets."""
    import launches

    # torch.empty now fills with NaN, so an element that a kernel skips cannot be right by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with launches.guard_bands():
        yield device
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def compiler():
    """A second process, in which Triton compiles and does not interpret."""
    import targets

    with targets.Compiler() as process:
        yield process
    COMPILED.update(process.targets)


@pytest.mark.kernel
def skip_without_triton():
    pytest.skip("Triton is not installed: run `pip install triton`")


class NeedsTriton(pytest.Module):
    """Stands for a test file that cannot be imported, as one skipped test."""

    def _getobj(self):
        return pytest  # any module will do

    def collect(self):
        yield pytest.Function.from_parent(self, name="all", callobj=skip_without_triton)


def pytest_pycollect_makemodule(module_path, parent):
    return None if TRITON else NeedsTriton.from_parent(parent, path=module_path)


def pytest_terminal_summary(terminalreporter):
    states = [] if TRITON else ["not built (Triton is not installed)"]
    if "cuda" in RAN:
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if "cpu" in RAN:
        states.append("ran on the CPU (interpreted)")
    if COMPILED:
        states.append(f"compiled only for {', '.join(sorted(COMPILED))}")
    terminalreporter.write_line(f"Triton kernels: {'; '.join(states) or 'not run'}")
