import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.rms_norm.default
backward_op = torch.ops.extension_cpp.rms_norm_backward.default
device = each_device(op)


def reference(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def backward_reference(grad, x, weight, eps):
    return torch.func.vjp(lambda x, weight: reference(x, weight, eps), x, weight)[1](grad)


def sample(rows=5, width=3):
    return torch.randn(rows, width), torch.randn(width), 1e-6


def backward_sample(rows=5, width=3):
    return torch.randn(rows, width), *sample(rows, width)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (7, 1027), (2, 33_000)], ids=str)
def test_result_and_gradients(device, dtype, shape):
    grad, x = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
    weight = torch.randn(shape[-1], dtype=dtype, device=device)
    for eps in (1e-6, 0.5):
        inputs = x.requires_grad_(), weight.requires_grad_()
        result = ops.rms_norm(x, weight, eps)
        # The kernels round once, so the reference computes in float64.
        expected = reference(x.double(), weight.double(), eps).to(dtype)
        assert_close(result, expected)
        assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (result, expected)))


@pytest.mark.kernel
@pytest.mark.parametrize("width", [1027, 33_000])  # the CUDA kernels cut the second into pieces
def test_values_far_from_zero(device, width):
    # Here a variance that is computed as mean(x * x) - mean(x) ** 2 would lose most of its digits.
    x, grad = torch.randn(2, 2, width, device=device)
    x, weight = (x + 1000).requires_grad_(), torch.rand(width, device=device)
    results = ops.rms_norm(x, weight, 1e-6), reference(x.double(), weight.double(), 1e-6).float()
    for ours, expected in (results, [torch.autograd.grad(y, x, grad)[0] for y in results]):
        assert (ours - expected).norm() < 1e-3 * expected.norm()


def test_a_weight_of_another_length_is_refused(device):
    with pytest.raises(RuntimeError, match=r"expected weight to have shape \[3\], but got \[4\]"):
        op(torch.ones(2, 3, device=device), torch.ones(4, device=device))


test_audit = audit(op, [sample], reference)
test_audit_of_the_backward = audit(backward_op, [backward_sample], backward_reference)
