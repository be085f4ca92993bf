import pytest
import torch
from elementwise import Binary
from extension_triton.kernels.mymuladd import mymuladd_kernel
from helpers import large
from triton_contract import Triton

from extension_triton import ops


class TestMymuladd(Triton, Binary):
    op = torch.ops.extension_triton.mymuladd.default
    constants = (0.75,)
    kernels = (mymuladd_kernel,)
    direct_layouts = ["contiguous", "misaligned", "transposed", "channels_last"]

    def function(self, a, b):
        return ops.mymuladd(a, b, 0.75)

    def reference(self, a, b):
        return a * b + 0.75


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_c_keeps_double_precision(device, compiled):
    function = torch.compile(ops.mymuladd, fullgraph=True) if compiled else ops.mymuladd
    zeros = torch.zeros(9, dtype=torch.float64, device=device)
    assert function(zeros, zeros, 0.1).tolist() == [0.1] * 9


@pytest.mark.kernel
@pytest.mark.parametrize("c", [0, 1, -2, 1e-30, torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_number_for_c(device, dtype, c):
    a, b = torch.randn(2, 9, dtype=dtype, device=device)
    torch.testing.assert_close(ops.mymuladd(a, b, c), a * b + c, equal_nan=True)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_once_and_to_nearest(backend, dtype):
    a, b = torch.randn(2, 999, dtype=dtype, device=backend)
    assert torch.equal(ops.mymuladd(a, b, 0.75), (a.float() * b.float() + 0.75).to(dtype))


def test_the_last_block_beyond_2_31_elements(emulator):
    a = torch.empty(2**31 + 77, dtype=torch.float16)
    a[-77:] = torch.arange(77)
    with emulator.far_end():
        result = ops.mymuladd(a, a, 1.0)
    assert torch.equal(result[-77:], (torch.arange(77) ** 2 + 1).half())


@large
def test_beyond_2_31_elements(gpu):
    a = torch.ones(2**31 + 77, dtype=torch.bfloat16, device=gpu)
    a[-50:] = 3
    result = ops.mymuladd(a, a, 1.0)
    assert [t.item() for t in result[:-50].aminmax()] == [2, 2]
    assert result[-50:].tolist() == [10] * 50


def test_a_tensor_is_not_taken_for_a_number():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match="type float, but got Tensor"):
        ops.mymuladd(x, x, x.sum())
