"""
A fast CPU kernel
=================

RMSNorm in four dtypes, with vector instructions and PyTorch's threads, timed against eager PyTorch
and against the speed of memory.

At the end of this page you will know how to tell whether a kernel can win before you write it, and
you will have a recipe for a reduction that is fast, accurate and reproducible, in a wheel that
runs on any CPU of its architecture.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    from extension_cpp import ops
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_cpp: run `pip install ./extension_cpp` in the Opwright checkout."
    ) from error

torch.manual_seed(0)

# %%
# The reference, and its cost in bytes
# ------------------------------------
# RMSNorm divides each row by its root mean square, and scales each column by a weight.


def reference(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


# %%
# It does a few operations for each element, so its time goes into moving memory. The reference
# reads or writes an array of the input's size seven times: twice for the squares, once for their
# mean, and twice for each product. A fused kernel reads once and writes once, as a copy does. So a
# copy is the limit, and the gap to it is all that there is to win.
#
# One row
# -------
# The maths knows nothing of tensors. ``T`` is the type in memory, and ``Acc<T>`` the one to
# compute in: ``double`` for ``double``, and ``float`` for the other three. A row takes two passes:
# one to sum its squares, and one to scale it.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp forward_row
#
# The adapter checks, allocates and picks the dtype. It is the only part that sees a ``Tensor``.
#
# .. native:: extension_cpp/csrc/cpu/rms_norm.cpp adapter
#
# Check against float64, on lengths that are no multiple of a vector.

for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
    for n in (1, 7, 33, 1027):
        x, weight = torch.randn(5, n, dtype=dtype), torch.randn(n, dtype=dtype)
        assert_close(ops.rms_norm(x, weight), reference(x.double(), weight.double()).to(dtype))
print("four dtypes and four row lengths match the reference")

# %%
# The mistake: computing in the input's dtype
# -------------------------------------------
# The square of 300 does not fit in a float16. A kernel that computes in ``T``, as the reference
# does, returns zeros for such a row.

x, weight = torch.full((1, 4), 300, dtype=torch.float16), torch.ones(4, dtype=torch.float16)
narrow, ours = reference(x, weight), ops.rms_norm(x, weight)
print(f"in float16: {narrow[0].tolist()}\nours:       {ours[0].tolist()}")
assert (narrow == 0).all() and (ours == 1).all()

# %%
# Vectors
# -------
# ``lanes`` above is one of these two. The same lambda serves the whole vectors and the tail, so
# there is no second loop to get wrong.
#
# .. native:: extension_cpp/csrc/cpu/simd.h lanes
#
# ``-march=native`` would make a wheel that dies with "Illegal instruction" on an older CPU. So
# each kernel is compiled twice, and the choice is made when it runs.
#
# .. native:: extension_cpp/csrc/cpu/simd.h vectorized
#
# A compiler may not reorder a floating-point sum, so it does not vectorise one by itself.
# ``-ffast-math`` would let it, and would also let it assume that there is no NaN. Write the order
# out instead.
#
# .. native:: extension_cpp/csrc/cpu/simd.h sum
#
# The order matters for accuracy too. A single float32 accumulator grows until what is added to it
# is rounded away.

x = torch.rand(1, 1 << 22) + 1
weight, exact = torch.ones(x.shape[1]), reference(x.double(), torch.ones(1))
serial = (x * x).numpy().cumsum(dtype="float32")[-1]  # one accumulator, element by element
errors = {
    name: ((y - exact) / exact).abs().max().item()
    for name, y in [
        ("one accumulator", x * (float(serial) / x.numel() + 1e-6) ** -0.5),
        ("F.rms_norm", F.rms_norm(x, weight.shape, weight, 1e-6)),
        ("ours", ops.rms_norm(x, weight)),
    ]
}
for name, error in errors.items():
    print(f"{name:16} largest relative error {error:.1e}")
assert errors["ours"] < 2 * torch.finfo().eps < errors["one accumulator"] / 100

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
# Both gradients come from one visit to each row.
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

threads, results = torch.get_num_threads(), []
for count in (1, 2, 3):
    torch.set_num_threads(count)
    results.append(torch.autograd.grad(ops.rms_norm(x, weight), (x, weight), grad))
torch.set_num_threads(threads)
assert_close(results[0], expected, rtol=1e-5, atol=1e-4)  # a sum of 999 terms
assert all(torch.equal(grad_weight, results[0][1]) for _, grad_weight in results)
print("the gradients match, with the same bits on 1, 2 and 3 threads")

# %%
# How fast is it?
# ---------------
# The rivals take turns, so that a busy moment hits them all. Bandwidth counts one read and one
# write of the input, whatever a rival really moves.


def bandwidths(x: Tensor) -> dict[str, float]:
    weight = torch.randn(x.shape[1], dtype=x.dtype)
    rivals: dict[str, Callable[[], Tensor]] = {
        "a copy": x.clone,
        "ours": lambda: ops.rms_norm(x, weight),
        "F.rms_norm": lambda: F.rms_norm(x, weight.shape, weight, 1e-6),
    }
    assert_close(rivals["ours"](), rivals["F.rms_norm"]())
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(9):
        for name, rival in rivals.items():
            rival()
            start = time.perf_counter()
            for _ in range(3):
                rival()
            times[name].append((time.perf_counter() - start) / 3)
    return {name: 2 * x.nbytes / statistics.median(t) / 1e9 for name, t in times.items()}


sizes = [0.125, 0.5, 2, 8, 16, 64]
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
fig.set_label("Bandwidth against size for a copy, our kernel and F.rms_norm, in two dtypes")
for ax, dtype in zip(axes, (torch.float32, torch.bfloat16), strict=True):
    rows = [int(mb * 2**20 / dtype.itemsize / 2048) for mb in sizes]
    measured = [bandwidths(torch.randn(count, 2048, dtype=dtype)) for count in rows]
    for name, style in zip(measured[0], ("k--", "C1o-", "C0s-"), strict=True):
        ax.plot(sizes, [point[name] for point in measured], style, label=name)
    ax.set(title=str(dtype), xscale="log", xlabel="size of the result, MB", ylim=(0, None))
    at_8 = measured[sizes.index(8)]
    print(
        f"{dtype} at 8 MB: ours takes {at_8['F.rms_norm'] / at_8['ours']:.2f} times F.rms_norm, "
        f"and {at_8['a copy'] / at_8['ours']:.2f} times a copy"
    )
axes[0].set(ylabel="GB/s", ylim=(0, 1.05 * max(ax.dataLim.y1 for ax in axes)))
axes[1].legend()
plt.show()

# %%
# Small inputs measure the cost of a call. Large ones measure page faults: above 32 MB, glibc maps
# fresh memory for every result, and all rivals slow down together.
#
# Limits
# ------
# - An input that is not contiguous is copied first, which can cost more than the kernel.
# - A row is never split between threads, so a single long row runs on one.
# - There are two instruction sets: AVX2 and the baseline. The vector types need GCC or Clang.
#
# What to read next
# -----------------
# - :doc:`/docs/benchmarks` adds Inductor, the backward, and the cases where we lose.
# - :doc:`/course/cpp/cuda_kernel` is the same operator on a GPU.
