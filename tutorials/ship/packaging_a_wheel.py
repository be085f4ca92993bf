"""
One wheel for many torch releases
=================================

Build a wheel that PyPI accepts, and that keeps working when your users upgrade torch or Python. On
the way, cause the "undefined symbol" error that it avoids.

:You will build: A tested ``manylinux`` wheel that calls only the stable functions of torch and of
    Python, and the checks that prove it.
:You need: torch, setuptools>=77, ninja, auditwheel, patchelf, twine, abi3audit, torch-abi-audit,
    pytest, matplotlib, opwright, a C++ compiler
:Read first: :doc:`/course/cpp/first_cpp_operator`

A compiled library names the functions that it needs from torch, and the loader looks them up on
import. Torch's C++ functions change from release to release, so a library that calls them needs one
wheel for each torch, times one for each Python if it uses pybind11. Torch's :term:`stable ABI` is a
small set of C functions that stay. The commands on this page are for Linux.
"""

# %% hidden
import os
import zipfile
from importlib import metadata

try:
    import matplotlib.pyplot as plt
    import torch_abi_audit

    from opwright.terminal import Terminal
except ModuleNotFoundError as error:
    raise SystemExit(
        f"This page needs {error.name}: run `pip install . matplotlib torch-abi-audit` in "
        "Opwright's source folder."
    ) from error

terminal = Terminal(DEBUG="0")

# %%
# The mistake: one call to torch's C++ API
# ----------------------------------------
# It takes very little to tie a library to one torch. This function only checks an argument, but
# ``TORCH_CHECK`` calls into torch to raise the error.

terminal.write(
    "check.cpp",
    """
#include <c10/util/Exception.h>

extern "C" void check_size(long n) {
  // WRONG: TORCH_CHECK belongs to the C++ API, which changes between releases.
  TORCH_CHECK(n > 0, "expected a positive size, got ", n);
}
""",
)

# %%
# A C++ symbol spells out the types of a function's arguments, so any change to them makes it
# another symbol. You have only one torch, but you can build as if for another: torch's wheels once
# used an older ``std::string``, which a flag brings back. This script builds the file in that way,
# and then loads it, as a user who has upgraded would.

terminal.write(
    "upgrade.sh",
    r"""
set -e
TORCH=$(python -c "import torch; print(*torch.__path__)")
c++ -std=c++20 -shared -fPIC -D_GLIBCXX_USE_CXX11_ABI=0 "$@" check.cpp -o check.so \
    -I"$TORCH/include" -L"$TORCH/lib" -lc10 -ltorch_cpu
python -c "import ctypes, torch; ctypes.CDLL('./check.so'); print('check.so loaded')"
""",
)
output = terminal.run("sh upgrade.sh", fails=True)
assert "undefined symbol" in output

# %%
# The fix: name the oldest torch that you support
# -----------------------------------------------
# With ``TORCH_TARGET_VERSION`` defined, the unstable headers refuse to compile, and the stable ones
# hide whatever is newer than the target. The value has one byte each for the major and the minor
# version, so this one means 2.10. The user's import error becomes your compiler error.

output = terminal.run(
    "sh upgrade.sh -DTORCH_TARGET_VERSION=0x020a000000000000", fails=True, keep="error: .*TARGET.*"
)
assert "TORCH_TARGET_VERSION" in output

# %%
# Use ``torch/csrc/stable`` and ``torch/headeronly`` instead. No C++ type then crosses between your
# library and torch, so even the build with the wrong strings loads.

terminal.write(
    "check.cpp",
    """
#include <torch/headeronly/util/Exception.h>

extern "C" void check_size(long n) {
  STD_TORCH_CHECK(n > 0, "expected a positive size, got ", n);
}
""",
)
output = terminal.run("sh upgrade.sh -DTORCH_TARGET_VERSION=0x020a000000000000")
assert "check.so loaded" in output

# %%
# Set up the build
# ----------------
# A project from ``opwright new`` has all that follows already. It passes that flag to both
# compilers. ``py_limited_api`` leaves out ``libtorch_python``, which is tied to one Python. The
# CUDA :term:`kernels <kernel>` go in a library of their own, because CPU-only torch cannot load one
# that links to CUDA.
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
# Make a project with an example in it. If you have ``my-ops`` from an earlier page, or a project of
# your own, go to its folder instead.

terminal.run(
    """
opwright new my-ops --examples scatter_add
cd my-ops
""",
    keep=r"^Wrote.*\.",
)

# %%
# Test what you ship
# ------------------
# ``pip wheel`` would give a wheel with the tag ``linux_x86_64``. PyPI refuses that, because it does
# not say on which systems the wheel runs. The project's ``make_wheel.py`` builds the wheel and has
# ``auditwheel`` choose a ``manylinux`` tag, which does say. It then installs the wheel in a
# temporary environment and runs the tests there, since a file left out of a wheel shows nowhere
# else.
#
# This wheel is for practice. To be quick, the command leaves out the CUDA kernels and their tests.

output = terminal.run(
    'USE_CUDA=0 python make_wheel.py -m "not emulated"',
    keep=r"^== .*|\d+ passed|^Wrote.*",
)
assert " passed" in output

# %% hidden
# These are the files in the wheel, apart from Python's. There is no copy of torch's libraries,
# which would bring a second :term:`dispatcher`. ``cp311-abi3`` in the name promises Python 3.11 and
# every later one. The name says nothing about torch: that is an ordinary requirement, with a lower
# bound and no upper one.

(wheel,) = terminal.folder.glob("dist/*.whl")
with zipfile.ZipFile(wheel) as archive:
    files = {name: archive.read(name) for name in archive.namelist()}
    library = archive.extract("my_ops/_cpu.abi3.so", terminal.folder / "unpacked")
print(wheel.name)
for name, content in files.items():
    if name.startswith("my_ops/") and not name.endswith((".py", "/")):
        print(f"  {name:28} {len(content):>8,} bytes")
(fields,) = (text.decode() for name, text in files.items() if name.endswith("/METADATA"))
print(next(line for line in fields.splitlines() if line.startswith("Requires-Dist: torch")))

paths = [terminal.folder, metadata.distribution("torch").locate_file("torch")]
assert "-cp311-abi3-manylinux" in wheel.name
assert not any("libtorch" in name or "libc10" in name for name in files)
assert not any(os.fsencode(path) in content for path in paths for content in files.values())

# %%
# Check the promise
# -----------------
# Nothing in the build checks that the wheel keeps to the stable functions. Two tools read the
# symbols that a library imports: ``abi3audit`` for Python's, and ``torch-abi-audit`` for torch's.
# The first prints nothing if all is well. The project's CI workflow runs both on every wheel.

output = terminal.run(
    """
abi3audit --strict dist/*.whl
python -m zipfile --extract dist/*.whl unpacked
torch-abi-audit --check torch unpacked/my_ops
"""
)
assert "UNSTABLE" not in output

# %% hidden
# A single unstable symbol would be enough to lose the promise. The wheel's requirement is stricter
# than its symbols, since it names the oldest torch on which the whole package was tested.

symbols = torch_abi_audit.inspect_extension(library).torch
assert symbols.stable and symbols.min_torch_version == "2.10.0"
built, oldest = (int(v.split(".")[1]) for v in (metadata.version("torch"), "2.10"))
releases = range(oldest - 1, built + 2)

fig, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
fig.set_label("The stable wheel's symbols hold from its target on; the other's in one release only")
for release in releases:
    for row, (safe, color) in enumerate([(release >= oldest, "C2"), (release == built, "C1")]):
        ax.barh(row, 0.92, 0.8, left=release - 0.46, color=color if safe else "#eeeeee")
ax.set_yticks(range(2), ["this wheel", "one TORCH_CHECK"], fontsize=13)
labels = [f"2.{release}" + "\nbuilt here" * (release == built) for release in releases[:-1]]
ax.set_xticks(releases, [*labels, "later"], fontsize=11)
ax.set_title("Torch releases that are sure to have the symbols", fontsize=13)
ax.invert_yaxis()
ax.tick_params(length=0)
ax.spines[:].set_visible(False)
plt.show()

# %%
# Limits
# ------
# - Symbols show that a library loads, not that it works. This page ran one torch. The package's
#   Python half depends on torch too, so run the tests with the same wheel on the oldest and the
#   newest release that you claim. The project's workflow does, and :doc:`/docs/machines` lists the
#   releases on which we did.
# - "Builds on" is another claim than "runs on". Newer headers add wrappers that work on old
#   releases, but that the old headers lack.
# - The stable ABI covers kernels and their registration. :term:`Rules <rule>` for shapes,
#   :term:`autograd` and :term:`vmap` stay in Python; :doc:`/course/cpp/everything_in_cpp` shows the
#   other choice.
# - A CUDA library also needs the major version of CUDA that built it, and a GPU that
#   ``TORCH_CUDA_ARCH_LIST`` covers. Ship one wheel for each major version.
# - The tag names this machine's version of the C runtime, or one near it. To serve older systems,
#   build on one.
#
# Ready for PyPI
# --------------
# The first command makes twine's checks, and uploads nothing. The second moves the practice wheel
# out of the way, because it has no CUDA kernels and must not be published.

output = terminal.run(
    """
twine check --strict dist/*.whl
mv dist build/practice
"""
)
assert "PASSED" in output

# %%
# For a release, set your name and version in ``pyproject.toml``, and run ``python make_wheel.py``.
# If you have CUDA kernels, put ``USE_CUDA=1`` before it, so that a missing ``nvcc`` is an error.
# Then ``twine upload dist/*.whl`` publishes the wheel, or :doc:`the workflow </docs/wheels>` does
# when you push a tag.
#
# What to read next
# -----------------
# :doc:`/course/ship/train_a_transformer` puts several operators to work in a real model.
