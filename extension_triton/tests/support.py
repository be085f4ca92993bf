# Support file: `opwright update` replaces it, unless you have edited it.
"""Runs an operator's tests on a GPU or in Triton's interpreter, and compiles its kernels."""

import contextlib
import functools
import importlib.util

import pytest
import summary  # noqa: F401  (it chooses between the GPU and the interpreter)
import torch
from torch.utils._pytree import tree_map_only

pytest.importorskip("triton", reason="Triton is not installed: run `pip install triton`")

import extension_triton

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DEVICE = "cpu" if extension_triton.kernel_mode() == "interpreted" else "cuda"
TARGETS = ["sm_80", "sm_86", "sm_90", "gfx942"]  # the A100, RTX cards, the H100 and the MI300
NEEDS_OPWRIGHT = "this needs Opwright: README.md says where to get it"


def each_device(op):
    """Return a fixture whose value is the device to put the tensors of `op` on.

    That is "cuda", or "cpu" if the kernels are interpreted. If Opwright is installed, its emulator
    then checks every load and store, for overruns and for races.
    """

    @pytest.fixture(params=[DEVICE])
    def device(request):
        checked = contextlib.nullcontext()
        if request.param == "cpu" and importlib.util.find_spec("opwright"):
            checked = importlib.import_module("opwright.emulator").emulate()
        with checked:
            yield request.param

    return device


def audit(op, samples, reference=None, **options):
    """Return a test that runs `opwright.audit` on `op`, and one for each of the TARGETS.

    The TARGETS tests compile the forward and backward kernels, which needs no GPU. A kernel that
    compiles for one GPU may fail for another, or need more shared memory than that one has.
    Each sample is a tuple of arguments on the CPU, or a function that makes one for given sizes.
    """
    samples = [samples] if callable(samples) else list(samples)
    compiled = [pytest.param(target, marks=pytest.mark.slow) for target in TARGETS]

    @pytest.mark.audit
    @pytest.mark.parametrize("place", [DEVICE, *compiled])
    def test(place, request):
        opwright = pytest.importorskip("opwright", reason=NEEDS_OPWRIGHT)
        if place in TARGETS:
            from opwright.kernels.targets import build_samples

            builds = build_samples(place, op, samples, **options)
            if not builds:
                pytest.skip(f"{op.name()} is no triton_op that launches through wrap_triton")
            request.node.user_properties += {("compiled", (build.name, place)) for build in builds}
        else:
            given = [_on_gpu(sample) for sample in samples] if place == "cuda" else samples
            report = opwright.audit(op, given, reference, **{"emulate": place == "cpu"} | options)
            assert report.ok, str(report)

    return test


def _on_gpu(sample):
    if callable(sample):  # `wraps` keeps the signature, which the audit reads
        return functools.wraps(sample)(lambda **sizes: _on_gpu(sample(**sizes)))
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, sample)
