"""The places where extension_triton's kernels run, and a compiler for GPUs that are not there."""

import importlib.util

import pytest
import torch

import opwright.emulator
from opwright.kernels import targets


@pytest.fixture
def device():
    """Where the kernels run: natively on "cuda", or else interpreted on "cpu"."""
    from extension_triton import kernel_device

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
    with opwright.emulator.emulate():
        yield opwright.emulator


@pytest.fixture
def backend(device, request):
    """The device again, with every load and store checked wherever the emulator can do that."""
    if device == "cpu":
        request.getfixturevalue("emulator")
    # torch.empty now fills with NaN, so an element that a kernel skips cannot be right by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield device
    torch.use_deterministic_algorithms(False)


class Compiler:
    def build(self, op, specs, constants, target, every_config=False):
        """Return a Build for each launch of `op` on tensors of these (shape, dtype) pairs."""
        tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in specs]
        args = [t.requires_grad_(t.is_floating_point()) for t in tensors]
        return targets.build(target, op, (*args, *constants), {}, every_config)


@pytest.fixture
def compiler():
    return Compiler()


class NeedsTriton(pytest.File):
    """Stands for a test file that cannot be imported."""

    def collect(self):
        pytest.skip("Triton is not installed: run `pip install triton`")


def pytest_pycollect_makemodule(module_path, parent):
    if not importlib.util.find_spec("triton"):
        return NeedsTriton.from_parent(parent, path=module_path)
