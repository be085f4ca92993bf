"""
Forward mode and torch.func
===========================

With only ``register_autograd``, a forward-mode derivative is silently zero and
``torch.func.grad`` raises an error. See both, fix most of it with public API, and fix all of it
with one file that you can download.

:You will build: ``my_ops::pick_and_log_sum``, an operator with an integer index and two outputs
    whose derivatives are right in forward mode and under ``torch.func``.
:You need: torch, numpy, matplotlib, derivatives.py
:Read first: :doc:`/course/python/autograd`, :doc:`/course/python/vmap`
"""

# %% hidden
try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

import importlib.util
import re
import sys
import warnings

import torch
from torch.autograd import gradgradcheck
from torch.autograd.gradcheck import GradcheckError
from torch.testing import assert_close

try:
    import derivatives
except ModuleNotFoundError:
    # The download is a copy of a file in the C++ template. Load that file alone, not its package.
    try:
        import opwright
    except ModuleNotFoundError as error:
        raise SystemExit(
            "This page needs derivatives.py: download it from the page, and save it beside this "
            "script."
        ) from error
    (path,) = opwright.template_path("cpp").glob("src/*/_derivatives.py")
    spec = importlib.util.spec_from_file_location("derivatives", path)
    derivatives = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(derivatives)
    sys.modules["derivatives"] = derivatives

torch.manual_seed(0)
# Forward mode itself calls this deprecated function when it is first used.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")


def show(error: Exception, pattern: str) -> None:
    """Print an error message as far as the end of the line that matters."""
    found = re.search(f"(?s:.*?){pattern}.*", str(error))[0]
    print(f"{type(error).__name__}: {found}")


# %%
# Do you need this page?
# ----------------------
# ``loss.backward()`` uses *reverse mode*: it carries a gradient from the output back to the inputs.
# :term:`Forward mode <forward mode>` goes the other way. You give each input a :term:`tangent`, a
# direction in which to move it, and PyTorch computes how fast the output moves. That result is
# called a Jacobian-vector product, or *jvp*, and it needs a formula of its own.
#
# ``torch.func`` is PyTorch's set of *transforms*, functions that turn your function into another.
# Its ``jvp``, ``jacfwd`` and ``hessian`` use forward mode. Its ``grad`` and ``jacrev`` use reverse
# mode, but need more than ``register_autograd`` gives them. If your operator's users call only
# ``loss.backward()`` and ``torch.autograd.grad``, you can skip this page. If you just want the fix,
# go to `The complete fix`_.
#
# The reference and the operator
# ------------------------------
# The operator is ``a * b + c`` for two tensors of one shape. It has all that the earlier pages
# added: a :term:`fake kernel`, a :term:`backward`, and a :term:`vmap` rule, which some of the
# transforms need because they run the operator on a batch. The :term:`reference` is the same
# formula in plain PyTorch.

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, func
from torch.autograd import forward_ad, gradcheck


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


@torch.library.custom_op("course::muladd", mutates_args=())
def muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    values = np.multiply(a.numpy(force=True), b.numpy(force=True)) + c
    return a.new_empty(a.shape).copy_(torch.as_tensor(values))


@muladd.register_fake
def _(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a.new_empty(a.shape)


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """Move the batch dimension to the front, or add one if the tensor has none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


@muladd.register_vmap
def _(info: Any, in_dims: tuple, a: Tensor, b: Tensor, c: float) -> tuple[Tensor, int]:
    a, b = batch_first(a, in_dims[0], info.batch_size), batch_first(b, in_dims[1], info.batch_size)
    return muladd(a, b, c), 0


def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, c = inputs
    ctx.save_for_backward(a, b)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None


muladd.register_autograd(backward, setup_context=setup_context)

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"
torch.manual_seed(0)
a = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
b = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
print("opcheck:", set(torch.library.opcheck(muladd, (a, b, 1.0)).values()))
print("gradcheck passes:", gradcheck(muladd, (a, b, 1.0)))
assert gradgradcheck(muladd, (a, b, 1.0))

# %%
# The silent zero
# ---------------
# The operator passes the usual checks. To try forward mode, build the function ``x ** 3 - x`` from
# two calls of it. ``func.jvp`` takes a function, its inputs and their tangents, and returns the
# output and the output's tangent. With a tangent of ones, that is the slope at each ``x``.
#
# The first use of forward mode may warn that ``torch.jit.script`` is deprecated. That warning is
# about PyTorch's own code, and you can ignore it.


def cubic(muladd: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    """Return the function x ** 3 - x, computed with the given version of muladd."""
    return lambda x: muladd(muladd(x, x, -1.0), x, 0.0)


def slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    output, tangent = func.jvp(function, (x,), (torch.ones_like(x),))
    return tangent


x = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64, device=device)
expected = slope(cubic(reference), x)
print("slope of the reference", expected.tolist())

# %%
# The same call gives a wrong answer for the operator.

found = slope(cubic(muladd), x)  # WRONG: muladd has no formula for forward mode
print(f"slope {found.tolist()}, expected {expected.tolist()}")
assert not found.any()

# %% hidden
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
fig.set_label("A cubic with tangent lines from jvp: true for the reference, flat for the operator")
line, step = torch.linspace(-1.4, 1.4, 100), torch.tensor([-0.3, 0.3])
panels = [("plain PyTorch", reference, "tab:blue"), ("register_autograd", muladd, "tab:orange")]
for ax, (title, version, color) in zip(axes, panels, strict=True):
    curve = cubic(version)
    ax.plot(line, curve(line), color="0.6", lw=2)
    for at, value, rise in torch.stack([x, curve(x), slope(curve, x)], dim=1).tolist():
        ax.plot(at + step, value + rise * step, color=color, lw=4)
        ax.plot(at, value, "o", color="black")
    ax.set(title=f"jvp with {title}", xlabel="x")
plt.show()

# %%
# There is no error and no warning. The kernel's result carries no tangent, and PyTorch reads that
# as zero. ``gradcheck`` finds the fault only if you ask it to test forward mode.

try:
    gradcheck(muladd, (a, b, 1.0), check_forward_ad=True)
except GradcheckError as error:
    show(error, "Jacobian computed with forward mode mismatch")
else:
    raise AssertionError("forward mode worked without a formula")

# %%
# The reverse-mode transforms at least raise an error. The message asks for a ``setup_context``,
# but it is about a class that ``register_autograd`` made internally, so the ``setup_context`` that
# you passed does not help.

try:
    func.grad(lambda x: cubic(muladd)(x).sum())(x)
except RuntimeError as error:
    show(error, "In order to use.*?staticmethod")
else:
    raise AssertionError("torch.func.grad worked with register_autograd")

# %%
# The public fix
# --------------
# The first fix uses only public API, and covers most uses. A ``torch.autograd.Function`` is a class
# that bundles a computation with its derivatives. It can have a forward-mode formula, ``jvp``, and
# ``torch.func`` accepts it. So put one round the operator.
#
# ``jvp`` receives one tangent for each input, and returns the tangent of the output. For ``a * b``,
# that is the product rule. ``jvp`` reads the tensors that were given to ``ctx.save_for_forward``.
#
# Give your users the function ``wrapped_muladd``, not the operator.


class MulAddFunction(torch.autograd.Function):
    generate_vmap_rule = True  # Batch this class by way of the operator's own vmap rule.

    @staticmethod
    def forward(a: Tensor, b: Tensor, c: float) -> Tensor:
        return muladd(a, b, c)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        a, b, c = inputs
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = ctx.saved_tensors
        # A formula that calls a kernel must call its wrapper, or the next derivative is lost.
        return wrapped_muladd(grad, b, 0.0), wrapped_muladd(grad, a, 0.0), None

    @staticmethod
    def jvp(ctx: Any, tangent_a: Tensor, tangent_b: Tensor, tangent_c: None) -> Tensor:
        a, b = ctx.saved_tensors
        return tangent_a * b + a * tangent_b


@torch.compiler.allow_in_graph
def wrapped_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return MulAddFunction.apply(a, b, c)


print(f"slope {slope(cubic(wrapped_muladd), x).tolist()}, expected {expected.tolist()}")
print("gradcheck passes:", gradcheck(wrapped_muladd, (a, b, 1.0), check_forward_ad=True))
assert_close(slope(cubic(wrapped_muladd), x), expected)

# %%
# The decorator ``allow_in_graph`` is there for ``torch.compile``. The compiler's first stage,
# :term:`Dynamo`, reads your Python code, and it refuses a ``Function`` that has a ``jvp``. The
# decorator tells Dynamo to record the call without reading it. The next stage runs the call and
# finds the operator inside. Compiling the class without the decorator is wrong, and fails like
# this.


def undecorated(a: Tensor, b: Tensor, c: float) -> Tensor:  # WRONG: no allow_in_graph
    return MulAddFunction.apply(a, b, c)


try:
    torch.compile(undecorated, backend="aot_eager", fullgraph=True)(a, b, 1.0)
except torch._dynamo.exc.Unsupported as error:
    show(error, "Dynamo does not support tracing")
else:
    raise AssertionError("torch.compile traced a custom jvp")

# %%
# Where the public fix stops
# --------------------------
# Two silent zeros remain. First, PyTorch runs a ``jvp`` method with forward mode turned off, so a
# second derivative taken by forward mode twice is lost. Second, :term:`export` records the operator
# without its wrapper, so the exported program has no ``jvp``. These two functions try each case.


class Model(torch.nn.Module):  # torch.export takes a module, not a function.
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def jvp_of_jvp(function: Callable[[Tensor], Tensor]) -> Tensor:
    return slope(lambda x: slope(function, x), x)


def jvp_of_export(function: Callable[[Tensor], Tensor]) -> Tensor:
    return slope(torch.export.export(Model(function), (x,)).module(), x)


# %%
# Both give wrong answers for the wrapper.

for case in (jvp_of_jvp, jvp_of_export):
    found = case(cubic(wrapped_muladd))  # WRONG: the wrapper does not cover these two
    print(f"{case.__name__} {found.tolist()}, expected {case(cubic(reference)).tolist()}")
    assert not found.any() and case(cubic(reference)).any()

# %%
# The complete fix
# ----------------
# A built-in operator has neither gap, because its derivatives live inside the operator and not in
# a wrapper. The function ``register_derivatives`` puts yours there too. It is in one Python file
# that needs only torch. To use it on your own operator:
#
# 1. Download :get:`derivatives.py` and save it beside your code.
# 2. Write a function ``jvp(inputs, tangents)``.
# 3. Call ``register_derivatives`` in place of ``register_autograd``, with the ``backward`` and
#    ``setup_context`` that you already have.
#
# Here is the same operator again, under a new name so that the two can be compared. Only the part
# from ``muladd_jvp`` onwards is new.

from derivatives import register_derivatives


@torch.library.custom_op("course::full_muladd", mutates_args=())
def full_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    values = np.multiply(a.numpy(force=True), b.numpy(force=True)) + c
    return a.new_empty(a.shape).copy_(torch.as_tensor(values))


@full_muladd.register_fake
def _(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a.new_empty(a.shape)


@full_muladd.register_vmap
def _(info: Any, in_dims: tuple, a: Tensor, b: Tensor, c: float) -> tuple[Tensor, int]:
    a, b = batch_first(a, in_dims[0], info.batch_size), batch_first(b, in_dims[1], info.batch_size)
    return full_muladd(a, b, c), 0


def muladd_jvp(inputs: tuple, tangents: tuple) -> Tensor:
    a, b, c = inputs
    tangent_a, tangent_b, _ = tangents  # An input that is not being moved has None.
    if tangent_a is None:
        return a * tangent_b
    if tangent_b is None:
        return tangent_a * b
    return tangent_a * b + a * tangent_b


register_derivatives(
    torch.ops.course.full_muladd.default,
    backward,
    muladd_jvp,
    setup_context=setup_context,
    keys=("AutogradCPU", "AutogradCUDA", "AutogradMeta"),
)

for case in (jvp_of_jvp, jvp_of_export):
    found = case(cubic(full_muladd))
    print(f"{case.__name__} {found.tolist()}, expected {case(cubic(reference)).tolist()}")
    assert_close(found, case(cubic(reference)))
print("gradcheck passes:", gradcheck(full_muladd, (a, b, 1.0), check_forward_ad=True))
assert gradgradcheck(full_muladd, (a, b, 1.0), check_fwd_over_rev=True)

# %%
# What to pass
# ------------
# **The operator** is written ``torch.ops.NAMESPACE.NAME.default``. The object that ``custom_op``
# returns does not work here, although you go on calling that object as before.
#
# **The jvp** receives two tuples, each with one entry for every argument of the operator, defaults
# included. ``inputs`` holds the arguments, so there is no ``ctx`` and nothing to save. ``tangents``
# holds their tangents, with ``None`` for a number, an integer tensor, or a tensor that is not being
# moved. At least one tangent is a tensor. Return the output's tangent, or for several outputs a
# tuple of tangents, with ``None`` for an integer output. As in a backward, use PyTorch operations
# and other operators, not NumPy. An operator that either formula calls needs
# ``register_derivatives`` too, or higher derivatives are lost.
#
# **The backward** is as for ``register_autograd``, with one difference. If the operator has several
# outputs, the gradient of an output that the loss does not use is ``None``, not zeros, so test each
# gradient before you use it. With one output, the gradient is never ``None``.
#
# **The keys** say where to register. The :term:`dispatcher`, which routes each call of an operator,
# keeps one function for each :term:`dispatch key`. ``custom_op``, like its twin for
# :term:`Triton` kernels, ``triton_op``, has already filled the general key, ``Autograd``, and some
# releases refuse to replace that entry. A key for one kind of device takes precedence over the
# general key, so name one for each kind that you use, and ``AutogradMeta`` for the
# :term:`meta device`. For an operator that was made with ``torch.library.define`` or in C++, the
# general key is free, and you can leave out ``keys``.
#
# How it works
# ------------
# You can use the file without reading this section. ``register_derivatives`` builds the function
# that the dispatcher calls for those keys. That function records the derivative for the transform
# that is running. Then it passes the call down, with both modes as the caller had them, so that the
# next transform can do the same. PyTorch has no public API for this, which is why the private names
# are kept together in one file. This is the heart of it:
#
# .. native:: extension_cpp/src/extension_cpp/_derivatives.py function
#
# Check it
# --------
# The table below is made by running ten ways of differentiating on all three versions of the
# operator. Each result is compared with the result for the reference. To check your own operator,
# give each case a function of ``x`` that calls it.


def dual_tensor(function: Callable[[Tensor], Tensor]) -> Tensor:
    """Use forward mode without torch.func. A dual tensor is a tensor with a tangent attached."""
    with forward_ad.dual_level():
        output = function(forward_ad.make_dual(x, torch.ones_like(x)))
        tangent = forward_ad.unpack_dual(output).tangent
    return torch.zeros_like(x) if tangent is None else tangent


def compiled_jvp(function: Callable[[Tensor], Tensor]) -> Tensor:
    torch.compiler.reset()
    return torch.compile(lambda x: slope(function, x), backend="aot_eager", fullgraph=True)(x)


cases = {
    "reverse mode": lambda f: torch.autograd.functional.jacobian(f, x),
    "func.jacrev": lambda f: func.jacrev(f)(x),
    "vmap of grad": lambda f: func.vmap(func.grad(f))(x),
    "func.hessian": lambda f: func.hessian(f)(x),
    "func.jvp": lambda f: slope(f, x),
    "func.jacfwd": lambda f: func.jacfwd(f)(x),
    "dual tensor": dual_tensor,
    "compiled jvp": compiled_jvp,
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f))(x),
    "jvp of export": jvp_of_export,
}


def outcome(case: Callable, version: Callable[..., Tensor], right: Tensor) -> str:
    try:
        return "right" if torch.allclose(case(cubic(version)), right) else "WRONG"
    except RuntimeError:
        return "raises"


table = {}
print(f"{'':18}{'register_autograd':19}{'public fix':12}complete fix")
for name, case in cases.items():
    right = case(cubic(reference))
    table[name] = [outcome(case, each, right) for each in (muladd, wrapped_muladd, full_muladd)]
    print("{:18}{:19}{:12}{}".format(name, *table[name]))

# %% hidden
bare, public, complete = (list(column) for column in zip(*table.values(), strict=True))
assert bare == ["right"] + 3 * ["raises"] + 6 * ["WRONG"]
assert public == 8 * ["right"] + 2 * ["WRONG"]
assert complete == 10 * ["right"]

# %% finished
# The finished operator
# ---------------------
# This operator has what ``muladd`` lacks: an integer index and two outputs. From each row of
# ``scores`` it picks the element that ``index`` names, and it also computes the logarithm of the
# row's sum of exponentials. The second output minus the first is the cross-entropy loss. The block
# needs :get:`derivatives.py` beside it.

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from derivatives import register_derivatives
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


def check_arguments(scores: Tensor, index: Tensor) -> None:
    torch._check(scores.dim() >= 1, lambda: "scores must have at least one dimension")
    torch._check(scores.is_floating_point(), lambda: f"scores must be floats, got {scores.dtype}")
    torch._check(index.dtype == torch.int64, lambda: f"index must be int64, got {index.dtype}")
    torch._check(index.shape == scores.shape[:-1], lambda: "index must have one entry per row")
    torch._check(index.device == scores.device, lambda: "index must be on the device of scores")


@torch.library.custom_op("my_ops::pick_and_log_sum", mutates_args=())
def pick_and_log_sum(scores: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    check_arguments(scores, index)
    # Compute in float64. In float16, a long sum stops growing, and is far too small.
    values, columns = scores.double().numpy(force=True), index.numpy(force=True)
    if ((columns < 0) | (columns >= values.shape[-1])).any():
        raise IndexError(f"index must be from 0 to {values.shape[-1] - 1}")
    picked = np.take_along_axis(values, columns[..., None], axis=-1)[..., 0]
    log_sum = np.logaddexp.reduce(values, axis=-1)
    return scores.new_tensor(picked).contiguous(), scores.new_tensor(log_sum).contiguous()


@pick_and_log_sum.register_fake
def _(scores: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    check_arguments(scores, index)
    return scores.new_empty(index.shape), scores.new_empty(index.shape)


@pick_and_log_sum.register_vmap
def _(info: Any, in_dims: tuple, scores: Tensor, index: Tensor) -> tuple[tuple, tuple]:
    scores, index = (
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip((scores, index), in_dims, strict=True)
    )
    return pick_and_log_sum(scores, index), (0, 0)


def pick_setup(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs)


def pick_backward(ctx: Any, grad_picked: Tensor | None, grad_log_sum: Tensor | None) -> tuple:
    scores, index = ctx.saved_tensors
    grad = torch.zeros_like(scores)
    # The gradient of an output that the loss does not use is None.
    if grad_picked is not None:
        grad = grad.scatter_add(-1, index[..., None], grad_picked[..., None])
    if grad_log_sum is not None:
        grad = grad + scores.softmax(-1) * grad_log_sum[..., None]
    return grad, None


def pick_jvp(inputs: tuple, tangents: tuple) -> tuple[Tensor, Tensor]:
    scores, index = inputs
    tangent, _ = tangents  # An index never has a tangent, so scores must have one.
    return tangent.gather(-1, index[..., None])[..., 0], (scores.softmax(-1) * tangent).sum(-1)


register_derivatives(
    torch.ops.my_ops.pick_and_log_sum.default,
    pick_backward,
    pick_jvp,
    setup_context=pick_setup,
    keys=("AutogradCPU", "AutogradCUDA", "AutogradMeta"),
)

scores, index = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64), torch.tensor(1)


def loss(scores: Tensor) -> Tensor:
    picked, log_sum = pick_and_log_sum(scores, index)
    return log_sum - picked


def plain_loss(scores: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(scores, index)


for transform in (torch.func.jacfwd, torch.func.grad):
    ours, plain = (transform(f)(scores).round(decimals=3).tolist() for f in (loss, plain_loss))
    print(f"{transform.__name__} {ours}, expected {plain}")

# %% hidden


def plain_pair(scores: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return scores.gather(-1, index[..., None])[..., 0], scores.logsumexp(-1)


def built_from(pair: Callable) -> Callable[[Tensor], Tensor]:
    """Return a function that uses both outputs of one call, and one output of each of two more."""

    def function(x: Tensor) -> Tensor:
        rows, ones = torch.stack([x, x * x, -x], -1), torch.ones_like(x, dtype=torch.int64)
        picked, log_sum = pair(rows, ones)
        return picked * log_sum + pair(2 * rows, ones)[0] + pair(3 * rows, ones)[1]

    return function


for check in cases.values():
    assert_close(check(built_from(pick_and_log_sum)), check(built_from(plain_pair)))
assert_close(func.jacfwd(loss)(scores), func.grad(plain_loss)(scores))

rows = torch.randn(4, 3, 2, dtype=torch.float64, device=device).permute(2, 1, 0).requires_grad_()
picks = torch.randint(4, (3, 2), device=device).T
torch.library.opcheck(pick_and_log_sum, (rows, picks))
assert gradcheck(pick_and_log_sum, (rows, picks), check_forward_ad=True)
assert gradgradcheck(pick_and_log_sum, (rows, picks), check_fwd_over_rev=True, fast_mode=True)

for no_overload in (muladd, torch.ops.course.muladd):
    try:
        register_derivatives(no_overload, backward, muladd_jvp, setup_context=setup_context)
    except TypeError as error:
        assert "expected an overload" in str(error)
    else:
        raise AssertionError("register_derivatives took something that is no overload")

# %%
# Limits
# ------
# * If your users need only ``loss.backward()``, ``register_autograd`` is enough. Then make your
#   kernel refuse forward mode, as the finished operator of :doc:`/course/python/autograd` does.
# * The public fix protects only callers of the wrapper. Anyone who calls the operator through
#   ``torch.ops`` gets the first column of the table.
# * You can leave out the ``jvp``. Reverse mode and ``torch.func.grad`` then work, and forward mode
#   raises an error. :ref:`The reference <derivatives>` says how lists of tensors and keyword-only
#   arguments reach your formulas.
# * ``register_derivatives`` depends on private names in PyTorch. On a release that lacks them, it
#   warns. Training still works there, and forward mode and ``torch.func`` raise errors.
#   :doc:`/docs/support` lists the releases that are tested.
#
# What to read next
# -----------------
# :doc:`/course/python/autocast` makes an operator work in mixed precision, the last of the
# dispatcher's layers. :doc:`/course/cpp/indices_and_ragged_rows` gives a C++ operator its
# derivatives with the same ``register_derivatives``.
