"""
A kernel from another world
===========================

Wrap a C library through ctypes, a Numba kernel through NumPy and a JAX function through DLPack,
with no extension to build. Then measure what each way to register a kernel costs.

:You will build: ``my_ops::cummax``, which calls a C library and returns two tensors,
   ``my_ops::discounted_sum``, which is written in Numba, and ``my_ops::smooth``, which runs JAX
   forward and backward.
:You need: torch, jax, numba, matplotlib, opwright, a C++ compiler
:Read first: :doc:`/course/python/first_operator` and :doc:`/course/python/autograd`

Another library can work on a tensor's memory in two ways. You can hand it a raw address, or you can
hand it a description of the array in a format that both sides know. Neither needs a copy.
"""

# %% hidden
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

try:
    import jax
    import matplotlib.pyplot as plt
    import numba

    import opwright
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . jax numba matplotlib` in Opwright's "
        "source folder."
    ) from error

import torch
from torch.testing import assert_close

torch.manual_seed(0)

# %%
# A C library
# -----------
# This block stands in for a library that you were given. Its function takes the running maximum of
# an array, and also says where each maximum came from. Like many C functions, it returns a status.

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright import timing

SOURCE = """
#include <stdint.h>

int cummax(const float* x, float* values, int64_t* places, int64_t n) {
  for (int64_t i = 0, best = 0; i < n; ++i) {
    if (x[i] != x[i]) return 1; /* NaN */
    if (x[i] >= x[best]) best = i;
    values[i] = x[best];
    places[i] = best;
  }
  return 0;
}
"""

with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, "libscan.so")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(path)

# %%
# Call it through ctypes
# ----------------------
# ``data_ptr()`` is the address of a tensor's first element. Always declare the argument types.
# Without them, ctypes passes each number as a 32-bit ``int``, which cuts an address in half.

library.cummax.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
library.cummax.restype = ctypes.c_int

# %%
# An address has no dtype, no device and no :term:`strides <stride>`, so nothing stops the next
# block from handing float64 to a function that reads float32.

doubles = torch.tensor([1.0, 3.0, 2.0], dtype=torch.float64)
values, places = torch.empty(3), torch.empty(3, dtype=torch.int64)
library.cummax(doubles.data_ptr(), values.data_ptr(), places.data_ptr(), 3)  # WRONG: not float32
print(f"{values.tolist()}, expected {doubles.cummax(0).values.tolist()}")
assert values.tolist() != [1, 3, 3]

# %%
# So the :term:`kernel` of your :term:`operator` must check everything that the C function takes for
# granted. It allocates the results with PyTorch, and turns a bad status into an exception.


def cummax_kernel(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.dim() != 1 or x.dtype != torch.float32 or not x.is_cpu:
        raise ValueError("cummax: expected a float32 vector on the CPU")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("cummax has no forward-mode derivative")
    # Keep the copy in a variable. In x.contiguous().data_ptr(), it is freed before the call.
    x = x.contiguous()
    values, places = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    if library.cummax(x.data_ptr(), values.data_ptr(), places.data_ptr(), x.numel()) != 0:
        raise ValueError("cummax: x holds NaN")
    return values, places


# %% test
# The compiler cannot :term:`trace <tracing>` that function, since its tensors have no address. As
# an operator it needs only a :term:`fake kernel` and a :term:`backward`. The backward gets a
# gradient for each result, and ignores the one for the integers. The :term:`audit` then checks the
# whole against PyTorch's own ``cummax``.


def cummax_fake(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


def save_places(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def cummax_backward(ctx: Any, grad: Tensor, grad_places: Tensor) -> Tensor:
    (places,) = ctx.saved_tensors
    return torch.zeros_like(grad).index_add(0, places, grad)


cummax = torch.library.custom_op("my_ops::cummax", cummax_kernel, mutates_args=())
cummax.register_fake(cummax_fake)
cummax.register_autograd(cummax_backward, setup_context=save_places)

report = opwright.audit(cummax, [(torch.randn(7),)], lambda x: (*x.cummax(0),))
assert report.ok, str(report)
print(str(report).splitlines()[0])

# %%
# If the C function launches a CUDA kernel, give it PyTorch's :term:`stream` too, as a ``c_void_p``
# made from ``torch.cuda.current_stream(x.device).cuda_stream``. Make the call inside
# ``with torch.cuda.device_of(x):``.
#
# A kernel written in Numba
# -------------------------
# Numba compiles a Python loop to machine code, at its first call for each dtype and layout. It
# takes NumPy arrays, and ``numpy()`` makes one that shares a tensor's memory. So PyTorch can
# allocate the result, and the kernel can write straight into it. This kernel adds up the rewards
# that follow each step, and counts later ones less.

import numba
import numpy as np


@numba.njit
def discount_kernel(rewards: np.ndarray, factor: float, out: np.ndarray) -> None:
    for row in range(rewards.shape[0]):
        total = 0.0
        for step in range(rewards.shape[1] - 1, -1, -1):
            total = rewards[row, step] + factor * total
            out[row, step] = total


@torch.library.custom_op("my_ops::discounted_sum", mutates_args=(), device_types="cpu")
def discounted_sum(rewards: Tensor, factor: float) -> Tensor:
    # Numba follows strides, but it checks no index, and would truncate to fit an integer result.
    if rewards.dim() != 2 or rewards.dtype not in (torch.float32, torch.float64):
        raise ValueError("discounted_sum: expected a float32 or float64 matrix")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("discounted_sum has no forward-mode derivative")
    out = rewards.new_empty(rewards.shape)
    discount_kernel(rewards.numpy(force=True), factor, out.numpy())
    return out


def save_factor(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.factor = inputs[1]


def discount_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return discounted_sum(grad.flip(1), ctx.factor).flip(1), None  # the same sum, the other way


discounted_sum.register_fake(lambda rewards, factor: rewards.new_empty(rewards.shape))
discounted_sum.register_autograd(discount_backward, setup_context=save_factor)

sums = discounted_sum(torch.tensor([[1.0, 0.0, 4.0]]), 0.5)
print(f"{sums.tolist()}, expected [[2.0, 2.0, 4.0]]")
assert sums.tolist() == [[2, 2, 4]]

# %%
# A JIT library, through DLPack
# -----------------------------
# :term:`DLPack` describes an array by its address, shape, strides, dtype and device. JAX, CuPy,
# NumPy and many kernel compilers read it. Here is a moving average, which JAX compiles at its first
# call for each shape.

import jax
import jax.numpy as jnp


@jax.jit
def jax_smooth(x: jax.Array) -> jax.Array:
    def step(mean: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean = 0.9 * mean + 0.1 * new
        return mean, mean

    return jax.lax.scan(step, jnp.zeros((), x.dtype), x)[1]


print(torch.from_dlpack(jax_smooth(jnp.from_dlpack(torch.tensor([10.0, 10.0, 0.0])))))

# %%
# The description is complete, but the other library still has rules of its own. By default JAX has
# no 64-bit types, and it narrows them without a word. The next block loses half of its digits, and
# a fake kernel that promised float64 would mislead the compiler.

narrowed = jax_smooth(jnp.from_dlpack(torch.ones(3, dtype=torch.float64)))  # WRONG: JAX narrows it
print("float64 went in, and out came", torch.from_dlpack(narrowed).dtype)
assert narrowed.dtype == "float32"

# %% finished
# The finished operator
# ---------------------
# So check the dtype here too. Also detach each tensor, because DLPack refuses one that requires a
# gradient, and make it :term:`contiguous`, because JAX refuses one with gaps.
#
# :term:`Autograd <autograd>` cannot see into JAX, but JAX can differentiate its own function. That
# call is as opaque to the compiler as the first, so it becomes a second operator.

import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


@jax.jit
def moving_average(x: jax.Array) -> jax.Array:
    def step(mean: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean = 0.9 * mean + 0.1 * new
        return mean, mean

    return jax.lax.scan(step, jnp.zeros((), x.dtype), x)[1]


@jax.jit
def moving_average_grad(grad: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vjp(moving_average, x)[1](grad)[0]


def to_jax(t: Tensor) -> jax.Array:
    if t.dim() != 1 or t.dtype != torch.float32:
        raise ValueError("smooth: expected a float32 vector")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("smooth has no forward-mode derivative")
    return jnp.from_dlpack(t.detach().contiguous())


@torch.library.custom_op("my_ops::smooth", mutates_args=(), device_types="cpu")
def smooth(x: Tensor) -> Tensor:
    return torch.from_dlpack(moving_average(to_jax(x)))


@torch.library.custom_op("my_ops::smooth_backward", mutates_args=(), device_types="cpu")
def smooth_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.from_dlpack(moving_average_grad(to_jax(grad), to_jax(x)))


def save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


smooth.register_fake(lambda x: x.new_empty(x.shape))
smooth_backward.register_fake(lambda grad, x: x.new_empty(x.shape))
smooth.register_autograd(
    lambda ctx, grad: smooth_backward(grad, *ctx.saved_tensors), setup_context=save_input
)

signal = torch.tensor([10.0, 10.0, 0.0], requires_grad=True)
result = torch.compile(smooth, backend="aot_eager", fullgraph=True)(signal)
result[-1].backward()
print("result  ", *(f"{value:.3f}" for value in result), "expected 1.000 1.900 1.710")
print("gradient", *(f"{value:.3f}" for value in signal.grad), "expected 0.081 0.090 0.100")

# %% hidden
assert_close(result, torch.tensor([1.0, 1.9, 1.71]))
assert_close(signal.grad, torch.tensor([0.081, 0.09, 0.1]))
assert_close(smooth(torch.tensor([7.0, 10, 7, 10, 7, 0])[1::2]), result)
torch.library.opcheck(smooth, (torch.randn(5, requires_grad=True),))

# %%
# What each way costs
# -------------------
# ``custom_op`` is not the only way to register a kernel. ``define`` and ``impl`` make the same kind
# of operator in separate steps, and let you leave the backward out. An ``autograd.Function`` gives
# a backward but no operator, so the compiler would try to trace its body. This block times each way
# on a vector so short that the C function takes no time. ``timing.compare`` lets the ways take
# turns, and gives no figure if the machine was too busy for a steady one.

if not hasattr(torch.ops.course, "cummax"):
    for name in ("course::cummax", "course::cummax_inference"):
        torch.library.define(name, "(Tensor x) -> (Tensor, Tensor)")
        torch.library.impl(name, "cpu", cummax_kernel)
        torch.library.register_fake(name, cummax_fake)
    torch.library.register_autograd("course::cummax", cummax_backward, setup_context=save_places)


class Cummax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        output = cummax_kernel(x)
        save_places(ctx, (x,), output)
        return output

    backward = staticmethod(cummax_backward)


ways: dict[str, Callable[[Tensor], Any]] = {
    "torch.cummax, built in": lambda x: torch.cummax(x, 0),
    "ctypes, not registered": cummax_kernel,
    "ctypes, autograd.Function": Cummax.apply,
    "ctypes, define, no backward": torch.ops.course.cummax_inference.default,
    "ctypes, define, with backward": torch.ops.course.cummax.default,
    "ctypes, custom_op": cummax,
    "JAX, not registered": lambda x: torch.from_dlpack(moving_average(to_jax(x))),
    "JAX, custom_op": smooth,
}
inputs = {"": torch.ones(8), " and gradient": torch.ones(8, requires_grad=True)}
timings = timing.compare(
    {name + kind: partial(way, x) for name, way in ways.items() for kind, x in inputs.items()},
    rounds=9,
)
for name in ("autograd.Function", "define, no backward", "define, with backward", "custom_op"):
    print(timings.text(f"ctypes, {name}", "ctypes, not registered"))

# %% hidden
fig, ax = plt.subplots(figsize=(7, 4), layout="constrained")
fig.set_label("Microseconds for one forward call, for each way to register the two kernels")
labels = ["no gradient needed", "the input requires a gradient"]
for shift, kind, label in zip((-0.2, 0.2), inputs, labels, strict=True):
    times = [1e6 * timings.seconds.get(name + kind, 0) for name in ways]
    bars = ax.barh(torch.arange(len(ways)) + shift, times, 0.4, label=label)
    ax.bar_label(bars, [f"{t:.1f}" if t else "machine too busy" for t in times], padding=3)
ax.set_yticks(range(len(ways)), ways, fontsize=11)
longest = 1e6 * max(timings.seconds.values(), default=1e-6)
ax.set(xlabel="microseconds for one forward call", xlim=(0, 1.12 * longest))
ax.invert_yaxis()
ax.legend(loc="upper right")
plt.show()

# %%
# These costs are the same for a large tensor, so they matter only if your kernel takes no longer
# than they do. Start with ``custom_op``. Much of its cost is the layer of Python that serves
# autograd. So for inference, ``define`` with no backward is a cheaper operator, although a gradient
# through it is then wrong, with only a warning. :doc:`A C++ operator
# </course/cpp/first_cpp_operator>` also saves the cost of ctypes.
#
# Limits
# ------
# - JAX does copy a tensor whose address is not aligned as it likes, such as ``x[1:]``.
# - This page ran on the CPU. On a GPU, JAX has its own pool of memory beside PyTorch's.
# - A result must not share memory with an input. If the other library can return its argument
#   unchanged, ``clone`` the result.
# - These kernels are called from Python, so an exported model that uses them needs Python to run.
#
# What to read next
# -----------------
# :doc:`/course/beyond/operators_with_state` wraps a library that wants a plan or a handle.
