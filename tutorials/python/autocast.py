"""
Autocast
========

Mixed precision picks a dtype for each operator from a list, and yours is not on it. Choose its
policy: always float32, the region's low precision, or the widest of its inputs.

Inside ``torch.autocast`` an operator with no rule gets whatever dtype the previous step made. At
the end of this page you will have one operator for each policy, giving the same dtype in eager and
in compiled code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# %%
# Always float32
# --------------
# This is the policy for sums, norms and losses, and for any kernel with no half-precision version.
# The operator is the length of each row; its reference is ``torch.linalg.vector_norm``.


@torch.library.custom_op("course::norm", mutates_args=())
def norm(x: Tensor) -> Tensor:
    with np.errstate(over="ignore"):  # A native kernel would not warn either.
        values = np.sqrt(np.square(x.numpy(force=True)).sum(axis=-1))
    return x.new_empty(x.shape[:-1]).copy_(torch.as_tensor(values))


@norm.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1])


def save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def norm_backward(ctx: Any, grad: Tensor) -> Tensor:
    x, output = ctx.saved_tensors
    return x * (grad / output)[..., None]


norm.register_autograd(norm_backward, setup_context=save)

x = torch.randn(8, 64, device=device)
weight = torch.randn(64, 64, device=device) / 8
assert_close(norm(x), torch.linalg.vector_norm(x, dim=-1))

# %%
# Put it after a linear layer under autocast, and it receives that layer's low precision. NumPy has
# no bfloat16, so there the failure is loud.

try:
    with torch.autocast(device, torch.bfloat16):
        norm(F.linear(x, weight))
except TypeError as error:
    print(error)
else:
    raise AssertionError("NumPy took bfloat16")

# %%
# In float16 it is silent. The inputs and the answers below all fit in float16, but the squares in
# between do not.

scales = torch.logspace(-4.5, 3.5, 33, device=device)
rows = scales[:, None] * x[0]
expected = torch.linalg.vector_norm(F.linear(rows, weight), dim=-1)

with torch.autocast(device, torch.float16):
    without_rule = norm(F.linear(rows, weight))
print(f"no rule: from {without_rule[0]:.3g} to {without_rule[-1]:.3g}")
print(f"float32: from {expected[0]:.3g} to {expected[-1]:.3g}")
assert without_rule[0] == 0 and without_rule[-1].isinf()

# %%
# ``register_autocast`` casts the floating-point inputs to one dtype, then calls the operator with
# autocast off. A rule belongs to one device type, so register one for each type that you support.

norm.register_autocast(device, torch.float32)

with torch.autocast(device, torch.float16):
    with_rule = norm(F.linear(rows, weight))
assert with_rule.dtype == torch.float32
assert_close(with_rule, expected, rtol=0.01, atol=0)  # The linear layer still ran in float16.

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("With no rule the norm falls to zero for small inputs and overflows for large ones")
sizes, ratios = scales.cpu(), (without_rule / expected).cpu()
ax.semilogx(sizes, (with_rule / expected).cpu(), color="tab:blue", lw=4, label="float32 rule")
ax.semilogx(sizes, ratios, "o--", color="tab:orange", ms=4, label="no rule")
ax.axvspan(sizes[ratios.isinf()][0], sizes[-1], color="tab:orange", alpha=0.2)
ax.text(sizes[ratios.isinf()].log().mean().exp(), 0.5, "no rule:\ninfinity", ha="center", size=12)
ax.set(title="A norm under float16 autocast", xlabel="size of the inputs", ylabel="result / truth")
ax.legend(loc="lower center")
plt.show()

# %%
# The region's precision
# ----------------------
# This is the policy for matrix products and convolutions, where low precision buys speed. The
# reference is ``F.linear``. This kernel is made of PyTorch operations, which leads to a trap.


def kernel(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def define(name: str) -> torch.library.CustomOpDef:
    operator = torch.library.custom_op(f"course::{name}", kernel, mutates_args=())
    operator.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0]))
    return operator


def dtypes(function: Callable[..., Tensor], region: torch.dtype, *args: Tensor) -> list:
    """Return the result's dtype under autocast, in eager and then in compiled code."""
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: function(*args), backend="aot_eager", fullgraph=True)
    with torch.autocast(device, region):
        return [function(*args).dtype, compiled(*args).dtype]


# %%
# With no rule it appears to work, because autocast is still on inside the kernel and casts the
# ``@``. But compiled code applies autocast while it traces, and runs the kernel with autocast off.
# The same model then computes in two different dtypes.

no_rule = define("no_rule")
found = dtypes(no_rule, torch.bfloat16, x, weight)
print("eager and compiled:", found)
assert found == [torch.bfloat16, torch.float32]
torch.library.opcheck(no_rule, (x, weight))  # It passes.

# %%
# ``register_autocast`` makes the two agree. But it pins the dtype that you name, whatever the user
# asked for, so it is the wrong tool for this policy.

pinned = define("pinned")
pinned.register_autocast(device, torch.bfloat16)
found = dtypes(pinned, torch.float16, x, weight)
print("in a float16 region:", found)
assert found == [torch.bfloat16, torch.bfloat16]

# %%
# To follow the region, write the rule yourself and register it for the dispatcher's autocast layer,
# ``AutocastCPU`` or ``AutocastCUDA``. It casts, turns autocast off, and calls the operator again;
# with autocast left on it would call itself for ever. Like the built-in rules, it leaves float64
# alone.

autocast_key = f"Autocast{device.upper()}"
linear = define("linear")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


@torch.library.impl("course::linear", autocast_key)
def _(x: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return linear(cast(x, dtype), cast(weight, dtype))


for region in (torch.bfloat16, torch.float16):
    assert dtypes(linear, region, x, weight) == [region, region]
    for args in [(x, weight), (x.half(), weight), (x.double(), weight.double())]:
        with torch.autocast(device, region):
            assert_close(linear(*args), F.linear(*args))

# %%
# The widest input
# ----------------
# This is the policy for a kernel that is accurate in any dtype but needs its inputs to match.
# Under autocast they often do not: an activation is half precision, and a parameter or a residual
# is float32. The reference is ``a * b``.


@torch.library.custom_op("course::multiply", mutates_args=())
def multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"multiply: expected one dtype, got {a.dtype} and {b.dtype}")
    return (a * b).contiguous()


@multiply.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(torch.broadcast_shapes(a.shape, b.shape))


try:
    with torch.autocast(device, torch.bfloat16):
        multiply(F.linear(x, weight), x)
except TypeError as error:
    print(error)
else:
    raise AssertionError("the kernel took two dtypes")


@torch.library.impl("course::multiply", autocast_key)
def _(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    with torch.autocast(device, enabled=False):
        return multiply(a.to(dtype), b.to(dtype))


with torch.autocast(device, torch.bfloat16):
    hidden = F.linear(x, weight)
    assert_close(multiply(hidden, x), hidden * x)
    assert_close(multiply(hidden, hidden), hidden * hidden)
assert dtypes(multiply, torch.bfloat16, hidden, x) == [torch.float32, torch.float32]

# %%
# Check it
# --------
# ``opcheck`` does not turn autocast on, so compare dtypes and values yourself, as above. Check the
# gradient too. The autocast layer comes before autograd, so autograd records the casts: your
# ``backward`` sees the dtype that the kernel saw, and each input gets a gradient in its own dtype.


def weight_gradient(function: Callable[[Tensor], Tensor]) -> Tensor:
    parameter = weight.clone().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        loss = function(F.linear(x, parameter)).sum()
    return torch.autograd.grad(loss, parameter)[0]


expected = weight_gradient(lambda hidden: torch.linalg.vector_norm(hidden.float(), dim=-1))
compiled = torch.compile(lambda hidden: norm(hidden), backend="aot_eager", fullgraph=True)
for function in (norm, compiled):
    gradient = weight_gradient(function)
    assert gradient.dtype == torch.float32
    # It has passed through bfloat16, so allow one rounding of the largest element.
    rounding = torch.finfo(torch.bfloat16).eps * expected.abs().max().item()
    assert_close(gradient, expected, rtol=0, atol=rounding)

# %%
# Limits
# ------
# A rule applies only inside a region. Outside one, as in a model converted with
# ``model.to(torch.bfloat16)``, the kernel gets the tensors as they are.

assert norm(x.half()).dtype == torch.float16

# %%
# ``register_autocast`` cannot pass on keyword-only arguments. A rule of your own can.


@torch.library.custom_op("course::scale", mutates_args=())
def scale(x: Tensor, *, factor: float) -> Tensor:
    return x * factor


scale.register_autocast(device, torch.float32)
try:
    with torch.autocast(device):
        scale(x, factor=2.0)
except AssertionError as error:
    print(error)
else:
    raise AssertionError("register_autocast passed on a keyword-only argument")

# %%
# What to read next
# -----------------
# :doc:`/course/python/randomness_and_effects` ends the Python part. For a kernel that takes half
# precision and accumulates in float32 by itself, see :doc:`/course/cpp/fast_cpu_kernel`.
