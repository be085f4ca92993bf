# Support file: `opwright update` replaces it, unless you have edited it.
"""What the tests of every operator share. This project builds kernels for the CPU only."""

import pytest
import torch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def each_device(op):
    """Return a fixture whose value is the device to put the tensors of `op` on."""

    @pytest.fixture(params=["cpu"])
    def device(request):
        return request.param

    return device


def audit(op, samples, reference=None, **options):
    """Return a test that runs `opwright.audit` on `op`.

    Each sample is a tuple of arguments, or a function that makes one for given sizes.
    """

    @pytest.mark.audit
    def test():
        reason = "the audit needs Opwright: README.md says where to get it"
        report = pytest.importorskip("opwright", reason=reason).audit(
            op, samples, reference, **options
        )
        assert report.ok, str(report)

    return test
