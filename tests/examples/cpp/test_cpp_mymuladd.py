import pytest
import torch
from elementwise import Binary
from helpers import large

from extension_cpp import ops


class TestMymuladd(Binary):
    op = torch.ops.extension_cpp.mymuladd.default
    constants = (0.75,)

    def function(self, a, b):
        return ops.mymuladd(a, b, 0.75)

    def reference(self, a, b):
        return a * b + 0.75


@pytest.mark.kernel
def test_c_keeps_double_precision(backend):
    zeros = torch.zeros(9, dtype=torch.float64, device=backend)
    assert ops.mymuladd(zeros, zeros, 0.1).tolist() == [0.1] * 9


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_the_last_block_beyond_2_31_elements(far_end, start):
    a = torch.empty(2**32 + start, dtype=torch.float16)[start:]
    a[-40:] = torch.arange(40)
    assert ops.mymuladd(a, a, 1.0)[-40:].tolist() == [i * i + 1 for i in range(40)]


@large
def test_beyond_2_31_elements(device):
    a = torch.ones(2**31 + 77, dtype=torch.bfloat16, device=device)
    a[-50:] = 3
    result = ops.mymuladd(a, a, 1.0)
    assert [t.item() for t in result[:-50].aminmax()] == [2, 2]
    assert result[-50:].tolist() == [10] * 50


def test_a_tensor_is_not_taken_for_a_number():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match="type float, but got Tensor"):
        ops.mymuladd(x, x, x.sum())
