"""
Batching with vmap
==================

Without a rule, ``torch.vmap`` calls your kernel once for each sample. Write rules for a unary
operator, a binary one and a reduction, so that it is called once for the batch.

``vmap`` turns a function of one sample into a function of a batch. At the end of this page you
will have the three kinds of rule that cover most operators, each checked against a loop for every
position of the batch dimension.
"""

import itertools
import textwrap
import timeit
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# %%
# The operators and the reference
# -------------------------------
# Three NumPy kernels stand in for yours. Each counts its calls.

calls: Counter[str] = Counter()


def to_tensor(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(values, order="C")).to(like.device)


@torch.library.custom_op("course::tanh", mutates_args=())
def tanh(x: Tensor) -> Tensor:
    calls["tanh"] += 1
    return to_tensor(np.tanh(x.numpy(force=True)), x)


@torch.library.custom_op("course::hypot", mutates_args=())
def hypot(a: Tensor, b: Tensor) -> Tensor:
    calls["hypot"] += 1
    return to_tensor(np.hypot(a.numpy(force=True), b.numpy(force=True)), a)


@torch.library.custom_op("course::peak", mutates_args=())
def peak(x: Tensor, dim: int = -1) -> Tensor:
    calls["peak"] += 1
    return to_tensor(x.numpy(force=True).max(axis=dim), x)


# %%
# The reference for ``vmap`` is a loop. ``in_dims`` gives, for each argument, the dimension that
# holds the batch, or ``None`` if all samples share that argument.

Dims = tuple[int | None, ...]


def loop(function: Callable[..., Tensor], in_dims: Dims, *args: Any) -> Tensor:
    pairs = list(zip(args, in_dims, strict=True))
    size = next(arg.shape[dim] for arg, dim in pairs if dim is not None)
    samples = ([a if dim is None else a.select(dim, i) for a, dim in pairs] for i in range(size))
    return torch.stack([function(*sample) for sample in samples])


# %%
# What a rule sees
# ----------------
# The function under ``vmap`` sees one sample. A rule sees the whole tensor, and is told where its
# batch dimension is. That can be anywhere. The rule calls the operator on the whole batch, and
# returns the result together with the position of the batch dimension in it.

batch = torch.randint(10, (3, 4)).float()
samples = torch.arange(4).expand(3, 4)
steps = [
    ("the rule receives\nin_dims = (1,)", batch, samples),
    ("x.movedim(1, 0)\nputs the batch first", batch.movedim(1, 0), samples.T),
    ("one peak each\nout_dim = 0", peak(batch.movedim(1, 0))[:, None], samples.T[:, :1]),
]
fig, axes = plt.subplots(1, 3, figsize=(7, 3.2), layout="constrained", width_ratios=(4, 3, 2.2))
fig.set_label("Four coloured samples arrive as columns, become rows, and are each reduced to one")
for ax, (title, values, owners) in zip(axes, steps, strict=True):
    ax.imshow(owners, cmap="tab10", vmin=0, vmax=10, alpha=0.55)
    for (row, column), value in np.ndenumerate(values.numpy()):
        ax.text(column, row, int(value), ha="center", va="center", fontsize=16)
    ax.set(title=title, xticks=[], yticks=[], anchor="N")
fig.supxlabel("One colour for each sample", fontsize=11)
plt.show()

# %%
# Without a rule
# --------------
# PyTorch falls back to a loop of its own, with a warning. The answer is right.

x = torch.randn(64, 8, device=device)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert_close(torch.vmap(tanh)(x), torch.tanh(x))
for warning in caught:  # Older releases write the warning straight to stderr.
    print(textwrap.fill(str(warning.message).split(". ")[0], 88))
print(f"{calls['tanh']} kernel calls for {len(x)} samples")
assert calls["tanh"] == len(x)

# %%
# Time the fallback now, to compare later. A private switch keeps the warning from repeating.

torch._C._functorch._set_vmap_fallback_warning_enabled(False)
sizes = [1, 4, 16, 64, 256, 1024]


def seconds(size: int) -> float:
    x = torch.randn(size, 8, device=device)
    return min(timeit.repeat(lambda: torch.vmap(tanh)(x).cpu(), number=1, repeat=5))


fallback_seconds = [seconds(size) for size in sizes]

# %%
# A unary rule
# ------------
# An elementwise kernel can run on the batch as it is. The classic mistake is to report that the
# batch is in dimension 0, because in every test it was. With the batch elsewhere the result has
# the wrong shape or, if two sizes happen to be equal, the wrong values.


@tanh.register_vmap
def _(info: Any, in_dims: Dims, x: Tensor) -> tuple[Tensor, int]:
    return tanh(x), 0


square = torch.randn(3, 3, device=device)
assert_close(torch.vmap(tanh, in_dims=0)(square), loop(torch.tanh, (0,), square))
error = (torch.vmap(tanh, in_dims=1)(square) - loop(torch.tanh, (1,), square)).abs().max()
print(f"with in_dims=1, off by {error:.2f}")
assert error > 0.01

# %%
# The batch dimension stayed where it was, so say that. Registering again replaces the rule.


@tanh.register_vmap
def _(info: Any, in_dims: Dims, x: Tensor) -> tuple[Tensor, int | None]:
    return tanh(x), in_dims[0]


assert_close(torch.vmap(tanh, in_dims=1)(square), loop(torch.tanh, (1,), square))

# %%
# The fallback's cost is one trip through the dispatcher and the kernel for each sample, so it is
# worst when the samples are small and many.

rule_seconds = [seconds(size) for size in sizes]
ratio = fallback_seconds[-1] / rule_seconds[-1]
print(f"at {sizes[-1]} samples the fallback takes {ratio:.0f} times as long as the rule")

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("Time against batch size, for the fallback loop and for the vmap rule")
ax.loglog(sizes, np.divide(fallback_seconds, rule_seconds[0]), "o-", color="tab:orange")
ax.loglog(sizes, np.divide(rule_seconds, rule_seconds[0]), "o-", color="tab:blue")
ax.legend(["fallback", "rule"])
ax.set(xlabel="samples in the batch", ylabel="time, relative to one sample")
plt.show()

# %%
# A binary rule
# -------------
# Two arguments can have the batch in different places, and one may have none. Moving each batch to
# the front is the first half of the job.


@hypot.register_vmap
def _(info: Any, in_dims: Dims, a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    a, b = (t if d is None else t.movedim(d, 0) for t, d in zip((a, b), in_dims, strict=True))
    return hypot(a, b), 0


# %%
# It is not enough, because broadcasting lines shapes up from the right. Here each sample of ``a``
# is a vector and each sample of ``b`` a matrix, so the batch of ``a`` meets the rows of ``b``.

a, b = torch.randn(3, 5, device=device), torch.randn(3, 3, 5, device=device)
error = (torch.vmap(hypot)(a, b) - loop(torch.hypot, (0, 0), a, b)).abs().max()
print(f"with samples of different ranks, off by {error:.2f}")
assert error > 0.01

# %%
# The second half is to give all samples the same rank, by adding dimensions of size 1 after the
# batch. An argument with no batch gets a batch of size 1, which broadcasts. If your kernel does not
# broadcast, ``expand`` that to ``info.batch_size``.


@hypot.register_vmap
def _(info: Any, in_dims: Dims, a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    a, b = (t[None] if d is None else t.movedim(d, 0) for t, d in zip((a, b), in_dims, strict=True))
    while a.dim() < b.dim():
        a = a.unsqueeze(1)
    while b.dim() < a.dim():
        b = b.unsqueeze(1)
    return hypot(a, b), 0


assert_close(torch.vmap(hypot)(a, b), loop(torch.hypot, (0, 0), a, b))

# %%
# A reduction rule
# ----------------
# The caller's ``dim`` counts the dimensions of one sample. With the batch in front it is one
# further along. Check its range first, or a ``dim`` that is too negative reduces over the batch.
#
# Repeat the operator's defaults in the rule: the dispatcher leaves out trailing arguments that
# equal their default, even when the caller gave them.


@peak.register_vmap
def _(info: Any, in_dims: Dims, x: Tensor, dim: int = -1) -> tuple[Tensor, int]:
    x = x.movedim(in_dims[0], 0)
    if x.dim() == 1:  # Each sample is a scalar, which reduces like a vector of one.
        x = x[:, None]
    rank = x.dim() - 1
    if not -rank <= dim < rank:
        raise IndexError(f"peak: expected dim in [{-rank}, {rank - 1}], got {dim}")
    return peak(x, dim % rank + 1), 0


assert_close(torch.vmap(peak, in_dims=1)(batch), batch.amax(dim=0))
assert_close(torch.vmap(peak)(batch[0]), batch[0])
try:
    torch.vmap(peak, in_dims=(0, None))(batch, -2)
except IndexError as error:
    print(error)
else:
    raise AssertionError("a rule reduced over the batch")

# %%
# Check it
# --------
# ``opcheck`` does not test ``vmap``. Compare with the loop for every position of the batch, and
# count the kernel calls.


def check(operator: Callable, builtin: Callable, in_dims: Dims, *args: Any) -> None:
    calls.clear()
    assert_close(torch.vmap(operator, in_dims)(*args), loop(builtin, in_dims, *args))
    assert calls.total() == 1


def batched(shape: tuple[int, ...], dim: int | None) -> Tensor:
    """Make a batch of samples of this shape, with the batch in the given dimension."""
    if dim is None:
        return torch.randn(shape, device=device)
    return torch.randn(4, *shape, device=device).movedim(0, dim)


for where in (0, 1, 2):
    check(tanh, torch.tanh, (where,), batched((2, 3), where))
    for dim in (-2, -1, 0, 1):
        check(peak, torch.amax, (where, None), batched((2, 3), where), dim)

for left, right in itertools.product((None, 0, 1), (None, 0, 1, 2)):
    if (left, right) != (None, None):
        a, b = batched((3,), left), batched((2, 3), right)
        check(hypot, torch.hypot, (left, right), a, b)
        check(hypot, torch.hypot, (right, left), b, a)

# %%
# Each rule calls the operator, not the kernel. That is what makes nested ``vmap`` work: the call
# goes back to the dispatcher, which applies the rule again for the outer batch.

x = torch.randn(2, 3, 4, device=device)
calls.clear()
nested = torch.vmap(torch.vmap(lambda x: peak(hypot(tanh(x), x)), in_dims=1))(x)
assert_close(nested, torch.hypot(x.tanh(), x).amax(dim=1))
print(dict(calls))
assert set(calls.values()) == {1}

# %%
# Limits
# ------
# There is no fallback for an operator that takes a list of tensors or mutates an argument, or for
# an empty batch. These need a rule to work at all.


@torch.library.custom_op("course::total", mutates_args=())
def total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(dim=0)


@torch.library.custom_op("course::clear", mutates_args={"x"})
def clear(x: Tensor) -> None:
    x.zero_()


@torch.library.custom_op("course::negate", mutates_args=())
def negate(x: Tensor) -> Tensor:
    return -x


for function, batch in [(lambda x: total([x, x]), x), (clear, x), (negate, x[:0])]:
    try:
        torch.vmap(function)(batch)
    except RuntimeError as error:
        print(textwrap.fill(str(error), 88))
    else:
        raise AssertionError("the fallback handled this case")

assert torch.vmap(tanh)(x[:0]).shape == x[:0].shape

# %%
# What to read next
# -----------------
# Jacobians and per-sample gradients are ``vmap`` over a derivative, so they need these rules and
# something more: :doc:`/course/python/forward_mode`. For ``vmap`` over a random operator, see
# :doc:`/course/python/randomness_and_effects`.
