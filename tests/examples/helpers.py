"""Layouts to test in, and the comparison with a float64 reference."""

import os

import pytest
import torch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
all_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


def _transposed(t):
    order = list(reversed(range(t.dim())))
    return t.permute(order).contiguous().permute(order)


def _gapped(t):
    return t.new_full((*t.shape, 2), torch.nan)[..., 0].copy_(t)


def _misaligned(t):
    return t.new_full((t.numel() + 1,), torch.nan)[1:].view(t.shape).copy_(t)


# Each returns a tensor of the same shape. All but the last keep the values.
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": _transposed,
    "gapped": _gapped,
    "misaligned": _misaligned,
    "channels_last": lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t,
    "expanded": lambda t: t[:1].expand(t.shape) if t.dim() else t,
}
all_layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def leaves(tensors, dtype=None):
    return [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]


def assert_rounded(actual, exact, dtype):
    """`actual` is the float64 `exact`, within torch's default tolerance for `dtype`."""
    torch.testing.assert_close(actual, exact.to(dtype), equal_nan=True)


def assert_matches(function, reference, inputs, grad_layout=lambda t: t):
    """The result and every gradient match the reference in float64, and no input changes."""
    ours, exact = leaves(inputs), leaves([t.clone() for t in inputs], torch.float64)
    result, expected = function(*ours), reference(*exact)
    assert_rounded(result, expected, inputs[0].dtype)

    grad = grad_layout(torch.randn(result.shape, dtype=result.dtype, device=result.device))
    exact_grad = grad.double().clone()
    grads = torch.autograd.grad(result, ours, grad)
    exact_grads = torch.autograd.grad(expected, exact, exact_grad)
    for t, actual, wanted in zip(inputs, grads, exact_grads, strict=True):
        assert_rounded(actual, wanted, t.dtype)
    for after, before in zip([*ours, grad], [*exact, exact_grad], strict=True):
        torch.testing.assert_close(after.double(), before, rtol=0, atol=0, equal_nan=True)


def large(test):
    reason = "takes up to 14 GB: set LARGE_TESTS=1 to run it"
    unless_asked = pytest.mark.skipif(os.environ.get("LARGE_TESTS") != "1", reason=reason)
    return pytest.mark.large(unless_asked(test))
