"""
A first operator
================

Turn SciPy's median filter into a PyTorch operator, step by step. Give it arguments, check them,
test it, and use it inside ``torch.compile`` and ``torch.export``.

:You will build: ``my_ops::median_filter``, an operator that runs SciPy's median filter.
:You need: torch, scipy, matplotlib
:Read first: :doc:`/course/start/do_you_need_one`
"""

# %% hidden
import logging
import re

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
    import scipy.ndimage
except ModuleNotFoundError as error:
    raise SystemExit("This page needs more: run `pip install matplotlib scipy`.") from error

torch.manual_seed(0)
# Some releases also log the refused annotation that this page tries.
logging.getLogger("torch._library.opaque_object").setLevel(logging.ERROR)

# %%
# Define the operator
# -------------------
# A median filter cleans up an image. It replaces each pixel with the median of a small window
# around that pixel, so a single stray value disappears. SciPy has such a filter, and this page
# makes it an :term:`operator`: a named step that PyTorch can call, compile and export like one of
# its own. The steps are the same for any library that you can call from Python.
#
# An operator starts with two functions. The :term:`kernel` does the work. The :term:`fake kernel`
# only describes the result, for the tools that study a program without running it. Here is a whole
# operator, with the window fixed at 3 by 3 pixels.

import scipy.ndimage
import torch
from torch import Tensor


@torch.library.custom_op("course::median_3x3", mutates_args=(), device_types="cpu")
def median_3x3(image: Tensor) -> Tensor:
    result = image.new_empty(image.shape)
    # Both NumPy arrays share memory with their tensors, so SciPy writes straight into result.
    # force=True allows an image that requires a gradient.
    scipy.ndimage.median_filter(image.numpy(force=True), 3, output=result.numpy())
    return result


@median_3x3.register_fake
def _(image: Tensor) -> Tensor:
    # The same shape, dtype and device as the real result, but no values.
    return image.new_empty(image.shape)


speck = torch.ones(3, 4)
speck[1, 1] = 9
print("before:", speck, "after:", median_3x3(speck), sep="\n")
assert_close(median_3x3(speck), torch.ones(3, 4))
assert_close(median_3x3(speck).numpy(), scipy.ndimage.median_filter(speck.numpy(), 3))

# %%
# The 9 has gone. ``torch.library.custom_op`` turned the function beneath it into the kernel of a
# new operator, and you call the operator as you would have called the function. Each part of the
# definition tells PyTorch something that it cannot find out by itself.
#
# * **The name** has the form ``namespace::name``. The :term:`namespace` keeps your operators apart
#   from everyone else's, so use your project's name. Exported models store the full name, so choose
#   one that you can keep.
# * ``mutates_args=()`` promises that the kernel writes to none of its arguments. The compiler
#   relies on that promise when it reorders or removes calls. If your kernel does write to one, such
#   as a cache, see :doc:`/course/python/mutation`.
# * ``device_types="cpu"`` says where this kernel can run. Leave it out if one kernel handles every
#   device.
# * **The type annotations** are required, because PyTorch learns from them what the operator takes
#   and returns.
#
# The kernel must also return new memory. It may not return an input, or a :term:`view` of one (a
# slice, for example), because PyTorch assumes that changing the result leaves the inputs alone.
# A plain call does not check the type of the result, so turn a NumPy array into a tensor yourself.
#
# Add arguments, and check them
# -----------------------------
# A useful filter lets the caller choose. The next operator takes the ``size`` of the window, and an
# optional ``fill``. Beyond the edge of the image, the window sees ``fill`` if that is given, and
# otherwise the nearest pixel.
#
# PyTorch checks the type of each argument: that ``image`` is a tensor, for example. It does not
# know which shapes, dtypes and ranges your kernel can handle, so those are yours to check. Put the
# checks in a function that both kernels call, so that a bad call is refused in the same way whether
# or not the program is being compiled.

from collections.abc import Sequence


def check(image: Tensor, size: Sequence[int]) -> None:
    if image.dim() != 2:
        raise ValueError(f"median_2d: expected a 2-D image, got shape {list(image.shape)}")
    if image.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"median_2d: expected float32 or float64, got {image.dtype}")
    if len(size) != 2 or any(n < 1 or n % 2 == 0 for n in size):
        raise ValueError(f"median_2d: expected two positive odd sizes, got {list(size)}")


@torch.library.custom_op("course::median_2d", mutates_args=(), device_types="cpu")
def median_2d(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    check(image, size)
    edge = {"mode": "nearest"} if fill is None else {"mode": "constant", "cval": fill}
    result = image.new_empty(image.shape)
    scipy.ndimage.median_filter(image.numpy(force=True), size, output=result.numpy(), **edge)
    return result


@median_2d.register_fake
def _(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    check(image, size)
    return image.new_empty(image.shape)


# %%
# Try it on a picture of rings in which a quarter of the pixels have turned black or white.

steps = torch.linspace(-1, 1, 96)
rings = 0.5 + 0.4 * torch.cos(9 * torch.hypot(steps[:, None], steps))
torch.manual_seed(0)
noisy = torch.where(torch.rand_like(rings) < 0.25, torch.rand_like(rings).round(), rings)

filtered = median_2d(noisy, [5, 5])
print(f"mean error before the filter: {(noisy - rings).abs().mean():.3f}")
print(f"mean error after the filter:  {(filtered - rings).abs().mean():.3f}")
assert (filtered - rings).abs().mean() < (noisy - rings).abs().mean()

# %% hidden
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
fig.set_label("Rings covered in black and white specks, and the same rings after the filter")
for ax, picture, title in zip(axes, (noisy, filtered), ("noisy", "filtered"), strict=True):
    ax.imshow(picture, cmap="gray", vmin=0, vmax=1)
    ax.set_title(title)
    ax.set_axis_off()
plt.show()

# %%
# A window of even size has no middle pixel, so ``check`` refuses the next call. A good message
# names the operator, and says what it expected and what it got.

try:
    median_2d(noisy, [4, 4])
except ValueError as error:
    assert "two positive odd sizes" in str(error)
    print(f"ValueError: {error}")
else:
    raise AssertionError("an even window was accepted")

# %%
# The reference
# -------------
# A cleaner picture does not prove that the operator is right. For that you need a
# :term:`reference`: the same computation in plain PyTorch, however slow. The reference says what
# the operator means, and every test compares the operator with it. For an operator of your own, it
# is worth writing even before the kernel.

import torch.nn.functional as F


def reference(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    height, width = size
    # Pad the image so that every pixel has a whole window.
    margins = (width // 2, width // 2, height // 2, height // 2)
    mode = "replicate" if fill is None else "constant"
    padded = F.pad(image[None], margins, mode, fill)[0]
    # Cut out every window, and take the median of each.
    windows = padded.unfold(0, height, 1).unfold(1, width, 1)
    return windows.flatten(2).median(dim=2).values


print("operator: ", filtered[0, :5])
print("reference:", reference(noisy, [5, 5])[0, :5])
assert_close(filtered, reference(noisy, [5, 5]))

# %%
# Add a kernel for the GPU
# ------------------------
# An operator can have one kernel for each kind of device, and PyTorch picks the kernel from the
# device of the arguments. ``register_kernel`` adds one. SciPy cannot read GPU memory, so where
# there is a GPU this page uses the reference as the GPU's kernel. In your operator, this is where a
# CUDA library would be called.

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"

if device == "cuda":

    @median_2d.register_kernel("cuda")
    def _(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
        check(image, size)
        # One fake kernel describes every device, so lay the result out as new_empty does.
        return reference(image, size, fill).contiguous()


image = noisy.to(device)
print(f"on {device}:", median_2d(image, [5, 5])[0, :5])
assert_close(median_2d(image, [5, 5]).cpu(), filtered)

# %%
# Read the schema
# ---------------
# PyTorch turned the type annotations into a :term:`schema`, its own one-line description of what
# an operator takes and returns. You will meet schemas in error messages, because PyTorch quotes the
# schema when a call does not fit it. The next call is wrong, and is refused before the kernel runs.

try:
    median_2d(image, "large")  # WRONG: size must be a sequence of integers.
except RuntimeError as error:
    print(f"RuntimeError: {str(error).splitlines()[0]}")
    print(next(line for line in str(error).splitlines() if line.startswith("Declaration")))
else:
    raise AssertionError("a string was accepted as a size")

# %%
# The line that starts with ``Declaration`` is the schema. Each argument has its type before its
# name. ``[]`` means a list, and ``?`` means that the argument may be ``None``. :term:`SymInt` is an
# integer that the compiler may keep as a symbol, as it does for a batch size that changes.
#
# ``torch.library.infer_schema`` shows the schema for any function, so you can try a signature
# before you write its kernel. This signature has one argument of each common kind.


def signature(
    x: Tensor,
    bias: Tensor | None,
    others: Sequence[Tensor],
    index: int,
    shape: Sequence[int],
    alpha: torch.types.Number,  # an int, a float or a bool; the schema calls it Scalar
    dtype: torch.dtype,  # the schema calls it ScalarType
    device: torch.device,
    eps: float = 0.5,
    *,  # as in Python, the arguments after the star are keyword-only
    mode: str = "sum",
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]: ...


schema = torch.library.infer_schema(signature, mutates_args=())
print(schema)
assert "Tensor? bias, Tensor[] others, SymInt index, SymInt[] shape, Scalar alpha" in schema

# %%
# An operator may *return* a tuple, as this one does. But a schema has no type for a tuple
# *argument*, a dictionary, a callable or an object of your own. The natural annotation for a window
# size is therefore wrong, and the next block is refused as soon as the operator is defined.

try:
    # WRONG: an argument cannot be annotated as a tuple.
    @torch.library.custom_op("course::with_a_tuple", mutates_args=())
    def with_a_tuple(image: Tensor, size: tuple[int, int]) -> Tensor:
        return median_2d(image, size)
except ValueError as error:
    assert "unsupported type" in str(error)
    print(f"ValueError: {str(error).splitlines()[0].partition('The valid types')[0]}")
else:
    raise AssertionError("a tuple annotation was accepted")

# %%
# Annotate such an argument as ``Sequence[int]``, as ``median_2d`` does. Callers can still pass a
# tuple.

print("operator: ", median_2d(image, (3, 7))[0, :5])
print("reference:", reference(image, (3, 7))[0, :5])
assert_close(median_2d(image, (3, 7)), reference(image, (3, 7)))

# %%
# For anything richer, such as an object that holds settings, put a plain function in front of the
# operator, and let that function unpack the object into tensors and numbers.
# :doc:`/course/python/arguments` covers optional tensors, lists and several outputs.
#
# Compile it
# ----------
# ``torch.compile`` begins by running your program on tensors that have a shape but no data, and
# records each operator in a :term:`graph`. This is called :term:`tracing`. SciPy cannot run without
# data, so tracing calls the fake kernel. The real kernel runs afterwards, when the graph does.
#
# Below, ``fullgraph=True`` makes it an error if any part cannot be traced. ``backend="aot_eager"``
# skips the generation of fast code, which keeps this test quick.


class Despeckle(torch.nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        return 2 * median_2d(image, [3, 3]) - 1


compiled = torch.compile(Despeckle(), backend="aot_eager", fullgraph=True)
expected = 2 * reference(image, [3, 3]) - 1
print("compiled:", compiled(image)[0, :5])
print("expected:", expected[0, :5])
assert_close(compiled(image), expected)

# %%
# ``torch.export`` traces in the same way, and hands you the graph as a program that can be saved.
# The graph has three steps. Your operator is one of them, beside PyTorch's own multiplication and
# subtraction, whose namespace is ``aten``.

program = torch.export.export(Despeckle(), (image,))
for node in program.graph.nodes:
    if node.op == "call_function":
        print(node.target)
assert_close(program.module()(image), expected)
assert sum(node.op == "call_function" for node in program.graph.nodes) == 3

# %%
# An exported program accepts only the sizes of its example, unless you name those that may vary.
# :doc:`/course/ship/export_and_aotinductor` shows how.
#
# The graph refers to the operator by name. Any code in the process can find it by the same name,
# under ``torch.ops``. The last part, ``default``, is the :term:`overload`: one name can have
# several schemas, as ``mul`` has one for a tensor and one for a number. Your operator has only one.

by_name = torch.ops.course.median_2d.default(noisy, [5, 5])
print("the same result:", torch.equal(by_name, filtered))
assert_close(by_name, filtered)

# %%
# It is easy to forget the fake kernel, because ordinary calls work without one. The next operator
# makes that mistake, and fails when it is first compiled. ``torch.compile`` wraps an error in a
# long report; the output below is the sentence to look for.


# WRONG: no fake kernel is registered for this operator.
@torch.library.custom_op("course::no_fake", mutates_args=())
def no_fake(image: Tensor) -> Tensor:
    return median_2d(image, [3, 3])


assert_close(no_fake(image), reference(image, [3, 3]))
try:
    torch.compile(lambda image: no_fake(image), backend="aot_eager", fullgraph=True)(image)
except RuntimeError as error:
    print("RuntimeError:", re.search(r"There was no fake impl[^>]*>", str(error))[0])
else:
    raise AssertionError("an operator compiled without a fake kernel")

# %%
# "Fake impl" is PyTorch's other name for a fake kernel. The cure is ``register_fake``, as in the
# first block of this page.
#
# .. _edited-rules:
#
# When you edit the fake kernel
# -----------------------------
# ``torch.compile`` keeps what it has compiled on disk, and uses that again in later runs. It looks
# it up by a key that holds your operator's name, but not its fake kernel, its :term:`backward` or
# any other :term:`rule`. So **you can correct a fake kernel and still get the old error**.
#
# Keep these lines in every file that defines an operator. They add a digest of the file to the key,
# so an edited file is compiled afresh, and an unchanged one still uses the cache. A notebook has no
# file, so there each run of the lines makes a new key: put them in the cell that has your rules.

import hashlib
import os
from pathlib import Path

version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()  # forget what this process has compiled, too

# %%
# The digest covers that one file. If a rule calls a helper from another file of yours, put the
# lines there too. A project from one of our :term:`templates <template>` needs none of this: it
# adds its whole package to the key when it is imported.
#
# Where a call goes
# -----------------
# ``median_2d`` has more than one kernel, and something has to choose between them. That part of
# PyTorch is the :term:`dispatcher`. It passes every call through a fixed order of layers, one for
# each feature, and skips the layers that are not in use. Each layer does its work and hands the
# call on. The last step is the kernel for the tensors' device or, during tracing, the fake kernel.
#
# In the figure, the small print in each box is what you use to fill that box in. This page has
# filled in the last step, in blue. Later pages fill in the grey layers: :term:`vmap` for batching,
# :term:`autocast` for mixed precision, :term:`autograd` for gradients, and :term:`mutation` for
# writing to an argument.

# %% hidden
layers = {
    "vmap": "register_vmap",
    "autocast": "register_autocast",
    "autograd": "register_autograd",
    "mutation": "mutates_args",
}
kernels = {
    "CPU kernel": "custom_op",
    "CUDA kernel": "register_kernel",
    "fake kernel": "register_fake",
}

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
# Every operator needs two tests, because they find different faults.
#
# * Comparing with the reference tests that the *values* are right.
# * ``torch.library.opcheck`` tests that what you told PyTorch is true. For example, it checks that
#   the kernel really leaves its inputs alone, and that the fake kernel describes the real result.
#   It does not know what the values should be.
#
# Both raise an error if they find a fault. They see only the inputs that you give them, so include
# some awkward ones.

# %% test
samples = [
    (image, [3, 3]),
    (image.double(), [1, 5], 0.5),  # another dtype, and the optional argument
    (image[:40].T, [5, 3]),  # transposed
    (image[3::2, 1::3], [3, 3]),  # a slice, with an offset and gaps in memory
    (image[:1, :1], [3, 3]),  # smaller than the window
]
for args in samples:
    torch.testing.assert_close(median_2d(*args), reference(*args))
    report = torch.library.opcheck(median_2d, args)

for test, outcome in report.items():
    print(f"{test:28}{outcome}")

# %%
# The report has a line for each of ``opcheck``'s tests. In order, they cover the schema's promises,
# the way that any gradient was registered, the fake kernel, and a traced run of the operator.
#
# You can also call the fake kernel directly. A tensor on the :term:`meta device` has no data, so
# the dispatcher sends it to the fake kernel. The even window is refused there too, because the fake
# kernel calls ``check``.

try:
    median_2d(image.to("meta"), [4, 4])
except ValueError as error:
    assert "two positive odd sizes" in str(error)
    print(f"ValueError: {error}")
else:
    raise AssertionError("the fake kernel accepted an even window")

# %%
# The finished operator
# ---------------------
# To make this block your own, change the name, the arguments, the checks and the body of the
# kernel. Then make the fake kernel allocate what your kernel returns. This version is for the CPU;
# add a kernel for the GPU with ``register_kernel``, as above.

# %% finished
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import scipy.ndimage
import torch
from torch import Tensor

# Have torch.compile notice when you edit this file, or run this cell again in a notebook.
version = Path(__file__).read_bytes() if "__file__" in globals() else os.urandom(8)
torch.compiler.config.cache_key_tag += hashlib.sha256(version).hexdigest()
torch.compiler.reset()


def check_arguments(image: Tensor, size: Sequence[int]) -> None:
    if image.dim() != 2:
        raise ValueError(f"median_filter: expected a 2-D image, got shape {list(image.shape)}")
    if image.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"median_filter: expected float32 or float64, got {image.dtype}")
    if len(size) != 2 or any(n < 1 or n % 2 == 0 for n in size):
        raise ValueError(f"median_filter: expected two positive odd sizes, got {list(size)}")
    if torch.autograd.forward_ad._current_level >= 0:  # PyTorch would give a tangent of zero
        raise NotImplementedError("median_filter has no forward-mode derivative")


@torch.library.custom_op("my_ops::median_filter", mutates_args=(), device_types="cpu")
def median_filter(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    check_arguments(image, size)
    if image.isnan().any():  # SciPy would return some other value of the window
        raise ValueError("median_filter: the image holds NaN")
    edge = {"mode": "nearest"} if fill is None else {"mode": "constant", "cval": fill}
    result = image.new_empty(image.shape)
    scipy.ndimage.median_filter(image.numpy(force=True), size, output=result.numpy(), **edge)
    return result


@median_filter.register_fake
def _(image: Tensor, size: Sequence[int], fill: float | None = None) -> Tensor:
    check_arguments(image, size)
    return image.new_empty(image.shape)


example = torch.tensor([[1.0, 1.0, 1.0], [1.0, 9.0, 1.0], [1.0, 1.0, 1.0]])
torch.library.opcheck(median_filter, (example, [3, 3]))
print(median_filter(example, [3, 3]))

# %% hidden
for picture, *rest in samples:
    args = (picture.cpu(), *rest)
    assert_close(median_filter(*args), reference(*args))
    torch.library.opcheck(median_filter, args, test_utils=("test_schema", "test_faketensor"))
for operator, where in [(median_2d, device), (median_filter, "cpu"), (median_filter, "meta")]:
    try:
        operator(image.to(where), [4, 4])
    except ValueError as error:
        assert "two positive odd sizes" in str(error)
    else:
        raise AssertionError("an even window was accepted")

# %%
# Limits
# ------
# The operator has no gradient yet. A call with a tensor that requires a gradient succeeds, and the
# error comes later, from ``backward``.

loss = median_2d(image.clone().requires_grad_(), [3, 3]).sum()
try:
    loss.backward()
except RuntimeError as error:
    assert "no autograd formula" in str(error)
    print(f"RuntimeError: {error}")
else:
    raise AssertionError("backward ran without a formula")

# %%
# The kernel is also Python code, and an exported program holds only the operator's name. Such a
# program therefore runs only in a Python process that has defined the operator. To deploy without
# Python, see :doc:`/course/cpp/everything_in_cpp`.
#
# What to read next
# -----------------
# :doc:`/course/python/fake_kernels` shows how even a two-line fake kernel can go wrong, and
# :doc:`/course/python/autograd` adds gradients. :doc:`/docs/cheat_sheet` lists every type of
# argument and everything that you can register.
