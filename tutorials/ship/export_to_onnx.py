"""
Export to ONNX
==============

Export a model that uses your operators to ONNX, and run it in ONNX Runtime, where there is no
PyTorch and none of your code.

:You will build: An ONNX file, for any number of rows, of a model that uses ``rms_norm`` and
    ``scatter_add`` from the ``extension_cpp`` :term:`template`.
:You need: torch, onnx, onnxscript, onnxruntime, matplotlib, extension_cpp
:Read first: :doc:`/course/ship/export_and_aotinductor`

:term:`ONNX` is a file format for models, with a fixed set of operators that many runtimes can run.
Your :term:`operator` is not in that set. So you tell the exporter how to say the same thing in
operators that are, and the runtime uses its own :term:`kernels <kernel>` for those.
"""

# %% hidden
import logging
import warnings

try:
    import matplotlib.pyplot as plt
    import onnxruntime
    import onnxscript  # noqa: F401

    import extension_cpp  # noqa: F401
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install ./extension_cpp onnx onnxscript "
        "onnxruntime matplotlib` in Opwright's source folder."
    ) from error

import torch
from torch.testing import assert_close

torch.manual_seed(0)
logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists what torchvision would add.
warnings.filterwarnings("ignore", ".*LeafSpec")  # torch 2.13 warns about its own code.

# %%
# The model
# ---------
# The model normalises some rows, and adds them up in three groups. The ONNX exporter starts from an
# :term:`exported <export>` program, so each operator needs its :term:`fake kernel`.

import onnxruntime
import torch
from onnxscript import opset18 as onnx_ops
from torch import Tensor

from extension_cpp import ops


class Pool(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return ops.scatter_add(ops.rms_norm(x, self.weight, 1e-5), index, 3)


torch.manual_seed(0)
model, rows = Pool().eval(), torch.export.Dim("rows")
example = torch.randn(3, 8), torch.tensor([2, 0, 1])
program = torch.export.export(model, example, dynamic_shapes=({0: rows}, {0: rows}))

# %%
# The exporter's error
# --------------------
# As it is, the export fails. The exception is long and general. Its summary, at the very end, names
# the first operator that has no translation.

try:
    torch.onnx.export(program, verbose=False)
except torch.onnx.OnnxExporterError as error:
    assert "No ONNX function found for" in str(error)
    print(f"{type(error).__name__}: ...", str(error.__cause__.__cause__).partition(". Failure")[0])
else:
    raise AssertionError("the exporter knew our operator")

# %%
# Say it in PyTorch
# -----------------
# The easiest translation is the :term:`reference` that you wrote for your tests.
# ``run_decompositions`` replaces each call of an operator with the steps of a function, and the
# exporter knows how to translate those. Give the function the same defaults as the :term:`schema`.


def rms_norm_in_pytorch(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


simpler = program.run_decompositions(
    {torch.ops.extension_cpp.rms_norm.default: rms_norm_in_pytorch}
)
left = [str(node.target) for node in simpler.graph.nodes if "extension_cpp" in str(node.target)]
print("still to translate:", *left)
assert left == ["extension_cpp.scatter_add.default"]

# %%
# Say it in ONNX
# --------------
# If ONNX has an operator that does your job, name it yourself, with a function in
# ``custom_translation_table``. The function gets ONNX values in place of tensors, and builds on
# them with ONNX's operators. ``ScatterND`` writes rows at given indices.
#
# Nothing checks that a translation computes what your kernel does, so this helper runs both.

from typing import Any


def zeros_for(src: Any, size: int) -> Any:
    shape = onnx_ops.Concat(
        onnx_ops.Constant(value_ints=[size]), onnx_ops.Shape(src, start=1), axis=0
    )
    return onnx_ops.Expand(onnx_ops.CastLike(0.0, src), shape)


def compare(exported: torch.onnx.ONNXProgram) -> list[float]:
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    errors = []
    for index in ([2, 0, 1], [2, 0, 2, 2, 0]):
        x, index = torch.randn(len(index), 8), torch.tensor(index)
        (found,) = session.run(None, {"x": x.numpy(), "index": index.numpy()})
        errors.append((torch.from_numpy(found) - model(x, index)).abs().max().item())
        print(f"index {index.tolist()}: largest error {errors[-1]:.1e}")
    return errors


# %%
# This first translation is wrong, although it is right for the example. It overwrites where the
# operator adds, which shows only when an index repeats.


def overwriting(src: Any, index: Any, size: int, deterministic: bool = False) -> Any:
    # WRONG: without a reduction, the last row with an index wins.
    return onnx_ops.ScatterND(zeros_for(src, size), onnx_ops.Unsqueeze(index, [1]), src)


table = {torch.ops.extension_cpp.scatter_add.default: overwriting}
errors = compare(torch.onnx.export(simpler, custom_translation_table=table, verbose=False))
assert errors[0] < 1e-5 and errors[1] > 0.1

# %%
# So test the exported model on the inputs that you test the kernel on, and on other sizes than the
# example's. With ``reduction="add"``, both inputs are right.
#
# Your kernel's checks are not exported either. ``scatter_add`` refuses an index of -1, where ONNX
# would count it from the end. So replace a negative index with one that is too large, which ONNX
# Runtime refuses.


def adding(src: Any, index: Any, size: int, deterministic: bool = False) -> Any:
    index = onnx_ops.Where(onnx_ops.Less(index, 0), size, index)
    places = onnx_ops.Unsqueeze(index, [1])
    return onnx_ops.ScatterND(zeros_for(src, size), places, src, reduction="add")


table = {torch.ops.extension_cpp.scatter_add.default: adding}
exported = torch.onnx.export(simpler, custom_translation_table=table, verbose=False)
torch.manual_seed(0)
errors = compare(exported)
assert max(errors) < 1e-5

# %% hidden
# These are the operators in the file. None of them is ours.

nodes = [node.op_type for node in exported.model_proto.graph.node]
assert {node.domain for node in exported.model_proto.graph.node} == {""} and "ScatterND" in nodes

fig, ax = plt.subplots(figsize=(7, 2.2), layout="constrained")
fig.set_label("The standard ONNX operators that stand for our two, in the order of the file")
for number, name in enumerate(nodes):
    box = {"boxstyle": "round,pad=0.4", "facecolor": "white", "edgecolor": "C0"}
    ax.text(number % 4, number // 4, f"{number + 1}. {name}", ha="center", fontsize=12, bbox=box)
ax.set(xlim=(-0.5, 3.5), ylim=((len(nodes) - 1) // 4 + 0.4, -0.6))
ax.axis("off")
plt.show()

# %% finished
# The finished script
# -------------------
# This script translates an operator by its reference, writes the file, and runs it. The lines after
# ``save`` need only ONNX Runtime and NumPy, so they can move to the program that serves the model.

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from extension_cpp import ops


class Sums(torch.nn.Module):
    def forward(self, src: Tensor, index: Tensor) -> Tensor:
        return ops.scatter_add(src, index, 3)


def reference(src: Tensor, index: Tensor, size: int, deterministic: bool = False) -> Tensor:
    index = torch.where(index < 0, size, index)  # so that a negative index is still refused
    places = index[:, None].expand(src.shape)
    return src.new_zeros(size, src.shape[1]).scatter_add(0, places, src)


count = torch.export.Dim("count")
torch.manual_seed(0)
inputs = torch.randn(4, 2), torch.tensor([2, 0, 2, 1])
sums = torch.export.export(Sums().eval(), inputs, dynamic_shapes=({0: count}, {0: count}))
sums = sums.run_decompositions({torch.ops.extension_cpp.scatter_add.default: reference})

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "sums.onnx")
    torch.onnx.export(sums, verbose=False).save(path)

    session = onnxruntime.InferenceSession(path)
    feed = {"src": np.float32([[1, 2], [10, 20], [100, 200]]), "index": np.int64([2, 0, 2])}
    (result,) = session.run(None, feed)
print(f"{result.tolist()}, expected [[10, 20], [0, 0], [101, 202]]")

# %% hidden
assert_close(torch.from_numpy(result), Sums()(*map(torch.from_numpy, feed.values())))

translated = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
quiet = onnxruntime.RunOptions()
quiet.log_severity_level = 4  # or each expected error is logged too
for runner, rows in [(session, feed), (translated, {"x": np.ones((3, 8), np.float32)})]:
    try:
        runner.run(None, rows | {"index": np.int64([0, -1, 1])}, quiet)
    except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
        assert "indice" in str(error)
    else:
        raise AssertionError("an exported model accepted a negative index")

# %%
# Limits
# ------
# * The file holds your operator's meaning and not its speed. To run your own kernel there, you must
#   write it again against ONNX Runtime's interface for custom operators, and translate to a node of
#   your own. This page does not do that.
# * These translations are for float32 data and int64 indices. Test each dtype that you export.
#
# What to read next
# -----------------
# :doc:`/course/ship/scaling_out` takes an operator to more than one process.
