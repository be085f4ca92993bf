import pytest
import torch
from elementwise import Binary

from extension_cpp import ops


class TestMymul(Binary):
    op = torch.ops.extension_cpp.mymul.default

    def function(self, a, b):
        return ops.mymul(a, b)

    def reference(self, a, b):
        return a * b


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value_rounds_as_in_pytorch(device, dtype):
    a = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    for factor in (1.0, 1.5, 0.0, 0.3331, 3e4):
        b = torch.full_like(a, factor)
        torch.testing.assert_close(ops.mymul(a, b), a * b, rtol=0, atol=0, equal_nan=True)
