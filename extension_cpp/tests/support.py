# Support file: `opwright update` replaces it, unless you have edited it.
"""Runs an operator's tests wherever it has a kernel: on the CPU, in the emulator and on a GPU."""

import functools
import warnings

import pytest
import torch
from summary import CSRC, changed_since_build, cuda_operators
from torch.utils._pytree import tree_map_only

import extension_cpp

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NAMESPACE = "extension_cpp"
NEEDS_OPWRIGHT = "the audit and the emulator need Opwright: README.md says where to get it"


def each_device(op):
    """Return a fixture that runs a test in each place where `op` has a kernel.

    Its value is the device to put tensors on. The emulator runs the CUDA kernels on "cpu" tensors.
    """

    @pytest.fixture(params=_places(op))
    def device(request):
        place, is_kernel_test = request.param, request.node.get_closest_marker("kernel")
        _check_build(place)
        if place != "emulated":
            yield place
            _note(request, [op.name()] if is_kernel_test else [], place)
            return
        emulator = pytest.importorskip("opwright.emulator", reason=NEEDS_OPWRIGHT)
        # Limit the grid to 5 blocks, so that even a small input repeats the grid-stride loop.
        flags = ["-DEXTENSION_CPP_MAX_BLOCKS=5"]
        with emulator.emulate(CSRC, flags=flags, namespaces=[NAMESPACE]) as calls:
            yield "cpu"
        _note(request, calls if is_kernel_test else [], place)  # a refused call launches nothing
        if is_kernel_test:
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
        _check_build(place)
        emulate = place == "emulated" and {"csrc": CSRC, "namespaces": [NAMESPACE]}
        given = [samples] if callable(samples) else samples
        given = [_on_gpu(sample) for sample in given] if place == "cuda" else given
        report = opwright.audit(op, given, reference, emulate=emulate, **options)
        assert report.ok, str(report)
        _note(request, [op.name()], place)

    return test


def _note(request, names, place):
    """Record for the closing summary that the CUDA kernels of these operators ran."""
    if place != "cpu":
        request.node.user_properties += [("ran", (n.rpartition("::")[2], place)) for n in names]


def _check_build(place):
    """Fail if the sources changed since the build. The emulator is exempt: it recompiles them."""
    if place != "emulated" and (changed := changed_since_build(place)):
        pytest.fail(
            f"{', '.join(changed)} changed after the last install, so this would test the old "
            "code. Run `pip install --no-build-isolation -e .` again.",
            pytrace=False,
        )


def _places(op):
    if not any(op.name().partition("::")[2] in names for names in cuda_operators().values()):
        return ["cpu"]  # if `op` has no CPU kernel either, its tests fail and say so

    with warnings.catch_warnings(record=True, action="always") as said:
        runs = extension_cpp.kernel_device() == "cuda"
    status = extension_cpp.cuda_status()
    no_gpu = str(said[-1].message) if said else "needs a GPU"
    reason = no_gpu if status == "loaded" else f"the CUDA kernels are {status}"
    return [
        *(["cpu"] if op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) else []),
        pytest.param("emulated", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not runs, reason=reason)]),
    ]


def _on_gpu(sample):
    if callable(sample):  # `wraps` keeps the signature, which the audit reads
        return functools.wraps(sample)(lambda **sizes: _on_gpu(sample(**sizes)))
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, sample)
