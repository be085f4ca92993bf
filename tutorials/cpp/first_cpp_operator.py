"""
A first C++ operator
====================

Compile a C++ kernel from a string and call it, then follow a finished operator from its schema
through the build, the fake kernel and autograd to ``torch.compile``.

:You will build: ``my_ops::muladd``, a C++ operator that computes ``a * b + c``, with a fake kernel
   and a gradient.
:You need: torch, ninja, matplotlib, extension_cpp, a C++ compiler
:Read first: :doc:`/course/python/first_operator` and :doc:`/course/python/autograd`

On the way you will read all of ``mymuladd`` in the ``extension_cpp`` :term:`template`, from the
Python function to the inner loop, and see each part checked. The native code shown is the code that
was compiled. It uses PyTorch's :term:`stable ABI`, so one binary loads in many releases.
"""

# %% hidden
import logging

import torch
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
        "This page needs extension_cpp: run `pip install ./extension_cpp` in Opwright's source "
        "folder."
    ) from error

logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
torch.manual_seed(0)

# %% setup: Imports, and the device for the template's operator
import os
import warnings

import ninja
import torch
from torch import Tensor
from torch.utils.cpp_extension import load_inline

import extension_cpp

os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # in case the environment is not activated
device = extension_cpp.kernel_device()

# %%
# The reference
# -------------
# The :term:`operator` computes ``a * b + c``, and this :term:`reference` says what its result must
# be. You would never write this operator by hand, since ``torch.compile`` :term:`fuses <fusion>` it
# by itself. It is here because it leaves only the plumbing to look at.


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


# %%
# A quick try with load_inline
# ----------------------------
# An operator needs a :term:`schema`, which names it and types its arguments, and a :term:`kernel`
# for each kind of device. ``load_inline`` compiles both from a string.
#
# This first kernel is wrong on purpose, although it passes the test at the end of the block. The
# next section shows why, and `The finished operator`_ is the version to copy.

SOURCE = r"""
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

Tensor muladd(const Tensor& a, const Tensor& b, double c) {  // a schema's float is a double
  STD_TORCH_CHECK(a.sizes().equals(b.sizes()), "a and b must have one shape");
  Tensor out = torch::stable::new_empty(a, a.sizes());       // PyTorch owns the memory
  // WRONG: this reads memory in order, which is right only for contiguous tensors.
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

load_inline(
    "quick_muladd",
    SOURCE,
    is_python_module=False,  # an operator needs no Python bindings,
    no_implicit_headers=True,  # nor torch/extension.h, which is slow to compile
)

left, right = torch.randn(4, 4), torch.randn(4, 4)
quick, expected = torch.ops.quick.muladd(left, right, 1.0), reference(left, right, 1.0)
print(f"largest difference from the reference: {(quick - expected).abs().max():.1e}")
assert_close(quick, expected)

# %%
# You can run that block again as it is. ``load_inline`` keeps the library in a cache folder, and it
# neither compiles nor loads the library a second time while the source and the options are the
# same.
#
# **After you edit the C++, restart Python**, which in a notebook means restarting the notebook's
# kernel. The edited source becomes a second library, and loading it registers the :term:`namespace`
# ``quick`` again. One process cannot register a namespace twice, so Python crashes, with no
# exception for you to catch. Passing a new ``build_directory`` on each run has the same effect.
#
# It looks finished, and it is wrong
# ----------------------------------
# The kernel walks memory in order and ignores :term:`strides <stride>`. A transposed tensor has the
# same memory as the original, so the result of the next block is wrong everywhere but on the
# diagonal, with no error.

# WRONG: the quick kernel reads left.t() as if it were left.
wrong = torch.ops.quick.muladd(left.t(), right, 1.0)
expected = reference(left.t(), right, 1.0)
print(f"{(~torch.isclose(wrong, expected, atol=1e-5)).sum()} of {wrong.numel()} elements are wrong")
assert not torch.allclose(wrong, expected)

# %% hidden
# The figure shows the error of each element, beside that of the template's operator.

expected = reference(left.t(), right, 1.0)
results = wrong, extension_cpp.ops.mymuladd(left.t(), right, 1.0)
assert_close(results[1], expected)

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
fig.set_label(
    "Errors on a transposed input: large off the diagonal for the quick kernel, else zero"
)
for ax, title, result in zip(axes, ("quick.muladd", "ops.mymuladd"), results, strict=True):
    errors = (result - expected).abs()
    ax.imshow(errors, cmap="Oranges", vmin=0, vmax=1.5 * (wrong - expected).abs().max())
    for row, column in torch.cartesian_prod(torch.arange(4), torch.arange(4)).tolist():
        ax.text(column, row, f"{errors[row, column]:.1f}", ha="center", va="center", fontsize=12)
    ax.set(title=f"Error of {title}", xticks=[], yticks=[])
plt.show()

# %%
# The quick operator has no :term:`backward` either, so the gradient in the next block is wrong.
# PyTorch only warns, and the operator's share of the gradient is missing.

x = torch.ones(3, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    # WRONG: nothing has told autograd how to differentiate quick::muladd.
    (torch.ops.quick.muladd(x, x, 0.0) + x).sum().backward()
print("UserWarning:", str(caught[0].message).split(" but ")[0])
print(f"gradient of x * x + x at 1: {x.grad[0]}, expected {2 * x[0] + 1}")
assert x.grad[0] != 3

# %%
# The next sections follow the template's version, which has neither fault.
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
# arguments off the :term:`dispatcher's <dispatcher>` stack.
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
#
# Once it is loaded, the operator is in ``torch.ops``. It gives the right result for the kind of
# transposed input that the quick kernel got wrong.

op = torch.ops.extension_cpp.mymuladd.default
print(op._schema)

a, b = torch.randn(4, 4, device=device), torch.randn(4, 4, device=device)
result, expected = op(a.t(), b, 1.0), reference(a.t(), b, 1.0)
print(f"largest difference from the reference: {(result - expected).abs().max():.1e}")
assert_close(result, expected)

# %% hidden
for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
    u, v = torch.randn(2, 37, 37, dtype=dtype, device=device)  # an odd size leaves a tail
    for pair in [(u, v), (u.t(), v.t()), (u.t(), v), (u[::2], v[::2])]:
        exact = reference(pair[0].double(), pair[1].double(), 0.5)
        assert_close(op(*pair, 0.5), exact.to(dtype))

# %%
# The operator takes float32, float64, float16 and bfloat16, but both tensors must have one shape
# and one dtype. So this call, with a matrix and a row, fails.

try:
    op(torch.randn(5, 3, device=device), torch.randn(3, device=device), 0.5)
except RuntimeError as error:
    print(f"RuntimeError: {error}")
else:
    raise AssertionError("the operator accepted two shapes")

# %%
# The function that users call adds :term:`broadcasting` and type promotion, with built-in
# operators.
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py wrapper

matrix, row = torch.randn(5, 3, device=device), torch.randn(3, device=device)
result, expected = extension_cpp.ops.mymuladd(matrix, row, 0.5), reference(matrix, row, 0.5)
print(f"shape {tuple(result.shape)}, expected {tuple(expected.shape)}")
print(f"largest difference from the reference: {(result - expected).abs().max():.1e}")
assert_close(result, expected)

# %%
# The fake kernel
# ---------------
# The compiler :term:`traces <tracing>` with tensors that have no data, so it cannot run the C++. It
# calls a :term:`fake kernel` instead. The quick operator has none, so compiling it fails.

try:
    torch.compile(lambda a: torch.ops.quick.muladd(a, a, 1.0), fullgraph=True)(torch.ones(3))
except Exception as error:
    print(f"{type(error).__name__}: {str(error).splitlines()[0]}")
    assert "fake" in str(error).lower()
else:
    raise AssertionError("an operator without a fake kernel compiled")

# %%
# The fake must give the kernel's shape, dtype, device and strides. A call on the
# :term:`meta device` runs the fake, so you can compare the two.
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py fake

real, meta = op(matrix.t(), matrix.t(), 0.5), op(matrix.t().to("meta"), matrix.t().to("meta"), 0.5)
print(f"kernel: shape {tuple(real.shape)}, strides {real.stride()}")
print(f"fake:   shape {tuple(meta.shape)}, strides {meta.stride()}")
assert (meta.shape, meta.stride()) == (real.shape, real.stride())

# %%
# Autograd
# --------
# ``_setup_context`` and ``_backward`` are what ``torch.library.register_autograd`` takes. The
# template's ``register_derivatives`` also takes ``_jvp``, the formula for :term:`forward mode`, for
# the reason given in :doc:`/course/python/forward_mode`.
#
# .. native:: extension_cpp/src/extension_cpp/ops/mymuladd.py derivatives
#
# With these, :term:`autograd` gives the gradient that the quick operator got wrong. ``gradcheck``
# and ``gradgradcheck`` compare the derivatives with finite differences, which need float64.

x = torch.ones(3, device=device, requires_grad=True)
(op(x, x, 0.0) + x).sum().backward()
print(f"gradient of x * x + x at 1: {x.grad[0]}, expected {2 * x[0] + 1}")
assert x.grad[0] == 3

a64 = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
b64 = torch.randn_like(a64, requires_grad=True)
warnings.filterwarnings("ignore", "`torch.jit.script`")  # PyTorch's forward mode uses it
first = torch.autograd.gradcheck(op, (a64, b64, 0.5), check_forward_ad=True)
second = torch.autograd.gradgradcheck(op, (a64, b64, 0.5))
print(f"first and forward derivatives match: {first}; second derivatives match: {second}")
assert first and second

# %%
# torch.compile
# -------------
# ``opcheck`` tests that the registrations agree with one another. After that the operator compiles
# without a :term:`graph break`. :term:`Inductor` generates the code around it, and calls our kernel
# in between.

for test, outcome in torch.library.opcheck(op, (a64.t(), b64.t(), 0.5)).items():
    print(f"{test}: {outcome}")


def loss(a: Tensor, b: Tensor) -> Tensor:
    return extension_cpp.ops.mymuladd(a.t(), b.t(), 0.5).sin().sum()


compiled, eager = (
    torch.compile(loss, fullgraph=True)(a64, b64),
    reference(a64, b64, 0.5).sin().sum(),
)
grads, expected_grads = (torch.autograd.grad(y, (a64, b64)) for y in (compiled, eager))
print(f"compiled loss {compiled:.4f}, expected {eager:.4f}")
print(f"gradient of a[0, 0]: {grads[0][0, 0]:.4f}, expected {expected_grads[0][0, 0]:.4f}")
assert_close(compiled, eager)
assert_close(grads, expected_grads)

# %% finished
# The finished operator
# ---------------------
# This is the quick operator with its faults put right, for float32 on the CPU. The kernel checks
# its arguments and makes them :term:`contiguous`, and Python adds the fake kernel and the backward.
# It needs no template. As before, restart Python after you edit the C++.

import os
from typing import Any

import ninja
import torch
from torch import Tensor
from torch.utils.cpp_extension import load_inline

MULADD_SOURCE = r"""
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

static Tensor muladd_cpu(const Tensor& a, const Tensor& b, double c) {
  STD_TORCH_CHECK(a.sizes().equals(b.sizes()), "muladd: a and b must have one shape");
  STD_TORCH_CHECK(a.scalar_type() == ScalarType::Float && b.scalar_type() == ScalarType::Float,
                  "muladd: a and b must be float32");
  // The loop reads memory in order. contiguous() copies a tensor only if it is in another order.
  const Tensor a_dense = torch::stable::contiguous(a);
  const Tensor b_dense = torch::stable::contiguous(b);
  Tensor out = torch::stable::new_empty(a, a.sizes());
  const float* x = a_dense.const_data_ptr<float>();
  const float* y = b_dense.const_data_ptr<float>();
  float* z = out.mutable_data_ptr<float>();
  for (int64_t i = 0, n = out.numel(); i < n; ++i) z[i] = x[i] * y[i] + c;
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(my_ops, m) { m.def("muladd(Tensor a, Tensor b, float c) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(my_ops, CPU, m) { m.impl("muladd", TORCH_BOX(&muladd_cpu)); }
"""

os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # in case the environment is not activated
load_inline("my_ops_muladd", MULADD_SOURCE, is_python_module=False, no_implicit_headers=True)

# The Python rules last as long as this object, so running the block again replaces them.
rules = torch.library.Library("my_ops", "FRAGMENT")


@torch.library.register_fake("my_ops::muladd", lib=rules)
def muladd_fake(a: Tensor, b: Tensor, c: float) -> Tensor:
    torch._check(a.shape == b.shape, lambda: "muladd: a and b must have one shape")
    torch._check(a.dtype == b.dtype == torch.float32, lambda: "muladd: a and b must be float32")
    torch._check(a.device == b.device, lambda: "muladd: a and b must be on one device")
    return a.new_empty(a.shape)  # contiguous, like the kernel's result


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _ = inputs
    ctx.save_for_backward(a, b)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    a, b = ctx.saved_tensors
    return grad * b, grad * a, None  # c is a number, and has no gradient


torch.library.register_autograd("my_ops::muladd", backward, setup_context=setup_context, lib=rules)

x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
y = torch.ops.my_ops.muladd(x.t(), x, 0.5)
y.sum().backward()
print(f"result {y.tolist()}, expected {(x.t() * x + 0.5).tolist()}")
print(f"gradient {x.grad.tolist()}, expected {(2 * x.t()).tolist()}")

# %% hidden
finished = torch.ops.my_ops.muladd.default
u, v = (torch.randn(5, 5, requires_grad=True) for _ in "uv")
for pair in [(u, v), (u.t(), v), (u[::2], v.t()[::2]), (u[0].expand(5, 5), v), (u[:0], v[:0])]:
    results = finished(*pair, 0.5), reference(*pair, 0.5)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), (u, v), retain_graph=True) for y in results))
torch.library.opcheck(finished, (u.detach().t().requires_grad_(), v, 0.5))

for where in ("cpu", "meta"):
    for other, message in [(v[0], "one shape"), (v.double(), "float32")]:
        try:
            finished(u.to(where), other.to(where), 0.5)
        except RuntimeError as error:
            assert message in str(error)
        else:
            raise AssertionError(f"no error that says {message!r}")

# %%
# Limits
# ------
# - The compiler cannot look inside a C++ kernel, so it fuses nothing into it.
# - ``c`` is a ``float``, and each new value recompiles. Pass a value that changes as a tensor.
# - The stable ABI is a subset of :term:`ATen`: no ``TensorIterator``, and no autograd in C++. The
#   fake and the derivatives exist only once the Python package is imported.
#
# What to read next
# -----------------
# - :doc:`/course/cpp/fast_cpu_kernel` writes an operator that is worth the trouble.
# - :doc:`/docs/shipping` shows how ``opwright new`` copies this template under your own name, and
#   how ``opwright add`` starts your operator from one of its examples.
