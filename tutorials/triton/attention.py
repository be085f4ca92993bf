"""
Attention in Triton
===================

Compute attention without ever storing its matrix of scores: the online softmax, tiles for the
tensor cores, a second result for the backward, and gradients that are the same on every run.

:You will build: Tiled attention in ten lines of PyTorch, and then checks of ``attention``, the same
   algorithm in the ``extension_triton`` :term:`template`.
:You need: torch, triton, numpy, matplotlib, extension_triton
:Read first: :doc:`/course/triton/triton_rms_norm`

PyTorch's ``scaled_dot_product_attention`` already does this, and you should use it if it computes
what you need. Write your own when your scores, your mask or your cache are different. This
:term:`operator` is the one to start from.
"""

# %% hidden
import os

import torch

# The next cell shows the reader these two settings. They must also precede the imports below.
if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):  # before the T4
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

try:
    import matplotlib.pyplot as plt

    import extension_triton
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install ./extension_triton numpy matplotlib` in "
        "Opwright's source folder."
    ) from error

from torch.testing import assert_close

torch.manual_seed(0)

# %% setup: Imports, and Triton's interpreter for a machine with no GPU
# Run the set-up first, in a new process, because ``TRITON_INTERPRET`` has no effect once Triton has
# been imported.

import os
from collections.abc import Callable

import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):  # before the T4
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is left unsaid

from extension_triton.ops import attention
from torch import Tensor

import extension_triton

device = extension_triton.kernel_device()

# %%
# The reference, and its cost
# ---------------------------
# Each query is scored against each key. A softmax turns a query's scores into weights, and the
# result is the weighted mean of the values. With ``causal``, a query sees no later key. The
# :term:`reference` stores every score, so its memory grows with the square of the length.


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


torch.manual_seed(0)
# (batch, heads, length, width). Neither the length nor the width fills a whole tile.
q, k, v = torch.randn(3, 1, 2, 70, 24, device=device).unbind()

# %%
# The online softmax
# ------------------
# To avoid storing the scores, take the keys one tile at a time and keep two running sums: of
# ``exp(score)``, and of ``exp(score) * value``. Their quotient is the result. This first try is
# wrong, because ``exp`` overflows in float32 once a score passes 88.


def naive(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    total = weighted = 0
    for keys, values in zip(k.split(32, -2), v.split(32, -2), strict=True):
        terms = (q @ keys.mT / q.shape[-1] ** 0.5).exp()  # WRONG: this can be infinite
        total, weighted = total + terms.sum(-1, keepdim=True), weighted + terms @ values
    return weighted / total


for factor in (1, 50):
    result = naive(factor * q, k, v)
    print(f"queries times {factor}: {result.isnan().float().mean():.0%} of the result is NaN")
assert result.isnan().any()

# %%
# A softmax avoids that by subtracting the largest score first. Here the largest is known only after
# the last tile. So subtract the largest *so far*, and shrink both sums whenever it grows. That is
# the online softmax, and the whole idea of the :term:`kernel`.


def tiled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    largest, total, weighted = torch.full_like(q[..., :1], -torch.inf), 0, 0
    for keys, values in zip(k.split(32, -2), v.split(32, -2), strict=True):
        scores = q @ keys.mT / q.shape[-1] ** 0.5
        new_largest = torch.maximum(largest, scores.amax(-1, keepdim=True))
        shrink, terms = (largest - new_largest).exp(), (scores - new_largest).exp()
        total = total * shrink + terms.sum(-1, keepdim=True)
        weighted = weighted * shrink + terms @ values
        largest = new_largest
    return weighted / total


large = 50 * q.double(), k.double(), v.double()
print(f"queries times 50: largest error {(tiled(*large) - reference(*large)).abs().max():.1e}")
print(f"NaN in float32: {tiled(50 * q, k, v).isnan().any().item()}")
assert_close(tiled(*large), reference(*large))
assert not tiled(50 * q, k, v).isnan().any()

# %% hidden
# The forward kernel
# ------------------
# In :term:`Triton`, one program takes a block of queries and walks along the keys. The figure shows
# the scores of one head. With ``causal``, a program stops at the diagonal, which saves nearly half
# of the work in a long sequence.

length, block = q.shape[2], 32
fig, ax = plt.subplots(figsize=(7, 3.4), layout="constrained")
fig.set_label("The causal scores in tiles. Each program walks along one row of tiles")
ax.imshow(torch.ones(length, length).tril(), cmap="Blues", vmax=3, extent=(0, length, length, 0))
for row in range(0, length, block):
    for column in range(0, row + 1, block):
        ax.add_patch(plt.Rectangle((column, row), block, block, fill=False, edgecolor="0.2"))
    arrow = {"arrowstyle": "->", "color": "C1", "lw": 2}
    ax.annotate("", (row + block - 3, row + block / 2), (3, row + block / 2), arrowprops=arrow)
ax.set_yticks(range(16, 96, 32), [f"program {i}" for i in range(3)], fontsize=12)
ax.set(xlabel="keys", ylabel="queries", xlim=(0, 96), ylim=(96, 0), xticks=[0, 32, 64, 96])
plt.show()

# %%
# These helpers find a program's rows, and load them. A tile that hangs over the end is filled with
# zeros.
#
# .. native:: extension_triton/src/extension_triton/kernels/attention.py tiles
#
# A key of zeros has a score of 0, and so it would still get some weight. That is the usual fault
# in an attention kernel, and a test whose length is a multiple of the tile's cannot find it.
# ``_hide`` sets those scores to minus infinity. ``tl.dot`` is the matrix product, which runs on the
# GPU's *tensor cores*.
#
# .. native:: extension_triton/src/extension_triton/kernels/attention.py scores
#
# The kernel is ``tiled`` again, line for line. ``@interpretable`` is the template's own, and does
# nothing on a GPU.
#
# .. native:: extension_triton/src/extension_triton/kernels/attention.py forward
#
# The operator
# ------------
# The :term:`launcher` returns two tensors. The second has one number for each query, the logarithm
# of its sum, from which the :term:`backward` can compute any weight again. The function that users
# call drops it. The checks are in :source:`attention_rules.py
# <extension_triton/src/extension_triton/ops/attention_rules.py>`, and the other helpers are in
# :source:`_launch.py <extension_triton/src/extension_triton/_launch.py>`.
#
# .. native:: extension_triton/src/extension_triton/ops/attention.py settings
#
# .. native:: extension_triton/src/extension_triton/ops/attention.py forward

for causal in (False, True):
    ours, exact = attention(q, k, v, causal), reference(q.double(), k.double(), v.double(), causal)
    print(f"causal={causal}: largest error {(ours - exact).abs().max():.1e}")
    assert_close(ours, exact.float())

# %%
# The backward
# ------------
# The backward computes each tile of scores again, because that is cheaper than to store them. The
# gradient of ``q`` is a sum over the keys, and the other two are sums over the queries. One kernel
# for all three would need :term:`atomic operations <atomic operation>`, whose order changes from
# run to run. So there are two :source:`kernels
# <extension_triton/src/extension_triton/kernels/attention.py>`, and each sum belongs to one
# program.
#
# .. native:: extension_triton/src/extension_triton/ops/attention.py backward
#
# An operator with two results gets two gradients. Someone may use the second result in a loss, so
# the formula includes its gradient.
#
# .. native:: extension_triton/src/extension_triton/ops/attention_rules.py derivatives
#
# This block counts what :term:`autograd` keeps between the forward and the backward.


def saved_bytes(function: Callable[..., Tensor], length: int) -> int:
    saved = []
    inputs = torch.randn(3, 1, 1, length, 16, device=device, requires_grad=True).unbind()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: None):
        function(*inputs)
    return sum(saved)


for length in (64, 256):
    ours, theirs = saved_bytes(attention, length), saved_bytes(reference, length)
    print(f"length {length}: the operator saves {ours:,} bytes, and the reference {theirs:,}")
assert saved_bytes(attention, 64) * 4 == ours < theirs / 4

# %% finished
# The finished operator
# ---------------------
# This block uses the operator as a model does: on heads that are views of one projection, compiled,
# and with a gradient. It compares both results with PyTorch's own in float64.

import os

import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):  # before the T4
    os.environ["TRITON_INTERPRET"] = "1"  # only for testing the kernels without a GPU
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

import torch.nn.functional as F

import extension_triton

where = extension_triton.kernel_device()
torch.manual_seed(0)
projected = torch.randn(2, 37, 3, 2, 16, device=where, requires_grad=True)


def attend(projected: torch.Tensor) -> torch.Tensor:
    q, k, v = projected.permute(2, 0, 3, 1, 4)  # each is (batch, heads, length, width)
    return extension_triton.ops.attention(q, k, v, causal=True)


backend = "inductor" if where == "cuda" else "aot_eager"  # Inductor cannot interpret a kernel
found = torch.compile(attend, backend=backend, fullgraph=True)(projected)
wanted = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).double(), is_causal=True)
grads = [torch.autograd.grad(y.square().sum(), projected)[0] for y in (found, wanted)]
print(f"largest error {(found - wanted).abs().max():.1e}")
print(f"largest error in the gradient {(grads[0] - grads[1]).abs().max():.1e}")

# %% hidden
assert_close(found, wanted.float())
assert_close(*grads)

# %%
# Make it yours
# -------------
# In a project from ``opwright new my-ops --template triton``, the command ``opwright add
# my_attention --like attention`` copies the kernels, the rules and the tests under your name. All
# three kernels get their scores through ``_hide``, so a sliding window or another mask is a change
# to that one function, and to the reference in the tests. For a causal window of 8 keys, add this
# line to the ``if`` in ``_hide``:
#
# .. code-block:: python
#
#    seen &= j[None, :] > i[:, None] - 8
#
# Then add this one to ``scores`` in the tests, before its ``return``:
#
# .. code-block:: python
#
#    later |= torch.ones_like(later).tril(-8)
#
# A query that is left with no key gets zeros, from the kernels and from the reference.
#
# Limits
# ------
# * A head is at most 128 wide. There is no dropout, no mask tensor, and no sharing of keys between
#   heads.
# * Second derivatives and :term:`forward mode` raise an error.
# * The tile sizes are chosen to fit a GPU's memory, and have not been tuned for speed.
#   :doc:`/docs/kernels` says where these kernels have run.
#
# What to read next
# -----------------
# :doc:`/course/ship/testing` tests an operator in every way that this course has met.
