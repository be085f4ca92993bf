"""
A fast CUDA kernel
==================

RMSNorm in CUDA, from a plain kernel to a tuned one: threads that add up a row together, wide loads,
the barrier that is easy to forget, and counting the bytes that a kernel moves.

:You will build: A test that runs the CUDA kernel of ``rms_norm``, from the ``extension_cpp``
   :term:`template`, with or without a GPU.
:You need: torch, matplotlib, opwright, extension_cpp, a C++ compiler
:Read first: :doc:`/course/cpp/matmul`, and :doc:`/course/cpp/fast_cpu_kernel` for what RMSNorm is

So far, each result has come from one thread. In this :term:`kernel` many threads must work together
on one sum, and this page shows how they do. It says at each step where the kernel ran.
"""

# %% hidden
import torch

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    import extension_cpp
    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . ./extension_cpp` in Opwright's source "
        "folder."
    ) from error

torch.manual_seed(0)

# %%
# A plain kernel
# --------------
# RMSNorm divides each row by the root of its mean square, and multiplies it by a weight. A
# :term:`block` takes one row. Each thread adds up the squares of some elements, and puts its sum in
# :term:`shared memory`. Then half of the threads each add another's sum to their own, then a
# quarter, and so on, until one sum is left.

import torch

from opwright import emulator

plain = emulator.load_kernels("""
__global__ void rms_norm(const float* x, const float* weight, float* out, int n) {
  __shared__ float sums[256];
  const int t = threadIdx.x;
  x += blockIdx.x * n, out += blockIdx.x * n;
  float sum = 0;
  for (int i = t; i < n; i += 256) sum += x[i] * x[i];
  sums[t] = sum;
  __syncthreads();
  for (int half = 128; half > 0; half /= 2) {
    if (t < half) sums[t] += sums[t + half];
    __syncthreads();
  }
  const float scale = rsqrtf(sums[0] / n + 1e-6f);
  for (int i = t; i < n; i += 256) out[i] = x[i] * scale * weight[i];
}
""").rms_norm
torch.manual_seed(0)
x, weight, out = torch.randn(8, 1024), torch.randn(1024), torch.empty(8, 1024)
with emulator.count() as plain_launches:
    plain[8, 256](x, weight, out, 1024)
print(plain_launches[0])
torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [1024], weight, 1e-6))

# %%
# The kernel is right, and no request wastes a transaction. It is a fair one to start from. But it
# moves only four bytes with each load, and its sum takes nine barriers, with fewer active lanes at
# each. A row shorter than 256 leaves threads idle, and a few long rows leave most of a GPU idle.
# The template's kernel cures these one by one, and also takes four dtypes and has a backward.
#
# The template builds its CUDA kernels only where it can, so first ask what your copy holds. Most of
# this page runs either way.

import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import extension_cpp
import opwright

rms_norm, build = extension_cpp.ops.rms_norm, extension_cpp.build_info()
if "no_cuda" in build:
    print(f"The CUDA kernels were not built, because {build['no_cuda']}")
else:
    print(f"The CUDA kernels were compiled for {', '.join(build['architectures'])}")

# %% test
# The reference
# -------------
# The :term:`reference` is PyTorch's own function, computed in float64. ``check`` is the test to
# write for a kernel of your own: it raises an error unless the result and both gradients match the
# reference. It returns the largest difference in the result.

from torch.testing import assert_close


def reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.double(), weight.shape, weight.double(), 1e-6).to(x.dtype)


def check(rows: int, n: int, dtype: torch.dtype, device: str) -> float:
    x = torch.randn(rows, n, dtype=dtype, device=device, requires_grad=True)
    weight = torch.randn(n, dtype=dtype, device=device, requires_grad=True)
    ours, expected, grad = rms_norm(x, weight), reference(x, weight), torch.randn_like(x)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(y, (x, weight), grad) for y in (ours, expected)))
    return (ours - expected).abs().max().item()


# %% hidden
# The tuned kernel
# ----------------
# A block of threads has two dimensions here: ``threadIdx.x`` runs along a row of ``x``, and
# ``threadIdx.y`` picks one of several rows. Each thread loads a *pack* of 16 bytes at a time, next
# to its neighbour's, which is what it takes to use a GPU's whole bandwidth. Offsets have 64 bits,
# since a tensor can have more than 2\ :sup:`31` elements. ``load``, ``store`` and ``row_sum``
# follow below, and ``Acc<T>`` is ``float`` for half precision. Only very long rows have ``pieces``,
# so on a first reading take ``pieces.count`` for 0 and ``gridDim.x`` for 1.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu forward
#
# ``load`` and ``store`` are casts to an aligned struct.
#
# .. native:: extension_cpp/csrc/cuda/pack.cuh pack
#
# The reduction
# -------------
# A GPU runs a block's threads in groups of 32. Each group is a :term:`warp`, and each thread in it
# is a *lane*. Lanes can read each other's registers, which is called a *shuffle*. In each step a
# lane adds the value of the lane whose number differs in one bit, and after the last step all have
# the sum. The figure shows this on eight lanes.

values, lanes = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6]), torch.arange(8)
total = values.sum()
fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("Eight lanes exchange values at distances 4, 2 and 1, until each holds the sum")
for step, distance in enumerate([0, 4, 2, 1]):
    if distance:
        values = values + values[lanes ^ distance]
        for lane in lanes.tolist():
            ax.plot([lane, lane], [step - 1, step], color="0.7")
            ax.plot([lane ^ distance, lane], [step - 1, step], color="C1")
    for lane, value in enumerate(values.tolist()):
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "C0"}
        ax.text(lane, step, f"{value:2}", ha="center", va="center", fontsize=13, bbox=box)
assert (values == total).all()
ax.set_yticks(range(4), ["start", "xor 4", "xor 2", "xor 1"], fontsize=12)
ax.set(xticks=range(8), xlabel="lane", ylim=(3.4, -0.4), frame_on=False)
plt.show()

# %%
# Warps then exchange their sums through shared memory, with two barriers in all. A row that fits in
# one warp needs neither.
#
# .. native:: extension_cpp/csrc/cuda/reduce.cuh reduce
#
# Filling the GPU
# ---------------
# A GPU is made of *multiprocessors*, each of which runs a few blocks at once. While one warp waits
# for memory, another runs, so a kernel needs many warps *in flight* to keep the memory busy. An
# H100 SXM has 132 multiprocessors, and each has room for 64 warps but only 32 blocks. A block of
# one warp for each short row would leave half of that room empty. So a block takes as many rows as
# give it about 512 threads.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu shape
#
# A few very long rows have the opposite trouble: 16 rows would occupy 16 multiprocessors. Several
# blocks must then share a row, but blocks cannot wait for each other. So an earlier launch cuts
# each row into pieces and adds up each piece, and ``pieces.share`` hands one of those sums to a
# thread.
#
# The backward
# ------------
# The :term:`backward` uses the same sums along a row, but the weight's gradient is a sum down each
# column. A thread therefore keeps the same eight columns in every row that it visits, and holds
# their running sums in *registers*, its own fastest memory. It holds its elements of ``x`` and
# ``grad`` there too, so it reads them only once. ``Columns`` reads and writes a thread's columns in
# packs. A block can hold 8,192 columns in this way, and a longer row needs the pieces.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu backward
#
# Each block leaves one row of partial sums, and a second kernel adds those rows, because
# ``atomicAdd`` would add in another order on every run. Both kernels use ``column_sum``, which adds
# in pairs, then pairs of pairs, always in the same order.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu columns
#
# The launcher
# ------------
# The :term:`launcher` takes the steps of :doc:`/course/cpp/first_cuda_operator`: check, set the
# device guard, ask for the :term:`stream`, allocate, pick the dtype, launch, and check the launch.
# :doc:`/course/cpp/indices_and_ragged_rows` has a table of the helpers that shorten them, and the
# operator's own are in :source:`rms_norm.h <extension_cpp/csrc/rms_norm.h>`.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu launcher
#
# ``launch`` is ``<<<>>>`` and the check in one call, so that the check cannot be forgotten.
#
# .. native:: extension_cpp/csrc/cuda/platform.cuh launch
#
# The schemas are in the CPU file. This registers the forward and the backward for CUDA tensors.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu register
#
# Run it without a GPU
# --------------------
# Opwright's :doc:`emulator </docs/emulator>` compiles each ``.cu`` file unchanged with the C++
# compiler, runs the threads on the CPU, and checks every load and store. Inside ``emulate``, the
# operators run their CUDA kernels on CPU tensors. It counts the calls, which shows that they did.

from opwright.emulator import KernelFault, emulate

csrc = opwright.template_path("cpp") / "csrc"
dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
shapes = [(7, 1024), (3, 1027), (2, 5)]
torch.manual_seed(0)
with emulate(csrc) as calls:
    errors = {dtype: max(check(*shape, dtype, "cpu") for shape in shapes) for dtype in dtypes}
print(f"ran on the CPU, emulated: {dict(calls)}")
print(f"all checks passed; largest difference in float32: {errors[torch.float32]:.1e}")
assert calls["rms_norm"] == calls["rms_norm_backward"] == 12

# %%
# The mistake: a missing barrier
# ------------------------------
# The second ``__syncthreads`` looks needless. Without it, a fast warp can start the next sum and
# overwrite a value that a slow warp has yet to read. That is a :term:`race`: the result depends
# on which warp is faster. On a GPU it goes wrong rarely, under load. The emulator reports it every
# time, because it asks whether anything forces an order on the two accesses. The next block breaks
# a copy of the kernel in this way, on purpose.

with tempfile.TemporaryDirectory() as folder:
    broken = Path(shutil.copytree(csrc, Path(folder, "csrc")))
    header = broken / "cuda" / "reduce.cuh"
    before, _, after = header.read_text().rpartition("__syncthreads();")
    header.write_text(before + after)  # WRONG: the second barrier is gone

    with emulate(broken):
        error = check(1, 64, torch.float32, "cpu")
        print(f"with one warp to a row, the broken kernel passes: largest difference {error:.1e}")
        try:
            check(7, 1024, torch.float32, "cpu")  # several warps to a row
        except KernelFault as error:
            assert error.kind == "race"
            print(f"KernelFault: {error}")
        else:
            raise AssertionError("the emulator missed the missing barrier")

# %%
# Count what it moves
# -------------------
# RMSNorm does so little arithmetic that memory sets its speed. The emulator cannot time a kernel,
# but inside ``count`` it records the warps of each launch, and the bytes that the threads load and
# store. It also counts *transactions*. A GPU moves memory in aligned *sectors* of 32 bytes, and
# each sector that a warp touches with one instruction is a transaction, however little of it is
# wanted.
#
# The least possible is to read each input once and write each result once, in whole sectors. To
# count inputs of about 128 MB quickly, ``far_end`` runs only the last block of each launch. With
# these shapes all blocks do about the same work, so the code multiplies that block's counts by the
# number of blocks.

import math

from opwright.emulator import count, far_end


def count_traffic(backward: bool, rows: int, n: int) -> tuple[float, float, list[int]]:
    x, grad = torch.empty(2, rows, n, dtype=torch.bfloat16)
    weight = torch.ones(n, dtype=torch.bfloat16)
    with emulate(csrc), far_end(), count() as launches:
        if backward:
            torch.ops.extension_cpp.rms_norm_backward(grad, x, weight, 1e-6)
        else:
            rms_norm(x, weight)
    least = 3 * x.nbytes + 2 * weight.nbytes if backward else 2 * x.nbytes + weight.nbytes

    moved = transactions = 0
    for launch in launches:
        blocks = math.prod(launch.grid)
        moved += blocks * (launch.loads.bytes + launch.stores.bytes)
        transactions += blocks * (launch.loads.transactions + launch.stores.transactions)
    return moved / least, transactions / (least / 32), [launch.warps for launch in launches]


print("counted on the CPU, emulated; bytes and transactions as multiples of the least possible")
print("bfloat16      rows     length  bytes  transactions  warps in each launch")
for name in ("forward", "backward"):
    for rows, n in [(506_880, 128), (67_584, 1024), (16_896, 4096), (16_896, 4099), (16, 2**22)]:
        moved, transactions, warps = count_traffic(name == "backward", rows, n)
        print(f"{name:8} {rows:9,} {n:10,} {moved:6.2f} {transactions:13.2f}  {warps}")
        assert 1.9 < moved < 2.2 if name == "forward" or rows == 16 else 1 < moved < 1.04
        assert (transactions > 1.3 * moved) == (n == 4099)

# %%
# These are counts, and not times. Here is how to read them:
#
# - The backward moves hardly more than the least. The rest is its partial sums, whose size does not
#   grow with the number of rows. Only a row that is cut into pieces is read twice.
# - The forward reads ``x`` twice, and the weight again for every row. The emulator has no cache,
#   and counts all of that. On a GPU the caches are meant to serve those reads, unless a row is very
#   long.
# - Rows of 4,099 do not start on 16-byte boundaries. They are loaded one element at a time, and a
#   warp's 64 bytes usually touch three sectors where two would do.
# - The warps are those that were launched, and registers limit how many are in flight. The backward
#   takes up to 64 registers a thread, which leaves an H100 room for 4,224 warps, so it launches
#   about that many. At a length of 4,099 only half of them are in flight, because two blocks of 17
#   warps do not fit in one multiprocessor. Only nvcc knows the registers, and where it is
#   installed, ``launch.occupancy("H100")`` asks it.
#
# Streams and CUDA graphs
# -----------------------
# A :term:`CUDA graph` records the work queued on one stream, and replays it. A kernel that is
# launched on another is not recorded. A launcher is safe to record if it uses the current stream,
# takes its memory from PyTorch, and never waits for the GPU, as ``.item()`` does. This step needs a
# GPU.

if extension_cpp.kernel_device() == "cuda":
    for dtype in dtypes:
        check(7, 1024, dtype, "cuda")
        check(3, 1027, dtype, "cuda")

    x, weight = torch.randn(64, 1024, device="cuda"), torch.randn(1024, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # records on a side stream
        y = rms_norm(x, weight)
    x.normal_()
    graph.replay()
    assert_close(y, reference(x, weight))
    print(f"ran on a GPU, also from a CUDA graph: {torch.cuda.get_device_name()}")
    print(f"largest difference after the replay: {(y - reference(x, weight)).abs().max():.1e}")
else:
    print("not run: the stream and graph check needs the CUDA library and a GPU")

# %% finished
# The finished operator
# ---------------------
# The kernel and its launcher are in :source:`extension_cpp/csrc/cuda/rms_norm.cu`. This block runs
# them, forward and backward, on a GPU if the template can use one, and in the emulator otherwise.

import contextlib

import torch

import extension_cpp
import opwright
from opwright.emulator import emulate

csrc = opwright.template_path("cpp") / "csrc"
device = extension_cpp.kernel_device()
torch.manual_seed(0)
x = torch.randn(7, 1027, device=device)
weight = torch.randn(1027, device=device, requires_grad=True)

with contextlib.nullcontext() if device == "cuda" else emulate(csrc):
    result = extension_cpp.ops.rms_norm(x, weight, eps=1e-6)
    (grad_weight,) = torch.autograd.grad(result.sum(), weight)

exact = torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps=1e-6)
(exact_grad_weight,) = torch.autograd.grad(exact.sum(), weight)
print("ran on a GPU" if device == "cuda" else "ran on the CPU, emulated")
print(f"result[0, 0]: {result[0, 0]:.4f}, expected {exact[0, 0]:.4f}")
print(f"gradient of weight[0]: {grad_weight[0]:.4f}, expected {exact_grad_weight[0]:.4f}")

# %% hidden
assert_close(result, exact.float())
assert_close(grad_weight, exact_grad_weight)

# %%
# Limits
# ------
# - Emulation shows wrong results, races, overruns, misaligned loads and a launch on the wrong
#   stream. :doc:`/docs/emulator` lists the faults, and the parts of CUDA that it does not run.
# - It cannot show what nvcc makes of the code. nvcc can split a 16-byte store, or *spill* registers
#   to slow memory, with no warning. So Opwright's tests compile these kernels and check for both.
# - Nor can it show device guards, or speed. ``make gpu-check`` covers those on a GPU, and
#   :doc:`/docs/kernels` shows its record. The sizes of the blocks and grids were worked out for an
#   H100, and not tuned by timing.
#
# Exercise
# --------
# .. exercise:: block_sum
#
# What to read next
# -----------------
# - :doc:`/course/triton/triton_rms_norm` is this kernel in :term:`Triton`, where the compiler
#   writes the loads and the reduction.
# - :doc:`/course/cpp/everything_in_cpp` is for :term:`operators <operator>` that must work with no
#   Python.
