"""
A first Triton operator
=======================

Write ``a * b + c`` as a Triton kernel, and make it an operator that trains, compiles and exports.
Then do the same with an index, two results and a write.

:You will build: ``my_ops::muladd``, an operator that runs a Triton kernel on a GPU and plain
   PyTorch on a CPU, with a gradient and tests.
:You need: torch, triton, numpy, matplotlib, opwright
:Read first: :doc:`/course/python/first_operator` and :doc:`/course/python/autograd`

A :term:`Triton` :term:`kernel` is a Python function that is compiled for a GPU. At the end of this
page you will have one as an :term:`operator`, and will know when a bare kernel is enough. You need
no GPU.
"""

# %% hidden
import os

os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # saves a search for vector instructions

try:
    import matplotlib.pyplot as plt
    import triton

    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . triton numpy matplotlib` in Opwright's "
        "source folder."
    ) from error

import torch
from torch.testing import assert_close

KERNEL = "triton_kernel_wrapper_functional"
torch.manual_seed(0)

# %%
# Triton reads a kernel's source code, so run the blocks from a file or in a notebook, and not at
# Python's ``>>>`` prompt.
#
# This page launches every kernel inside ``with gpu():``. If you have a GPU, that does nothing. If
# not, it turns on Opwright's :term:`emulator`, which runs the same kernel on CPU tensors and checks
# every load and store. The operator itself does not depend on Opwright.

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from functorch.compile import aot_function, make_boxed_func
from torch import Tensor
from torch.library import custom_op, triton_op, wrap_triton

import opwright
from opwright.emulator import emulate

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu and not triton.knobs.runtime.interpret else "cpu"
gpu = contextlib.nullcontext if device == "cuda" else emulate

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


torch.manual_seed(0)
# An odd size, so that the last block is not full.
a, b = torch.randn(2, 37, 61, device=device).unbind()

# %%
# The kernel
# ----------
# A launch starts a :term:`grid` of *programs*. All run the same code, each on its own block of
# elements.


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
# A bare kernel
# -------------
# The shortest :term:`launcher` allocates the result and starts enough programs to cover it. It
# gives the right result for ``a`` and ``b``, and is silently wrong in two ways. The kernel sees
# pointers and no :term:`strides <stride>`, so it reads a transposed tensor in the wrong order. And
# :term:`autograd` does not know that anything happened, so this part of a loss gives no gradient.


def bare(a: Tensor, b: Tensor, c: float) -> Tensor:
    out = a.new_empty(a.shape)
    # WRONG: this ignores the strides of a and b, and autograd never hears of it.
    muladd_kernel[(triton.cdiv(a.numel(), BLOCK),)](a, b, c, out, a.numel(), BLOCK)
    return out


leaf = a.clone().requires_grad_()
with gpu():
    plain, transposed = bare(a, b, 0.5), bare(a.T, b.T, 0.5)
    (bare(leaf, b, 0.5).sum() + leaf.sum()).backward()
print("plain input:", report(plain, reference(a, b, 0.5)))
print("transposed input:", report(transposed, reference(a.T, b.T, 0.5)))
print(f"gradient: {leaf.grad[0, 0]:.3f}, expected {b[0, 0] + 1:.3f}")
assert_close(plain, reference(a, b, 0.5))
assert not torch.allclose(transposed, reference(a.T, b.T, 0.5), atol=1e-5)
assert not torch.allclose(leaf.grad, b + 1)

# %%
# Make it an operator
# -------------------
# The first fault is the launcher's to fix. It must refuse what the kernel cannot do, lay out the
# memory as the kernel expects, and choose the GPU: Triton launches on the current one, wherever the
# tensors are.
#
# For the second fault, ``triton_op`` makes the launcher an operator, to which you can attach
# :term:`rules <rule>`. It reads the :term:`schema` from the type annotations. The compiler
# :term:`traces <tracing>` the body, so you write no :term:`fake kernel`. In return the body may
# hold only PyTorch operators and kernels in ``wrap_triton``, and cannot read a tensor's values.


def check(a: Tensor, b: Tensor) -> None:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        raise ValueError("muladd: a and b must have one shape, dtype and device")
    if a.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"muladd: expected float32, float16 or bfloat16, got {a.dtype}")


def launch(a: Tensor, b: Tensor, c: float) -> Tensor:
    out = a.new_empty(a.shape)
    grid = (triton.cdiv(a.numel(), BLOCK),)
    with torch.cuda.device_of(a):
        wrap_triton(muladd_kernel)[grid](a.contiguous(), b.contiguous(), c, out, a.numel(), BLOCK)
    return out


@triton_op("course::muladd", mutates_args=())
def muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    check(a, b)
    return launch(a, b, c)


# %%
# Use ``wrap_triton`` only inside a ``triton_op``. There an ordinary call launches the kernel
# directly. Anywhere else, every call goes through the tracing machinery, which is slower and adds
# an entry to a table that is never emptied.
#
# Two functions give the operator its :term:`backward`. The first saves what the second needs, and
# the second returns a gradient for each argument. Now both faults are gone.


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None  # c is a number, and has no gradient


muladd.register_autograd(backward, setup_context=setup_context)

leaf = a.clone().requires_grad_()
with gpu():
    transposed = muladd(a.T, b.T, 0.5)
    (muladd(leaf, b, 0.5).sum() + leaf.sum()).backward()
print("transposed input:", report(transposed, reference(a.T, b.T, 0.5)))
print(f"gradient: {leaf.grad[0, 0]:.3f}, expected {b[0, 0] + 1:.3f}")
assert_close(transposed, reference(a.T, b.T, 0.5))
assert_close(leaf.grad, b + 1)

# %% hidden
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

with gpu():
    for function, growth in [(muladd, 0), (launch, 1)]:
        before = len(kernel_side_table.constant_args)
        function(a, b, 0.5)
        if isinstance(muladd_kernel, triton.JITFunction):  # not so with TRITON_INTERPRET=1
            assert len(kernel_side_table.constant_args) - before == growth

# %% test
# Test it
# -------
# You found those faults because this page told you where to look. The :term:`audit` looks for you.
# From one sample, it tries other layouts, sizes and dtypes, and checks the gradient and compiled
# code. It turns the emulator on by itself when there is no GPU. ``purpose="training"`` asks for the
# ordinary gradient, and not for :term:`forward mode` or second derivatives.

sample = torch.randn(5, 3, device=device), torch.randn(5, 3, device=device), 0.5
findings = opwright.audit(muladd, [sample], reference, purpose="training")
assert findings.ok, str(findings)
print(str(findings).splitlines()[0])

# %%
# What the compiler sees
# ----------------------
# The other way to make an operator is ``custom_op``. It hides its body from the compiler, and so
# needs a fake kernel. To compare the two, this block uses ``aot_function``, the stage of
# ``torch.compile`` that makes the :term:`graph` for :term:`Inductor`, and lists the calls in that
# graph. The second argument is transposed, so the launcher has to copy it.


@custom_op("course::muladd_opaque", mutates_args=())
def muladd_opaque(a: Tensor, b: Tensor, c: float) -> Tensor:
    return muladd(a, b, c)


muladd_opaque.register_fake(lambda a, b, c: a.new_empty(a.shape))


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
with gpu():
    seen = {"custom_op": traced(muladd_opaque, a, strided), "triton_op": traced(muladd, a, strided)}
for name, calls in seen.items():
    print(f"{name}: {', '.join(calls)}")
assert seen["custom_op"] == ["course.muladd_opaque"] and KERNEL in seen["triton_op"]

# %%
# The ``custom_op`` is one closed box, which compiled code calls through the :term:`dispatcher` and
# your Python. The ``triton_op`` has dissolved into its steps, of which
# ``triton_kernel_wrapper_functional`` is the launch. So Inductor plans the allocation, can fuse the
# copy into whatever produced ``b``, and launches the kernel itself.
#
# ``torch.export`` keeps even a ``triton_op`` whole, so a saved program holds its name and no
# Triton source.


class Model(torch.nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return muladd(a, b, 0.5)


with gpu():
    exported = torch.export.export(Model(), (a, b))
    compiled = torch.compile(Model(), fullgraph=True)(a, strided)
print("the exported graph calls", *calls_in(exported.graph))
print("compiled:", report(compiled, reference(a, b, 0.5)))
assert calls_in(exported.graph) == ["course.muladd"]
assert_close(compiled, reference(a, b, 0.5))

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
# Outside the emulator, Triton cannot run on CPU tensors. The obvious way to serve them is
# ``register_kernel("cpu")``. In eager mode that works. But the compiler opens a ``triton_op``
# before any device is looked at, so compiled code still launches the Triton kernel, and fails.


@triton_op("course::muladd_registered", mutates_args=())
def muladd_registered(a: Tensor, b: Tensor, c: float) -> Tensor:
    return launch(a, b, c)


muladd_registered.register_kernel("cpu", reference)  # WRONG: the compiler never looks at this

print("eager:", report(muladd_registered(a.cpu(), b.cpu(), 0.5), reference(a, b, 0.5).cpu()))
with gpu():
    calls = traced(muladd_registered, a.cpu(), b.cpu())
print("the graph for CPU tensors:", ", ".join(calls))
assert KERNEL in calls

# %% finished
# So choose in the body, which both eager mode and the compiler go through. Put the branch after the
# checks, so that a call which a GPU would refuse is refused on a CPU too. Give both branches the
# same precision and the same strides.
#
# The finished operator
# ---------------------
# This block holds the kernel, the checks, the CPU branch and the backward. It needs only torch and
# Triton. On a machine with no GPU it runs, compiled, through the CPU branch. Keep the three lines
# after the imports: without them the compiler :ref:`ignores an edited backward <edited-rules>`.

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


@triton.jit
def my_muladd_kernel(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, out: tl.tensor, numel: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < numel
    x = tl.load(a + offsets, mask).to(tl.float32)
    y = tl.load(b + offsets, mask).to(tl.float32)
    tl.store(out + offsets, x * y + tl.cast(c, tl.float32), mask)


KERNEL_ON_CPU = False  # a test sets this, so that CPU tensors reach the kernel in the emulator


@torch.library.triton_op("my_ops::muladd", mutates_args=())
def my_muladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        raise ValueError("muladd: a and b must have one shape, dtype and device")
    if a.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"muladd: expected float32, float16 or bfloat16, got {a.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("muladd has no forward-mode derivative")
    if a.is_cpu and not KERNEL_ON_CPU:  # with the kernel's precision and strides
        return (a.float() * b.float() + c).to(a.dtype).contiguous()

    a, b = a.contiguous(), b.contiguous()  # the kernel sees no strides
    out = a.new_empty(a.shape)
    block = 1024
    grid = (triton.cdiv(a.numel(), block),)
    with torch.cuda.device_of(a):
        torch.library.wrap_triton(my_muladd_kernel)[grid](a, b, c, out, a.numel(), block)
    return out


def my_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _ = inputs
    ctx.save_for_backward(a, b)


def my_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None  # c is a number, and has no gradient


my_muladd.register_autograd(my_backward, setup_context=my_setup_context)

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
where = "cuda" if has_gpu else "cpu"
x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=where, requires_grad=True)
y = torch.compile(lambda x: my_muladd(x.T, x, 0.5), fullgraph=True)(x)
y.sum().backward()
print(f"compiled on {where}: {y.tolist()}, expected {(x.T * x + 0.5).tolist()}")
print(f"gradient {x.grad.tolist()}, expected {(2 * x.T).tolist()}")

# %% hidden
assert_close(y, x.T * x + 0.5)
assert_close(x.grad, 2 * x.T.detach())
for dtype in (torch.float32, torch.float16):
    pair = a.to(dtype).T, b.T.to(dtype).contiguous()
    expected = reference(pair[0].float(), pair[1].float(), 0.5).to(dtype)
    on_cpu = my_muladd(*(t.cpu() for t in pair), 0.5)
    assert_close(on_cpu, expected.cpu())
    assert on_cpu.is_contiguous()
torch.library.opcheck(my_muladd, (a.cpu().T.requires_grad_(), b.cpu().T, 0.5))

try:
    torch.func.jvp(lambda a: my_muladd(a, a, 0.5), (a.cpu(),), (a.cpu(),))
except NotImplementedError as error:
    assert "no forward-mode derivative" in str(error)
else:
    raise AssertionError("forward mode was accepted")
for pair in [(a, b[0]), (a.double(), b.double())]:
    try:
        my_muladd(*(t.cpu() for t in pair), 0.5)
    except (ValueError, TypeError) as error:
        assert "muladd:" in str(error)
    else:
        raise AssertionError("the CPU branch accepted what the kernel cannot do")

# %% test
# Without the switch ``KERNEL_ON_CPU``, a test on a machine with no GPU would take the CPU branch
# and never run your kernel. So audit both ways. ``emulate=True`` makes it an error if no kernel
# ran. In a test file, set the switch with pytest's ``monkeypatch.setattr``.

pair_of_matrices = torch.randn(5, 3), torch.randn(5, 3), 0.5
checks = ["reference", "layouts", "backward"]  # leave out `only` to run them all
for KERNEL_ON_CPU in (True, False):
    findings = opwright.audit(
        my_muladd, [pair_of_matrices], reference, emulate=KERNEL_ON_CPU, only=checks
    )
    assert findings.ok, str(findings)
    print("the kernel," if KERNEL_ON_CPU else "the CPU branch,", str(findings).splitlines()[0])

# %% test
# Now write yours
# ---------------
# This operator has an integer index, two results, and a write. It adds each row of ``values`` to
# the row of ``cache`` that ``slots`` names, and returns the smallest and the largest value that it
# added there. One program takes one row. To be short, it has no CPU branch.


@triton.jit
def deposit_kernel(
    cache: tl.tensor,
    slots: tl.tensor,
    values: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + i).to(tl.int64)
    is_valid = (slot >= 0) & (slot < rows)  # never follow an index that you have not checked
    smallest, largest, nans = float("inf"), -float("inf"), 0.0
    for start in range(0, width, BLOCK):  # a row may be longer than a block
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = columns < width
        row = tl.load(values + i * width + columns, mask)
        # Two programs can have the same slot, so a load and a store would lose one of the rows.
        tl.atomic_add(cache + slot * row_stride + columns * column_stride, row, mask & is_valid)
        smallest = tl.minimum(smallest, tl.min(tl.where(mask, row, float("inf"))))
        largest = tl.maximum(largest, tl.max(tl.where(mask, row, -float("inf"))))
        # Triton's minimum and maximum skip a NaN, where PyTorch's return it.
        nans += tl.sum(tl.where(mask & (row != row), row, 0))
    tl.store(low + i, smallest + nans)
    tl.store(high + i, largest + nans)


# Name each argument that you write to, or the compiler may drop or move the write.
@triton_op("course::deposit", mutates_args={"cache"})
def deposit_operator(cache: Tensor, slots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if cache.dim() != 2 or slots.dim() != 1 or values.shape != (*slots.shape, cache.shape[1]):
        raise ValueError("deposit: expected the shapes (rows, width), (count,) and (count, width)")
    if (cache.dtype, slots.dtype, values.dtype) != (torch.float32, torch.int64, torch.float32):
        raise TypeError("deposit: expected float32 tensors and int64 slots")
    if not cache.device == slots.device == values.device:
        raise ValueError("deposit: expected all tensors on one device")
    if values.untyped_storage() is cache.untyped_storage():  # or one program reads another's sums
        raise ValueError("deposit: values must not be a view of the cache")
    if cache.shape[1] == 0:
        raise ValueError("deposit: an empty row has no smallest value")
    # The compiler can send a write to a view, such as caches[layer], to the wrong place.
    is_traced = cache.untyped_storage().device.type == "meta"  # its tensors have no real memory
    if is_traced and (cache.storage_offset() != 0 or not cache.is_contiguous()):
        raise ValueError("deposit: in compiled code, pass a whole, contiguous cache")
    # The body cannot read the slots. This raises at once on a CPU, and later on a GPU.
    torch._assert_async(((slots >= 0) & (slots < cache.shape[0])).all(), "deposit: bad slot")
    low, high = values.new_empty(slots.shape), values.new_empty(slots.shape)
    inputs = slots.contiguous(), values.contiguous()
    with torch.cuda.device_of(cache):
        # Pass the strides of a tensor that you write to. contiguous() would give you a copy.
        wrap_triton(deposit_kernel)[(slots.shape[0],)](
            cache, *inputs, low, high, *cache.shape, *cache.stride(), BLOCK=1024
        )
    return low, high


# An operator that writes can have no backward, and PyTorch would leave out its gradient silently.
def deposit(cache: Tensor, slots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled() and (cache.requires_grad or values.requires_grad):
        raise RuntimeError("deposit has no gradient: call it under torch.no_grad()")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("deposit has no forward-mode derivative")
    return deposit_operator(cache, slots, values)


def deposit_reference(cache: Tensor, slots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    cache.index_add_(0, slots, values)
    return values.amin(1), values.amax(1)


# A function as the sample lets the audit choose the sizes. It returns None for any that make no
# sense.
def deposit_sample(rows: int = 7, count: int = 5, width: int = 3) -> tuple[Tensor, ...] | None:
    if rows == 0:
        return None
    made = torch.randn(rows, width), torch.randint(rows, (count,)), torch.randn(count, width)
    return tuple(t.to(device) for t in made)


findings = opwright.audit(deposit, deposit_sample, deposit_reference)
assert findings.ok, str(findings)
print(str(findings).splitlines()[0])

# %% hidden
with gpu():
    try:
        deposit(torch.zeros(2, 3), torch.tensor([2]), torch.ones(1, 3))
    except RuntimeError as error:
        assert "bad slot" in str(error)
    else:
        raise AssertionError("a bad slot was accepted")
    cache, slots, values = deposit_sample()
    values[1, 2] = torch.nan
    assert_close(deposit(cache, slots, values), (values.amin(1), values.amax(1)), equal_nan=True)

    try:
        deposit(cache, slots, cache[: len(slots)])
    except ValueError as error:
        assert "must not be a view" in str(error)
    else:
        raise AssertionError("values that overlap the cache were accepted")

    into_a_view = torch.compile(
        lambda c: deposit(c[1], slots, values), fullgraph=True, dynamic=True
    )
    try:
        into_a_view(torch.stack([cache, cache]))
    except RuntimeError as error:
        assert "pass a whole, contiguous cache" in str(error)
    else:
        raise AssertionError("compiled code wrote to a view")

# %%
# An operator that writes to an argument cannot have a backward. For one that does not write:
#
# .. list-table::
#    :header-rows: 1
#
#    * - If it
#      - Then
#    * - Returns two tensors
#      - ``output`` in ``setup_context`` is a pair, and the backward takes two gradients, as in
#        ``backward(ctx, grad_low, grad_high)``.
#    * - Takes an index
#      - The backward returns ``None`` for it.
#    * - Has a kernel for its backward
#      - Make that a second ``triton_op``, with its own CPU branch behind the same switch, and call
#        it from ``backward``. :doc:`/course/triton/triton_rms_norm` has such a kernel.
#
# Limits
# ------
# * The emulator checks your arithmetic and indexing, finds :doc:`races
#   </course/cpp/finding_faults>`, and refuses what Triton's compiler refuses. It shows no speed,
#   and does not run the GPU's own code. Run your kernel on a GPU before you ship.
# * ``muladd`` refuses float64, :term:`broadcasting` and forward mode, and has no :term:`vmap` rule.
#   The one in the :doc:`extension_triton template </docs/extension_triton>` has them all.
#
# Exercise
# --------
# .. exercise:: masked_softmax
#
# What to read next
# -----------------
# :doc:`/course/triton/triton_rms_norm` writes a backward kernel, and autotunes. To start a package
# with tests, run ``opwright new my-ops --template triton``.
