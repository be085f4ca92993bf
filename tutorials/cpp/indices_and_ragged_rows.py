"""
Indices and ragged rows
=======================

Write operators whose integer arguments say where the data goes: a scatter with atomic additions,
and a softmax over rows of different lengths. Then make the results repeatable.

:You will build: The attention step of a graph network, from the operators ``scatter_add`` and
   ``segment_softmax`` of the ``extension_cpp`` :term:`template`.
:You need: torch, pytest, matplotlib, opwright, extension_cpp, a C++ compiler
:Read first: :doc:`/course/cpp/first_cuda_operator`

An index brings three questions that other arguments do not. What if it is out of range? What if it
repeats? And who decides the size of the result? Both :term:`operators <operator>` are meant to be
copied, and the end of the page says how.
"""

# %% hidden
try:
    import matplotlib.pyplot as plt
    import pytest

    import extension_cpp  # noqa: F401
    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . ./extension_cpp pytest matplotlib` in "
        "Opwright's source folder."
    ) from error

import torch
from torch.testing import assert_close

torch.manual_seed(0)

# %% setup: Imports
import itertools

import pytest
import torch
from extension_cpp.ops import scatter_add, segment_softmax
from torch import Tensor

import opwright
from opwright.emulator import emulate

csrc = opwright.template_path("cpp") / "csrc"

# %%
# A scatter
# ---------
# ``scatter_add(src, index, size)`` adds row ``i`` of ``src`` to row ``index[i]`` of a result that
# has ``size`` rows. An index may occur any number of times, so even the :term:`reference` is easy
# to get wrong. The next block keeps only one of the two values for row 2.

wrong = torch.zeros(3)
wrong[torch.tensor([2, 0, 2])] += torch.tensor([1.0, 10.0, 100.0])  # WRONG: this does not add up
print(wrong.tolist())
assert wrong[2] != 101

# %%
# ``index_add`` does add them up. Give every test of yours a repeated index and an unused one.

src, index = torch.tensor([1.0, 10.0, 100.0]), torch.tensor([2, 0, 2])
ours, expected = scatter_add(src, index, 3), torch.zeros(3).index_add(0, index, src)
print(f"{ours.tolist()}, expected {expected.tolist()}")
assert_close(ours, expected)

# %%
# The caller gives ``size``. The operator could use ``index.max() + 1``, but on a GPU the CPU would
# have to wait for that number, and the compiler could not know the result's shape.
#
# .. native:: extension_cpp/csrc/cpu/scatter_add.cpp register
#
# The CPU kernel
# --------------
# The loop knows only pointers and sizes. ``parallel_for`` cuts a range into parts, and calls the
# lambda for each on one of PyTorch's threads. Its third argument, the *grain size*, is the
# smallest part that is worth a thread.
#
# .. native:: extension_cpp/csrc/cpu/scatter_add.cpp loop
#
# The function around it uses a few helpers, which every project from ``opwright new`` has. There
# the names start with your project's, so the macro is ``MY_OPS_DISPATCH``.
#
# .. list-table::
#    :header-rows: 1
#
#    * - Helper
#      - In
#      - Does
#    * - ``check_floating``, ``check_indices``, ``check_shape``, ``fail``
#      - :source:`checks.h <extension_cpp/csrc/checks.h>`
#      - Raises an error that names the operator, the argument, and what was expected
#    * - ``contiguous_as(t, dtype)``, ``row_width(t)``
#      - :source:`layout.h <extension_cpp/csrc/layout.h>`
#      - Returns ``t``, or a :term:`contiguous` copy in that dtype; counts the elements of ``t[i]``
#    * - ``EXTENSION_CPP_DISPATCH``, ``Acc<T>``
#      - :source:`dtypes.h <extension_cpp/csrc/dtypes.h>`
#      - Runs a lambda for the tensor's dtype; names the type to compute in
#    * - ``DeviceGuard``, ``current_stream``, ``launch``
#      - :source:`platform.cuh <extension_cpp/csrc/cuda/platform.cuh>`
#      - The steps of a :term:`launcher` that are the same every time
#
# .. native:: extension_cpp/csrc/scatter_add.h checks
#
# .. native:: extension_cpp/csrc/cpu/scatter_add.cpp kernel
#
# So an index that is out of range raises an error, before anything is written.

try:
    scatter_add(torch.ones(3), torch.tensor([2, 0, 3]), 3)
except RuntimeError as error:
    assert "3 at position 2" in str(error)
    print(f"RuntimeError: {error}")
else:
    raise AssertionError("a bad index was accepted")

# %%
# The CUDA kernel
# ---------------
# On a GPU, two threads can add to one element at the same moment, so each addition must be an
# :term:`atomic operation`. The launcher cannot check the indices, which are in the GPU's memory, so
# the kernel asserts. After a failed assertion the process cannot use that GPU again. PyTorch's own
# operators do the same, so check indices from outside sources before they reach the GPU.
#
# .. native:: extension_cpp/csrc/cuda/scatter_add.cu kernel
#
# .. native:: extension_cpp/csrc/cuda/scatter_add.cu launcher
#
# Test that assertion in the :term:`emulator` only, since on a GPU it would break every later test.
# Match its text. Without the assertion the emulator would still raise a ``RuntimeError``, for the
# stray access, and so your test would still pass.

with emulate(csrc), pytest.raises(RuntimeError, match="device-side assert") as caught:
    scatter_add(torch.ones(3), torch.tensor([2, 0, 3]), 3)
print(str(caught.value).splitlines()[0])

# %%
# Atomics and determinism
# -----------------------
# Atomic additions lose nothing, but they happen in whatever order the threads arrive.
# Floating-point addition rounds at each step, so another order gives other last bits. The
# emulator can show this without a GPU, because it can run the threads in reverse.

torch.manual_seed(0)
many, bins = torch.randn(2000, 8), torch.randint(4, (2000,))


def compare_two_orders() -> int:
    results = []
    for reverse in (False, True):
        with emulate(csrc, reverse=reverse):
            results.append(scatter_add(many, bins, 4))
    differ, gap = (results[0] != results[1]).sum(), (results[0] - results[1]).abs().max()
    print(f"emulated in two orders: {differ} of 32 sums differ, by at most {gap:.1e}")
    return int(differ)


differ = compare_two_orders()
assert differ > 0

# %%
# Both results are right, but a training run that uses them cannot be repeated bit for bit. Users
# ask for repeatable results with ``torch.use_deterministic_algorithms(True)``, and your operator
# should obey it too. The :term:`stable ABI` cannot read that setting, so the template's
# :source:`obey_determinism <extension_cpp/src/extension_cpp/_native.py>` passes it to the kernel as
# the argument ``deterministic``. The launcher then starts one thread for each column, which is
# slower and has only one order.

torch.use_deterministic_algorithms(True)
differ = compare_two_orders()
torch.use_deterministic_algorithms(False)
assert differ == 0

# %%
# The Python rules
# ----------------
# The :term:`fake kernel` gets its size from ``size``, and never looks at an index. The
# :term:`backward` of a scatter is a gather. It works the other way too: if your forward only
# gathers, its backward is a scatter, and that is where you need atomics.
#
# .. native:: extension_cpp/src/extension_cpp/ops/scatter_add.py fake
#
# .. native:: extension_cpp/src/extension_cpp/ops/scatter_add.py derivatives
#
# ``register_derivatives`` is ``register_autograd`` with a formula for :term:`forward mode` as well.
# :doc:`/course/python/forward_mode` explains it.
#
# Ragged rows
# -----------
# Sequences of different lengths, or the edges of each node of a graph, are :term:`ragged` data.
# Padding them to one length wastes memory and time. Store the segments end to end instead, with a
# tensor of *offsets*: segment ``i`` is ``x[offsets[i]:offsets[i + 1]]``. Two equal offsets make an
# empty segment, which every test should have.

x, offsets = torch.tensor([1.0, 2.0, 3.0, 0.5, 2.0, 1.0, 1.0, 3.0]), torch.tensor([0, 3, 3, 4, 8])
ours = segment_softmax(x, offsets)
expected = torch.cat([x[start:end].softmax(0) for start, end in itertools.pairwise(offsets)])
print("ours    ", *(f"{value:.3f}" for value in ours))
print("expected", *(f"{value:.3f}" for value in expected))
assert_close(ours, expected)

# %% hidden
fig, ax = plt.subplots(figsize=(7, 2.8), layout="constrained")
fig.set_label("Eight values in four segments, one of them empty. Each other segment sums to one")
for number, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
    ax.bar(range(start, end), ours[start:end], 0.9, align="edge", color=f"C{number}")
    ax.vlines(end - 0.05, 0, 1.22 if start == end else 1, color="0.3", linestyle=":")
    text = f"segment {number}" + " is empty" * (start == end)
    ax.text((start + end) / 2, 1.28 if start == end else 1.08, text, ha="center", fontsize=10)
ax.set(xticks=offsets.unique(), xlabel="offsets", ylabel="softmax", ylim=(0, 1.45), yticks=[0, 1])
plt.show()

# %%
# Offsets are indices too, so the CPU kernel checks them before it follows them.
#
# .. native:: extension_cpp/csrc/cpu/segment_softmax.cpp offsets
#
# The loop visits each column of each segment. It knows nothing of softmax, so a copy can keep it as
# it is. A CPU computes on a *vector* of up to 16 numbers as quickly as on one, so the loop hands
# out several neighbouring columns at once. :doc:`/course/cpp/fast_cpu_kernel` explains how.
#
# .. native:: extension_cpp/csrc/cpu/segment_softmax.cpp loop
#
# Write the arithmetic as if for one column. ``lanes.load`` reads that column's element together
# with its neighbours, and ``lanes.store`` writes them. The softmax goes down the column three
# times: to find its largest value, to add up the exponentials, and to divide each by that sum.
#
# .. native:: extension_cpp/csrc/cpu/segment_softmax.cpp forward
#
# Add with ``sum_each_lane``, and not with ``+=`` in a loop of your own, whose rounding error would
# grow with the segment's length. The backward has the same shape.
#
# .. native:: extension_cpp/csrc/cpu/segment_softmax.cpp backward
#
# In CUDA, each :term:`block` takes one segment at a time, and up to 32 of its columns. No two
# blocks write to one element, so there are no atomics and the result is always repeatable. If your
# indices are sorted, this is the way to avoid a scatter.
#
# .. native:: extension_cpp/csrc/cuda/segment_softmax.cu tiles
#
# .. native:: extension_cpp/csrc/cuda/segment_softmax.cu forward
#
# ``across_rows`` combines one value from each thread of a column. The threads meet in
# :term:`shared memory`, and ``__syncthreads()`` makes each wait until all have arrived.
#
# .. native:: extension_cpp/csrc/cuda/segment_softmax.cu reduce
#
# This operator's backward is a kernel too. It is registered as a second operator, so that the
# compiler can :term:`trace <tracing>` it. ``call(op, ...)`` is ``op(...)``, with a shortcut for
# when no gradient is needed.
#
# .. native:: extension_cpp/src/extension_cpp/ops/segment_softmax.py derivatives

# %% finished
# Both together
# -------------
# In a graph network, each node takes a softmax over the scores of its incoming edges, and adds up
# their messages with those weights. No shape here depends on the value of an index, so it compiles
# as one graph, which then serves networks of other sizes.

import torch
from torch import Tensor

from extension_cpp import kernel_device, ops


def attend(scores: Tensor, messages: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
    weights = ops.segment_softmax(scores, offsets)
    return ops.scatter_add(weights[:, None] * messages, targets, offsets.shape[0] - 1)


def dense_reference(scores: Tensor, messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    is_mine = targets == torch.arange(nodes, device=targets.device)[:, None]
    terms = scores.exp() * is_mine
    return terms / terms.sum(1, keepdim=True).clamp(min=1e-30) @ messages


device = kernel_device()
compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
torch.manual_seed(0)
for nodes, edges, stance in [(6, 20, "default"), (50, 90, "fail_on_recompile")]:
    targets = torch.randint(nodes, (edges,), device=device).sort().values
    starts = torch.searchsorted(targets, torch.arange(nodes + 1, device=device))
    scores = torch.randn(edges, device=device, requires_grad=True)
    messages = torch.randn(edges, 4, device=device)

    with torch.compiler.set_stance(stance):
        found = compiled(scores, messages, targets, starts)
    wanted = dense_reference(scores, messages, targets, nodes)
    grads = [torch.autograd.grad(y.square().sum(), scores)[0] for y in (found, wanted)]
    errors = (found - wanted).abs().max(), (grads[0] - grads[1]).abs().max()
    print(f"{nodes} nodes, {edges} edges: error {errors[0]:.1e}, in the gradient {errors[1]:.1e}")

# %% hidden
assert_close(found, wanted)
assert_close(*grads)
inputs = [t.detach().cpu() for t in (scores, messages, targets, starts)]
with emulate(csrc) as calls:
    assert_close(attend(*inputs), wanted.cpu())
assert calls["segment_softmax"] == calls["scatter_add"] == 1

# %%
# Start yours from one of these
# -----------------------------
# In a project from ``opwright new``, ``opwright add my_pool --like segment_softmax`` copies that
# operator's C++, CUDA, Python and tests under your name, and ``--like scatter_add`` copies the
# other. :doc:`/docs/shipping` has the details.
#
# Limits
# ------
# - One very long segment keeps one CPU thread, or one block of a GPU, busy while the others wait.
# - Both CPU loops are kept plain, and :doc:`/docs/benchmarks` says what that costs.
# - If the size of your result does depend on values, as that of ``nonzero`` does, see
#   :doc:`/course/python/data_dependent_shapes`.
#
# What to read next
# -----------------
# :doc:`/course/cpp/kv_cache` uses an index to write into a tensor that the caller owns.
