"""
A first C++ operator
====================

Compile a C++ kernel from a string and call it, then follow a finished operator from its schema
through the build, the fake kernel and autograd to ``torch.compile``.

At the end of this page you will have read all of ``mymuladd`` in the ``extension_cpp`` template,
from the Python function to the inner loop, and seen each part checked. The native code shown is
the code that was compiled. It uses PyTorch's stable ABI, so one binary loads in many releases.
"""

import os
import tempfile
import warnings

import torch
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
    import ninja
except ModuleNotFoundError as error:
    raise SystemExit(f"This page needs {error.name}: run `pip install {error.name}`.") from error
try:
    import extension_cpp
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_cpp: run `pip install ./extension_cpp` in the Opwright checkout."
    ) from error

device = extension_cpp.kernel_device()
torch.manual_seed(0)

# %%
# The reference
# -------------
# The operator computes ``a * b + c``. You would never write this one by hand, since
# ``torch.compile`` fuses it by itself. It is here because it leaves only the plumbing to look at.


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


# %%
# A quick try with load_inline
# ----------------------------
# An operator needs a **schema**, which names it and types its arguments, and a **kernel** for each
# kind of device. ``load_inline`` compiles both from a string.

SOURCE = r"""
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

Tensor muladd(const Tensor& a, const Tensor& b, double c) {  // a schema's float is a double
  STD_TORCH_CHECK(a.sizes().equals(b.sizes()), "a and b must have one shape");
  Tensor out = torch::stable::new_empty(a, a.sizes());       // PyTorch owns the memory
  const float* x = a.const_data_ptr<float>();                // raises for another dtype
  const float* y = b.const_data_ptr<float>();
  float* z = out.mutable_data_ptr<float>();
  for (int64_t i = 0, n = out.numel(); i < n; ++i) z[i] = x[i] * y[i] + c;
  return out;
}

// These blocks run when the library is loaded.
STABLE_TORCH_LIBRARY(quick, m) { m.def("muladd(Tensor a, Tensor b, float c) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(quick, CPU, m) { m.impl("muladd", TORCH_BOX(&muladd)); }
"""

os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # in case the environment is not activated
from torch.utils.cpp_extension import load_inline

with tempfile.TemporaryDirectory() as folder:
    load_inline(
        "quick",
        SOURCE,
        is_python_module=False,  # an operator needs no Python bindings,
        no_implicit_headers=True,  # nor torch/extension.h, which is slow to compile
        build_directory=folder,
    )

a, b = torch.randn(4, 4), torch.randn(4, 4)
assert_close(torch.ops.quick.muladd(a, b, 1.0), reference(a, b, 1.0))
print("the quick operator matches the reference")

# %%
# It looks finished, and it is wrong
# ----------------------------------
# The kernel walks memory in order and ignores strides. A transposed tensor has the same memory as
# the original, so the result is wrong everywhere but on the diagonal, with no error.

wrong = torch.ops.quick.muladd(a.t(), b, 1.0)
right = extension_cpp.ops.mymuladd(a.t(), b, 1.0)
expected = reference(a.t(), b, 1.0)
assert not torch.allclose(wrong, expected)
assert_close(right, expected)

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
fig.set_label(
    "Errors on a transposed input: large off the diagonal for the quick kernel, else zero"
)
for ax, title, result in zip(axes, ("quick.muladd", "ops.mymuladd"), (wrong, right), strict=True):
    errors = (result - expected).abs()
    ax.imshow(errors, cmap="Oranges", vmin=0, vmax=1.5 * (wrong - expected).abs().max())
    for row, column in torch.cartesian_prod(torch.arange(4), torch.arange(4)).tolist():
        ax.text(column, row, f"{errors[row, column]:.1f}", ha="center", va="center", fontsize=12)
    ax.set(title=f"Error of {title}(a.t(), b, 1)", xticks=[], yticks=[])
plt.show()

# %%
# It has no backward either. PyTorch only warns, and the operator's share of the gradient is
# missing.

x = torch.ones(3, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    (torch.ops.quick.muladd(x, x, 0.0) + x).sum().backward()
print(str(caught[0].message).split(" but ")[0])
print(f"gradient of x * x + x at 1: {x.grad[0]}, where 3.0 is right")
assert x.grad[0] != 3

# %%
# The rest of the page is the template's version, which has neither fault.
#
# The schema and the kernel
# -------------------------
# A ``FRAGMENT`` adds to a namespace, so each operator keeps its schema in its own file.
#
# .. native:: extension_cpp/csrc/cpu/mymuladd.cpp schema
#
# The kernel checks its arguments, allocates the result, and picks the loop for the dtype.
#
# .. native:: extension_cpp/csrc/cpu/mymuladd.cpp kernel
#
# The loop is shared by all elementwise operators. ``laid_out_like`` copies an input only if its
# elements are in another order than the result's. :doc:`/course/cpp/fast_cpu_kernel` explains
# ``vectorized``.
#
# .. native:: extension_cpp/csrc/cpu/elementwise.h loop
#
# Last, the kernel is registered for CPU tensors. ``TORCH_BOX`` writes the adapter that takes its
# arguments off the dispatcher's stack.
#
# .. native:: extension_cpp/csrc/cpu/mymuladd.cpp register
#
# The build
# ---------
# ``pip install ./extension_cpp`` runs this. The CUDA kernels go in a second library.
#
# .. native:: extension_cpp/setup.py extensions
#
# Importing the package loads the libraries. If you load one yourself, import torch first, or you
# get ``libc10.so: cannot open shared object file``.
#
# .. native:: extension_cpp/src/extension_cpp/_native.py load

op = torch.ops.extension_cpp.mymuladd.default
print(op._schema)

for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
    a, b = torch.randn(2, 37, 37, dtype=dtype, device=device)  # an odd size leaves a tail
    for left, right in [(a, b), (a.t(), b.t()), (a.t(), b), (a[::2], b[::2])]:
        exact = reference(left.double(), right.double(), 0.5)
        assert_close(op(left, right, 0.5), exact.to(dtype))
print("four dtypes and four layouts match the reference")

# %%
# The operator is strict about shapes and dtypes. The function that users call adds broadcasting
# and type promotion, with built-in operators.
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py wrapper

a, row = torch.randn(5, 3, device=device), torch.randn(3, device=device)
assert_close(extension_cpp.ops.mymuladd(a, row, 0.5), reference(a, row, 0.5))
try:
    op(a, row, 0.5)
except RuntimeError as error:
    print(error)
else:
    raise AssertionError("the operator accepted two shapes")

# %%
# The fake kernel
# ---------------
# The compiler traces with tensors that have no data, so it cannot run the C++. Without a fake
# kernel it stops:

try:
    torch.compile(lambda a: torch.ops.quick.muladd(a, a, 1.0), fullgraph=True)(torch.ones(3))
except Exception as error:
    print(str(error).splitlines()[0])
    assert "fake" in str(error).lower()
else:
    raise AssertionError("an operator without a fake kernel compiled")

# %%
# The fake must give the kernel's shape, dtype, device and strides.
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py fake

real, meta = op(a.t(), a.t(), 0.5), op(a.t().to("meta"), a.t().to("meta"), 0.5)
assert (meta.shape, meta.stride()) == (real.shape, real.stride())
print(f"kernel and fake agree on shape {tuple(real.shape)} and strides {real.stride()}")

# %%
# Autograd
# --------
# ``_setup_context`` and ``_backward`` are what ``torch.library.register_autograd`` takes. The
# template's ``register_derivatives`` also takes ``_jvp``, for the reason given in
# :doc:`/course/python/forward_mode`.
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py derivatives

a, b = (torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True) for _ in "ab")
warnings.filterwarnings("ignore", "`torch.jit.script`")  # PyTorch's forward mode uses it
assert torch.autograd.gradcheck(op, (a, b, 0.5), check_forward_ad=True)
assert torch.autograd.gradgradcheck(op, (a, b, 0.5))
print("first, second and forward derivatives match finite differences")

# %%
# torch.compile
# -------------
# ``opcheck`` tests that the registrations agree with one another. After that the operator compiles
# without a graph break. Inductor generates the code around it, and calls our kernel in between.

print(*torch.library.opcheck(op, (a.t(), b.t(), 0.5)), sep=", ", end=": passed\n")


def loss(a: Tensor, b: Tensor) -> Tensor:
    return extension_cpp.ops.mymuladd(a.t(), b.t(), 0.5).sin().sum()


compiled, eager = torch.compile(loss, fullgraph=True)(a, b), reference(a, b, 0.5).sin().sum()
assert_close(compiled, eager)
assert_close(torch.autograd.grad(compiled, (a, b)), torch.autograd.grad(eager, (a, b)))
print("compiled forward and backward match the reference")

# %%
# Limits
# ------
# - The compiler cannot look inside a C++ kernel, so it fuses nothing into it.
# - ``c`` is a ``float``, and each new value recompiles. Pass a value that changes as a tensor.
# - The stable ABI is a subset of ATen: no ``TensorIterator``, and no autograd in C++. The fake and
#   the derivatives exist only once the Python package is imported.
#
# What to read next
# -----------------
# - :doc:`/course/cpp/fast_cpu_kernel` writes an operator that is worth the trouble.
# - :doc:`/docs/shipping` shows how ``opwright new`` copies this template under your own name.
