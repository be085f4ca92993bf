"""
Forward mode and torch.func
===========================

With only ``register_autograd``, a forward-mode derivative is silently zero and
``torch.func.grad`` raises. See both, fix most of it with public API, and fix the rest as the C++
template does.

Reverse mode carries a gradient from the output back to the inputs. Forward mode carries a
*tangent* from the inputs to the output, and needs a formula of its own. ``torch.func`` builds
``jvp``, ``jacfwd`` and ``hessian`` on it. At the end of this page you will have a table, made by
running each case, of what works under each of three ways to register derivatives.
"""

import re
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    import extension_cpp
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_cpp: run `pip install ./extension_cpp` in the Opwright checkout."
    ) from error

mymuladd, device = extension_cpp.ops.mymuladd, extension_cpp.kernel_device()
torch.manual_seed(0)
# Forward mode itself calls this deprecated function when it is first used.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")


def show(error: Exception, pattern: str) -> None:
    """Print the part of an error message that matters."""
    print(textwrap.fill(re.search(pattern, str(error))[0], 88))


# %%
# The reference and the operator
# ------------------------------
# The operator is ``a * b + c`` for two tensors of one shape, with all that the earlier pages
# added: a fake kernel, a backward formula and a ``vmap`` rule.

MulAdd = Callable[[Tensor, Tensor, float], Tensor]


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


@torch.library.custom_op("course::muladd", mutates_args=())
def operator(a: Tensor, b: Tensor, c: float) -> Tensor:
    values = np.multiply(a.numpy(force=True), b.numpy(force=True)) + c
    return a.new_empty(a.shape).copy_(torch.as_tensor(values))


@operator.register_fake
def _(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a.new_empty(a.shape)


@operator.register_vmap
def _(info: Any, in_dims: tuple, a: Tensor, b: Tensor, c: float) -> tuple[Tensor, int]:
    a, b = (
        t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip((a, b), in_dims[:2], strict=True)
    )
    return operator(a, b, c), 0


def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None


operator.register_autograd(backward, setup_context=setup_context)

a, b = (torch.randn(3, dtype=torch.float64, device=device, requires_grad=True) for _ in "ab")
torch.library.opcheck(operator, (a, b, 1.0))
assert gradcheck(operator, (a, b, 1.0)) and gradgradcheck(operator, (a, b, 1.0))

# %%
# The silent zero
# ---------------
# It passes every usual check. Now differentiate ``x ** 3 - x``, built from it, in forward mode.


def cubic(muladd: MulAdd) -> Callable[[Tensor], Tensor]:
    return lambda x: muladd(muladd(x, x, -1.0), x, 0.0)


def jvp(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return func.jvp(function, (x,), (torch.ones_like(x),))[1]


x = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64, device=device)
print("reference:", jvp(cubic(reference), x).tolist())
print("operator: ", jvp(cubic(operator), x).tolist())
assert not jvp(cubic(operator), x).any()

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
fig.set_label("A cubic with tangent lines from jvp: true for the reference, flat for the operator")
line, step = torch.linspace(-1.4, 1.4, 100), torch.tensor([-0.3, 0.3])
panels = [("plain PyTorch", reference, "tab:blue"), ("register_autograd", operator, "tab:orange")]
for ax, (title, muladd, color) in zip(axes, panels, strict=True):
    function = cubic(muladd)
    ax.plot(line, function(line), color="0.6", lw=2)
    for at, value, slope in torch.stack([x, function(x), jvp(function, x)], dim=1).tolist():
        ax.plot(at + step, value + slope * step, color=color, lw=4)
        ax.plot(at, value, "o", color="black")
    ax.set(title=f"jvp with {title}", xlabel="x")
plt.show()

# %%
# There is no error and no warning. The kernel's result carries no tangent, and PyTorch reads that
# as zero. ``gradcheck`` finds it only if you ask it to.

try:
    gradcheck(operator, (a, b, 1.0), check_forward_ad=True)
except RuntimeError as error:
    show(error, "Jacobian computed with forward mode mismatch")
else:
    raise AssertionError("forward mode worked without a formula")

# %%
# The reverse-mode half of ``torch.func`` at least fails aloud. The message is about a class that
# ``register_autograd`` made internally, so passing ``setup_context`` does not help.

try:
    func.grad(lambda x: cubic(operator)(x).sum())(x)
except RuntimeError as error:
    show(error, "In order to use.*?staticmethod")
else:
    raise AssertionError("torch.func.grad worked with register_autograd")

# %%
# The public fix
# --------------
# An ``autograd.Function`` can have a forward-mode formula, ``jvp``, and ``torch.func`` accepts it.
# Put one around the operator. ``generate_vmap_rule`` batches it by way of the operator's own rule.


class MulAddFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, c: float) -> Tensor:
        return operator(a, b, c)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = ctx.saved_tensors
        # A formula that calls a kernel must call its wrapper, or the next derivative is lost.
        return wrapper(grad, b, 0.0), wrapper(grad, a, 0.0), None

    @staticmethod
    def jvp(ctx: Any, tangent_a: Tensor, tangent_b: Tensor, _: None) -> Tensor:
        a, b = ctx.saved_tensors
        return tangent_a * b + a * tangent_b


# %%
# ``torch.compile`` cannot trace a ``Function`` that has a ``jvp``.

try:
    torch.compile(lambda: MulAddFunction.apply(a, b, 1.0), backend="aot_eager", fullgraph=True)()
except RuntimeError as error:
    show(error, "Dynamo does not support tracing.*")
else:
    raise AssertionError("torch.compile traced a custom jvp")

# %%
# ``allow_in_graph`` tells the compiler's first stage to record the call without reading it. The
# next stage traces through it and finds the operator. Give users this function, not the operator.


@torch.compiler.allow_in_graph
def wrapper(a: Tensor, b: Tensor, c: float) -> Tensor:
    return MulAddFunction.apply(a, b, c)


assert_close(jvp(cubic(wrapper), x), jvp(cubic(reference), x))
assert gradcheck(wrapper, (a, b, 1.0), check_forward_ad=True)

# %%
# Where the public fix stops
# --------------------------
# Two silent zeros remain. PyTorch runs a ``jvp`` method with forward mode off, so forward mode over
# forward mode is lost. And an exported program holds the operator without its wrapper.


class Model(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def jvp_of_jvp(function: Callable[[Tensor], Tensor]) -> Tensor:
    return jvp(lambda x: jvp(function, x), x)


def jvp_of_export(function: Callable[[Tensor], Tensor]) -> Tensor:
    return jvp(torch.export.export(Model(function), (x,)).module(), x)


for case in (jvp_of_jvp, jvp_of_export):
    found, expected = case(cubic(wrapper)), case(cubic(reference))
    print(f"{case.__name__:14} {found.tolist()} should be {expected.tolist()}")
    assert expected.any() and not found.any()

# %%
# The template's fix
# ------------------
# A built-in operator has neither gap because its derivatives live inside it, in the kernel that it
# has for the dispatcher's autograd layer. ``extension_cpp`` gives its operators such a kernel. An
# operator's own file has the two functions that ``register_autograd`` takes, plus a ``jvp``:
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py derivatives
#
# ``register_derivatives`` makes the kernel from them. It records the derivative for the transform
# that is running, then passes the call down with both modes as the caller had them, so that the
# next transform can do the same. PyTorch has no public API for this, and the template keeps the
# private names in one file:
#
# .. native:: extension_cpp/src/extension_cpp/_derivatives.py function

for case in (jvp_of_jvp, jvp_of_export):
    assert_close(case(cubic(mymuladd)), case(cubic(reference)))
assert gradcheck(mymuladd, (a, b, 1.0), check_forward_ad=True)
assert gradgradcheck(mymuladd, (a, b, 1.0), check_fwd_over_rev=True)

# %%
# Check it
# --------
# Run every transform on all three, and compare with the same transform of the reference.


def dual_tensor(function: Callable[[Tensor], Tensor]) -> Tensor:
    with forward_ad.dual_level():
        output = function(forward_ad.make_dual(x, torch.ones_like(x)))
        tangent = forward_ad.unpack_dual(output).tangent
    return torch.zeros_like(x) if tangent is None else tangent


def compiled_jvp(function: Callable[[Tensor], Tensor]) -> Tensor:
    torch.compiler.reset()
    return torch.compile(lambda x: jvp(function, x), backend="aot_eager", fullgraph=True)(x)


cases = {
    "backward": lambda f: torch.autograd.functional.jacobian(f, x),
    "func.jacrev": lambda f: func.jacrev(f)(x),
    "vmap of grad": lambda f: func.vmap(func.grad(f))(x),
    "func.hessian": lambda f: func.hessian(f)(x),
    "func.jvp": lambda f: jvp(f, x),
    "func.jacfwd": lambda f: func.jacfwd(f)(x),
    "dual tensor": dual_tensor,
    "compiled jvp": compiled_jvp,
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f))(x),
    "jvp of export": jvp_of_export,
}


def outcome(case: Callable, muladd: MulAdd, expected: Tensor) -> str:
    try:
        return "right" if torch.allclose(case(cubic(muladd)), expected) else "WRONG"
    except RuntimeError:
        return "raises"


table = {}
print(f"{'':18}{'register_autograd':19}{'public fix':12}template")
for name, case in cases.items():
    expected = case(cubic(reference))
    table[name] = [outcome(case, muladd, expected) for muladd in (operator, wrapper, mymuladd)]
    print("{:18}{:19}{:12}{}".format(name, *table[name]))

bare, public, fixed = (list(column) for column in zip(*table.values(), strict=True))
assert bare == ["right"] + 3 * ["raises"] + 6 * ["WRONG"]
assert public == 8 * ["right"] + 2 * ["WRONG"]
assert fixed == 10 * ["right"]

# %%
# Limits
# ------
# * If your users need only ``backward``, ``register_autograd`` is enough. Say in your documentation
#   that forward mode gives zeros, because PyTorch will not.
# * The public fix protects only callers of the wrapper. Anyone who calls the operator through
#   ``torch.ops`` gets the first column.
# * The template's fix depends on private names. On a release that lacks them it falls back to
#   ``register_autograd`` and warns that forward mode and ``torch.func`` are lost.
#   :doc:`/docs/support` lists the releases that are tested.
#
# What to read next
# -----------------
# :doc:`/course/python/autocast` covers the last of the dispatcher's layers.
# :doc:`/course/cpp/first_cpp_operator` builds the ``mymuladd`` used here.
