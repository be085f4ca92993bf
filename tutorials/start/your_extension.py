"""
Start from the extension that you have
======================================

Take a package with a ``setup.py``, pybind11 and an ``autograd.Function``. Run its tests with no
GPU, fix the race that they show, and make it work with ``torch.compile`` and ``torch.export``.

:You will build: ``row_cosine::forward`` and ``row_cosine::backward``, two operators that call the
   kernels of an existing package.
:You need: torch, setuptools>=77, pytest, matplotlib, opwright, a C++ compiler
:Read first: :doc:`/course/start/do_you_need_one`

Most published CUDA extensions look like the one on this page, and you do not have to rewrite yours.
You need no GPU and no CUDA compiler here, and you do not install the package.
"""

# %% hidden
try:
    import matplotlib.pyplot as plt

    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . matplotlib` in Opwright's source folder."
    ) from error

terminal = Terminal()

# %%
# The package
# -----------
# This package stands in for yours, so skim it. It computes the cosine similarity of each pair of
# rows in two matrices. Its ``setup.py`` lists the sources and names the compiled module.

terminal.write(
    "setup.py",
    """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="row_cosine",
    packages=["row_cosine"],
    ext_modules=[CUDAExtension("row_cosine._C", ["csrc/binding.cpp", "csrc/kernels.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
""",
)

# %%
# One :term:`block` of threads takes each pair of rows. It adds up three sums with CUB, NVIDIA's
# library of building blocks. This file has a fault that tests on a GPU can easily miss.

terminal.write(
    "csrc/sums.cuh",
    """
#pragma once

#include <cub/block/block_reduce.cuh>

constexpr int kThreads = 128;

struct Sums {
  float ab, aa, bb;
};

// Every thread of the block gets the three sums.
inline __device__ Sums row_sums(const float* a, const float* b, int64_t cols) {
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ Sums all;
  Sums own{};
  for (int64_t i = threadIdx.x; i < cols; i += kThreads) {
    own.ab += a[i] * b[i], own.aa += a[i] * a[i], own.bb += b[i] * b[i];
  }
  // WRONG: `storage` is used again with no barrier.
  own.ab = Reduce(storage).Sum(own.ab);
  own.aa = Reduce(storage).Sum(own.aa);
  own.bb = Reduce(storage).Sum(own.bb);
  if (threadIdx.x == 0) all = own;
  __syncthreads();
  return all;
}
""",
)
terminal.write(
    "csrc/kernels.cu",
    """
#include <c10/cuda/CUDAStream.h>

#include "sums.cuh"

__global__ void cosine(const float* a, const float* b, float* out, int64_t cols) {
  const Sums s = row_sums(a + blockIdx.x * cols, b + blockIdx.x * cols, cols);
  if (threadIdx.x == 0) out[blockIdx.x] = s.ab / (sqrtf(s.aa) * sqrtf(s.bb));
}

// The gradient for `a`. With the arguments swapped, it is that for `b`.
__global__ void cosine_grad(const float* a, const float* b, float* out, int64_t cols) {
  a += blockIdx.x * cols, b += blockIdx.x * cols, out += blockIdx.x * cols;
  const Sums s = row_sums(a, b, cols);
  for (int64_t i = threadIdx.x; i < cols; i += kThreads) {
    out[i] = (b[i] - a[i] * (s.ab / s.aa)) / (sqrtf(s.aa) * sqrtf(s.bb));
  }
}

void launch(bool is_grad, const float* a, const float* b, float* out, int rows, int64_t cols) {
  const auto chosen = is_grad ? cosine_grad : cosine;
  chosen<<<rows, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(a, b, out, cols);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
""",
)

# %%
# pybind11 makes the C++ callable from Python, and an ``autograd.Function`` joins the forward and
# the backward.

terminal.write(
    "csrc/binding.cpp",
    """
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

void launch(bool is_grad, const float* a, const float* b, float* out, int rows, int64_t cols);

torch::Tensor run(bool is_grad, torch::Tensor a, torch::Tensor b) {
  TORCH_CHECK(a.is_cuda() && a.device() == b.device(), "a and b must be on one GPU");
  TORCH_CHECK(a.dim() == 2 && a.sizes() == b.sizes(), "a and b must be matrices of one shape");
  TORCH_CHECK(a.size(0) <= INT_MAX, "there are too many rows");
  const c10::cuda::CUDAGuard guard(a.device());
  a = a.contiguous(), b = b.contiguous();
  auto out = is_grad ? a.new_empty(a.sizes()) : a.new_empty({a.size(0)});
  launch(is_grad, a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), a.size(0),
         a.size(1));
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", [](torch::Tensor a, torch::Tensor b) { return run(false, a, b); });
  m.def("backward", [](torch::Tensor a, torch::Tensor b) { return run(true, a, b); });
}
""",
)
terminal.write(
    "row_cosine/__init__.py",
    """
import torch

from . import _C


class Cosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return _C.forward(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad[:, None] * _C.backward(a, b), grad[:, None] * _C.backward(b, a)


cosine = Cosine.apply
""",
)
terminal.write(
    "test_cosine.py",
    """
import pytest
import torch
from row_cosine import cosine


def reference(a, b):
    return (a * b).sum(1) / (a.square().sum(1).sqrt() * b.square().sum(1).sqrt())


@pytest.mark.parametrize("cols", [5, 300])
def test_values_and_gradients(cols):
    a, b = torch.randn(2, 4, cols, device="cuda", requires_grad=True)
    results = [f(a, b) for f in (cosine, reference)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (a, b)) for y in results))
""",
)

# %%
# Run its tests with no GPU
# -------------------------
# Put ``opwright emulate --package .`` in place of ``python``. It asks ``setup.py`` for the sources
# and flags, builds them for the :term:`emulator`, and gives the program a device named ``cuda``.
# The first build takes a minute or two, because it prepares torch's headers for all later ones.

output = terminal.run(
    "opwright emulate --package . -m pytest -q -x --tb=short",
    fails=True,
    keep=r"(?s)^E +opwright.*?atomic operation\.$|^1 failed",
)
assert "race in kernel cosine" in output and "sums.cuh:2" in output

# %%
# The emulator checks every load and store, and it has found a :term:`race`. At the end of the first
# sum, thread 0 reads what the other :term:`warps <warp>` have left in ``storage``. Nothing makes
# them wait for that, so they can already be writing their parts of the second sum there. They have
# more to do on the way than thread 0 has, so on a GPU the tests may well pass.

# %% hidden
fig, ax = plt.subplots(figsize=(7, 2.2), layout="constrained")
fig.set_label("After the barrier, one warp can write the second sum before another reads the first")
steps = [(0, 0, "writes its\nsum 1", "C0"), (1, 0, "writes its\nsum 1", "C0")]
steps += [
    (1, 1.3, "writes its sum 2\nover sum 1", "C3"),
    (0, 2.3, "reads every\nwarp's sum 1", "C3"),
]
for warp, start, text, color in steps:
    ax.barh(warp, 0.95, left=start, height=0.75, color=color, alpha=0.25)
    ax.text(start + 0.475, warp, text, ha="center", va="center", fontsize=11)
ax.axvline(1.125, color="black", linestyle="--")
ax.set_xticks([1.125, 3], ["the barrier inside Sum", "time →"], fontsize=11)
ax.set_yticks([0, 1], ["warp 0", "warp 1"], fontsize=12)
ax.set(ylim=(1.5, -0.5), frame_on=False)
ax.tick_params(length=0)
plt.show()

# %%
# A fault stops its launch. To learn whether the numbers are right apart from it, add
# ``--keep-going``. Each fault is then reported once and the tests go on, but the command still
# fails.

output = terminal.run(
    "opwright emulate --package . --keep-going -m pytest -q",
    fails=True,
    keep=r"^\d+ (passed|failed)|^opwright emulate: the program went on.*",
)
assert "went on after" in output

# %%
# CUB asks for a barrier before its storage is used again, so add two. The next run compiles only
# ``kernels.cu``, which includes this header.

terminal.edit(
    "csrc/sums.cuh",
    ("  // WRONG: `storage` is used again with no barrier.\n", ""),
    ("Sum(own.ab);\n", "Sum(own.ab);\n  __syncthreads();\n"),
    ("Sum(own.aa);\n", "Sum(own.aa);\n  __syncthreads();\n"),
)
output = terminal.run("opwright emulate --package . -m pytest -q", keep=r"^\d+ passed")
assert "2 passed" in output

# %%
# Register the operators
# ----------------------
# ``torch.compile`` and ``torch.export`` run your code on tensors that have shapes but no memory. A
# pybind11 function cannot take those. So wrap each one in an :term:`operator`, and give that a
# :term:`fake kernel`, which says what the result looks like. The backward's function needs one
# too, because the compiler traces the backward as well. The C++ does not change.

terminal.write(
    "row_cosine/__init__.py",
    """
import hashlib
from pathlib import Path

import torch
from torch import Tensor

from . import _C

# Have torch.compile notice when you edit this file.
torch.compiler.config.cache_key_tag += hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


@torch.library.custom_op("row_cosine::forward", mutates_args=(), device_types="cuda")
def cosine(a: Tensor, b: Tensor) -> Tensor:
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("cosine has no forward-mode derivative")
    return _C.forward(a, b)


@torch.library.custom_op("row_cosine::backward", mutates_args=(), device_types="cuda")
def cosine_grad(a: Tensor, b: Tensor) -> Tensor:
    return _C.backward(a, b)


cosine.register_fake(lambda a, b: a.new_empty(a.shape[:1]))
cosine_grad.register_fake(lambda a, b: a.new_empty(a.shape))


def setup_context(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def backward(ctx, grad):
    a, b = ctx.saved_tensors
    return grad[:, None] * cosine_grad(a, b), grad[:, None] * cosine_grad(b, a)


cosine.register_autograd(backward, setup_context=setup_context)
""",
)

# %%
# Compile and export
# ------------------
# A model that calls ``cosine`` now compiles as one graph, and its exported program names the
# operator.

terminal.write(
    "use.py",
    """
import torch
from row_cosine import cosine


class Distance(torch.nn.Module):
    def forward(self, a, b):
        return 1 - cosine(a, b)


a = torch.tensor([[3.0, 4.0]], device="cuda", requires_grad=True)
b = torch.tensor([[1.0, 0.0]], device="cuda")
distance = torch.compile(Distance(), fullgraph=True)(a, b)
distance.backward()
print(f"distance {distance.item():.3f}, expected 0.400")
print(f"gradient {a.grad[0, 0]:.3f} {a.grad[0, 1]:.3f}, expected -0.128 0.096")

program = torch.export.export(Distance(), (a, b))
print("exported", *(node.target for node in program.graph.nodes if node.op == "call_function"))
""",
)
output = terminal.run("opwright emulate --package . use.py")
assert "distance 0.400" in output and "gradient -0.128 0.096" in output
assert "row_cosine.forward.default" in output

# %%
# Audit the result
# ----------------
# Your tests try the inputs that you thought of. From one sample, the :term:`audit` derives other
# sizes, layouts, dtypes and values, and checks the fake kernel and the gradient. It takes
# ``--package`` too.

terminal.write(
    "cases.py",
    """
import torch
from row_cosine import cosine
from test_cosine import reference

sample = torch.randn(3, 40, device="cuda"), torch.randn(3, 40, device="cuda")
CASES = [(cosine, [sample], reference)]
""",
)
output = terminal.run(
    "opwright audit --package . cases.py:CASES", fails=True, keep=r"(?s)\A.*?hint:.*?\n$"
)
assert "no size may be 0" in " ".join(output.split())

# %%
# A batch with no rows asks for a grid of no blocks, which a GPU refuses. Return before the launch.

terminal.edit(
    "csrc/kernels.cu",
    ("  const auto chosen =", "  if (rows == 0) return;\n  const auto chosen ="),
)
output = terminal.run("opwright audit --package . cases.py:CASES", keep=r"^row_cosine::.*")
assert "row_cosine::forward: ok" in output

# %%
# Now do yours
# ------------
#
# .. list-table::
#    :header-rows: 1
#
#    * - If
#      - Then
#    * - Your tests use large tensors
#      - Choose the small ones with pytest's ``-k``. The emulator is about a thousand times slower
#        than PyTorch's CPU kernels.
#    * - ``setup.py`` builds the extension only when an environment variable is set
#      - Set it, as you would for ``pip``.
#    * - You build with CMake or another tool
#      - Name the files and the module: ``--source "csrc/*.cu" --source csrc/binding.cpp --pybind
#        my_ops._C``.
#    * - A fault lies in code that you do not own, and you know that it is harmless
#      - :ref:`Waive it <going-on>` by its kind and line.
#    * - A function writes to an argument, or returns a size that depends on the data
#      - Read :doc:`/course/python/mutation` or :doc:`/course/python/data_dependent_shapes` before
#        you register it.
#
# Limits
# ------
# - Emulation says nothing about speed. Run the tests on a GPU before you ship.
#   :doc:`/docs/emulator` lists the parts of CUDA that it does not run.
# - A pybind11 module works only with the release of torch that it was built for.
#
# What to read next
# -----------------
# - :doc:`/course/cpp/finding_faults` shows the other faults that the emulator finds.
# - :doc:`/course/cpp/first_cuda_operator` uses the :term:`stable ABI`, with which one build serves
#   many releases of torch.
