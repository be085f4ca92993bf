"""
Data-dependent output sizes
===========================

How many boxes survive non-maximum suppression depends on where they are. Tell the compiler that
a size is unknown until the kernel has run, and write code that can live with that.

A fake kernel must give the output's shape and may not read the input's values. At the end of
this page you will have an ``nms`` operator that does both, and that compiles and exports as one
graph for any number of boxes in and any number out.
"""

import re
import textwrap
from collections.abc import Callable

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


def show(error: Exception, pattern: str) -> None:
    """Print the part of an error message that matters."""
    print(textwrap.fill(re.search(pattern, str(error))[0], 88))


# %%
# The reference
# -------------
# A detector proposes many boxes for each object. Non-maximum suppression goes through them from
# the best score down, and keeps a box unless it overlaps one that is already kept. Overlap is the
# area of the intersection over the area of the union. A box is ``(left, top, right, bottom)``,
# and the result is the indices of the kept boxes, best first.


def reference(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low).prod(dim=1)
    sides = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)
    shared = sides.clamp(min=0).prod(dim=2)
    overlaps = shared > threshold * (areas[:, None] + areas - shared)
    kept: list[int] = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[index, kept].any():
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


# %%
# The kernel
# ----------
# The loop's length depends on the data, so there is no graph to trace. That is a good reason for
# an operator, even if the loop were written with tensors.


def check(boxes: Tensor, scores: Tensor) -> None:
    torch._check(
        boxes.dim() == 2 and boxes.shape[1] == 4,
        lambda: f"nms: expected boxes of shape [n, 4], got {list(boxes.shape)}",
    )
    torch._check(
        scores.dim() == 1 and scores.shape[0] == boxes.shape[0],
        lambda: f"nms: expected scores of shape [{boxes.shape[0]}], got {list(scores.shape)}",
    )


def kernel(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check(boxes, scores)
    low, high = np.hsplit(boxes.numpy(force=True), 2)
    areas = (high - low).prod(axis=1)
    waiting = np.argsort(-scores.numpy(force=True), kind="stable")
    kept = []
    while waiting.size:
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = sides.clip(min=0).prod(axis=1)
        waiting = rest[shared <= threshold * (areas[best] + areas[rest] - shared)]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


nms = torch.library.custom_op("course::nms", kernel, mutates_args=())


def detections(objects: int, each: int = 8) -> tuple[Tensor, Tensor]:
    """Scatter some boxes around each of a row of objects."""
    places = torch.arange(objects).repeat_interleave(each)
    centres = torch.stack([1.8 * places, 1.1 * (places % 2)], dim=1)
    boxes = torch.cat([centres - 0.6, centres + 0.6], dim=1) + 0.1 * torch.randn(len(places), 4)
    return boxes.to(device), torch.rand(len(places), device=device)


boxes, scores = detections(objects=4)
kept = nms(boxes, scores, 0.3)
assert_close(kept, reference(boxes, scores, 0.3))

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
# It is tempting to have the fake return the largest possible output. The compiler then takes that
# size as a fact. Here it divides by the number of boxes that went in.

guessing = torch.library.custom_op("course::nms_guessing", kernel, mutates_args=())
guessing.register_fake(lambda boxes, scores, _: boxes.new_empty(boxes.shape[0], dtype=torch.int64))


def mean_score(operator: Callable[..., Tensor], boxes: Tensor, scores: Tensor) -> Tensor:
    kept = operator(boxes, scores, 0.3)
    return scores[kept].sum() / kept.shape[0]


compiled = torch.compile(mean_score, backend="aot_eager", fullgraph=True)
expected, found = mean_score(reference, boxes, scores), compiled(guessing, boxes, scores)
print(f"eager {expected:.3f}, compiled {found:.3f}")
assert not torch.allclose(found, expected)

# %%
# The fix: a size that is not known yet
# -------------------------------------
# ``new_dynamic_size`` makes a symbol with no value behind it, an *unbacked* size. The compiled
# code reads the value from the real output when it runs. Use ``torch._check`` to say what you do
# know about it. (``new_dynamic_size`` also takes ``min`` and ``max``, but only as plain integers,
# which the number of boxes may not be.)


@nms.register_fake
def _(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check(boxes, scores)
    if boxes.shape[0] == 0:  # This size is known, and a symbol that can only be 0 may be refused.
        return boxes.new_empty(0, dtype=torch.int64)
    count = torch.library.get_ctx().new_dynamic_size()
    torch._check(count <= boxes.shape[0])
    return boxes.new_empty(count, dtype=torch.int64)


assert_close(compiled(nms, boxes, scores), expected)

# %%
# Code that uses the size
# -----------------------
# Indexing, reductions and arithmetic all work with an unbacked size. A Python ``if`` does not,
# because the compiler has to choose a branch before it has the value. In the message, ``u0`` is
# the symbol.


def with_if(boxes: Tensor, scores: Tensor) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    if kept.shape[0] == 0:
        return scores.new_zeros(())
    return scores[kept].mean()


try:
    torch.compile(with_if, backend="aot_eager", fullgraph=True)(boxes, scores)
except RuntimeError as error:
    show(error, r"Could not guard on data-dependent expression \w+\(.*?\)")
else:
    raise AssertionError("the compiler branched on an unbacked size")

# %%
# If both cases can happen, rewrite the code without a branch. ``torch.sym_max`` is ``max`` for
# symbols.


def without_if(boxes: Tensor, scores: Tensor) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    return scores[kept].sum() / torch.sym_max(kept.shape[0], 1)


compiled = torch.compile(without_if, backend="aot_eager", fullgraph=True)
for args in [(boxes, scores), (boxes[:0], scores[:0])]:
    assert_close(compiled(*args), with_if(*args))

# %%
# If only one case can happen, say so with ``torch._check``. The compiler takes your word while it
# traces, and puts a test in the graph for when it runs.


def with_promise(boxes: Tensor, scores: Tensor, at_least: int) -> Tensor:
    kept = nms(boxes, scores, 0.3)
    torch._check(kept.shape[0] >= at_least)
    if kept.shape[0] == 0:
        return scores.new_zeros(())
    return scores[kept].mean()


compiled = torch.compile(with_promise, backend="aot_eager", fullgraph=True, dynamic=False)
assert_close(compiled(boxes, scores, 1), expected)
try:
    compiled(boxes, scores, 10)
except RuntimeError as error:
    show(error, "Runtime assertion failed.*")
else:
    raise AssertionError("a broken promise went unnoticed")

# %%
# Check it
# --------
# Export one program, with the number of input boxes dynamic too, and run it on other scenes. The
# graph records the output's size as a symbol of its own.


class Select(torch.nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return boxes[nms(boxes, scores, 0.3)]


n = torch.export.Dim("n")
program = torch.export.export(Select(), (boxes, scores), dynamic_shapes=({0: n}, {0: n}))
(result,) = program.graph.output_node().args[0]
print("traced shape:", list(result.meta["val"].shape))
assert isinstance(result.meta["val"].shape[0], torch.SymInt)

select = program.module()
for objects, each in [(1, 24), (6, 4), (9, 5)]:
    scene = detections(objects, each)
    selected = select(*scene)
    print(f"{len(scene[0])} boxes in, {len(selected)} out")
    assert_close(selected, scene[0][reference(*scene, 0.3)])

for count in (len(boxes), 1, 0):
    args = (boxes[:count], scores[:count], 0.3)
    assert_close(nms(*args), reference(*args))
    torch.library.opcheck(nms, args)

# %%
# Limits
# ------
# Without ``fullgraph=True``, ``torch.compile`` splits the graph at such an operator and runs it
# eagerly. The result is the same.

graphs = []


def counting_backend(graph: torch.fx.GraphModule, example_inputs: list) -> Callable[..., tuple]:
    graphs.append(graph)
    return graph


def scaled(boxes: Tensor, scores: Tensor) -> Tensor:
    return 2 * scores[nms(boxes, scores.sigmoid(), 0.3)]


for fullgraph in (True, False):
    graphs.clear()
    torch.compiler.reset()
    compiled = torch.compile(scaled, backend=counting_backend, fullgraph=fullgraph)
    assert_close(compiled(boxes, scores), 2 * scores[kept])
    print(f"graphs with {fullgraph=}: {len(graphs)}")
    assert (len(graphs) == 1) == fullgraph

# %%
# The meta device has no symbols, so it cannot run this fake.

try:
    nms(boxes.to("meta"), scores.to("meta"), 0.3)
except RuntimeError as error:
    show(error, "Meta Tensors don't support.*?shapes")
else:
    raise AssertionError("the meta device ran a data-dependent operator")

# %%
# On a GPU the host has to wait for the kernel to learn the size, which also rules out CUDA graphs.
# If that matters, design the size out: return a fixed number of indices, padded, with the count as
# a tensor. Such an operator has an ordinary fake.
#
# What to read next
# -----------------
# Indices need no gradient. Most outputs do: :doc:`/course/python/autograd`. To save and load a
# program like the one above, see :doc:`/course/ship/export_and_aotinductor`.
