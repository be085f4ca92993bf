"""
Factory and out= operators
==========================

Write an operator that takes no tensor and still finds its backend, and give it an ``out=``
overload that is as safe as PyTorch's own.

:You will build: Code that draws noise from ``mynormal``, the random factory of the
   ``extension_aten`` :term:`template`, under vmap, under the compiler and into an ``out`` tensor.
:You need: torch, matplotlib, extension_aten
:Read first: :doc:`/course/cpp/everything_in_cpp`

The :term:`dispatcher` reads everything from tensor arguments: the backend, and whether
:term:`autograd` or :term:`vmap` is at work. A factory, which is an :term:`operator` that makes a
tensor from none, has no tensor to read. At the end of this page you will have followed ``mynormal``
through each :term:`rule` that this calls for.
"""

# %% hidden
from collections.abc import Callable

from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt

    from extension_aten import ops
except ModuleNotFoundError as error:
    what = "--no-build-isolation ./extension_aten" if error.name == "extension_aten" else error.name
    raise SystemExit(
        f"This page needs {error.name}: run `pip install {what}` in Opwright's source folder."
    ) from error


def assert_raises(call: Callable[[], object], expected: str) -> None:
    try:
        call()
    except RuntimeError as error:
        assert expected in str(error), error
    else:
        raise AssertionError(f"expected an error that says {expected!r}")


def first_sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0].split('. ')[0]}"


# %%
# The reference
# -------------
# ``ops.mynormal(mean, std, size)`` is ``torch.normal(mean, std, size)``. From the same seed it must
# give the very same numbers. The template has no GPU :term:`kernels <kernel>`, so this page runs on
# the CPU.

from collections.abc import Callable

import torch
from torch import Tensor

from extension_aten import ops


def seeded(function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    torch.manual_seed(0)
    return function(*args, **kwargs)


print("mynormal:", seeded(ops.mynormal, 2.0, 3.0, (4,)))
print("expected:", seeded(torch.normal, 2.0, 3.0, (4,)))
assert torch.equal(seeded(ops.mynormal, 2.0, 3.0, (5, 7)), seeded(torch.normal, 2.0, 3.0, (5, 7)))

# %%
# Two schemas
# -----------
# The operator has two :term:`overloads <overload>`, each with a :term:`schema`. A list of
# :term:`SymInt`, unlike ``int[]``, lets the size stay a symbol under the compiler. The first tag
# says that two calls with the same arguments are not the same call.
#
# .. native:: extension_aten/csrc/mynormal.cpp schemas
#
# Why not one schema with an optional ``out``? Because a schema is a promise that holds for every
# call, and the two forms make different promises.
#
# - The factory returns a **new** tensor and writes to nothing. The overload, marked
#   ``Tensor(a!)``, **writes** to an argument and returns that same tensor. With a single schema
#   the compiler would have to treat every call as a write.
# - The factory is **told** its dtype and device. The overload **reads** them from ``out``. With
#   both at once, they could disagree.
# - So only the factory needs help to find its backend, and only the overload needs guards for
#   autograd.
#
# Python still sees one name, and picks the overload that fits the arguments.

for overload in (ops.mynormal.default, ops.mynormal.out):
    print(f"{overload!s:<33} writes to an argument: {overload._schema.is_mutable}")
assert ops.mynormal(0.0, 1.0, (2,), dtype=torch.float64).dtype == torch.float64
assert ops.mynormal(0.0, 1.0, (2,), out=torch.empty(2, dtype=torch.float64)).dtype == torch.float64

# %%
# Finding the backend
# -------------------
# The classic mistake is to register a factory as you would any operator, with a CPU kernel. The
# next block makes that mistake in Python, where ``Library`` mirrors the C++ macros, and its call
# fails.


def naive_normal(
    mean: float, std: float, size: list[int], *, device: torch.device | None = None
) -> Tensor:
    noise = torch.empty(size, device=device)
    return noise if noise.is_meta else noise.normal_(mean, std)


ARGUMENTS = "(float mean, float std, SymInt[] size, *, Device? device=None) -> Tensor"

lost = torch.library.Library("naive", "FRAGMENT")
lost.define("lost_normal" + ARGUMENTS)
# WRONG: with no tensor argument, nothing leads the dispatcher to either of these kernels.
lost.impl("lost_normal", naive_normal, "CPU")
lost.impl("lost_normal", naive_normal, "Meta")

try:
    torch.ops.naive.lost_normal(0.0, 1.0, (3,), device="cpu")
except Exception as error:
    assert isinstance(error, RuntimeError) and "no tensor arguments" in str(error)
    print(first_sentence(error))
else:
    raise AssertionError("a factory found its backend without BackendSelect")

# %%
# To the dispatcher, ``device`` is just another argument. One :term:`dispatch key`,
# ``BackendSelect``, is visited on every call, tensors or not. Its kernel turns ``device`` into a
# key and dispatches again.
#
# .. native:: extension_aten/csrc/mynormal.cpp backend_select
#
# The logic is the same on both backends, so one function serves both. It is still registered for
# each key by name, and never as a catch-all.
#
# .. native:: extension_aten/csrc/mynormal.cpp kernels
#
# .. native:: extension_aten/csrc/mynormal.cpp backends
#
# On the :term:`meta device` it allocates nothing and draws nothing, whatever the size.

state = torch.get_rng_state()
huge = ops.mynormal(0.0, 1.0, (2**25, 2**25), device="meta")
print(f"{huge.nbytes / 2**50:.0f} PiB on {huge.device}")
print(f"the random state is unchanged: {torch.equal(torch.get_rng_state(), state)}")
assert huge.is_meta and torch.equal(torch.get_rng_state(), state)

# %%
# The checks come before the part that differs, so a mistake shows on ``meta`` as it does on the
# CPU. Both of these calls fail, one for its negative ``std`` and one for its negative size.

try:
    ops.mynormal(0.0, -1.0, (3,), device="meta")
except RuntimeError as error:
    assert "std >= 0" in str(error)
    print(first_sentence(error))
else:
    raise AssertionError("a negative std was accepted")

try:
    ops.mynormal(0.0, 1.0, (3, -2), device="meta")
except RuntimeError as error:
    assert "negative size" in str(error)
    print(first_sentence(error))
else:
    raise AssertionError("a negative size was accepted")

assert_raises(lambda: ops.mynormal(0.0, -1.0, (3,), device="cpu"), "std >= 0")
assert_raises(lambda: ops.mynormal(0.0, 1.0, (3, -2), device="cpu"), "negative size")

# %%
# A ``std`` of zero is no mistake, and a generator of your own leaves the global one alone.

print("with a std of zero:", ops.mynormal(1.5, 0.0, (3,)))
assert torch.equal(ops.mynormal(1.5, 0.0, (3,)), torch.full((3,), 1.5))

state = torch.get_rng_state()
first, second = (ops.mynormal(0.0, 1.0, (3,), generator=torch.Generator()) for _ in range(2))
print(f"two new generators give the same numbers: {torch.equal(first, second)}")
print(f"the global random state is unchanged: {torch.equal(torch.get_rng_state(), state)}")
assert torch.equal(first, second) and torch.equal(torch.get_rng_state(), state)

# %%
# Randomness under vmap
# ---------------------
# ``noisy_batch`` asks vmap to add noise to each of eight samples, and by default to draw different
# noise for each. So all eight rows should differ, as they do with ``torch.normal``.


def noisy_batch(normal: Callable[..., Tensor], randomness: str = "different") -> Tensor:
    add_noise = torch.vmap(lambda x: x + normal(0.0, 1.0, x.shape), randomness=randomness)
    return seeded(add_noise, torch.zeros(8, 10))


print(f"torch.normal: {len(noisy_batch(torch.normal).unique(dim=0))} distinct rows")

# %%
# Give the naive operator its missing kernel, and it seems to work, but the next block is still
# wrong. vmap finds no batched argument, so it calls the operator once and every sample gets the
# same noise.


def select_backend(
    mean: float, std: float, size: list[int], *, device: torch.device | None = None
) -> Tensor:
    key = torch.DispatchKey.Meta if device == torch.device("meta") else torch.DispatchKey.CPU
    keys = torch.DispatchKeySet(key)
    return torch.ops.naive.normal.default.redispatch(keys, mean, std, size, device=device)


# WRONG: this random operator has no rule for vmap, and no tag to say that it is random.
library = torch.library.Library("naive", "FRAGMENT")
library.define("normal" + ARGUMENTS)
library.impl("normal", naive_normal, "CPU")
library.impl("normal", naive_normal, "Meta")
library.impl("normal", select_backend, "BackendSelect")

naive = noisy_batch(torch.ops.naive.normal)
print(f"naive: {len(naive.unique(dim=0))} distinct row, expected {len(naive)}")
assert (naive == naive[0]).all(), "a factory with no rule no longer repeats its draw"

# %% hidden
ours = noisy_batch(ops.mynormal)
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
fig.set_label("With no vmap rule every row of noise is the same; with the rule all rows differ")
for ax, noise, title in zip(axes, (naive, ours), ("No rule: one draw", "mynormal"), strict=True):
    ax.imshow(noise, cmap="RdBu", vmin=-2.5, vmax=2.5, aspect="auto")
    ax.set(xticks=[], yticks=[])
    ax.set_title(title, fontsize=14)
axes[0].set_ylabel("samples", fontsize=12)
fig.supxlabel('vmap(add_noise, randomness="different")', family="monospace")
plt.show()

# %%
# The rule goes on ``FuncTorchVmapMode``, a key that is visited inside every vmap.
#
# .. native:: extension_aten/csrc/mynormal.cpp vmap

for randomness in ("same", "different"):
    ours, expected = noisy_batch(ops.mynormal, randomness), noisy_batch(torch.normal, randomness)
    distinct, expected_distinct = len(ours.unique(dim=0)), len(expected.unique(dim=0))
    print(f"{randomness=}: distinct rows {distinct}, expected {expected_distinct}")
    assert_close(ours, expected)

# %%
# With vmap's own default, ``randomness="error"``, the call fails, as it should.

try:
    noisy_batch(ops.mynormal, "error")
except RuntimeError as error:
    assert "is random" in str(error)
    print(first_sentence(error))
else:
    raise AssertionError("vmap accepted a random operator")

# %%
# Randomness under the compiler
# -----------------------------
# When it compiles for training, PyTorch merges calls that look the same. ``mynormal`` has the tag,
# so its two draws stay two, at every size, in one :term:`graph`. (Before torch 2.14 the tag alone
# does not prevent the merge. The end of :source:`extension_aten/csrc/mynormal.cpp` shows what
# does.)


def two_draws(normal: Callable[..., Tensor], x: Tensor) -> Tensor:
    return x * normal(0.0, 1.0, x.shape) - x * normal(0.0, 1.0, x.shape)


compiled = torch.compile(two_draws, backend="aot_eager", fullgraph=True, dynamic=True)
x = torch.ones(4, requires_grad=True)
apart, expected = seeded(compiled, ops.mynormal, x), seeded(two_draws, torch.normal, x)
print("tagged:  ", apart.detach())
print("expected:", expected.detach())
assert_close(apart, expected)

# %% hidden
with torch.compiler.set_stance("fail_on_recompile"):
    assert compiled(ops.mynormal, torch.ones(9, requires_grad=True)).all()

# %%
# The naive operator has no tag, so its two draws become one, and the next result is wrong.

merged = seeded(compiled, torch.ops.naive.normal, x)  # WRONG: both draws are the same tensor
print("no tag:", merged.detach())
assert not merged.any(), "an untagged random operator is no longer merged"

# %%
# The out= overload
# -----------------
# The overload resizes ``out``, fills it, and returns that very tensor.

out = torch.empty(0)
returned = seeded(ops.mynormal, 0.0, 1.0, (2, 3), out=out)
print(f"shape {tuple(out.shape)}; the result is out itself: {returned is out}")
assert returned is out
assert_close(out, seeded(torch.normal, 0.0, 1.0, (2, 3)))

# %%
# The ``(a!)`` in the schema declares the write, but guards nothing. PyTorch generates two more
# kernels for each of its own ``out=`` operators, and you have to write them yourself.
#
# .. native:: extension_aten/csrc/mynormal.cpp out_autograd
#
# With them, overwriting a tensor that autograd needs is an error and not a wrong gradient. The next
# two blocks fail for that reason. The first writes to a tensor that requires a gradient.

try:
    ops.mynormal(0.0, 1.0, (2, 3), out=torch.ones(2, 3, requires_grad=True))
except RuntimeError as error:
    assert "requires grad" in str(error)
    print(first_sentence(error))
else:
    raise AssertionError("out= overwrote a tensor that requires grad")

# %%
# The second writes to a tensor that was saved for the :term:`backward`, which the tensor's
# :term:`version counter` gives away.

weight, saved = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
loss = (weight * saved).sum()
ops.mynormal(0.0, 1.0, (2, 3), out=saved)  # WRONG: the backward still needs the old values
try:
    loss.backward()
except RuntimeError as error:
    assert "modified by an inplace operation" in str(error)
    print(first_sentence(error))
else:
    raise AssertionError("autograd did not notice the write")

# %%
# Here the two schemas meet. The compiler removes writes from its graph, which is called
# :term:`functionalization`, and the factory is exactly the overload without its write.
#
# .. native:: extension_aten/csrc/mynormal.cpp out_functionalize


class FillRow(torch.nn.Module):
    def forward(self, table: Tensor) -> Tensor:
        return ops.mynormal(0.0, 1.0, table[1].shape, out=table[1]).sum()


table, expected = torch.zeros(3, 4), torch.zeros(3, 4)
seeded(torch.compile(FillRow(), backend="aot_eager", fullgraph=True), table)
seeded(torch.normal, 0.0, 1.0, (4,), out=expected[1])
print("row 1:   ", table[1])
print("expected:", expected[1])
assert_close(table, expected)

graph = torch.export.export(FillRow(), (table,)).run_decompositions().graph
calls = [node.target for node in graph.nodes if "mynormal" in str(node.target)]
print("the graph calls", *calls)
assert len(calls) == 1 and not calls[0]._schema.is_mutable

# %% finished
# The finished operator
# ---------------------
# Both overloads and all their rules are in :source:`extension_aten/csrc/mynormal.cpp`. This block
# draws the same noise in four ways: from the factory, into an ``out`` tensor, under vmap and under
# the compiler.

import torch
from torch import Tensor

from extension_aten import ops


def add_noise(x: Tensor) -> Tensor:
    # A factory has no tensor to read, so pass the dtype and the device yourself.
    return x + ops.mynormal(0.0, 1.0, x.shape, dtype=x.dtype, device=x.device)


ways = {
    "expected": lambda x: torch.normal(0.0, 1.0, x.shape),
    "factory": add_noise,
    "out=": lambda x: ops.mynormal(0.0, 1.0, x.shape, out=x),
    "vmap": torch.vmap(add_noise, randomness="different"),
    "compiled": torch.compile(add_noise, backend="aot_eager", fullgraph=True),
}
draws = {}
for name, way in ways.items():
    torch.manual_seed(0)
    draws[name] = way(torch.zeros(4))
    print(f"{name:8} {draws[name]}")

# %% hidden
for draw in draws.values():
    assert_close(draw, draws["expected"])

# %% hidden
# Limits
# ------
# - As with ``torch.normal``, ``out=`` is refused inside vmap, and under ``torch.compile`` an
#   ``out`` that needs resizing causes a :term:`graph break`.
# - ``torch.set_default_device`` reaches only a fixed list of PyTorch's own factories. Pass
#   ``device`` yourself.
# - Another backend needs its own ``TORCH_LIBRARY_IMPL`` block. Without one, it is an error.

assert_raises(
    lambda: torch.vmap(lambda x: ops.mynormal(0.0, 1.0, (4,), out=x))(table), "inside vmap"
)
with torch.device("meta"):
    assert ops.mynormal(0.0, 1.0, (3,)).is_cpu

# %%
# What to read next
# -----------------
# For the same ideas in Python, read :doc:`/course/python/randomness_and_effects` and
# :doc:`/course/python/mutation`. The course goes on with
# :doc:`/course/triton/first_triton_operator`.
