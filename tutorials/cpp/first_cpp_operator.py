"""
A first C++ operator
====================

Go from an empty folder to a tested operator: a plain C++ loop, its build, a fake kernel, a gradient
and ``torch.compile``.

:You will build: ``my_ops::weighted_gather``, a C++ operator that takes an integer index, in a
   package that pip installs.
:You need: torch, setuptools>=77, ninja, pytest, matplotlib, opwright, a C++ compiler
:Read first: :doc:`/course/python/first_operator` explains the same steps at more length, but this
   page stands alone.

An operator takes three files: the :term:`kernel` in C++, its :term:`rules <rule>` in Python, and
its tests. The C++ uses nothing but PyTorch's :term:`stable ABI`, so what you build also loads in
later releases of PyTorch.
"""

# %% hidden
# The reference
# -------------
# The :term:`operator` picks rows from a table, and multiplies each by a weight. In PyTorch that is
# ``table[index] * weight[:, None]``. This line is the :term:`reference`: every check on this page
# compares the kernel with it. Write yours down before you write any C++.

try:
    import matplotlib.pyplot as plt

    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . matplotlib` in Opwright's source folder."
    ) from error

terminal = Terminal(TORCHINDUCTOR_VEC_ISA_OK="0")  # saves Inductor a search for vector instructions

# %% hidden
table, index, weight = [[1, 2], [3, 4], [5, 6]], [2, 0, 2], [1, 10, 100]
fig, ax = plt.subplots(figsize=(7, 2.6), layout="constrained")
fig.set_label("Arrows lead from rows 2, 0 and 2 of a table to the rows of the result")
box = {"boxstyle": "round,pad=0.4", "facecolor": "white", "edgecolor": "C0"}
for row, (picked, factor) in enumerate(zip(index, weight, strict=True)):
    ax.text(0, row, str(table[row]), ha="center", va="center", fontsize=13, bbox=box)
    ax.annotate("", (1.3, row), (0.25, picked), arrowprops={"arrowstyle": "->", "color": "C1"})
    ax.text(1.35, row, f"index {picked}, weight {factor}", va="center", fontsize=12)
    result = [factor * value for value in table[picked]]
    ax.text(3, row, str(result), ha="center", va="center", fontsize=13, bbox=box)
for place, title in [(0, "table"), (3, "result")]:
    ax.text(place, -0.7, title, ha="center", fontsize=13, weight="bold")
ax.set(xlim=(-0.4, 3.5), ylim=(2.5, -1.1))
ax.axis("off")
plt.show()

# %%
# Make a project
# --------------
# ``opwright new`` makes a package that has a build and no operator yet. You will add files to three
# of its folders: ``csrc`` for C++, ``src/my_ops/ops`` for Python, and ``tests``. From here on,
# every path is relative to ``my-ops``.

terminal.run(
    """
opwright new my-ops --examples none
cd my-ops
mkdir -p csrc/cpu
""",
    keep=r"^Wrote.*\.",
)

# %%
# The schema and the kernel
# -------------------------
# One file holds all the C++. Read it from the bottom. The :term:`schema` gives the operator its
# name and its argument types, and the line after it says which function to call for CPU tensors.
# That function checks its arguments, allocates the result, and runs a plain loop.
#
# This first draft has a fault, which you will see and fix in a moment.

terminal.write(
    "csrc/cpu/weighted_gather.cpp",
    """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

static Tensor weighted_gather_cpu(Tensor table, Tensor index, Tensor weight) {
  // PyTorch has checked that the arguments are tensors, and nothing more.
  STD_TORCH_CHECK(table.dim() == 2 && table.scalar_type() == ScalarType::Float,
                  "weighted_gather: table must be a float32 matrix");
  STD_TORCH_CHECK(index.dim() == 1 && index.scalar_type() == ScalarType::Long,
                  "weighted_gather: index must be an int64 vector");
  STD_TORCH_CHECK(weight.sizes().equals(index.sizes()) && weight.scalar_type() == ScalarType::Float,
                  "weighted_gather: weight must be float32, with the shape of index");

  // Let PyTorch allocate the result. It gets the dtype and the device of `table`.
  const int64_t count = index.size(0), rows = table.size(0), width = table.size(1);
  Tensor out = torch::stable::new_empty(table, {count, width});

  // WRONG: the loop takes it for granted that each tensor lies in memory row after row.
  const float* from = table.const_data_ptr<float>();
  const int64_t* picks = index.const_data_ptr<int64_t>();
  const float* factors = weight.const_data_ptr<float>();
  float* to = out.mutable_data_ptr<float>();

  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = picks[i];
    // A bad index would read memory that is not ours.
    STD_TORCH_CHECK(0 <= row && row < rows, "weighted_gather: index ", row, " is out of range");
    for (int64_t j = 0; j < width; ++j) to[i * width + j] = factors[i] * from[row * width + j];
  }
  return out;
}

// These two blocks run when the library is loaded. `my_ops` is the namespace, and a FRAGMENT adds
// to it, so that each operator can have a file of its own.
STABLE_TORCH_LIBRARY_FRAGMENT(my_ops, m) {
  m.def("weighted_gather(Tensor table, Tensor index, Tensor weight) -> Tensor");
}

// TORCH_BOX writes the adapter that hands PyTorch's arguments to a C++ function.
STABLE_TORCH_LIBRARY_IMPL(my_ops, CPU, m) {
  m.impl("weighted_gather", TORCH_BOX(&weighted_gather_cpu));
}
""",
)

# %%
# The build
# ---------
# The project's ``setup.py`` compiles every ``.cpp`` file in ``csrc/cpu``, so you need not list the
# new one. ``--no-build-isolation`` builds with the torch that you have, where pip would otherwise
# download another. With ``-e``, an edit to a Python file needs no new install.

terminal.run("pip install -q --no-build-isolation -e .")

# %%
# Importing the package loads the library, and the operator appears in ``torch.ops``. This script
# calls it on a table, and on the same values in another order in memory.

terminal.write(
    "try_it.py",
    """
import torch

import my_ops  # noqa: F401 (the import registers the operator)

table = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
transposed = torch.tensor([[1.0, 3.0, 5.0], [2.0, 4.0, 6.0]]).T  # equal to table
index, weight = torch.tensor([2, 0, 2]), torch.tensor([1.0, 10.0, 100.0])

print("expected  ", (table[index] * weight[:, None]).tolist())
print("table     ", torch.ops.my_ops.weighted_gather(table, index, weight).tolist())
print("transposed", torch.ops.my_ops.weighted_gather(transposed, index, weight).tolist())
""",
)
lines = terminal.run("python try_it.py").splitlines()
assert lines[0][10:] == lines[1][10:] != lines[2][10:]

# %%
# It looks finished, and it is wrong
# ----------------------------------
# The last line is wrong, and nothing raised an error. A tensor is a pointer together with
# :term:`strides <stride>`, which say how far apart its elements are. ``.T`` changes the strides and
# leaves the memory as it is. The loop ignores strides, so it reads the elements in the wrong order.
# Slices such as ``x[:, :2]`` go wrong in the same way.
#
# The simple cure is to make each input :term:`contiguous`. That costs nothing if it is already, and
# a copy if it is not. After any edit to the C++, run the install command again.

terminal.edit(
    "csrc/cpu/weighted_gather.cpp",
    (
        """\
  // WRONG: the loop takes it for granted that each tensor lies in memory row after row.
""",
        """\
  // The loop needs each tensor to lie in memory row after row. Keep the results in variables:
  // a pointer into a temporary copy would point to freed memory.
  table = torch::stable::contiguous(table);
  index = torch::stable::contiguous(index);
  weight = torch::stable::contiguous(weight);
""",
    ),
)
lines = terminal.run(
    """
pip install -q --no-build-isolation -e .
python try_it.py
"""
).splitlines()
assert lines[0][10:] == lines[1][10:] == lines[2][10:]

# %%
# The fake kernel
# ---------------
# The C++ is finished, and the rest is Python. ``torch.compile`` :term:`traces <tracing>` a model
# with tensors that have no data, so it cannot run your kernel. It calls a :term:`fake kernel`
# instead, which returns an empty tensor like the real result: the same shape, dtype, device and
# strides. The same file holds the function that your users will call.

terminal.write(
    "src/my_ops/ops/weighted_gather.py",
    '''
import torch
from torch import Tensor


def weighted_gather(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Return `table[index] * weight[:, None]`."""
    return torch.ops.my_ops.weighted_gather.default(table, index, weight)


@torch.library.register_fake("my_ops::weighted_gather")
def _fake(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    # A fake kernel can check shapes, but not values. Use torch._check in place of `assert`, and
    # `.shape[0]` in place of `len`, so that the sizes may be symbols.
    torch._check(table.dim() == 2 and index.dim() == 1)
    torch._check(weight.shape == index.shape)
    return table.new_empty(index.shape[0], table.shape[1])
''',
)

# %%
# A rule exists only once Python has imported the file that registers it. So ``ops/__init__.py`` has
# a line for each operator of the project. This command adds yours.

terminal.run(
    r"""
echo "from .weighted_gather import weighted_gather as weighted_gather" \
    >> src/my_ops/ops/__init__.py
"""
)

# %%
# Autograd
# --------
# :term:`Autograd <autograd>` cannot see into C++ either. Without a :term:`backward`, it only warns,
# and leaves this operator's share out of the gradient. Two functions supply one. The first saves
# what the second needs, and the second returns a gradient for each argument, in order.

terminal.edit(
    "src/my_ops/ops/weighted_gather.py",
    ("import torch\n", "from typing import Any\n\nimport torch\n"),
    ("import Tensor\n", "import Tensor\n\nfrom .._derivatives import register_derivatives\n"),
    (
        "table.shape[1])\n",
        """table.shape[1])


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
    table, index, weight = ctx.saved_tensors
    # A row that was picked twice gets both gradients, so add them up and do not assign.
    grad_table = torch.zeros_like(table).index_add(0, index, grad * weight[:, None])
    grad_weight = (grad * table[index]).sum(1)
    return grad_table, None, grad_weight  # an integer has no gradient


_op = torch.ops.my_ops.weighted_gather.default
register_derivatives(_op, _backward, setup_context=_setup_context)
""",
    ),
)

# %%
# ``register_derivatives`` is the project's version of ``torch.library.register_autograd``, and
# takes the same two functions. With PyTorch's version, :term:`forward mode` gives zeros and no
# warning. With this one, it raises an error until you supply a formula for it.
#
# This backward is made of PyTorch's own operators. If yours needs a kernel, make that kernel a
# second operator with its own schema and fake kernel, and call it here.
#
# torch.compile
# -------------
# With both rules, the operator trains and compiles. ``fullgraph=True`` makes the compiler raise an
# error if it cannot trace something, where it would otherwise fall back to plain Python.
#
# The compiler keeps its work in a cache on disk, and :ref:`by itself <edited-rules>` does not
# notice when you edit a backward or a fake kernel. Your project makes it notice an edit to any file
# in ``src/my_ops``, so keep your rules there.

terminal.write(
    "try_compile.py",
    """
import torch

from my_ops.ops import weighted_gather

torch.manual_seed(0)
table = torch.randn(3, 2, requires_grad=True)
index, weight = torch.tensor([2, 0, 2]), torch.randn(3)

compiled = torch.compile(lambda *args: weighted_gather(*args).square().sum(), fullgraph=True)
ours = compiled(table, index, weight)
expected = (table[index] * weight[:, None]).square().sum()

for name, loss in [("compiled", ours), ("expected", expected)]:
    (grad,) = torch.autograd.grad(loss, table)
    print(f"{name}: loss {loss:.4f}, gradient of table[2, 0] {grad[2, 0]:.4f}")
""",
)
lines = terminal.run("python try_compile.py").splitlines()
assert len(lines) == 2 and lines[0][8:] == lines[1][8:]

# %%
# Test it
# -------
# You found the stride fault because this page told you where to look. The :term:`audit` looks for
# you. From one sample, it tries other layouts, sizes, dtypes and indices, and checks the gradient,
# the fake kernel and compiled code. It comes through :source:`tests/support.py
# <extension_cpp/tests/support.py>`, which is already in your project.

terminal.write(
    "tests/test_weighted_gather.py",
    """
import pytest
import torch
from support import audit

from my_ops.ops import weighted_gather

op = torch.ops.my_ops.weighted_gather.default


def reference(table, index, weight):
    return table[index] * weight[:, None]


# Give each dimension another size, so that a mix-up of two cannot pass. "training" asks for the
# ordinary gradient, and not for forward mode or second derivatives.
sample = (torch.randn(7, 3), torch.tensor([6, 0, 2, 0, 4]), torch.randn(5))
test_audit = audit(op, [sample], reference, purpose="training")


@pytest.mark.parametrize("bad", [-1, 7])
def test_a_bad_index_is_refused(bad):
    with pytest.raises(RuntimeError, match=f"index {bad} is out of range"):
        weighted_gather(torch.randn(7, 3), torch.tensor([bad]), torch.ones(1))
""",
)
output = terminal.run(
    "pytest -v tests/test_weighted_gather.py",
    keep=r".*::.* PASSED|\w+ is unchecked|\d+ passed, \d+ warnings?",
)
assert " 3 passed" in output and "vmap is unchecked" in output

# %%
# The audit found no fault. Its warning lists what it could not check, each with the reason. For
# example, we wrote no :term:`vmap` rule, and the kernel refuses half precision. The audit puts no
# NaN or infinity into your inputs. If your kernel compares values, as a maximum does, add a second
# sample that has them.
#
# Now write yours
# ---------------
# Follow the same steps with your own schema. Its types become these in C++:
#
# .. list-table::
#    :header-rows: 1
#
#    * - In the schema
#      - In C++
#      - Good to know
#    * - ``Tensor x``
#      - ``Tensor``
#      - ``const_data_ptr<T>()`` raises an error unless ``T`` is the dtype.
#    * - ``Tensor? bias=None``
#      - ``std::optional<Tensor>``
#      - Repeat every default of the schema in the fake kernel, as in ``bias=None``. PyTorch leaves
#        out the last arguments of a call if they equal their defaults.
#    * - ``int k``, ``float eps``, ``bool flag``
#      - ``int64_t``, ``double``, ``bool``
#      - ``int`` and ``float`` will not do in C++.
#    * - ``SymInt size``
#      - ``int64_t``
#      - Use it for an integer that is a size. With ``int``, each new value compiles the model
#        again, and the audit fails.
#    * - ``-> (Tensor, Tensor)``
#      - ``std::tuple<Tensor, Tensor>``
#      - The fake kernel returns a pair too. The backward takes a gradient for each, and ignores
#        that of an integer result. :doc:`/course/cpp/first_cuda_operator` returns a pair.
#    * - ``Tensor(a!) cache``, with ``-> ()``
#      - ``Tensor``, with ``void``
#      - This declares a write, which needs more. See `An operator that writes`_.
#
# ``ctx.save_for_backward`` takes only tensors. Keep a number as an attribute, such as ``ctx.k``,
# and return ``None`` as its gradient. These lines allocate a result that is not like the input:
#
# .. list-table::
#    :header-rows: 1
#
#    * - You want
#      - Write
#    * - Zeros, to add into
#      - ``torch::stable::new_zeros(x, {rows, width})``
#    * - Another dtype: ``Long`` is int64, and ``Int`` is int32
#      - ``torch::stable::new_empty(x, {rows}, ScalarType::Long)``
#    * - Another first value
#      - ``torch::stable::fill_(out, -1)``, after allocating ``out``
#    * - The shape of ``x``
#      - ``torch::stable::new_empty(x, x.sizes())``
#
# An operator that writes
# -----------------------
# This second operator sets some rows of a cache to zero, in place. Three things differ. The schema
# marks the tensor with ``(a!)``, or the compiler would drop the call. The loop follows that
# tensor's strides, because ``contiguous`` would have it write to a copy. And in place of a
# backward, the project's ``register_out_rules`` tells autograd about the write. Without that, a
# backward that had saved the old values would silently use the new ones.

terminal.write(
    "csrc/cpu/clear_rows.cpp",
    """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

static void clear_rows_cpu(Tensor cache, Tensor slots) {
  STD_TORCH_CHECK(cache.dim() == 2 && slots.dim() == 1, "clear_rows: needs a matrix and a vector");
  slots = torch::stable::contiguous(slots);
  const int64_t* rows = slots.const_data_ptr<int64_t>();
  float* data = cache.mutable_data_ptr<float>();
  const int64_t count = slots.size(0), width = cache.size(1);
  const int64_t row_stride = cache.stride(0), column_stride = cache.stride(1);

  // Check every slot before the first write, so that a call that fails changes nothing.
  for (int64_t i = 0; i < count; ++i) {
    STD_TORCH_CHECK(0 <= rows[i] && rows[i] < cache.size(0), "clear_rows: bad slot ", rows[i]);
  }
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < width; ++j) data[rows[i] * row_stride + j * column_stride] = 0;
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(my_ops, m) {
  m.def("clear_rows(Tensor(a!) cache, Tensor slots) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(my_ops, CPU, m) {
  m.impl("clear_rows", TORCH_BOX(&clear_rows_cpu));
}
""",
)
terminal.write(
    "src/my_ops/ops/clear_rows.py",
    """
import torch

from .._derivatives import register_out_rules

clear_rows = torch.ops.my_ops.clear_rows.default
torch.library.register_fake(clear_rows, lambda cache, slots: None)  # there is no result
register_out_rules(clear_rows)
""",
)
terminal.write(
    "tests/test_clear_rows.py",
    """
import torch
from support import audit

from my_ops.ops import clear_rows


def reference(cache, slots):
    cache.index_fill_(0, slots, 0)


# With "inference", the audit would not check that autograd is told of the write.
sample = (torch.randn(7, 3), torch.tensor([6, 0, 2, 0, 4]))
test_audit = audit(clear_rows, [sample], reference, purpose="training")
""",
)
output = terminal.run(
    """
echo "from .clear_rows import clear_rows as clear_rows" >> src/my_ops/ops/__init__.py
pip install -q --no-build-isolation -e .
pytest -v tests/test_clear_rows.py
""",
    keep=r".*::.* PASSED|\d+ passed",
)
assert " 1 passed" in output

# %%
# Without a project
# -----------------
# For a quick experiment, PyTorch can compile and load the same file from a script. ``load_inline``
# does the same with a string, and is quicker with ``no_implicit_headers=True``.

terminal.write(
    "try_load.py",
    """
import torch
from torch.utils.cpp_extension import load

load("experiment", ["csrc/cpu/weighted_gather.cpp"], is_python_module=False)
print(torch.ops.my_ops.weighted_gather(torch.eye(2), torch.tensor([1]), torch.tensor([3.0])))
""",
)
output = terminal.run("python try_load.py")
assert "[[0., 3.]]" in output

# %%
# **After you edit the C++, restart Python**, which in a notebook means restarting the notebook's
# kernel. The edited source becomes a second library that defines the same operator again. Python
# then crashes, with no exception for you to catch.
#
# Limits
# ------
# - This kernel takes float32 only, and runs on one thread.
# - The compiler cannot look inside a C++ kernel, so it :term:`fuses <fusion>` nothing into it.
# - Forward mode raises an error. :doc:`/course/python/forward_mode` shows the formula to add.
#
# What to read next
# -----------------
# - :doc:`/course/cpp/first_cuda_operator` takes the same steps for a GPU, and adds more dtypes.
# - :doc:`/course/cpp/fast_cpu_kernel` adds threads and vector instructions to a CPU kernel.
# - ``opwright add`` starts an operator as a copy of a finished example. :doc:`/docs/shipping` lists
#   them.
