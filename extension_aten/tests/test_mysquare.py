import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_aten import ops

op = torch.ops.extension_aten.mysquare.default
device = each_device(op)


def reference(x):
    return x * x


def sample(rows=5, width=3):
    return (torch.randn(rows, width),)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (7, 1027)], ids=str)
def test_result(device, dtype, shape):
    x = torch.randn(shape, dtype=dtype, device=device)
    assert_close(ops.mysquare(x), reference(x))


def test_gradients(device):
    x = torch.randn(5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(ops.mysquare, x)


def test_integers_are_refused(device):
    with pytest.raises(RuntimeError, match="expected dtype float32.*but got Long"):
        op(torch.arange(3, device=device))


test_audit = audit(op, [sample], reference)
