"""
Factory and out= operators
==========================

Write an operator that takes no tensor and still finds its backend, and give it an ``out=``
overload that is as safe as PyTorch's own.

The dispatcher reads everything from tensor arguments: the backend, and whether autograd or vmap is
at work. A factory has none to read. At the end of this page you will have followed ``mynormal``,
the random factory of the ``extension_aten`` template, through each rule that this calls for. Read
:doc:`/course/cpp/everything_in_cpp` first.
"""

import textwrap
from collections.abc import Callable

import torch
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt

    from extension_aten import ops
except ModuleNotFoundError as error:
    what = "--no-build-isolation ./extension_aten" if error.name == "extension_aten" else error.name
    raise SystemExit(
        f"This page needs {error.name}: run `pip install {what}` in the Opwright checkout."
    ) from error

# %%
# The reference
# -------------
# ``ops.mynormal(mean, std, size)`` is ``torch.normal(mean, std, size)``. From the same seed it must
# give the very same numbers. The template has no GPU kernels, so this page runs on the CPU.


def seeded(function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    torch.manual_seed(0)
    return function(*args, **kwargs)


def show_error(call: Callable[[], object], expected: str) -> None:
    """Print the first sentence of the error that `call` must raise."""
    try:
        call()
    except RuntimeError as error:
        assert expected in str(error), error
        print(textwrap.fill(str(error).splitlines()[0].split(". ")[0], 88))
    else:
        raise AssertionError(f"expected an error that says {expected!r}")


assert torch.equal(seeded(ops.mynormal, 2.0, 3.0, (5, 7)), seeded(torch.normal, 2.0, 3.0, (5, 7)))

# %%
# Two schemas
# -----------
# ``SymInt[]``, unlike ``int[]``, lets the size stay a symbol under the compiler. The first tag says
# that two calls with the same arguments are not the same call.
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
# The classic mistake is to register a factory as you would any operator, with a CPU kernel. Make it
# here in Python, where ``Library`` mirrors the C++ macros.

library = torch.library.Library("naive", "DEF")
library.define("normal(float mean, float std, SymInt[] size, *, Device? device=None) -> Tensor")


def naive_normal(
    mean: float, std: float, size: list[int], *, device: torch.device | None = None
) -> Tensor:
    noise = torch.empty(size, device=device)
    return noise if noise.is_meta else noise.normal_(mean, std)


library.impl("normal", naive_normal, "CPU")
library.impl("normal", naive_normal, "Meta")
show_error(lambda: torch.ops.naive.normal(0.0, 1.0, (3,), device="cpu"), "no tensor arguments")

# %%
# To the dispatcher, ``device`` is just another argument. One key, ``BackendSelect``, is visited on
# every call, tensors or not. Its kernel turns ``device`` into a key and dispatches again.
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
# On ``meta`` it allocates nothing and draws nothing, whatever the size.

state = torch.get_rng_state()
huge = ops.mynormal(0.0, 1.0, (2**25, 2**25), device="meta")
print(f"{huge.nbytes / 2**50:.0f} PiB on {huge.device}")
assert huge.is_meta and torch.equal(torch.get_rng_state(), state)

# %%
# The checks come before the part that differs, so a mistake shows on ``meta`` too. A ``std`` of
# zero is no mistake, and a generator of your own leaves the global one alone.

for device in ("cpu", "meta"):
    show_error(lambda d=device: ops.mynormal(0.0, -1.0, (3,), device=d), "std >= 0")
    show_error(lambda d=device: ops.mynormal(0.0, 1.0, (3, -2), device=d), "negative size")

first, second = (ops.mynormal(0.0, 1.0, (3,), generator=torch.Generator()) for _ in range(2))
assert torch.equal(first, second) and torch.equal(torch.get_rng_state(), state)
assert torch.equal(ops.mynormal(1.5, 0.0, (3,)), torch.full((3,), 1.5))

# %%
# Randomness under vmap
# ---------------------
# Give the naive operator its missing kernel, and it seems to work. But vmap finds no batched
# argument, so it calls the operator once and every sample gets the same noise.


def select_backend(
    mean: float, std: float, size: list[int], *, device: torch.device | None = None
) -> Tensor:
    key = torch.DispatchKey.Meta if device == torch.device("meta") else torch.DispatchKey.CPU
    keys = torch.DispatchKeySet(key)
    return torch.ops.naive.normal.default.redispatch(keys, mean, std, size, device=device)


library.impl("normal", select_backend, "BackendSelect")


def noisy_batch(normal: Callable[..., Tensor], randomness: str = "different") -> Tensor:
    add_noise = torch.vmap(lambda x: x + normal(0.0, 1.0, x.shape), randomness=randomness)
    return seeded(add_noise, torch.zeros(8, 10))


naive, ours = noisy_batch(torch.ops.naive.normal), noisy_batch(ops.mynormal)
assert (naive == naive[0]).all(), "a factory with no rule no longer repeats its draw"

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
    assert_close(noisy_batch(ops.mynormal, randomness), noisy_batch(torch.normal, randomness))
show_error(lambda: noisy_batch(ops.mynormal, "error"), "is random")

# %%
# Randomness under the compiler
# -----------------------------
# When it compiles for training, PyTorch merges calls that look the same. The naive operator has no
# tag, so its two draws become one. Ours stay two, at every size, in one graph. (Before torch 2.14
# the tag alone does not prevent this. The end of ``mynormal.cpp`` shows what does.)


def two_draws(normal: Callable[..., Tensor], x: Tensor) -> Tensor:
    return x * normal(0.0, 1.0, x.shape) - x * normal(0.0, 1.0, x.shape)


compiled = torch.compile(two_draws, backend="aot_eager", fullgraph=True, dynamic=True)
x = torch.ones(4, requires_grad=True)
merged, apart = seeded(compiled, torch.ops.naive.normal, x), seeded(compiled, ops.mynormal, x)
print("no tag:", merged.detach())
print("tagged:", apart.detach())
assert not merged.any(), "an untagged random operator is no longer merged"
assert_close(apart, seeded(two_draws, torch.normal, x))

with torch.compiler.set_stance("fail_on_recompile"):
    assert compiled(ops.mynormal, torch.ones(9, requires_grad=True)).all()

# %%
# The out= overload
# -----------------
# It resizes ``out``, fills it, and returns that very tensor.

out = torch.empty(0)
assert seeded(ops.mynormal, 0.0, 1.0, (2, 3), out=out) is out
assert_close(out, seeded(torch.normal, 0.0, 1.0, (2, 3)))

# %%
# The ``(a!)`` in the schema declares the write, but guards nothing. PyTorch generates two more
# kernels for each of its own ``out=`` operators, and you have to write them yourself.
#
# .. native:: extension_aten/csrc/mynormal.cpp out_autograd
#
# With them, overwriting a tensor that autograd needs is an error and not a wrong gradient.

weight = torch.ones(2, 3, requires_grad=True)
show_error(lambda: ops.mynormal(0.0, 1.0, (2, 3), out=weight), "requires grad")

loss = (weight * out).sum()  # saves `out` for the backward
ops.mynormal(0.0, 1.0, (2, 3), out=out)
show_error(loss.backward, "modified by an inplace operation")

# %%
# Here the two schemas meet. The compiler removes writes from its graph, and the factory is exactly
# the overload without its write.
#
# .. native:: extension_aten/csrc/mynormal.cpp out_functionalize


class FillRow(torch.nn.Module):
    def forward(self, table: Tensor) -> Tensor:
        return ops.mynormal(0.0, 1.0, table[1].shape, out=table[1]).sum()


table, expected = torch.zeros(3, 4), torch.zeros(3, 4)
seeded(torch.compile(FillRow(), backend="aot_eager", fullgraph=True), table)
seeded(torch.normal, 0.0, 1.0, (4,), out=expected[1])
assert_close(table, expected)

graph = torch.export.export(FillRow(), (table,)).run_decompositions().graph
calls = [node.target for node in graph.nodes if "mynormal" in str(node.target)]
print("the graph calls", *calls)
assert len(calls) == 1 and not calls[0]._schema.is_mutable

# %%
# Limits
# ------
# - As with ``torch.normal``, ``out=`` is refused inside vmap, and under ``torch.compile`` an
#   ``out`` that needs resizing breaks the graph.
# - ``torch.set_default_device`` reaches only a fixed list of PyTorch's own factories. Pass
#   ``device`` yourself.
# - Another backend needs its own ``TORCH_LIBRARY_IMPL`` block. Without one, it is an error.

show_error(lambda: torch.vmap(lambda x: ops.mynormal(0.0, 1.0, (4,), out=x))(table), "inside vmap")
with torch.device("meta"):
    assert ops.mynormal(0.0, 1.0, (3,)).is_cpu

# %%
# For the same ideas in Python, read :doc:`/course/python/randomness_and_effects` and
# :doc:`/course/python/mutation`. The course goes on with
# :doc:`/course/triton/first_triton_operator`.
