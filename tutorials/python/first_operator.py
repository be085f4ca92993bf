"""
A first operator
================

Wrap SciPy's median filter as a PyTorch operator, read its schema, and use it inside
``torch.compile`` and ``torch.export``.

An operator is a name, a *schema* that gives the types of its arguments, and a set of functions
registered under that name. At the end of this page you will have
``torch.ops.course.median_filter``, checked against plain PyTorch, and will know which Python
types a schema can hold.
"""

import logging
import re
import textwrap
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
    import scipy.ndimage
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install matplotlib scipy`.") from error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
# Some releases also log the refused annotation that this page tries.
logging.getLogger("torch._library.opaque_object").setLevel(logging.ERROR)


def show(error: Exception) -> None:
    """Print the start of an error message."""
    print(textwrap.fill(str(error).splitlines()[0], 88, max_lines=3, placeholder=" ..."))


# %%
# The reference
# -------------
# Start with the same computation in plain PyTorch, however slow. It says what the operator means,
# and every check compares with it. A median filter replaces each pixel with the median of the
# window around it. Beyond the edge, the window sees ``fill`` if that is given, and otherwise the
# nearest pixel.


def reference(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    height, width = size
    margins = (width // 2, width // 2, height // 2, height // 2)
    mode = "replicate" if fill is None else "constant"
    padded = F.pad(image[None], margins, mode, fill)[0]
    windows = padded.unfold(0, height, 1).unfold(1, width, 1)
    return windows.flatten(2).median(dim=2).values


# %%
# Define the operator
# -------------------
# ``custom_op`` turns an annotated function into an operator. The function becomes its *kernel*:
# the code that does the work.
#
# * The name is ``namespace::name``. Use your project's name as the namespace. Exported models
#   store the full name, so choose one that you can keep.
# * ``mutates_args=()`` promises that the kernel writes to none of its inputs. It must also return
#   new memory, never an input or a view of one.
# * ``device_types="cpu"`` says where this kernel can run. Leave it out for a kernel that handles
#   every device.
#
# PyTorch checks the type of each argument. Shapes, dtypes and ranges are yours to check.


def check(image: Tensor, size: Sequence[int]) -> None:
    if image.dim() != 2:
        raise ValueError(f"median_filter: expected a 2-D image, got shape {list(image.shape)}")
    if image.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"median_filter: expected float32 or float64, got {image.dtype}")
    if len(size) != 2 or any(n < 1 or n % 2 == 0 for n in size):
        raise ValueError(f"median_filter: expected two positive odd sizes, got {list(size)}")


@torch.library.custom_op("course::median_filter", mutates_args=(), device_types="cpu")
def median_filter(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    check(image, size)
    edge = {"mode": "nearest"} if fill is None else {"mode": "constant", "cval": fill}
    # Both arrays share memory with their tensors, so SciPy writes straight into the result.
    result = image.new_empty(image.shape)
    scipy.ndimage.median_filter(image.numpy(force=True), size, output=result.numpy(), **edge)
    return result


rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, 96)] * 2, indexing="ij")
clean = 0.5 + 0.4 * torch.cos(9 * torch.hypot(rows, columns))
noisy = torch.where(torch.rand_like(clean) < 0.25, torch.rand_like(clean).round(), clean)

filtered = median_filter(noisy, [5, 5])
assert_close(filtered, reference(noisy, [5, 5]))

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
fig.set_label("Rings covered in black and white specks, and the same rings after the filter")
for ax, picture, title in zip(axes, (noisy, filtered), ("input", "median_filter"), strict=True):
    ax.imshow(picture, cmap="gray", vmin=0, vmax=1)
    ax.set_title(title)
    ax.set_axis_off()
plt.show()

# %%
# The operator is now also in ``torch.ops``, where any code in the process can find it by name.
# ``default`` is the overload: one name can have several schemas, as ``add`` has.

assert_close(torch.ops.course.median_filter.default(noisy, [5, 5]), filtered)

# %%
# An operator has one kernel for each kind of device. SciPy cannot read GPU memory, so where there
# is a GPU this page registers the reference as its kernel.

if device == "cuda":

    @median_filter.register_kernel("cuda")
    def _(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
        check(image, size)
        return reference(image, size, fill).contiguous()


image = noisy.to(device)
assert_close(median_filter(image, [5, 5]).cpu(), filtered)

# %%
# Read the schema
# ---------------
# PyTorch made the schema from the annotations. It quotes it when a call does not fit, before your
# kernel runs.

try:
    median_filter(image, "large")
except RuntimeError as error:
    show(error)
    print(next(line for line in str(error).splitlines() if line.startswith("Declaration")))
else:
    raise AssertionError("a string was accepted as a size")

# %%
# ``?`` means optional and ``[]`` means a list. ``SymInt`` is an integer that the compiler may keep
# as a symbol, such as a batch size. Arguments after ``*`` are keyword-only. ``infer_schema``
# shows the schema for any signature; this one uses each kind of argument.


def signature(
    x: Tensor,
    bias: Tensor | None,
    others: Sequence[Tensor],
    shape: Sequence[int],
    alpha: torch.types.Number,
    dtype: torch.dtype,
    device: torch.device,
    eps: float = 0.5,
    *,
    mode: str = "sum",
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]: ...


schema = torch.library.infer_schema(signature, mutates_args=())
print(textwrap.fill(schema, 88))
assert "Tensor? bias, Tensor[] others, SymInt[] shape, Scalar alpha" in schema

# %%
# There is no schema type for a tuple argument, a dictionary, a callable or an object of your own.
# The natural annotation for a window size is therefore refused.


def with_a_tuple(image: Tensor, size: tuple[int, int]) -> Tensor: ...


try:
    torch.library.infer_schema(with_a_tuple, mutates_args=())
except ValueError as error:
    show(error)
else:
    raise AssertionError("a tuple annotation was accepted")

# %%
# Annotate ``Sequence[int]``; callers can still pass a tuple. For anything richer, put a plain
# function in front of the operator and let it unpack the object into tensors and numbers.

assert_close(median_filter(image, (3, 7)), reference(image, (3, 7)))

# %%
# Compile it
# ----------
# ``torch.compile`` traces a program with tensors that have a shape but no data. It cannot run
# SciPy on those, so an operator with only a real kernel fails.


class Despeckle(torch.nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return 2 * median_filter(image, [3, 3]) - 1


compiled = torch.compile(Despeckle(), backend="aot_eager", fullgraph=True)
try:
    compiled(image)
except RuntimeError as error:
    print(re.search(r"There was no fake impl[^>]*>", str(error))[0])
else:
    raise AssertionError("an operator compiled without a fake kernel")

# %%
# A *fake kernel* takes the same arguments and returns an empty tensor that is like the real result
# in everything but its values. With one, the operator compiles and exports as a single node.


@median_filter.register_fake
def _(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    check(image, size)
    return image.new_empty(image.shape)


expected = 2 * reference(image, [3, 3]) - 1
assert_close(compiled(image), expected)

program = torch.export.export(Despeckle(), (image,))
assert_close(program.module()(image), expected)
for node in program.graph.nodes:
    if node.op == "call_function":
        print(node.target)

# %%
# Where a call goes
# -----------------
# The *dispatcher* chose between those kernels. It passes every call through a fixed order of
# layers, skipping those that are not in use. Each layer does its work and hands the call on. The
# last step is the kernel for the tensors' device or, during tracing, the fake kernel. This page
# filled in the last step; the following pages fill in the layers.

layers = {
    "vmap": "register_vmap",
    "autocast": "register_autocast",
    "autograd": "register_autograd",
    "mutation": "mutates_args",
}
kernels = {"CPU kernel": "custom_op", "CUDA kernel": "register_kernel", "fake": "register_fake"}

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("A call passes vmap, autocast, autograd and mutation, then reaches one kernel")
arrow = {"arrowstyle": "->", "color": "0.3", "shrinkA": 0, "shrinkB": 0}


def box(x: float, y: float, title: str, api: str, color: str, ink: str) -> None:
    ax.add_patch(plt.Rectangle((x - 0.42, y - 0.3), 0.84, 0.6, color=color))
    ax.text(x, y + 0.1, title, ha="center", va="center", color=ink, fontsize=11)
    ax.text(x, y - 0.14, api, ha="center", va="center", color=ink, fontsize=8)


ax.annotate("a call", (0, 0.3), (0, 0.8), ha="center", fontsize=12, arrowprops=arrow)
for x, (title, api) in enumerate(layers.items()):
    box(x, 0, title, api, "0.9", "black")
    if x > 0:
        ax.annotate("", (x - 0.42, 0), (x - 0.58, 0), arrowprops=arrow)
for y, (title, api) in zip((0.8, 0, -0.8), kernels.items(), strict=True):
    box(4.2, y, title, api, "tab:blue", "white")
    ax.annotate("", (3.78, y), (3.42, 0), arrowprops=arrow)
ax.set(xlim=(-0.5, 4.7), ylim=(-1.2, 1.2), title="The dispatcher's path")
ax.set_axis_off()
plt.show()

# %%
# Check it
# --------
# Two checks do different jobs. ``opcheck`` tests that the registrations agree with each other: the
# schema with what the kernel does, and the fake with the real result. It does not know what the
# answer should be; only the reference does. Give both some awkward inputs.

samples = [
    (image, [3, 3]),
    (image.double(), [1, 5], 0.5),  # another dtype, and the optional argument
    (image[:40].T, [5, 3]),  # transposed
    (image[3::2, 1::3], [3, 3]),  # with an offset and gaps
    (image[:1, :1], [3, 3]),  # smaller than the window
]
for args in samples:
    assert_close(median_filter(*args), reference(*args))
    report = torch.library.opcheck(median_filter, args)
for test, outcome in report.items():
    print(f"{test:28}{outcome}")

for where in (device, "meta"):  # A tensor on the meta device goes to the fake kernel.
    try:
        median_filter(image.to(where), [4, 4])
    except ValueError as error:
        print(f"{where:5} {error}")
    else:
        raise AssertionError("an even window was accepted")

# %%
# Limits
# ------
# The operator has no gradient yet. A call with a tensor that requires one succeeds, and the error
# comes later, from ``backward``.

loss = median_filter(image.clone().requires_grad_(), [3, 3]).sum()
try:
    loss.backward()
except RuntimeError as error:
    show(error)
else:
    raise AssertionError("backward ran without a formula")

# %%
# Its kernel is also Python, so an exported program runs only in a Python process that has defined
# the operator. To deploy without Python, see :doc:`/course/cpp/everything_in_cpp`.
#
# What to read next
# -----------------
# :doc:`/course/python/fake_kernels` shows how a two-line fake goes wrong, and
# :doc:`/course/python/autograd` adds gradients. :doc:`/docs/cheat_sheet` lists every argument type
# and registration.
