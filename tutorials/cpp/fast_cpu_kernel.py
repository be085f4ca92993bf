"""
A fast CPU kernel
=================

RMSNorm in four dtypes, with vector instructions and PyTorch's threads, timed against eager PyTorch
and against the speed of memory.

:You will build: An accuracy check and a benchmark for ``rms_norm``, the CPU kernel of the
   ``extension_cpp`` :term:`template`, whose C++ you will read.
:You need: torch, numpy, matplotlib, opwright, extension_cpp
:Read first: :doc:`/course/cpp/first_cpp_operator`

At the end of this page you will know how to tell whether a :term:`kernel` can win before you write
it, and you will have a recipe for a reduction that is fast, accurate and reproducible, in a wheel
that runs on any CPU of its architecture.
"""

# %% hidden
import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    from extension_cpp import ops
    from opwright import timing
except ModuleNotFoundError as error:
    what = "." if error.name == "opwright" else "./extension_cpp"
    raise SystemExit(
        f"This page needs {error.name}: run `pip install {what}` in Opwright's source folder."
    ) from error

torch.manual_seed(0)

# %% setup: Imports
import torch
import torch.nn.functional as F
from torch import Tensor

from extension_cpp import ops
from opwright import timing

# %%
# The reference, and its cost in bytes
# ------------------------------------
# RMSNorm divides each row by its root mean square, and scales each column by a weight.


def reference(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


# %%
# RMSNorm does a few operations for each element, so its time goes into moving memory. The
# :term:`reference` reads or writes an array of the input's size seven times: twice for the squares,
# once for their mean, and twice for each product. A :term:`fused <fusion>` kernel reads once and
# writes once, as a copy does. So a copy is the limit, and the gap to it is all that there is to
# win.
#
# Vectors
# -------
# A CPU can add or multiply several numbers with one *vector instruction*, which is also called
# SIMD. The template's :source:`simd.h <extension_cpp/csrc/cpu/simd.h>` has three small tools for
# that. In all of them, ``T`` is the type in memory, and ``Acc<T>`` is the one to compute in:
# ``double`` for ``double``, and ``float`` for the other three dtypes.
#
# The first tool is a pair of types with the same ``load`` and ``store``. ``Simd`` moves a whole
# vector of elements, and ``Scalar`` moves one.
#
# .. native:: extension_cpp/csrc/cpu/simd.h lanes
#
# The second is a loop. You give ``for_each`` a lambda, whose argument ``lanes`` is a ``Simd`` while
# whole vectors last, and then a ``Scalar`` for the tail. So there is no second loop to get wrong.
# The newest x86 vector instructions, AVX-512, can leave out some *lanes*, as the elements of a
# vector are called. With those the tail is one more vector, whose type is ``FirstLanes``.
#
# .. native:: extension_cpp/csrc/cpu/simd.h for_each
#
# The third chooses the width of a vector. ``-march=native`` would make a wheel that dies with
# "Illegal instruction" on an older CPU. So ``vectorized`` compiles a kernel twice, and at run time
# calls it with the widest ``Simd`` that the CPU has. Kernels name that argument ``simd``.
# ``vectorized_widest`` adds AVX-512. Wider is not always faster, so RMSNorm calls
# ``vectorized_for``, which uses AVX-512 only for the 16-bit dtypes. In bfloat16, rounding each
# result is more work than computing it.
#
# .. native:: extension_cpp/csrc/cpu/simd.h vectorized
#
# One row
# -------
# The maths knows nothing of tensors. A row takes two passes: one to sum its squares, and one to
# scale it. ``sum`` is like ``for_each``, but adds up what the lambda returns. It is shown below.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp forward_row
#
# The adapter checks, allocates and picks the dtype. It is the only part that sees a ``Tensor``.
# :doc:`/course/cpp/indices_and_ragged_rows` has a table of its helpers, and the operator's own are
# in :source:`rms_norm.h <extension_cpp/csrc/rms_norm.h>`. A first version needs only the ``else``
# branch. The other one is for a transposed input, where a copy of the whole would cost more than
# the kernel, and its tools are in :source:`transpose.h <extension_cpp/csrc/cpu/transpose.h>`.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp adapter
#
# Compare the result with the reference in float64, on a row length that is no multiple of a vector.
# The error should be no larger than the precision of each dtype.

dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
torch.manual_seed(0)
for dtype in dtypes:
    x, weight = torch.randn(5, 1027, dtype=dtype), torch.randn(1027, dtype=dtype)
    result, exact = ops.rms_norm(x, weight), reference(x.double(), weight.double())
    error = (result - exact).norm() / exact.norm()
    print(f"{dtype!s:14} relative error {error:.1e}, precision {torch.finfo(dtype).eps:.1e}")

# %% hidden
for dtype in dtypes:
    for n in (1, 7, 33, 1027):
        x, weight = torch.randn(5, n, dtype=dtype), torch.randn(n, dtype=dtype)
        assert_close(ops.rms_norm(x, weight), reference(x.double(), weight.double()).to(dtype))

# %%
# The mistake: computing in the input's dtype
# -------------------------------------------
# The square of 300 does not fit in a float16. A kernel that computes in ``T``, as the reference
# does, returns zeros for such a row. So the result of the next block is wrong.

x, weight = torch.full((1, 4), 300, dtype=torch.float16), torch.ones(4, dtype=torch.float16)
narrow = reference(x, weight)  # WRONG: x * x overflows in float16
print(f"in float16: {narrow[0].tolist()}")
assert (narrow == 0).all()

# %%
# The template's kernel computes in ``Acc<T>``, so it gets the same row right.

x, weight = torch.full((1, 4), 300, dtype=torch.float16), torch.ones(4, dtype=torch.float16)
ours, expected = ops.rms_norm(x, weight), reference(x.double(), weight.double()).half()
print(f"ours: {ours[0].tolist()}, expected {expected[0].tolist()}")
assert (ours == 1).all()

# %%
# A long sum
# ----------
# A compiler may not reorder a floating-point sum, so it does not vectorise one by itself.
# ``-ffast-math`` would let it, and would also let it assume that there is no NaN. Write the order
# out instead.
#
# .. native:: extension_cpp/csrc/cpu/simd.h sum
#
# The order matters for accuracy too. A single float32 accumulator grows until what is added to it
# is rounded away. The next block makes that mistake on a row of four million elements.

x = torch.rand(1, 1 << 22) + 1
exact = reference(x.double(), torch.ones(1))
# WRONG: one float32 accumulator takes every square, element by element.
serial = (x * x).numpy().cumsum(dtype="float32")[-1]
result = x * (float(serial) / x.numel() + 1e-6) ** -0.5
serial_error = ((result - exact) / exact).abs().max()
print(f"one accumulator: largest relative error {serial_error:.1e}")

# %%
# The template's sum keeps the precision of float32 on such a row, and so does PyTorch's own.

torch.manual_seed(0)
x, weight = torch.rand(1, 1 << 22) + 1, torch.ones(1 << 22)
exact = reference(x.double(), weight)
results = {"F.rms_norm": F.rms_norm(x, weight.shape, weight, 1e-6), "ours": ops.rms_norm(x, weight)}
errors = {name: ((y - exact) / exact).abs().max() for name, y in results.items()}
for name, error in errors.items():
    print(f"{name}: largest relative error {error:.1e}")
assert errors["ours"] < 2 * torch.finfo().eps < serial_error / 100

# %%
# Threads
# -------
# ``parallel_for`` uses PyTorch's own pool. It obeys ``torch.set_num_threads``, and does not compete
# with a second pool for the cores. Its third argument is the fewest rows that are worth a thread.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp forward
#
# The backward
# ------------
# In the :term:`backward`, both gradients come from one visit to each row.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp backward_row
#
# The weight's gradient is a sum across rows, and so across threads. One partial sum for each
# thread would make the result depend on the number of threads.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp backward

x, weight = torch.randn(999, 515, requires_grad=True), torch.randn(515, requires_grad=True)
grad = torch.randn_like(x)
expected = torch.autograd.grad(reference(x.double(), weight.double()), (x, weight), grad.double())

threads, grads = torch.get_num_threads(), []
for count in (1, 2, 3):
    torch.set_num_threads(count)
    grads.append(torch.autograd.grad(ops.rms_norm(x, weight), (x, weight), grad))
torch.set_num_threads(threads)

same = all(torch.equal(grad_weight, grads[0][1]) for _, grad_weight in grads)
print(f"gradient of weight[0]: {grads[0][1][0]:.3f}, expected {expected[1][0]:.3f}")
print(f"the same bits on 1, 2 and 3 threads: {same}")
assert_close(grads[0], expected, rtol=1e-5, atol=1e-4)  # a sum of 999 terms
assert same

# %%
# How fast is it?
# ---------------
# ``timing.compare`` lets the rivals take turns, so that a slow moment hits them all. If their times
# spread widely, or other programs took the cores, it measures again. If that does not help, it
# gives no figure, because a wrong one is worse than none.


def measure(megabytes: float, dtype: torch.dtype, attempts: int = 3) -> timing.Timings:
    x = torch.randn(int(megabytes * 2**20 / dtype.itemsize / 2048), 2048, dtype=dtype)
    weight = torch.randn(2048, dtype=dtype)
    rivals = {
        "a copy": x.clone,
        "ours": lambda: ops.rms_norm(x, weight),
        "F.rms_norm": lambda: F.rms_norm(x, weight.shape, weight, 1e-6),
    }
    return timing.compare(rivals, rounds=7, attempts=attempts)


at_8_mb = {dtype: measure(8, dtype) for dtype in (torch.float32, torch.bfloat16)}
for dtype, timings in at_8_mb.items():
    for rival in ("F.rms_norm", "a copy"):
        print(f"{dtype} at 8 MB: {timings.text('ours', rival)}")

# %% hidden
# The figure repeats that measurement over a range of sizes. Its bandwidth counts one read and one
# write of the input, whatever a rival really moves.

sizes = [0.125, 1, 8, 40]
measured = {
    (dtype, mb): timings if mb == 8 else measure(mb, dtype, attempts=2)
    for dtype, timings in at_8_mb.items()
    for mb in sizes
}
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
fig.set_label("Bandwidth against size for a copy, our kernel and F.rms_norm, in two dtypes")
for ax, dtype in zip(axes, at_8_mb, strict=True):
    ax.set(title=str(dtype), xscale="log", xlim=(0.1, 50), xlabel="size of the result, MB")
    for name, style in {"a copy": "k.--", "ours": "C1o-", "F.rms_norm": "C0s-"}.items():
        seconds = [measured[dtype, mb].seconds.get(name, torch.nan) for mb in sizes]
        speeds = [2 * mb * 2**20 / t / 1e9 for mb, t in zip(sizes, seconds, strict=True)]
        ax.plot(sizes, speeds, style, label=name)
axes[0].set(ylabel="GB/s", ylim=(0, None))
axes[1].legend()
if busy := sum(3 - len(timings.seconds) for timings in measured.values()):
    note = f"The machine was too busy to time {busy} of the {3 * len(measured)} points."
    fig.suptitle(note, fontsize=10)
plt.show()

# %%
# Page faults
# -----------
# Small inputs measure the cost of a call, and large ones measure *page faults*. Memory that is
# fresh from the system stops the program once for each 4 kB that it first touches, and that can
# take longer than the kernel. Above 32 MB, glibc, the C library of most Linux systems, gives every
# result fresh memory. So when a time surprises you, look at the faults beside it.

for megabytes in (8, 40):
    faults = measure(megabytes, torch.float32, attempts=1).page_faults
    print(f"faults in a call at {megabytes} MB:", {name: round(n) for name, n in faults.items()})

# %% finished
# Below that size, glibc can use the memory of an earlier result again. But it also hands freed
# memory back to the system, at times that depend on everything else that the process allocates, so
# the same call can have no faults in one program and thousands in another. To stop both that and
# the rule for large results, start Python with the environment variables
# ``MALLOC_TRIM_THRESHOLD_`` and ``MALLOC_MMAP_THRESHOLD_`` set to a number of bytes such as
# 1000000000. The price is that the process keeps the memory that it has freed.
#
# The finished operator
# ---------------------
# The kernel is in :source:`extension_cpp/csrc/cpu/rms_norm.cpp`. This block uses it as a model
# would, with float16 activations that are too large to square in float16, a float32 weight, and a
# gradient. It compares both results with PyTorch's own in float64.

import torch
import torch.nn.functional as F

from extension_cpp import ops

torch.manual_seed(0)
x = (300 * torch.randn(64, 1027)).half()
weight = torch.randn(1027, requires_grad=True)

y = ops.rms_norm(x, weight, eps=1e-6)
exact_y = F.rms_norm(x.double(), weight.shape, weight.double(), eps=1e-6)
(grad_weight,) = torch.autograd.grad(y.sum(), weight)
(exact_grad_weight,) = torch.autograd.grad(exact_y.sum(), weight)
print(f"y[0, 0]: {y[0, 0]:.3f}, expected {exact_y[0, 0].half():.3f}")
print(f"gradient of weight[0]: {grad_weight[0]:.3f}, expected {exact_grad_weight[0]:.3f}")

# %% hidden
assert_close(y, exact_y.half())
assert_close(grad_weight, exact_grad_weight, rtol=1e-5, atol=1e-4)

# %%
# Limits
# ------
# - An input that is neither :term:`contiguous` nor transposed is copied first, which can cost more
#   than the kernel.
# - A row is never split between threads, so a single long row runs on one.
# - On Arm there is one instruction set, NEON. The vector types need GCC or Clang.
#
# What to read next
# -----------------
# - :doc:`/docs/benchmarks` adds :term:`Inductor`, the backward, and the cases where we lose.
# - :doc:`/course/cpp/cuda_kernel` is the same operator on a GPU.
