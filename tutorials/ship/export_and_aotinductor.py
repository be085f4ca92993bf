"""
Export and AOTInductor
======================

Save a model that uses your operator, compile it ahead of time, and load both files in a fresh
process. Neither file contains your kernel, so the operator has to be there first.

:You will build: An exported program and an AOTInductor package that take any batch size and length,
    and a list of what to ship beside each.
:You need: torch, matplotlib, extension_cpp, a C++ compiler
:Read first: :doc:`/course/python/fake_kernels`

The :term:`operators <operator>` come from the ``extension_cpp`` :term:`template`. All that
:term:`export` asks of an operator is a right :term:`fake kernel`.
"""

# %% hidden
import logging
import warnings
import zipfile

import torch
from torch.testing import assert_close

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise SystemExit("This page needs matplotlib: run `pip install matplotlib`.") from error
try:
    import extension_cpp
except ModuleNotFoundError as error:
    raise SystemExit(
        "This page needs extension_cpp: run `pip install ./extension_cpp` in Opwright's source "
        "folder."
    ) from error

torch.manual_seed(0)
# A CUDA build of torch logs a notice when it compiles on a machine with no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", ".*LeafSpec")  # torch 2.13 warns about its own code.

# %% setup: Imports and the device
import atexit
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

import extension_cpp
from extension_cpp import ops

device = extension_cpp.kernel_device()

# %%
# The model and its reference
# ---------------------------
# The model is our RMSNorm between operations that the compiler can see into. The
# :term:`reference` computes the same with PyTorch's own RMSNorm.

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


def error_of(run: Callable[[Tensor], Tensor], x: Tensor) -> str:
    return f"largest error {(run(x) - reference(x)).abs().max():.1e} for {list(x.shape)}"


example = torch.randn(2, 8, WIDTH, device=device)
others = [torch.randn(*size, WIDTH, device=device) for size in [(1, 1), (5, 3), (3, 257)]]
print(error_of(model, example))
assert_close(model(example), reference(example))

# %%
# Export it
# ---------
# ``torch.export`` runs the model on :term:`fake tensors <fake tensor>` and records one
# :term:`graph`. Every size is fixed at the example's unless you say otherwise, so the next block is
# wrong to call the result with another shape.

try:
    # WRONG: nothing says that the batch size and the length may vary.
    torch.export.export(model, (example,)).module()(others[1])
except AssertionError as error:
    print(f"AssertionError: {error}")
else:
    raise AssertionError("a static program took another shape")

# %%
# Name the sizes that vary, which makes them :term:`dynamic <dynamic shape>`. Export then has to
# prove that the graph holds for all of them, and raises if your fake kernel pins one, as ``len(x)``
# would. ``Dim.AUTO`` would accept that silently. Give these dimensions a size of at least two in
# the example, because PyTorch treats zero and one as special.

shapes = {"x": {0: Dim("batch"), 1: Dim("length")}}
program = torch.export.export(model, (example,), dynamic_shapes=shapes)

for node in program.graph.nodes:
    if node.op == "call_function":
        print(f"{str(node.target):32} -> {list(node.meta['val'].shape)}")
for x in others:
    print(error_of(program.module(), x))
    assert_close(program.module()(x), reference(x))

# %%
# The operator is one node, with symbols in its shape. It stays whole when the rest is lowered to
# PyTorch's core operators, so whatever runs the graph must be able to call it.

lowered = [node.target for node in program.run_decompositions().graph.nodes]
print("still in the graph:", torch.ops.extension_cpp.rms_norm.default in lowered)
assert torch.ops.extension_cpp.rms_norm.default in lowered

# %% setup: A scratch folder, and fresh_process
# Save it, and load it somewhere else
# -----------------------------------
# Loading the file in this process would prove little, because the operator is already registered
# here. ``fresh_process`` runs a few lines in a new Python that has imported only torch, and checks
# the ``model`` that they load on shapes that export never saw.

if "scratch" not in globals():  # If this block runs again, the files stay.
    scratch = tempfile.TemporaryDirectory()
    atexit.register(scratch.cleanup)
folder = Path(scratch.name)

CHECK = """
for x, expected in torch.load("cases.pt"):
    found = model(x)
    torch.testing.assert_close(found, expected)
    print(f"largest error {(found - expected).abs().max():.1e} for {list(x.shape)}")
"""


def last_error(log: str) -> str:
    errors = re.findall(r"^\w+Error: .*", log, flags=re.MULTILINE)
    return errors[-1] if errors else log


def fresh_process(*lines: str) -> subprocess.CompletedProcess[str]:
    """Run the lines and the check. Print their output, or the error that they end with."""
    command = [sys.executable, "-c", "\n".join(["import torch", *lines, CHECK])]
    # These only skip a slow probe of the CPU, and collect the files that a failed load leaves.
    env = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TMPDIR": scratch.name}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    print(last_error(done.stderr) if done.returncode else done.stdout.rstrip())
    return done


# %%
# Save the program, and the cases for that check. The last line is what the new process will run.

torch.export.save(program, folder / "exported.pt2")
torch.save([(x, reference(x)) for x in others], folder / "cases.pt")

load_exported = "model = torch.export.load('exported.pt2').module()"

# %%
# The mistake: loading without the operator
# -----------------------------------------
# The next block is wrong: it loads the file and does nothing else. The file has the operator's
# name, but not which package defines it. The exception does not even give the name. The cause is
# further up, in a long traceback that PyTorch logs as a warning, so the block prints that line too.

done = fresh_process(load_exported)  # WRONG: nothing in that process registers the operator.
print("In the log:", *re.findall(r"failed to resolve \S+ to an operator", done.stderr)[:1])
assert done.returncode != 0, "the model ran without its operator"
assert "error when deserializing" in last_error(done.stderr), done.stderr
assert re.search(r"failed to resolve \S+ to an operator", done.stderr), done.stderr

# %%
# The fix is to import the package first. Nothing in the script uses the name, so mark the line
# before a linter removes it.

done = fresh_process("import extension_cpp  # noqa: F401", load_exported)
assert done.returncode == 0, done.stderr

# %%
# Compile it ahead of time
# ------------------------
# :term:`AOTInductor` turns the program into a shared library, in a package that runs without the
# model's Python code. The options only make this page build faster: leave them out of your own
# build.

package = torch._inductor.aoti_compile_and_package(
    program,
    package_path=str(folder / "compiled.pt2"),
    inductor_configs={
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "cpp.vec_isa_ok": False,
    },
)
load_compiled = "model = torch._inductor.aoti_load_package('compiled.pt2')"

# %% hidden
# :term:`Inductor` generated :term:`kernels <kernel>` for the operations around ours. For ours it
# stored the name, and the package asks the :term:`dispatcher` for that name when it is loaded.
# Here is what the package holds. A generated kernel may have ``rms_norm`` in its name because it
# computes our operator's input, but it holds none of our code.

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
# So the package is not self-contained. The next block makes the same mistake, which now has another
# message.

done = fresh_process(load_compiled)  # WRONG: nothing in that process registers the operator.
assert done.returncode != 0, "the model ran without its operator"
assert "Could not find schema for extension_cpp::rms_norm" in last_error(done.stderr), done.stderr

# %%
# Importing the package would fix it. But nothing is :term:`traced <tracing>` any more, so the fake
# kernel and the other :term:`rules <rule>` in Python are not needed: the library with the
# :term:`schema` and the kernel is enough. The schemas are in the CPU library, so that one comes
# first.

names = ["_cpu", "_cuda"] if device == "cuda" else ["_cpu"]
libraries = [str(files(extension_cpp) / f"{name}.abi3.so") for name in names]
done = fresh_process(
    *(f"torch.ops.load_library({library!r})" for library in libraries),
    load_compiled,
    "import sys; print('extension_cpp imported:', 'extension_cpp' in sys.modules)",
)
assert done.returncode == 0, done.stderr
assert "extension_cpp imported: False" in done.stdout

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

# %% finished
# The finished script
# -------------------
# This script exports a model with dynamic sizes, saves it, loads it and runs it on another shape.
# The two halves share only the file, so the second can move to the program that serves the model.

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

import extension_cpp  # Both halves need this import, which registers the operator.


class Norm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16))

    def forward(self, x: Tensor) -> Tensor:
        return extension_cpp.ops.rms_norm(x, self.weight, 1e-5)


device = extension_cpp.kernel_device()
norm = Norm().to(device).eval()

with tempfile.TemporaryDirectory() as directory:
    path = Path(directory, "norm.pt2")

    # Export and save. Each size that varies is at least two in the example.
    exported = torch.export.export(
        norm,
        (torch.randn(2, 8, 16, device=device),),
        dynamic_shapes={"x": {0: Dim("batch"), 1: Dim("length")}},
    )
    torch.export.save(exported, path)

    # Load and run.
    loaded = torch.export.load(path).module()
    tokens = torch.randn(5, 3, 16, device=device)
    found = loaded(tokens)

wanted = F.rms_norm(tokens, (16,), norm.weight, 1e-5)
print(f"shape {list(found.shape)}, first {found[0, 0, 0]:.4f}, expected {wanted[0, 0, 0]:.4f}")

# %% hidden
assert_close(found, wanted)

# %%
# Limits
# ------
# An AOTInductor package trusts its caller. It was compiled for the example's dtype,
# :term:`strides <stride>` and fixed sizes, and by default it checks none of them. So make each
# input :term:`contiguous`, as the example was.

compiled = torch._inductor.aoti_load_package(package)
transposed = torch.randn(8, 2, WIDTH, device=device).transpose(0, 1)
print(error_of(compiled, transposed.contiguous()))
assert_close(compiled(transposed.contiguous()), reference(transposed))

# %%
# The next block is wrong: it passes the transposed input as it is, and gets wrong numbers.

print(error_of(compiled, transposed))  # WRONG: these are not the strides of the example.
assert (compiled(transposed) - reference(transposed)).abs().max() > 0.01

# %% hidden
atexit.register(globals().pop, "compiled", None)  # Dropping it removes its unpacked files.

# %%
# * Set ``AOTI_RUNTIME_CHECK_INPUTS=1`` in the process that runs the package to get an error there.
# * The package has no :term:`backward`, and is built for one kind of device.
# * A saved file calls your operator by its name and schema. Once such files exist, do not rename
#   the operator or change what an argument means.
#
# What to read next
# -----------------
# :doc:`/course/cpp/everything_in_cpp` runs such a package from a C++ program, with no Python.
# :doc:`/course/ship/scaling_out` takes the operator to more than one process.
