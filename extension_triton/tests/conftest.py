import importlib.util
import os

# Inductor's caches do not notice an edited backward formula or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"

import pytest
import torch

pytest.register_assert_rewrite("contract", "elementwise", "helpers", "launches", "triton_contract")

TRITON = importlib.util.find_spec("triton") is not None
OPWRIGHT = importlib.util.find_spec("opwright") is not None
# Triton reads the variable when it is imported. Set it yourself to interpret beside a GPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)


@pytest.fixture
def device(request):
    """Where the kernels run: natively on "cuda", or else interpreted on "cpu"."""
    from extension_triton import kernel_device

    request.node.user_properties.append(("device", kernel_device()))
    return kernel_device()


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU, and kernels that are not interpreted")
    return device


@pytest.fixture
def emulator(device):
    """Opwright's emulator, entered: a load or store outside a tensor raises its KernelFault."""
    if device != "cpu":
        pytest.skip("needs interpreted kernels: set TRITON_INTERPRET=1")
    if not OPWRIGHT:
        pytest.skip("the emulator needs opwright: run `pip install .` in an Opwright checkout")
    import opwright.emulator

    with opwright.emulator.emulate():
        yield opwright.emulator


@pytest.fixture
def backend(device, request):
    """The device again, with every load and store checked wherever the emulator can do that."""
    if device == "cpu" and OPWRIGHT:
        request.getfixturevalue("emulator")
    # torch.empty now fills with NaN, so an element that a kernel skips cannot be right by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield device
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def compiler_process():
    """A second process, in which Triton compiles and does not interpret."""
    import targets

    with targets.Compiler() as process:
        yield process


@pytest.fixture
def compiler(compiler_process, request):
    """That process, for one test, whose report then says what it compiled for which target."""
    compiler_process.facts = request.node.user_properties
    return compiler_process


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
    import helpers

    states = [] if TRITON else ["not built, because Triton is not installed"]
    if "cuda" in helpers.recorded(terminalreporter, "device"):
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if "cpu" in helpers.recorded(terminalreporter, "device"):
        states.append("ran on the CPU (interpreted)")
    if targets := {target for _, target in helpers.recorded(terminalreporter, "compiled")}:
        states.append(f"compiled for {', '.join(sorted(targets))}")
    terminalreporter.write_line(f"Triton kernels: {'; '.join(states) or 'not run'}")
