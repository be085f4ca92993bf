"""
A CUDA kernel
=============

RMSNorm in CUDA: a block reduction, the right stream, the right device, CUDA graphs, and a way to
test the source on a machine without a GPU.

At the end of this page you will have a launcher that is safe to copy, and you will have watched a
missing barrier get caught on a CPU. The page says at each step where the kernel ran.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    import extension_cpp
    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: in the Opwright checkout, `pip install . ./extension_cpp`."
    ) from error

torch.manual_seed(0)
rms_norm, build = extension_cpp.ops.rms_norm, extension_cpp.build_info()
if "no_cuda" in build:
    print(f"The CUDA kernels were not built, because {build['no_cuda']}")
else:
    print(f"The CUDA kernels were compiled for {', '.join(build['architectures'])}")

# %%
# The reference
# -------------
# ``check`` compares the result and both gradients with PyTorch's own, computed in float64.


def reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.double(), weight.shape, weight.double(), 1e-6).to(x.dtype)


def check(rows: int, n: int, dtype: torch.dtype, device: str) -> None:
    x = torch.randn(rows, n, dtype=dtype, device=device, requires_grad=True)
    weight = torch.randn(n, dtype=dtype, device=device, requires_grad=True)
    ours, expected, grad = rms_norm(x, weight), reference(x, weight), torch.randn_like(x)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(y, (x, weight), grad) for y in (ours, expected)))


# %%
# The kernel
# ----------
# A block of threads takes one row. Each thread loads 16 bytes at a time, next to its neighbour's,
# which is what it takes to use a GPU's whole bandwidth. Offsets have 64 bits, since a tensor can
# have more than 2\ :sup:`31` elements.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu forward
#
# ``load`` and ``store`` are casts to an aligned struct.
#
# .. native:: extension_cpp/csrc/cuda/pack.cuh pack
#
# The reduction
# -------------
# The 32 threads of a warp can read each other's registers. In each step a lane adds the value of
# the lane whose number differs in one bit, and after the last step all have the sum. Here it is on
# eight lanes:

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
# Warps meet in shared memory, between two barriers.
#
# .. native:: extension_cpp/csrc/cuda/reduce.cuh reduce
#
# The backward uses the same sums. It adds up the weight's gradient in a second kernel, because
# ``atomicAdd`` would add in another order on every run.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu backward
#
# The launcher
# ------------
# Keep one order: check, return if empty, guard, stream, pick the dtype, launch, check the launch.
#
# .. native:: extension_cpp/csrc/cuda/rms_norm.cu launcher
#
# Three of these steps can be left out without any test on one idle GPU failing. Without the
# **guard**, a tensor on ``cuda:1`` gets a kernel on ``cuda:0``. Without the **stream**, the kernel
# runs on the default one, beside the work that it should wait for. Without the **launch check**, a
# launch that never happened is reported by some later operator.
#
# .. native:: extension_cpp/csrc/cuda/platform.cuh platform
#
# Run it without a GPU
# --------------------
# The template's tests hold a small emulator. It compiles each ``.cu`` file unchanged with the host
# compiler, replaces only ``platform.cuh``, and gives each CUDA thread a stack of its own. Inside
# ``emulate()`` the operators run those kernels on CPU tensors.

template = opwright.template_path("cpp")
sys.path.insert(0, str(template / "tests"))
import emulator

for reverse in (False, True):
    with emulator.emulate(reverse=reverse) as calls:
        for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
            for rows, n in [(7, 1024), (3, 1027), (2, 5)]:
                check(rows, n, dtype, "cpu")
    assert calls["rms_norm"] == calls["rms_norm_backward"] == 12
    print(f"ran on the CPU, emulated, {'last' if reverse else 'first'} thread first: {dict(calls)}")

# %%
# The mistake: a missing barrier
# ------------------------------
# The second ``__syncthreads`` looks needless. Without it, a fast warp can start the next sum and
# overwrite a value that a slow warp has yet to read. On a GPU that happens rarely, under load. The
# emulator lets each warp run as far ahead as it may, so here it happens every time.

with tempfile.TemporaryDirectory() as folder:
    broken = Path(shutil.copytree(template / "csrc", Path(folder, "csrc")))
    header = broken / "cuda" / "reduce.cuh"
    before, _, after = header.read_text().rpartition("__syncthreads();")
    header.write_text(before + after)

    with emulator.emulate(csrc=broken):
        check(1, 64, torch.float32, "cpu")
        print("with one warp to a block, the broken kernel passes")
        try:
            check(7, 1024, torch.float32, "cpu")
        except AssertionError as error:
            print("with several:", next(s for s in str(error).splitlines() if "Mismatched" in s))
        else:
            raise AssertionError("the emulator missed the missing barrier")

# %%
# Streams and CUDA graphs
# -----------------------
# A CUDA graph records the work queued on one stream, and replays it. A kernel that is launched on
# another is not recorded. A launcher is safe to record if it uses the current stream, takes its
# memory from PyTorch, and never waits for the GPU, as ``.item()`` does. This step needs a GPU.

if extension_cpp.kernel_device() == "cuda":
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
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
else:
    print("not run: the stream and graph check needs the CUDA library and a GPU")

# %%
# Limits
# ------
# - Emulation shows wrong indexing, dropped tails, wrong dtypes and missing barriers. Under ASan and
#   UBSan, as one of the template's tests runs it, it also shows overruns and misaligned loads.
# - It cannot show what nvcc makes of the code, streams, device guards, races between blocks, or
#   speed. ``make gpu-check`` covers those on a GPU, and :doc:`/docs/kernels` shows its record.
# - Dynamic shared memory, inline PTX, shuffles on part of a warp and CUDA libraries are not
#   emulated. A kernel that uses one gets an error that says so.
#
# What to read next
# -----------------
# - :doc:`/course/triton/triton_rms_norm` is this kernel in Triton, where the compiler writes the
#   loads and the reduction.
# - :doc:`/course/cpp/everything_in_cpp` is for operators that must work with no Python.
