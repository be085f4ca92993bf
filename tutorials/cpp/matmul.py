"""
A matmul, one step at a time
============================

Start from the plainest matrix product, and make one change a step: coalesced loads, tiles in shared
memory, no bank conflicts, several results a thread, and wide loads.

:You will build: Six CUDA kernels, each better than the last by a number that you can count, and
   ``my_ops::matmul``, an operator with a backward.
:You need: torch, opwright, a C++ compiler
:Read first: :doc:`/course/cpp/first_cuda_operator`

You need no GPU. The :term:`emulator` cannot time a :term:`kernel`, but it counts what each line
asks of the memory, and that is what makes most kernels slow.
"""

# %% hidden
try:
    import opwright  # noqa: F401
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install .` in Opwright's source folder."
    ) from error

# %%
# The problem
# -----------
# Every kernel here computes ``c = a @ b``, where ``a`` has ``M`` rows and ``K`` columns, and ``b``
# has ``K`` rows and ``N`` columns. A :term:`block` of threads computes a *tile* of ``c``, of 32 by
# 32 elements. To keep the kernels short, all sizes are multiples of 32 until the last section.
#
# ``run`` builds a kernel, launches it, compares its result with PyTorch's, and returns the counts.

import torch

from opwright import emulator

M, K, N = 64, 128, 96
torch.manual_seed(0)
a, b = torch.randn(M, K), torch.randn(K, N)


def run(block: tuple[int, int], source: str) -> emulator.Launch:
    kernel, c = emulator.load_kernels(source).matmul, torch.empty(M, N)
    with emulator.count() as launches:
        kernel[(N // 32, M // 32), block](a, b, c, K, N)
    if not torch.allclose(c, a @ b, atol=1e-4):
        raise ValueError("the kernel's result is wrong")
    return launches[0]


# %%
# 1. One thread for each result
# -----------------------------
# Each thread walks along a row of ``a`` and down a column of ``b``.

naive = run(
    (32, 32),
    """
__global__ void matmul(const float* a, const float* b, float* c, int K, int N) {
  const int row = blockIdx.y * 32 + threadIdx.x, col = blockIdx.x * 32 + threadIdx.y;
  float sum = 0;
  for (int k = 0; k < K; ++k) {
    const float left = a[row * K + k];
    sum += left * b[k * N + col];
  }
  c[row * N + col] = sum;
}
""",
)
print(naive)

# %%
# A GPU runs threads in groups of 32, called :term:`warps <warp>`, and each thread of a warp is a
# *lane*. Here a warp is the 32 threads that have the same ``threadIdx.y``. One load of a whole warp
# is a *request*. Tensors are in :term:`global memory`, which moves only whole *sectors* of 32
# bytes. Each sector that a request touches is a *transaction*, and ``active`` is the share of the
# lanes that took part. If you have nvcc, the table ends with the kernel's :term:`occupancy`, which
# this page does not need.
#
# The table has the worst line first, and its load takes eight times the least possible. The picture
# of one request shows why: neighbouring lanes have different rows, so each uses four bytes of a
# sector of its own. In a script, ``.save("naive.svg")`` writes a picture to a file.

naive.picture("a[row")

# %%
# 2. Coalesce the loads
# ---------------------
# Swap ``threadIdx.x`` and ``threadIdx.y``, and change nothing else. The lanes of a warp now share a
# row. So they all want the same element of ``a``, and neighbouring elements of ``b``. A request
# whose lanes fill whole sectors is called :term:`coalesced`.

coalesced = run(
    (32, 32),
    """
__global__ void matmul(const float* a, const float* b, float* c, int K, int N) {
  const int row = blockIdx.y * 32 + threadIdx.y, col = blockIdx.x * 32 + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < K; ++k) {
    const float left = a[row * K + k];
    sum += left * b[k * N + col];
  }
  c[row * N + col] = sum;
}
""",
)


def total(launch: emulator.Launch, space: str) -> int:
    return sum(line.transactions for line in launch.lines if line.space == space)


print(f"global transactions: {total(naive, 'global'):,} -> {total(coalesced, 'global'):,}")
assert total(naive, "global") > 6 * total(coalesced, "global")
assert all(line.transactions == line.least for line in coalesced.lines)

# %%
coalesced.picture("b[k")

# %%
# 3. Share tiles
# --------------
# No request wastes anything now, but the 32 warps of a block all load the same elements of ``b``.
# Let the block load a tile of each matrix once, with one element for each thread, into its
# :term:`shared memory`. That is small, and much faster than global memory. The tile of ``a`` is
# stored transposed. That gains nothing yet, but step 6 needs a column of it to lie in one piece.
#
# ``__syncthreads()`` is a *barrier*: no thread of the block goes on until all have reached it. The
# first one waits until the tiles are full. The second waits until all have finished with them.
# Delete either, and the emulator reports a :term:`race`.

tiled = run(
    (32, 32),
    """
__global__ void matmul(const float* a, const float* b, float* c, int K, int N) {
  __shared__ float a_tile[32][32], b_tile[32][32];
  const int x = threadIdx.x, y = threadIdx.y, top = blockIdx.y * 32, left = blockIdx.x * 32;
  float sum = 0;
  for (int start = 0; start < K; start += 32) {
    a_tile[x][y] = a[(top + y) * K + start + x];
    b_tile[y][x] = b[(start + y) * N + left + x];
    __syncthreads();
    for (int k = 0; k < 32; ++k) sum += a_tile[k][y] * b_tile[k][x];
    __syncthreads();
  }
  c[(top + y) * N + left + x] = sum;
}
""",
)
print(f"global transactions: {total(coalesced, 'global'):,} -> {total(tiled, 'global'):,}\n")
print(tiled)
assert total(coalesced, "global") > 15 * total(tiled, "global")
assert tiled.lines[0].transactions == 32 * tiled.lines[0].least

# %%
# The table shows a new kind of waste. Shared memory has 32 *banks*, and its 4-byte words are dealt
# out to them in turn. In one pass each bank serves one word, and here a transaction is one pass.
# Lanes that want different words of one bank must take turns, which is a :term:`bank conflict`.
# Neighbouring lanes store to ``a_tile[x][y]`` exactly 32 words apart, so all want the same bank.

tiled.picture("a_tile[x][y]", by="bank")

# %%
# 4. Remove the bank conflict
# ---------------------------
# Make each row of ``a_tile`` one word longer, and leave that word unused. The lanes are then 33
# words apart, so each has the bank after its neighbour's.

padded = run(
    (32, 32),
    """
__global__ void matmul(const float* a, const float* b, float* c, int K, int N) {
  __shared__ float a_tile[32][33], b_tile[32][32];
  const int x = threadIdx.x, y = threadIdx.y, top = blockIdx.y * 32, left = blockIdx.x * 32;
  float sum = 0;
  for (int start = 0; start < K; start += 32) {
    a_tile[x][y] = a[(top + y) * K + start + x];
    b_tile[y][x] = b[(start + y) * N + left + x];
    __syncthreads();
    for (int k = 0; k < 32; ++k) sum += a_tile[k][y] * b_tile[k][x];
    __syncthreads();
  }
  c[(top + y) * N + left + x] = sum;
}
""",
)
print(f"shared transactions: {total(tiled, 'shared'):,} -> {total(padded, 'shared'):,}")
assert total(tiled, "shared") > 1.4 * total(padded, "shared")
assert all(line.transactions == line.least for line in padded.lines)

# %%
padded.picture("a_tile[x][y]", by="bank")

# %%
# 5. Several results for each thread
# ----------------------------------
# Each multiplication still takes two loads from shared memory. Give a thread a square of 4 by 4
# results, so that a block has only 8 by 8 threads. For each ``k``, a thread loads four values from
# each tile into *registers*, its own fastest memory. Those eight loads serve 16 multiplications.

squares = run(
    (8, 8),
    """
__global__ void matmul(const float* a, const float* b, float* c, int K, int N) {
  __shared__ float a_tile[32][33], b_tile[32][32];
  const int x = 4 * threadIdx.x, y = 4 * threadIdx.y, t = 8 * threadIdx.y + threadIdx.x;
  const int top = blockIdx.y * 32, left = blockIdx.x * 32;
  float sums[4][4] = {};
  for (int start = 0; start < K; start += 32) {
    for (int i = t / 32, j = t % 32; i < 32; i += 2) {  // a warp takes whole rows
      a_tile[j][i] = a[(top + i) * K + start + j];
      b_tile[i][j] = b[(start + i) * N + left + j];
    }
    __syncthreads();
    for (int k = 0; k < 32; ++k) {
      float as[4], bs[4];
      for (int i = 0; i < 4; ++i) as[i] = a_tile[k][y + i];
      for (int j = 0; j < 4; ++j) bs[j] = b_tile[k][x + j];
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += as[i] * bs[j];
    }
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) c[(top + y + i) * N + left + x + j] = sums[i][j];
}
""",
)
print(f"shared transactions: {total(padded, 'shared'):,} -> {total(squares, 'shared'):,}")
assert total(padded, "shared") > 3.5 * total(squares, "shared")

# %%
# Lanes that want the same word do not conflict, because the bank gives it to them all at once. But
# the picture shows what is left to gain: this request uses only every fourth bank, and three more
# requests fetch the words in between. The stores into ``c`` have the same gaps, and so are no
# longer coalesced.

squares.picture("bs[j] =")

# %%
# 6. Wide loads
# -------------
# A ``float4`` moves four floats with one instruction. Its address must be a multiple of 16 bytes,
# so the tiles are aligned, and the rows of ``a_tile`` are padded by four words. Filling that tile
# takes care. A warp loads 16 rows of ``a``, with two lanes for the 32 bytes of each, so it uses
# whole sectors. Its stores then go to 16 neighbouring words in each of two rows of ``a_tile``, and
# those two runs are 16 banks apart.

WIDE = """
__global__ void matmul(const float* a, const float* b, float* c, int K, int N) {
  __shared__ __align__(16) float a_tile[32][36], b_tile[32][32];
  const int x = 4 * threadIdx.x, y = 4 * threadIdx.y, t = 8 * threadIdx.y + threadIdx.x;
  const int top = blockIdx.y * 32, left = blockIdx.x * 32;
  float sums[4][4] = {};
  for (int start = 0; start < K; start += 32) {
    for (int i = t / 2, j = t % 2 * 4; j < 32; j += 8) {
      const float4 v = *(const float4*)&a[(top + i) * K + start + j];
      a_tile[j][i] = v.x, a_tile[j + 1][i] = v.y, a_tile[j + 2][i] = v.z, a_tile[j + 3][i] = v.w;
    }
    for (int i = t / 8, j = t % 8 * 4; i < 32; i += 8) {
      *(float4*)&b_tile[i][j] = *(const float4*)&b[(start + i) * N + left + j];
    }
    __syncthreads();
    for (int k = 0; k < 32; ++k) {
      const float4 p = *(float4*)&a_tile[k][y];
      const float4 q = *(float4*)&b_tile[k][x];
      const float as[4] = {p.x, p.y, p.z, p.w}, bs[4] = {q.x, q.y, q.z, q.w};
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += as[i] * bs[j];
    }
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) {
    const float4 four = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    *(float4*)&c[(top + y + i) * N + left + x] = four;
  }
}
"""
wide = run((8, 8), WIDE)


def requests(launch: emulator.Launch) -> int:
    return sum(line.requests for line in launch.lines)


print(f"requests: {requests(squares):,} -> {requests(wide):,}")
assert requests(squares) > 3 * requests(wide)
assert all(line.transactions == line.least for line in wide.lines)

# %%
# This one request does the work of four in step 5, which took one pass each. It takes four passes,
# so the banks are as busy as before, but the GPU has a quarter of the instructions to issue.

wide.picture("float4 q")

# %%
# The six steps
# -------------
# These are counts, and not times. A GPU's caches serve some of the repeated loads of the first two
# kernels, so the gain in time is smaller than the gain in transactions.

steps = {
    "naive": naive,
    "coalesced": coalesced,
    "tiled": tiled,
    "padded": padded,
    "4 by 4": squares,
    "wide": wide,
}
print("kernel      global transactions  shared transactions  requests")
for name, launch in steps.items():
    in_global, in_shared = total(launch, "global"), total(launch, "shared")
    print(f"{name:10} {in_global:20,} {in_shared:20,} {requests(launch):9,}")

# %% finished
# The finished operator
# ---------------------
# The last kernel gets a :term:`launcher`, and Python makes an :term:`operator` of that. It copies
# each matrix into zeros that fill whole tiles, so any shape and any layout will do. Each gradient
# is a matmul too, so the :term:`backward` calls the operator twice.

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import cpp_extension

from opwright import emulator

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()

SOURCE = """
#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

// The kernel of step 6, with 64-bit offsets.
__global__ void matmul(const float* a, const float* b, float* c, int64_t K, int64_t N) {
  __shared__ __align__(16) float a_tile[32][36], b_tile[32][32];
  const int x = 4 * threadIdx.x, y = 4 * threadIdx.y, t = 8 * threadIdx.y + threadIdx.x;
  const int64_t top = blockIdx.x / (N / 32) * 32, left = blockIdx.x % (N / 32) * 32;
  float sums[4][4] = {};
  for (int64_t start = 0; start < K; start += 32) {
    for (int i = t / 2, j = t % 2 * 4; j < 32; j += 8) {
      const float4 v = *(const float4*)&a[(top + i) * K + start + j];
      a_tile[j][i] = v.x, a_tile[j + 1][i] = v.y, a_tile[j + 2][i] = v.z, a_tile[j + 3][i] = v.w;
    }
    for (int i = t / 8, j = t % 8 * 4; i < 32; i += 8) {
      *(float4*)&b_tile[i][j] = *(const float4*)&b[(start + i) * N + left + j];
    }
    __syncthreads();
    for (int k = 0; k < 32; ++k) {
      const float4 p = *(float4*)&a_tile[k][y];
      const float4 q = *(float4*)&b_tile[k][x];
      const float as[4] = {p.x, p.y, p.z, p.w}, bs[4] = {q.x, q.y, q.z, q.w};
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += as[i] * bs[j];
    }
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) {
    const float4 four = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    *(float4*)&c[(top + y + i) * N + left + x] = four;
  }
}

// For contiguous float32 matrices of whole tiles. The grid has one axis, since y stops at 65,535.
static Tensor whole_tiles(Tensor a, Tensor b) {
  const torch::stable::accelerator::DeviceGuard guard(a.get_device_index());
  const int64_t M = a.size(0), K = a.size(1), N = b.size(1);
  Tensor c = torch::stable::new_empty(a, {M, N});
  if (c.numel() == 0) return c;
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(a.get_device_index(), &stream));
  matmul<<<M / 32 * (N / 32), dim3(8, 8), 0, static_cast<cudaStream_t>(stream)>>>(
      a.const_data_ptr<float>(), b.const_data_ptr<float>(), c.mutable_data_ptr<float>(), K, N);
  STD_CUDA_KERNEL_LAUNCH_CHECK();
  return c;
}

STABLE_TORCH_LIBRARY(my_kernels, m) { m.def("whole_tiles(Tensor a, Tensor b) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(my_kernels, CUDA, m) { m.impl("whole_tiles", TORCH_BOX(&whole_tiles)); }
"""
has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
loader, device = (
    (cpp_extension, "cuda") if has_gpu and cpp_extension.CUDA_HOME else (emulator, "cpu")
)
options = {"is_python_module": False, "no_implicit_headers": True}
loader.load_inline("my_kernels", [], SOURCE, extra_cuda_cflags=["-DUSE_CUDA"], **options)


def check(a: Tensor, b: Tensor) -> None:
    torch._check(a.dim() == 2 and b.dim() == 2, lambda: "a and b must be matrices")
    torch._check(a.shape[1] == b.shape[0], lambda: f"cannot multiply {a.shape} by {b.shape}")
    torch._check(a.dtype == b.dtype == torch.float32, lambda: "a and b must be float32")
    torch._check(a.device == b.device, lambda: f"devices {a.device} and {b.device} differ")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("matmul has no forward-mode derivative")


def in_whole_tiles(x: Tensor) -> Tensor:
    result = x.new_zeros([(size + 31) // 32 * 32 for size in x.shape])
    result[: x.shape[0], : x.shape[1]] = x
    return result


@torch.library.custom_op("my_ops::matmul", mutates_args=(), device_types=device)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    check(a, b)
    c = torch.ops.my_kernels.whole_tiles(in_whole_tiles(a), in_whole_tiles(b))
    return c[: a.shape[0], : b.shape[1]].clone(memory_format=torch.contiguous_format)


@matmul.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    check(a, b)
    return a.new_empty(a.shape[0], b.shape[1])


def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    grad_a = matmul(grad, b.t()) if ctx.needs_input_grad[0] else None
    grad_b = matmul(a.t(), grad) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b


matmul.register_autograd(backward, setup_context=setup_context)

torch.manual_seed(0)
x, weight = torch.randn(45, 70, device=device), torch.randn(70, 9, device=device).requires_grad_()
y = matmul(x, weight)
y.sum().backward()
print("ran on a GPU" if y.is_cuda else "ran on the CPU, emulated")
print(f"y[0, 0]: {y[0, 0]:.3f}, expected {(x @ weight)[0, 0]:.3f}")
print(f"gradient of weight[0, 0]: {weight.grad[0, 0]:.3f}, expected {x[:, 0].sum():.3f}")

# %% hidden
torch.testing.assert_close(y, x @ weight, atol=1e-4, rtol=1e-4)
torch.testing.assert_close(weight.grad, x.sum(0)[:, None].expand(70, 9), atol=1e-4, rtol=1e-4)
assert WIDE[WIDE.index("    for (int i = t / 2") :] in SOURCE

# %%
# Limits
# ------
# - This is a lesson, and ``torch.matmul`` is still the one to use. Fast kernels have larger tiles,
#   load the next tile while they work on this one, and use tensor cores.
# - The operator copies both matrices and the result. A kernel that tests each index against the
#   edges needs no copies.
# - nvcc may join neighbouring loads by itself, so step 5 can already get some of the wide loads.
#   :doc:`/docs/emulator` says what else the counts leave out.
#
# Exercises
# ---------
# .. exercise:: find_the_race
#
# .. exercise:: transpose
#
# What to read next
# -----------------
# - :doc:`/course/cpp/tensor_cores` takes this matmul further.
# - :doc:`/course/cpp/cuda_kernel` has threads that add up a row together.
