"""
Fake kernels
============

A fake kernel describes an operator's output without computing it. Get the shape, strides, dtype
and device right, and keep one compiled graph for every batch size.

The compiler, the exporter and the meta device call the fake kernel in place of the real one, and
believe it. Eager code never calls it, so a wrong fake passes every ordinary test. At the end of
this page you will have a right one, and will have seen what each kind of wrong one does.
"""

import logging
import re
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
# A CUDA build of torch logs a notice when it compiles on a machine with no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


def show(error: Exception, start: str) -> None:
    """Print the line of an error message that has these words, from the words on."""
    print(textwrap.fill(re.search(f"{start}.*", str(error))[0], 88, max_lines=2))


# %%
# The reference and the kernel
# ----------------------------
# The operator quantises each row of a matrix to 8-bit codes and one scale. Its two outputs differ
# in shape and in dtype. The kernel is NumPy, standing in for any code that PyTorch cannot see.
# Like most native kernels, it returns contiguous tensors whatever it was given.

Pair = tuple[Tensor, Tensor]


def reference(x: Tensor) -> Pair:
    scales = x.abs().amax(dim=1).clamp(min=1e-12) / 127
    return (x / scales[:, None]).round().to(torch.int8), scales


def check(x: Tensor) -> None:
    torch._check(x.dim() == 2, lambda: f"quantize: expected 2 dimensions, got {x.dim()}")
    torch._check(x.shape[1] > 0, lambda: "quantize: expected at least 1 column, got 0")


def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
    check(x)
    array = x.numpy(force=True)
    scales = np.abs(array).max(axis=1).clip(min=1e-12) / 127
    codes = np.rint(array / scales[:, None]).astype(np.int8, order="C")
    return torch.from_numpy(codes).to(x.device), torch.from_numpy(scales).to(x.device)


# %%
# The right fake
# --------------
# Run the same checks as the kernel, then allocate the outputs as the kernel does. ``new_empty``
# takes the device and dtype from ``x`` and makes a contiguous tensor. ``torch._check`` is
# documented despite its underscore: it is an ``assert`` that the compiler can reason with.

quantize = torch.library.custom_op("course::quantize", kernel, mutates_args=())


@quantize.register_fake
def _(x: Tensor) -> Pair:
    check(x)
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0])


x = torch.randn(3, 4, device=device)
assert_close(quantize(x), reference(x))

# A meta tensor has no data, so this runs the fake and allocates nothing.
codes, scales = quantize(torch.empty(1_000_000, 1_000_000, device="meta"))
print(codes, scales, sep="\n")
assert codes.shape == (1_000_000, 1_000_000) and scales.shape == (1_000_000,)

# %%
# The rest of the page pairs the same kernel with wrong fakes, each under a name of its own.


def with_fake(name: str, fake: Callable[[Tensor], Pair]) -> Callable[[Tensor], Pair]:
    operator = torch.library.custom_op(f"course::{name}", kernel, mutates_args=())
    operator.register_fake(fake)
    return operator


# %%
# There is no data
# ----------------
# A fake may read a tensor's shape, strides, dtype and device, but not its values. The real kernel
# therefore cannot double as the fake.

reads_data = with_fake("reads_data", kernel)
try:
    torch.compile(lambda x: reads_data(x), backend="aot_eager", fullgraph=True)(x)
except RuntimeError as error:
    print(re.search(r"\.numpy\(\) is not supported[\w ]*", str(error))[0])
else:
    raise AssertionError("a fake read its input's data")

# %%
# Shape, dtype and device
# -----------------------
# The compiler makes decisions from the fake and does not revisit them. This fake forgets that the
# codes are ``int8``. The compiler concludes that ``.float()`` has nothing to do and removes it,
# so the multiplication overflows.

wrong_dtype = with_fake("wrong_dtype", lambda x: (x.new_empty(x.shape), x.new_empty(x.shape[0])))


def doubled(x: Tensor) -> Tensor:
    return wrong_dtype(x)[0].float() * 2


eager, compiled = doubled(x), torch.compile(doubled, backend="aot_eager", fullgraph=True)(x)
print("eager:   ", eager[0].tolist())
print("compiled:", compiled[0].tolist())
assert not torch.equal(eager, compiled.float())

# %%
# ``opcheck`` runs the real and the fake kernel and compares their outputs' descriptions. It
# catches that dtype, and a wrong shape.

wrong_shape = with_fake(
    "wrong_shape", lambda x: (x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], 1))
)
for operator in (wrong_dtype, wrong_shape):
    try:
        torch.library.opcheck(operator, (x,))
    except Exception as error:
        show(error, "found mismatched")
    else:
        raise AssertionError("opcheck passed a wrong fake")

# %%
# A wrong device is harder to see. ``torch.empty`` without ``device=`` makes a CPU tensor, which is
# right by accident on a machine with no GPU. The meta device exposes it on any machine.

wrong_device = with_fake(
    "wrong_device", lambda x: (torch.empty(x.shape, dtype=torch.int8), torch.empty(x.shape[0]))
)
torch.library.opcheck(wrong_device, (x.cpu(),))
codes, _ = wrong_device(x.to("meta"))
print("input on meta, output on", codes.device)
assert not codes.is_meta

# %%
# Strides
# -------
# A tensor's *strides* say how far apart in memory its neighbouring elements are, along each
# dimension. ``torch.empty_like(x)`` copies the strides of a transposed ``x``, while the kernel
# returns a contiguous tensor. It is an easy mistake to make.

wrong_strides = with_fake(
    "wrong_strides", lambda x: (torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[0]))
)
transposed = torch.randn(4, 3, device=device).T
real = wrong_strides(transposed)[0]
promised = wrong_strides(transposed.to("meta"))[0]
assert real.shape == promised.shape and real.stride() != promised.stride()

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
# The mistake hides well. ``opcheck`` passes on a contiguous sample, and ``aot_eager`` passes even
# on the transposed one. Inductor writes the promised strides into its generated code, with an
# assertion, so the failure arrives with the first transposed input in production.

torch.library.opcheck(wrong_strides, (x,))
assert_close(
    torch.compile(lambda x: wrong_strides(x), backend="aot_eager", fullgraph=True)(transposed),
    reference(transposed),
)

try:
    torch.compile(lambda x: wrong_strides(x), fullgraph=True)(transposed)
except AssertionError as error:
    show(error, "expected size")
else:
    raise AssertionError("Inductor accepted the wrong strides")

assert_close(torch.compile(lambda x: quantize(x))(transposed), reference(transposed))

# %%
# Either layout is allowed. What matters is that the kernel and the fake choose the same one.
#
# Dynamic shapes
# --------------
# With ``dynamic=True`` the sizes that a fake sees are symbols. Arithmetic on them gives more
# symbols, so one graph serves every size. ``len(x)``, ``int(size)`` and ``range(size)`` must give
# plain integers, so they *specialise* the graph to the size in hand. Nothing fails and ``opcheck``
# passes; the program recompiles for each new size. To see it, count graphs with a backend of your
# own.

uses_len = with_fake(
    "uses_len", lambda x: (x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x)))
)
torch.library.opcheck(uses_len, (x,))


def count_graphs(function: Callable[..., Any], calls: list[tuple]) -> int:
    graphs = []

    def backend(graph: torch.fx.GraphModule, example_inputs: list) -> Callable[..., Any]:
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for args in calls:
        assert_close(compiled(*args), function(*args))
    return len(graphs)


batches = [(torch.randn(rows, 16, device=device),) for rows in (2, 3, 5, 8)]
with_shape = count_graphs(lambda x: quantize(x), batches)
with_len = count_graphs(lambda x: uses_len(x), batches)
print(f"graphs for {len(batches)} batch sizes: x.shape[0] {with_shape}, len(x) {with_len}")
assert (with_shape, with_len) == (1, len(batches))

# %%
# A schema can also specialise. The annotation ``int`` becomes ``SymInt``, which may stay a symbol.
# In a schema written by hand, as it is in C++, ``int`` means a plain integer. A ``float`` argument
# is specialised too: pass a value that changes, such as a learning rate, as a tensor.


def full(x: Tensor, length: int, value: float) -> Tensor:
    return x.new_full((length,), value)


def define_full(name: str, schema: str) -> Callable[..., Tensor]:
    operator = torch.library.custom_op(f"course::{name}", full, mutates_args=(), schema=schema)
    operator.register_fake(lambda x, length, value: x.new_empty(length))
    return operator


symbolic = define_full("symbolic", "(Tensor x, SymInt length, float value) -> Tensor")
plain = define_full("plain", "(Tensor x, int length, float value) -> Tensor")
values = [(x, value) for value in (0.1, 0.2, 0.3, 0.4)]
counts = {
    "SymInt": count_graphs(lambda x: symbolic(x, x.shape[0], 1.0), batches),
    "int": count_graphs(lambda x: plain(x, x.shape[0], 1.0), batches),
    "float": count_graphs(lambda x, value: symbolic(x, 2, value), values),
}
print("graphs by the type of the argument that changes:", counts)
assert counts == {"SymInt": 1, "int": len(batches), "float": len(values)}

# %%
# Check it
# --------
# ``opcheck`` sees only the samples that you give it. Vary the layout, the dtype and the size, and
# keep a graph count like the one above among your tests.

for sample in (x, transposed, x[:, ::2], x.double(), x[:1], x[:0]):
    assert_close(quantize(sample), reference(sample))
    torch.library.opcheck(quantize, (sample,))

for where in (device, "meta"):
    try:
        quantize(torch.ones(4, device=where))
    except RuntimeError as error:
        print(f"{where:5} {error}")
    else:
        raise AssertionError("a vector was accepted")

# %%
# Limits
# ------
# Sizes 0 and 1 get graphs of their own however the fake is written, because PyTorch treats them
# specially in broadcasting and in layouts.

assert count_graphs(lambda x: quantize(x), [*batches, (torch.randn(1, 16, device=device),)]) == 2

# %%
# What to read next
# -----------------
# Here the output's shape followed from the input's. When it depends on the input's *values*, see
# :doc:`/course/python/data_dependent_shapes`. :doc:`/docs/audit` describes a tool that tries the
# layouts and counts the graphs for you.
