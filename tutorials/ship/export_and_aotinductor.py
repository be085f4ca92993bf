"""
Export and AOTInductor
======================

Save a model that uses your operator, compile it ahead of time, and run both files from a script of
their own. Neither file contains your kernel, so the operator has to be there first.

:You will build: An exported program and an AOTInductor package that take any batch size and length,
    and the scripts that load and run them.
:You need: torch, matplotlib, opwright, extension_cpp, a C++ compiler
:Read first: :doc:`/course/python/fake_kernels`

The :term:`operator` comes from the ``extension_cpp`` :term:`template`, so read your own package's
name wherever you see that one. All that :term:`export` asks of an operator is a right
:term:`fake kernel`.
"""

# %% hidden
import re
import zipfile

try:
    import matplotlib.pyplot as plt

    import extension_cpp
    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . ./extension_cpp matplotlib` in "
        "Opwright's source folder."
    ) from error

terminal = Terminal(TORCHINDUCTOR_VEC_ISA_OK="0")  # saves Inductor a search for vector instructions

# %%
# The model and its reference
# ---------------------------
# The model is our RMSNorm between operations that the compiler can see into. Its :term:`reference`
# computes the same with PyTorch's own RMSNorm.

terminal.write(
    "model.py",
    """
import torch
import torch.nn.functional as F
from torch import Tensor

from extension_cpp import ops


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(32), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + ops.rms_norm(x.relu(), self.weight, 1e-5)

    def reference(self, x: Tensor) -> Tensor:
        return x + F.rms_norm(x.relu(), (32,), self.weight, 1e-5)
""",
)

# %%
# Export it
# ---------
# ``torch.export`` runs the model on :term:`fake tensors <fake tensor>` and records one
# :term:`graph`. Every size is fixed at the example's unless you name it as :term:`dynamic <dynamic
# shape>`. Export then has to prove that the graph holds for all such sizes, and raises an error if
# your fake kernel pins one, as ``len(x)`` would. ``Dim.AUTO`` would accept that silently. Give
# these dimensions a size of at least two in the example, because PyTorch treats zero and one as
# special.

terminal.write(
    "save_model.py",
    """
import torch
from model import Model
from torch.export import Dim

from extension_cpp import kernel_device

torch.manual_seed(0)
device = kernel_device()
model = Model().to(device).eval()

example = torch.randn(2, 8, 32, device=device)
shapes = {"x": {0: Dim("batch"), 1: Dim("length")}}
program = torch.export.export(model, (example,), dynamic_shapes=shapes)
torch.export.save(program, "exported.pt2")

for node in program.graph.nodes:
    if node.op == "call_function":
        print(f"{node.target} gives the shape {list(node.meta['val'].shape)}")

# For the scripts below: inputs in shapes that export never saw, and the right results.
inputs = [torch.randn(batch, length, 32, device=device) for batch, length in [(1, 1), (5, 257)]]
torch.save([(x, model.reference(x)) for x in inputs], "cases.pt")
""",
)
output = terminal.run("python save_model.py")
assert "extension_cpp.rms_norm.default gives the shape [s" in output

# %%
# The operator is one node, with symbols in its shape. So whatever runs the graph must be able to
# call it.
#
# The mistake: loading without the operator
# -----------------------------------------
# The script that serves the model does not need ``model.py``. But this draft of it fails.

terminal.write(
    "run_model.py",
    """
import torch

# WRONG: nothing in this process has registered the operator.
model = torch.export.load("exported.pt2").module()

for x, expected in torch.load("cases.pt"):
    print(f"shape {list(x.shape)}: largest error {(model(x) - expected).abs().max():.1e}")
""",
)
output = terminal.run(
    "python run_model.py", fails=True, keep=r"SerializeError: .* to an operator\.|^RuntimeError.*"
)
assert "error when deserializing" in output and "failed to resolve" in output

# %%
# The file has the operator's name, but not which package defines it. The last exception does not
# even give the name. The cause is further up, in a long traceback that PyTorch logs as a warning.
#
# Save it, and load it somewhere else
# -----------------------------------
# The fix is to import the package first. Nothing in the script uses the name, so mark the line
# before a linter removes it. This is the whole script.

terminal.edit(
    "run_model.py",
    (
        "# WRONG: nothing in this process has registered the operator.\n",
        "import extension_cpp  # noqa: F401 (the import registers the operator)\n\n",
    ),
)
errors = re.findall(r"error (\S+)", terminal.run("python run_model.py"))
assert len(errors) == 2 and max(map(float, errors)) < 1e-5

# %%
# Compile it ahead of time
# ------------------------
# :term:`AOTInductor` turns the program into a shared library, in a package that runs without the
# model's Python code.

terminal.write(
    "compile_model.py",
    """
import torch

import extension_cpp  # noqa: F401 (the import registers the operator)

# These only shorten the build of so small a model. Leave them out of your own.
quick = {"aot_inductor.compile_wrapper_opt_level": "O0", "aot_inductor.precompile_headers": False}

program = torch.export.load("exported.pt2")
torch._inductor.aoti_compile_and_package(
    program, package_path="compiled.pt2", inductor_configs=quick
)
""",
)
terminal.run("python compile_model.py")

# %% hidden
# :term:`Inductor` generated :term:`kernels <kernel>` for the operations around ours. For ours it
# stored the name, and the package asks the :term:`dispatcher` for that name when it is loaded.
# Here is what the package holds. A generated kernel may have ``rms_norm`` in its name because it
# computes our operator's input, but it holds none of our code.

with zipfile.ZipFile(terminal.folder / "compiled.pt2") as archive:
    contents = {name: archive.read(name) for name in archive.namelist()}
source = b"".join(data for name, data in contents.items() if name.endswith(".cpp")).decode()
notes = b"".join(data for name, data in contents.items() if name.endswith(".json")).decode()
generated = sorted(set(re.findall(r"\b(?:cpp|triton_poi)_fused_\w+?_\d\b", source)))
by_name = sorted(set(re.findall(r"extension_cpp::\w+", notes)))
print("generated:     ", generated)
print("called by name:", by_name)
assert len(generated) == 2 and by_name == ["extension_cpp::rms_norm"]

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label(
    "The package holds two generated kernels and a name; the operator's kernel is outside"
)
ax.set(xlim=(0, 10), ylim=(0, 4.6))
ax.axis("off")


def box(x: float, y: float, text: str, color: str, line: str = "-") -> None:
    style = {"boxstyle": "round,pad=0.6", "fc": color, "ec": "0.2", "ls": line}
    ax.text(x, y, text, ha="center", va="center", size=12, bbox=style)


def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
    ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "lw": 2, "color": "0.2"})


for bottom, height, title in [(2.3, 2.2, "compiled.pt2"), (0.1, 1.6, "you ship\nthis too")]:
    ax.add_patch(plt.Rectangle((0.1, bottom), 9.8, height, color="0.93"))
    ax.text(0.3, bottom + height - 0.15, title, va="top", size=13, weight="bold")
box(1.6, 3.2, "relu\ngenerated code", "#c6dbef")
box(5.0, 3.2, f"{by_name[0]}\nonly the name", "white", "--")
box(8.4, 3.2, "add\ngenerated code", "#c6dbef")
box(5.0, 0.9, "extension_cpp's library\nthe kernel", "#fdd0a2")
arrow((2.72, 3.2), (3.24, 3.2))
arrow((6.78, 3.2), (7.3, 3.2))
arrow((5.0, 2.7), (5.0, 1.42))
ax.text(5.15, 2.0, "dispatcher", va="center", size=11)
plt.show()

# %%
# So the script that runs the package needs the import too. Without it, the error is ``Could not
# find schema for extension_cpp::rms_norm``.
#
# A package also trusts its caller. It was compiled for the example's dtype and :term:`strides
# <stride>`, and it checks neither. The script makes each input :term:`contiguous`, as the example
# was, and its last lines show what happens otherwise.

terminal.write(
    "run_package.py",
    """
import torch
from torch import Tensor

import extension_cpp  # noqa: F401 (the import registers the operator)

package = torch._inductor.aoti_load_package("compiled.pt2")


def model(x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or x.dim() != 3 or x.shape[2] != 32:
        raise ValueError(f"expected float32 in the shape (batch, length, 32): {x.dtype}, {x.shape}")
    return package(x.contiguous())


for x, expected in torch.load("cases.pt"):
    print(f"shape {list(x.shape)}: largest error {(model(x) - expected).abs().max():.1e}")

strided = x.transpose(0, 1).contiguous().transpose(0, 1)  # the same values, in another order
for name, run in [("with contiguous()", model), ("without it", package)]:
    print(f"other strides, {name}: largest error {(run(strided) - expected).abs().max():.1e}")
""",
)
*errors, wrong = map(float, re.findall(r"error (\S+)", terminal.run("python run_package.py")))
assert len(errors) == 3 and max(errors) < 1e-5 and wrong > 0.01

# %% hidden
# ``AOTI_RUNTIME_CHECK_INPUTS=1`` makes a package check its inputs itself. That helps you to find a
# wrong caller, but do not serve with it. It holds each dynamic size to be at least two, and so it
# refuses a batch of one.

terminal.write("library.txt", extension_cpp.__path__[0])
terminal.write(
    "check_claims.py",
    """
import os
import sys

import torch

os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
(one, _), (x, expected) = torch.load("cases.pt")
try:
    torch._inductor.aoti_load_package("compiled.pt2")
except RuntimeError as error:
    assert "Could not find schema for extension_cpp::rms_norm" in str(error)
else:
    raise AssertionError("the package loaded without its operator")

with open("library.txt") as file:
    folder = file.read()
for name in ["_cpu", "_cuda"] if x.is_cuda else ["_cpu"]:
    torch.ops.load_library(f"{folder}/{name}.abi3.so")
package = torch._inductor.aoti_load_package("compiled.pt2")
torch.testing.assert_close(package(x), expected)
assert "extension_cpp" not in sys.modules
try:
    package(one)
except RuntimeError:
    pass
else:
    raise AssertionError("the check of inputs accepted a batch of one")
""",
)
terminal.run("python check_claims.py")

# %%
# What to ship
# ------------
# .. list-table::
#    :header-rows: 1
#
#    * - The operator is
#      - Beside an exported program
#      - Beside an AOTInductor package
#    * - A ``custom_op`` in Python
#      - Its Python package
#      - Its Python package, and so Python
#    * - C++ or CUDA, with rules in Python
#      - Its Python package
#      - Its shared libraries
#    * - All C++
#      - Its shared library
#      - Its shared library
#
# Nothing is :term:`traced <tracing>` when a package runs, so it needs no fake kernel and no other
# :term:`rule`. In place of the import, ``torch.ops.load_library`` on the template's
# ``_cpu.abi3.so`` is enough, followed by ``_cuda.abi3.so`` for a GPU.
#
# Limits
# ------
# * The package has no :term:`backward`, and is built for one kind of device.
# * A saved file calls your operator by its name and :term:`schema`. Once such files exist, do not
#   rename the operator or change what an argument means.
#
# What to read next
# -----------------
# * :doc:`/course/ship/export_to_onnx` exports to a runtime that has no PyTorch in it.
# * :doc:`/course/cpp/everything_in_cpp` runs a package like this from a C++ program.
