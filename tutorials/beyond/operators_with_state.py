"""
Operators with state
====================

Many libraries prepare a plan or a handle once, and use it in every call. Pass one to an operator in
three ways, and see what ``torch.compile`` and ``torch.export`` do with each.

:You will build: ``my_ops::sparse_solve``, which factorises a matrix once with SciPy, and still
   works in an exported model that another process loads.
:You need: torch, scipy, matplotlib
:Read first: :doc:`/course/python/first_operator` and :doc:`/course/python/autograd`

The plan on this page is SciPy's factorisation of a sparse matrix. An FFT plan, a tokenizer and a
handle of a CUDA library raise the same questions.
"""

# %% hidden
import warnings

try:
    import matplotlib.pyplot as plt
    import scipy
except ModuleNotFoundError as error:
    raise SystemExit(f"This page needs {error.name}: run `pip install {error.name}`.") from error

import torch
from torch.testing import assert_close

torch.manual_seed(0)
warnings.filterwarnings("ignore", ".*LeafSpec")  # torch 2.13 warns about its own code.
warnings.filterwarnings("ignore", "The given buffer is not writable")  # torch.export.load's own

# %% setup: Imports, and helpers that count graphs and that save and load a model
import io
from collections.abc import Callable
from typing import Any

import scipy.sparse
import torch
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor


def count_graphs(models: list[torch.nn.Module], b: Tensor) -> int:
    """Call each model under torch.compile, and return how many graphs that took."""
    graphs = []

    def note(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for model in models:
        torch.testing.assert_close(torch.compile(model, backend=note, fullgraph=True)(b), model(b))
    return len(graphs)


def save(model: torch.nn.Module, b: Tensor) -> bytes:
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (b,)), file)
    return file.getvalue()


def load(saved: bytes) -> torch.nn.Module:
    return torch.export.load(io.BytesIO(saved)).module()


# %%
# Why keep a plan
# ---------------
# ``splu(A)`` does the slow part of solving ``A @ x = b``. Its result then solves for any ``b``
# quickly.


def heat_matrix(side: int, diagonal: float) -> scipy.sparse.csc_array:
    offsets = [-side, -1, 0, 1, side]
    entries = [-1.0, -1.0, diagonal, -1.0, -1.0]
    return scipy.sparse.diags_array(entries, offsets=offsets, shape=(side**2,) * 2, format="csc")


large, ones = heat_matrix(100, 5.0), torch.ones(100**2, dtype=torch.float64).numpy()
plan = splu(large)
print(f"the matrix has {large.nnz} entries, and its plan has {plan.nnz}")

# %% hidden
try:
    from opwright import timing
except ModuleNotFoundError:
    print("The timing was not run, because it needs the package opwright.")
else:
    rivals = {"making the plan": lambda: splu(large), "using it": lambda: plan.solve(ones)}
    print(timing.compare(rivals, rounds=7).text(*rivals))

# %%
# But a :term:`schema` has only tensors, numbers, strings and the like, so the plan itself cannot be
# an argument.

try:

    @torch.library.custom_op("course::solve_with_object", mutates_args=())
    def solve_with_object(plan: SuperLU, b: Tensor) -> Tensor:
        return torch.from_numpy(plan.solve(b.numpy()))

except ValueError as error:
    assert "unsupported type" in str(error)
    print("ValueError:", str(error).partition(" The valid types")[0])
else:
    raise AssertionError("a schema took an arbitrary object")

# %%
# An integer handle
# -----------------
# The usual way round is to keep the plans in a table, and to pass a number. That works in
# :term:`eager mode` and under ``torch.compile``. But the compiler treats an integer attribute of a
# module as a constant, so each plan gets a :term:`graph` of its own. After eight, by default, it
# stops compiling that function.

plans: list[SuperLU] = []


@torch.library.custom_op("course::solve_by_number", mutates_args=())
def solve_by_number(handle: int, b: Tensor) -> Tensor:
    return torch.from_numpy(plans[handle].solve(b.numpy(force=True)))


solve_by_number.register_fake(lambda handle, b: b.new_empty(b.shape))


class ByNumber(torch.nn.Module):
    def __init__(self, matrix: scipy.sparse.csc_array) -> None:
        super().__init__()
        self.handle = len(plans)
        plans.append(splu(matrix))

    def forward(self, b: Tensor) -> Tensor:
        return solve_by_number(self.handle, b)


matrices = [heat_matrix(4, diagonal) for diagonal in (5.0, 6.0, 7.0)]
b = torch.ones(16, dtype=torch.float64)
graphs = count_graphs([ByNumber(matrix) for matrix in matrices], b)
print(f"graphs for three plans: {graphs}")
assert graphs == 3

# %%
# A handle in a tensor
# --------------------
# The compiler never looks at a tensor's values, so with the number in a tensor one graph serves
# every plan. Keep that tensor on the CPU, where reading it does not wait for a GPU.


@torch.library.custom_op("course::solve_by_tensor", mutates_args=())
def solve_by_tensor(handle: Tensor, b: Tensor) -> Tensor:
    return solve_by_number(int(handle), b)


solve_by_tensor.register_fake(lambda handle, b: b.new_empty(b.shape))


class ByTensor(ByNumber):
    def __init__(self, matrix: scipy.sparse.csc_array) -> None:
        super().__init__(matrix)
        self.handle = torch.tensor(self.handle)  # no buffer, so that .cuda() leaves it alone

    def forward(self, b: Tensor) -> Tensor:
        return solve_by_tensor(self.handle, b)


graphs = count_graphs([ByTensor(matrix) for matrix in matrices], b)
print(f"graphs for three plans: {graphs}")
assert graphs == 1

# %%
# The mistake: exporting a handle
# -------------------------------
# Both kinds of handle :term:`export` with no complaint. But the file holds the number and not the
# plan. The next block empties the table, as a new process would find it, and makes another model
# first. The loaded model then solves with that model's matrix, and raises no error.

wrong = {}
for kind in (ByNumber, ByTensor):
    plans.clear()
    saved = save(kind(matrices[0]), b)  # WRONG: the handle means nothing outside this process
    plans.clear()
    kind(matrices[2])
    wrong[kind] = load(saved)(b)
    expected = torch.linalg.solve(torch.tensor(matrices[0].toarray()), b)
    print(f"{kind.__name__}: x[0] is {wrong[kind][0]:.4f}, expected {expected[0]:.4f}")
    assert not torch.allclose(wrong[kind], expected)

# %% finished
# If the handle is a raw pointer, the same mistake crashes the process.
#
# Pass what the plan is made from
# -------------------------------
# The cure is to let the arguments say everything, and to make the plan a cache inside the
# :term:`kernel`. Here the arguments are the three arrays of the sparse matrix. They are buffers, so
# they are saved with the model, and a new process makes the plan again at its first call.
#
# Look the plan up by the arguments' contents. An address would be a faulty key, because a tensor
# can be edited in place, and a new one can get the address of one that was freed.

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


@functools.lru_cache(maxsize=16)  # a plan holds memory, so set a limit
def plan_for(values: bytes, rows: bytes, starts: bytes) -> SuperLU:
    arrays = np.frombuffer(values), np.frombuffer(rows, np.int32), np.frombuffer(starts, np.int32)
    return splu(scipy.sparse.csc_array(arrays, shape=(len(arrays[2]) - 1,) * 2, copy=True))


@torch.library.custom_op("my_ops::sparse_solve", mutates_args=(), device_types="cpu")
def sparse_solve(values: Tensor, rows: Tensor, starts: Tensor, b: Tensor, flip: bool) -> Tensor:
    """Solve A @ x = b, or with `flip` A.T @ x = b, for A in compressed sparse column form."""
    if not b.is_floating_point() or values.is_complex():  # the result has the dtype of b
        raise TypeError(f"sparse_solve: expected real floats, got {values.dtype} and {b.dtype}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("sparse_solve has no forward-mode derivative")
    plan = plan_for(*(t.numpy().tobytes() for t in (values.double(), rows.int(), starts.int())))
    x = plan.solve(b.double().numpy(force=True), "T" if flip else "N")
    return b.new_empty(b.shape).copy_(torch.from_numpy(x))


def save_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if ctx.needs_input_grad[0]:
        raise NotImplementedError("sparse_solve: the matrix has no gradient")
    ctx.save_for_backward(*inputs[:3])
    ctx.flip = inputs[4]


def solve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, None, sparse_solve(*ctx.saved_tensors, grad, not ctx.flip), None


sparse_solve.register_fake(lambda values, rows, starts, b, flip: b.new_empty(b.shape))
sparse_solve.register_autograd(solve_backward, setup_context=save_matrix)


class Solver(torch.nn.Module):
    def __init__(self, matrix: scipy.sparse.sparray) -> None:
        super().__init__()
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"Solver: expected a square matrix, got the shape {matrix.shape}")
        matrix = matrix.tocsc()  # a CSR matrix has the same three arrays, for its transpose
        self.register_buffer("values", torch.tensor(matrix.data))
        self.register_buffer("rows", torch.tensor(matrix.indices))
        self.register_buffer("starts", torch.tensor(matrix.indptr))

    def forward(self, b: Tensor) -> Tensor:
        return sparse_solve(self.values, self.rows, self.starts, b, False)


solver = Solver(scipy.sparse.csc_array([[2.0, 1.0], [0.0, 4.0]]))
for right_side in ([4.0, 8.0], [3.0, 4.0]):
    print(f"{right_side} gives {solver(torch.tensor(right_side)).tolist()}")
print("plans made:", plan_for.cache_info().misses)

# %%
# One graph serves every matrix of these sizes, and the exported model is right in a process that
# has no plan yet.

graphs = count_graphs([Solver(matrix) for matrix in matrices], b)
saved = save(Solver(matrices[0]), b)
plan_for.cache_clear()
Solver(matrices[2])(b)
found, expected = load(saved)(b), torch.linalg.solve(torch.tensor(matrices[0].toarray()), b)
print(f"graphs for three plans: {graphs}")
print(f"after loading, x[0] is {found[0]:.4f}, expected {expected[0]:.4f}")
assert graphs == 1
assert_close(found, expected)

# %% hidden
assert torch.autograd.gradcheck(solver, torch.randn(2, dtype=torch.float64, requires_grad=True))
torch.library.opcheck(sparse_solve, (*solver.buffers(), torch.ones(2, requires_grad=True), True))
try:
    solver(torch.tensor([3, 4]))
except TypeError as error:
    assert "expected real floats" in str(error)
else:
    raise AssertionError("an integer right side was accepted")
edited = Solver(matrices[0])
edited(b)
edited.values.mul_(2)
assert_close(edited(b), expected / 2)

fig, ax = plt.subplots(figsize=(7, 2.8), layout="constrained")
fig.set_label(
    "After loading, a handle gives another matrix's solution, and the arrays the right one"
)
ax.plot(expected, "k-", label="expected")
ax.plot(found, "C2o", label="loaded, with the matrix as arguments")
ax.plot(wrong[ByTensor], "C3x", label="loaded, with a handle")
ax.set(xlabel="element of x", ylim=(0, None), xticks=range(0, 16, 3))
ax.legend(loc="lower center", ncols=3, fontsize=9)
plt.show()

# %%
# Which to choose
# ---------------
# .. list-table::
#    :header-rows: 1
#
#    * - The argument is
#      - ``torch.compile``
#      - An exported file
#      - Use it when
#    * - An integer handle
#      - A graph for each plan
#      - Silently wrong
#      - There are few plans, in one process
#    * - A handle in a tensor
#      - One graph
#      - Silently wrong
#      - There are many plans, in one process
#    * - What the plan is made from
#      - One graph
#      - Right
#      - You can. It costs a look-up in every call
#
# Limits
# ------
# - These plans never change. State that a call changes, such as a position in a stream, belongs in
#   a tensor that the schema declares as written. Otherwise the compiler may merge, drop or reorder
#   calls, as :doc:`/course/python/randomness_and_effects` shows.
# - The look-up reads the whole key. For a large plan or a GPU, make the key small and keep it on
#   the CPU: the sizes of an FFT, or the name of a file that you ship with the model.
# - PyTorch can also pass a Python object itself, once its class is registered in
#   ``torch._library.opaque_object``. That module is private, and its names differ between releases,
#   so this page does not use it.
#
# What to read next
# -----------------
# :doc:`/course/beyond/into_a_model` gets your operator into a model that you cannot edit.
