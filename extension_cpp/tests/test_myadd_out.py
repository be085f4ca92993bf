import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.myadd_out.default
device = each_device(op)


def reference(a, b, out):
    torch.add(a, b, out=out)


def sample(rows=5, width=3):
    return torch.randn(rows, width), torch.randn(rows, width), torch.randn(rows, width)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (7, 1027)], ids=str)
def test_result(device, dtype, shape):
    a, b, out, expected = (torch.randn(shape, dtype=dtype, device=device) for _ in range(4))
    ops.myadd_out(a, b, out)
    reference(a, b, expected)
    assert_close(out, expected)


def test_broadcasting_into_another_dtype(device):
    a, b = torch.randn(5, 3, device=device), torch.randn(3, device=device)
    out, expected = torch.zeros(2, 5, 3, dtype=torch.float64, device=device)
    ops.myadd_out(a, b, out)
    reference(a, b, expected)
    assert_close(out.float(), expected.float())


def test_a_view_is_written_and_its_neighbours_are_not(device):
    ones, buffer = torch.ones(2, device=device), torch.zeros(4, device=device)
    ops.myadd_out(ones, ones, buffer[::2])
    assert buffer.tolist() == [2, 0, 2, 0]


def test_a_refused_call_writes_nothing(device):
    ones, out = torch.ones(3, device=device), torch.zeros(4, device=device)
    with pytest.raises(RuntimeError, match=r"expected out to have shape \[3\], but got \[4\]"):
        op(ones, ones, out)
    assert not out.any()


test_audit = audit(op, [sample], reference)
