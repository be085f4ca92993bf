"""The paths that the CPU kernels take only for some sizes, layouts and numbers of threads."""

import ctypes
import mmap
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import all_dtypes, assert_rounded
from torch.testing import assert_close

import extension_cpp
from extension_cpp import ops

pytestmark = pytest.mark.kernel
native = torch.ops.extension_cpp


def on_any_threads(function):
    """Return the function's result, which must have the same bits on 1, 2 and 5 threads."""
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(function())
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert_close(other.double(), results[0].double(), rtol=0, atol=0, equal_nan=True)
    return results[0]


def check_softmax(x, lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    spans, grad = list(pairwise(offsets.tolist())), torch.randn_like(x)
    y = on_any_threads(lambda: ops.segment_softmax(x, offsets))
    assert_rounded(y, torch.cat([x[a:b].double().softmax(0) for a, b in spans]), x.dtype)
    grad_x = on_any_threads(lambda: native.segment_softmax_backward(grad, y, offsets))
    grad, y = grad.double(), y.double()
    expected = [y[a:b] * (grad[a:b] - (grad[a:b] * y[a:b]).sum(0)) for a, b in spans]
    assert_rounded(grad_x, torch.cat(expected), x.dtype)


@all_dtypes
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 100])
def test_softmax_of_each_narrow_width_with_long_segments(dtype, width):
    lengths = [*range(10), 1024, 1025, 0, 2500, 33, 1100, 1]
    check_softmax(3 * torch.randn(sum(lengths), width, dtype=dtype), lengths)


@pytest.mark.parametrize("width", [1027, 32_771])
def test_softmax_of_a_wide_matrix(width):
    check_softmax(torch.randn(133, width), [3, 129, 1])


def test_softmax_of_long_columns_that_are_not_finite():
    x = torch.randn(3000, 5)
    x[:2048, 0], x[:, 1], x[2999, 2], x[1500, 3] = -torch.inf, -torch.inf, torch.inf, torch.nan
    x[:1024, 4] += 500
    assert_close(ops.segment_softmax(x, torch.tensor([0, 3000])), x.softmax(0), equal_nan=True)


def test_softmax_of_millions_of_rows_keeps_its_precision():
    x = torch.full((1 << 22,), -2.3)
    x[0] = 0  # each of the other terms is then rounded in the same direction when it is added
    y = ops.segment_softmax(x, torch.tensor([0, len(x)]))
    assert_close(y, x.double().softmax(0).float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("dtype", "lowest"), [(torch.float32, -87), (torch.float64, -708)], ids=str
)
def test_exp_is_right_to_its_last_bits(dtype, lowest):
    x = torch.linspace(lowest, 0, 100_001, dtype=dtype)
    x = torch.stack([torch.zeros_like(x), x])
    y, eps = ops.segment_softmax(x, torch.tensor([0, 2])), torch.finfo(dtype).eps
    assert_close(y.double(), x.double().softmax(0), rtol=3 * eps, atol=0)


TRANSPOSED = {
    "matrix": lambda t: t(37, 75).t(),
    "several tiles": lambda t: t(1027, 300).t(),
    "few rows": lambda t: t(99, 2).t(),
    "one column": lambda t: t(4, 40).t()[:, :1],
    "sliced": lambda t: t(70, 90)[3:, 5:-2].t(),
    "batch": lambda t: t(3, 33, 50).transpose(1, 2),
    "batches with gaps": lambda t: t(2, 4, 17, 20)[:, :3].transpose(2, 3),
    "image": lambda t: t(2, 24, 5, 7).permute(0, 2, 3, 1),
    "dimensions of one": lambda t: t(2, 1, 24, 1, 35).permute(0, 1, 4, 3, 2),
    "expanded batch": lambda t: t(20, 30).t().expand(3, 30, 20),
    "expanded row": lambda t: t(30, 1).expand(30, 20),
}


@all_dtypes
@pytest.mark.parametrize("layout", TRANSPOSED)
def test_a_transposed_rms_norm_has_the_bits_of_a_contiguous_one(dtype, layout):
    x, grad = (TRANSPOSED[layout](lambda *s: torch.randn(s, dtype=dtype)) for _ in range(2))
    weight, before = torch.randn(x.shape[-1], dtype=dtype), x.clone()
    y = on_any_threads(lambda: ops.rms_norm(x, weight))
    assert y.is_contiguous()
    assert torch.equal(y, ops.rms_norm(x.contiguous(), weight))
    assert torch.equal(x, before)
    expected = native.rms_norm_backward(grad.contiguous(), x.contiguous(), weight, 1e-6)
    assert_close(native.rms_norm_backward(grad, x, weight, 1e-6), expected, rtol=0, atol=0)


@all_dtypes
def test_a_tail_of_any_length_touches_nothing_beyond_it(dtype):
    page = mmap.PAGESIZE
    memory = mmap.mmap(-1, 2 * page)
    x = torch.frombuffer(memory, dtype=dtype, count=page // dtype.itemsize).normal_()
    # Reading or writing the page after `x` now ends the process.
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.data_ptr() + page), page, 0) == 0
    for n in range(1, 100):
        last, expected = x.normal_()[-n:], x.clone()
        assert_rounded(
            ops.rms_norm(last, last), F.rms_norm(last.double(), [n], last.double(), 1e-6), dtype
        )
        y = ops.segment_softmax(last[None], torch.tensor([0, 1]))
        assert torch.equal(y, torch.ones_like(y))
        ops.myadd_out(last, last, last)
        expected[-n:] *= 2
        assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float_is_rounded_as_pytorch_rounds_it(dtype):
    # Each upper half of a float, with the lower halves at and beside a tie in either dtype.
    lower = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    floats = (
        (torch.arange(-(2**15), 2**15)[:, None] * 2**16 + lower).int().view(torch.float32).flatten()
    )
    rounded = ops.rms_norm(torch.ones_like(floats, dtype=dtype), floats, eps=0.0)
    assert_close(rounded, floats.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.37, 1e-5])
def test_vectors_quantise_as_single_elements_do(stored, scale):
    every = torch.arange(-(2**15), 2**15).short()
    halves = every.view(torch.float16).float()
    beside_ties = [halves.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    for values in (every.view(torch.float16), every.view(torch.bfloat16), *beside_ties):
        # A cache with gaps is written element by element.
        dense, gapped = (torch.zeros(1, 1, n * 2**16, dtype=stored)[..., ::n] for n in (1, 2))
        for cache in (dense, gapped):
            ops.kv_cache_write(cache, values[None], torch.tensor([0]), torch.tensor(scale))
        assert torch.equal(dense.view(torch.uint8), gapped.view(torch.uint8))


def test_the_later_of_two_rows_with_one_slot_stays_on_any_threads():
    values, slots = torch.randn(3000, 70), torch.randint(-1, 200, (3000,))
    expected = torch.zeros(200, 70)
    for slot, row in zip(slots.tolist(), values, strict=True):
        if slot >= 0:
            expected[slot] = row

    def write():
        ops.kv_cache_write(cache := torch.zeros(25, 8, 70), values, slots)
        return cache.flatten(0, 1)

    assert torch.equal(on_any_threads(write), expected)


@pytest.mark.parametrize("size", [1, 3, 500])
def test_scatter_add_on_any_threads(size):
    src, index = torch.randint(-9, 9, (2000, 70)).float(), torch.randint(size, (2000,))
    expected = torch.zeros(size, 70).index_add(0, index, src)
    assert torch.equal(on_any_threads(lambda: ops.scatter_add(src, index, size)), expected)
    on_any_threads(lambda: ops.scatter_add(src / 7, index, size))


def test_no_conversion_of_a_vector_is_left_as_a_call():
    if extension_cpp.build_info()["debug"]:
        pytest.skip("a debug build inlines nothing")
    library = Path(extension_cpp.__file__).with_name("_cpu.abi3.so")
    symbols = subprocess.check_output(["nm", "-C", library], text=True)
    assert "extension_cpp::" in symbols
    for name in ("widen", "narrow", "multiply_add_in_place", "load_first", "store_first"):
        assert f"extension_cpp::{name}" not in symbols


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_mode_fills_a_result_of_4_mb(request, deterministic):
    torch._C._set_deterministic_algorithms(deterministic)
    request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
    x, weight = torch.ones(1024, 1024), torch.ones(1024)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        ops.rms_norm(x, weight)
    filled = [e.input_shapes[0] for e in profile.function_events if e.name == "aten::fill_"]
    assert ([1024, 1024] in filled) == deterministic
