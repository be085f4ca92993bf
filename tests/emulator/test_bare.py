"""`load_kernels` launches kernels that have no launcher, and checks their arguments."""

import subprocess
import sys

import pytest
import torch

from opwright.emulator import BuildError, KernelFault, load_kernels

pytestmark = pytest.mark.slow

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

extern "C" __global__ void __launch_bounds__(64)
add(const float* __restrict__ x, float* out, int n, float c = 0) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = (x ? x[i] : 0) + c;
}

enum class Mode : short { kMinus = -3 };
struct Point { float x, y; };
namespace ours {
__global__ void numbers(double* out, bool b, unsigned char u, long long l, double d, half h,
                        __nv_bfloat16 f, Mode m, size_t) {
  const double all[] = {double(b), double(u), double(l), d, h * h, float(f), double(m)};
  for (int i = 0; i < 7; ++i) out[i] = all[i];
}
}
__global__ void pointers(const half2* h, float (*rows)[2], Point* p, unsigned long long* count) {
  rows[1][1] = p->y = __high2float(*h), ++*count;
}
__global__ void by_value(Point p) {}

#define SIZES(name) __global__ void name(int* out)
SIZES(sizes) {
  extern __shared__ int last[];
  if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
  last[9] = gridDim.z;
  out[0] = gridDim.x, out[1] = gridDim.y, out[2] = last[9], out[3] = blockDim.y;
}

template <typename T, int N>
__global__ void fill(T* out) { *out = N; }
__global__ void exp(float* out) { *out = 32; }
namespace ours { __global__ void exp(double* out); }
__global__ void ours::exp(double* out) { *out = 64; }
#if 0
__global__ void absent() {}
#endif
"""


@pytest.fixture(scope="module")
def kernels():
    return load_kernels(SOURCE, instances=["fill<float, 2>", "fill<int, 3>"])


def test_tensors_and_numbers_arrive(kernels):
    x, out = torch.arange(10.0), torch.empty(10)
    kernels.add[3, 4](x, out, 10, 1)
    assert torch.equal(out, x + 1)
    kernels.add[1, 10](None, out, 10, 0.5)
    assert out.eq(0.5).all()

    out = torch.empty(7, dtype=torch.float64)
    kernels.numbers[1, 1](out, True, 255, -(2**40), 0.1, 1.5, 2.5, -3, 2**64 - 1)
    assert out.tolist() == [1, 255, -(2**40), 0.1, 2.25, 2.5, -3]

    rows, point, count = torch.zeros(2, 2), torch.zeros(2), torch.tensor([4])
    kernels.pointers[1, 1](torch.tensor([1.0, 7.0]).half(), rows, point, count)
    assert (rows[1, 1], point[1], count) == (7, 7, 5)


def test_the_subscripts(kernels):
    out = torch.empty(4, dtype=torch.int32)
    kernels.sizes[(2, 3, 4), (1, 5), 64 << 10](out)
    assert out.tolist() == [2, 3, 4, 5]
    with pytest.raises(KernelFault, match="dynamic shared memory .* has 36 bytes"):
        kernels.sizes[1, 1, 36](out)


def test_templates(kernels):
    kernels["fill<float, 2>"][1, 1](real := torch.empty(()))
    kernels["fill<int, 3>"][1, 1](whole := torch.empty((), dtype=torch.int32))
    assert (real, whole) == (2, 3)
    for name, words in [("fill", "instances="), ("absent", "It has: add,")]:
        with pytest.raises(AttributeError, match=words):
            getattr(kernels, name)


def test_the_arguments_choose_among_kernels_of_one_name(kernels):
    for dtype in (torch.float32, torch.float64):
        kernels.exp[1, 1](out := torch.empty((), dtype=dtype))
        assert out == 8 * dtype.itemsize


X = torch.ones(4)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((X, X, 4), TypeError, r"add\(x, out, n, c\) takes 4 arguments, but got 3"),
        ((X.double(), X, 4, 0), TypeError, "`x` points to float32, but .* is torch.float64"),
        ((X, X.int(), 4, 0), TypeError, "`out` points to float32, but .* is torch.int32"),
        ((X, torch.ones(2, 2).t(), 4, 0), ValueError, r"`out` must be contiguous.*\[1, 2\]"),
        ((X[:1].expand(4), X, 4, 0), ValueError, "`x` must be contiguous"),
        ((X.to("meta"), X, 4, 0), ValueError, "`x` must be on cpu"),
        ((X.to_sparse(), X, 4, 0), ValueError, "dense"),
        (([1.0], X, 4, 0), TypeError, "`x` is a pointer, so it takes a tensor, but got list"),
        ((X, X, 4.0, 0), TypeError, "`n` is int32, so it takes an integer, but got float"),
        ((X, X, 2**31, 0), OverflowError, "`n` is int32, which cannot hold 2147483648"),
        ((X, X, 4, 1e40), OverflowError, "`c` is float32, which cannot hold"),
        ((X, X, 4, X), TypeError, "`c` is float32, so it takes a number, but got Tensor"),
    ],
)
def test_a_wrong_argument(kernels, arguments, error, words):
    with pytest.raises(error, match=words):
        kernels.add[1, 4](*arguments)


def test_other_wrong_launches(kernels):
    with pytest.raises(TypeError, match="`h` points to float16"):
        kernels.pointers[1, 1](X.bfloat16(), X, X, X.long())
    with pytest.raises(TypeError, match="`p` has the type Point"):
        kernels.by_value[1, 1](X)
    with pytest.raises(TypeError, match="needs a grid and a block"):
        kernels.add(X, X, 4, 0)
    for subscript in (4, (1, 2, 3, 4), (2.5, 4), (-1, 4), ((1, 1, 1, 1), 4)):
        with pytest.raises((TypeError, ValueError), match="grid"):
            kernels.add[subscript]
    for subscript, words in [((0, 4), "no size may be 0"), ((1, 65), "allows 64")]:
        with pytest.raises(KernelFault, match=f"(?s)in kernel add: .*{words}.*kernels.cu:5"):
            kernels.add[subscript](X, X, 4, 0)
    with pytest.raises(KernelFault, match="(?s)at byte 16 of `out`.*kernels.cu:8: if"):
        kernels.add[1, 5](None, torch.ones(8)[:4], 5, 0)


def test_an_edit_to_a_file_or_its_header_is_noticed(tmp_path):
    (path := tmp_path / "one.cu").write_text(
        '#include "one.h"\n__global__ void one(float* out) { *out = ONE * FACTOR; }'
    )
    for value in (1, 2, 1):
        (tmp_path / "one.h").write_text(f"#define ONE {value}\n")
        load_kernels(str(path), flags=["-DFACTOR=10"]).one[1, 1](out := torch.empty(1))
        assert out == 10 * value


def test_a_source_with_no_kernel():
    with pytest.raises(BuildError, match="defines no __global__ function"):
        load_kernels("int x;")
    with pytest.raises(FileNotFoundError):
        load_kernels("absent.cu")


PROGRAM = """
import subprocess, sys, torch
from opwright.emulator import load_kernels

copy = load_kernels("__global__ void copy(float* x, float* y) { y[threadIdx.x] = x[8 * threadIdx.x]; }").copy
x = torch.ones(256, device="cuda")
copy[1, 32](x, torch.empty(32, device="cuda"))
if not sys.argv[1:]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
    copy[1, 32](x.cpu(), x)
"""  # noqa: E501


def test_the_command_counts_in_every_process_and_takes_cuda_tensors(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run(
        [sys.executable, "-m", "opwright", "emulate", "--count", "program.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "`x` must be on cuda here" in result.stderr, result.stderr
    table = " ".join(result.stderr.partition("copy: 2 launches")[2].split())
    assert "line 1 global load 64 8 2 100%" in table, result.stderr
