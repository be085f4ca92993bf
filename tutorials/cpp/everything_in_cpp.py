"""
Everything in C++
=================

Register shape inference, autograd and vmap in C++, so that an operator needs nothing but its shared
library. Then run it from a program that has no Python in it.

:You will build: A C++ program, with no Python in it, that runs the operators of the
   ``extension_aten`` :term:`template`, a gradient and a compiled model.
:You need: torch, cmake, ninja, matplotlib, opwright, extension_aten, extension_cpp, a C++ compiler
:Read first: :doc:`/course/cpp/first_cpp_operator`

A :term:`rule` written in Python exists only once its module is imported. A server written in C++
imports nothing, and a tool that loads your library may never have heard of your package. The
``extension_aten`` template puts every rule in the library, and pays by being tied to one torch
release. At the end of this page you will have used each rule, and can choose between this design
and that of :doc:`/course/cpp/first_cpp_operator`.
"""

# %% hidden
import importlib.util
import logging
import re

import torch

try:
    import cmake  # noqa: F401 (it is run as a command)
    import matplotlib.pyplot as plt
    import ninja

    import extension_cpp
    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    what = {"extension_cpp": "./extension_cpp", "opwright": "."}.get(error.name, error.name)
    raise SystemExit(
        f"This page needs {error.name}: run `pip install {what}` in Opwright's source folder."
    ) from error
package = importlib.util.find_spec("extension_aten")
if package is None or package.origin is None:
    raise SystemExit(
        "This page needs extension_aten: run "
        "`pip install --no-build-isolation ./extension_aten` in Opwright's source folder."
    )

logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
terminal = Terminal(TORCHINDUCTOR_VEC_ISA_OK="0")  # saves Inductor a search for vector instructions
torch.manual_seed(0)

# %% setup: Imports, a folder to build in, and helpers
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import ninja
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.cpp_extension import load_inline

os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # in case the environment is not activated
if "scratch" not in globals():  # keep what was built, if this block runs again
    scratch = tempfile.TemporaryDirectory()


def count_graphs(square: Callable[[Tensor], Tensor], sizes: list[int]) -> int:
    """Compile a function that squares, check it on each size, and count the graphs it needed."""
    graphs = []

    def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable:
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(square, backend=backend, dynamic=True, fullgraph=True)
    for size in sizes:
        x = torch.randn(size)
        assert_close(compiled(x), x * x)
    return len(graphs)


class Call(torch.nn.Module):
    """Wraps a function in a module, which is what torch.export takes."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


# %%
# The reference, and the bare library
# -----------------------------------
# To prove that no Python is involved, this page never imports the ``extension_aten`` package. It
# finds the library's file and loads that. The template has no GPU :term:`kernels <kernel>`, so all
# runs on the CPU.


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


package = importlib.util.find_spec("extension_aten")
torch.ops.load_library(Path(package.origin).with_name("libextension_aten.so"))
mymuladd = torch.ops.extension_aten.mymuladd.default
mysquare = torch.ops.extension_aten.mysquare.default

torch.manual_seed(0)
a, b = torch.randn(4, 3), torch.randn(3)
result, expected = mymuladd(a, b, 0.5), reference(a, b, 0.5)
print(f"largest difference from the reference: {(result - expected).abs().max():.1e}")
assert_close(result, expected)

# %% hidden
# One kernel for each dispatch key
# --------------------------------
# A call passes through the :term:`dispatch keys <dispatch key>` in a fixed order, and each rule is
# a kernel for one key. There is none for :term:`autocast`: like ``a * b + c``, the :term:`operator`
# simply promotes.
#
# .. native:: extension_aten/csrc/mymuladd.cpp registration
#
# The :term:`dispatcher` remembers where each kernel was registered. The figure shows its answer for
# both templates.

keys = {"FuncTorchBatched": "vmap", "Autograd": "gradients", "Meta": "shapes", "CPU": "numbers"}
fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("extension_cpp has only its CPU kernel in C++, and extension_aten has all four")
for row, name in enumerate(["extension_aten", "extension_cpp"]):
    table = torch._C._dispatch_dump(f"{name}::mymuladd")
    for column, (key, job) in enumerate(keys.items()):
        line = re.search(rf"^{key}(\[alias\])?: .*", table, re.MULTILINE)[0]
        native = ".cpp:" in line
        assert native == (name == "extension_aten" or key == "CPU")
        ax.barh(row, 0.92, 0.8, left=column - 0.46, color="#a6cee3" if native else "#fdd49e")
        label = f"{job}\n{'C++' if native else 'Python'}"
        ax.text(column, row, label, ha="center", va="center", fontsize=14)
    ax.text(-0.52, row, name, ha="right", va="center", fontsize=11)
for column, key in enumerate(keys):
    ax.text(column, 1.48, key, ha="center", fontsize=11)
ax.set(xlim=(-0.5, 3.5), ylim=(-0.45, 1.7))
ax.axis("off")
plt.show()

# %%
# Shapes: the Meta kernel
# -----------------------
# A Meta kernel does the job of a :term:`fake kernel`: it checks the inputs and returns an empty
# output. The CPU kernel starts by calling it, so the two agree on every error and every
# :term:`stride`.
#
# .. native:: extension_aten/csrc/mymuladd.cpp kernels
#
# While the compiler :term:`traces <tracing>`, a size is a :term:`SymInt`: a symbol that stands for
# any length. Read sizes with ``sym_sizes()``, and allocate with the ``_symint`` factories.
#
# .. native:: extension_aten/csrc/pointwise_meta.h empty
#
# .. native:: extension_aten/csrc/pointwise_meta.h broadcast
#
# A call on the :term:`meta device` runs the Meta kernel. Because that kernel keeps the sizes as
# symbols, one compiled :term:`graph` serves every size.

shape = mymuladd(a.to("meta"), b.to("meta"), 0.5).shape
print(f"shape on meta {tuple(shape)}, expected {tuple(reference(a, b, 0.5).shape)}")
assert shape == (4, 3)

sizes = [3, 8, 21, 100]
graphs = count_graphs(lambda x: mymuladd(x, x, 0.0), sizes)
print(f"sym_sizes(): {graphs} graph for {len(sizes)} sizes")
assert graphs == 1

# %%
# Two mistakes that eager mode hides
# ----------------------------------
# Here is one kernel, registered in two wrong ways. Both give the right numbers in
# :term:`eager mode`. If you edit this C++, restart Python before you run it, because one process
# cannot register a :term:`namespace` twice.

source = """
#include <ATen/ops/empty.h>
#include <torch/library.h>

at::Tensor square(const at::Tensor& input) {
  const at::Tensor x = input.contiguous();
  at::Tensor out = at::empty_symint(x.sym_sizes(), x.options());
  const float* from = x.const_data_ptr<float>();
  float* to = out.mutable_data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) to[i] = from[i] * from[i];
  return out;
}

at::Tensor square_meta(const at::Tensor& x) {
  return at::empty(x.sizes(), x.options());  // WRONG: sizes() turns symbols into numbers.
}

TORCH_LIBRARY(mistakes, m) {
  m.def("fixed_size(Tensor x) -> Tensor");
  m.impl("fixed_size", c10::DispatchKey::CPU, square);
  m.impl("fixed_size", c10::DispatchKey::Meta, square_meta);

  m.def("catch_all(Tensor x) -> Tensor");
  m.impl("catch_all", square);  // WRONG: no dispatch key.
}
"""
load_inline(
    "mistakes", source, is_python_module=False, no_implicit_headers=True,
    build_directory=scratch.name,
)  # fmt: skip
mistakes = torch.ops.mistakes
small = torch.tensor([1.0, 2.0, 3.0])
print(f"fixed_size {mistakes.fixed_size(small).tolist()}, expected {(small * small).tolist()}")
print(f"catch_all  {mistakes.catch_all(small).tolist()}, expected {(small * small).tolist()}")
assert_close(mistakes.fixed_size(a), a * a)
assert_close(mistakes.catch_all(a), a * a)

# %%
# The first mistake is ``sizes()``, which demands numbers, so the tracer pins each symbol to its
# present value. Nothing fails under ``torch.compile``: it just compiles again for every size.

graphs = count_graphs(lambda x: mistakes.fixed_size(x), sizes)  # WRONG: its Meta kernel pins sizes
print(f"sizes(): {graphs} graphs for {len(sizes)} sizes")
assert graphs == len(sizes)

# %%
# ``torch.export`` does complain, when you ask it for a :term:`dynamic shape`.

try:
    torch.export.export(Call(mistakes.fixed_size), (b,), dynamic_shapes=[(torch.export.Dim("n"),)])
except Exception as error:
    print(f"{type(error).__name__}: {str(error).partition('!')[0]}!")
    assert isinstance(error, RuntimeError) and "Constraints violated" in str(error)
else:
    raise AssertionError("sizes() no longer pins the size")

# %%
# The second mistake is a kernel with no key, which is a catch-all. It is registered as
# ``CompositeImplicitAutograd``, which promises that it only calls other PyTorch operators. So
# :term:`export` runs it on tensors that have no data, and fails.

try:
    torch.export.export(Call(mistakes.catch_all), (b,))
except RuntimeError as error:
    print(f"RuntimeError: {str(error).splitlines()[0].split('. ')[0]}")
    assert "data pointer" in str(error) or "data is not allocated" in str(error)
else:
    raise AssertionError("a catch-all kernel is no longer traced into")

# %%
# Name the key and read ``sym_sizes()``, as the template's ``mysquare`` does. Then export succeeds
# with a dynamic size, and the operator stays one node of the graph.

n = torch.export.Dim("n")
program = torch.export.export(Call(mysquare), (b,), dynamic_shapes=[(n,)]).run_decompositions()
targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
print("the graph calls", *targets)
assert targets == [mysquare]

# %%
# Gradients: the Autograd kernel
# ------------------------------
# ``torch::autograd::Function`` is the C++ twin of ``torch.autograd.Function``. Its forward must go
# back through the dispatcher. If it called the CPU kernel itself, so would every trace.
#
# .. native:: extension_aten/csrc/mymuladd.cpp autograd
#
# .. native:: extension_aten/csrc/dispatch.h needs_derivative

inputs = (a.double().requires_grad_(), b.double().requires_grad_(), 0.5)
first = torch.autograd.gradcheck(mymuladd, inputs)
second = torch.autograd.gradgradcheck(mymuladd, inputs)
print(f"first derivatives match finite differences: {first}; second derivatives: {second}")
assert first and second

# %%
# This design has one gap, so the next call fails. PyTorch refuses ``torch.func`` derivatives for a
# C++ :term:`autograd` function. It does say so, whereas with only a Python :term:`backward`,
# ``jvp`` gives :doc:`silent zeros </course/python/forward_mode>`.

try:
    torch.func.grad(lambda x: mymuladd(x, b, 0.5).sum())(a)
except RuntimeError as error:
    print(f"RuntimeError: {error}")
    assert "cannot use C++ torch::autograd::Function" in str(error)
else:
    raise AssertionError("torch.func now accepts a C++ autograd function")

# %%
# vmap: the batching rule
# -----------------------
# Every unary pointwise operator needs the same rule for :term:`vmap`, so write it once. A *boxed*
# kernel takes its arguments from a stack, and so fits any signature.
#
# .. native:: extension_aten/csrc/batching.h unary
#
# Each further operator then costs one line. The same header has the rule for ``mymuladd``, which
# also lines up shapes for :term:`broadcasting`.
#
# .. native:: extension_aten/csrc/mysquare.cpp batching
#
# A private switch turns off vmap's fallback loop, so that only a real rule can pass.

torch.manual_seed(0)
batch = torch.randn(2, 4, 3)
torch._C._functorch._set_vmap_fallback_enabled(False)
for dim in range(batch.dim()):
    result = torch.vmap(torch.vmap(mysquare, 1, 1), dim, dim)(batch)
    print(f"mysquare over dim {dim}: largest error {(result - batch * batch).abs().max():.1e}")
    assert_close(result, batch * batch)
result = torch.vmap(mymuladd, (1, None, None), 1)(batch, b, 0.5)
torch._C._functorch._set_vmap_fallback_enabled(True)
print(f"mymuladd over dim 1: largest error {(result - reference(batch, b, 0.5)).abs().max():.1e}")
assert_close(result, reference(batch, b, 0.5))

# %%
# A program with no Python
# ------------------------
# First compile a model ahead of time with :term:`AOTInductor`, as in
# :doc:`/course/ship/export_and_aotinductor`. For this section, open a terminal in an empty folder.

terminal.write(
    "compile_model.py",
    """
import torch
from torch import Tensor

from extension_aten import ops


class Model(torch.nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.mysquare(ops.mymuladd(a, b, 0.5))


# These only shorten the build of so small a model. Leave them out of your own.
quick = {"aot_inductor.compile_wrapper_opt_level": "O0", "aot_inductor.precompile_headers": False}

n, example = torch.export.Dim("n"), (torch.randn(8), torch.randn(8))
program = torch.export.export(Model(), example, dynamic_shapes=[(n,), (n,)])
torch._inductor.aoti_compile_and_package(program, package_path="model.pt2", inductor_configs=quick)
""",
)
terminal.run("python compile_model.py")

# %%
# The template's program calls the operator and its backward, and then runs such a package.
#
# .. native:: extension_aten/app/mymuladd.cpp program
#
# Mind the last line of the link step. Without it, a linker that drops unused libraries drops this
# one, and the program stops with "Could not find schema for extension_aten::mymuladd".
#
# .. native:: extension_aten/app/CMakeLists.txt link
#
# The first command finds the program's source, which is in the template's ``app`` folder.

output = terminal.run(
    """
APP=$(python -c "import opwright; print(opwright.template_path('aten') / 'app')")
cmake -S "$APP" -B build -G Ninja -DPython_EXECUTABLE="$(command -v python)" > build.log
cmake --build build >> build.log
build/mymuladd model.pt2
"""
)

# %% hidden
# The program's inputs are ``a = [1, 2, 3]`` and ``b = [4, 5, 6]``. The reference agrees with it.

u, v = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([4.0, 5.0, 6.0])
expected = [reference(u, v, 0.5), v, reference(u, v, 0.5).square()]
print("expected:", ", then ".join(str(values.tolist()) for values in expected))
printed = [torch.tensor([float(word) for word in line.split()[1:]]) for line in output.splitlines()]
assert_close(printed, expected)

# %% finished
# The price: one torch release
# ----------------------------
# :term:`ATen's <ATen>` C++ interface changes between releases. Under another torch the library
# would fail on an undefined symbol, or load and misbehave. So the build stamps it, and the package
# looks first.
#
# .. native:: extension_aten/src/extension_aten/_library.py version
#
# The finished operator
# ---------------------
# The operator and all its rules are in :source:`extension_aten/csrc/mymuladd.cpp`. This block loads
# nothing but the library, and gets a result, a gradient, a batched call and a compiled call from
# it. In a Python program of your own, prefer ``from extension_aten import ops``, which loads the
# same library after it has checked the release.

import importlib.util
from pathlib import Path

import torch

package = importlib.util.find_spec("extension_aten")  # finds the package without importing it
torch.ops.load_library(Path(package.origin).with_name("libextension_aten.so"))
mymuladd = torch.ops.extension_aten.mymuladd.default

x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
y = torch.tensor([4.0, 5.0, 6.0])

eager = mymuladd(x, y, 0.5)
batched = torch.vmap(mymuladd, in_dims=(0, 0, None))(x, y, 0.5)
compiled = torch.compile(lambda x, y: mymuladd(x, y, 0.5), backend="aot_eager", fullgraph=True)
results = {"eager": eager, "vmap": batched, "compiled": compiled(x, y)}
for name, result in results.items():
    print(f"{name:8} {result.tolist()}, expected {(x * y + 0.5).tolist()}")

eager.sum().backward()
print(f"gradient {x.grad.tolist()}, expected {y.tolist()}")

# %% hidden
for result in results.values():
    assert_close(result, reference(x, y, 0.5))
assert_close(x.grad, y)
assert "extension_aten" not in sys.modules

# %% hidden
# Which design to choose
# ----------------------
# .. list-table::
#    :header-rows: 1
#    :stub-columns: 1
#
#    * -
#      - ``extension_cpp``
#      - ``extension_aten``
#    * - Rules
#      - In Python, so the package must be imported
#      - In C++, so the library alone is enough
#    * - Build time
#      - Short, with small headers
#      - Long, with ATen's and autograd's headers
#    * - After editing a rule
#      - Restart Python
#      - Compile its file again
#    * - One binary serves
#      - Many torch releases
#      - One torch release
#    * - Debugging
#      - pdb for rules, gdb for kernels
#      - gdb for everything
#    * - ``torch.func.grad``
#      - Works
#      - Raises an error
#    * - Choose it when
#      - You publish a wheel
#      - You pin torch, or have no Python
#
# Rules in C++ also make a call cheaper. These timings are of one call on one element, where only
# the overhead shows. ``timing.compare`` lets the rivals take turns, and gives no figure if the
# machine was too busy for a steady one.

from functools import partial

from opwright import timing

rivals = {
    "a * b + c": reference,
    "extension_cpp": extension_cpp.ops.mymuladd,
    "extension_aten": mymuladd,
}
for label, requires_grad in [("no gradient", False), ("with a gradient", True)]:
    tiny = torch.randn(1, requires_grad=requires_grad), torch.randn(1), 0.5
    timings = timing.compare({name: partial(f, *tiny) for name, f in rivals.items()})
    for name in ("extension_cpp", "extension_aten"):
        print(f"{label}: {timings.text(name, 'a * b + c')}")

# %%
# Running an AOTInductor package needs only an operator's kernels, not its rules. It is training,
# tracing and shape inference without the package that call for this design.
#
# What to read next
# -----------------
# :doc:`/course/cpp/factory_and_out` adds an operator with no tensor argument. To start from
# this template, run ``opwright new my_ops --template aten``.
