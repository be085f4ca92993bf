import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_aten import ops

op = torch.ops.extension_aten.mynormal.default
out_op = torch.ops.extension_aten.mynormal.out
device = each_device(op)
reference = torch.normal


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [(0, 3), (5, 3), (7, 1027)], ids=str)
def test_result(device, dtype, size):
    for mean, std in [(0.0, 1.0), (2.0, 3.0)]:
        expected = seeded(reference, mean, std, size, dtype=dtype, device=device)
        assert_close(seeded(ops.mynormal, mean, std, size, dtype=dtype, device=device), expected)
        out = torch.empty(0, dtype=dtype, device=device)
        seeded(ops.mynormal, mean, std, size, out=out)
        assert_close(out, expected)


def test_a_negative_std_is_refused(device):
    with pytest.raises(RuntimeError, match="expected std >= 0, but got -1"):
        op(0.0, -1.0, (3,), device=device)


test_audit = audit(op, [(2.0, 3.0, [3, 5])], reference)
test_audit_of_out = audit(out_op, [(2.0, 3.0, [3, 5], {"out": torch.zeros(3, 5)})], reference)

# Before torch 2.14, the compiler calls this operator instead. See the end of mynormal.cpp.
if like := getattr(torch.ops.extension_aten, "_mynormal_like", None):

    @pytest.mark.kernel
    @pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (2.0, 3.0)])
    def test_like(device, mean, std):
        x = torch.empty(5, 3, device=device)
        assert_close(seeded(like, x, mean, std, None), seeded(reference, mean, std, x.shape))

    test_audit_of_like = audit(like.default, [(torch.zeros(3, 5), 2.0, 3.0, None)])
