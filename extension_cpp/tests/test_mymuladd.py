import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.mymuladd.default
device = each_device(op)


def reference(a, b, c):
    return a * b + c


def sample(rows=5, width=3):
    return torch.randn(rows, width), torch.randn(rows, width), 0.75


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (7, 1027)], ids=str)
def test_result(device, dtype, shape):
    a, b = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
    for c in (0.75, -2.0):
        # The kernel rounds once, so the reference computes in float64.
        expected = reference(a.double(), b.double(), c).to(dtype)
        assert_close(ops.mymuladd(a, b, c), expected)


def test_gradients(device):
    a, b = torch.randn(2, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(ops.mymuladd, (a, b, 0.75))


@pytest.mark.parametrize("size", [1e-3, 300])
def test_float16_gradients_of_small_and_large_values(device, size):
    # The backward computes in the inputs' dtype, where a term such as b * b leaves float16's range.
    inputs = [((1 + torch.rand(9, device=device)) * size).half().requires_grad_() for _ in range(2)]
    grads = torch.autograd.grad(ops.mymuladd(*inputs, 0.75).sum(), inputs)
    expected = torch.autograd.grad(reference(*(t.double() for t in inputs), 0.75).sum(), inputs)
    assert_close(grads, expected, rtol=4e-3, atol=1e-7)


def test_another_shape_is_refused(device):
    with pytest.raises(RuntimeError, match=r"expected b to have shape \[3\], but got \[4\]"):
        op(torch.ones(3, device=device), torch.ones(4, device=device), 0.75)


test_audit = audit(op, [sample], reference)
