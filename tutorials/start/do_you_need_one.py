"""
Do you need a custom operator?
==============================

Often you do not. See what a custom operator is, compare it with a plain function and with an
``autograd.Function``, and learn which of the three your code needs.

:You will build: ``my_ops::dawson``, an operator that lets you compile, export and train through a
   function from SciPy.
:You need: torch, scipy, matplotlib, a C++ compiler
:Read first: No other page. You should know tensors and ``backward()``, but nothing about operators.
"""

# %% hidden
import logging

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
    import scipy.special
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install matplotlib scipy`.") from error

torch.manual_seed(0)
# A CUDA build of torch logs a notice when it compiles on a machine with no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)

# %%
# What a custom operator is
# -------------------------
# PyTorch is made of :term:`operators <operator>`: named steps such as ``add``, ``relu`` and
# ``matmul``. The code that does an operator's work is called a :term:`kernel`. The word does not
# imply a GPU, and a kernel can be an ordinary Python function.
#
# A :term:`custom operator` is an operator that you add, with a kernel of your own. Here is a whole
# one. It computes Dawson's integral, a mathematical function that SciPy has and PyTorch does not.
# SciPy stands in for your own C++, CUDA or library code: like them, it works on the tensor's memory
# directly, where PyTorch cannot follow what happens.

import scipy.special
import torch
from torch import Tensor

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


@torch.library.custom_op("course::dawson", mutates_args=())
def dawson_operator(x: Tensor) -> Tensor:
    # The kernel: compute the result. force=True copies x to the CPU if it is on a GPU.
    values = scipy.special.dawsn(x.numpy(force=True))
    # contiguous() lays the result out in memory in the same way as new_empty below.
    return torch.as_tensor(values, device=x.device).contiguous()


@dawson_operator.register_fake
def _(x: Tensor) -> Tensor:
    # The fake kernel: describe the result without computing it.
    return x.new_empty(x.shape)


x = torch.linspace(-2, 2, 5, device=device)
print(dawson_operator(x))
assert_close(dawson_operator(x).cpu(), torch.from_numpy(scipy.special.dawsn(x.cpu().numpy())))

# %%
# The block tells PyTorch three things.
#
# * ``torch.library.custom_op`` gives the operator a name, ``course::dawson``, and makes the
#   function beneath it the kernel.
# * ``mutates_args=()`` lists the arguments that the kernel writes to. The list is empty, because
#   this kernel only reads ``x``.
# * ``register_fake`` adds a :term:`fake kernel`, a second function that returns an empty tensor of
#   the right shape and dtype. Nobody calls that function by name, so it is named ``_``.
#
# The fake kernel is there for the tools that study a program before they run it. Normally PyTorch
# runs each operator as Python reaches it, which is called :term:`eager mode`. ``torch.compile``,
# which speeds a program up, and ``torch.export``, which saves one for deployment, work differently.
# They first run your Python on tensors that have a shape but no data, and write down each operator
# that it calls. That run is called :term:`tracing`, and the list of calls is a :term:`graph`. SciPy
# cannot run without data, so the fake kernel answers in its place.
#
# PyTorch treats a custom operator as a single step and never looks inside. That is useful when the
# inside is something that PyTorch could not understand, and it is a cost when PyTorch could. So one
# question decides most cases: *can PyTorch see all the work?*
#
# .. list-table::
#    :header-rows: 1
#
#    * - Your code
#      - What to write
#    * - Uses only PyTorch operations, and their gradient is the one that you want
#      - A plain function
#    * - Uses only PyTorch operations, but you want another gradient
#      - An ``autograd.Function``
#    * - Calls C++, CUDA or another library
#      - A custom operator
#
# The next three sections try one row each.
#
# PyTorch operations: write a function
# ------------------------------------
# ``a * b + c`` is the usual first custom kernel, in this course too. In eager mode PyTorch runs one
# kernel to multiply, stores the product in a temporary tensor, and runs a second kernel to add. One
# kernel that did both would save that trip through memory. Merging kernels in this way is called
# :term:`fusion`, and it looks like a job for you.
#
# But ``torch.compile`` fuses PyTorch operations by itself. Its default compiler, :term:`Inductor`,
# writes new kernels for the graph. The helpers in the box below compile a function and list the
# steps that the compiled program takes. Run that box, but there is no need to read it.

# %% setup: Helpers that list the steps of a compiled program
import re
from collections.abc import Callable
from typing import Any

from torch._inductor.utils import run_and_get_code


def compile_and_read(function: Callable[..., Tensor], *args: Any) -> tuple[Tensor, str]:
    """Return a compiled function's result, and the code that Inductor generated for it."""
    # run_and_get_code is private to PyTorch. TORCH_LOGS=output_code prints the same code.
    result, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *args)
    return result, code


def print_steps(code: str) -> None:
    """Print each call of a generated kernel or of a custom operator, in order."""
    for number, step in enumerate(steps_in(code), 1):
        print(f"step {number}: {step}")


def steps_in(code: str) -> list[str]:
    calls = r"^ +(?:\w+_fused_\w+(?:\.run)?|\w+ = torch\.ops\.course\.(\w+)\.default)\("
    return [
        f"a call of the operator course::{name}" if name else "a kernel that Inductor wrote"
        for name in re.findall(calls, code, flags=re.MULTILINE)
    ]


# %%
def muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


torch.manual_seed(0)
a, b = torch.randn(2, 1000, device=device)
result, code = compile_and_read(muladd, a, b, 2.0)
print_steps(code)
assert steps_in(code) == ["a kernel that Inductor wrote"]
assert_close(result, muladd(a, b, 2.0))

# %%
# One kernel does both the multiplication and the addition. Fusion does not stop at the edge of your
# function either. With an ``abs`` before ``muladd`` and a ``relu`` after it, there are four
# operations and still only one kernel.


def around_function(a: Tensor, b: Tensor) -> Tensor:
    return muladd(a.abs(), b, 2.0).relu()


result, code = compile_and_read(around_function, a, b)
print_steps(code)
assert steps_in(code) == ["a kernel that Inductor wrote"]
assert_close(result, around_function(a, b))

# %%
# Making ``muladd`` an operator is a mistake, and the next block makes it on purpose. The result is
# still right, but the compiler cannot fuse across a step that it cannot see into.


# WRONG: these are PyTorch operations, so an operator only hides them from the compiler.
@torch.library.custom_op("course::muladd", mutates_args=())
def opaque_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return (a * b + c).contiguous()


@opaque_muladd.register_fake
def _(a: Tensor, b: Tensor, c: float) -> Tensor:
    # The shape and dtype of a * b + c, laid out in memory as contiguous() does.
    return torch.empty_like(a * b + c, memory_format=torch.contiguous_format)


def around_operator(a: Tensor, b: Tensor) -> Tensor:
    return opaque_muladd(a.abs(), b, 2.0).relu()


result, code = compile_and_read(around_operator, a, b)
print_steps(code)
assert ["course::muladd" in step for step in steps_in(code)] == [False, True, False]
assert_close(result, around_function(a, b))
# Whatever its name says, the first kernel reads one input, so it cannot be multiplying a by b.
assert re.search(r"(?m)^ +\w+_fused_\w+(?:\.run)?\((.*)", code)[1].count("arg") == 1

# %%
# The one step has become three. Step 1 computes only ``abs``, step 2 runs the operator's kernel
# just as eager mode would, and step 3 computes only ``relu``. Each step writes a whole tensor to
# memory for the next step to read.
#
# .. note::
#
#    To read the generated code for any program, set the environment variable
#    ``TORCH_LOGS=output_code``. Do not judge fusion by the names that you find there. Inductor puts
#    ``fused`` in these names even for a single operation, and may add the operator that *uses* the
#    kernel's result. Step 1 can therefore be called ``cpp_fused_abs_muladd_0``, although its body
#    holds nothing but ``abs``.
#
# The plain function has other advantages. It has gradients of every order, it runs on every device,
# and it works with :term:`vmap` (automatic batching) and :term:`autocast` (mixed precision), all
# because the operations inside it do. For an operator, you add each of those abilities yourself.
#
# Another gradient: write an ``autograd.Function``
# ------------------------------------------------
# :term:`Autograd <autograd>` is the part of PyTorch that computes gradients, and sometimes the true
# gradient is not the one that you want. The derivative of rounding is zero, so no layer before a
# rounding step can learn. Training a quantised model therefore rounds on the way forward, and lets
# the gradient pass unchanged on the way back.
#
# A ``torch.autograd.Function`` is a class in which you write both directions yourself.


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass  # This is the place to save what backward needs. Here it needs nothing.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad  # Take the output's gradient, and return the input's.


def gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the gradient of function(x).sum() with respect to x."""
    x = x.detach().requires_grad_()
    function(x).sum().backward()
    return x.grad


print("gradient of torch.round: ", gradient(torch.round, x))
print("gradient of RoundThrough:", gradient(RoundThrough.apply, x))
assert_close(gradient(torch.round, x), torch.zeros_like(x))
assert_close(gradient(RoundThrough.apply, x), torch.ones_like(x))

# %%
# Both directions use only PyTorch operations, so ``torch.compile`` can trace through the class and
# no operator is needed. The next block shows this with two options that the whole course uses.
#
# * ``fullgraph=True`` makes it an error if some of the code cannot be traced. Without this option,
#   ``torch.compile`` quietly runs such code in eager mode between two smaller graphs, which is
#   called a :term:`graph break`.
# * ``backend="aot_eager"`` traces in the same way as the default, but writes no new kernels. It
#   starts faster, so it suits a quick test.

compiled = torch.compile(lambda x: RoundThrough.apply(x), backend="aot_eager", fullgraph=True)
print("compiled gradient:", gradient(compiled, x))
print("expected:         ", torch.ones_like(x))
assert_close(gradient(compiled, x), torch.ones_like(x))

# %%
# Code that PyTorch cannot see: write an operator
# -----------------------------------------------
# Now return to Dawson's integral, ``F``, and suppose that you want to train through it. Its
# derivative is ``1 - 2 x F(x)``. The obvious first attempt is a plain function that calls SciPy.


def dawson_function(x: Tensor) -> Tensor:
    values = scipy.special.dawsn(x.numpy(force=True))
    return torch.as_tensor(values, device=x.device).contiguous()


values = dawson_function(x)
slope = 1 - 2 * x * values
print("F(x):          ", values)
print("its derivative:", slope)

# %%
# The values are right, but using this function in a loss is wrong, as the next block shows. The
# gradient of ``F(x) + x`` should be the derivative above, plus 1.

# WRONG: autograd cannot follow x through SciPy, so it treats F(x) as a constant.
found = gradient(lambda x: dawson_function(x) + x, x)
print("gradient:", found)
print("expected:", slope + 1)
assert not torch.allclose(found, slope + 1)

# %%
# The part of the gradient that comes from ``F`` is missing. As long as anything else in the loss
# has a gradient, no error tells you so. An ``autograd.Function`` supplies the missing part.


class Dawson(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return dawson_function(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, output = ctx.saved_tensors
        return grad * (1 - 2 * x * output)


found = gradient(lambda x: Dawson.apply(x) + x, x)
print("gradient:", found)
print("expected:", slope + 1)
assert_close(found, slope + 1)

# %%
# That is enough for training in eager mode. But ``torch.compile`` and ``torch.export`` trace
# *into* ``forward``, where they meet SciPy and have no data to give it. They need the fake kernel,
# and only an operator has one.
#
# The operator from the top of the page already has its fake kernel. ``register_autograd`` gives it
# a gradient too, from the same two functions that the class uses.

dawson_operator.register_autograd(Dawson.backward, setup_context=Dawson.setup_context)

compiled = torch.compile(lambda x: dawson_operator(x) + x, backend="aot_eager", fullgraph=True)
found = gradient(compiled, x)
print("compiled gradient:", found)
print("expected:         ", slope + 1)
assert_close(found, slope + 1)

# %%
# Try all three
# -------------
# There are now three ways to call SciPy: ``dawson_function``, ``Dawson.apply`` and
# ``dawson_operator``. The grid below comes from trying each of them with six features of PyTorch.
# "Yes" means that the feature ran and gave the right answer.
#
# * **eager** is an ordinary call, and **backward** is the gradient of that call.
# * **compile** is ``torch.compile`` with ``fullgraph=True``, and **export** is ``torch.export``.
# * **meta** is a call on the :term:`meta device`, whose tensors have no data. People use that
#   device to build a large model without allocating its memory.
# * **func.grad** is ``torch.func.grad``, which turns a function into one that returns its gradient.


# %% hidden
class Model(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def works(feature: str, model: Model) -> bool:
    try:
        match feature:
            case "eager":
                assert_close(model(x), values)
            case "backward":
                assert_close(gradient(lambda x: model(x) + x, x), slope + 1)
            case "compile":
                assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), values)
            case "export":
                program = torch.export.export(model, (torch.zeros_like(x),))
                assert_close(program.module()(x), values)
            case "meta":
                assert model(x.to("meta")).shape == x.shape
            case "func.grad":
                assert_close(torch.func.grad(lambda x: model(x).sum())(x), slope)
    except (AssertionError, RuntimeError, TypeError):
        return False
    return True


features = ["eager", "backward", "compile", "export", "meta", "func.grad"]
routes = {
    "plain function": Model(dawson_function),
    "autograd.Function": Model(Dawson.apply),
    "custom operator": Model(dawson_operator),
}
passed = {name: [f for f in features if works(f, model)] for name, model in routes.items()}
for name, names in passed.items():
    print(f"{name:17} works with: {', '.join(names)}")

assert passed["plain function"] == ["eager"]
assert passed["autograd.Function"] == ["eager", "backward", "func.grad"]
assert passed["custom operator"] == ["eager", "backward", "compile", "export", "meta"]

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("A grid of which PyTorch features work with each of three ways to wrap SciPy")
for row, name in enumerate(routes):
    for column, feature in enumerate(features):
        text, color = ("yes", "tab:blue") if feature in passed[name] else ("no", "0.9")
        ax.add_patch(plt.Rectangle((column - 0.46, row - 0.44), 0.92, 0.88, color=color))
        ink = "white" if text == "yes" else "0.3"
        ax.text(column, row, text, ha="center", va="center", color=ink, fontsize=14)
ax.set(xlim=(-0.5, len(features) - 0.5), ylim=(len(routes) - 0.5, -0.5))
ax.set_xticks(range(len(features)), features)
ax.set_yticks(range(len(routes)), list(routes), fontsize=12)
ax.tick_params(length=0, labeltop=True, labelbottom=False)
ax.spines[:].set_visible(False)
ax.set_title("What works when the kernel is outside PyTorch")
plt.show()

# %%
# Only the operator can be compiled as one graph, exported or run on the meta device. If your code
# is outside PyTorch and you need any of those three, you need an operator.
#
# The finished operator
# ---------------------
# Keep the three lines after the imports. Without them, ``torch.compile`` goes on using your old
# fake kernel and gradient after you have edited them, as :ref:`the next page <edited-rules>`
# explains.
#
# This block holds the kernel, the fake kernel and the gradient together. It adds a check of the
# dtype, because SciPy returns floats for integers, and the fake kernel promises the input's dtype.
# It also refuses :term:`forward mode`, a second kind of derivative, for which it has no formula.

# %% finished
import hashlib
import os
from pathlib import Path
from typing import Any

import scipy.special
import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


def check(x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"dawson: expected float32 or float64, got {x.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("dawson has no forward-mode derivative")


@torch.library.custom_op("my_ops::dawson", mutates_args=())
def dawson(x: Tensor) -> Tensor:
    check(x)
    values = scipy.special.dawsn(x.numpy(force=True))
    # contiguous() lays the result out in memory as the fake kernel's new_empty does.
    return torch.as_tensor(values, device=x.device).contiguous()


@dawson.register_fake
def _(x: Tensor) -> Tensor:
    check(x)
    return x.new_empty(x.shape)


def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def backward(ctx: Any, grad: Tensor) -> Tensor:
    x, output = ctx.saved_tensors
    return grad * (1 - 2 * x * output)


dawson.register_autograd(backward, setup_context=setup_context)

points = torch.linspace(-2, 2, 5, requires_grad=True)
heights = dawson(points)
heights.sum().backward()
print("values:  ", heights.detach())
print("gradient:", points.grad)

# %% hidden
assert_close(heights, values.cpu())
assert_close(points.grad, slope.cpu())
for sample in (torch.randn(3, 4, device=device).T, x[0], x[:0]):
    sample = sample.double().requires_grad_()
    torch.library.opcheck(dawson, (sample,), test_utils=("test_schema", "test_faketensor"))
    assert torch.autograd.gradcheck(dawson, (sample,))
for where in (device, "meta"):
    try:
        dawson(torch.arange(3, device=where))
    except TypeError as error:
        assert "expected float32 or float64" in str(error)
    else:
        raise AssertionError("integers were accepted")

# %%
# Limits
# ------
# * "Compile" in the grid means ``fullgraph=True``. Without that option, ``torch.compile`` breaks
#   the graph at the SciPy call and runs the call in eager mode. If you never export, and can afford
#   the break, an ``autograd.Function`` is enough.
# * An operator has only the abilities that you register for it. This one fails under
#   ``torch.func.grad``, where the ``autograd.Function`` works; :doc:`/course/python/forward_mode`
#   closes that gap. Some missing abilities give a wrong number instead of an error, and the Python
#   part of this course goes through them one by one.
# * Speed alone is a reason to write a kernel in two cases: you have measured ``torch.compile`` on
#   the plain function and it is not fast enough, or you cannot compile at all.
#   :doc:`/docs/benchmarks` has such measurements.
#
# What to read next
# -----------------
# :doc:`/course/python/first_operator` builds an operator step by step. What it teaches also holds
# for a kernel in :doc:`C++ </course/cpp/first_cpp_operator>` or
# :doc:`Triton </course/triton/first_triton_operator>`, so read it first whichever you have.
#
# :doc:`/docs/choosing` puts all the ways to write an operator in one table, and the
# :doc:`glossary </docs/glossary>` explains every term. The first pages need nothing from Opwright
# itself. When a page does, :doc:`/docs/install` says how to get it.
