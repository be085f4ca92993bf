"""
RMSNorm in Triton
=================

Write RMSNorm and its backward as Triton kernels, autotune them, and meet the two mistakes that
autotuning invites: a wrong first gradient, and tuning again for every batch size.

:You will build: ``my_ops::rms_norm``, an operator with an autotuned Triton kernel and a fused,
   repeatable backward.
:You need: torch>=2.13, triton, numpy, matplotlib, extension_triton
:Read first: :doc:`/course/triton/first_triton_operator`

Written out in PyTorch, RMSNorm passes over the activations several times, and its :term:`backward`
many more. A :term:`fused <fusion>` :term:`kernel` reads each input once and writes each result
once. On CUDA, PyTorch's own ``F.rms_norm`` is already fused, so do not expect to beat it. This
:term:`operator` is the pattern for a norm that PyTorch lacks, such as one with a gate or a residual
added. The page ends with what the ``extension_triton`` :term:`template` adds to it.
"""

# %% hidden
import contextlib
import io
import os

import torch

# The next cell shows the reader these two settings. They must also precede the imports below.
if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):  # before the T4
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

try:
    import matplotlib.pyplot as plt
    import triton
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install triton matplotlib`.") from error
try:
    import extension_triton
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_triton: run `pip install ./extension_triton` in Opwright's "
        "source folder."
    ) from error

torch.manual_seed(0)

# %% setup: Imports, and the interpreter for a machine with no GPU
# Run the imports first, in a new process, because ``TRITON_INTERPRET`` has no effect once Triton
# has been imported. Triton also reads a kernel's source code, so run the blocks from a file or in a
# notebook, and not at Python's ``>>>`` prompt.

import os
from collections.abc import Callable
from typing import Any

import torch

# Without a GPU, interpret the kernels. Triton reads this when it is imported.
if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):  # before the T4
    os.environ["TRITON_INTERPRET"] = "1"
# Let a multiply and an add become one instruction. Triton 3.9 warns if this is left unsaid.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton
from torch.testing import assert_close

import extension_triton

device = extension_triton.kernel_device()

# %%
# The reference
# -------------
# Each row is divided by its root mean square, then scaled by a weight. With
# ``r = 1 / sqrt(mean(x * x) + eps)`` and ``z = x * r``, the result is ``z * weight``. The
# :term:`reference` for every check is PyTorch's own function in float64.

EPS = 1e-6


def reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.double(), weight.shape, weight.double(), EPS).to(x.dtype)


torch.manual_seed(0)
x, grad = torch.randn(2, 21, 100, device=device).unbind()
weight = torch.randn(100, device=device)
expected_grad_x, expected_grad_weight = torch.func.vjp(reference, x, weight)[1](grad)

# %%
# The forward kernel
# ------------------
# A program holds ``ROWS`` whole rows, padded to ``BLOCK`` columns, because the sides of a
# :term:`Triton` block are powers of two. Padding loads as zero, so it adds nothing to the sum.


@triton.jit
def forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The tile's place in memory, in 64 bits: rows * n passes 2**31 in real models.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < n)
    # Widen before squaring: in float16, the square of 256 is already infinite.
    xs = tl.load(x + row * n + column, mask, other=0.0).to(tl.float32)
    ws = tl.load(weight + column, column < n, other=0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(xs * xs, 1)[:, None] / n + tl.cast(eps, tl.float32))
    tl.store(out + row * n + column, xs * r * ws, mask)


# %%
# Autotuning
# ----------
# The best number of rows for a program depends on the GPU and on the row length.
# ``triton.autotune`` times every config at the first call and keeps the fastest. It tunes again
# whenever a dtype, or an argument named in ``key``, has a new value.
#
# An interpreter has no time worth measuring. There, this page runs each config once and calls it a
# tie, which the first config wins.


def run_once(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    launch()
    return [0.0] * len(quantiles)


def autotune(**options: Any) -> Callable[[Any], Any]:
    configs = [triton.Config({"ROWS": rows}, num_warps=4) for rows in (8, 4, 2)]
    return triton.autotune(configs, do_bench=run_once if device == "cpu" else None, **options)


def launch(kernel: Any, x: Tensor, *args: Any, **tile: int) -> None:
    """Launch a kernel whose arguments are x, `args`, the sizes of x, and the tile's."""
    n = x.shape[-1]
    rows = x.numel() // n

    def grid(config: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, config["ROWS"]),)

    block = triton.next_power_of_2(int(n))
    with torch.cuda.device_of(x):
        wrap_triton(kernel)[grid](x, *args, rows, n, BLOCK=block, **tile)


# %%
# ``count_tunings`` launches a tuned kernel on batches of several sizes, and notes after each batch
# how often the kernel has been tuned. With only the row length ``n`` in the key, once is enough.

batches = [5, 9, 6, 11, 9, 7, 12, 8]


def count_tunings(kernel: Any) -> list[int]:
    counts = []
    for rows in batches:
        launch(kernel, x[:rows], weight, EPS, torch.empty_like(x[:rows]))
        counts.append(len(kernel.cache))
    return counts


tuned_forward_kernel = autotune(key=["n"])(forward_kernel)
tunings_by_n = count_tunings(tuned_forward_kernel)
print(f"tunings so far: {tunings_by_n}")

# %%
# It is tempting to put every size in the key, as the next block wrongly does. The number of rows is
# the batch size times the sequence length, which may be new at every step, and each tuning stalls
# that step.

retuned_kernel = autotune(key=["rows", "n"])(forward_kernel)  # WRONG: rows changes with each batch
tunings_by_rows = count_tunings(retuned_kernel)
print(f"tunings so far: {tunings_by_rows}")

# %% hidden
for kernel in (retuned_kernel, tuned_forward_kernel):
    for rows in batches:
        out = torch.empty_like(x[:rows])
        launch(kernel, x[:rows], weight, EPS, out)
        assert_close(out, reference(x[:rows], weight))

tunings = {"key=['rows', 'n']": tunings_by_rows, "key=['n']": tunings_by_n}
assert [counts[-1] for counts in tunings.values()] == [len(set(batches)), 1]

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("With rows in the key, each new batch size adds a tuning; without, there is one")
for (label, counts), color in zip(tunings.items(), ("tab:red", "tab:blue"), strict=True):
    ax.step(range(len(batches)), counts, "o-", where="post", color=color, linewidth=3, label=label)
ax.set_xticks(range(len(batches)), map(str, batches))
ax.set(xlabel="rows in each successive batch", ylabel="tunings so far", ylim=(0, None))
ax.legend(fontsize=13)
plt.show()

# %%
# The backward kernel
# -------------------
# With ``h = grad * weight``, the two gradients are::
#
#     grad_x      = (h - z * mean(h * z)) * r     within each row
#     grad_weight = sum(grad * z)                 over all rows
#
# The kernel computes ``r`` again from the row that it has loaded anyway, so the forward pass saves
# only its inputs. The hard part is ``grad_weight``, to which every program contributes. This kernel
# can do that in two ways, and the quick one to write is an atomic add.


@triton.jit
def backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    ATOMIC: tl.constexpr,
    rows: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < n)
    xs = tl.load(x + row * n + column, mask, other=0.0).to(tl.float32)
    gs = tl.load(grad + row * n + column, mask, other=0.0).to(tl.float32)
    h = gs * tl.load(weight + column, column < n, other=0.0).to(tl.float32)

    r = tl.rsqrt(tl.sum(xs * xs, 1)[:, None] / n + tl.cast(eps, tl.float32))
    z = xs * r
    tl.store(grad_x + row * n + column, (h - z * tl.sum(h * z, 1)[:, None] / n) * r, mask)

    # With eps = 0 a padding row is NaN, so select the real ones.
    share = tl.sum(tl.where(mask, gs * z, 0), 0)[None, :]
    if ATOMIC:
        tl.atomic_add(sums + column, share, column < n)  # every program adds to one row
    else:
        tl.store(sums + program * n + column, share, column < n)  # each has a row of its own


def atomic_grad_weight(kernel: Any) -> Tensor:
    total = torch.zeros_like(weight)
    launch(kernel, x, weight, EPS, grad, torch.empty_like(x), total, True)
    return total


# %%
# The next block autotunes the atomic version just as the forward kernel was autotuned. That is
# wrong, as its first call shows.

kernel = autotune(key=["n"])(backward_kernel)  # WRONG: every trial adds to the same total
first, second = atomic_grad_weight(kernel), atomic_grad_weight(kernel)
for name, result in (("first", first), ("second", second)):
    print(f"{name:6} call: {result.norm() / expected_grad_weight.norm():.1f} x the true gradient")

assert first.norm() > 2 * expected_grad_weight.norm()
assert_close(second, expected_grad_weight)

# %%
# The autotuner timed the kernel on the real arguments, and every trial added to ``total``. Only
# the call that tunes is wrong, so a test that has warmed up passes. A kernel that reads what it
# writes must say so: ``reset_to_zero`` clears an argument between trials, and ``restore_value``
# puts back what it held.

kernel = autotune(key=["n"], reset_to_zero=["sums"])(backward_kernel)
first = atomic_grad_weight(kernel)
print(f"first call: {first.norm() / expected_grad_weight.norm():.1f} x the true gradient")
assert_close(first, expected_grad_weight)

# %%
# A repeatable gradient
# ---------------------
# That is correct, but not repeatable. On a GPU the programs reach the atomic add in any order, and
# a floating-point sum depends on its order. The interpreter runs them one by one and hides this,
# so take each program's share and add them in two orders by hand.

ROWS = 4


def shares_of(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    n = x.shape[-1]
    grad_x = x.new_empty(x.shape)
    shares = x.new_empty((triton.cdiv(x.numel() // n, ROWS), n), dtype=torch.float32)
    inputs = x.contiguous(), weight.contiguous(), eps, grad.contiguous()
    launch(backward_kernel, *inputs, grad_x, shares, False, ROWS=ROWS)
    return grad_x, shares


grad_x, shares = shares_of(grad, x, weight, EPS)
print(f"grad_x[0, 0]: {grad_x[0, 0]:.4f}, expected {expected_grad_x[0, 0]:.4f}")
assert_close(grad_x, expected_grad_x)

differ = sum(shares) != sum(shares.flip(0))
print(f"{differ.sum()} of {len(differ)} elements change when the programs finish in reverse")
assert differ.any()

# %%
# So keep the shares, and add them with ``sum(0)``, whose order is fixed. This launch is not
# autotuned, on purpose. ``ROWS`` decides how the sum is grouped, and an autotuner may choose
# another value tomorrow.
#
# The operators
# -------------
# The backward kernel becomes an operator too. The formula that you register is
# :term:`traced <tracing>` by ``torch.compile``, so it may call only operators.


def check(x: Tensor, weight: Tensor) -> None:
    if weight.dim() != 1 or x.shape[-1:] != weight.shape or weight.device != x.device:
        raise ValueError("rms_norm: expected one weight for each column of x, on its device")
    if not 0 < x.shape[-1] <= 8192:
        raise ValueError(f"rms_norm: a row must fit in one block, but has {x.shape[-1]} elements")
    if not {x.dtype, weight.dtype} <= {torch.float32, torch.float16, torch.bfloat16}:
        raise TypeError("rms_norm: expected float32, float16 or bfloat16")


@triton_op("course::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    check(x, weight)
    out = x.new_empty(x.shape)
    launch(tuned_forward_kernel, x.contiguous(), weight.contiguous(), eps, out)
    return out


@triton_op("course::rms_norm_backward", mutates_args=())
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    check(x, weight)
    grad_x, shares = shares_of(grad, x, weight, eps)
    return grad_x, shares.sum(0).to(weight.dtype)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    return *rms_norm_backward(grad, *ctx.saved_tensors, ctx.eps), None


rms_norm.register_autograd(backward, setup_context=setup_context)

# %% test
# Check on odd sizes, on large half-precision values with a float32 weight, on a transposed input,
# and with a gradient that is not :term:`contiguous`. ``compare`` raises an error unless the result
# and both gradients match the reference.


def compare(case: str, function: Callable[..., Tensor], x: Tensor) -> None:
    inputs = x.requires_grad_(), torch.randn(x.shape[-1], device=device, requires_grad=True)
    grad = torch.randn(*x.shape, 2, dtype=x.dtype, device=device)[..., 0]
    result, expected = function(*inputs, EPS), reference(*inputs)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (result, expected)))
    print(f"{case}: passed; largest difference in the result {(result - expected).abs().max():.1e}")


compare("odd sizes", rms_norm, torch.randn(3, 5, 33, device=device))
compare("large float16", rms_norm, 1000 * torch.randn(7, 130, device=device).half())
compare("transposed", rms_norm, torch.randn(19, 6, device=device).T)
if device == "cuda":
    compare("compiled", torch.compile(rms_norm, fullgraph=True), torch.randn(9, 33, device=device))

# %% finished
# The finished operator
# ---------------------
# This block holds both kernels, without the atomic add, and both operators. The body of each
# ``triton_op`` is also its :term:`fake kernel`. Run the block from a file or a notebook cell, and
# keep its first lines ahead of anything that imports Triton. Under the interpreter this operator
# runs only eagerly, and on a machine with a GPU it takes only GPU tensors.

import hashlib
import os
from pathlib import Path
from typing import Any

import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (7, 5):  # before the T4
    os.environ["TRITON_INTERPRET"] = "1"  # only for testing the kernels without a GPU
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

import triton
import triton.language as tl
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()

device = "cpu" if triton.knobs.runtime.interpret else "cuda"
# The interpreter has no time worth measuring, and with one config nothing is timed.
CONFIGS = [triton.Config({"ROWS": rows}) for rows in ((8, 4, 2) if device == "cuda" else (8,))]


@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def my_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < n)
    xs = tl.load(x + row * n + column, mask, other=0.0).to(tl.float32)
    ws = tl.load(weight + column, column < n, other=0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(xs * xs, 1)[:, None] / n + tl.cast(eps, tl.float32))
    tl.store(out + row * n + column, xs * r * ws, mask)


@triton.jit  # not autotuned, because ROWS decides how the weight's gradient is summed
def my_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < n)
    xs = tl.load(x + row * n + column, mask, other=0.0).to(tl.float32)
    gs = tl.load(grad + row * n + column, mask, other=0.0).to(tl.float32)
    h = gs * tl.load(weight + column, column < n, other=0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(xs * xs, 1)[:, None] / n + tl.cast(eps, tl.float32))
    z = xs * r
    tl.store(grad_x + row * n + column, (h - z * tl.sum(h * z, 1)[:, None] / n) * r, mask)
    share = tl.sum(tl.where(mask, gs * z, 0), 0)[None, :]
    tl.store(shares + program * n + column, share, column < n)


def checked_sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int]:
    """Refuse what the kernels cannot do. Return the number of rows, their length and BLOCK."""
    if weight.dim() != 1 or x.shape[-1:] != weight.shape or weight.device != x.device:
        raise ValueError("rms_norm: expected one weight for each column of x, on its device")
    n = x.shape[-1]
    if not 0 < n <= 8192:
        raise ValueError(f"rms_norm: a row must fit in one block, but has {n} elements")
    if not {x.dtype, weight.dtype} <= {torch.float32, torch.float16, torch.bfloat16}:
        raise TypeError("rms_norm: expected float32, float16 or bfloat16")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("rms_norm has no forward-mode derivative")
    # Comparing n keeps it a symbol, so one compiled graph serves every length that has this BLOCK.
    return x.numel() // n, n, next(2**power for power in range(4, 14) if n <= 2**power)


@torch.library.triton_op("my_ops::rms_norm", mutates_args=())
def my_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, n, block = checked_sizes(x, weight)
    x, weight = x.contiguous(), weight.contiguous()  # the kernel sees no strides
    out = x.new_empty(x.shape)

    def grid(config: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, config["ROWS"]),)

    with torch.cuda.device_of(x):
        torch.library.wrap_triton(my_forward_kernel)[grid](
            x, weight, eps, out, rows, n, BLOCK=block
        )
    return out


@torch.library.triton_op("my_ops::rms_norm_backward", mutates_args=())
def my_rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    rows, n, block = checked_sizes(x, weight)
    if (grad.shape, grad.device) != (x.shape, x.device):
        raise ValueError("rms_norm: expected grad to have the shape and the device of x")
    grad, x, weight = grad.contiguous(), x.contiguous(), weight.contiguous()
    rows_each = 4
    programs = triton.cdiv(rows, rows_each)
    grad_x, shares = x.new_empty(x.shape), x.new_empty((programs, n), dtype=torch.float32)
    with torch.cuda.device_of(x):
        torch.library.wrap_triton(my_backward_kernel)[(programs,)](
            x, weight, eps, grad, grad_x, shares, rows, n, ROWS=rows_each, BLOCK=block
        )
    return grad_x, shares.sum(0).to(weight.dtype)


def my_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def my_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    return *my_rms_norm_backward(grad, *ctx.saved_tensors, ctx.eps), None


my_rms_norm.register_autograd(my_backward, setup_context=my_setup_context)

torch.manual_seed(0)
hidden = torch.randn(9, 33, device=device)
scale = torch.randn(33, device=device, requires_grad=True)
ours, exact = my_rms_norm(hidden, scale, 1e-6), torch.rms_norm(hidden, (33,), scale, 1e-6)
our_grad, exact_grad = (torch.autograd.grad(y.sum(), scale)[0] for y in (ours, exact))
print(f"result[0, 0]: {ours[0, 0]:.4f}, expected {exact[0, 0]:.4f}")
print(f"gradient of scale[0]: {our_grad[0]:.4f}, expected {exact_grad[0]:.4f}")

# %% hidden
try:
    torch.func.jvp(lambda x: my_rms_norm(x, scale.detach(), 1e-6), (hidden,), (hidden,))
except NotImplementedError as error:
    assert "no forward-mode derivative" in str(error)
else:
    raise AssertionError("forward mode was accepted")
with contextlib.redirect_stdout(io.StringIO()):
    compare("odd sizes", my_rms_norm, torch.randn(3, 5, 33, device=device))
    compare("large float16", my_rms_norm, 1000 * torch.randn(7, 130, device=device).half())
    compare("transposed", my_rms_norm, torch.randn(19, 6, device=device).T)
    if device == "cuda":
        function = torch.compile(my_rms_norm, fullgraph=True)
        compare("compiled", function, torch.randn(9, 33, device=device))

# %%
# Limits, and what the template does about them
# ---------------------------------------------
# A row must fit in one block. ``BLOCK`` is a constexpr that follows the row length, so each power
# of two needs its own compiled :term:`graph`. The template's kernel walks along the row instead,
# and tunes both sides of the tile:
#
# .. native:: extension_triton/src/extension_triton/kernels/rms_norm.py forward
#
# ``shares`` grows with the batch. The template starts a bounded number of programs, and each adds
# many tiles to its own row:
#
# .. native:: extension_triton/src/extension_triton/ops/rms_norm.py backward
#
# The backward has tiles of its own. A program's threads keep the tile in *registers*, a GPU's
# fastest memory, and the backward needs more of them than the forward: it loads three tensors and
# keeps two sums. It needs most when the row length is no multiple of 16, such as 4,099, because
# every element then has its own address and mask. What does not fit is *spilled* to slow memory,
# with no warning. So the backward's widest tile is a quarter of the forward's, and a test compiles
# each for an H100 and checks that nothing is spilled.
#
# .. native:: extension_triton/src/extension_triton/kernels/rms_norm.py backward_tiles
#
# This page's operator also refuses float64, second derivatives and :term:`forward mode`, and under
# the interpreter it runs only eagerly. The template has all of those.

print(f"extension_triton's kernels are {extension_triton.kernel_mode()}")
template = extension_triton.ops.rms_norm

torch.manual_seed(0)
compare("a row longer than one block", template, torch.randn(2, 8200, device=device))

graphs = []


def count_graphs(module: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    graphs.append(module)
    return module


torch.compiler.reset()  # forget what was compiled before, so that the count starts at zero
compiled = torch.compile(lambda x, weight: template(x, weight), backend=count_graphs, dynamic=True)
shapes = [(5, 33), (2, 700), (9, 2)]
for shape in shapes:
    sample = torch.randn(shape, device=device), torch.randn(shape[-1], device=device)
    result, expected = compiled(*sample), reference(*sample)
    print(f"compiled for {shape}: largest difference {(result - expected).abs().max():.1e}")
    assert_close(result, expected)
print(f"{len(graphs)} graph for the shapes {shapes}")
assert len(graphs) == 1

inputs = sample[0][:2].double().requires_grad_(), sample[1].double().requires_grad_()
passed = torch.autograd.gradgradcheck(template, inputs, fast_mode=True)
print(f"second derivatives in float64 match finite differences: {passed}")
assert passed

# %%
# The interpreter does not check types as the compiler does, and notices neither a race nor a store
# beyond the end of a tensor. With Opwright installed, the template's tests run in the
# :term:`emulator`, which finds all three. They also compile every kernel for NVIDIA and AMD
# targets, which needs no GPU. Speed shows only on a GPU.
#
# Exercise
# --------
# .. exercise:: sum_across_programs
#
# What to read next
# -----------------
# :doc:`/course/triton/attention` works on tiles, and returns two tensors.
# :doc:`/course/cpp/cuda_kernel` writes the same operator in CUDA, and :doc:`/docs/kernels` says
# where each kernel has run.
