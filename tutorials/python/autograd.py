"""
Autograd, through double backward
=================================

Give an operator a gradient, so that a model can be trained through it. Then check the gradient,
and make the gradient itself differentiable, as a gradient penalty needs.

:You will build: ``my_ops::smooth_length``, an operator whose first and higher derivatives are
    right, with a second kernel that computes its gradient.
:You need: torch, numpy, matplotlib
:Read first: :doc:`/course/python/first_operator`
"""

# %% hidden
try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

from torch.autograd.gradcheck import GradcheckError
from torch.testing import assert_close


def show(error: Exception) -> None:
    """Print the first line of an error message."""
    print(f"{type(error).__name__}: {str(error).splitlines()[0]}")


# %%
# An operator with its backward
# -----------------------------
# :term:`Autograd <autograd>` is the part of PyTorch that computes gradients. It knows the
# derivative of every built-in operation, but it cannot see into your :term:`kernel`, the function
# that does your operator's work. So you supply the derivative, as a function called the
# :term:`backward`. Without one, ``loss.backward()`` raises an error when it reaches an operator
# made with ``custom_op``.
#
# Here is a whole operator with its backward. It computes the length of the vector ``(a, b)``,
# element by element, smoothed by ``eps`` so that it has a derivative at the origin. The kernel is
# NumPy, standing in for any code that PyTorch cannot see. The derivative of the length with respect
# to ``a`` is ``a / length``, and with respect to ``b`` it is ``b / length``.

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


# The kernel computes the result.
@torch.library.custom_op("course::length", mutates_args=())
def length(a: Tensor, b: Tensor, eps: float) -> Tensor:
    values = np.sqrt(a.numpy(force=True) ** 2 + b.numpy(force=True) ** 2 + eps)
    return a.new_empty(a.shape).copy_(torch.as_tensor(values))


# The fake kernel tells torch.compile the result's shape, dtype and device.
@length.register_fake
def _(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return a.new_empty(a.shape)


# This runs just after the kernel, and keeps what the backward will need.
def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, eps = inputs
    ctx.save_for_backward(a, b, output)


# This runs during loss.backward(). It turns the gradient of the output into those of the inputs.
def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, output = ctx.saved_tensors
    return grad * a / output, grad * b / output, None  # for a, for b, and none for eps


length.register_autograd(backward, setup_context=setup_context)

# %%
# To see whether the gradients are right, write the same formula in plain PyTorch, where autograd
# finds the derivative by itself. That version is the :term:`reference`. ``torch.autograd.grad``
# does the same work as ``loss.backward()``, but returns the gradients instead of adding them to
# ``a.grad`` and ``b.grad``.


def reference(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return torch.sqrt(a * a + b * b + eps)


def compare(label: str, found: Tensor, expected: Tensor) -> None:
    found, expected = (t.numpy(force=True).round(3).tolist() for t in (found, expected))
    print(f"{label} {found}, expected {expected}")


has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"
a = torch.tensor([3.0, 1.0, -2.0], dtype=torch.float64, device=device, requires_grad=True)
b = torch.tensor([4.0, 0.5, 1.0], dtype=torch.float64, device=device, requires_grad=True)
args = (a, b, 0.1)

grad_a, grad_b = torch.autograd.grad(length(*args).sum(), (a, b))
expected_a, expected_b = torch.autograd.grad(reference(*args).sum(), (a, b))
compare("gradient of a", grad_a, expected_a)
compare("gradient of b", grad_b, expected_b)
assert_close((grad_a, grad_b), (expected_a, expected_b))
assert_close(length(*args), reference(*args))

# %%
# What the two functions do
# -------------------------
# ``setup_context`` receives the operator's arguments as the tuple ``inputs``, and its result as
# ``output``. It stores what the backward needs on ``ctx``, an object that PyTorch makes for each
# call and later hands to the backward. Store tensors with ``ctx.save_for_backward``. Store anything
# else as an attribute, as in ``ctx.eps = eps``. PyTorch skips ``setup_context`` when no input
# requires a gradient.
#
# ``backward`` receives ``grad``, the gradient of the loss with respect to the output, which has the
# output's shape. It applies the chain rule: here, it multiplies ``grad`` by the operator's own
# derivative. It returns one value for each positional argument of the operator, in order. That
# value is a gradient with the argument's shape, or ``None`` for an argument that has no gradient,
# such as the number ``eps``.
#
# ``torch.compile`` :term:`traces <tracing>` both functions: it runs them on tensors that hold no
# data, and records the operations. So they may call PyTorch operations and other custom operators,
# but not NumPy or a raw kernel.
#
# This page keeps to one output and to arguments that every call must pass. An optional tensor, a
# default value, a keyword-only argument, a list or a second output each changes what these two
# functions receive. :doc:`/course/python/arguments` covers them all.
#
# When you edit the backward
# --------------------------
# ``torch.compile`` keeps the traced backward on disk, and does not notice when you change your
# formula. **A compiled model then trains with the old gradient**, while every test of uncompiled
# code passes. So keep these lines beside the backward, in its file or in its notebook cell. They
# are :ref:`the same as for a fake kernel <edited-rules>`, and give each version of your code its
# own entries in the cache.

import hashlib
import os
from pathlib import Path

version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()

# %%
# Test the formula with ``gradcheck``
# -----------------------------------
# ``gradcheck`` tests a backward without a reference. It nudges each input element, measures how the
# output moves, and compares that with what your backward says. Give it ``float64`` inputs, because
# the nudges are lost in the rounding of ``float32``, and keep them small, because it calls the
# operator twice for every element. It returns ``True`` or raises an error.

from torch.autograd import gradcheck, gradgradcheck

print("gradcheck passes:", gradcheck(length, args))

# %%
# The rest of this page shows four mistakes that raise no error in training. Each needs an operator
# of its own, so the helper below makes a copy of ``length`` that has no backward yet.

# %% setup: length_without_backward(name), which makes a copy of the operator


def length_without_backward(name: str) -> torch.library.CustomOpDef:
    @torch.library.custom_op(name, mutates_args=())
    def operator(a: Tensor, b: Tensor, eps: float) -> Tensor:
        values = np.sqrt(a.numpy(force=True) ** 2 + b.numpy(force=True) ** 2 + eps)
        return a.new_empty(a.shape).copy_(torch.as_tensor(values))

    @operator.register_fake
    def _(a: Tensor, b: Tensor, eps: float) -> Tensor:
        return a.new_empty(a.shape)

    return operator


# %%
# Mistake: trusting ``opcheck`` with the formula
# ----------------------------------------------
# ``torch.library.opcheck`` tests that a backward is registered properly, not that its formula is
# right. The backward below is wrong: it forgets to multiply by ``grad``. It passes ``opcheck``. It
# even passes a comparison with the reference on ``output.sum()``, because the gradient that a sum
# sends back is all ones.


def forgetful_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, output = ctx.saved_tensors
    return a / output, b / output, None  # WRONG: grad is not used


forgetful = length_without_backward("course::forgetful")
forgetful.register_autograd(forgetful_backward, setup_context=setup_context)

print("opcheck:", set(torch.library.opcheck(forgetful, args).values()))
(found,) = torch.autograd.grad(forgetful(*args).sum(), a)
compare("gradient of a sum", found, expected_a)
assert_close(found, expected_a)

# %%
# ``gradcheck`` finds the mistake, so run it on every backward that you write. The *Jacobian* in
# its message is the table of derivatives of each output element by each input element.

try:
    gradcheck(forgetful, args)
except GradcheckError as error:
    assert "Jacobian mismatch" in str(error)
    show(error)
else:
    raise AssertionError("gradcheck passed a wrong formula")

# %%
# Double backward
# ---------------
# Some losses contain a gradient. A *gradient penalty*, for example, punishes a model whose output
# is too steep in its input. Training on such a loss takes the gradient of a gradient, which is
# called :term:`double backward`.
#
# With ``create_graph=True``, autograd records the operations of your backward as they run, and can
# then differentiate that record. The backward of ``length`` is made of PyTorch operations, so its
# double backward works with no more code. ``gradgradcheck`` tests second derivatives in the way
# that ``gradcheck`` tests first ones.


def penalty_gradients(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    (slope,) = torch.autograd.grad(function(*args).sum(), a, create_graph=True)
    penalty = slope.square().sum()
    return torch.autograd.grad(penalty, (a, b))


compare("gradient of the penalty", penalty_gradients(length)[0], penalty_gradients(reference)[0])
print("gradgradcheck passes:", gradgradcheck(length, args))

# %%
# Mistake: saving the slope
# -------------------------
# It is tempting to compute ``a / output`` in ``setup_context`` and save only that. The block below
# does so, and is wrong. Autograd does not record ``setup_context``, so whatever you compute there
# is a constant to it. The first derivative is still right, but the second misses the way that the
# slope changes with ``a``.


def save_slopes(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, eps = inputs
    ctx.save_for_backward(a / output, b / output)  # WRONG: constants, to double backward


def use_slopes(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    slope_a, slope_b = ctx.saved_tensors
    return grad * slope_a, grad * slope_b, None


frozen = length_without_backward("course::frozen")
frozen.register_autograd(use_slopes, setup_context=save_slopes)

print("gradcheck passes:", gradcheck(frozen, args))
print("gradgradcheck passes:", gradgradcheck(frozen, args, raise_exception=False))
assert not gradgradcheck(frozen, args, raise_exception=False)

# %% hidden
# The figure shows the damage. The square of ``length(x, 0)`` is a parabola, so its second
# derivative is 2 everywhere. With the slope saved, the second derivative falls to 0 at the origin.


def value_and_derivatives(function: Callable[..., Tensor], x: Tensor) -> list[Tensor]:
    """Return the value and the first two derivatives of ``function(x, 0) ** 2``."""
    x = x.detach().requires_grad_()
    found = [function(x, torch.zeros_like(x), 0.1) ** 2]
    for _ in range(2):
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
    return [tensor.detach().cpu() for tensor in found]


x = torch.linspace(-2, 2, 201, dtype=torch.float64, device=device)
right, wrong = value_and_derivatives(reference, x), value_and_derivatives(frozen, x)
assert_close(value_and_derivatives(length, x), right)
assert_close(wrong[:2], right[:2])
assert not torch.allclose(wrong[2], right[2])

fig, axes = plt.subplots(1, 3, figsize=(7, 3.2), layout="constrained")
fig.set_label(
    "Saving the slope leaves value and first derivative right, but puts a dip in the second"
)
for order, ax in enumerate(axes):
    ax.plot(x.cpu(), right[order], color="tab:blue", lw=4, label="right")
    ax.plot(x.cpu(), wrong[order], "--", color="tab:orange", lw=2, label="slope saved")
    ax.set(title=("length(x, 0) ** 2", "first derivative", "second derivative")[order], xlabel="x")
axes[0].legend(loc="upper center")
plt.show()

# %%
# Double backward reaches the inputs only through saved inputs and saved outputs. So save those as
# they are, and do the arithmetic in the backward, as ``length`` does.
#
# Mistake: a tensor kept on ``ctx``
# ---------------------------------
# ``ctx.a = a`` appears to work as well as ``save_for_backward``, but it is wrong. If the caller
# overwrites the tensor between the call and the backward, as code that reuses a buffer does, the
# gradient is computed from the new values.


def gradient_after_overwriting(function: Callable[..., Tensor]) -> Tensor:
    buffer = a.clone()
    output = function(buffer, b, 0.1)
    buffer.zero_()  # The caller reuses its buffer too early.
    return torch.autograd.grad(output.sum(), a)[0]


# %%


def keep_on_ctx(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.a, ctx.b, eps = inputs  # WRONG: tensors kept as attributes
    ctx.save_for_backward(output)


def read_from_ctx(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    (output,) = ctx.saved_tensors
    return grad * ctx.a / output, grad * ctx.b / output, None


unguarded = length_without_backward("course::unguarded")
unguarded.register_autograd(read_from_ctx, setup_context=keep_on_ctx)

compare("gradient", gradient_after_overwriting(unguarded), expected_a)
assert not gradient_after_overwriting(unguarded).any()

# %%
# Every tensor has a :term:`version counter`, which goes up when the tensor is written to.
# ``save_for_backward`` notes the version, so that autograd can object if it has changed. With
# ``length``, the same caller gets an error instead of a wrong gradient.

try:
    gradient_after_overwriting(length)
except RuntimeError as error:
    assert "modified by an inplace operation" in str(error)
    show(error)
else:
    raise AssertionError("autograd used an overwritten tensor")

# %%
# A backward kernel
# -----------------
# You may have a kernel for the gradient too. The backward cannot call that kernel directly, because
# ``torch.compile`` traces the backward. So make the kernel a second operator, and call the
# operator. This one computes ``grad * x / y`` in one step.
#
# ``ctx.needs_input_grad`` says which arguments need a gradient in this call. Use it to skip a
# kernel whose result nobody wants, such as the gradient of a frozen weight, and return ``None`` in
# that place. (For an optional tensor, make :doc:`one more test </course/python/arguments>` first,
# because its entry can be missing.)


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


fused = length_without_backward("course::fused")
fused.register_autograd(fused_backward, setup_context=setup_context)

compare("gradient of a", torch.autograd.grad(fused(*args).sum(), a)[0], expected_a)
assert gradcheck(fused, args)

# %%
# That is enough for ordinary training. Double backward, though, differentiates the backward, and
# autograd cannot see into the new kernel either. So ``scaled_ratio`` needs a backward of its own.
# This one is rarely where the time goes, and plain PyTorch operations will do.


def ratio_setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def ratio_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # `outer` is the gradient of this operator's output. `grad` is just its first argument.
    grad, x, y, output = ctx.saved_tensors
    return outer * x / y, outer * grad / y, -outer * output / y


scaled_ratio.register_autograd(ratio_backward, setup_context=ratio_setup_context)

compare("gradient of the penalty", penalty_gradients(fused)[0], penalty_gradients(reference)[0])
assert gradgradcheck(fused, args)

# %%
# If you leave that step out, double backward stops with an error that names the backward operator.
# The block below leaves it out on purpose.


# WRONG: for double backward, this operator needs register_autograd too.
@torch.library.custom_op("course::bare_ratio", mutates_args=())
def bare_ratio(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return grad * x / y


def bare_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b, output = ctx.saved_tensors
    return bare_ratio(grad, a, output), bare_ratio(grad, b, output), None


first_order = length_without_backward("course::first_order")
first_order.register_autograd(bare_backward, setup_context=setup_context)
assert gradcheck(first_order, args)

try:
    gradgradcheck(first_order, args)
except RuntimeError as error:
    assert "bare_ratio" in str(error) and "no autograd formula" in str(error)
    show(error)
else:
    raise AssertionError("double backward ran without a formula")

# %%
# Mistake: assuming that the gradient is contiguous
# -------------------------------------------------
# A tensor is :term:`contiguous` when its elements lie in memory row after row, with no gaps. Its
# :term:`strides <stride>` say how far apart the elements really are. You can choose the layout of
# your inputs, but whatever comes next in the model chooses the layout of ``grad``. After a ``sum``,
# ``grad`` is one number with strides of zero. After a transpose, ``grad`` is transposed.
#
# This function transposes the operator's output, so that the backward receives such a gradient.

grid = torch.linspace(1, 2, 6, dtype=torch.float64, device=device).reshape(2, 3).requires_grad_()
weights = torch.arange(6, dtype=torch.float64, device=device).reshape(3, 2)


def transposed_gradient(function: Callable[..., Tensor]) -> Tensor:
    output = function(grid, torch.ones_like(grid), 0.1)
    return torch.autograd.grad(output.T, grid, grad_outputs=weights)[0]


# %%
# The backward below is wrong. It reads the memory of ``grad`` in order, as a native kernel does
# when it takes ``data_ptr()`` and ignores the strides. ``gradcheck`` does not notice, because it
# sends only contiguous gradients.


def careless_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    contiguous_strides = torch.empty(grad.shape, device="meta").stride()
    grad = grad.as_strided(grad.shape, contiguous_strides)  # WRONG: ignores the real strides
    return backward(ctx, grad)


careless = length_without_backward("course::careless")
careless.register_autograd(careless_backward, setup_context=setup_context)

print("gradcheck passes:", gradcheck(careless, (grid, torch.ones_like(grid), 0.1)))
compare("first row", transposed_gradient(careless)[0], transposed_gradient(reference)[0])
assert (transposed_gradient(careless) - transposed_gradient(reference)).abs().max() > 0.01

# %%
# Have your backward kernel follow the strides, or call ``grad.contiguous()`` before you pass the
# gradient to the kernel. NumPy follows strides, so ``fused`` is right.

compare("first row", transposed_gradient(fused)[0], transposed_gradient(reference)[0])
assert_close(transposed_gradient(fused), transposed_gradient(reference))

# %%
# Never write to ``grad`` either, because autograd may hand the same tensor to other operations.
#
# Check it
# --------
# Run these checks on your own operator. Each finds something that the others miss. The last one
# compiles the operator: ``backend="aot_eager"`` traces the forward and the backward as the default
# compiler does, but is quick because it generates no code.

print("registration:", set(torch.library.opcheck(fused, args).values()))
print("first derivatives:", gradcheck(fused, args))
print("with a frozen input:", gradcheck(fused, (a.detach(), b, 0.1)))
print("second derivatives:", gradgradcheck(fused, args))

compiled = torch.compile(lambda *args: fused(*args), backend="aot_eager", fullgraph=True)
compare("compiled, first row", transposed_gradient(compiled)[0], transposed_gradient(reference)[0])
assert_close(transposed_gradient(compiled), transposed_gradient(reference))

# %% hidden
torch.library.opcheck(length, args)
assert gradcheck(length, (a.detach(), b, 0.1))
for checked in (length, fused):
    assert_close(penalty_gradients(checked), penalty_gradients(reference))

# %% finished
# The finished operator
# ---------------------
# This block holds the forward operator, the backward operator and a backward for each. It also
# checks the arguments, in the kernel and in the :term:`fake kernel` alike, so that compiled code
# refuses the same calls as uncompiled code. If you have no kernel for the gradient, delete the
# backward operator and use PyTorch operations, as the first block on this page does.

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


def check_pair(a: Tensor, b: Tensor) -> None:
    torch._check(a.shape == b.shape, lambda: f"shapes {a.shape} and {b.shape} differ")
    torch._check(a.dtype == b.dtype, lambda: f"dtypes {a.dtype} and {b.dtype} differ")
    torch._check(a.device == b.device, lambda: f"devices {a.device} and {b.device} differ")
    torch._check(a.is_floating_point(), lambda: f"expected floating point, got {a.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("smooth_length has no forward-mode derivative")


def to_numpy(t: Tensor) -> np.ndarray:
    """Compute in at least float32. In float16, the square of 256 is already infinite."""
    return t.to(torch.promote_types(t.dtype, torch.float32)).numpy(force=True)


# The backward operator, and its own backward, which only double backward uses.
@torch.library.custom_op("my_ops::smooth_length_grad", mutates_args=())
def smooth_length_grad(grad: Tensor, x: Tensor, length: Tensor) -> Tensor:
    values = to_numpy(grad) * to_numpy(x) / to_numpy(length)
    return x.new_empty(x.shape).copy_(torch.as_tensor(values))


@smooth_length_grad.register_fake
def _(grad: Tensor, x: Tensor, length: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def second_setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


def second_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad, x, length, output = ctx.saved_tensors
    return outer * (x / length), outer * (grad / length), -outer * (output / length)


smooth_length_grad.register_autograd(second_backward, setup_context=second_setup)


# The operator that users call.
@torch.library.custom_op("my_ops::smooth_length", mutates_args=())
def smooth_length(a: Tensor, b: Tensor, eps: float) -> Tensor:
    check_pair(a, b)
    values = np.sqrt(to_numpy(a) ** 2 + to_numpy(b) ** 2 + eps)
    return a.new_empty(a.shape).copy_(torch.as_tensor(values))


@smooth_length.register_fake
def _(a: Tensor, b: Tensor, eps: float) -> Tensor:
    check_pair(a, b)
    return a.new_empty(a.shape)


def smooth_length_setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, eps = inputs
    ctx.save_for_backward(a, b, output)


def smooth_length_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b, output = ctx.saved_tensors
    grad_a = smooth_length_grad(grad, a, output) if ctx.needs_input_grad[0] else None
    grad_b = smooth_length_grad(grad, b, output) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


smooth_length.register_autograd(smooth_length_backward, setup_context=smooth_length_setup)

width, height = torch.tensor(3.0, requires_grad=True), torch.tensor(4.0)
smooth_length(width, height, 0.0).backward()
print(f"gradient {width.grad:.3f}, expected {width / torch.hypot(width, height):.3f}")

# %% hidden
torch.library.opcheck(smooth_length, args)
assert gradcheck(smooth_length, args) and gradgradcheck(smooth_length, args)
assert gradcheck(smooth_length, (a.detach(), b, 0.1))
assert_close(width.grad, torch.tensor(0.6))
try:
    torch.func.jvp(lambda a: smooth_length(a, height, 0.1), (height,), (height,))
except NotImplementedError as error:
    assert "no forward-mode derivative" in str(error)
else:
    raise AssertionError("forward mode was accepted")
assert_close(penalty_gradients(smooth_length), penalty_gradients(reference))
assert_close(transposed_gradient(smooth_length), transposed_gradient(reference))
for unlike in (b[:1], b.float()):
    try:
        smooth_length(a, unlike, 0.1)
    except RuntimeError as error:
        assert "differ" in str(error)
    else:
        raise AssertionError("smooth_length accepted tensors that do not match")

# %%
# Limits
# ------
# ``torch.compile`` does not support double backward, for built-in operators or for yours. So keep
# the part of a model that a penalty differentiates out of the compiled region.

try:
    penalty_gradients(compiled)
except RuntimeError as error:
    show(error)
else:
    raise AssertionError("double backward ran through compiled code")

# %%
# ``register_autograd`` covers ``loss.backward()`` and ``torch.autograd.grad``. Under
# ``torch.func.grad`` and in :term:`forward mode`, the finished operator raises an error.
# :doc:`/course/python/forward_mode` makes both work.
#
# Exercise
# --------
# .. exercise:: backward
#
# What to read next
# -----------------
# :doc:`/course/python/arguments` writes the backward for operators with an index, an optional
# tensor, a list, a keyword-only argument or several outputs. After that,
# :doc:`/course/python/mutation` covers operators that write to their inputs, and the version
# counter that caught the overwritten tensor above.
