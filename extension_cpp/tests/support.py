# Support file: `opwright update` replaces it, unless you have edited it.
"""Runs an operator's tests wherever it has a kernel: on the CPU, in the emulator and on a GPU."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import extension_cpp

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
# Opwright's `--check-kernels` reads these two, to find the CUDA kernels even if they are not built.
NAMESPACE = "extension_cpp"
CSRC = Path(__file__).resolve().parents[1] / "csrc"
NEEDS_OPWRIGHT = "the audit and the emulator need Opwright: README.md says where to get it"


def each_device(op):
    """Return a fixture that runs a test in each place where `op` has a kernel.

    Its value is the device to put tensors on. The emulator runs the CUDA kernels on "cpu" tensors.
    """

    @pytest.fixture(params=_places(op))
    def device(request):
        place = request.param
        request.node.user_properties.append(("backend", place))  # for the closing summary
        if place != "emulated":
            yield place
            return
        emulator = pytest.importorskip("opwright.emulator", reason=NEEDS_OPWRIGHT)
        # With so few blocks, even a small input takes a kernel round its grid-stride loop.
        flags = ["-DEXTENSION_CPP_MAX_BLOCKS=5"]
        with emulator.emulate(CSRC, flags=flags, namespaces=[NAMESPACE]) as calls:
            yield "cpu"
        if request.node.get_closest_marker("kernel"):
            assert calls, "this test has the marker `kernel`, but it called no CUDA kernel"

    return device


def audit(op, samples, reference=None, **options):
    """Return a test that runs `opwright.audit` in each place where `op` has a kernel.

    Each sample is a tuple of arguments on the CPU, or a function that makes one for given sizes.
    """

    @pytest.mark.audit
    @pytest.mark.parametrize("place", _places(op))
    def test(place, request):
        opwright = pytest.importorskip("opwright", reason=NEEDS_OPWRIGHT)
        request.node.user_properties.append(("backend", place))
        emulate = place == "emulated" and {"csrc": CSRC, "namespaces": [NAMESPACE]}
        given = [samples] if callable(samples) else samples
        given = [_on_gpu(sample) for sample in given] if place == "cuda" else given
        report = opwright.audit(op, given, reference, emulate=emulate, **options)
        assert report.ok, str(report)

    return test


def _places(op):
    # The source is asked and not the dispatcher, since a build without nvcc registers no CUDA.
    code = "\n".join(path.read_text("utf-8", "replace") for path in CSRC.rglob("*.cu"))
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", code)
    name = re.escape(op.name().partition("::")[2])
    if not re.search(rf'\.impl\(\s*"({NAMESPACE}::)?{name}"', code):
        return ["cpu"]  # if it has no kernel there either, its tests fail and say so

    status = extension_cpp.cuda_status()
    reason = "needs a GPU" if status == "loaded" else f"the CUDA kernels are {status}"
    runs = status == "loaded" and torch.cuda.is_available()
    return [
        *(["cpu"] if op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) else []),
        pytest.param("emulated", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not runs, reason=reason)]),
    ]


def _on_gpu(sample):
    if callable(sample):  # `wraps` keeps the parameters, which the audit reads
        return functools.wraps(sample)(lambda **sizes: _on_gpu(sample(**sizes)))
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, sample)
