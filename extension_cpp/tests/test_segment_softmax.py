from itertools import pairwise

import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.segment_softmax.default
backward_op = torch.ops.extension_cpp.segment_softmax_backward.default
device = each_device(op)


def reference(x, offsets):
    return torch.cat([x[start:end].softmax(0) for start, end in pairwise(offsets.tolist())])


def backward_reference(grad, y, offsets):
    segments = [(grad[start:end], y[start:end]) for start, end in pairwise(offsets.tolist())]
    return torch.cat([y * (grad - (grad * y).sum(0)) for grad, y in segments])


def sample(rows=9, width=3, segments=4):
    cuts = torch.randint(rows + 1, (segments - 1,)).sort().values
    return torch.randn(rows, width), torch.tensor([0, *cuts.tolist(), rows])


def backward_sample(rows=9, width=3, segments=4):
    x, offsets = sample(rows, width, segments)
    return torch.randn_like(x), reference(x, offsets), offsets


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 3, 70])
def test_result(device, dtype, width):
    x = torch.randn(90, width, dtype=dtype, device=device)
    offsets = torch.tensor([0, 0, 1, 4, 4, 90, 90], device=device)  # three segments are empty
    assert_close(ops.segment_softmax(x, offsets), reference(x.double(), offsets).to(dtype))


@pytest.mark.kernel
@pytest.mark.parametrize("width", [1, 19])
def test_long_segments(device, width):
    # They are longer than a block has threads. A softmax of so many rows is small everywhere, and
    # an absolute tolerance would let it be wrong.
    x = torch.rand(5200, width, device=device)
    offsets = torch.tensor([0, 1025, 1025, 1028, 5200], device=device)
    expected = reference(x.double(), offsets).float()
    assert_close(ops.segment_softmax(x, offsets), expected, rtol=1e-5, atol=0)


@pytest.mark.kernel
def test_segments_without_any_row(device):
    x, offsets = torch.ones(0, 3, device=device), torch.tensor([0, 0, 0], device=device)
    assert_close(ops.segment_softmax(x, offsets), reference(x, offsets))


@pytest.mark.kernel
def test_large_values_minus_infinity_and_nan(device):
    x = torch.tensor([1000, 999, -torch.inf, -1000, -1001, 1, torch.nan, 2], device=device)
    offsets = torch.tensor([0, 3, 5, 8], dtype=torch.int32, device=device)
    assert_close(ops.segment_softmax(x, offsets), reference(x, offsets), equal_nan=True)


@pytest.mark.kernel
def test_first_and_second_derivatives(device):
    x, offsets = sample(rows=5, width=2)
    inputs = (x.to(device, torch.float64).requires_grad_(), offsets.to(device))
    assert torch.autograd.gradcheck(ops.segment_softmax, inputs)
    assert torch.autograd.gradgradcheck(ops.segment_softmax, inputs, nondet_tol=1e-12)


test_audit = audit(op, [sample], reference)
# The audit above has already run the backward in other sizes, layouts and dtypes.
CHECKS = ["reference", "fake", "dynamic_shapes", "opcheck"]
test_audit_of_the_backward = audit(backward_op, [backward_sample], backward_reference, only=CHECKS)
