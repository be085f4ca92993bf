"""
Do you need a custom operator?
==============================

Often you do not. Compare a plain function, an ``autograd.Function`` and a custom operator, and
see what each one can do.

A custom operator is a function that PyTorch treats as a single step and never looks into. That
is its use and its cost. One question decides most cases: *can PyTorch see all the work?* At the
end of this page you will have tried the three answers:

* It can, and its gradient is the one you want: write a **plain function**.
* It can, but you want another gradient: write an **autograd.Function**.
* It cannot, because the work is done by C++, CUDA or another library: write an **operator**.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
    import scipy.special
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install matplotlib scipy`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
# A CUDA build of torch logs a notice when it compiles on a machine with no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)

# %%
# PyTorch operations: write a function
# ------------------------------------
# ``a * b + c`` is the usual first custom kernel, in this course too. Eager PyTorch runs it as two
# kernels, with a temporary tensor between them, so fusing the two looks like a job for you. It is
# not: ``torch.compile`` does it by itself.
#
# ``run_and_get_code`` is a private helper that returns the code that Inductor, the default
# compiler, generated. Setting ``TORCH_LOGS=output_code`` prints the same code for any program.

from torch._inductor.utils import run_and_get_code


def muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


def generated_kernels(function: Callable[..., Tensor], *args: Any) -> list[str]:
    """Compile a function, check it against eager mode, and name the kernels made for it."""
    result, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *args)
    assert_close(result, function(*args))
    return re.findall(r"^(\w+_fused_\w+) = ", code, flags=re.MULTILINE)


a, b = torch.randn(2, 1000, device=device)
kernels = generated_kernels(muladd, a, b, 2.0)
print(kernels)
assert len(kernels) == 1

# %%
# The function also has gradients of every order, ``vmap``, autocast and every device, because the
# operations in it do.
#
# An operator would make this code worse. The compiler cannot fuse across something that it
# cannot see into, so the work before and after the operator needs kernels of its own.


@torch.library.custom_op("course::muladd", mutates_args=())
def opaque_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return (a * b + c).contiguous()


@opaque_muladd.register_fake
def _(a: Tensor, b: Tensor, c: float) -> Tensor:
    return torch.empty_like(a * b + c, memory_format=torch.contiguous_format)


around_function = generated_kernels(lambda a, b: muladd(a.abs(), b, 2.0).relu(), a, b)
around_operator = generated_kernels(lambda a, b: opaque_muladd(a.abs(), b, 2.0).relu(), a, b)
print("with the function:", around_function)
print("with the operator:", around_operator, "and the operator between them")
assert (len(around_function), len(around_operator)) == (1, 2)

# %%
# Another gradient: write an ``autograd.Function``
# ------------------------------------------------
# The derivative of rounding is zero, so nothing before it can learn. Quantised training rounds
# on the way forward and lets the gradient pass on the way back. Both directions are PyTorch
# operations, so ``torch.compile`` traces through them and no operator is needed.


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


x = torch.linspace(-2, 2, 5, device=device)
# The aot_eager backend traces as Inductor does, but generates no code, so it starts faster.
compiled = torch.compile(lambda x: RoundThrough.apply(x), backend="aot_eager", fullgraph=True)
print("torch.round: ", gradient(torch.round, x))
print("RoundThrough:", gradient(compiled, x))
assert_close(gradient(torch.round, x), torch.zeros_like(x))
assert_close(gradient(compiled, x), torch.ones_like(x))

# %%
# Code that PyTorch cannot see: write an operator
# -----------------------------------------------
# SciPy has Dawson's integral, ``F``, and PyTorch does not. SciPy reads the tensor's memory
# directly, as a C++ or CUDA kernel would. The derivative is ``1 - 2 x F(x)``.
#
# The first attempt is a plain function. Its values are right. Its gradient is missing, and when
# anything else in the loss has a gradient, no error tells you so.


def dawson_function(x: Tensor) -> Tensor:
    values = scipy.special.dawsn(x.numpy(force=True))
    return torch.from_numpy(np.array(values, order="C")).to(x.device)


values = dawson_function(x)
slope = 1 - 2 * x * values

found = gradient(lambda x: dawson_function(x) + x, x)
print("found:   ", found)
print("expected:", slope + 1)
assert not torch.allclose(found, slope + 1)

# %%
# An ``autograd.Function`` supplies the gradient.


def save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def backward(ctx: Any, grad: Tensor) -> Tensor:
    x, output = ctx.saved_tensors
    return grad * (1 - 2 * x * output)


class Dawson(torch.autograd.Function):
    forward = staticmethod(dawson_function)
    setup_context = staticmethod(save)
    backward = staticmethod(backward)


# %%
# An operator takes the same three pieces and one more: a *fake kernel*, which describes the
# output without computing it. That is what the compiler and the exporter were missing.

dawson_operator = torch.library.custom_op("course::dawson", dawson_function, mutates_args=())
dawson_operator.register_autograd(backward, setup_context=save)


@dawson_operator.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


# %%
# Try all three
# -------------
# Each check uses one feature of PyTorch and compares the result with the expected one.
# "Meta" is the device whose tensors have no data, used to build a model without allocating it.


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
    print(f"{name:18}", ", ".join(names))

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
# Limits
# ------
# * "Compile" here means ``fullgraph=True``. Without it, ``torch.compile`` splits the graph at code
#   that it cannot trace and runs that code eagerly. If you never export and can afford the split,
#   an ``autograd.Function`` is enough.
# * An operator has only the abilities that you register. This one fails under
#   ``torch.func.grad``, where the ``autograd.Function`` works; :doc:`/course/python/forward_mode`
#   closes that gap. Some missing rules give a wrong number instead of an error, and the Python
#   part of this course goes through them one by one.
# * Speed is a reason to write a kernel only once you have measured ``torch.compile`` on the plain
#   function and it is not enough, or when you cannot compile. See :doc:`/docs/benchmarks`.
#
# What to read next
# -----------------
# :doc:`/course/python/first_operator` builds an operator step by step. The rules that it
# introduces are the same for a kernel in :doc:`C++ </course/cpp/first_cpp_operator>` or
# :doc:`Triton </course/triton/first_triton_operator>`. :doc:`/docs/choosing` puts all the routes
# in one table.
