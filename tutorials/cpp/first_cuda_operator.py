"""
A first CUDA operator
=====================

Run a kernel in a minute, with or without a GPU. Then make an operator of it, and test that.

:You will build: ``my_ops::rotate``, a CUDA operator that returns two tensors, in four dtypes, with
   a gradient and tests.
:You need: torch, setuptools>=77, ninja, pytest, opwright, a C++ compiler
:Read first: Nothing. :doc:`/course/cpp/first_cpp_operator` says more about the project.
"""

# %% hidden
try:
    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install .` in Opwright's source folder."
    ) from error

terminal = Terminal()

# %%
# This is a whole CUDA :term:`kernel`. You need no GPU: the :term:`emulator` runs it on your CPU.

import torch

from opwright import emulator

kernels = emulator.load_kernels("""
__global__ void square(const float* x, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] * x[i];
}
""")
x, out = torch.arange(10.0), torch.empty(10)
kernels.square[3, 4](x, out, 10)  # 3 blocks of 4 threads. In C++: square<<<3, 4>>>(x, out, 10)
print(out)
assert torch.equal(out, x * x)

# %%
# Threads, blocks and the grid
# ----------------------------
# A kernel is a function that many threads run at once. Threads come in equal groups called
# :term:`blocks <block>`, and all the blocks of one launch are its :term:`grid`. Each thread works
# out which element is its own, from the number of its block, ``blockIdx.x``, the size of a block,
# ``blockDim.x``, and its own number in the block, ``threadIdx.x``. The emulator can draw what each
# thread did. A notebook shows the picture, and in a script ``.save("square.svg")`` writes it.

with emulator.count() as launches:
    kernels.square[3, 4](x, out, 10)
launches[0].picture(kind="store", by="element")

# %%
# The elements rarely fill the last block, so its spare threads must do nothing. Delete
# ``if (i < n)`` and run the kernel again: the emulator stops at the first read past the end.
#
# From a kernel to an operator
# ----------------------------
# PyTorch knows nothing of a bare kernel, so it has no gradient, and cannot be compiled or shipped.
# The rest of this page makes an :term:`operator`. It turns each point ``(x[i], y[i])`` about the
# origin by ``angle[i]``, and returns the new ``x`` and ``y``. Again each element gets a thread.
# To run it on a GPU you also need ``nvcc``, of the same major version as ``torch.version.cuda``.
#
# Make a project
# --------------
# ``opwright new`` makes a package that has a build and no operator yet. If you have ``my-ops``
# from the C++ page, go to that folder and type only the last line. From here on, every path is
# relative to ``my-ops``.

terminal.run(
    """
opwright new my-ops --examples none
cd my-ops
mkdir -p csrc/cpu csrc/cuda
""",
    keep=r"^Wrote.*\.",
)

# %%
# The schema
# ----------
# The :term:`schema` names the operator and types its arguments and results. It goes in
# ``csrc/cpu``, although this operator has no CPU kernel. That folder is built on every machine, so
# your package imports even where there is no CUDA.

terminal.write(
    "csrc/cpu/rotate.cpp",
    """
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(my_ops, m) {
  m.def("rotate(Tensor x, Tensor y, Tensor angle) -> (Tensor, Tensor)");
}
""",
)

# %%
# The kernel, the launcher and the registration
# ---------------------------------------------
# The CUDA file has three parts. The kernel runs on the GPU. The :term:`launcher` runs on the CPU
# and starts the kernel, always by the same seven steps. The registration tells PyTorch to call the
# launcher for CUDA tensors.

terminal.write(
    "csrc/cuda/rotate.cu",
    """
#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <tuple>
#include <type_traits>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// The kernel. T is the C++ type of the tensors' dtype.
template <typename T>
__global__ void rotate_kernel(const T* x, const T* y, const T* angle, T* u, T* v, int64_t n) {
  // Widen before multiplying. These variables have 32 bits, and a large tensor has more elements.
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= n) return;  // a spare thread of the last block

  // Compute half precision in float, and round once, when storing.
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const Wide a = x[i], b = y[i], turn = angle[i];
  u[i] = T(a * cos(turn) - b * sin(turn));
  v[i] = T(a * sin(turn) + b * cos(turn));
}

// The launcher.
static std::tuple<Tensor, Tensor> rotate_cuda(Tensor x, Tensor y, Tensor angle) {
  // 1. Check the arguments. PyTorch comes here if any one of them is on a GPU.
  for (const Tensor& t : {x, y, angle}) {
    STD_TORCH_CHECK(t.is_cuda() && t.get_device_index() == x.get_device_index(),
                    "rotate: x, y and angle must be on one GPU");
    STD_TORCH_CHECK(t.sizes().equals(x.sizes()) && t.scalar_type() == x.scalar_type(),
                    "rotate: x, y and angle must have one shape and one dtype");
  }

  // 2. Make the tensors' GPU the current one, until this function returns.
  const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());

  // 3. Lay the inputs out as the kernel expects, and let PyTorch allocate the results.
  x = torch::stable::contiguous(x);
  y = torch::stable::contiguous(y);
  angle = torch::stable::contiguous(angle);
  Tensor u = torch::stable::new_empty(x, x.sizes());
  Tensor v = torch::stable::new_empty(x, x.sizes());

  // 4. Count the blocks, rounding up. A grid of no blocks is an error.
  const int64_t n = x.numel();
  if (n == 0) return {u, v};
  const unsigned threads = 256, blocks = (n + threads - 1) / threads;

  // 5. Ask for the stream on which PyTorch is queueing its work.
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));

  // 6. Launch the kernel for the dtype. The lambda's argument only carries the C++ type, and the 0
  // asks for no shared memory.
  const auto launch = [&](auto example) {
    using T = decltype(example);
    rotate_kernel<T><<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(
        x.const_data_ptr<T>(), y.const_data_ptr<T>(), angle.const_data_ptr<T>(),
        u.mutable_data_ptr<T>(), v.mutable_data_ptr<T>(), n);
  };
  const ScalarType dtype = x.scalar_type();
  if (dtype == ScalarType::Float) {
    launch(float{});
  } else if (dtype == ScalarType::Double) {
    launch(double{});
  } else if (dtype == ScalarType::Half) {
    launch(torch::headeronly::Half{});
  } else if (dtype == ScalarType::BFloat16) {
    launch(torch::headeronly::BFloat16{});
  } else {
    STD_TORCH_CHECK(false, "rotate: the dtype must be float32, float64, float16 or bfloat16");
  }

  // 7. Check that the GPU accepted the launch.
  STD_CUDA_KERNEL_LAUNCH_CHECK();
  return {u, v};
}

// The registration.
STABLE_TORCH_LIBRARY_IMPL(my_ops, CUDA, m) {
  m.impl("rotate", TORCH_BOX(&rotate_cuda));
}
""",
)

# %%
# A launch only puts the kernel in a queue, called a :term:`stream`, and returns at once. That is
# why three of the steps can be left out without any test on one idle GPU failing:
#
# .. list-table::
#    :header-rows: 1
#
#    * - Without
#      - This happens
#    * - The guard (step 2)
#      - Tensors on ``cuda:1`` get a kernel on ``cuda:0``.
#    * - The stream (step 5)
#      - ``<<<blocks, threads>>>`` uses the default stream. When PyTorch is using another, the
#        kernel can run before its inputs are ready, and a :term:`CUDA graph` does not record it.
#    * - The check (step 7)
#      - A launch that was refused leaves the results unwritten, and some later operator gets the
#        blame.
#
# The Python rules
# ----------------
# These are the same for every device. The :term:`fake kernel` describes both results to the
# compiler. The :term:`backward` gets a gradient for each result, and returns one for each argument.
# The gradient of a rotation is the opposite rotation, so it can call the operator itself.

terminal.write(
    "src/my_ops/ops/rotate.py",
    '''
from typing import Any

import torch
from torch import Tensor

from .._derivatives import register_derivatives


def rotate(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Turn each point (x, y) anticlockwise about the origin, by an angle in radians."""
    return torch.ops.my_ops.rotate.default(x, y, angle)


@torch.library.register_fake("my_ops::rotate")
def _fake(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    torch._check(x.shape == y.shape and x.shape == angle.shape)
    return x.new_empty(x.shape), x.new_empty(x.shape)  # two tensors, and never one of them twice


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)
    ctx.set_materialize_grads(True)  # a result that is not used gets a gradient of zeros, not None


def _backward(ctx: Any, grad_u: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, y, angle = ctx.saved_tensors
    grad_x, grad_y = rotate(grad_u, grad_v, -angle)
    return grad_x, grad_y, grad_y * x - grad_x * y


register_derivatives(torch.ops.my_ops.rotate.default, _backward, setup_context=_setup_context)
''',
)

# %%
# Add a line for that file to ``ops/__init__.py``, so that Python imports it. With ``>>``, the lines
# of the project's other operators stay.

terminal.run('echo "from .rotate import rotate as rotate" >> src/my_ops/ops/__init__.py')

# %%
# Build it
# --------
# The build compiles every ``.cu`` file in ``csrc/cuda`` if it finds ``nvcc``, and otherwise leaves
# them out. ``cuda_status`` says "loaded", or else gives the reason. Put ``USE_CUDA=1`` before the
# install command to make a missing ``nvcc`` an error.

terminal.run(
    """
pip install -q --no-build-isolation -e .
python -c "import my_ops; print(my_ops.cuda_status())"
"""
)

# %%
# Run it, with or without a GPU
# -----------------------------
# This script is written for a GPU. If you have one, run it with ``python try_it.py``.
#
# The command below runs it on any machine. It compiles the ``.cu`` files in ``csrc`` with the C++
# compiler, runs the threads on the CPU, and checks every load and store. It notices an edit to a
# ``.cu`` file by itself. For a GPU, or after you change the schema, install the project again.

terminal.write(
    "try_it.py",
    """
import torch

from my_ops.ops import rotate

x = torch.tensor([1.0, 0.0, 3.0], device="cuda")
y = torch.tensor([0.0, 2.0, 4.0], device="cuda")
angle = torch.full_like(x, torch.pi / 2)  # a quarter turn takes (x, y) to (-y, x)

u, v = rotate(x, y, angle)
print("u:", u.round(decimals=4).tolist(), "expected", (-y).tolist())
print("v:", v.round(decimals=4).tolist(), "expected", x.tolist())
""",
)
output = terminal.run("opwright emulate --csrc csrc --import my_ops try_it.py")
assert "-2.0, -4.0] expected" in output and "0.0, 3.0] expected" in output

# %%
# Test it
# -------
# :source:`tests/support.py <extension_cpp/tests/support.py>`, which is already in your project,
# runs a test in each place where the operator has a kernel. Here that is the emulator, and a GPU if
# there is one. ``each_device`` does this for a test that you write. Give the marker ``kernel`` to a
# test that compares results, so that pytest's summary counts it as a run of your kernel. ``audit``
# makes a test that derives other layouts, sizes and dtypes from one sample, and also checks the
# gradients, the fake kernel and ``torch.compile``. It adds no NaN, so test that yourself.

terminal.write(
    "tests/test_rotate.py",
    """
import pytest
import torch
from support import audit, each_device

from my_ops.ops import rotate

op = torch.ops.my_ops.rotate.default
device = each_device(op)


def reference(x, y, angle):
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


sample = (torch.randn(5, 3), torch.randn(5, 3), torch.randn(5, 3))
test_audit = audit(op, [sample], reference, purpose="training")


@pytest.mark.kernel
def test_a_nan_stays_in_its_element(device):
    x = torch.tensor([1.0, torch.nan, 3.0], device=device)
    torch.testing.assert_close(rotate(x, x, x), reference(x, x, x), equal_nan=True)


def test_two_shapes_are_refused(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="one shape"):
        rotate(x, x, x[:2])
""",
)
output = terminal.run(
    "pytest -v tests/test_rotate.py", keep=r".*::\S+ [A-Z]+|^CUDA kernels.*|\d+ passed.*ed"
)
assert "test_audit[emulated] PASSED" in output and "ran on the CPU (emulated)" in output

# %%
# Now write yours
# ---------------
# Keep the launcher's seven steps, and change the schema, the checks and the kernel.
# :doc:`/course/cpp/first_cpp_operator` has a table of the argument types.
#
# .. list-table::
#    :header-rows: 1
#
#    * - If your kernel
#      - Then
#    * - Takes an index
#      - Check that its dtype is ``ScalarType::Long``, and pass ``index.const_data_ptr<int64_t>()``.
#        The launcher cannot read the values, because they are in the GPU's memory. Check each one
#        in the kernel with ``CUDA_KERNEL_ASSERT(0 <= row && row < rows)``.
#        :doc:`/course/cpp/indices_and_ragged_rows` shows how to test that.
#    * - Takes a size
#      - Write ``SymInt size`` in the schema, and ``int64_t size`` in C++.
#    * - Adds into an element from several threads
#      - Use ``atomicAdd(&sums[row], Wide(x[i]))``. It does not take PyTorch's half types, so
#        allocate the sums with ``new_zeros(x, shape, ScalarType::Float)``, or ``Double`` for
#        float64, and return ``torch::stable::to(sums, x.scalar_type())``. See
#        :doc:`/course/cpp/indices_and_ragged_rows`.
#    * - Shares values between the threads of a block
#      - Declare ``__shared__ Wide tile[256]``, and put ``__syncthreads()`` between one thread's
#        write and another's read. Every thread of the block must reach that line, so a spare thread
#        may not return before it. See :doc:`/course/cpp/matmul`.
#    * - Returns indices as well as values
#      - Allocate them with ``new_empty(x, shape, ScalarType::Long)``, or ``ScalarType::Int`` for
#        int32, and give the fake kernel's result that dtype. The backward still takes a gradient
#        for them, and ignores it.
#    * - Writes to an argument
#      - Mark it ``Tensor(a!)`` in the schema, pass its strides to the kernel, and call
#        ``register_out_rules`` in Python. :doc:`/course/cpp/first_cpp_operator` ends with
#        such an operator, and :doc:`/course/cpp/kv_cache` has a CUDA kernel for one.
#    * - Should take CPU tensors too
#      - Add a function and a ``STABLE_TORCH_LIBRARY_IMPL(my_ops, CPU, m)`` block to the ``.cpp``
#        file. The same tests then run there as well.
#
# Limits
# ------
# - Emulation says nothing about speed, or about what ``nvcc`` makes of the code. Run the tests on a
#   GPU before you ship. :doc:`/docs/emulator` lists the parts of CUDA that it does not run.
# - Each thread loads one element at a time, which leaves some of a GPU's bandwidth unused.
#
# Exercise
# --------
# .. exercise:: guarded_tail
#
# What to read next
# -----------------
# - :doc:`/course/cpp/finding_faults` shows what the emulator says about a kernel that is wrong.
# - :doc:`/course/cpp/matmul` makes a kernel faster, one step at a time.
