"""
RMSNorm in Triton
=================

Write RMSNorm and its backward as Triton kernels, autotune them, and meet the two mistakes that
autotuning invites: a wrong first gradient, and tuning again for every batch size.

Eager PyTorch code for RMSNorm passes over the activations several times, and its backward many
more. A fused kernel reads each input once and writes each result once. At the end of this page you
will have ``torch.ops.course.rms_norm`` with a fused, repeatable backward, and will have seen what
the ``extension_triton`` template adds to it.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

# Without a GPU, interpret the kernels. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Let a multiply and an add become one instruction. Triton 3.9 warns if this is left unsaid.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

try:
    import matplotlib.pyplot as plt
    import triton
    import triton.language as tl
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install triton matplotlib`.") from error
try:
    import extension_triton
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_triton: run `pip install ./extension_triton` in the Opwright "
        "checkout."
    ) from error

import torch.nn.functional as F
from torch import Tensor
from torch.library import triton_op, wrap_triton
from torch.testing import assert_close

device = extension_triton.kernel_device()
torch.manual_seed(0)

# %%
# The reference
# -------------
# Each row is divided by its root mean square, then scaled by a weight. With
# ``r = 1 / sqrt(mean(x * x) + eps)`` and ``z = x * r``, the result is ``z * weight``. Every check
# compares with PyTorch's own function in float64.

EPS = 1e-6


def reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.double(), weight.shape, weight.double(), EPS).to(x.dtype)


x, grad = torch.randn(2, 21, 100, device=device).unbind()
weight = torch.randn(100, device=device)
expected_grad_x, expected_grad_weight = torch.func.vjp(reference, x, weight)[1](grad)

# %%
# The forward kernel
# ------------------
# A program holds ``ROWS`` whole rows, padded to ``BLOCK`` columns, because the sides of a Triton
# block are powers of two. Padding loads as zero, so it adds nothing to the sum.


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
# It is tempting to put every size in the key. But the number of rows is the batch size times the
# sequence length, which may be new at every step, and each tuning stalls that step.

batches = [5, 9, 6, 11, 9, 7, 12, 8]
tunings = {}
for key in (["rows", "n"], ["n"]):
    kernel = autotune(key=key)(forward_kernel)
    counts = tunings[f"key={key}"] = []
    for rows in batches:
        out = torch.empty_like(x[:rows])
        launch(kernel, x[:rows], weight, EPS, out)
        assert_close(out, reference(x[:rows], weight))
        counts.append(len(kernel.cache))

assert [counts[-1] for counts in tunings.values()] == [len(set(batches)), 1]
tuned_forward_kernel = kernel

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


kernel = autotune(key=["n"])(backward_kernel)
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
assert_close(atomic_grad_weight(kernel), expected_grad_weight)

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
# The backward kernel becomes an operator too. The formula that you register is traced by
# ``torch.compile``, so it may call only operators.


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

# %%
# Check on odd sizes, on large half-precision values with a float32 weight, on a transposed input,
# and with a gradient that is not contiguous.


def compare(function: Callable[..., Tensor], x: Tensor) -> None:
    inputs = x.requires_grad_(), torch.randn(x.shape[-1], device=device, requires_grad=True)
    grad = torch.randn(*x.shape, 2, dtype=x.dtype, device=device)[..., 0]
    result, expected = function(*inputs, EPS), reference(*inputs)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (result, expected)))


compare(rms_norm, torch.randn(3, 5, 33, device=device))
compare(rms_norm, 1000 * torch.randn(7, 130, device=device).half())
compare(rms_norm, torch.randn(19, 6, device=device).T)
if device == "cuda":
    compare(torch.compile(rms_norm, fullgraph=True), torch.randn(9, 33, device=device))

# %%
# Limits, and what the template does about them
# ---------------------------------------------
# A row must fit in one block. ``BLOCK`` is a constexpr that follows the row length, so each length
# needs its own compiled graph. The template's kernel walks along the row instead, and tunes both
# sides of the tile:
#
# .. native:: extension_triton/src/extension_triton/kernels/rms_norm.py forward
#
# ``shares`` grows with the batch. The template starts a bounded number of programs, and each adds
# many tiles to its own row:
#
# .. native:: extension_triton/src/extension_triton/ops/rms_norm.py backward
#
# This page's operator also lacks float64, second derivatives and forward mode, and under the
# interpreter it runs only eagerly. The template has all of those.

print(f"extension_triton's kernels are {extension_triton.kernel_mode()}")
template = extension_triton.ops.rms_norm

compare(template, torch.randn(2, 8200, device=device))

graphs = []


def count_graphs(module: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    graphs.append(module)
    return module


compiled = torch.compile(lambda x, weight: template(x, weight), backend=count_graphs, dynamic=True)
shapes = [(5, 33), (2, 700), (9, 2)]
for shape in shapes:
    x, weight = torch.randn(shape, device=device), torch.randn(shape[-1], device=device)
    assert_close(compiled(x, weight), reference(x, weight))
print(f"{len(graphs)} graph for the shapes {shapes}")
assert len(graphs) == 1

inputs = x[:2].double().requires_grad_(), weight.double().requires_grad_()
assert torch.autograd.gradgradcheck(template, inputs, fast_mode=True)

# %%
# The interpreter does not check types as the compiler does, and does not notice a store beyond the
# end of a tensor. So the template's tests also compile every kernel for NVIDIA and AMD targets,
# which needs no GPU, and put guard bands round every tensor. Speed and races show only on a GPU.
#
# What to read next
# -----------------
# :doc:`/course/ship/testing` audits an operator for the faults that ``opcheck`` misses.
# :doc:`/course/cpp/cuda_kernel` writes the same operator in CUDA, and :doc:`/docs/kernels` says
# where each kernel has run.
