"""
Batching with vmap
==================

``torch.vmap`` runs a function on every sample of a batch, and by default it calls your kernel once
for each sample. Write a rule, so that the kernel is called once for the whole batch.

:You will build: ``my_ops::lookup``, an operator that takes an index, returns two tensors and has a
    vmap rule.
:You need: torch, numpy, matplotlib
:Read first: :doc:`/course/python/mutation`
"""

# %% hidden
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)

# %%
# What vmap does
# --------------
# :term:`vmap` turns a function of one sample into a function of a batch of samples.
# ``torch.vmap(f)(batch)`` gives the same result as the loop ``torch.stack([f(x) for x in batch])``,
# so that loop is the :term:`reference` on this page. But ``vmap`` calls ``f`` only once, and each
# operator inside ``f`` works on the whole batch. PyTorch uses it to compute Jacobians and
# per-sample gradients, so your operator can end up under ``vmap`` even if you never call it.
#
# To work on a whole batch, an operator needs a vmap :term:`rule`, which is a function that you
# register with ``register_vmap``. Here is a whole operator with its rule. A NumPy :term:`kernel`
# stands in for yours.

from typing import Any

import numpy as np
import torch
from torch import Tensor

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


@torch.library.custom_op("course::tanh", mutates_args=())
def tanh(x: Tensor) -> Tensor:
    result = np.tanh(x.numpy(force=True))
    return torch.tensor(result, device=x.device).contiguous()


@tanh.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@tanh.register_vmap
def _(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    # x is the whole batch, and in_dims[0] says which of its dimensions counts the samples.
    # Return the result for the whole batch, and say which of its dimensions counts the samples.
    return tanh(x), in_dims[0]


batch = torch.tensor([[0.0, 1.0], [2.0, 3.0]], device=device)
result = torch.vmap(tanh)(batch)
expected = torch.stack([torch.tanh(sample) for sample in batch])
print("vmap:", result.cpu(), "expected:", expected.cpu(), sep="\n")
assert_close(result, expected)

# %% hidden
# What a rule sees
# ----------------
# The function that you give to ``vmap`` sees one sample. A rule sees the real tensor, which holds
# all the samples and so has one more dimension, the :term:`batch dimension`. That dimension can be
# anywhere. For example, ``torch.vmap(f, in_dims=1)(x)`` takes the columns of ``x`` as the samples.
#
# A rule receives three things:
#
# * ``info``, whose ``info.batch_size`` is the number of samples.
# * ``in_dims``, a tuple with one entry for each positional argument. The entry is the position of
#   that argument's batch dimension, or ``None`` if all the samples share the argument.
# * The operator's own arguments.
#
# The rule calls the operator on the whole batch. It returns a pair: the result, and the position of
# the batch dimension in the result. The figure follows a batch through a typical rule, for an
# operator that finds the largest value of each sample.

columns = torch.randint(10, (3, 4)).float()
sample_of = torch.arange(4).expand(3, 4)
steps = [
    ("the rule receives\nin_dims = (1,)", columns, sample_of),
    ("x.movedim(1, 0)\nputs the batch first", columns.movedim(1, 0), sample_of.T),
    ("the rule returns\n(result, 0)", columns.amax(dim=0)[:, None], sample_of.T[:, :1]),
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
# An operator with no rule usually still gives the right answer. PyTorch falls back to a loop of its
# own, which calls the kernel once for each sample, and it warns that this is slow. The operator
# below has no rule, and counts the calls of its kernel. (The next examples leave out the
# :term:`fake kernel`, which ``vmap`` does not use.)

import warnings
from collections import Counter

calls = Counter()


@torch.library.custom_op("course::tanh_without_rule", mutates_args=())
def tanh_without_rule(x: Tensor) -> Tensor:
    calls["kernel"] += 1
    result = np.tanh(x.numpy(force=True))
    return torch.tensor(result, device=x.device).contiguous()


torch.manual_seed(0)
batch = torch.randn(64, 8, device=device)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    result = torch.vmap(tanh_without_rule)(batch)

for warning in caught:  # Older releases write the warning straight to stderr instead.
    print("Warning:", str(warning.message).split(". ")[0])
print(f"{calls['kernel']} kernel calls for {len(batch)} samples")
assert_close(result, torch.tanh(batch))
assert calls["kernel"] == len(batch)

# %% hidden
# For each sample, the fallback pays for one call of the kernel and one trip through the
# :term:`dispatcher`, the part of PyTorch that routes a call to its kernel. So a rule helps most
# when the samples are small and many. These timings are for samples of eight numbers.

sizes = [1, 4, 16, 64, 256, 1024]


def time_both() -> None:
    def run(operator: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.vmap(operator)(x).cpu()

    operators = {"the fallback": tanh_without_rule, "the rule": tanh}
    # One comparison for all sizes, or a machine that changes its pace would bend the curves.
    rivals = {
        f"{name} at {size}": partial(run, operator, torch.randn(size, 8, device=device))
        for size in sizes
        for name, operator in operators.items()
    }
    timings = timing.compare(rivals, rounds=7)
    print(timings.text(*(f"{name} at {sizes[-1]}" for name in operators)))

    seconds = timings.seconds
    steady = [n for n in sizes if all(f"{name} at {n}" in seconds for name in operators)]
    if len(steady) < len(sizes):
        print("The machine was too busy to time", len(sizes) - len(steady), "of the sizes.")
    if len(steady) > 1:
        fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
        fig.set_label("Time against batch size, for the fallback loop and for the vmap rule")
        for name, color in zip(operators, ("tab:orange", "tab:blue"), strict=True):
            times = [1000 * seconds[f"{name} at {size}"] for size in steady]
            ax.loglog(steady, times, "o-", color=color, label=name)
        ax.legend()
        ax.set(xlabel="samples in the batch", ylabel="milliseconds")
        plt.show()


try:
    from opwright import timing
except ModuleNotFoundError:
    print("The timing was not run, because it needs the package opwright.")
else:
    # A private switch keeps the warning from repeating.
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    time_both()
    torch._C._functorch._set_vmap_fallback_warning_enabled(True)

# %%
# A rule for one input
# --------------------
# The ``tanh`` kernel treats every element alike, so it can run on the batch as it is. The batch
# dimension of the result is then wherever it was in the input, which is why the rule returns
# ``in_dims[0]``. Here the samples are the columns, and ``vmap`` stacks their results as rows.

square = torch.tensor([[0.0, 1.0], [2.0, 3.0]], device=device)
result = torch.vmap(tanh, in_dims=1)(square)
expected = torch.stack([torch.tanh(column) for column in square.unbind(1)])
print("vmap:", result.cpu(), "expected:", expected.cpu(), sep="\n")
assert_close(result, expected)

# %%
# The next rule is wrong, and it is the classic mistake. It reports that the batch is in dimension
# 0, which is true in every test that leaves ``in_dims`` at its default. With the batch elsewhere,
# the result has the wrong shape. If two sizes happen to be equal, as they are here, it has the
# right shape and the wrong values.


@torch.library.custom_op("course::wrong_tanh", mutates_args=())
def wrong_tanh(x: Tensor) -> Tensor:
    result = np.tanh(x.numpy(force=True))
    return torch.tensor(result, device=x.device).contiguous()


@wrong_tanh.register_vmap
def _(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    return wrong_tanh(x), 0  # WRONG: the batch is still in dimension in_dims[0].


result = torch.vmap(wrong_tanh, in_dims=1)(square)
expected = torch.stack([torch.tanh(column) for column in square.unbind(1)])
print("vmap:", result.cpu(), "expected:", expected.cpu(), sep="\n")
assert (result - expected).abs().max() > 0.01
assert_close(torch.vmap(wrong_tanh, in_dims=0)(square), torch.tanh(square))

# %%
# A rule for two inputs
# ---------------------
# Two arguments can have their batch dimensions in different places, and one of them may have none.
# The rule has to line them up before it calls the operator, which takes two steps.
#
# 1. Move each batch dimension to the front. Give an argument that has no batch dimension one of
#    size 1, which :term:`broadcasting` then repeats for every sample. If your kernel does not
#    broadcast, ``expand`` that dimension to ``info.batch_size``.
# 2. Give both arguments the same number of dimensions, by adding dimensions of size 1 just after
#    the batch. Broadcasting matches shapes from the right, so without this step the batch dimension
#    of one argument would be matched with some other dimension of the other.
#
# This operator computes ``sqrt(a**2 + b**2)``. In the example, each sample of ``a`` is a vector and
# each sample of ``b`` is a matrix, so step 2 turns the shape of ``a`` from (3, 5) into (3, 1, 5).


@torch.library.custom_op("course::hypot", mutates_args=())
def hypot(a: Tensor, b: Tensor) -> Tensor:
    result = np.hypot(a.numpy(force=True), b.numpy(force=True))
    return torch.tensor(result, device=a.device).contiguous()


@hypot.register_vmap
def _(info: Any, in_dims: tuple[int | None, ...], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    # Step 1: put the batch first.
    a_dim, b_dim = in_dims
    a = a.unsqueeze(0) if a_dim is None else a.movedim(a_dim, 0)
    b = b.unsqueeze(0) if b_dim is None else b.movedim(b_dim, 0)
    # Step 2: give both the same number of dimensions.
    while a.dim() < b.dim():
        a = a.unsqueeze(1)
    while b.dim() < a.dim():
        b = b.unsqueeze(1)
    return hypot(a, b), 0


torch.manual_seed(0)
vectors = torch.randn(3, 5, device=device)
matrices = torch.randn(3, 3, 5, device=device)
result = torch.vmap(hypot)(vectors, matrices)
expected = torch.stack([torch.hypot(vectors[i], matrices[i]) for i in range(3)])
print(f"largest difference from the loop: {(result - expected).abs().max():.2f}")
assert_close(result, expected)

# %%
# The next rule is wrong because it stops after step 1. It works as long as the samples of both
# arguments have the same number of dimensions. Here they do not, so the three samples of ``a`` are
# matched with the three rows of each matrix, and there is no error.


@torch.library.custom_op("course::wrong_hypot", mutates_args=())
def wrong_hypot(a: Tensor, b: Tensor) -> Tensor:
    result = np.hypot(a.numpy(force=True), b.numpy(force=True))
    return torch.tensor(result, device=a.device).contiguous()


@wrong_hypot.register_vmap
def _(info: Any, in_dims: tuple[int | None, ...], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    a_dim, b_dim = in_dims
    a = a.unsqueeze(0) if a_dim is None else a.movedim(a_dim, 0)
    b = b.unsqueeze(0) if b_dim is None else b.movedim(b_dim, 0)
    return wrong_hypot(a, b), 0  # WRONG: a and b may have different numbers of dimensions.


result = torch.vmap(wrong_hypot)(vectors, matrices)
expected = torch.stack([torch.hypot(vectors[i], matrices[i]) for i in range(3)])
print(f"largest difference from the loop: {(result - expected).abs().max():.2f}")
assert (result - expected).abs().max() > 0.01

# %%
# A reduction rule
# ----------------
# A reduction, such as a sum or a maximum, takes a ``dim`` argument. The caller's ``dim`` counts the
# dimensions of one sample. Once the rule has put the batch in front, the same dimension is one
# place further along, so the rule adds 1.
#
# The rule must also repeat the operator's default values, as ``dim: int = -1`` does below. The
# dispatcher leaves out trailing arguments that equal their defaults, even when the caller gave
# them, so a rule without the default would be called with an argument missing.


@torch.library.custom_op("course::peak", mutates_args=())
def peak(x: Tensor, dim: int = -1) -> Tensor:
    result = np.max(x.numpy(force=True), axis=dim)
    return torch.tensor(result, device=x.device).contiguous()


@peak.register_vmap
def _(info: Any, in_dims: tuple[int | None, ...], x: Tensor, dim: int = -1) -> tuple[Tensor, int]:
    x = x.movedim(in_dims[0], 0)
    if x.dim() == 1:  # Each sample is a single number. Treat it as a vector of length 1.
        x = x.unsqueeze(1)
    sample_dims = x.dim() - 1
    if not -sample_dims <= dim < sample_dims:
        raise IndexError(f"peak: expected dim in [{-sample_dims}, {sample_dims - 1}], got {dim}")
    dim = dim % sample_dims  # Turn a negative dim into the positive one that it stands for.
    return peak(x, dim + 1), 0


scores = torch.tensor([[1.0, 5.0, 2.0], [7.0, 3.0, 4.0]], device=device)
result = torch.vmap(peak, in_dims=1)(scores)
expected = torch.stack([column.max() for column in scores.unbind(1)])
print(f"vmap {result.tolist()}, expected {expected.tolist()}")
assert_close(result, expected)
assert_close(torch.vmap(peak)(scores[0]), scores[0])

# %%
# The rule checks the range of ``dim`` because the kernel cannot. Each sample below is a vector, so
# it has no dimension -2. The whole batch does have one, and a rule that passed -2 on to the kernel
# would reduce over the samples.

try:
    torch.vmap(peak, in_dims=(0, None))(scores, -2)
except IndexError as error:
    print(f"IndexError: {error}")
else:
    raise AssertionError("a rule reduced over the batch")

# %%
# Several outputs
# ---------------
# The rule of an operator with several outputs still returns a pair. The first item is the tuple of
# outputs, and the second is a tuple with the position of the batch dimension in each output. Give
# ``None`` as the position for an output that has no batch dimension because it is the same for
# every sample.
#
# This operator returns the largest value along the last dimension, and the index of that value.


@torch.library.custom_op("course::peak_and_index", mutates_args=())
def peak_and_index(x: Tensor) -> tuple[Tensor, Tensor]:
    array = x.numpy(force=True)
    value = torch.tensor(array.max(axis=-1), device=x.device).contiguous()
    index = torch.tensor(array.argmax(axis=-1), device=x.device).contiguous()
    return value, index


@peak_and_index.register_vmap
def _(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    x = x.movedim(in_dims[0], 0)
    if x.dim() == 1:  # Each sample is a single number, so the last dimension would be the batch.
        x = x.unsqueeze(1)
    value, index = peak_and_index(x)
    return (value, index), (0, 0)


peaks, indices = torch.vmap(peak_and_index)(scores)
print(f"values {peaks.tolist()}, expected {scores.amax(dim=1).tolist()}")
print(f"indices {indices.tolist()}, expected {scores.argmax(dim=1).tolist()}")
assert_close((peaks, indices), tuple(scores.max(dim=1)))
assert_close(torch.vmap(peak_and_index, in_dims=1)(scores), tuple(scores.max(dim=0)))
assert_close(torch.vmap(peak_and_index)(scores[0]), tuple(scores[:1].max(dim=0)))

# %%
# An index tensor
# ---------------
# An integer tensor is batched like any other, and has its own entry in ``in_dims``. What needs care
# is its values, because each sample's indices count from the start of that sample's own data. The
# next operator computes ``table[index]``, and its rule has two cases.
#
# * **All the samples share one table.** The indices are right as they are, so the rule passes the
#   whole batch of them to the operator.
# * **Each sample has its own table.** The rule joins the tables end to end into one long table, and
#   adds to each index the position at which its sample's table starts.
#
# In the second case, an index that is too large for its own table would silently read the next
# sample's table. So the rule replaces such an index with -1, which the kernel refuses. It uses
# ``torch.where`` for this, because an ``if`` on a tensor's values fails when one ``vmap`` runs
# inside another.


@torch.library.custom_op("course::take_rows", mutates_args=())
def take_rows(table: Tensor, index: Tensor) -> Tensor:
    if ((index < 0) | (index >= len(table))).any():
        raise IndexError("take_rows: an index is outside the table")
    result = np.take(table.numpy(force=True), index.numpy(force=True), axis=0)
    return torch.tensor(result, device=table.device).contiguous()


@take_rows.register_vmap
def _(
    info: Any, in_dims: tuple[int | None, ...], table: Tensor, index: Tensor
) -> tuple[Tensor, int]:
    table_dim, index_dim = in_dims
    if table_dim is None:  # All the samples share one table.
        return take_rows(table, index), index_dim

    table = table.movedim(table_dim, 0)
    length = table.shape[1]
    starts = length * torch.arange(info.batch_size, device=index.device)
    # Put the batch last in index, so that broadcasting adds each sample's start to its indices.
    index = index.unsqueeze(-1) if index_dim is None else index.movedim(index_dim, -1)
    index = torch.where((index >= 0) & (index < length), index + starts, -1)
    return take_rows(table.flatten(0, 1), index), index.dim() - 1


tables = torch.tensor([[10.0, 11.0, 12.0], [20.0, 21.0, 22.0]], device=device)
picks = torch.tensor([[2, 0], [1, 1]], device=device)

result = torch.vmap(take_rows, in_dims=(None, 0))(tables[0], picks)
expected = torch.stack([tables[0][picks[i]] for i in range(2)])
print(f"one table:    {result.tolist()}, expected {expected.tolist()}")
assert_close(result, expected)

result = torch.vmap(take_rows)(tables, picks)
expected = torch.stack([tables[i][picks[i]] for i in range(2)])
print(f"a table each: {result.tolist()}, expected {expected.tolist()}")
assert_close(result, expected)

# %% test
# The same care applies to an index that an operator returns. If the rule has joined the samples, it
# must subtract each sample's start from the returned indices. The rule of ``peak_and_index`` keeps
# the samples apart, so its indices need no change.
#
# Check it
# --------
# ``opcheck`` does not test ``vmap``, so compare your rule with the loop yourself. Both wrong rules
# on this page pass the obvious test. To catch them, try every position of the batch dimension, try
# ``None`` for each argument, and use samples with different numbers of dimensions.

import itertools
from collections.abc import Callable


def check(operator: Callable, reference: Callable, in_dims: tuple, *args: Any) -> None:
    """Compare vmap of the operator with a loop over the reference, for a batch of four."""
    pairs = list(zip(args, in_dims, strict=True))
    expected = []
    for i in range(4):
        sample = [arg if dim is None else arg.select(dim, i) for arg, dim in pairs]
        expected.append(reference(*sample))
    torch.testing.assert_close(torch.vmap(operator, in_dims)(*args), torch.stack(expected))


def random_batch(shape: tuple[int, ...], dim: int | None) -> Tensor:
    """Make four samples of this shape, stacked along dim. If dim is None, make one sample."""
    if dim is None:
        return torch.randn(shape, device=device)
    return torch.randn(4, *shape, device=device).movedim(0, dim)


cases = []
for where in (0, 1, 2):
    cases.append((tanh, torch.tanh, (where,), random_batch((2, 3), where)))
    for dim in (-2, -1, 0, 1):
        cases.append((peak, torch.amax, (where, None), random_batch((2, 3), where), dim))

for left, right in itertools.product((None, 0, 1), (None, 0, 1, 2)):
    if (left, right) != (None, None):
        vector, matrix = random_batch((3,), left), random_batch((2, 3), right)
        cases.append((hypot, torch.hypot, (left, right), vector, matrix))
        cases.append((hypot, torch.hypot, (right, left), matrix, vector))
        zeros_and_ones = (vector > 0).long()
        cases.append((take_rows, Tensor.__getitem__, (right, left), matrix, zeros_and_ones))

for case in cases:
    check(*case)
print(f"{len(cases)} cases agree with the loop")

# %%
# Every rule on this page calls the operator, and not the kernel's code directly. That is what lets
# one ``vmap`` run inside another: the call goes back to the dispatcher, which applies the rule
# again for the outer batch. Each kernel still runs only once.


def model(sample: Tensor) -> Tensor:
    return peak(hypot(tanh(sample), sample))


grid = torch.randn(2, 3, 4, device=device)
result = torch.vmap(torch.vmap(model, in_dims=1))(grid)
expected = torch.hypot(grid.tanh(), grid).amax(dim=1)
print(f"largest difference from PyTorch's operators: {(result - expected).abs().max():.2f}")
assert_close(result, expected)

# %% hidden


def kernel_calls(function: Callable, *args: Any) -> list[int]:
    """Count each kernel's calls, by counting those of the NumPy function that it uses."""
    spies = {name: mock.Mock(wraps=getattr(np, name)) for name in ("tanh", "hypot", "max", "take")}
    with mock.patch.multiple(np, **spies):
        function(*args)
    return [spy.call_count for spy in spies.values()]


for case in cases:
    assert sum(kernel_calls(check, *case)) == 1
assert kernel_calls(torch.vmap(torch.vmap(model, in_dims=1)), grid) == [1, 1, 1, 0]
assert torch.vmap(tanh)(grid[:0]).shape == grid[:0].shape

try:
    torch.vmap(take_rows)(tables, torch.tensor([[3], [0]], device=device))
except IndexError as error:
    assert "outside the table" in str(error)
else:
    raise AssertionError("one sample read another's table")

# %% finished
# The finished operator
# ---------------------
# This operator puts the last two rules together. It looks up rows of a table by index, and returns
# both the rows and the sum of each row. The index can have any shape.

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


def check_lookup(table: Tensor, index: Tensor) -> None:
    if table.dim() != 2:
        raise ValueError(f"lookup: expected a 2-D table, got {table.dim()}-D")
    if table.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"lookup: expected a float32 or float64 table, got {table.dtype}")
    if index.dtype != torch.int64:
        raise TypeError(f"lookup: expected an int64 index, got {index.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("lookup has no forward-mode derivative")


@torch.library.custom_op("my_ops::lookup", mutates_args=())
def lookup(table: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    check_lookup(table, index)
    if ((index < 0) | (index >= len(table))).any():
        raise IndexError("lookup: an index is outside the table")
    rows = np.take(table.numpy(force=True), index.numpy(force=True), axis=0)
    return (
        torch.tensor(rows, device=table.device).contiguous(),
        torch.tensor(rows.sum(axis=-1), device=table.device).contiguous(),
    )


@lookup.register_fake
def _(table: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    check_lookup(table, index)
    return table.new_empty((*index.shape, table.shape[1])), table.new_empty(index.shape)


@lookup.register_vmap
def _(
    info: Any, in_dims: tuple[int | None, ...], table: Tensor, index: Tensor
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    table_dim, index_dim = in_dims
    if table_dim is None:  # All the samples share one table.
        return lookup(table, index), (index_dim, index_dim)

    # Each sample has its own table. Join the tables, and shift each sample's indices to match.
    table = table.movedim(table_dim, 0)
    length = table.shape[1]
    starts = length * torch.arange(info.batch_size, dtype=index.dtype, device=index.device)
    index = index.unsqueeze(-1) if index_dim is None else index.movedim(index_dim, -1)
    # An index outside its own table becomes -1, which the kernel refuses.
    index = torch.where((index >= 0) & (index < length), index + starts, -1)
    out_dim = index.dim() - 1
    return lookup(table.flatten(0, 1), index), (out_dim, out_dim)


two_tables = torch.arange(12.0).reshape(2, 3, 2)
two_indices = torch.tensor([[2, 0], [1, 1]])
rows, sums = torch.vmap(lookup)(two_tables, two_indices)

expected = torch.stack([two_tables[i][two_indices[i]] for i in range(2)])
print("rows:    ", rows.tolist())
print("expected:", expected.tolist())
print("sums:    ", sums.tolist())
print("expected:", expected.sum(dim=-1).tolist())

# %% hidden
expected = torch.stack([two_tables[i][two_indices[i]] for i in range(2)])
assert_close((rows, sums), (expected, expected.sum(dim=-1)))

for shape, dims in [((), (None, 0)), ((2, 5), (None, 0, 1, 2))]:
    for left, right in itertools.product((None, 0, 1, 2), dims):
        if (left, right) != (None, None):
            args = random_batch((2, 3), left), (random_batch(shape, right) > 0).long()
            check(lambda t, i: lookup(t, i)[0], lambda t, i: t[i], (left, right), *args)
            check(lambda t, i: lookup(t, i)[1], lambda t, i: t[i].sum(-1), (left, right), *args)

args = torch.randn(2, 4, 3, 5, device=device), torch.randint(3, (2, 4, 6), device=device)
expected = torch.vmap(torch.vmap(lambda t, i: (t[i], t[i].sum(-1))))(*args)
assert_close(torch.vmap(torch.vmap(lookup))(*args), expected)
assert torch.vmap(lookup)(two_tables[:0], two_indices[:0])[0].shape == (0, 2, 2)
torch.library.opcheck(lookup, (args[0][0, 0].T, args[1][0].T))

for bad_index in ([[3], [0]], [[0], [-1]]):
    try:
        torch.vmap(lookup)(two_tables, torch.tensor(bad_index))
    except IndexError as error:
        assert "outside the table" in str(error)
    else:
        raise AssertionError("one sample read another's table")

# %%
# Limits
# ------
# The fallback loop cannot handle three cases, so in each of them an operator needs a rule to work
# under ``vmap`` at all. The first is an operator that takes a list of tensors.


@torch.library.custom_op("course::total", mutates_args=())
def total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(dim=0)


try:
    torch.vmap(lambda sample: total([sample, sample]))(torch.ones(2, 3, device=device))
except RuntimeError as error:
    print(f"RuntimeError: {error}")
else:
    raise AssertionError("the fallback handled a list")

# %%
# The second is an operator that writes to an argument. If such an operator returns nothing, its
# rule calls it on the whole batch and returns ``None, None``.


@torch.library.custom_op("course::clear", mutates_args={"x"})
def clear(x: Tensor) -> None:
    x.zero_()


try:
    torch.vmap(clear)(torch.ones(2, 3, device=device))
except RuntimeError as error:
    print(f"RuntimeError: {error}")
else:
    raise AssertionError("the fallback handled a mutation")

# %% hidden


@torch.library.custom_op("course::clear_with_rule", mutates_args={"x"})
def clear_with_rule(x: Tensor) -> None:
    x.zero_()


clear_with_rule.register_vmap(lambda info, in_dims, x: (clear_with_rule(x), None))
cleared = torch.ones(2, 3, device=device)
torch.vmap(lambda sample: (clear_with_rule(sample), sample)[1])(cleared)
assert not cleared.any()

# %%
# The third is a batch with no samples in it. The error below may reach you as the cause of a
# ``SystemError``, because PyTorch tries to give the fallback's warning at the same time.

try:
    torch.vmap(tanh_without_rule)(torch.ones(0, 3, device=device))
except (RuntimeError, SystemError) as error:
    cause = error
    while isinstance(cause, SystemError):
        cause = cause.__cause__
    assert isinstance(cause, RuntimeError)
    print(f"RuntimeError: {cause}")
else:
    raise AssertionError("the fallback handled an empty batch")

# %%
# Exercise
# --------
# .. exercise:: vmap_rule
#
# What to read next
# -----------------
# Jacobians and per-sample gradients apply ``vmap`` to a derivative, so they need the rules on this
# page and also the derivatives that :doc:`/course/python/forward_mode` adds. For ``vmap`` over a
# random operator, see :doc:`/course/python/randomness_and_effects`.
