"""
A first Triton operator
=======================

Write ``a * b + c`` as a Triton kernel, give it to PyTorch in three ways, and see what the compiler
gets from each.

:You will build: ``my_ops::muladd``, an operator that runs a Triton kernel, with a gradient and a
   CPU implementation.
:You need: torch, triton, numpy, matplotlib
:Read first: :doc:`/course/python/first_operator` and :doc:`/course/python/autograd`

A :term:`Triton` :term:`kernel` is a Python function that is compiled for a GPU. At the end of this
page you will have one as an :term:`operator`, and will know when a bare kernel is enough. You need
no GPU: without one, Triton's interpreter runs the same kernel on CPU tensors.
"""

# %% hidden
import os

import torch

# The next cell shows the reader these two settings. They must also precede the imports below.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

try:
    import matplotlib.pyplot as plt
    import triton
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install triton matplotlib`.") from error

from torch.testing import assert_close

KERNEL = "triton_kernel_wrapper_functional"
torch.manual_seed(0)

# %%
# Run this block first, in a new process, because ``TRITON_INTERPRET`` has no effect once Triton has
# been imported. Triton also reads a kernel's source code, so run the blocks from a file or in a
# notebook, and not at Python's ``>>>`` prompt.

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

# Triton reads this when it is imported, and parts of torch import it. So set it first.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Let a multiply and an add become one instruction. Triton 3.9 warns if this is left unsaid.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

import triton
import triton.language as tl
from functorch.compile import aot_function, make_boxed_func
from torch import Tensor
from torch.library import custom_op, triton_op, wrap_triton
from triton.backends.compiler import GPUTarget

device = "cpu" if triton.knobs.runtime.interpret else "cuda"

# %%
# The reference
# -------------
# In :term:`eager mode`, PyTorch runs this :term:`reference` as two kernels, with a temporary
# between them. One kernel needs no temporary. ``torch.compile`` would :term:`fuse <fusion>` so
# small a case by itself (:doc:`/course/start/do_you_need_one`); it is here because it leaves the
# plumbing in view.


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


def report(result: Tensor, expected: Tensor) -> str:
    return f"largest difference from the reference {(result - expected).abs().max():.1e}"


# An odd size, so that the last block is not full.
a, b = torch.randn(2, 37, 61, device=device).unbind()

# %%
# The kernel
# ----------
# A launch starts a *grid* of *programs*. All run the same code, each on its own block of elements.


@triton.jit
def muladd_kernel(
    a: tl.tensor,  # a tensor arrives as a pointer to its first element, and nothing else
    b: tl.tensor,
    c: tl.tensor,  # a number: float32 in eager mode, but float64 from some releases of Inductor
    out: tl.tensor,
    numel: tl.tensor,
    BLOCK: tl.constexpr,  # known when compiling: each value makes a new kernel
) -> None:
    # Which program is this? The id has 32 bits. Widen it, or offsets wrap at 2**31 elements.
    program = tl.program_id(0).to(tl.int64)
    # The BLOCK elements that belong to this program.
    offsets = program * BLOCK + tl.arange(0, BLOCK)
    # The last block hangs over the end. Loads and stores skip the places where this is false.
    mask = offsets < numel
    # Compute in float32, also for half-precision tensors.
    x = tl.load(a + offsets, mask).to(tl.float32)
    y = tl.load(b + offsets, mask).to(tl.float32)
    # The store rounds to the dtype of `out`.
    tl.store(out + offsets, x * y + tl.cast(c, tl.float32), mask)


BLOCK = 1024

# %% hidden
fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("A tensor's elements split into blocks, one for each program; the last is masked")
for program in range(triton.cdiv(a.numel(), BLOCK)):
    start = program * BLOCK
    used = min(BLOCK, a.numel() - start)
    ax.barh(program, used, left=start, color="tab:blue")
    ax.barh(program, BLOCK - used, left=start + used, color="white", edgecolor="gray", hatch="//")
ax.axvline(a.numel(), color="tab:red")
ax.text(a.numel(), 0, " numel", color="tab:red", va="center", fontsize=13)
ax.text(start + (used + BLOCK) / 2, program, "masked", ha="center", backgroundcolor="white")
ax.set_yticks(range(program + 1), [f"program {i}" for i in range(program + 1)], fontsize=13)
ax.set(xlabel="offset in memory", xlim=(0, start + BLOCK), title="One block for each program")
ax.invert_yaxis()
plt.show()

# %%
# Without a GPU, PyTorch needs two things before it can :term:`trace <tracing>` this kernel: an
# object of Triton's compiled kind, and the name of a GPU to analyse the kernel for. Run this block
# again whenever you define the kernel again. With a GPU, it does nothing.

if device == "cpu":
    interpreted = muladd_kernel
    muladd_kernel = triton.JITFunction(interpreted.fn)  # what PyTorch traces ...
    muladd_kernel.run = interpreted.run  # ... while the interpreter still does the running
    sm_90 = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: sm_90))

# %%
# A bare kernel
# -------------
# The shortest :term:`launcher` allocates the result and starts enough programs to cover it. This
# one is wrong, although it gives the right result here.


def bare(a: Tensor, b: Tensor, c: float) -> Tensor:
    out = a.new_empty(a.shape)
    # WRONG: this ignores the strides of a and b, and autograd never hears of it.
    muladd_kernel[(triton.cdiv(a.numel(), BLOCK),)](a, b, c, out, a.numel(), BLOCK)
    return out


print(report(bare(a, b, 0.5), reference(a, b, 0.5)))
assert_close(bare(a, b, 0.5), reference(a, b, 0.5))

# %%
# It looks finished, and is silently wrong in two ways. The kernel sees pointers and no
# :term:`strides <stride>`, so it reads a transposed tensor in the wrong order. And :term:`autograd`
# does not know that anything happened, so this part of a loss gives no gradient.

# WRONG: the kernel reads a.T as if it were a.
wrong = ~torch.isclose(bare(a.T, b.T, 0.5), reference(a.T, b.T, 0.5), atol=1e-5)
print(f"transposed input: {wrong.float().mean():.0%} of the elements are wrong")
assert wrong.any()

leaf = a.clone().requires_grad_()
(bare(leaf, b, 0.5).sum() + leaf.sum()).backward()  # WRONG: only leaf.sum() gives a gradient
print(f"gradient: {leaf.grad[0, 0]:.3f}, expected {b[0, 0] + 1:.3f}")
assert not torch.allclose(leaf.grad, b + 1)

# %%
# The first fault is the launcher's to fix. It must refuse what the kernel cannot do, lay out the
# memory as the kernel expects, and choose the GPU: Triton launches on the current one, wherever
# the tensors are. ``wrap_triton`` changes nothing in an ordinary call. It lets a tracer record the
# launch.


def launch(a: Tensor, b: Tensor, c: float) -> Tensor:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        raise ValueError("muladd: a and b must have one shape, dtype and device")
    if a.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"muladd: expected float32, float16 or bfloat16, got {a.dtype}")
    out = a.new_empty(a.shape)
    grid = (triton.cdiv(a.numel(), BLOCK),)
    with torch.cuda.device_of(a):
        wrap_triton(muladd_kernel)[grid](a.contiguous(), b.contiguous(), c, out, a.numel(), BLOCK)
    return out


print("transposed input:", report(launch(a.T, b.T, 0.5), reference(a.T, b.T, 0.5)))
assert_close(launch(a.T, b.T, 0.5), reference(a.T, b.T, 0.5))

# %%
# Two kinds of operator
# ---------------------
# For the second fault, make the launcher an operator, to which you can attach
# :term:`rules <rule>`. With ``custom_op`` the body is hidden from PyTorch, so it needs a
# :term:`fake kernel` to describe the result.


@custom_op("course::muladd_opaque", mutates_args=())
def muladd_opaque(a: Tensor, b: Tensor, c: float) -> Tensor:
    return launch(a, b, c)


@muladd_opaque.register_fake
def _(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a.new_empty(a.shape)


# %%
# With ``triton_op`` PyTorch traces the body, which therefore serves as the fake kernel too. It may
# hold only PyTorch operators and kernels in ``wrap_triton``, and cannot read a tensor's values.


@triton_op("course::muladd", mutates_args=())
def muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return launch(a, b, c)


# %%
# Both take a gradient formula, the :term:`backward`, in the same way. With it, the gradient that
# the bare kernel lost comes out right.


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None


for name, op in {"custom_op": muladd_opaque, "triton_op": muladd}.items():
    op.register_autograd(backward, setup_context=setup_context)
    leaf = a.clone().requires_grad_()
    (op(leaf, b, 0.5).sum() + leaf.sum()).backward()
    print(f"{name}: gradient {leaf.grad[0, 0]:.3f}, expected {b[0, 0] + 1:.3f}")
    assert_close(leaf.grad, b + 1)

# %% hidden
inputs = a.T.clone().requires_grad_(), b.T.clone().requires_grad_()
grad = torch.randn_like(a.T)
for op in (muladd_opaque, muladd):
    result, expected = op(*inputs, 0.5), reference(*inputs, 0.5)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (result, expected)))
    torch.library.opcheck(op, (*inputs, 0.5))

# %%
# What the compiler sees
# ----------------------
# ``aot_function`` is the stage of ``torch.compile`` that makes the :term:`graph` for
# :term:`Inductor`. Here its compiler only notes the calls in that graph. The second argument is
# transposed, so the launcher has to copy it.


def calls_in(graph: torch.fx.Graph) -> list[str]:
    names = (str(node.target) for node in graph.nodes if node.op == "call_function")
    return [name.removesuffix(".default") for name in names if "getitem" not in name]


def traced(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> list[str]:
    calls = []

    def note(module: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        calls.extend(calls_in(module.graph))
        return make_boxed_func(lambda a, b: [torch.empty_like(a)])  # nothing is run

    aot_function(lambda a, b: function(a, b, 0.5), note)(a, b)
    return calls


strided = b.T.contiguous().T
routes = {"launcher": launch, "custom_op": muladd_opaque, "triton_op": muladd}
seen = {name: traced(function, a, strided) for name, function in routes.items()}
for name, calls in seen.items():
    print(f"{name:10} {', '.join(calls)}")

assert seen["custom_op"] == ["course.muladd_opaque"]
assert KERNEL in seen["triton_op"] and seen["triton_op"] == seen["launcher"]

# %%
# The ``custom_op`` is one closed box, which compiled code calls through the :term:`dispatcher` and
# your Python. The ``triton_op`` has dissolved into the same graph as the plain launcher, where
# ``triton_kernel_wrapper_functional`` is the launch. So Inductor plans the allocation, can fuse the
# copy into whatever produced ``b``, and launches the kernel itself. By default it leaves the
# kernel's code as it is.
#
# ``torch.export`` keeps even a ``triton_op`` whole, so a saved program holds its name and no
# Triton source.


class Model(torch.nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return muladd(a, b, 0.5)


exported = torch.export.export(Model(), (a, b))
print("the exported graph calls", *calls_in(exported.graph))
assert calls_in(exported.graph) == ["course.muladd"]
assert_close(exported.module()(a, b), reference(a, b, 0.5))

# Inductor cannot build an interpreted kernel. "aot_eager" runs the same graph as it stands.
backend = "inductor" if device == "cuda" else "aot_eager"
compiled = torch.compile(Model(), backend=backend, fullgraph=True)
print("compiled:", report(compiled(a, strided), reference(a, b, 0.5)))
assert_close(compiled(a, strided), reference(a, b, 0.5))

# %%
# .. list-table::
#    :header-rows: 1
#
#    * - Use
#      - When
#    * - A bare kernel
#      - You need no rule for autograd, :term:`vmap` or a tensor subclass. On a machine with a
#        GPU, ``torch.compile`` recognises the launch even without ``wrap_triton``.
#    * - ``triton_op``
#      - You need such rules, or want to save an exported program. This is the usual choice.
#    * - ``custom_op``
#      - The launcher cannot be traced: it reads values, or calls another library.
#
# Add a CPU kernel
# ----------------
# Your users' CPU tensors have no interpreter behind them. The obvious way to serve them is
# ``register_kernel``. In eager mode it works, but the next block is wrong for compiled code.

cpu_calls = []


@triton_op("course::muladd_registered", mutates_args=())
def muladd_registered(a: Tensor, b: Tensor, c: float) -> Tensor:
    return launch(a, b, c)


@muladd_registered.register_kernel("cpu")  # WRONG: the compiler never looks at this kernel
def muladd_cpu(a: Tensor, b: Tensor, c: float) -> Tensor:
    cpu_calls.append(a.shape)
    return reference(a, b, c).contiguous()


result, expected = muladd_registered(a.cpu(), b.cpu(), 0.5), reference(a.cpu(), b.cpu(), 0.5)
print(f"calls of the CPU kernel: {len(cpu_calls)}; {report(result, expected)}")
assert_close(result, expected)
assert len(cpu_calls) == 1

# %%
# The compiler opens a ``triton_op`` before any device is looked at. So the graph below is wrong:
# for the same CPU tensors it still launches the Triton kernel, which fails once nothing interprets
# it.

calls = traced(muladd_registered, a.cpu(), b.cpu())  # WRONG: a Triton launch on CPU tensors
print("with register_kernel:", ", ".join(calls))
assert KERNEL in calls and len(cpu_calls) == 1

# %%
# So choose in the body, which both eager mode and the compiler go through. Return the same strides
# from both branches. A CPU kernel that cannot be traced goes in a ``custom_op`` of its own, called
# from that branch.


@triton_op("course::muladd_anywhere", mutates_args=())
def muladd_anywhere(a: Tensor, b: Tensor, c: float) -> Tensor:
    if a.is_cpu:
        return reference(a, b, c).contiguous()
    return launch(a, b, c)


muladd_anywhere.register_autograd(backward, setup_context=setup_context)

calls = traced(muladd_anywhere, a.cpu(), b.cpu())
print("with a branch:", ", ".join(calls))
assert KERNEL not in calls

# %% hidden
for where in {"cpu", device}:
    x, y = (t.detach().to(where).requires_grad_() for t in inputs)
    result = muladd_anywhere(x, y, 0.5)
    assert_close(result, reference(x, y, 0.5))
    assert_close(torch.autograd.grad(result.sum(), (x, y)), (y, x))
    torch.library.opcheck(muladd_anywhere, (x, y, 0.5))

# %% finished
# The finished operator
# ---------------------
# This block holds the kernel, its launcher, the checks, the CPU branch and the backward. The body
# of the ``triton_op`` is also its fake kernel. Run the block from a file or a notebook cell, and
# keep its first lines ahead of anything that imports Triton.
#
# CPU tensors take the operator's PyTorch branch. So the block also calls the launcher directly,
# which tests the kernel under the interpreter if you have no GPU.

import os
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # only for testing the kernel without a GPU
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def my_muladd_kernel(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, out: tl.tensor, numel: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < numel
    x = tl.load(a + offsets, mask).to(tl.float32)
    y = tl.load(b + offsets, mask).to(tl.float32)
    tl.store(out + offsets, x * y + tl.cast(c, tl.float32), mask)


def launch_my_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    a, b = a.contiguous(), b.contiguous()  # the kernel sees no strides
    out = a.new_empty(a.shape)
    block = 1024
    grid = (triton.cdiv(a.numel(), block),)
    with torch.cuda.device_of(a):
        torch.library.wrap_triton(my_muladd_kernel)[grid](a, b, c, out, a.numel(), block)
    return out


@torch.library.triton_op("my_ops::muladd", mutates_args=())
def my_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        raise ValueError("muladd: a and b must have one shape, dtype and device")
    if a.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"muladd: expected float32, float16 or bfloat16, got {a.dtype}")
    if a.is_cpu:  # with the kernel's precision and the launcher's strides
        return (a.float() * b.float() + c).to(a.dtype).contiguous()
    return launch_my_muladd(a, b, c)


def my_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _ = inputs
    ctx.save_for_backward(a, b)


def my_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None  # c is a number, and has no gradient


my_muladd.register_autograd(my_backward, setup_context=my_setup_context)

device = "cpu" if triton.knobs.runtime.interpret else "cuda"
x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
y = my_muladd(x.T, x, 0.5)
y.sum().backward()
print(f"operator {y.tolist()}, expected {(x.T * x + 0.5).tolist()}")
print(f"launcher {launch_my_muladd(x.T, x, 0.5).tolist()}")
print(f"gradient {x.grad.tolist()}, expected {(2 * x.T).tolist()}")

# %% hidden
for dtype in (torch.float32, torch.float16):
    pair = a.to(dtype).T, b.T.to(dtype).contiguous()
    expected = reference(pair[0].float(), pair[1].float(), 0.5).to(dtype)
    results = my_muladd(*pair, 0.5), launch_my_muladd(*pair, 0.5)
    assert_close(results, (expected, expected))
    assert results[0].stride() == results[1].stride()

for where in {"cpu", device}:
    x, y = (t.detach().to(where).requires_grad_() for t in inputs)
    assert_close(torch.autograd.grad(my_muladd(x, y, 0.5).sum(), (x, y)), (y, x))
    torch.library.opcheck(my_muladd, (x, y, 0.5))

for pair in [(a, b[0]), (a.double(), b.double())]:
    try:
        my_muladd(*pair, 0.5)
    except (ValueError, TypeError) as error:
        assert "muladd:" in str(error)
    else:
        raise AssertionError("the operator accepted what its kernel cannot do")

# %%
# Limits
# ------
# * The interpreter checks your arithmetic and indexing. It shows no race and no speed, does not
#   report a store beyond the end of a tensor, and accepts some code that the compiler refuses.
# * The block that makes an interpreted kernel traceable is enough only for a kernel that calls no
#   other ``triton.jit`` function, and ``tl.sum`` is one.
# * This operator has no float64, :term:`broadcasting`, :term:`forward mode` or vmap rule.
#
# The ``extension_triton`` :term:`template` closes these gaps, as far as a CPU can. This is its
# launcher for the same operator:
#
# .. native:: extension_triton/src/extension_triton/ops/mymuladd.py launcher
#
# What to read next
# -----------------
# :doc:`/course/triton/triton_rms_norm` writes a kernel that is worth having, with its backward and
# autotuning. To start your own project from the template, run
# ``opwright new my_ops --template triton``.
