"""
Fake kernels
============

A fake kernel describes an operator's output without computing it. Get the shape, strides, dtype
and device right, and keep one compiled graph for every batch size.

:You will build: ``my_ops::quantize_rows``, an operator with two outputs and a fake kernel that
   describes both exactly.
:You need: torch, numpy, matplotlib, a C++ compiler
:Read first: :doc:`/course/python/first_operator`
"""

# %% hidden
import logging
import re

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)
# A CUDA build of torch logs a notice when it compiles on a machine with no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


def show_opcheck(error: Exception) -> None:
    """Print what opcheck found, without the words that lead up to it."""
    found = re.search(r"found mismatched.*", str(error))[0]
    print(f"{type(error).__name__}: ... {found.removesuffix(' (scroll up for stack trace)')}")


# %%
# The right fake
# --------------
# Before ``torch.compile`` or ``torch.export`` runs your program, it *traces* the program: it runs
# the Python code on :term:`fake tensors <fake tensor>`, which have no data, and records each
# operator in a :term:`graph`. Your :term:`kernel` cannot run without data, so PyTorch calls the
# operator's :term:`fake kernel`, or "fake" for short, to learn what the result would look like.
#
# PyTorch believes whatever the fake says. Ordinary calls never use the fake, so a wrong one passes
# every ordinary test. This page shows a right fake first, and then each way to get one wrong.
#
# The example *quantises* a matrix, which means that it stores the matrix in fewer bits. Each row
# becomes 8-bit integers, the ``codes``, and one ``scale`` that turns the codes back into roughly
# the original numbers. The operator therefore has two outputs, which differ in shape and in dtype.
# The kernel uses NumPy, which stands in for any code that PyTorch cannot see into.

import numpy as np
import torch
from torch import Tensor

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


def check(x: Tensor) -> None:
    torch._check(x.dim() == 2, lambda: f"quantize: expected 2 dimensions, got {x.dim()}")
    torch._check(x.shape[1] > 0, lambda: "quantize: expected at least 1 column, got 0")


@torch.library.custom_op("course::quantize", mutates_args=())
def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    check(x)
    array = x.numpy(force=True)
    # Scale each row so that its largest magnitude becomes 127, the most that int8 can hold.
    scales = np.abs(array).max(axis=1).clip(min=1e-12) / 127
    codes = np.rint(array / scales[:, None]).astype(np.int8, order="C")  # "C": row after row
    return torch.from_numpy(codes).to(x.device), torch.from_numpy(scales).to(x.device)


@quantize.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    check(x)
    codes = x.new_empty(x.shape, dtype=torch.int8)  # one code for each element
    scales = x.new_empty(x.shape[0])  # one scale for each row
    return codes, scales


torch.manual_seed(0)
x = torch.randn(3, 4, device=device)
codes, scales = quantize(x)
print(x, codes, scales, sep="\n")

# %%
# The fake follows a recipe that suits most operators.
#
# 1. **Take the same arguments as the kernel, and run the same checks.** A bad call is then refused
#    during tracing too. ``torch._check(condition, message)`` raises ``RuntimeError`` if the
#    condition is false. It is like ``assert``, except that the compiler can also use the condition
#    as a fact. Despite its underscore it is meant for you, and PyTorch's own errors recommend it.
#    The message is a function, so that the text is built only when the check fails.
# 2. **Allocate each output as the kernel does, and leave it empty.** ``x.new_empty(shape)`` takes
#    its device and, unless you name another, its dtype from ``x``. The new tensor is
#    :term:`contiguous`, which means that it is stored row after row with no gaps. Like most native
#    kernels, this kernel returns contiguous tensors whatever it was given.
#
# To see what a fake returns, call the operator with a tensor on the :term:`meta device`. Such a
# tensor has no data, so PyTorch runs the fake. Nothing is allocated, even for a huge matrix.

huge_codes, huge_scales = quantize(torch.empty(1_000_000, 1_000_000, device="meta"))
print(huge_codes, huge_scales, sep="\n")
assert huge_codes.shape == (1_000_000, 1_000_000) and huge_scales.shape == (1_000_000,)

# %%
# Compare with a reference
# ------------------------
# Before you suspect a fake, make sure that the kernel is right. As on the previous page, compare it
# with a :term:`reference`, the same computation in plain PyTorch.


def reference(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(dim=1).clamp(min=1e-12) / 127
    return (x / scales[:, None]).round().to(torch.int8), scales


print("operator: ", quantize(x)[0].tolist())
print("reference:", reference(x)[0].tolist())
assert_close(quantize(x), reference(x))

# %%
# Each mistake below is a new operator whose kernel just calls ``quantize``. The kernel is therefore
# always right, and only the fake is at fault.
#
# There is no data
# ----------------
# A fake may read a tensor's shape, dtype, device and layout in memory, but not its values, because
# there are none. That is why the real kernel cannot double as the fake. The next fake is wrong: it
# starts as the kernel does, by asking for a NumPy array.


@torch.library.custom_op("course::reads_data", mutates_args=())
def reads_data(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


@reads_data.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    array = x.numpy(force=True)  # WRONG: a fake tensor has no values to hand to NumPy.
    return x.new_empty(array.shape, dtype=torch.int8), x.new_empty(array.shape[0])


try:
    torch.compile(lambda x: reads_data(x), backend="aot_eager", fullgraph=True)(x)
except RuntimeError as error:
    print("RuntimeError:", re.search(r"\.numpy\(\) is not supported[\w ]*", str(error))[0])
else:
    raise AssertionError("a fake read its input's data")

# %%
# That sentence is part of a longer report from ``torch.compile``. The "tensor subclass" in it is
# the fake tensor. This mistake at least raises an error; the next one does not.
#
# Shape, dtype and device
# -----------------------
# The compiler makes decisions from what the fake says, and does not revisit them when the real
# result arrives. The next fake is wrong because it forgets that the codes are ``int8``.


@torch.library.custom_op("course::wrong_dtype", mutates_args=())
def wrong_dtype(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


@wrong_dtype.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    codes = x.new_empty(x.shape)  # WRONG: this is float32, like x, but the real codes are int8.
    return codes, x.new_empty(x.shape[0])


def doubled_wrongly(x: Tensor) -> Tensor:
    codes, _ = wrong_dtype(x)
    return codes.float() * 2


found = torch.compile(doubled_wrongly, backend="aot_eager", fullgraph=True)(x)
print("compiled:", found[0].tolist())
print("expected:", doubled_wrongly(x)[0].tolist())
assert not torch.equal(doubled_wrongly(x), found.float())

# %%
# The compiled function gives wrong numbers and no error. The fake said that the codes were floats
# already, so the compiler removed ``.float()`` as a step with nothing to do. The multiplication
# then ran on the real ``int8`` codes, and overflowed. With the right fake, the conversion stays.


def doubled(x: Tensor) -> Tensor:
    codes, _ = quantize(x)
    return codes.float() * 2


found = torch.compile(doubled, backend="aot_eager", fullgraph=True)(x)
print("compiled:", found[0].tolist())
print("expected:", doubled(x)[0].tolist())
assert_close(found, doubled(x))

# %%
# ``torch.library.opcheck`` finds such a mistake before your users do. It runs both the kernel and
# the fake, and compares the descriptions of their outputs, which its message calls "metadata".

try:
    torch.library.opcheck(wrong_dtype, (x,))
except Exception as error:
    show_opcheck(error)
else:
    raise AssertionError("opcheck passed a wrong dtype")

# %%
# It also catches a wrong shape, like the one in the next fake.


@torch.library.custom_op("course::wrong_shape", mutates_args=())
def wrong_shape(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


@wrong_shape.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(x.shape[0], 1)  # WRONG: the real scales have only one dimension.
    return x.new_empty(x.shape, dtype=torch.int8), scales


try:
    torch.library.opcheck(wrong_shape, (x,))
except Exception as error:
    show_opcheck(error)
else:
    raise AssertionError("opcheck passed a wrong shape")

# %%
# A wrong device is harder to see. The next fake is wrong because ``torch.empty`` makes a CPU tensor
# unless it is given a device. On a machine with no GPU that is right by accident, so ``opcheck``
# passes. A call on the meta device exposes the mistake on any machine.


@torch.library.custom_op("course::wrong_device", mutates_args=())
def wrong_device(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


@wrong_device.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    # WRONG: these are on the CPU wherever x is. Use x.new_empty.
    return torch.empty(x.shape, dtype=torch.int8), torch.empty(x.shape[0])


print("opcheck on the CPU:", set(torch.library.opcheck(wrong_device, (x.cpu(),)).values()))
on_meta = x.to("meta")
print(f"this fake:      output on {wrong_device(on_meta)[0].device}, expected {on_meta.device}")
print(f"the right fake: output on {quantize(on_meta)[0].device}, expected {on_meta.device}")
assert not wrong_device(on_meta)[0].is_meta and quantize(on_meta)[0].is_meta

# %%
# Strides
# -------
# Memory is one long row of numbers. A tensor's :term:`strides <stride>` say how many places to step
# along that row to reach the next element in each dimension. A contiguous 3 by 4 matrix has strides
# ``(4, 1)``: four places to the next row, and one to the next column. Transposing a tensor moves no
# data and only swaps the strides, so two tensors of the same shape can be laid out differently.

transposed = torch.randn(4, 3, device=device).T
print(f"x:          shape {tuple(x.shape)}, strides {x.stride()}")
print(f"transposed: shape {tuple(transposed.shape)}, strides {transposed.stride()}")

# %%
# A fake promises strides as well as a shape. ``torch.empty_like(x)`` looks like the natural way to
# write one, but it copies the strides of a transposed ``x``. This kernel always returns a
# contiguous tensor, so the next fake is wrong.


@torch.library.custom_op("course::wrong_strides", mutates_args=())
def wrong_strides(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


@wrong_strides.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(x, dtype=torch.int8)  # WRONG: this copies the strides of x.
    return codes, x.new_empty(x.shape[0])


real = wrong_strides(transposed)[0]
promised = wrong_strides(transposed.to("meta"))[0]
print("the kernel returns strides", real.stride())
print("the fake promises strides ", promised.stride())
assert real.shape == promised.shape and real.stride() != promised.stride()

# %%
# The figure numbers each element by its position in memory. Code that trusted the promise would
# look for most of the elements in the wrong place.

# %% hidden
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
fig.set_label("Two grids of memory offsets: the kernel counts along rows, the fake down columns")
panels = [("the kernel writes", real, "Blues"), ("empty_like promises", promised, "Oranges")]
for ax, (title, tensor, colors) in zip(axes, panels, strict=True):
    offsets = torch.arange(tensor.numel()).as_strided(tensor.shape, tensor.stride()).numpy()
    ax.imshow(offsets, cmap=colors, vmin=-2, vmax=1.7 * offsets.max())
    for (row, column), offset in np.ndenumerate(offsets):
        ax.text(column, row, offset, ha="center", va="center", fontsize=16)
    ax.set(title=f"{title} strides {tensor.stride()}", xticks=[], yticks=[])
fig.supxlabel("Each element's position in memory", fontsize=11)
plt.show()

# %%
# This mistake hides well, and the next block shows two tests that miss it. ``opcheck`` passes on a
# contiguous input, for which the two layouts agree. The ``aot_eager`` backend gives the right
# result even for the transposed input, because it generates no code from the promised strides.

# WRONG: neither of these tests can find a mistake in the strides.
report = torch.library.opcheck(wrong_strides, (x,))
traced = torch.compile(lambda x: wrong_strides(x), backend="aot_eager", fullgraph=True)

print("opcheck on a contiguous input:", set(report.values()))
print("aot_eager is right:", torch.equal(traced(transposed)[0], reference(transposed)[0]))
assert_close(traced(transposed), reference(transposed))

# %%
# :term:`Inductor`, the compiler that ``torch.compile`` uses by default, does write the promised
# strides into the code that it generates, together with a test of them. So the failure arrives with
# the first transposed input, perhaps in production.

try:
    torch.compile(lambda x: wrong_strides(x), fullgraph=True)(transposed)
except AssertionError as error:
    print("AssertionError:", re.search(r"expected size.*", str(error))[0])
else:
    raise AssertionError("Inductor accepted the wrong strides")

# %%
# In that message, each ``==`` has the real value on its left and the promised value on its right.
# The sizes agree and the strides do not. The right fake uses ``new_empty``, so Inductor accepts it.

found_codes, found_scales = torch.compile(lambda x: quantize(x), fullgraph=True)(transposed)
print("compiled:", found_codes.tolist())
print("expected:", reference(transposed)[0].tolist())
assert_close((found_codes, found_scales), reference(transposed))

# %%
# Either layout is allowed, so ``empty_like`` is right for a kernel that also allocates its result
# with ``empty_like``. What matters is that the kernel and the fake choose the same layout.
#
# The strides of the inputs
# -------------------------
# Inductor chooses the layout of the tensors that it makes. By default, it gives your kernel the
# strides that it would get without compiling. A *tag* on the operator changes that. Each operator
# in this block returns the strides that its kernel received.


def strides_seen(tag: torch.Tag) -> torch.library.CustomOpDef:
    @torch.library.custom_op(f"course::{tag.name}", mutates_args=(), tags=(tag,))
    def operator(x: Tensor) -> Tensor:
        return torch.tensor(x.stride(), device=x.device)

    operator.register_fake(lambda x: x.new_empty(x.dim(), dtype=torch.int64))
    return operator


tags = torch.Tag.needs_exact_strides, torch.Tag.needs_contiguous_strides, torch.Tag.flexible_layout
probes = [strides_seen(tag) for tag in tags]


def probe_all(x: Tensor) -> Tensor:
    return torch.stack([probe(each) for probe in probes for each in (x.T, x.T.contiguous())])


uncompiled = probe_all(x).view(3, 2, 2).tolist()
compiled = torch.compile(probe_all, fullgraph=True)(x).view(3, 2, 2).tolist()
print(f"{'':26}x.T     x.T.contiguous()")
for name, (first, second) in zip(
    ["not compiled, any tag", *(tag.name for tag in tags)], [uncompiled[0], *compiled], strict=True
):
    print(f"{name:26}{first}  {second}")
assert uncompiled == [[[1, 4], [3, 1]]] * 3
assert compiled == [[[1, 4], [3, 1]], [[3, 1], [3, 1]], [[1, 4], [1, 4]]]

# %%
# * ``needs_exact_strides`` is the default, and is right for every kernel.
#   ``needs_fixed_stride_order`` is a weaker form, which keeps only the order of the dimensions.
# * ``needs_contiguous_strides`` has Inductor make the input contiguous. **It does nothing without
#   compiling**, so a kernel that ignores strides must still call ``contiguous`` itself.
# * ``flexible_layout`` lets Inductor pass any strides. Here it dropped the caller's ``contiguous``,
#   which saves a copy. Use it only if the kernel follows strides, and the strides of its result do
#   not depend on those of its inputs.
#
# Dynamic shapes
# --------------
# Compiling is slow, so you want one graph to serve every batch size. With ``dynamic=True``,
# ``torch.compile`` traces with :term:`dynamic shapes <dynamic shape>`: each size that your fake
# sees is a symbol, like the *n* of algebra, and not a number. Arithmetic on symbols gives more
# symbols, so a fake that only passes sizes along, or calculates with them, holds for every size.
#
# To find out whether yours does, count the graphs. A *backend* is the function to which
# ``torch.compile`` hands each graph that it has traced, so a backend of your own can count them.

# %% test
from collections.abc import Callable
from typing import Any


def count_graphs(function: Callable[..., Any], calls: list[tuple]) -> int:
    """Compile the function, call it with each tuple of arguments, and count the graphs."""
    graphs = []

    def backend(graph: torch.fx.GraphModule, example_inputs: list) -> Callable[..., Any]:
        graphs.append(graph)
        return graph  # Run the graph as it is.

    torch.compiler.reset()  # Forget everything that was compiled before.
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for args in calls:
        torch.testing.assert_close(compiled(*args), function(*args))
    return len(graphs)


batches = [(torch.randn(rows, 16, device=device),) for rows in (2, 3, 5, 8)]
count = count_graphs(lambda x: quantize(x), batches)
print(f"{len(batches)} batch sizes, {count} graph")
assert count == 1

# %%
# Python insists that ``len(x)``, ``int(size)`` and ``range(size)`` work with plain integers. Each
# of them therefore replaces the symbol with the size in hand, and the graph then holds for that
# size only. The graph is said to be *specialised*. The next fake is wrong in this way.


@torch.library.custom_op("course::uses_len", mutates_args=())
def uses_len(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


@uses_len.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(len(x))  # WRONG: len(x) is a plain integer. Use x.shape[0].
    return x.new_empty(x.shape, dtype=torch.int8), scales


print("opcheck:", set(torch.library.opcheck(uses_len, (x,)).values()))
count = count_graphs(lambda x: uses_len(x), batches)
print(f"{len(batches)} batch sizes, {count} graphs")
assert count == len(batches)

# %%
# The results are right and ``opcheck`` passes, but the program is compiled again for each new size.
#
# Arguments that are numbers
# --------------------------
# An argument can specialise a graph too. That depends on its type in the :term:`schema`, PyTorch's
# description of the operator's arguments. The annotation ``int`` becomes :term:`SymInt` there,
# which means an integer that may stay a symbol. So an operator that takes a length or an index
# needs nothing special. This one makes a vector of a given length, filled with a given value.


@torch.library.custom_op("course::full", mutates_args=())
def full(x: Tensor, length: int, value: float) -> Tensor:
    return x.new_full((length,), value)


@full.register_fake
def _(x: Tensor, length: int, value: float) -> Tensor:
    return x.new_empty(length)


count = count_graphs(lambda x: full(x, x.shape[0], 1.0), batches)
print(f"{len(batches)} lengths, {count} graph")
assert count == 1

# %%
# You can also write a schema by hand, and in C++ you do. In such a schema ``int`` means a plain
# integer, so the next schema is wrong for a length that changes.


@torch.library.custom_op(
    "course::full_with_int",
    mutates_args=(),
    schema="(Tensor x, int length, float value) -> Tensor",  # WRONG: write SymInt length.
)
def full_with_int(x: Tensor, length: int, value: float) -> Tensor:
    return x.new_full((length,), value)


@full_with_int.register_fake
def _(x: Tensor, length: int, value: float) -> Tensor:
    return x.new_empty(length)


count = count_graphs(lambda x: full_with_int(x, x.shape[0], 1.0), batches)
print(f"{len(batches)} lengths, {count} graphs")
assert count == len(batches)

# %%
# A ``float`` argument is specialised too. That does no harm for a constant, but it is the wrong way
# to pass a value that keeps changing, such as a learning rate. The next block passes one that way.

# WRONG: each new value of a float argument needs a new graph.
as_floats = [(x, value) for value in (0.1, 0.2, 0.3, 0.4)]
count = count_graphs(lambda x, value: full(x, 2, value), as_floats)
print(f"{len(as_floats)} values, {count} graphs")
assert count == len(as_floats)

# %%
# Pass such a value as a tensor instead. A graph does not depend on what its tensors hold.


@torch.library.custom_op("course::full_from_tensor", mutates_args=())
def full_from_tensor(x: Tensor, length: int, value: Tensor) -> Tensor:
    return x.new_full((length,), value.item())


@full_from_tensor.register_fake
def _(x: Tensor, length: int, value: Tensor) -> Tensor:
    return x.new_empty(length)


as_tensors = [(x, torch.tensor(value)) for value in (0.1, 0.2, 0.3, 0.4)]
count = count_graphs(lambda x, value: full_from_tensor(x, 2, value), as_tensors)
print(f"{len(as_tensors)} values, {count} graph")
assert count == 1

# %%
# Check it
# --------
# ``opcheck`` sees only the samples that you give it, so vary the layout, the dtype and the size.
# A transposed sample is the one that can expose a mistake in the strides. Keep a count of graphs
# among your tests as well, because ``opcheck`` does not notice a fake that specialises.

# %% test
samples = {
    "contiguous": x,
    "transposed": transposed,
    "every second column": x[:, ::2],
    "float64": x.double(),
    "one row": x[:1],
    "no rows": x[:0],
}
for name, sample in samples.items():
    torch.testing.assert_close(quantize(sample), reference(sample))
    torch.library.opcheck(quantize, (sample,))
    print(f"passed: {name}")

# %%
# Try a bad argument too. This vector is on the meta device, so the refusal comes from the fake, in
# the same words that the kernel would use.

try:
    quantize(torch.ones(4, device="meta"))
except RuntimeError as error:
    assert "expected 2 dimensions, got 1" in str(error)
    print(f"RuntimeError: {error}")
else:
    raise AssertionError("the fake accepted a vector")

# %%
# The finished operator
# ---------------------
# This version also checks the dtype. For an integer input the kernel would return floating-point
# scales, while the fake would promise integers. Refusing the inputs that you did not plan for is
# the simplest way to keep a fake true.

# %% finished
import hashlib
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


def check_matrix(x: Tensor) -> None:
    torch._check(x.dim() == 2, lambda: f"quantize_rows: expected 2 dimensions, got {x.dim()}")
    torch._check(x.shape[1] > 0, lambda: "quantize_rows: expected at least 1 column, got 0")
    torch._check(
        x.dtype in (torch.float32, torch.float64),
        lambda: f"quantize_rows: expected float32 or float64, got {x.dtype}",
    )
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("quantize_rows has no forward-mode derivative")


@torch.library.custom_op("my_ops::quantize_rows", mutates_args=())
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    check_matrix(x)
    array = x.numpy(force=True)
    scales = np.abs(array).max(axis=1).clip(min=1e-12) / 127
    codes = np.rint(array / scales[:, None]).astype(np.int8, order="C")  # always contiguous
    return torch.from_numpy(codes).to(x.device), torch.from_numpy(scales).to(x.device)


@quantize_rows.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    check_matrix(x)
    # new_empty is contiguous and on the device of x. x.shape[0], unlike len(x), may be a symbol.
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0])


matrix = torch.tensor([[1.0, -0.25, 0.1], [20.0, 50.0, -5.0]])
torch.library.opcheck(quantize_rows, (matrix.T,))
print(*quantize_rows(matrix), sep="\n")

# %% hidden
for sample in samples.values():
    assert_close(quantize_rows(sample), reference(sample))
    torch.library.opcheck(quantize_rows, (sample,), test_utils=("test_schema", "test_faketensor"))
assert count_graphs(lambda x: quantize_rows(x), batches) == 1
for operator, bad, words in [
    (quantize, torch.ones(4), "expected 2 dimensions, got 1"),
    (quantize_rows, torch.ones(4), "expected 2 dimensions, got 1"),
    (quantize_rows, torch.ones(4, 0), "at least 1 column"),
    (quantize_rows, torch.ones(4, 2, dtype=torch.int64), "expected float32 or float64"),
]:
    for where in (device, "meta"):
        try:
            operator(bad.to(where))
        except RuntimeError as error:
            assert words in str(error)
        else:
            raise AssertionError("a bad argument was accepted")

# %%
# Limits
# ------
# Sizes 0 and 1 get graphs of their own however the fake is written, because PyTorch treats those
# sizes specially in :term:`broadcasting` and in layouts. A batch of one row adds a second graph.

with_one_row = [*batches, (torch.randn(1, 16, device=device),)]
count = count_graphs(lambda x: quantize(x), with_one_row)
print(f"{len(with_one_row)} batch sizes, {count} graphs")
assert count == 2

# %%
# Two sizes that happen to be equal in the first call get one symbol, so a later call in which they
# differ needs a second graph. When you count graphs, start with sizes that are all different.

square_first = [(torch.randn(rows, 16, device=device),) for rows in (16, 3, 5)]
count = count_graphs(lambda x: quantize(x), square_first)
print(f"{len(square_first)} batch sizes, {count} graphs")
assert count == 2

# %%
# Exercise
# --------
# .. exercise:: fake_strides
#
# What to read next
# -----------------
# On this page, the shape of each output followed from the shape of the input. When it depends on
# the input's *values*, see :doc:`/course/python/data_dependent_shapes`. If yours does not, you can
# go straight to gradients, in :doc:`/course/python/autograd`. :doc:`/docs/audit` describes a tool
# that tries the layouts and counts the graphs for you.
