"""
Mutation and aliasing
=====================

An operator that writes to one of its arguments must say so. Declare the write, see what the
compiler and autograd do with the declaration, and see what goes wrong without it.

:You will build: ``my_ops::write_cache``, an operator that writes rows into a cache at integer
    indices.
:You need: torch>=2.13, numpy, matplotlib
:Read first: :doc:`/course/python/arguments`
"""

# %% hidden
import re
import warnings
from collections.abc import Callable

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)
# Some releases warn about their own use of a deprecated class when they export.
warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)


def show(error: Exception, pattern: str) -> None:
    """Print the part of an error message that matters."""
    print(f"{type(error).__name__}: {re.search(pattern, str(error))[0]}")


def compiled(function: Callable) -> Callable:
    return torch.compile(function, backend="aot_eager", fullgraph=True)


# %%
# An operator that writes to its argument
# ---------------------------------------
# The operators on the earlier pages left their inputs alone and returned new tensors. Some
# :term:`kernels <kernel>` instead change a tensor that the caller passes in: an optimiser updates a
# parameter, and an attention layer adds a row to its cache. That is called :term:`mutation`, and it
# saves allocating and copying a large tensor on every call.
#
# PyTorch cannot look inside a kernel, so you have to tell it which arguments the kernel writes to.
# You do that by naming them in ``mutates_args``. The operator below moves a running average part
# of the way towards a new value. Its :term:`reference` is PyTorch's ``average.lerp_(x, rate)``.

import numpy as np
import torch
from torch import Tensor

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
torch.set_default_device("cuda" if has_gpu else "cpu")


@torch.library.custom_op("course::update", mutates_args={"average"})
def update(average: Tensor, x: Tensor, rate: float) -> None:
    if x.shape != average.shape:
        raise ValueError(f"update: expected shape {list(average.shape)}, got {list(x.shape)}")
    average.data.add_(rate * (x.data - average.data))


x = torch.tensor([2.0, 4.0, 8.0])
average = torch.zeros(3)
update(average, x, 0.5)

expected = torch.zeros(3).lerp_(x, 0.5)
print(f"average {average.tolist()}, expected {expected.tolist()}")
assert_close(average, expected)

# %%
# The operator returns ``None``, because the caller already holds the tensor that changed. It needs
# no :term:`fake kernel`, because there is no output whose shape a fake would have to describe.
#
# The kernel writes through ``.data``, which hides the write from :term:`autograd`. A write through
# a C++ pointer is hidden in the same way, so this kernel behaves as a native one would.
#
# Declare the write
# -----------------
# ``mutates_args`` becomes part of the operator's :term:`schema`, where each argument that the
# kernel writes to is marked with ``!``. The name before the ``!`` is only a label for that
# argument's memory. The schema is all that the rest of PyTorch knows about the write.

print(torch.ops.course.update.default._schema)
assert "!) average, Tensor x" in str(torch.ops.course.update.default._schema)

# %%
# With the write declared, the operator gives the same result under ``torch.compile``.


def step(average: Tensor, x: Tensor) -> None:
    update(average, x, 0.5)


average = torch.zeros(3)
torch.compile(step, backend="aot_eager", fullgraph=True)(average, x)
print(f"compiled {average.tolist()}, expected {(0.5 * x).tolist()}")
assert_close(average, 0.5 * x)

# %%
# The next operator is wrong: it has the same kernel, but does not declare the write. In
# :term:`eager mode`, where each call runs as Python reaches it, the mistake does not show. The
# compiler, though, sees a call that changes nothing and whose result nobody uses, so it deletes the
# call. There is no error and no warning.


# WRONG: the kernel writes to average, but mutates_args is empty.
@torch.library.custom_op("course::undeclared", mutates_args=())
def undeclared(average: Tensor, x: Tensor, rate: float) -> None:
    average.data.add_(rate * (x.data - average.data))


@undeclared.register_fake
def _(average: Tensor, x: Tensor, rate: float) -> None:
    return None


def undeclared_step(average: Tensor, x: Tensor) -> None:
    undeclared(average, x, 0.5)


in_eager, in_compiled = torch.zeros(3), torch.zeros(3)
undeclared_step(in_eager, x)
torch.compile(undeclared_step, backend="aot_eager", fullgraph=True)(in_compiled, x)
print("eager:   ", in_eager.tolist())
print("compiled:", in_compiled.tolist())
assert_close(in_eager, 0.5 * x)
assert not in_compiled.any()

# %% hidden
# Here both operators follow a noisy signal in compiled code. The undeclared one never moves.

signal = 1 + torch.sin(torch.linspace(0, 9, 120)) + 0.3 * torch.randn(120)


def track(write: Callable[[Tensor, Tensor], object]) -> Tensor:
    average, history = torch.zeros(1), []
    for value in signal.split(1):
        write(average, value)
        history.append(average.clone())
    return torch.cat(history)


expected = track(lambda average, x: average.lerp_(x, 0.2))
right = track(compiled(lambda average, x: update(average, x, 0.2)))
wrong = track(compiled(lambda average, x: undeclared(average, x, 0.2)))
assert_close(right, expected)
assert_close(track(lambda average, x: undeclared(average, x, 0.2)), expected)
assert not wrong.any()

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("A declared running average follows a noisy wave; an undeclared one stays at zero")
ax.plot(signal.cpu(), ".", color="0.7", label="values")
ax.plot(right.cpu(), color="tab:blue", lw=3, label="write declared")
ax.plot(wrong.cpu(), color="tab:orange", lw=3, label="not declared")
ax.set(title="A running average under torch.compile", xlabel="step")
fig.legend(loc="outside right center", frameon=False)
plt.show()

# %%
# ``opcheck`` finds this mistake by comparing each argument before and after the call. So give it
# arguments whose values the kernel really changes.

try:
    torch.library.opcheck(undeclared, (torch.zeros(3), torch.ones(3), 0.2))
except Exception as error:
    show(error, ".*Argument .* was mutated")
else:
    raise AssertionError("opcheck missed an undeclared write")

# %%
# What the compiler does with it
# ------------------------------
# The compiler records your program as a :term:`graph`, and then reorders and removes its steps.
# That is safe only if no step changes a tensor that another step reads. So the compiler first
# rewrites the graph to have no mutation at all, which is called :term:`functionalization`. It wraps
# each declared write in a step that returns the new value, and makes later steps read that value.
#
# You have nothing to write for this, but the wrapper's name turns up in graphs and error messages.
# The module below updates one row of a table and then sums the whole table. ``torch.export`` gives
# its graph, and ``run_decompositions({})`` functionalizes the graph.


class UpdateRow(torch.nn.Module):
    def forward(self, table: Tensor, x: Tensor) -> Tensor:
        update(table[1], x, 0.5)
        return table.sum()


program = torch.export.export(UpdateRow(), (torch.zeros(2, 3), torch.ones(3)))
functional = program.run_decompositions({})
for node in functional.graph.nodes:
    if node.op == "call_function":
        print(node.name, "reads", node.all_input_nodes)

# %% hidden
steps = [node for node in functional.graph.nodes if node.op == "call_function"]
assert steps[0].name.startswith("auto_functionalized")
assert steps[-1].all_input_nodes[0].name.startswith("getitem")

for model in (functional.module(), compiled(UpdateRow())):
    table = torch.zeros(2, 3)
    assert model(table, torch.ones(3)) == 1.5
    assert table.tolist() == [[0, 0, 0], [0.5, 0.5, 0.5]]

# %%
# The first step is the wrapper around ``update``. The ``getitem`` step takes the new table from the
# wrapper's results, and the sum reads that new table instead of the original. This need not cost a
# copy: :term:`Inductor`, the compiler's default backend, later turns the wrapper back into a write
# in place. It can get that wrong for a view, which `The finished operator`_ therefore refuses.
#
# The version counter
# -------------------
# Autograd needs to know about writes too. It saves tensors during the forward pass and reads them
# in the :term:`backward` pass, so a write in between would spoil the gradient. To detect that,
# every tensor has a :term:`version counter`, which counts the writes made to it. Autograd notes the
# count when it saves a tensor, and refuses to use the tensor if the count has moved.
#
# ``custom_op`` advances the counter of every argument in ``mutates_args``. The next block
# overwrites a tensor that autograd has saved, and the error is the protection working.

weight, average = torch.ones(3, requires_grad=True), torch.ones(3)
loss = (weight * average).sum()  # Autograd saves average, which is the gradient of weight.
update(average, torch.zeros(3), 0.5)
try:
    loss.backward()
except RuntimeError as error:
    show(error, "one of the variables.*inplace operation")
else:
    raise AssertionError("autograd used an overwritten tensor")

# %%
# If you use only ``custom_op``, that is all you need to know. There are two other ways to define an
# operator, and neither advances the counter: C++, and the lower-level ``torch.library.define``,
# which takes a schema that you write by hand.
#
# The next operator is wrong for that reason. Its schema declares the write and ``opcheck`` passes,
# but autograd computes the gradient from the overwritten values. (A ``Library`` object owns the
# registrations that are made with it. Replacing the object removes them, which lets the block run
# twice. ``"FRAGMENT"`` says that it adds to a namespace that others use too.)

uncounted_library = torch.library.Library("course", "FRAGMENT")
torch.library.define(
    "course::uncounted", "(Tensor(a!) average, Tensor x, float rate) -> ()", lib=uncounted_library
)


@torch.library.register_kernel("course::uncounted", ("cpu", "cuda"), lib=uncounted_library)
def _(average: Tensor, x: Tensor, rate: float) -> None:
    # WRONG: nothing advances the version counter of average.
    average.data.add_(rate * (x.data - average.data))


weight, average = torch.ones(3, requires_grad=True), torch.ones(3)
expected = average.clone()
loss = (weight * average).sum()
torch.ops.course.uncounted(average, torch.zeros(3), 0.5)
loss.backward()
print(f"gradient {weight.grad.tolist()}, expected {expected.tolist()}")
assert weight.grad.tolist() == [0.5, 0.5, 0.5]

# %% hidden
_ = torch.library.opcheck(torch.ops.course.uncounted.default, (torch.zeros(3), torch.ones(3), 0.2))

# %%
# In such an operator, call ``increment_version`` on each tensor that the kernel wrote to.

counted_library = torch.library.Library("course", "FRAGMENT")
torch.library.define(
    "course::counted", "(Tensor(a!) average, Tensor x, float rate) -> ()", lib=counted_library
)


@torch.library.register_kernel("course::counted", ("cpu", "cuda"), lib=counted_library)
def _(average: Tensor, x: Tensor, rate: float) -> None:
    average.data.add_(rate * (x.data - average.data))
    torch.autograd.graph.increment_version(average)


# %%
# Autograd now notices the write, and raises an error instead of returning a wrong gradient.

weight, average = torch.ones(3, requires_grad=True), torch.ones(3)
loss = (weight * average).sum()
torch.ops.course.counted(average, torch.zeros(3), 0.5)
try:
    loss.backward()
except RuntimeError as error:
    show(error, "one of the variables.*inplace operation")
else:
    raise AssertionError("autograd used an overwritten tensor")

# %%
# The in-place and ``out=`` forms
# -------------------------------
# Returning ``None`` is the simplest form, and it is enough for most operators. PyTorch's own
# mutating operators, such as ``x.add_(y)`` and ``torch.add(x, y, out=z)``, also return the tensor
# that they wrote to. If you want yours to do the same, give it one of two *tags*, which are labels
# that tell PyTorch more about an operator. With either tag, PyTorch provides the fake kernel.
#
# ``torch.Tag.inplace`` says that the operator writes to its first argument, writes to no other, and
# returns that first argument. By convention its name ends in an underscore.


@torch.library.custom_op("course::blend_", mutates_args={"average"}, tags=torch.Tag.inplace)
def blend_(average: Tensor, x: Tensor, rate: float) -> Tensor:
    if x.shape != average.shape:
        raise ValueError(f"blend_: expected shape {list(average.shape)}, got {list(x.shape)}")
    average.data.add_(rate * (x.data - average.data))
    return average


average = torch.zeros(3)
result = blend_(average, x, 0.5)
print(f"result {result.tolist()}, expected {(0.5 * x).tolist()}")
print("the result is the argument itself:", result is average)
assert_close(result, 0.5 * x)
assert result is average

# %%
# ``torch.Tag.out`` says that the operator writes to keyword-only arguments, does not read what they
# held before, and returns them.


@torch.library.custom_op("course::blend_out", mutates_args={"out"}, tags=torch.Tag.out)
def blend_out(average: Tensor, x: Tensor, rate: float, *, out: Tensor) -> Tensor:
    if not average.shape == x.shape == out.shape:
        shapes = [list(tensor.shape) for tensor in (average, x, out)]
        raise ValueError(f"blend_out: expected three equal shapes, got {shapes}")
    # Finish reading the inputs before writing, because the caller may pass one of them as out.
    blended = average + rate * (x - average)
    return out.copy_(blended)


out = torch.empty(3)
result = blend_out(torch.zeros(3), x, 0.5, out=out)
print(f"result {result.tolist()}, expected {(0.5 * x).tolist()}")
print("the result is out itself:", result is out)
assert_close(result, 0.5 * x)
assert result is out

# %% hidden


def both(average: Tensor, x: Tensor, out: Tensor) -> Tensor:
    return blend_out(blend_(average, x, 0.5), x, 0.5, out=out)


for function in (both, compiled(both)):
    average, out = torch.zeros(3), torch.empty(3)
    assert_close(function(average, x, out), 0.75 * x)
    assert_close((average, out), (0.5 * x, 0.75 * x))

# %%
# These forms differ from PyTorch's own in one way. In compiled code the result has the right
# values, but it can be a copy of the argument, so a further write to the result is lost. The next
# function is wrong, because it chains a second write onto the result.


def chained(average: Tensor) -> None:
    blend_(average, torch.ones(1), 0.5).add_(1)  # WRONG: add_ may write to a copy.


in_eager, in_compiled = torch.zeros(1), torch.zeros(1)
chained(in_eager)
torch.compile(chained, backend="aot_eager", fullgraph=True)(in_compiled)
print(f"compiled {in_compiled.item()}, expected {in_eager.item()}")
assert in_eager == 1.5 and in_compiled != in_eager

# %%
# Write to the tensor by its own name instead.


def by_name(average: Tensor) -> None:
    blend_(average, torch.ones(1), 0.5)
    average.add_(1)


in_eager, in_compiled = torch.zeros(1), torch.zeros(1)
by_name(in_eager)
torch.compile(by_name, backend="aot_eager", fullgraph=True)(in_compiled)
print(f"compiled {in_compiled.item()}, expected {in_eager.item()}")
assert in_eager == in_compiled == 1.5

# %%
# Aliasing
# --------
# Two tensors are :term:`aliases <alias>` if they share memory, so that a write to one changes the
# other. A :term:`view` such as ``table[1]`` is an alias of ``table``. PyTorch learns about aliases
# only from the schema, just as it learns about writes.
#
# Without one of the two tags, the schema promises that every output is new memory. An output must
# not be an input, a view of an input, or a buffer that the kernel keeps between calls. The usual
# slip is a shortcut for the case with nothing to do. The next operator is wrong in that way, and
# ``custom_op`` notices when the shortcut is taken. The fix is to return ``average.clone()``.


@torch.library.custom_op("course::shortcut", mutates_args=())
def shortcut(average: Tensor, x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return average  # WRONG: the output is one of the inputs.
    return average.lerp(x, rate)


try:
    shortcut(torch.zeros(3), x, 0.0)
except RuntimeError as error:
    show(error, "The output of this custom operator.*?other returns")
else:
    raise AssertionError("an operator returned its input")

# %%
# Neither ``custom_op`` nor ``opcheck`` notices when the input's memory comes back through another
# library. The next operator is wrong because ``np.ascontiguousarray`` copies an array only if it
# has to. To test for a hidden alias, write to the output and see whether the input changes.


@torch.library.custom_op("course::shared", mutates_args=(), device_types="cpu")
def shared(x: Tensor) -> Tensor:
    # WRONG: if x is already contiguous, this returns the memory of x.
    return torch.from_numpy(np.ascontiguousarray(x.detach().numpy()))


ones = torch.ones(3, device="cpu")
shared(ones).zero_()
print(f"input {ones.tolist()}, expected {torch.ones(3).tolist()}")
assert ones.tolist() == [0, 0, 0]

# %% hidden
shared.register_fake(lambda x: x.new_empty(x.shape))
_ = torch.library.opcheck(shared, (torch.randn(3, device="cpu"),))

# %%
# ``np.array`` always copies, so the input now survives a write to the output.


@torch.library.custom_op("course::packed", mutates_args=(), device_types="cpu")
def packed(x: Tensor) -> Tensor:
    return torch.from_numpy(np.array(x.detach().numpy(), order="C"))


ones = torch.ones(3, device="cpu")
packed(ones).zero_()
print(f"input {ones.tolist()}, expected {torch.ones(3).tolist()}")
assert ones.tolist() == [1, 1, 1]

# %%
# A mutating operator has no gradient
# -----------------------------------
# ``register_autograd`` accepts only a :term:`functional operator`, which is one that changes none
# of its arguments. For training, write a second operator that returns a new tensor, and give the
# gradient to that one.

try:
    update.register_autograd(lambda ctx, grad: None)
except RuntimeError as error:
    show(error, "Cannot register autograd formula for non-functional operator")
else:
    raise AssertionError("a mutating operator took a gradient formula")

# %%
# Nothing stops a caller from passing a tensor that needs a gradient, though. The next block is
# wrong because it does so. Autograd carries on as if the write had not happened, and the gradient
# differs from the one that ``lerp_`` gives.

weight = torch.ones(3, requires_grad=True)
(expected,) = torch.autograd.grad(weight.clone().lerp_(x, 0.5).sum(), weight)

average = weight.clone()
update(average, x, 0.5)  # WRONG: average needs a gradient, and update has none.
(gradient,) = torch.autograd.grad(average.sum(), weight)
print(f"gradient {gradient.tolist()}, expected {expected.tolist()}")
assert not torch.allclose(gradient, expected)

# %%
# An operator with ``torch.Tag.out`` refuses such tensors by itself, as PyTorch's own ``out=``
# operators do. An operator that returns ``None`` or has ``torch.Tag.inplace`` does not. So put a
# plain function in front of it that refuses them, and let your users call that function.


def safe_update(average: Tensor, x: Tensor, rate: float) -> None:
    if torch.is_grad_enabled() and (average.requires_grad or x.requires_grad):
        raise RuntimeError("update has no gradient: call it under torch.no_grad()")
    update(average, x, rate)


# %%
# The same mistake now gives an error instead of a wrong gradient.

weight = torch.ones(3, requires_grad=True)
try:
    safe_update(weight.clone(), x, 0.5)
except RuntimeError as error:
    show(error, ".*no gradient.*")
else:
    raise AssertionError("a tensor that needs a gradient was accepted")

# %% hidden


def gradient_through(write: Callable[[Tensor, Tensor, float], object]) -> Tensor:
    weight = torch.ones(3, requires_grad=True)
    average = weight.clone()
    write(average, x, 0.5)
    return torch.autograd.grad(average.sum(), weight)[0]


assert not torch.allclose(gradient_through(blend_), gradient_through(Tensor.lerp_))
try:
    gradient_through(lambda *args: blend_out(*args, out=torch.empty(3)))
except RuntimeError as error:
    assert "automatic differentiation" in str(error)
else:
    raise AssertionError("a tensor that needs a gradient was accepted")

# %% test
# Check it
# --------
# Callers often pass a part of a larger tensor, and a kernel that ignores :term:`strides <stride>`
# then writes to the wrong elements. So test with a view that has gaps, such as one column of a
# table. Compare the whole table with the reference, which also checks the elements that should not
# have changed. Then run ``opcheck``, which checks the declaration. If you will compile your model,
# make the same comparison with the default backend too, over several calls of different sizes.

for operator in (update, blend_):
    table = torch.randn(3, 4)
    expected = table.clone()
    expected[:, 1].lerp_(x, 0.2)

    operator(table[:, 1], x, 0.2)
    torch.testing.assert_close(table, expected)
    print(torch.library.opcheck(operator, (table[:, 1], x, 0.2)))

print(torch.library.opcheck(blend_out, (torch.zeros(3), x, 0.2), {"out": torch.empty(3)}))

# %% finished
# The finished operator
# ---------------------
# The most common mutating operator writes rows into a cache, at positions that an integer tensor
# gives. Only ``cache`` goes in ``mutates_args``, because the kernel just reads ``index`` and
# ``rows``. The kernel checks the range of the indices, because a native kernel would write outside
# the cache without any error. Replace the line with ``index_copy_`` by a call of your own kernel.
#
# The compiler can send a write to a view, such as ``caches[layer]``, :ref:`to the wrong place
# <write-to-a-view>`. Only compiled and exported code runs the :term:`fake kernel`, so that is where
# this operator refuses a view.

import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


@torch.library.custom_op("my_ops::write_cache", mutates_args={"cache"})
def write_cache_operator(cache: Tensor, index: Tensor, rows: Tensor) -> None:
    if cache.dim() == 0 or index.dim() != 1 or rows.shape != (len(index), *cache.shape[1:]):
        shapes = [list(tensor.shape) for tensor in (cache, index, rows)]
        raise ValueError(f"write_cache: expected shapes [n, ...], [k] and [k, ...], got {shapes}")
    if index.dtype != torch.int64:
        raise TypeError(f"write_cache: expected an int64 index, got {index.dtype}")
    if rows.dtype != cache.dtype:
        raise TypeError(f"write_cache: expected rows of {cache.dtype}, got {rows.dtype}")
    if not cache.device == index.device == rows.device:
        devices = [str(tensor.device) for tensor in (cache, index, rows)]
        raise ValueError(f"write_cache: expected one device, got {devices}")
    outside = index[(index < 0) | (index >= len(cache))]
    if len(outside) > 0:
        raise IndexError(f"write_cache: expected indices in [0, {len(cache)}), got {outside[0]}")
    if len(index.unique()) != len(index):  # a parallel kernel could keep either row
        raise IndexError("write_cache: expected no index to come twice")

    # Write to the cache itself. cache.contiguous() may be a copy, and a write to a copy is lost.
    cache.index_copy_(0, index, rows)


@write_cache_operator.register_fake
def _(cache: Tensor, index: Tensor, rows: Tensor) -> None:
    if cache.storage_offset() != 0 or not cache.is_contiguous():
        raise ValueError("write_cache: in compiled code, pass a whole, contiguous tensor")


def write_cache(cache: Tensor, index: Tensor, rows: Tensor) -> None:
    """Set cache[index[i]] to rows[i] for every i. The indices must all be different."""
    if torch.is_grad_enabled() and (cache.requires_grad or rows.requires_grad):
        raise RuntimeError("write_cache has no gradient: call it under torch.no_grad()")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("write_cache has no forward-mode derivative")
    write_cache_operator(cache, index, rows)


cache = torch.zeros(4, 2)
index = torch.tensor([3, 1])
rows = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
expected = cache.index_copy(0, index, rows)

torch.compile(write_cache, backend="aot_eager", fullgraph=True)(cache, index, rows)
print("cache:   ", cache.tolist())
print("expected:", expected.tolist())

# %% hidden
assert_close(cache, torch.zeros(4, 2).index_copy(0, index, rows))

for count in (2, 0):
    table = torch.randn(4, 5)
    expected = table.clone()
    expected[:, 1::2][index[:count]] = rows[:count]
    write_cache(table[:, 1::2], index[:count], rows[:count])
    assert_close(table, expected)
torch.library.opcheck(write_cache_operator, (torch.randn(4, 2), index, rows))

caches = torch.zeros(2, 4, 2)
for step, given in [(lambda t, *rest: write_cache(t[1], *rest), caches), (write_cache, caches[1])]:
    torch.compiler.reset()
    try:
        torch.compile(step, backend="aot_eager", dynamic=True)(given, index, rows)
    except RuntimeError as error:
        assert "a whole, contiguous tensor" in str(error) and not caches.any()
    else:
        raise AssertionError("compiled code accepted a view")

for bad_index, bad_rows, kind in [
    (index + 1, rows, IndexError),
    (index - 2, rows, IndexError),
    (index * 0, rows, IndexError),
    (index[:1], rows, ValueError),
    (index.int(), rows, TypeError),
    (index, rows.double(), TypeError),
    (index, rows.clone().requires_grad_(), RuntimeError),
]:
    table = torch.zeros(4, 2)
    try:
        write_cache(table, bad_index, bad_rows)
    except kind as error:
        assert str(error).startswith("write_cache") and not table.any()
    else:
        raise AssertionError("write_cache accepted a bad argument")

# %%
# Limits
# ------
# * To write to ``caches[layer]`` in compiled code, pass the whole of ``caches`` and the integer
#   ``layer`` to your operator, and index inside the kernel. Or start from a :term:`template`, whose
#   ``register_out_rules`` corrects the compiler: see :doc:`/course/cpp/kv_cache`.
# * A mutating operator cannot have a gradient, so ``write_cache`` is for inference, or for tensors
#   that training does not differentiate.
# * Checking the indices in Python makes the CPU wait for a GPU. A GPU kernel should check each
#   index itself, as it reads it.
#
# Exercise
# --------
# .. exercise:: declared_write
#
# What to read next
# -----------------
# :doc:`/course/python/vmap` makes an operator work on a whole batch of inputs at once.
# :doc:`/course/cpp/factory_and_out` writes an ``out=`` operator in C++.
