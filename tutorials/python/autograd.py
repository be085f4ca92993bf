"""
Autograd, through double backward
=================================

Give an operator a gradient, check it, and make the gradient itself differentiable, as a gradient
penalty needs.

Autograd cannot see into a kernel, so you supply the derivative. At the end of this page you will
have a forward and a backward operator that are right to any order, eager and compiled, and will
have seen four mistakes that raise no error.
"""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def show(error: Exception) -> None:
    """Print the start of an error message."""
    print(textwrap.fill(str(error).splitlines()[0], 88, max_lines=2, placeholder=" ..."))


# %%
# The reference and the kernel
# ----------------------------
# The operator is the length of the vector ``(a, b)``, smoothed by ``eps`` so that it has a
# derivative at the origin. The kernel is NumPy, standing in for any code that PyTorch cannot see.
# ``define`` makes an operator from it with no gradient yet; this page needs several.


def reference(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return torch.sqrt(a * a + b * b + eps)


def fake(a: Tensor, b: Tensor, eps: float) -> Tensor:
    torch._check(a.shape == b.shape, lambda: f"length: shapes {a.shape} and {b.shape} differ")
    torch._check(a.dtype == b.dtype, lambda: f"length: dtypes {a.dtype} and {b.dtype} differ")
    return a.new_empty(a.shape)


def kernel(a: Tensor, b: Tensor, eps: float) -> Tensor:
    values = np.sqrt(a.numpy(force=True) ** 2 + b.numpy(force=True) ** 2 + eps)
    return fake(a, b, eps).copy_(torch.as_tensor(values))


def define(name: str) -> torch.library.CustomOpDef:
    operator = torch.library.custom_op(f"course::{name}", kernel, mutates_args=())
    operator.register_fake(fake)
    return operator


# Numerical checks of a gradient need float64.
a, b = (torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in "ab")
args = (a, b, 0.1)

# %%
# Register the gradient
# ---------------------
# The derivative with respect to ``a`` is ``a / output``. You write it as two functions.
#
# * ``setup_context`` runs after the kernel and keeps what the gradient needs. Tensors go through
#   ``save_for_backward``; anything else can be an attribute of ``ctx``.
# * ``backward`` receives one gradient for each output and returns one for each input. It returns
#   ``None`` for an input that is not a tensor, or that ``ctx.needs_input_grad`` says is not wanted.
#
# The compiler traces both, so they may call PyTorch operations and other operators, but not NumPy
# or a raw kernel.


def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    a, b, _ = inputs
    ctx.save_for_backward(a, b, output)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b, output = ctx.saved_tensors
    grad_a = grad * a / output if ctx.needs_input_grad[0] else None
    grad_b = grad * b / output if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


length = define("length")
length.register_autograd(backward, setup_context=setup_context)

assert_close(length(*args), reference(*args))
assert gradcheck(length, args)

# %%
# Mistake: trusting ``opcheck`` with the formula
# ----------------------------------------------
# ``opcheck`` tests that a gradient is registered properly, not that it is right. ``gradcheck``
# compares it with finite differences. This formula forgets to multiply by the incoming gradient,
# which even a test on ``output.sum()`` would miss, because there that gradient is all ones.


def forgetful_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, output = ctx.saved_tensors
    return a / output, b / output, None


forgetful = define("forgetful")
forgetful.register_autograd(forgetful_backward, setup_context=setup_context)

torch.library.opcheck(forgetful, args)
assert_close(*(torch.autograd.grad(f(*args).sum(), a) for f in (forgetful, reference)))
try:
    gradcheck(forgetful, args)
except RuntimeError as error:
    show(error)
else:
    raise AssertionError("gradcheck passed a wrong formula")

# %%
# Mistake: saving the slope
# -------------------------
# With ``create_graph=True`` autograd records ``backward`` as it runs, and can differentiate the
# record. That is *double backward*. It reaches the inputs only through the saved inputs and
# outputs. ``setup_context`` is not recorded, so whatever you compute there is a constant.


def save_slopes(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    a, b, _ = inputs
    ctx.save_for_backward(a / output, b / output)


def use_slopes(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    slope_a, slope_b = ctx.saved_tensors
    return grad * slope_a, grad * slope_b, None


frozen = define("frozen")
frozen.register_autograd(use_slopes, setup_context=save_slopes)


def derivatives(function: Callable[..., Tensor], x: Tensor) -> list[Tensor]:
    """Return the value and the first two derivatives of ``function(x, 0) ** 2``."""
    x = x.detach().requires_grad_()
    found = [function(x, torch.zeros_like(x), 0.1) ** 2]
    for _ in range(2):
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
    return [tensor.detach().cpu() for tensor in found]


x = torch.linspace(-2, 2, 201, dtype=torch.float64, device=device)
expected, wrong = derivatives(reference, x), derivatives(frozen, x)
assert_close(derivatives(length, x), expected)
assert_close(wrong[:2], expected[:2])
assert not torch.allclose(wrong[2], expected[2])

fig, axes = plt.subplots(1, 3, figsize=(7, 3.2), layout="constrained")
fig.set_label(
    "Saving the slope leaves value and first derivative right, but puts a dip in the second"
)
for order, ax in enumerate(axes):
    ax.plot(x.cpu(), expected[order], color="tab:blue", lw=4, label="right")
    ax.plot(x.cpu(), wrong[order], "--", color="tab:orange", lw=2, label="slope saved")
    ax.set(title=("length(x, 0) ** 2", "first derivative", "second derivative")[order], xlabel="x")
axes[0].legend(loc="upper center")
plt.show()

# %%
# ``gradcheck`` passes this operator. ``gradgradcheck`` does not.

assert gradcheck(frozen, args)
assert not gradgradcheck(frozen, args, raise_exception=False)
assert gradgradcheck(length, args)

# %%
# Mistake: a tensor kept on ``ctx``
# ---------------------------------
# ``ctx.a = a`` appears to work. But ``save_for_backward`` also notes the tensor's version, so that
# autograd can object if the tensor is overwritten before ``backward``. An attribute has no such
# guard, and the gradient is computed from the new values.


def keep_on_ctx(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.a, ctx.b, _ = inputs
    ctx.save_for_backward(output)


def read_from_ctx(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    (output,) = ctx.saved_tensors
    return grad * ctx.a / output, grad * ctx.b / output, None


unguarded = define("unguarded")
unguarded.register_autograd(read_from_ctx, setup_context=keep_on_ctx)


def gradient_after_overwriting(function: Callable[..., Tensor]) -> Tensor:
    buffer = a.clone()
    output = function(buffer, b, 0.1)
    buffer.zero_()
    return torch.autograd.grad(output.sum(), a)[0]


found = gradient_after_overwriting(unguarded)
print("on ctx:", found.flatten().abs().tolist())
assert not found.any()
try:
    gradient_after_overwriting(length)
except RuntimeError as error:
    show(error)
else:
    raise AssertionError("autograd used an overwritten tensor")

# %%
# A backward kernel
# -----------------
# If the gradient needs a kernel of its own, make that kernel a second operator and call it from
# ``backward``. This one computes ``grad * x / y`` in one step.


@torch.library.custom_op("course::scaled_ratio", mutates_args=())
def scaled_ratio(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    values = grad.numpy(force=True) * x.numpy(force=True) / y.numpy(force=True)
    return x.new_empty(x.shape).copy_(torch.as_tensor(values))


@scaled_ratio.register_fake
def _(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def fused_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b, output = ctx.saved_tensors
    grad_a = scaled_ratio(grad, a, output) if ctx.needs_input_grad[0] else None
    grad_b = scaled_ratio(grad, b, output) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


fused = define("fused")
fused.register_autograd(fused_backward, setup_context=setup_context)
assert gradcheck(fused, args)

try:
    gradgradcheck(fused, args)
except RuntimeError as error:
    show(error)
else:
    raise AssertionError("double backward ran without a formula")

# %%
# Double backward differentiates the backward operator, so that needs a formula too. It is rarely
# the hot path, and plain PyTorch operations will do.


def ratio_setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def ratio_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad, x, y, output = ctx.saved_tensors
    return outer * x / y, outer * grad / y, -outer * output / y


scaled_ratio.register_autograd(ratio_backward, setup_context=ratio_setup_context)
assert gradgradcheck(fused, args)

# %%
# Mistake: assuming that the gradient is contiguous
# -------------------------------------------------
# You choose the layout of your inputs, but whatever comes next in the model chooses the layout of
# the gradient. After a ``sum`` it is one number with strides of zero; after a transpose it is
# transposed. This formula reads the gradient's memory in order, as a kernel does when it takes
# ``data_ptr()`` and ignores the strides.


def careless_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    contiguous_strides = torch.empty(grad.shape, device="meta").stride()
    return backward(ctx, grad.as_strided(grad.shape, contiguous_strides))


careless = define("careless")
careless.register_autograd(careless_backward, setup_context=setup_context)
weights = torch.randn(3, 2, dtype=torch.float64, device=device)


def transposed_gradient(function: Callable[..., Tensor]) -> Tensor:
    return torch.autograd.grad(function(*args).T, a, weights)[0]


assert gradcheck(careless, args)
difference = (transposed_gradient(careless) - transposed_gradient(reference)).abs().max()
print(f"gradcheck passes, yet a transposed gradient is off by {difference:.2f}")
assert difference > 0.01
assert_close(transposed_gradient(fused), transposed_gradient(reference))

# %%
# Have the backward kernel follow the strides, or call ``.contiguous()`` first. And never write to
# the gradient: autograd may hand the same tensor to other operations.
#
# Check it
# --------
# Compare with the reference on a gradient penalty, which is what double backward is mostly for,
# and under the compiler.


def penalty_gradients(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    (slope,) = torch.autograd.grad(function(*args).sum(), a, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), (a, b))


for operator in (length, fused):
    torch.library.opcheck(operator, args)
    assert gradcheck(operator, (a.detach(), b, 0.1))  # Only one input needs a gradient.
    assert_close(penalty_gradients(operator), penalty_gradients(reference))

compiled = torch.compile(lambda *args: fused(*args), backend="aot_eager", fullgraph=True)
assert_close(transposed_gradient(compiled), transposed_gradient(reference))

# %%
# Limits
# ------
# ``torch.compile`` does not support double backward, for built-in operators or for yours. Keep the
# part of a model that a penalty differentiates out of the compiled region.

try:
    penalty_gradients(compiled)
except RuntimeError as error:
    show(error)
else:
    raise AssertionError("double backward ran through compiled code")

# %%
# Two more things to know:
#
# * Inductor caches compiled gradients on disk, and can serve the old one after you edit a
#   ``backward``. Set ``TORCHINDUCTOR_AUTOGRAD_CACHE=0`` while you work on one.
# * ``register_autograd`` covers ``backward`` and ``torch.autograd.grad``. It does not cover
#   ``torch.func`` or forward mode: see :doc:`/course/python/forward_mode`.
#
# What to read next
# -----------------
# :doc:`/course/python/mutation` covers operators that write to their inputs, and the version
# counter that caught the overwritten tensor above.
