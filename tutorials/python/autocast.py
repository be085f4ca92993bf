"""
Autocast
========

In mixed precision, PyTorch picks a dtype for each of its own operators, but it does not know yours.
Write a rule that picks one: always float32, the low precision in use, or the widest of the inputs.

:You will build: ``my_ops::row_norm``, an operator that runs in float32 inside a mixed-precision
    model.
:You need: torch, numpy, matplotlib
:Read first: :doc:`/course/python/autograd`
"""

# %% hidden
import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)

# %%
# What autocast does
# ------------------
# The two *half-precision* dtypes, float16 and bfloat16, take half the memory of float32 and make
# matrix products much faster on a GPU. But they are too coarse for some steps, such as long sums.
# *Mixed precision* means running each step of a model in the dtype that suits it.
#
# :term:`Autocast <autocast>` does that for you. The code inside ``with torch.autocast(...)`` is
# called a *region*. Within a region, PyTorch casts the inputs of certain operators before it calls
# them. For example, a linear layer runs in the region's low precision, although both of its inputs
# are float32.

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"
torch.manual_seed(0)
x = torch.randn(8, 64, device=device)
weight = torch.randn(64, 64, device=device) / 8

print("outside a region:", F.linear(x, weight).dtype)
with torch.autocast(device, torch.bfloat16):
    print("inside a region: ", F.linear(x, weight).dtype)

# %%
# PyTorch keeps lists that say which of its operators get which dtype, and your operator is on none
# of them. It gets whatever dtype the previous step happened to produce, unless you give it an
# autocast :term:`rule`, which casts its inputs. This page writes a rule for each of the three usual
# choices.
#
# ======================================================== ======================
# If your :term:`kernel`                                   Cast its inputs to
# ======================================================== ======================
# Is a sum, a norm or a loss, or lacks half precision      float32
# Is a matrix product or a convolution                     The region's precision
# Is accurate in any dtype, but needs its inputs to match  The widest input
# ======================================================== ======================
#
# Always float32
# --------------
# This is the most common choice, and it takes one line. ``register_autocast`` adds a rule that
# casts the floating-point inputs to one dtype, and then calls the operator with autocast turned
# off. The rule leaves integer tensors, such as indices, and float64 tensors as they are. It does
# not suit an operator that has a keyword-only argument or writes to an argument, as `Limits`_
# shows. For those, write the rule yourself, as in the next section.
#
# The operator below computes the length of each row, and its :term:`reference` is
# ``torch.linalg.vector_norm``. A rule belongs to one device type, so register one for each type
# that you support.


@torch.library.custom_op("course::norm", mutates_args=())
def norm(x: Tensor) -> Tensor:
    lengths = np.sqrt(np.square(x.numpy(force=True)).sum(axis=-1))
    return torch.tensor(lengths, device=x.device).contiguous()


@norm.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1])


norm.register_autocast(device, torch.float32)

with torch.autocast(device, torch.bfloat16):
    hidden = F.linear(x, weight)
    result = norm(hidden)

expected = torch.linalg.vector_norm(hidden.float(), dim=-1)
print(f"norm was given {hidden.dtype} and returned {result.dtype}")
print(f"first length {result[0]:.4f}, expected {expected[0]:.4f}")
assert_close(result, expected)
assert_close(norm(x), torch.linalg.vector_norm(x, dim=-1))

# %%
# The next operator is wrong: it has the same kernel and no rule, so the kernel receives the linear
# layer's low precision. NumPy has no bfloat16, so in a bfloat16 region the mistake raises an error.


# WRONG: this operator has no autocast rule.
@torch.library.custom_op("course::norm_without_rule", mutates_args=())
def norm_without_rule(x: Tensor) -> Tensor:
    with np.errstate(over="ignore"):  # A native kernel would not warn of overflow either.
        lengths = np.sqrt(np.square(x.numpy(force=True)).sum(axis=-1))
    return torch.tensor(lengths, device=x.device).contiguous()


try:
    with torch.autocast(device, torch.bfloat16):
        norm_without_rule(F.linear(x, weight))
except TypeError as error:
    print(f"TypeError: {error}")
else:
    raise AssertionError("NumPy took bfloat16")

# %%
# In a float16 region the same wrong operator fails silently. The block below gives it one very
# small row and one very large row. The inputs and the answers fit in float16, but the squares in
# between do not, so one length becomes zero and the other infinity.

extremes = torch.stack([3e-5 * x[0], 3e3 * x[0]])
with torch.autocast(device, torch.float16):
    without_rule = norm_without_rule(F.linear(extremes, weight))  # WRONG: runs in float16.
    with_rule = norm(F.linear(extremes, weight))

expected = torch.linalg.vector_norm(F.linear(extremes, weight), dim=-1)
print(f"without the rule: {without_rule[0]:.3g} and {without_rule[1]:.3g}")
print(f"with the rule:    {with_rule[0]:.3g} and {with_rule[1]:.3g}")
print(f"expected:         {expected[0]:.3g} and {expected[1]:.3g}")
assert without_rule[0] == 0 and without_rule[1].isinf()

# %% hidden
# The figure shows the sizes in between. A right result lies on the line at 1.

scales = torch.logspace(-4.5, 3.5, 33, device=device)
scaled = scales[:, None] * x[0]
expected = torch.linalg.vector_norm(F.linear(scaled, weight), dim=-1)
with torch.autocast(device, torch.float16):
    without_rule = norm_without_rule(F.linear(scaled, weight))
    with_rule = norm(F.linear(scaled, weight))
assert without_rule[0] == 0 and without_rule[-1].isinf()
assert with_rule.dtype == torch.float32
assert_close(with_rule, expected, rtol=0.01, atol=0)  # The linear layer still ran in float16.

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("With no rule the norm falls to zero for small inputs and overflows for large ones")
sizes, ratios = scales.cpu(), (without_rule / expected).cpu()
ax.semilogx(sizes, (with_rule / expected).cpu(), color="tab:blue", lw=4, label="float32 rule")
ax.semilogx(sizes, ratios, "o--", color="tab:orange", ms=4, label="no rule")
ax.axvspan(sizes[ratios.isinf()][0], sizes[-1], color="tab:orange", alpha=0.2)
middle = np.median(sizes[ratios.isinf()].numpy())
ax.text(middle, 0.5, "no rule:\ninfinity", ha="center", size=12)
ax.set(title="A norm under float16 autocast", xlabel="size of the inputs", ylabel="result / truth")
ax.legend(loc="lower center")
plt.show()

# %%
# The region's precision
# ----------------------
# A matrix product or a convolution gains speed from low precision, so it should run in whichever
# dtype the user chose for the region. ``register_autocast`` cannot do that, because it takes one
# fixed dtype. Instead you write the rule yourself, as a function with the operator's arguments that
# does three things:
#
# 1. It casts the inputs to the region's dtype. Like PyTorch's own rules, it leaves integer and
#    float64 tensors alone, and an optional tensor that is ``None``.
# 2. It turns autocast off. Otherwise the next step would come back to the rule, for ever.
# 3. It calls the operator again, and this time the call reaches the kernel.
#
# The :term:`dispatcher` passes each call through several layers on the way to the kernel, and names
# each layer with a :term:`dispatch key`. You register the rule with ``torch.library.impl``, for the
# key ``AutocastCPU`` or ``AutocastCUDA``. The ``Library`` object below owns that registration, so
# keep the object in a global variable: the rule is removed when the object is deleted.
# ``"FRAGMENT"`` says that the object adds to a :term:`namespace` that others use too. In your own
# rule, repeat the operator's default values, and pass keyword-only arguments on by name.

linear_rules = torch.library.Library("course", "FRAGMENT")
autocast_key = "AutocastCUDA" if device == "cuda" else "AutocastCPU"


@torch.library.custom_op("course::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


@linear.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(dtype)


@torch.library.impl("course::linear", autocast_key, lib=linear_rules)
def _(x: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return linear(cast(x, dtype), cast(weight, dtype))


# %%
# The operator should give the same dtype as its reference, ``F.linear``. It should do so both in
# :term:`eager mode`, where each call runs as Python reaches it, and under ``torch.compile``.


def result_dtypes(operator: Callable, region: torch.dtype, *args: Tensor) -> dict[str, torch.dtype]:
    """Return the dtype of the operator's result in a region, in eager and in compiled code."""
    torch.compiler.reset()  # Forget what earlier calls compiled.
    compiled = torch.compile(lambda *args: operator(*args), backend="aot_eager", fullgraph=True)
    with torch.autocast(device, region):
        return {"eager": operator(*args).dtype, "compiled": compiled(*args).dtype}


for region in (torch.bfloat16, torch.float16):
    with torch.autocast(device, region):
        expected = F.linear(x, weight).dtype
    found = result_dtypes(linear, region, x, weight)
    print(f"{found}, expected {expected}")
    assert found == {"eager": region, "compiled": region}

# %% hidden
for region in (torch.bfloat16, torch.float16):
    for args in [(x, weight), (x.half(), weight), (x.double(), weight.double())]:
        with torch.autocast(device, region):
            assert_close(linear(*args), F.linear(*args))

# %%
# When a kernel is made of PyTorch operations, as this one is, it is tempting to leave the rule out.
# The next operator does so, and is wrong. It appears to work in eager mode, because autocast is
# still on inside the kernel and casts the inputs of ``@``. But the compiler applies autocast while
# it is :term:`tracing`, when the kernel does not run, and later runs the kernel with autocast off.
# So the same model computes in two different dtypes. ``opcheck`` does not notice.


# WRONG: this operator has no autocast rule.
@torch.library.custom_op("course::linear_without_rule", mutates_args=())
def linear_without_rule(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


@linear_without_rule.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


found = result_dtypes(linear_without_rule, torch.bfloat16, x, weight)
print(f"{found}, expected {torch.bfloat16}")
assert found == {"eager": torch.bfloat16, "compiled": torch.float32}

# %% hidden
_ = torch.library.opcheck(linear_without_rule, (x, weight))

# %%
# The next operator is wrong too, because it uses ``register_autocast`` with a low precision. Eager
# and compiled code now agree, but both use the dtype that the rule names, even when the user asked
# for the other one.


@torch.library.custom_op("course::pinned_linear", mutates_args=())
def pinned_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


@pinned_linear.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


pinned_linear.register_autocast(device, torch.bfloat16)  # WRONG: ignores the region's dtype.

found = result_dtypes(pinned_linear, torch.float16, x, weight)
print(f"{found}, expected {torch.float16}")
assert found == {"eager": torch.bfloat16, "compiled": torch.bfloat16}

# %%
# The widest input
# ----------------
# Some kernels are accurate in any dtype, but need all their inputs to have the same one. Under
# autocast the inputs often differ: the output of a linear layer is in half precision, while a
# parameter or a residual connection is still float32.
#
# The rule for such a kernel casts every input to the *widest* of their dtypes, the one that can
# hold all the values. ``torch.promote_types`` finds that dtype. The rest of the rule is the same as
# before. This operator's reference is ``a * b``.

multiply_rules = torch.library.Library("course", "FRAGMENT")


@torch.library.custom_op("course::multiply", mutates_args=())
def multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"multiply: expected one dtype, got {a.dtype} and {b.dtype}")
    return (a * b).contiguous()


@multiply.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(torch.broadcast_shapes(a.shape, b.shape))


@torch.library.impl("course::multiply", autocast_key, lib=multiply_rules)
def _(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    with torch.autocast(device, enabled=False):
        return multiply(a.to(dtype), b.to(dtype))


with torch.autocast(device, torch.bfloat16):
    hidden = F.linear(x, weight)
    for other in (x, hidden):
        result, expected = multiply(hidden, other), hidden * other
        print(f"{hidden.dtype} times {other.dtype}: {result.dtype}, expected {expected.dtype}")
        assert_close(result, expected)

assert set(result_dtypes(multiply, torch.bfloat16, hidden, x).values()) == {torch.float32}

# %%
# The next operator is wrong because it lacks that rule. It works in a float32 model, and fails once
# someone turns autocast on.


# WRONG: this operator has no autocast rule.
@torch.library.custom_op("course::multiply_without_rule", mutates_args=())
def multiply_without_rule(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"multiply: expected one dtype, got {a.dtype} and {b.dtype}")
    return (a * b).contiguous()


try:
    with torch.autocast(device, torch.bfloat16):
        multiply_without_rule(F.linear(x, weight), x)
except TypeError as error:
    print(f"TypeError: {error}")
else:
    raise AssertionError("the kernel took two dtypes")

# %% test
# Check it
# --------
# ``opcheck`` does not turn autocast on, so compare dtypes and values with the reference yourself,
# inside a region, as the blocks above do.
#
# Check the gradient too. A :term:`backward` needs no casts of its own, because the autocast rule
# runs before :term:`autograd` sees the call, and autograd records the rule's casts like any other
# step. So the backward sees the dtype that the kernel saw, and each input gets a gradient in its
# own dtype. This block gives ``norm`` a backward, and then tests it in eager and in compiled code.


def save_for_norm(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def norm_backward(ctx: Any, grad: Tensor) -> Tensor:
    x, lengths = ctx.saved_tensors
    # A row of zeros has length 0. Divide it by 1 instead, so that its gradient is 0 and not NaN.
    return x * (grad / lengths.masked_fill(lengths == 0, 1)).unsqueeze(-1)


norm.register_autograd(norm_backward, setup_context=save_for_norm)


def weight_gradient(function: Callable[[Tensor], Tensor]) -> Tensor:
    parameter = weight.clone().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        loss = function(F.linear(x, parameter)).sum()
    return torch.autograd.grad(loss, parameter)[0]


expected = weight_gradient(lambda hidden: torch.linalg.vector_norm(hidden.float(), dim=-1))
# The gradient has passed through bfloat16, so allow one rounding of its largest element.
rounding = torch.finfo(torch.bfloat16).eps * expected.abs().max().item()

compiled_norm = torch.compile(lambda hidden: norm(hidden), backend="aot_eager", fullgraph=True)
for name, function in [("eager", norm), ("compiled", compiled_norm)]:
    gradient = weight_gradient(function)
    assert gradient.dtype == torch.float32
    torch.testing.assert_close(gradient, expected, rtol=0, atol=rounding)
    print(f"{name}: gradient {gradient[0, 0]:.3f}, expected {expected[0, 0]:.3f}")

# %% finished
# The finished operator
# ---------------------
# Here is the norm with everything in one place: a check of its argument, a :term:`fake kernel`, a
# backward, and the float32 rule for both device types. If your kernel needs one of the other two
# rules, copy that rule in place of the two calls of ``register_autocast``.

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


def check_row_norm(x: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError("row_norm: expected at least one dimension, got none")
    # The autocast rule does not apply outside a region, so half precision can still arrive here.
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"row_norm: expected float32 or float64, got {x.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("row_norm has no forward-mode derivative")


@torch.library.custom_op("my_ops::row_norm", mutates_args=())
def row_norm(x: Tensor) -> Tensor:
    check_row_norm(x)
    lengths = np.sqrt(np.square(x.numpy(force=True)).sum(axis=-1))
    return torch.tensor(lengths, device=x.device).contiguous()


@row_norm.register_fake
def _(x: Tensor) -> Tensor:
    check_row_norm(x)
    return x.new_empty(x.shape[:-1])


def save_for_row_norm(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def row_norm_backward(ctx: Any, grad: Tensor) -> Tensor:
    x, lengths = ctx.saved_tensors
    # A row of zeros has length 0. Divide it by 1 instead, so that its gradient is 0 and not NaN.
    return x * (grad / lengths.masked_fill(lengths == 0, 1)).unsqueeze(-1)


row_norm.register_autograd(row_norm_backward, setup_context=save_for_row_norm)
row_norm.register_autocast("cpu", torch.float32)
row_norm.register_autocast("cuda", torch.float32)

# The squares of these numbers are too large for float16.
rows = torch.tensor([[300.0, 400.0], [500.0, 1200.0]], dtype=torch.float16)
with torch.autocast("cpu", torch.float16):
    result = row_norm(rows)

expected = torch.linalg.vector_norm(rows.float(), dim=-1)
print(f"lengths {result.tolist()} in {result.dtype}, expected {expected.tolist()}")

# %% hidden
with torch.autocast(device, torch.float16):
    assert_close(row_norm(rows.to(device)).cpu(), torch.tensor([500.0, 1300.0]))
    assert row_norm(x.double()).dtype == torch.float64
assert set(result_dtypes(row_norm, torch.bfloat16, x.bfloat16()).values()) == {torch.float32}

awkward = torch.randn(2, 3, 4, device=device).permute(2, 1, 0)
awkward[0, 0] = 0
awkward.requires_grad_()
assert_close(
    torch.autograd.grad(row_norm(awkward).sum(), awkward),
    torch.autograd.grad(torch.linalg.vector_norm(awkward, dim=-1).sum(), awkward),
)
_ = torch.library.opcheck(row_norm, (awkward,))

# %%
# Limits
# ------
# A rule applies only inside a region. A model that was converted with ``model.to(torch.bfloat16)``
# or ``model.half()`` uses no region, so the kernel gets the tensors as they are. That is why the
# finished operator checks its dtype. The earlier ``norm`` does not, and computes in float16 here.

print(norm(x.half()).dtype)
assert norm(x.half()).dtype == torch.float16

# %%
# ``register_autocast`` cannot pass on keyword-only arguments, so the next operator is wrong. Make
# the argument positional, or write the rule yourself as for ``linear`` above.


@torch.library.custom_op("course::scale", mutates_args=())
def scale(x: Tensor, *, factor: float) -> Tensor:
    return x * factor


scale.register_autocast(device, torch.float32)  # WRONG: factor is keyword-only.
try:
    with torch.autocast(device):
        scale(x, factor=2.0)
except AssertionError as error:
    print(f"AssertionError: {error}")
else:
    raise AssertionError("register_autocast passed on a keyword-only argument")

# %%
# Do not use ``register_autocast`` on an operator that writes to an argument, such as a cache. A
# cast makes a copy, so the kernel writes to the copy and the write is lost, as in the wrong block
# below. Write the rule yourself, and cast only the arguments that the kernel reads.


@torch.library.custom_op("course::store", mutates_args={"cache"})
def store(cache: Tensor, values: Tensor) -> None:
    cache.copy_(values)


store.register_autocast(device, torch.float32)  # WRONG: this casts the cache too.

cache = torch.zeros(2, dtype=torch.bfloat16, device=device)
values = torch.ones(2, device=device)
with torch.autocast(device, torch.bfloat16):
    store(cache, values)
print(f"cache {cache.tolist()}, expected {values.tolist()}")
assert not cache.any()

# %%
# What to read next
# -----------------
# :doc:`/course/python/randomness_and_effects` ends the Python part. For a kernel that takes half
# precision and accumulates in float32 by itself, see :doc:`/course/cpp/fast_cpu_kernel`.
