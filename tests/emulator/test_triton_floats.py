"""bfloat16 and float8 in interpreted Triton kernels, against torch."""

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402

from opwright.emulator.triton import interpret  # noqa: E402


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    with interpret():
        yield


NARROW = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def every_value(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


@triton.jit
def cast_kernel(x, out, n, BLOCK: tl.constexpr, ROUNDING: tl.constexpr):
    i = tl.arange(0, BLOCK)
    values = tl.load(x + i, i < n, other=1.0)
    tl.store(out + i, values.to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING), i < n)


def cast(x, dtype, rounding=None):
    out = torch.empty(len(x), dtype=dtype)
    cast_kernel[(1,)](x, out, len(x), triton.next_power_of_2(len(x)), rounding)
    return out


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_widens(dtype):
    x = every_value(dtype)
    for wide in (torch.float16, torch.float32, torch.float64):
        assert_same(cast(x, wide), x.to(wide))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_tie_and_its_neighbours_round_as_in_torch(dtype):
    values = every_value(dtype).double()
    values = values[values.isfinite()].unique()
    ties = ((values[1:] + values[:-1]) / 2).float()
    x = torch.cat([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    assert torch.equal(cast(x, dtype).view(torch.uint8), x.to(dtype).view(torch.uint8))


def test_beyond_the_range_bfloat16_is_infinite_and_float8_saturates():
    x = torch.tensor([3.4e38, -torch.inf, torch.nan])
    assert_same(cast(x, torch.bfloat16), x.bfloat16())
    for dtype in NARROW[1:]:
        assert_same(cast(x, dtype), x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))


def test_rounding_toward_zero():
    x = torch.cat([torch.randn(99), torch.tensor([3.4e38, torch.inf, 1e-40])])
    assert_same(cast(x, torch.bfloat16, "rtz"), (x.view(torch.int32) & -(2**16)).view(x.dtype))
    assert cast(torch.tensor([1e6, -2049.9]), torch.float16, "rtz").tolist() == [65504, -2048]


def test_integers_and_float64():
    whole, x = torch.arange(-600, 600), (50 * torch.randn(99)).bfloat16()
    assert_same(cast(whole, torch.bfloat16), whole.bfloat16())
    assert_same(cast(x, torch.int32), x.int())
    assert_same(cast(x, torch.bool), x.bool())
    just_over_a_tie = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert cast(just_over_a_tie, torch.bfloat16).item() == 1 + 2**-7


def test_another_float8_is_refused():
    x = triton.reinterpret(torch.ones(4, dtype=torch.int8), tl.float8e4b15)
    with pytest.raises(
        NotImplementedError, match=r"floats.py:\d+: inline assembly is not emulated"
    ):
        cast_kernel[(1,)](x, torch.empty(4), 4, 4, None)


def test_bfloat16_arithmetic():
    @triton.jit
    def kernel(x, y, out):
        i = tl.arange(0, 256)
        a, b = tl.load(x + i), tl.load(y + i)
        tl.store(out + i, a * b - a + 1)
        tl.store(out + 256 + i, -tl.abs(a) / b)
        tl.store(out + 512 + i, tl.where((a < b) & (a != 0.5), a, tl.full((256,), 0.1, a.dtype)))
        tl.store(out + 768 + i, tl.clamp(tl.maximum(a, b), -0.5, 0.5))
        tl.store(out + 1024 + i, tl.fma(a, b, a))

    (a, b), out = torch.randn(2, 256).bfloat16(), torch.empty(5, 256, dtype=torch.bfloat16)
    kernel[(1,)](a, b, out)
    expected = [a * b - a + 1, -a.abs() / b, a.where((a < b) & (a != 0.5), 0.1)]
    expected += [a.maximum(b).clamp(-0.5, 0.5), (a.double() * b + a).bfloat16()]
    assert_same(out, torch.stack(expected))


def test_bfloat16_reductions():
    @triton.jit
    def times(a, b):
        return a * b

    @triton.jit
    def kernel(x, out, scan):
        i = tl.arange(0, 8)
        values = tl.load(x + i)
        tl.store(out, tl.sum(values))
        tl.store(out + 1, tl.min(values))
        tl.store(out + 2, tl.argmax(values, 0))
        tl.store(out + 3, tl.reduce(values, 0, times))
        tl.store(scan + i, tl.cumsum(values, 0))
        tl.store(scan + 8 + i, tl.sort(values))

    x = torch.tensor([1, -2, 0.5, 3, -4, 1.5, -1, 0.25], dtype=torch.bfloat16)
    kernel[(1,)](x, out := x.new_empty(4), scan := x.new_empty(2, 8))
    assert out.tolist() == [x.sum(), -4, 3, x.prod()]
    assert_same(scan, torch.stack([x.cumsum(0), x.sort()[0]]))


@pytest.mark.parametrize("dtype", [*NARROW, torch.float16, torch.float32, torch.int8], ids=str)
def test_dot(dtype):
    @triton.jit
    def kernel(a, b, out):
        i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
        tl.store(out + i, tl.dot(tl.load(a + i), tl.trans(tl.load(b + i))))

    a, b = torch.randint(-100, 100, (2, 32, 32)).to(dtype)
    kernel[(1,)](a, b, out := torch.empty(32, 32))
    assert_same(out, a.double() @ b.double().T)


def test_a_float32_dot_rounds_to_tf32_unless_it_is_told_not_to():
    @triton.jit
    def kernel(x, out, PRECISION: tl.constexpr):
        i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        tl.store(out + i, tl.dot(tl.load(x + i), tl.load(x + i), input_precision=PRECISION))

    x, out = torch.eye(16) * (1 + 2**-10 + 2**-11), torch.empty(16, 16)
    for precision, factor in [(None, 1 + 2**-10), ("ieee", x[0, 0]), ("tf32x3", x[0, 0])]:
        kernel[(1,)](x, out, precision)
        assert out[0, 0] == factor * factor


def test_a_scaled_dot():
    @triton.jit
    def kernel(a, scales, b, out):
        row, i = tl.arange(0, 16)[:, None], tl.arange(0, 64)
        nibbles = tl.load(a + row * 32 + tl.arange(0, 32))
        exponents, right = tl.load(scales + row * 2 + tl.arange(0, 2)), tl.load(b + row * 64 + i)
        product = tl.dot_scaled(nibbles, exponents, "e2m1", right.T, None, "bf16")
        tl.store(out + row * 16 + tl.arange(0, 16), product)

    codes, exponents = torch.randint(16, (16, 64)), torch.randint(-2, 3, (16, 2))
    b, sizes = torch.randint(9, (16, 64)).bfloat16(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    packed = codes[:, ::2] + 16 * codes[:, 1::2]
    kernel[(1,)](packed.byte(), (127 + exponents).byte(), b, out := torch.empty(16, 16))
    a = sizes[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** exponents.repeat_interleave(32, 1)
    assert_same(out, a @ b.float().T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_atomic_add_rounds_each_sum(dtype):
    @triton.jit
    def kernel(bins, before):
        i = tl.arange(0, 8)
        tl.store(before + i, tl.atomic_add(bins + i % 2, 1.0, i < 6), i < 6)

    full = 2 / torch.finfo(dtype).eps  # adding 1 to this changes nothing
    bins, before = torch.tensor([1, full], dtype=dtype), torch.empty(6)
    kernel[(1,)](bins, before)
    assert bins.tolist() == [4, full] and before.tolist() == [1, full, 2, full, 3, full]


def test_a_descriptor_pads_with_nan():
    @triton.jit
    def kernel(x, out):
        source = tl.make_tensor_descriptor(x, [3], [1], [8], padding_option="nan")
        tl.store(out + tl.arange(0, 8), source.load([0]))

    kernel[(1,)](torch.ones(3, dtype=torch.bfloat16), out := torch.empty(8))
    assert_same(out, torch.tensor([1] * 3 + [torch.nan] * 5))
