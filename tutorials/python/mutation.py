"""
Mutation and aliasing
=====================

An operator that writes to a tensor must say so. Declare it, see what the compiler and autograd do
with the declaration, and see what happens without it.

PyTorch knows only what the schema says about which tensors a kernel changes and which share
memory. At the end of this page you will have a running-average update in three forms (returning
nothing, in place and ``out=``), and will know where they still differ from PyTorch's own.
"""

import re
import textwrap
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
# Some releases warn about their own use of a deprecated class when they export.
warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)


def show(error: Exception, pattern: str) -> None:
    """Print the part of an error message that matters."""
    print(textwrap.fill(re.search(pattern, str(error))[0], 88))


# %%
# The reference and the kernel
# ----------------------------
# The operator moves a running average part of the way towards a new value, as
# ``average.lerp_(x, rate)`` does. The kernel writes through ``.data``, which hides the write from
# autograd just as a write through a C++ pointer is hidden.


def kernel(average: Tensor, x: Tensor, rate: float) -> None:
    if x.shape != average.shape:
        raise ValueError(f"update: expected shape {list(average.shape)}, got {list(x.shape)}")
    average.data.add_(rate * (x.data - average.data))


# %%
# Declare the write
# -----------------
# ``mutates_args`` names the arguments that the kernel writes to. In the schema they get a ``!``.
# An operator that mutates and returns nothing needs no fake kernel.

update = torch.library.custom_op("course::update", kernel, mutates_args={"average"})
print(torch.library.infer_schema(kernel, mutates_args={"average"}))

# %%
# Leave the name out and eager mode works as before. The compiler, though, now sees a call that
# changes nothing and whose result nobody uses, and deletes it.

undeclared = torch.library.custom_op("course::undeclared", kernel, mutates_args=())
undeclared.register_fake(lambda average, x, rate: None)

signal = 1 + torch.sin(torch.linspace(0, 9, 120)) + 0.3 * torch.randn(120)


def track(step: Callable[[Tensor, Tensor], object]) -> Tensor:
    average, history = torch.zeros(1), []
    for x in signal.split(1):
        step(average, x)
        history.append(average.clone())
    return torch.cat(history)


def compiled(function: Callable) -> Callable:
    return torch.compile(function, backend="aot_eager", fullgraph=True)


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
# ``opcheck`` catches this one, provided that the sample's values really change.

try:
    torch.library.opcheck(undeclared, (torch.zeros(3), torch.ones(3), 0.2))
except Exception as error:
    show(error, "Argument .* was mutated")
else:
    raise AssertionError("opcheck missed an undeclared write")

# %%
# What the compiler does with it
# ------------------------------
# The compiler works on graphs in which nothing is mutated. *Functionalization* gets there by
# wrapping a declared write in a node that returns the new value, and by making later steps read
# that value. Here the write goes to one row, and the sum over the whole table reads the new table.
# Inductor later turns the node back into a write in place where that is safe.


class UpdateRow(torch.nn.Module):
    def forward(self, table: Tensor, x: Tensor) -> Tensor:
        update(table[1], x, 0.5)
        return table.sum()


program = torch.export.export(UpdateRow(), (torch.zeros(2, 3), torch.ones(3)))
functional = program.run_decompositions({})
steps = [node for node in functional.graph.nodes if node.op == "call_function"]
for node in steps:
    print(f"{node.name}({', '.join(source.name for source in node.all_input_nodes)})")
assert steps[0].name.startswith("auto_functionalized")

for model in (functional.module(), compiled(UpdateRow())):
    table = torch.zeros(2, 3)
    assert model(table, torch.ones(3)) == 1.5
    assert table.tolist() == [[0, 0, 0], [0.5, 0.5, 0.5]]

# %%
# The version counter
# -------------------
# Every tensor counts the writes made to it. Autograd notes the count when it saves a tensor, and
# refuses to use the tensor if the count has moved. ``custom_op`` advances the counter for you.


def gradient_after(write: Callable[[Tensor, Tensor, float], None]) -> Tensor:
    weight, average = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * average).sum()  # Saves average, which is the gradient: all ones.
    write(average, torch.zeros(3), 0.5)
    return torch.autograd.grad(loss, weight)[0]


try:
    gradient_after(update)
except RuntimeError as error:
    show(error, "one of the variables.*inplace operation")
else:
    raise AssertionError("autograd used an overwritten tensor")

# %%
# The lower-level ``torch.library.define`` does not, and neither does an operator defined in C++.
# The schema is right and ``opcheck`` passes, but the gradient comes from the overwritten values.

schema = "(Tensor(a!) average, Tensor x, float rate) -> ()"
torch.library.define("course::uncounted", schema)
torch.library.register_kernel("course::uncounted", ("cpu", "cuda"), kernel)
uncounted = torch.ops.course.uncounted.default

torch.library.opcheck(uncounted, (torch.zeros(3), torch.ones(3), 0.2))
print("should be all ones:", gradient_after(uncounted))
assert gradient_after(uncounted).tolist() == [0.5, 0.5, 0.5]

# %%
# There, advance the counter yourself.

torch.library.define("course::counted", schema)


@torch.library.register_kernel("course::counted", ("cpu", "cuda"))
def _(average: Tensor, x: Tensor, rate: float) -> None:
    kernel(average, x, rate)
    torch.autograd.graph.increment_version(average)


try:
    gradient_after(torch.ops.course.counted)
except RuntimeError as error:
    show(error, "one of the variables.*inplace operation")
else:
    raise AssertionError("autograd used an overwritten tensor")

# %%
# The in-place and ``out=`` forms
# -------------------------------
# PyTorch's own mutating operators return the tensor that they wrote to. Two tags let yours do the
# same, and both provide the fake kernel.
#
# * ``Tag.inplace``: the operator writes to its first argument, and to no other, and returns it.
# * ``Tag.out``: it writes to keyword-only arguments, without reading them, and returns them.


@torch.library.custom_op("course::blend_", mutates_args={"average"}, tags=torch.Tag.inplace)
def blend_(average: Tensor, x: Tensor, rate: float) -> Tensor:
    kernel(average, x, rate)
    return average


@torch.library.custom_op("course::blend_out", mutates_args={"out"}, tags=torch.Tag.out)
def blend_out(average: Tensor, x: Tensor, rate: float, *, out: Tensor) -> Tensor:
    if out.shape != average.shape:
        raise ValueError(f"blend: expected out of {list(average.shape)}, got {list(out.shape)}")
    result = average.clone()  # The caller may pass an input as out.
    kernel(result, x, rate)
    return out.copy_(result)


def both(average: Tensor, x: Tensor, out: Tensor) -> Tensor:
    return blend_out(blend_(average, x, 0.5), x, 0.5, out=out)


x = torch.randn(3)
for function in (both, compiled(both)):
    average, out = torch.zeros(3), torch.empty(3)
    assert_close(function(average, x, out), 0.75 * x)
    assert_close((average, out), (0.5 * x, 0.75 * x))
assert blend_(average, x, 0.5) is average and blend_out(average, x, 0.5, out=out) is out

# %%
# In eager mode the result is the very tensor that you passed. In compiled code it has the right
# values but can be a copy, so a further write to the result is lost. Write to the tensor by its
# own name instead of chaining.


def chained(average: Tensor) -> None:
    blend_(average, torch.ones(1), 0.5).add_(1)


def by_name(average: Tensor) -> None:
    blend_(average, torch.ones(1), 0.5)
    average.add_(1)


results = {"eager": torch.zeros(1), "chained": torch.zeros(1), "by name": torch.zeros(1)}
chained(results["eager"])
compiled(chained)(results["chained"])
compiled(by_name)(results["by name"])
print({name: average.item() for name, average in results.items()})
assert results["eager"] == results["by name"] != results["chained"]

# %%
# Aliasing
# --------
# Without one of those tags, an output must be new memory: not an input, not a view of one, and not
# a buffer that the kernel keeps. The usual slip is a shortcut for the case with nothing to do.
# ``custom_op`` notices it.


@torch.library.custom_op("course::shortcut", mutates_args=())
def shortcut(average: Tensor, x: Tensor, rate: float) -> Tensor:
    return average if rate == 0 else average.lerp(x, rate)


try:
    shortcut(torch.zeros(3), x, 0.0)
except RuntimeError as error:
    show(error, "The output of this custom operator.*?other returns")
else:
    raise AssertionError("an operator returned its input")

# %%
# It does not notice when the memory comes back through another library, and nor does ``opcheck``.
# ``np.ascontiguousarray`` copies only if it has to. Test by writing to the output.


@torch.library.custom_op("course::packed", mutates_args=(), device_types="cpu")
def packed(x: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(x.detach().numpy()))


packed.register_fake(lambda x: x.new_empty(x.shape))


def input_after_clearing_output() -> list[float]:
    x = torch.ones(3, device="cpu")
    packed(x).zero_()
    return x.tolist()


torch.library.opcheck(packed, (x.cpu(),))
print("shared:", input_after_clearing_output())
assert input_after_clearing_output() == [0, 0, 0]


@packed.register_kernel("cpu")
def _(x: Tensor) -> Tensor:
    return torch.from_numpy(np.array(x.detach().numpy(), order="C"))  # Always a copy.


print("copied:", input_after_clearing_output())
assert input_after_clearing_output() == [1, 1, 1]

# %%
# Check it
# --------
# Write to a view with gaps, and check the elements that should not have changed as well.

for operator in (update, blend_):
    table = torch.randn(3, 4)
    expected = table.clone()
    expected[:, 1].lerp_(x, 0.2)
    operator(table[:, 1], x, 0.2)
    assert_close(table, expected)
    torch.library.opcheck(operator, (table[:, 1], x, 0.2))
torch.library.opcheck(blend_out, (torch.zeros(3), x, 0.2), {"out": torch.empty(3)})

# %%
# Limits
# ------
# A mutating operator cannot have a gradient: ``register_autograd`` refuses it. Worse, nothing stops
# you from calling one on a tensor that needs a gradient. Autograd then carries on as if the write
# had not happened.

try:
    update.register_autograd(lambda ctx, grad: None)
except RuntimeError as error:
    show(error, "Cannot register autograd formula for non-functional operator")
else:
    raise AssertionError("a mutating operator took a gradient formula")


def gradient_through(write: Callable[[Tensor, Tensor, float], object]) -> Tensor:
    weight = torch.ones(3, requires_grad=True)
    average = weight.clone()
    write(average, x, 0.5)
    return torch.autograd.grad(average.sum(), weight)[0]


print("lerp_: ", gradient_through(Tensor.lerp_))
print("update:", gradient_through(update))
for operator in (update, blend_):
    assert not torch.allclose(gradient_through(operator), gradient_through(Tensor.lerp_))

# %%
# ``Tag.out`` refuses such tensors, as built-in ``out=`` operators do. For the other two forms,
# refuse them in the function that your users call.


def safe_update(average: Tensor, x: Tensor, rate: float) -> None:
    if torch.is_grad_enabled() and (average.requires_grad or x.requires_grad):
        raise RuntimeError("update has no gradient: call it under torch.no_grad()")
    update(average, x, rate)


for write in (safe_update, lambda *args: blend_out(*args, out=torch.empty(3))):
    try:
        gradient_through(write)
    except RuntimeError as error:
        show(error, ".*(no gradient|automatic differentiation).*")
    else:
        raise AssertionError("a tensor that needs a gradient was accepted")

# %%
# For training, write an operator that returns a new tensor, and give that one the gradient.
#
# What to read next
# -----------------
# :doc:`/course/python/vmap` batches an operator. :doc:`/course/cpp/factory_and_out` writes an
# ``out=`` operator in C++.
