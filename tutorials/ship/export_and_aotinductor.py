"""
Export and AOTInductor
======================

Save a model that uses your operator, compile it ahead of time, and load both files in a fresh
process. Neither file contains your kernel, so the operator has to be there first.

At the end of this page you will have an exported program and an AOTInductor package that take any
batch size and length, and will know what to ship beside each. The operators come from
``extension_cpp``. All that export asks of an operator is a right fake kernel.
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import warnings
import zipfile
from importlib.resources import files
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    import extension_cpp
    from extension_cpp import ops
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_cpp: run `pip install ./extension_cpp` in the Opwright checkout."
    ) from error

device = extension_cpp.kernel_device()
torch.manual_seed(0)
# A CUDA build of torch logs a notice when it compiles on a machine with no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*LeafSpec")  # torch 2.13 warns about its own code.

# %%
# The model and its reference
# ---------------------------
# The model is our RMSNorm between operations that the compiler can see into.

WIDTH = 32


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x + ops.rms_norm(x.relu(), self.weight, 1e-5)


model = Model().to(device).eval().requires_grad_(False)


def reference(x: Tensor) -> Tensor:
    return x + F.rms_norm(x.relu(), (WIDTH,), model.weight, 1e-5)


example = torch.randn(2, 8, WIDTH, device=device)
others = [torch.randn(*size, WIDTH, device=device) for size in [(1, 1), (5, 3), (3, 257)]]
assert_close(model(example), reference(example))

# %%
# Export it
# ---------
# ``torch.export`` runs the model on fake tensors and records one graph. Every size is fixed at the
# example's unless you say otherwise.

try:
    torch.export.export(model, (example,)).module()(others[1])
except AssertionError as error:
    print(error)
else:
    raise AssertionError("a static program took another shape")

# %%
# Name the sizes that vary. Export then has to prove that the graph holds for all of them, and
# raises if your fake kernel pins one, as ``len(x)`` would. ``Dim.AUTO`` would accept that silently.
# Give these dimensions a size of at least two in the example, because PyTorch treats zero and one
# as special.

shapes = {"x": {0: Dim("batch"), 1: Dim("length")}}
program = torch.export.export(model, (example,), dynamic_shapes=shapes)

for node in program.graph.nodes:
    if node.op == "call_function":
        print(f"{str(node.target):32} -> {list(node.meta['val'].shape)}")
for x in others:
    assert_close(program.module()(x), reference(x))

# %%
# The operator is one node, with symbols in its shape. It stays whole when the rest is lowered to
# PyTorch's core operators, so whatever runs the graph must be able to call it.

operator = torch.ops.extension_cpp.rms_norm.default
assert operator in [node.target for node in program.run_decompositions().graph.nodes]

# %%
# Save it, and load it somewhere else
# -----------------------------------
# Loading the file in this process would prove little, because the operator is already registered
# here. ``fresh_process`` runs a few lines in a new Python that has imported only torch, and checks
# the ``model`` that they load on shapes that export never saw.

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
torch.export.save(program, folder / "exported.pt2")
torch.save([(x, reference(x)) for x in others], folder / "cases.pt")

CHECK = """
for x, expected in torch.load("cases.pt"):
    torch.testing.assert_close(model(x), expected)
    print("right for", list(x.shape))
"""


def fresh_process(*lines: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", "\n".join(["import torch", *lines, CHECK])]
    # These only skip a slow probe of the CPU, and collect the files that a failed load leaves.
    env = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TMPDIR": scratch.name}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


def succeeds(*lines: str) -> None:
    done = fresh_process(*lines)
    assert done.returncode == 0, done.stderr
    print(done.stdout, end="")


def fails(*lines: str, saying: str) -> str:
    """Print the error that the lines end with, and return all that they logged."""
    done = fresh_process(*lines)
    assert done.returncode != 0, "the model ran without its operator"
    message = re.findall(r"^\w+Error: .*", done.stderr, flags=re.MULTILINE)[-1]
    assert saying in message, done.stderr
    print(textwrap.fill(message, 88, max_lines=3, placeholder=" ..."))
    return done.stderr


# %%
# The mistake: loading without the operator
# -----------------------------------------
# The file has the operator's name, but not which package defines it. The exception does not even
# give the name.

load_exported = "model = torch.export.load('exported.pt2').module()"
log = fails(load_exported, saying="error when deserializing")

# %%
# The cause is further up, in a long traceback that PyTorch logs as a warning.

print(re.findall(r"failed to resolve \S+ to an operator", log)[0])

# %%
# The fix is to import the package first. Nothing in the script uses the name, so mark the line
# before a linter removes it.

succeeds("import extension_cpp  # noqa: F401", load_exported)

# %%
# Compile it ahead of time
# ------------------------
# AOTInductor turns the program into a shared library, in a package that runs without the model's
# Python code. The options only make this page build faster: leave them out of your own build.

package = torch._inductor.aoti_compile_and_package(
    program,
    package_path=str(folder / "compiled.pt2"),
    inductor_configs={
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "cpp.vec_isa_ok": False,
    },
)

# %%
# Inductor generated kernels for the operations around ours. For ours it stored the name, and the
# package asks the dispatcher for that name when it is loaded.

with zipfile.ZipFile(package) as archive:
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
# So the package is not self-contained, and the same mistake has another message.

load_compiled = "model = torch._inductor.aoti_load_package('compiled.pt2')"
log = fails(load_compiled, saying="Could not find schema for extension_cpp::rms_norm")

# %%
# Importing the package would fix it. But nothing is traced any more, so the fake kernel and the
# other rules in Python are not needed: the library with the schema and the kernel is enough. The
# schemas are in the CPU library, so that one comes first.

names = ["_cpu", "_cuda"] if device == "cuda" else ["_cpu"]
libraries = [str(files(extension_cpp) / f"{name}.abi3.so") for name in names]
succeeds(
    *(f"torch.ops.load_library({library!r})" for library in libraries),
    load_compiled,
    "import sys; assert 'extension_cpp' not in sys.modules",
)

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
# Limits
# ------
# The package trusts its caller. It was compiled for the example's dtype, strides and fixed sizes,
# and by default it checks none of them: a transposed input gives wrong numbers.

compiled = torch._inductor.aoti_load_package(package)
transposed = torch.randn(8, 2, WIDTH, device=device).transpose(0, 1)
difference = (compiled(transposed) - reference(transposed)).abs().max()
print(f"a transposed input is off by {difference:.2f}")
assert difference > 0.01
assert_close(compiled(transposed.contiguous()), reference(transposed))
del compiled  # This removes its unpacked files.
scratch.cleanup()

# %%
# * Set ``AOTI_RUNTIME_CHECK_INPUTS=1`` in the process that runs the package to get an error there.
# * The package has no backward, and is built for one kind of device.
# * A saved file calls your operator by its name and schema. Once such files exist, do not rename
#   the operator or change what an argument means.
#
# What to read next
# -----------------
# :doc:`/course/cpp/everything_in_cpp` runs such a package from a C++ program, with no Python.
# :doc:`/course/ship/scaling_out` takes the operator to more than one process.
