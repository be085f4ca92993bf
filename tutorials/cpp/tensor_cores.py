"""
Tensor cores
============

Take the matmul on to the hardware that is made for it: ``wmma``, then ``mma.sync`` with
``ldmatrix`` and a swizzle, then two stages with ``cp.async``.

:You will build: ``my_ops::int4_linear``, a linear layer whose weights have four bits.
:You need: torch, matplotlib, opwright, a C++ compiler
:Read first: :doc:`/course/cpp/matmul`

You need no GPU, because the :term:`emulator` runs these instructions too. On a GPU they need
compute capability 8.0, as an A100 or an RTX 3090 has.
"""

# %% hidden
try:
    import matplotlib.pyplot as plt

    import opwright  # noqa: F401
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . matplotlib` in Opwright's source folder."
    ) from error

# %%
# The problem
# -----------
# A :term:`tensor core` multiplies two small matrices with one instruction, which the 32 lanes of a
# :term:`warp` run together. It takes narrow types such as float16, and adds in float32. The kernels
# here compute ``y = x @ w.T``, as a linear layer does, so both matrices have rows of length ``K``.
# As before, a :term:`block` computes a tile of 32 by 32. Each of its four warps takes a quarter.

import torch

from opwright import emulator

M, K, N = 64, 256, 96
torch.manual_seed(0)
x, w = torch.randn(M, K).half(), torch.randn(N, K).half()


def run(source: str) -> emulator.Launch:
    kernel, y = emulator.load_kernels(source).linear, torch.empty(M, N)
    with emulator.count() as launches:
        kernel[(N // 32, M // 32), 128](x, w, y, K, N)
    if not torch.allclose(y, x.float() @ w.float().T, atol=1e-3):
        raise ValueError("the kernel's result is wrong")
    return launches[0]


# %%
# 1. wmma
# -------
# ``wmma`` is the plain C++ way in. A *fragment* is a matrix of 16 by 16 that is spread over the
# registers of a warp. All 32 lanes make each call, with the same arguments. The last argument of a
# load is the *leading dimension*, the distance from one row to the next. It must be a multiple of
# 16 bytes, and the pointer a multiple of 32.

with_wmma = run("""
#include <mma.h>
using namespace nvcuda::wmma;

__global__ void linear(const half* x, const half* w, float* y, int K, int N) {
  const int warp = threadIdx.x / 32;
  const int top = blockIdx.y * 32 + warp / 2 * 16, left = blockIdx.x * 32 + warp % 2 * 16;
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, col_major> b;  // the rows of w are the columns of w.T
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0.0f);
  for (int k = 0; k < K; k += 16) {
    load_matrix_sync(a, x + top * K + k, K);
    load_matrix_sync(b, w + left * K + k, K);
    mma_sync(sums, a, b, sums);
  }
  store_matrix_sync(y + top * N + left, sums, N, mem_row_major);
}
""")
print(f"global transactions for the loads: {with_wmma.loads.transactions:,}")

# %%
# 2. mma.sync and ldmatrix
# ------------------------
# ``wmma`` hides which lane holds which element, and takes only plain rows from memory. Fast kernels
# need control of both, so they use the instructions beneath it, in :term:`PTX`. An ``asm``
# statement holds an instruction's text. ``%0``, ``%1`` and so on stand for the operands that follow
# it: ``"r"`` is a 32-bit register and ``"f"`` a float, ``=`` marks a result, and ``+`` an update.
#
# ``mma.sync`` multiplies a matrix of 16 by 16 with one of 16 by 8. ``ldmatrix`` fills fragments
# from :term:`shared memory`, as four pieces of 8 by 8. Each lane gives the address of one row.

PTX = """
#include <cuda_fp16.h>

__device__ unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

__device__ void load_pieces(unsigned (&r)[4], const half* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row))
               : "memory");
}

__device__ void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
"""

# %%
# To see a fragment, load a matrix whose elements are their own positions, and let each lane write
# out what it got. Each register holds two halves.

LOOK = """
__global__ void look(const half* matrix, uint4* held) {
  __shared__ __align__(16) half tile[16][16];
  const int lane = threadIdx.x;
  for (int i = lane; i < 256; i += 32) tile[i / 16][i % 16] = matrix[i];
  __syncwarp();
  unsigned a[4];
  load_pieces(a, &tile[lane % 16][lane / 16 * 8]);
  held[lane] = {a[0], a[1], a[2], a[3]};
}
"""
held = torch.empty(32, 8, dtype=torch.float16)
emulator.load_kernels(PTX + LOOK).look[1, 32](torch.arange(256).half(), held.view(torch.int32))
print("lane 5 holds:", [divmod(position, 16) for position in held[5].int().tolist()])
assert held[5].tolist() == [18, 19, 146, 147, 26, 27, 154, 155]

# %% hidden
holder = held.flatten().argsort().view(16, 16)
fig, ax = plt.subplots(figsize=(7, 4.4), layout="constrained")
fig.set_label("A fragment of 16 by 16. Four lanes share each row, and each register has a quarter")
ax.imshow(holder % 8 // 2, cmap="Pastel1", vmax=8, aspect="auto")
for row in range(16):
    for column in range(16):
        lane = int(holder[row, column]) // 8
        weight = "bold" if lane == 5 else "normal"
        ax.text(column, row, lane, ha="center", va="center", fontsize=10, fontweight=weight)
ax.set(xlabel="column", ylabel="row", xticks=range(0, 16, 2), yticks=range(0, 16, 2))
ax.set_title("The lane that holds each element, with a colour for each register")
plt.show()

# %%
# The sums are laid out in the same way: a lane has two neighbours in row ``lane / 4``, and the two
# that lie eight rows below. The next kernel copies tiles with rows of 64 halves into shared memory,
# in eight parts of 16 bytes a row. ``place`` says where a part goes.

IN_ORDER = """
__device__ int place(int row, int part) { return 64 * row + 8 * part; }
"""
STEPS = """
// This warp's quarter of x_tile @ w_tile.T. Its sums are two matrices of 16 by 8.
__device__ void multiply(float (&sums)[2][4], const half* x_tile, const half* w_tile) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int part = lane / 16; part < 8; part += 2) {
    unsigned a[4], b[4];
    load_pieces(a, x_tile + place(warp / 2 * 16 + lane % 16, part));
    load_pieces(b, w_tile + place(warp % 2 * 16 + lane % 16, part));
    mma(sums[0], a, b[0], b[2]);
    mma(sums[1], a, b[1], b[3]);
  }
}

__device__ void store(const float (&sums)[2][4], float* y, int N) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  y += (blockIdx.y * 32 + warp / 2 * 16 + lane / 4) * N + blockIdx.x * 32 + warp % 2 * 16;
  for (int j = 0; j < 2; ++j) {
    *(float2*)&y[8 * j + lane % 4 * 2] = {sums[j][0], sums[j][1]};
    *(float2*)&y[8 * j + lane % 4 * 2 + 8 * N] = {sums[j][2], sums[j][3]};
  }
}
"""
ONE_STAGE = """
__global__ void linear(const half* x, const half* w, float* y, int K, int N) {
  __shared__ __align__(16) half x_tile[32 * 64], w_tile[32 * 64];
  x += blockIdx.y * 32 * K, w += blockIdx.x * 32 * K;
  float sums[2][4] = {};
  for (int start = 0; start < K; start += 64) {
    for (int row = threadIdx.x / 8, part = threadIdx.x % 8; row < 32; row += 16) {
      *(float4*)&x_tile[place(row, part)] = *(const float4*)&x[row * K + start + 8 * part];
      *(float4*)&w_tile[place(row, part)] = *(const float4*)&w[row * K + start + 8 * part];
    }
    __syncthreads();
    multiply(sums, x_tile, w_tile);
    __syncthreads();
  }
  store(sums, y, N);
}
"""
in_order = run(PTX + IN_ORDER + STEPS + ONE_STAGE)
print(f"global transactions for the loads: {in_order.loads.transactions:,}")
print(f"ldmatrix: {in_order.lines[0].transactions:,} passes, least {in_order.lines[0].least:,}")
assert 4 * in_order.loads.transactions == with_wmma.loads.transactions
assert in_order.lines[0].transactions == 8 * in_order.lines[0].least

# %%
# The banks serve ``ldmatrix`` one piece at a time. A row of the tile is 128 bytes, which is once
# round the banks, so the eight rows of a piece all lie in the same four banks. That is a
# :term:`bank conflict`.

in_order.picture("ldmatrix")

# %%
# 3. A swizzle
# ------------
# Padding would cure it, at a cost in shared memory. A *swizzle* costs nothing: it keeps each part
# in its row, but reorders the parts differently in each of eight rows. Only ``place`` changes.

SWIZZLED = """
__device__ int place(int row, int part) { return 64 * row + 8 * (part ^ row % 8); }
"""
swizzled = run(PTX + SWIZZLED + STEPS + ONE_STAGE)
print(f"ldmatrix: {swizzled.lines[0].transactions:,} passes, least {swizzled.lines[0].least:,}")
assert "ldmatrix" in swizzled.lines[0].text
assert all(line.transactions == line.least for line in swizzled.lines)

# %%
swizzled.picture("ldmatrix")

# %%
# 4. Two stages with cp.async
# ---------------------------
# The kernel still waits for each tile before it multiplies. ``cp.async`` starts a copy from global
# to shared memory, and lets the thread go on. So keep two *stages* of each tile, and fill one while
# the tensor cores work on the other.
#
# ``commit_group`` closes a group of copies, and ``wait_group 1`` waits until only the latest group
# is still in flight. A thread waits only for its own copies, so a barrier must follow. In the last
# step there is nothing to fetch, but the empty group keeps the count right.

TWO_STAGES = """
__device__ void copy(half* to, const half* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"(shared_address(to)), "l"(from) : "memory");
}

__global__ void linear(const half* x, const half* w, float* y, int K, int N) {
  __shared__ __align__(16) half x_tiles[2][32 * 64], w_tiles[2][32 * 64];
  x += blockIdx.y * 32 * K, w += blockIdx.x * 32 * K;
  const auto fetch = [&](int step) {
    for (int row = threadIdx.x / 8, part = threadIdx.x % 8; row < 32 && step < K / 64; row += 16) {
      copy(&x_tiles[step % 2][place(row, part)], &x[row * K + 64 * step + 8 * part]);
      copy(&w_tiles[step % 2][place(row, part)], &w[row * K + 64 * step + 8 * part]);
    }
    asm volatile("cp.async.commit_group;");
  };
  float sums[2][4] = {};
  fetch(0);
  for (int step = 0; step < K / 64; ++step) {
    fetch(step + 1);
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    multiply(sums, x_tiles[step % 2], w_tiles[step % 2]);
    __syncthreads();  // the next fetch refills this stage
  }
  store(sums, y, N);
}
"""
two_stages = run(PTX + SWIZZLED + STEPS + TWO_STAGES)
print(f"global transactions for the loads: {two_stages.loads.transactions:,}")
assert two_stages.loads == swizzled.loads

# %%
# The counts are the same, because this step moves no fewer bytes. It hides the time that they take,
# which only a GPU can show.
#
# The mistake: a missing wait
# ---------------------------
# The barrier looks like enough, but it does not wait for a copy. The next block deletes the wait,
# on purpose. On a GPU the copy has often landed in time, so a small test can pass.

hasty = TWO_STAGES.replace("cp.async.wait_group 1;", "")  # WRONG: nothing waits for the copies
try:
    run(PTX + SWIZZLED + STEPS + hasty)
except emulator.KernelFault as fault:
    assert fault.kind == "race" and "has not been waited for" in str(fault)
    print(f"KernelFault: {fault}")
else:
    raise AssertionError("the emulator missed the missing wait")

# %% finished
# The finished operator
# ---------------------
# A language model spends most of its time reading weights, so it pays to store them in four bits.
# Each byte here holds two weights from -8 to 7, with 8 added, and each row has a scale. The kernel
# is that of step 4, but it unpacks the weights in registers, straight into a fragment. That needs
# the layout above: a lane wants two neighbours of one row, which are one byte.
#
# The unpacking needs no conversion. The half whose bits are ``0x6400`` is 1,024, and its last bit
# is worth 1. So ``lop3``, which computes any logical function of three words, puts each weight into
# the low bits of such a half, and one subtraction gives both values.

import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import cpp_extension

from opwright import emulator

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()

SOURCE = """
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

__device__ int place(int row, int part) { return 64 * row + 8 * (part ^ row % 8); }

__device__ unsigned two_weights(unsigned byte) {
  unsigned pair;  // the table 0xea means (a & b) | c, and 0x6408 is 1,024 + 8
  asm("lop3.b32 %0, %1, 0x000f000f, 0x64006400, 0xea; sub.f16x2 %0, %0, %2;"
      : "=&r"(pair) : "r"(byte | byte << 12), "r"(0x64086408));
  return pair;
}

__global__ void linear(const half* x, const uint8_t* w, float* y, int64_t K, int64_t N) {
  __shared__ __align__(16) half x_tiles[2][32 * 64];
  __shared__ __align__(16) uint8_t w_tiles[2][32][48];  // rows of 32 bytes, padded
  const int t = threadIdx.x, lane = t % 32, down = t / 64 * 16, across = t / 32 % 2 * 16;
  const int64_t top = blockIdx.x / (N / 32) * 32, left = blockIdx.x % (N / 32) * 32;
  const auto fetch = [&](int64_t step) {  // these intrinsics are cp.async, without the asm
    for (int row = t / 8; row < 32 && step < K / 64; row += 16) {
      const half* from = &x[(top + row) * K + 64 * step + t % 8 * 8];
      __pipeline_memcpy_async(&x_tiles[step % 2][place(row, t % 8)], from, 16);
    }
    if (t < 64 && step < K / 64) {
      const uint8_t* from = &w[(left + t / 2) * (K / 2) + 32 * step + t % 2 * 16];
      __pipeline_memcpy_async(&w_tiles[step % 2][t / 2][t % 2 * 16], from, 16);
    }
    __pipeline_commit();
  };
  float sums[2][4] = {};
  fetch(0);
  for (int64_t step = 0; step < K / 64; ++step) {
    fetch(step + 1);
    __pipeline_wait_prior(1);
    __syncthreads();
    for (int k = 0; k < 4; ++k) {
      const half* row = &x_tiles[step % 2][place(down + lane % 16, 2 * k + lane / 16)];
      unsigned a[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                   : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");
      for (int j = 0; j < 2; ++j) {
        const uint8_t* bytes = &w_tiles[step % 2][across + 8 * j + lane / 4][8 * k + lane % 4];
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
              "r"(two_weights(bytes[0])), "r"(two_weights(bytes[4])));
      }
    }
    __syncthreads();
  }
  y += (top + down + lane / 4) * N + left + across + lane % 4 * 2;
  for (int j = 0; j < 2; ++j) {
    *(float2*)&y[8 * j] = {sums[j][0], sums[j][1]};
    *(float2*)&y[8 * j + 8 * N] = {sums[j][2], sums[j][3]};
  }
}

// For contiguous matrices of whole tiles.
static Tensor whole_tiles(Tensor x, Tensor w) {
  const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
  const int64_t M = x.size(0), K = x.size(1), N = w.size(0);
  Tensor y = torch::stable::new_empty(x, {M, N}, torch::headeronly::ScalarType::Float);
  if (y.numel() == 0) return y;
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  linear<<<M / 32 * (N / 32), 128, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<const half*>(x.const_data_ptr()), w.const_data_ptr<uint8_t>(),
      y.mutable_data_ptr<float>(), K, N);
  STD_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

STABLE_TORCH_LIBRARY(int4_kernels, m) { m.def("whole_tiles(Tensor x, Tensor w) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(int4_kernels, CUDA, m) { m.impl("whole_tiles", TORCH_BOX(&whole_tiles)); }
"""
has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
loader, device = (
    (cpp_extension, "cuda") if has_gpu and cpp_extension.CUDA_HOME else (emulator, "cpu")
)
options = {"is_python_module": False, "no_implicit_headers": True}
loader.load_inline("int4_kernels", [], SOURCE, extra_cuda_cflags=["-DUSE_CUDA"], **options)


def check(x: Tensor, packed: Tensor, scales: Tensor) -> None:
    dtypes = (x.dtype, packed.dtype, scales.dtype)
    wanted = (torch.float16, torch.uint8, torch.float32)
    torch._check(dtypes == wanted, lambda: f"expected the dtypes {wanted}, but got {dtypes}")
    torch._check(x.device == packed.device == scales.device, lambda: "the devices differ")
    torch._check(
        (x.dim(), packed.dim(), scales.dim()) == (2, 2, 1), lambda: "expected 2, 2, 1 dims"
    )
    torch._check(x.shape[1] == 2 * packed.shape[1], lambda: "a row of x needs half as many bytes")
    torch._check(scales.shape[0] == packed.shape[0], lambda: "each row of weights needs a scale")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("int4_linear has no forward-mode derivative")


def in_whole_tiles(matrix: Tensor, width: int) -> Tensor:
    rows, columns = matrix.shape
    result = matrix.new_zeros((rows + 31) // 32 * 32, (columns + width - 1) // width * width)
    result[:rows, :columns] = matrix
    return result


@torch.library.custom_op("my_ops::int4_linear", mutates_args=(), device_types=device)
def int4_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    check(x, packed, scales)
    sums = torch.ops.int4_kernels.whole_tiles(in_whole_tiles(x, 64), in_whole_tiles(packed, 32))
    result = x.new_empty(x.shape[0], packed.shape[0])
    return result.copy_(sums[: x.shape[0], : packed.shape[0]] * scales)


@int4_linear.register_fake
def _(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    check(x, packed, scales)
    return x.new_empty(x.shape[0], packed.shape[0])


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.float().abs().amax(1).clamp(min=1e-12) / 7
    codes = ((weight / scales[:, None]).round() + 8).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def reference(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    weight = torch.stack([packed & 15, packed >> 4], 2).flatten(1).float() - 8
    return (x.float() @ weight.T * scales).to(x.dtype)


torch.manual_seed(0)
tokens = torch.randn(5, 200, device=device).half()
packed, scales = quantise(torch.randn(40, 200, device=device))
result = torch.compile(int4_linear, fullgraph=True)(tokens, packed, scales)
expected = reference(tokens, packed, scales)
print("ran on a GPU" if result.is_cuda else "ran on the CPU, emulated")
print(f"result[0, 0]: {result[0, 0]:.2f}, expected {expected[0, 0]:.2f}")

# %% hidden
torch.testing.assert_close(result, expected, atol=1e-3, rtol=2e-3)

# %%
# Limits
# ------
# - No GPU has run these kernels, unless the output above says so. :doc:`/docs/emulator` says where
#   the emulator's layouts come from, and which instructions it runs.
# - The operator is for inference, and asking for a gradient raises an error. It pads its arguments
#   on every call, where a real layer would pad its weights once.
# - Published kernels have larger tiles, three or four stages, and a scale for every 128 weights.
#
# What to read next
# -----------------
# - :doc:`/course/cpp/cuda_kernel` has threads that add up a row together.
# - :doc:`/course/triton/attention` uses tensor cores from Triton, whose compiler writes the
#   swizzles and the stages for you.
