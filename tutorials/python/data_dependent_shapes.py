"""
Data-dependent output sizes
===========================

Some operators do not know the size of their result until they have read the data. Tell the compiler
that a size is unknown until the kernel has run, and write code that can live with that.

:You will build: ``my_ops::non_max_suppression``, an operator that picks boxes from a detector's
   output, and that compiles and exports as one graph however many boxes it picks.
:You need: torch>=2.13, numpy, matplotlib
:Read first: :doc:`/course/python/fake_kernels`
"""

# %% hidden
import re

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error

torch.manual_seed(0)


def show(error: Exception, pattern: str) -> None:
    """Print the part of a RuntimeError's message that matters."""
    print("RuntimeError:", re.search(pattern, str(error))[0])


# %%
# A size that depends on the values
# ---------------------------------
# Take an operator that returns the positive elements of a tensor. Four elements go in, and anything
# from none to four may come out. That is a problem for the :term:`fake kernel`, the function that
# describes the result while ``torch.compile`` or ``torch.export`` is :term:`tracing` a program. The
# fake must give the result's shape, but it may not read the input's values.
#
# The way out is for the fake to say "I do not know yet". Here is the whole operator.

import numpy as np
import torch
from torch import Tensor

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)  # T4 or later
device = "cuda" if has_gpu else "cpu"


@torch.library.custom_op("course::positives", mutates_args=())
def positives(x: Tensor) -> Tensor:
    array = x.numpy(force=True)
    return torch.from_numpy(array[array > 0]).to(x.device)


@positives.register_fake
def _(x: Tensor) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size()  # a size that is not known yet
    return x.new_empty(count)


compiled = torch.compile(lambda x: positives(x), backend="aot_eager", fullgraph=True)
for numbers in ([1.0, -2.0, 3.0, 4.0], [-1.0, -2.0, 3.0, -4.0]):
    found = compiled(torch.tensor(numbers, device=device))
    print(numbers, "gives", found.tolist())
    assert found.tolist() == np.extract(np.greater(numbers, 0), numbers).tolist()

# %%
# ``torch.library.get_ctx()`` gives a fake access to the tracing that is under way, and
# ``new_dynamic_size()`` asks for a new symbol to stand for the size. The symbols on the previous
# page stood for the sizes of inputs, so the compiler had an example value behind each one. This
# symbol has no value behind it, and is therefore called an :term:`unbacked size`. The compiled code
# reads the value from the real result each time it runs.
#
# The rest of the page applies this idea to a real operator, and shows what an unknown size means
# for the code that comes after the operator.
#
# The reference
# -------------
# An object detector proposes many boxes for each object, and gives each box a score. *Non-maximum
# suppression*, or NMS, removes the duplicates. It goes through the boxes from the best score down,
# and keeps a box unless it overlaps too much with one that is already kept. How many boxes survive
# depends on where they are.
#
# A box is ``(left, top, right, bottom)``. The overlap of two boxes is the area that they share,
# divided by the area that they cover together, and "too much" means more than ``threshold``. The
# result is the indices of the kept boxes, best first. Here is the :term:`reference`, the version in
# plain PyTorch that the operator must agree with.


def reference(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low).prod(dim=1)
    # overlaps[i, j] says whether boxes i and j overlap too much.
    sides = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)
    shared = sides.clamp(min=0).prod(dim=2)
    overlaps = shared > threshold * (areas[:, None] + areas - shared)
    kept: list[int] = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[index, kept].any():
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


# Boxes 0 and 1 are nearly the same, and box 1 has the better score. Box 2 is far away.
three_boxes = torch.tensor([[0.0, 0.0, 2.0, 2.0], [0.1, 0.0, 2.1, 2.0], [5.0, 5.0, 6.0, 6.0]])
three_scores = torch.tensor([0.8, 0.9, 0.5])
print("kept:", reference(three_boxes, three_scores, 0.3).tolist())
assert reference(three_boxes, three_scores, 0.3).tolist() == [1, 2]

# %%
# The kernel
# ----------
# The :term:`kernel` uses NumPy. The number of turns of its loop depends on the data, so tracing
# could not record the loop as a :term:`graph`, which is a fixed list of steps. That is a good
# reason for an operator, even if the loop were written with tensors.


def check(boxes: Tensor, scores: Tensor) -> None:
    torch._check(
        boxes.dim() == 2 and boxes.shape[1] == 4,
        lambda: f"nms: expected boxes of shape [n, 4], got {list(boxes.shape)}",
    )
    torch._check(
        scores.dim() == 1 and scores.shape[0] == boxes.shape[0],
        lambda: f"nms: expected scores of shape [{boxes.shape[0]}], got {list(scores.shape)}",
    )


@torch.library.custom_op("course::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check(boxes, scores)
    low, high = np.hsplit(boxes.numpy(force=True), 2)
    areas = (high - low).prod(axis=1)
    waiting = np.argsort(-scores.numpy(force=True), kind="stable")  # best score first
    kept = []
    while waiting.size:
        # Keep the best box that is left, and drop those that overlap it too much.
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = sides.clip(min=0).prod(axis=1)
        overlaps = shared > threshold * (areas[best] + areas[rest] - shared)  # false for NaN
        waiting = rest[~overlaps]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


# %%
# The helper ``detections`` stands in for a detector: it scatters several boxes, with random scores,
# around each of a row of objects. The figure shows the kept boxes in blue, with their scores.


# %% setup: A helper that makes up a detector's boxes and scores
def detections(objects: int, each: int = 8) -> tuple[Tensor, Tensor]:
    """Scatter some boxes around each of a row of objects."""
    places = torch.arange(objects).repeat_interleave(each)
    centres = torch.stack([1.8 * places, 1.1 * (places % 2)], dim=1)
    boxes = torch.cat([centres - 0.6, centres + 0.6], dim=1) + 0.1 * torch.randn(len(places), 4)
    return boxes.to(device), torch.rand(len(places), device=device)


# %%
torch.manual_seed(0)
boxes, scores = detections(objects=4)
kept = nms(boxes, scores, 0.3)
print("operator: ", kept.tolist())
print("reference:", reference(boxes, scores, 0.3).tolist())
assert_close(kept, reference(boxes, scores, 0.3))

# %% hidden
fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("Clusters of overlapping grey boxes, with the one kept box of each drawn in blue")
for index, (left, top, right, bottom) in enumerate(boxes.tolist()):
    style = {"color": "tab:blue", "lw": 3, "zorder": 2} if index in kept else {"color": "0.7"}
    ax.add_patch(plt.Rectangle((left, top), right - left, bottom - top, fill=False, **style))
    if index in kept:
        middle = (left + right) / 2, (top + bottom) / 2
        ax.text(*middle, f"{scores[index]:.2f}", ha="center", va="center", fontsize=13)
ax.set(title=f"{len(boxes)} boxes in, {len(kept)} out", aspect="equal")
ax.autoscale()
ax.set_axis_off()
plt.show()

# %%
# The mistake: guess a size
# -------------------------
# ``nms`` still needs a fake. It is tempting to have the fake return the largest possible result,
# with one index for every box. The next block does that, in an operator of its own, and is wrong.
# It then computes the mean score of the kept boxes.


@torch.library.custom_op("course::nms_guessing", mutates_args=())
def nms_guessing(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return nms(boxes, scores, threshold)


@nms_guessing.register_fake
def _(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    # WRONG: this promises that every box is kept.
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)


def guessed_mean_score(boxes: Tensor, scores: Tensor) -> Tensor:
    kept = nms_guessing(boxes, scores, 0.3)
    return scores[kept].sum() / kept.shape[0]


found = torch.compile(guessed_mean_score, backend="aot_eager", fullgraph=True)(boxes, scores)
print(f"mean score {found:.3f}, expected {scores[kept].mean():.3f}")
assert not torch.allclose(found, scores[kept].mean())
assert_close(found, scores[kept].sum() / len(boxes))

# %%
# The answer is wrong, and there is no error. The compiler took the guess as a fact, and replaced
# ``kept.shape[0]`` with the number of boxes that went in. So the sum of a few scores was divided by
# the number of all the boxes.
#
# The fix: a size that is not known yet
# -------------------------------------
# The right fake asks for an unbacked size, as the first example did. It also tells the compiler
# what you do know about that size, with ``torch._check``: no more boxes come out than went in. The
# compiler can use such facts to answer questions about a size whose value it does not have.


@nms.register_fake
def _(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check(boxes, scores)
    if boxes.shape[0] == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    count = torch.library.get_ctx().new_dynamic_size()
    torch._check(count <= boxes.shape[0])
    return boxes.new_empty(count, dtype=torch.int64)


def mean_score(boxes: Tensor, scores: Tensor) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    return scores[kept].sum() / kept.shape[0]


found = torch.compile(mean_score, backend="aot_eager", fullgraph=True)(boxes, scores)
expected = scores[reference(boxes, scores, 0.3)].mean()
print(f"mean score {found:.3f}, expected {expected:.3f}")
assert_close(found, expected)

# %%
# Two details of this fake need a reason.
#
# * When no boxes go in, the size of the result is known to be 0, so the fake says so. PyTorch may
#   refuse a symbol whose only possible value is 0.
# * ``new_dynamic_size`` also takes bounds of its own, ``min`` and ``max``, but only as plain
#   integers. The number of boxes may itself be a symbol, so this fake uses ``torch._check``.
#
# Code that uses the size
# -----------------------
# An unbacked size affects the code that *calls* the operator too. Indexing, arithmetic and
# reductions such as ``sum`` all work with one. A Python ``if`` on the size does not. A graph holds
# only one branch of an ``if``, so the compiler would have to choose the branch before it has the
# value. The next function is right without ``torch.compile``, but is the wrong way to write code
# that you will compile.


def with_if(boxes: Tensor, scores: Tensor) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    if kept.shape[0] == 0:  # WRONG: during tracing, nobody knows whether this is true.
        return scores.new_zeros(())
    return scores[kept].mean()


try:
    torch.compile(with_if, backend="aot_eager", fullgraph=True)(boxes, scores)
except RuntimeError as error:
    show(error, r"Could not guard on data-dependent expression \w+\(.*?\)")
else:
    raise AssertionError("the compiler branched on an unbacked size")

# %%
# That sentence is the heart of a much longer report. ``u0`` is the compiler's name for the unbacked
# size, and ``Eq(u0, 0)`` is the question "does it equal 0?". To :term:`guard` on a question is to
# settle its answer during tracing, and to use the graph only for calls with the same answer. There
# are two ways to avoid the question.
#
# **If both cases can happen, rewrite the code without a branch.** Here the ``if`` only keeps the
# mean from dividing by zero, so dividing by at least 1 does the same job. ``torch.sym_max`` is
# ``max`` for symbols: it records "the larger of the two" without asking which one that is.


def without_if(boxes: Tensor, scores: Tensor) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    return scores[kept].sum() / torch.sym_max(kept.shape[0], 1)


compiled = torch.compile(without_if, backend="aot_eager", fullgraph=True)
for args in [(boxes, scores), (boxes[:0], scores[:0])]:
    wanted = args[1][reference(*args, 0.3)].mean().nan_to_num()  # 0 if there are no boxes
    print(f"{len(args[0]):2} boxes: mean score {compiled(*args):.3f}, expected {wanted:.3f}")
    assert_close(compiled(*args), with_if(*args))
    assert_close(compiled(*args), wanted)

# %%
# **If only one case can happen, say so with** ``torch._check``. The compiler takes your word while
# it traces. Once it knows that at least one box is kept, it can answer the ``if`` by itself. This
# is useful when the ``if`` is in code that you cannot change. (``dynamic=False`` keeps ``at_least``
# a plain number when it changes between calls.)


def with_promise(boxes: Tensor, scores: Tensor, at_least: int) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    torch._check(kept.shape[0] >= at_least)
    if kept.shape[0] == 0:
        return scores.new_zeros(())
    return scores[kept].mean()


promising = torch.compile(with_promise, backend="aot_eager", fullgraph=True, dynamic=False)
print(f"mean score {promising(boxes, scores, 1):.3f}, expected {expected:.3f}")
assert_close(promising(boxes, scores, 1), expected)

# %%
# The compiler also puts a test of your promise into the graph, so a false promise gives an error
# and not a wrong answer. The next call is wrong: it promises ten boxes from a scene of four
# objects.

try:
    promising(boxes, scores, 10)  # WRONG: fewer than ten boxes are kept.
except RuntimeError as error:
    show(error, "Runtime assertion failed.*")
else:
    raise AssertionError("a broken promise went unnoticed")

# %%
# Check it
# --------
# A good test of the fake is to trace the operator once, and then run that one graph on other data.
# ``torch.export`` suits this test because it never traces again. ``torch.export.Dim`` names a size
# that may change, and ``dynamic_shapes`` below says that dimension 0 of both inputs has that size.


class Select(torch.nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return boxes[nms(boxes, scores, 0.3)]


n = torch.export.Dim("n")
program = torch.export.export(Select(), (boxes, scores), dynamic_shapes=({0: n}, {0: n}))

# The graph keeps the description of its output that tracing arrived at.
(output,) = program.graph.output_node().args[0]
print("traced shape:", list(output.meta["val"].shape))
assert isinstance(output.meta["val"].shape[0], torch.SymInt)

# %%
# The number of rows is an unbacked size, and not the number of boxes that the example happened to
# keep. So the same program works for any number of boxes in, and any number out.

select = program.module()
torch.manual_seed(0)
for objects, each in [(1, 24), (6, 4), (9, 5)]:
    scene_boxes, scene_scores = detections(objects, each)
    selected = select(scene_boxes, scene_scores)
    wanted = scene_boxes[reference(scene_boxes, scene_scores, 0.3)]
    print(f"{len(scene_boxes)} boxes in, {len(selected)} out, expected {len(wanted)}")
    assert_close(selected, wanted)

# %%
# Run the two usual tests as well: the comparison with the reference, and ``torch.library.opcheck``.
# Include an input with one box and an input with none, because PyTorch treats those sizes
# specially.

# %% test
for count in (len(boxes), 1, 0):
    args = (boxes[:count], scores[:count], 0.3)
    torch.testing.assert_close(nms(*args), reference(*args))
    torch.library.opcheck(nms, args)
    print(f"passed with an input of size {count}")

# %%
# The finished operator
# ---------------------
# For an operator of your own, keep the shape of this fake: check the arguments, return early where
# the size is known, ask for an unbacked size, and say what you know about that size.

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


def check_boxes(boxes: Tensor, scores: Tensor) -> None:
    name = "non_max_suppression"
    torch._check(
        boxes.dim() == 2 and boxes.shape[1] == 4,
        lambda: f"{name}: expected boxes of shape [n, 4], got {list(boxes.shape)}",
    )
    torch._check(
        scores.dim() == 1 and scores.shape[0] == boxes.shape[0],
        lambda: f"{name}: expected scores of shape [{boxes.shape[0]}], got {list(scores.shape)}",
    )
    torch._check(
        {boxes.dtype, scores.dtype} <= {torch.float32, torch.float64},
        lambda: f"{name}: expected float32 or float64, got {boxes.dtype} and {scores.dtype}",
    )


@torch.library.custom_op("my_ops::non_max_suppression", mutates_args=())
def non_max_suppression(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check_boxes(boxes, scores)
    low, high = np.hsplit(boxes.numpy(force=True), 2)
    areas = (high - low).prod(axis=1)
    waiting = np.argsort(-scores.numpy(force=True), kind="stable")
    kept = []
    while waiting.size:
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = sides.clip(min=0).prod(axis=1)
        overlaps = shared > threshold * (areas[best] + areas[rest] - shared)  # false for NaN
        waiting = rest[~overlaps]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


@non_max_suppression.register_fake
def _(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check_boxes(boxes, scores)
    if boxes.shape[0] == 0:  # With no boxes in, the size is known.
        return boxes.new_empty(0, dtype=torch.int64)
    count = torch.library.get_ctx().new_dynamic_size()  # known only when the kernel has run
    torch._check(count <= boxes.shape[0])
    return boxes.new_empty(count, dtype=torch.int64)


proposals = torch.tensor([[0.0, 0.0, 2.0, 2.0], [0.1, 0.0, 2.1, 2.0], [5.0, 5.0, 6.0, 6.0]])
confidences = torch.tensor([0.8, 0.9, 0.5])
print("kept:", non_max_suppression(proposals, confidences, 0.3).tolist())

# %% hidden
assert non_max_suppression(proposals, confidences, 0.3).tolist() == [1, 2]
for count in (len(boxes), 1, 0):
    args = (boxes[:count], scores[:count], 0.3)
    assert_close(non_max_suppression(*args), reference(*args))
    torch.library.opcheck(non_max_suppression, args)
for args in [(boxes[:, :3], scores), (boxes, scores[1:]), (boxes.long(), scores)]:
    for where in (device, "meta"):
        try:
            non_max_suppression(*(tensor.to(where) for tensor in args), 0.3)
        except RuntimeError as error:
            assert "non_max_suppression: expected" in str(error)
        else:
            raise AssertionError("a bad argument was accepted")

# %%
# Limits
# ------
# **One graph needs** ``fullgraph=True``. Without that option, ``torch.compile`` ends the graph at
# such an operator, runs the operator as ordinary Python would, and starts another graph after it.
# This is a :term:`graph break`, and it does not change the result. The block below counts the
# graphs with a backend of its own, as the previous page did.

from collections.abc import Callable

graphs = []


def counting_backend(graph: torch.fx.GraphModule, example_inputs: list) -> Callable[..., tuple]:
    graphs.append(graph)
    return graph


def scaled(boxes: Tensor, scores: Tensor) -> Tensor:
    return 2 * scores[nms(boxes, scores.sigmoid(), 0.3)]


for fullgraph in (True, False):
    graphs.clear()
    torch.compiler.reset()
    found = torch.compile(scaled, backend=counting_backend, fullgraph=fullgraph)(boxes, scores)
    print(f"fullgraph={fullgraph}: {len(graphs)} graph(s), sum of the result {found.sum():.3f}")
    assert_close(found, 2 * scores[kept])
    assert (len(graphs) == 1) == fullgraph

# %%
# **The meta device cannot run this fake.** A tensor on the :term:`meta device` has no data, but its
# sizes are plain integers, so there is no way to give it a size that is not known yet.

try:
    nms(boxes.to("meta"), scores.to("meta"), 0.3)
except RuntimeError as error:
    show(error, "Meta Tensors don't support.*?shapes")
else:
    raise AssertionError("the meta device ran a data-dependent operator")

# %%
# **On a GPU, the program has to wait.** Normally the CPU queues work for the GPU and runs ahead.
# Here the CPU cannot go on until the kernel has finished and the size is known. That wait also
# rules out a :term:`CUDA graph`, which replays a fixed recording of GPU work. If either matters to
# you, design the unknown size out of the operator: return a fixed number of indices, padded at the
# end, and a second tensor that holds the count. Such an operator has an ordinary fake.
#
# Exercise
# --------
# .. exercise:: data_dependent_size
#
# What to read next
# -----------------
# This operator returns indices, which need no gradient. Most results do need one, and
# :doc:`/course/python/autograd` shows how to supply it. To save and load an exported program like
# the one above, see :doc:`/course/ship/export_and_aotinductor`.
