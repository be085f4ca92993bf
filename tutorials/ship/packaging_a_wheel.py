"""
One wheel for many torch releases
=================================

Build a wheel that keeps working when your users upgrade torch or Python, and prove it from its
symbols before you ship. On the way, cause the "undefined symbol" error that it avoids.

:You will build: A wheel that calls only the stable functions of torch and of Python, and a check
    that proves it.
:You need: torch, matplotlib, ninja, abi3audit, torch-abi-audit, opwright, extension_cpp,
    extension_aten, a C++ compiler
:Read first: :doc:`/course/cpp/first_cpp_operator`

A compiled library names the functions that it needs from torch, and the loader looks them up on
import. Torch's C++ functions change from release to release, so a library that calls them needs one
wheel for each torch, times one for each Python if it uses pybind11. Torch's :term:`stable ABI` is a
small set of C functions that stay.
"""

# %% hidden
import importlib.util

import torch
from torch.testing import assert_close

try:
    import abi3audit  # noqa: F401  (run as a command below)
    import matplotlib.pyplot as plt
    import ninja  # noqa: F401  (the build uses it)
    import torch_abi_audit

    import extension_cpp  # noqa: F401  (the finished check uses it)
    import opwright  # noqa: F401  (run as a command below)
except ModuleNotFoundError as error:
    folders = {"opwright": ".", "extension_cpp": "./extension_cpp"}
    what = folders.get(error.name, error.name.replace("_", "-"))
    raise SystemExit(
        f"This page needs {error.name}: run `pip install {what}` in Opwright's source folder."
    ) from error

aten = importlib.util.find_spec("extension_aten")  # only to compare with
if aten is None or aten.origin is None:
    raise SystemExit(
        "This page needs extension_aten: run "
        "`pip install --no-build-isolation ./extension_aten` in Opwright's source folder."
    )

torch.manual_seed(0)

# %% setup: Imports, a scratch folder, and helpers that run commands and the compiler
import atexit
import functools
import importlib
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
import torch_abi_audit
from torch import Tensor

if "scratch" not in globals():  # If this block runs again, the files stay.
    scratch = tempfile.TemporaryDirectory()
    atexit.register(scratch.cleanup)
work = Path(scratch.name).resolve()


def run(*command: str | Path, **variables: str) -> None:
    """Run a command in the scratch folder. If it fails, raise with what it printed."""
    environment = os.environ | variables
    result = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(result.stdout + result.stderr)


@functools.cache
def compile_library(name: str, source: str, *flags: str) -> Path:
    """Compile C++ against the installed torch, and return the path of the shared library."""
    folder = Path(tempfile.mkdtemp(dir=work))  # A process loads each path only once.
    cpp, library = folder / f"{name}.cpp", folder / f"{name}.so"
    cpp.write_text(source)
    home = Path(torch.__file__).parent
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-shared", "-fPIC"]
    link = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", "-o", library]
    run(*compiler, f"-I{home / 'include'}", *flags, cpp, *link)
    return library


# %%
# The reference
# -------------
# The wheel will hold the :term:`operator` of :doc:`/course/cpp/first_cpp_operator`, and this is its
# :term:`reference`.


def reference(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


# %%
# The mistake: one call to torch's C++ API
# ----------------------------------------
# It takes very little to tie a library to one torch. The next function is wrong for a wheel: it
# only checks an argument, but ``TORCH_CHECK`` calls into torch to raise the error.

# WRONG: TORCH_CHECK belongs to the C++ API, which changes between releases.
TIED = """
#include <c10/util/Exception.h>
extern "C" void check_size(long n) { TORCH_CHECK(n > 0, "expected a positive size, got ", n); }
"""

tied = compile_library("tied", TIED)
torch.ops.load_library(tied)  # Here it loads, so no test on this machine would complain.
print(tied.name, "loaded")

# %%
# A C++ symbol spells out the types of the function's arguments, so any change to them makes it
# another symbol. This page has only one torch, but it can build as if for another: torch's wheels
# once used an older ``std::string``, which a flag brings back.

OLD_STRINGS = "-D_GLIBCXX_USE_CXX11_ABI=0"

# %%
# Now you are the user who upgraded, and the wrong library fails to load.

if sys.platform == "linux":
    outdated = compile_library("outdated", TIED, OLD_STRINGS)
    try:
        torch.ops.load_library(outdated)  # WRONG: it was built for another torch.
    except OSError as error:
        message = str(error.__cause__ or error).replace(f"{outdated.parent}/", "")
        assert "undefined symbol" in message
        print(f"OSError: {message}")
    else:
        raise AssertionError("a library built for another C++ ABI loaded")
else:
    print("not run: only the C++ library of Linux has the older strings")

# %%
# The fix: name the oldest torch that you support
# -----------------------------------------------
# With ``TORCH_TARGET_VERSION`` defined, the unstable headers refuse to compile, and the stable ones
# hide whatever is newer than the target.

TARGET = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # one byte each for major and minor: 2.10

# %%
# The next block compiles the same wrong source with that flag. The user's import error becomes your
# compiler error.

try:
    compile_library("refused", TIED, TARGET)  # WRONG: the source includes an unstable header.
except RuntimeError as error:
    assert "TORCH_TARGET_VERSION" in str(error)
    first = next(line for line in str(error).splitlines() if "error:" in line)
    print("error:", first.split("error: ")[1])
else:
    raise AssertionError("an unstable header compiled for the stable ABI")

# %%
# Use ``torch/csrc/stable`` and ``torch/headeronly`` instead. No C++ type then crosses between your
# library and torch, so even the build with the wrong strings loads.

STABLE = """
#include <torch/headeronly/util/Exception.h>
extern "C" void check_size(long n) { STD_TORCH_CHECK(n > 0, "expected a positive size, got ", n); }
"""
stable = compile_library("stable", STABLE, TARGET, OLD_STRINGS)
torch.ops.load_library(stable)
print(stable.name, "loaded")

# %%
# Set up the build
# ----------------
# The ``cpp`` :term:`template` passes that flag to both compilers. ``py_limited_api`` leaves out
# ``libtorch_python``, which is tied to one Python. The CUDA :term:`kernels <kernel>` go in a
# library of their own, because CPU-only torch cannot load one that links to CUDA.
#
# .. native:: extension_cpp/setup.py extensions
#
# The second ``py_limited_api`` sets the tag in the wheel's name, which is what pip goes by.
#
# .. native:: extension_cpp/setup.py setup
#
# ``setup.py`` imports torch, so pip's isolated build must be told to install one. It takes the
# newest, which may not be yours. For a library on the C++ API that is the usual cause of the error
# above; here it does no harm.
#
# .. native:: extension_cpp/pyproject.toml build
#
# Build the wheel
# ---------------
# ``opwright new`` copies the template under your name. To be quick, this page asks for only one
# example, builds with the installed torch, and compiles for CUDA only if there is a GPU.

project = work / "my-ops"
if not project.exists():
    run(sys.executable, "-m", "opwright", "new", "my-ops", "--examples", "mymuladd")

pip = [sys.executable, "-m", "pip"]
offline = ["--no-build-isolation", "--no-deps", "--no-index"]
switches = {"DEBUG": "0"} if torch.cuda.is_available() else {"DEBUG": "0", "USE_CUDA": "0"}
run(*pip, "wheel", *offline, "--wheel-dir", "dist", project, **switches)

(wheel,) = work.glob("dist/*.whl")
with zipfile.ZipFile(wheel) as archive:
    files = {name: archive.read(name) for name in archive.namelist()}
print(wheel.name)
for name, content in files.items():
    if name.startswith("my_ops/") and not name.endswith(".py"):
        print(f"  {name:28} {len(content):>8,} bytes")

# %%
# ``cp311-abi3`` promises that Python and every later one. The name says nothing about torch: that
# is an ordinary requirement, with a lower bound and no upper one. Two things must be absent. A
# bundled copy of torch's libraries would bring a second :term:`dispatcher`, and a path of your
# machine would at best leak and at worst be searched for libraries.

(metadata,) = (text.decode() for name, text in files.items() if name.endswith("/METADATA"))
print(next(line for line in metadata.splitlines() if line.startswith("Requires-Dist: torch")))

bundled = [name for name in files if "libtorch" in name or "libc10" in name]
paths = [os.fsencode(folder) for folder in (work, Path(torch.__file__).parent)]
leaking = [name for name, content in files.items() if any(path in content for path in paths)]
print("copies of torch's libraries:", bundled)
print("files that hold a path of this machine:", leaking)
assert "-cp311-abi3-" in wheel.name
assert not bundled and not leaking

# %%
# Check the promise
# -----------------
# Nothing in the build checks the tag. Two tools read the symbols that a library imports:
# ``abi3audit`` for Python's stable ABI, and ``torch-abi-audit`` for torch's. The second also knows
# the release in which each stable function appeared.

run(sys.executable, "-m", "abi3audit", "--strict", wheel)  # This raises if the audit objects.
print("abi3audit passed")

run(*pip, "install", *offline, "--upgrade", "--target", "installed", wheel)
symbols = torch_abi_audit.inspect_extension(work / "installed/my_ops/_cpu.abi3.so").torch
print(f"only stable symbols of torch: {symbols.stable}, since {symbols.min_torch_version}")

# %% hidden
# This table compares the wheel with the mistake above, and with the ``aten`` template, which uses
# the C++ API on purpose.

libraries = {
    "this wheel": work / "installed/my_ops/_cpu.abi3.so",
    "one TORCH_CHECK": tied,
    "extension_aten": Path(aten.origin).with_name("libextension_aten.so"),
}
verdicts = {name: torch_abi_audit.inspect_extension(p).torch for name, p in libraries.items()}
print(f"{'symbols from torch':20}{'stable':>7}{'unstable':>10}")
for name, verdict in verdicts.items():
    print(f"{name:20}{verdict.stable_shim_count:7}{len(verdict.unstable_symbols):10}")

assert [verdict.stable for verdict in verdicts.values()] == [True, False, False]
assert verdicts["this wheel"].min_torch_version == "2.10.0"

# %% hidden
# A single unstable symbol is enough to lose the promise. The wheel's requirement is stricter than
# its symbols, since it names the oldest torch on which the whole package was tested.


def minor(version: str) -> int:
    return int(version.split(".")[1])


built, oldest = minor(torch.__version__), minor(verdicts["this wheel"].min_torch_version)
releases = range(oldest - 1, built + 2)

fig, ax = plt.subplots(figsize=(7, 3.2), layout="constrained")
fig.set_label("The stable wheel's symbols hold from its target on; the others' in one release only")
for row, verdict in enumerate(verdicts.values()):
    for release in releases:
        safe = release >= oldest if verdict.stable else release == built
        color = ("#1b9e77" if verdict.stable else "#e6862e") if safe else "#eeeeee"
        ax.barh(row, 0.92, 0.8, left=release - 0.46, color=color)
ax.set_yticks(range(len(verdicts)), verdicts, fontsize=13)
labels = [f"2.{release}" + "\nbuilt here" * (release == built) for release in releases[:-1]]
ax.set_xticks(releases, [*labels, "later"], fontsize=11)
ax.set_title("Torch releases that are sure to have the symbols", fontsize=13)
ax.invert_yaxis()
ax.tick_params(length=0)
ax.spines[:].set_visible(False)
plt.show()

# %%
# The template's CI workflow runs both audits on every wheel:
#
# .. native:: extension_cpp/.github/workflows/ci.yml audit
#
# Test what you ship
# ------------------
# Test the installed wheel, not the source folder: a file left out of the wheel shows only there.
# Importing the package imports torch first, which brings in the libraries that the wheel lacks.
#
# .. native:: extension_cpp/src/extension_cpp/_native.py load

sys.path.insert(0, str(work / "installed"))
my_ops = importlib.import_module("my_ops")
assert Path(my_ops.__file__).is_relative_to(work / "installed")

device = my_ops.kernel_device()
a, b = (torch.randn(5, 67, device=device, requires_grad=True) for _ in range(2))
result, expected = my_ops.ops.mymuladd(a, b, 0.5), reference(a, b, 0.5)
grads, expected_grads = (torch.autograd.grad(t.sum(), (a, b)) for t in (result, expected))
print(f"On {device}: first element {result[0, 0]:.4f}, expected {expected[0, 0]:.4f}")
print(f"its gradient {grads[0][0, 0]:.4f}, expected {expected_grads[0][0, 0]:.4f}")
print(f"The wheel's CUDA kernel is {my_ops.cuda_status()}.")
assert_close(result, expected)
assert_close(grads, expected_grads)

# %% finished
# The finished check
# ------------------
# For your own project, these commands build the wheel and install it:
#
# .. code-block:: bash
#
#    opwright new my-ops
#    pip wheel --no-deps --wheel-dir dist ./my-ops
#    pip install dist/my_ops-*.whl
#
# Then run this script before you ship. It checks the libraries of an installed package, and calls
# an operator from it. As written it checks ``extension_cpp``, so put your package's name in the
# import.

import subprocess
import sys
from pathlib import Path
from types import ModuleType

import torch
import torch_abi_audit

import extension_cpp as package


def problems_in(module: ModuleType) -> list[str]:
    """Return what ties the package's libraries to one torch, one Python or this machine."""
    found = sorted(Path(module.__file__).parent.rglob("*.so"))
    problems = [] if found else ["the package holds no library"]
    abi3 = [sys.executable, "-m", "abi3audit", "--strict", "--assume-minimum-abi3", "3.11"]
    for library in found:
        if library.name.startswith(("libtorch", "libc10")):
            problems.append(f"{library.name} is a copy of one of torch's libraries")
        if not torch_abi_audit.inspect_extension(library).torch.stable:
            problems.append(f"{library.name} needs unstable symbols of torch")
        if subprocess.run([*abi3, library], capture_output=True).returncode != 0:
            problems.append(f"{library.name} does not pass abi3audit")
        if bytes(Path(torch.__file__).parent) in library.read_bytes():
            problems.append(f"{library.name} holds the path of this machine's torch")
    return problems


print("problems:", problems_in(package) or "none")

twos = torch.full((3,), 2.0, device=package.kernel_device())
answer = package.ops.mymuladd(twos, twos, 0.5)
print(f"mymuladd {answer.tolist()}, expected {(twos * twos + 0.5).tolist()}")

# %% hidden
assert_close(answer, reference(twos, twos, 0.5))
assert not problems_in(my_ops)

stand_in = ModuleType("tied")  # a package that holds the mistake
stand_in.__file__ = str(tied)
assert "tied.so needs unstable symbols of torch" in problems_in(stand_in)

# %%
# Limits
# ------
# - Symbols show that a library loads, not that it works. This page ran one torch. The package's
#   Python half depends on torch too, so run the tests with the same wheel on the oldest and the
#   newest release that you claim. The template's workflow does, and :doc:`/docs/machines` lists the
#   releases on which we did.
# - "Builds on" is another claim than "runs on". Newer headers add wrappers that work on old
#   releases, but that the old headers lack.
# - The stable ABI covers kernels and their registration. :term:`Rules <rule>` for shapes,
#   :term:`autograd` and :term:`vmap` stay in Python; :doc:`/course/cpp/everything_in_cpp` shows the
#   other choice.
# - A CUDA library also needs the major version of CUDA that built it, and a GPU that
#   ``TORCH_CUDA_ARCH_LIST`` covers. Ship one wheel for each major version.
# - The wheel needs a C and C++ runtime at least as new as this machine's, and PyPI refuses a plain
#   ``linux`` tag. The project's ``python make_wheel.py`` makes and tests a wheel with a tag that
#   PyPI accepts. This page does not run it; see :doc:`/docs/wheels`.
#
# Next, :doc:`/course/ship/train_a_transformer` puts an operator to work in a real model.
