"""The translation of Triton's operations, against torch and Python."""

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


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.uint8], ids=str)
def test_integers_with_and_without_a_sign(dtype):
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 64)
        a, b = tl.load(x + i), tl.load(x + 64 + i)
        all_of_them = a // b, a % b, a >> 3, a << 2, a * b, tl.minimum(a, b), a < b, ~a, a & b
        for k in tl.static_range(9):
            tl.store(out + 64 * k + i, all_of_them[k])

    limits = torch.iinfo(dtype)
    a, b = x = torch.randint(limits.min + 1, limits.max, (2, 64), dtype=dtype) | 1
    kernel[(1,)](x, out := torch.empty(9, 64, dtype=torch.float64))
    expected = [a.div(b, rounding_mode="trunc"), a.fmod(b), a >> 3, a << 2, a * b, a.minimum(b)]
    assert torch.equal(out, torch.stack([t.double() for t in [*expected, a < b, ~a, a & b]]))


def test_a_cast_saturates_and_nan_compares_as_on_a_gpu():
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 4)
        values = tl.load(x + i)
        tl.store(out + i, values.to(tl.int32))
        tl.store(out + 4 + i, (values != values) + 2 * (values >= 0))

    kernel[(1,)](torch.tensor([1e20, -1e20, torch.nan, -2.7]), out := torch.empty(8, dtype=int))
    assert out.tolist() == [2**31 - 1, -(2**31), 0, -2, 2, 0, 1, 0]


def test_returns_calls_and_loops():
    @triton.jit(noinline=True)
    def steps(n):
        if n < 1:
            return -1
        count = 0
        while n > 1:
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
        return count

    @triton.jit
    def kernel(out):
        i1 = tl.program_id(0)  # named like one of TTIR's types
        if i1 == 2:
            return
        a, b = steps(i1), 100
        for _ in range(i1, 0, -1):
            a, b = b, a
        tl.store(out + i1, a + 1000 * b)

    kernel[(7,)](out := torch.zeros(7, dtype=int))
    assert out.tolist() == [99_999, 100, 0, 7100, 100_002, 5100, 100_008]


def test_scans_and_reductions_keep_their_order():
    @triton.jit
    def then(a1, b1, a2, b2):
        return a1 * a2, b1 * a2 + b2

    @triton.jit
    def first_positive(a, b):
        if a > 0:
            return a
        return tl.abs(b) * b / tl.abs(b)

    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 2)[:, None] * 8 + tl.arange(0, 8)
        a, b = tl.load(x + i), tl.load(x + 16 + i)
        tl.store(out + i, tl.associative_scan((a, b), 1, then)[1])
        tl.store(out + 16 + i, tl.cumsum(a, 0, reverse=True))
        tl.store(out + 32 + i, tl.reduce(a, 1, first_positive, keep_dims=True))
        tl.store(out + 48 + i, tl.gather(a, 7 - i % 8, 1))

    a, b = x = torch.randn(2, 2, 8)
    kernel[(1,)](x, out := torch.empty(4, 2, 8))
    states = [b[:, 0]]
    for k in range(1, 8):
        states.append(states[-1] * a[:, k] + b[:, k])
    firsts = torch.stack([row[row > 0][:1].expand(8) for row in a])
    expected = [torch.stack(states, 1), a.flip(0).cumsum(0).flip(0), firsts, a.flip(1)]
    torch.testing.assert_close(out, torch.stack(expected))


def test_random_numbers_a_histogram_and_a_print(capsys):
    @triton.jit
    def kernel(bins, seed):
        i = tl.arange(0, 4096)
        tl.store(bins + tl.arange(0, 4), tl.histogram((tl.rand(seed, i) * 4).to(tl.int32), 4))
        tl.device_print('"first"', tl.randint4x(seed, tl.program_id(0))[0].to(tl.uint32))

    kernel[(1,)](bins := torch.empty(4, dtype=torch.int32), 0)
    assert bins.sum() == 4096 and bins.min() > 900
    # The first word of Philox's published answer for a counter and a key of zeros
    assert capsys.readouterr().out == f'(0, 0, 0) "first": {0x6627E8D5}\n'
