import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.scatter_add.default
device = each_device(op)


def reference(src, index, size, deterministic=False):
    # It adds in float64, so that the reference's own rounding is not in the comparison.
    sums = src.new_zeros(size, *src.shape[1:], dtype=torch.float64)
    return sums.index_add(0, index, src.double()).to(src.dtype)


def sample(rows=7, width=3, size=4):
    return torch.randn(rows, width), torch.randint(size, (rows,)), size


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("rows", [0, 7, 200])
def test_result(device, dtype, index_dtype, rows):
    src, index, size = sample(rows, size=9 if rows else 2)
    src, index = src.to(device, dtype), index.to(device, index_dtype)
    assert_close(ops.scatter_add(src, index, size), reference(src, index, size))


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_rows_with_one_index(device, dtype):
    # A sum or a count of ones stops growing at 256 in bfloat16, and at 2,048 in float16.
    src = torch.ones(5000, 2, dtype=dtype, device=device, requires_grad=True)
    index = torch.ones(5000, dtype=torch.int64, device=device)
    results = ops.scatter_add(src, index, 3), reference(src, index, 3)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y, src, torch.full_like(y, 5000)) for y in results))


@pytest.mark.kernel
def test_deterministic_mode(device):
    src, index, size = sample(rows=200)
    src, index = src.to(device), index.to(device)
    results = [ops.scatter_add(src, index, size, deterministic=True) for _ in range(2)]
    assert_close(results[0], reference(src, index, size))
    assert torch.equal(*results)


def test_gradients(device):
    src, index, size = sample()
    src = src.to(device, torch.float64).requires_grad_()
    inputs = (src, index.to(device), size)
    assert torch.autograd.gradcheck(ops.scatter_add, inputs, nondet_tol=1e-12)


def test_an_index_of_another_length_is_refused(device):
    src, index, size = sample(rows=7)
    with pytest.raises(RuntimeError, match=r"expected index to have shape \[7\], but got \[6\]"):
        ops.scatter_add(src.to(device), index[1:].to(device), size)


test_audit = audit(op, [sample], reference)
