# Support file: `opwright update` replaces it, unless you have edited it.
"""Compile every .cpp file under csrc/ into one shared library, against the installed torch.

The library is not a Python module. It links no part of Python, so a C++ program can use it too.
"""

import contextlib
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import setuptools

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = "2.11"
HOW_TO_BUILD = f"""In the environment where you will use it, run:
    pip install "torch>={OLDEST_TORCH}" "setuptools>=77" ninja
    pip install --no-build-isolation ."""


def check_tools() -> None:
    """Stop with one message that says what to do, unless the build has all that it needs."""
    if sys.platform == "win32":
        sys.exit(
            "extension_aten does not build on Windows. Use WSL, the Windows Subsystem for Linux."
        )
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        sys.exit(
            "extension_aten must be built against your own torch, and this build cannot see one: "
            f"either build isolation hides it, or it is not installed.\n{HOW_TO_BUILD}"
        )
    for module, oldest in ((torch, OLDEST_TORCH), (setuptools, "77.0")):
        if release(module.__version__) < release(oldest):
            sys.exit(
                f"extension_aten needs {module.__name__} {oldest} or later, "
                f"but found {module.__version__}.\n{HOW_TO_BUILD}"
            )
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if shutil.which(compiler) is None:
        sys.exit(
            f"extension_aten needs a C++ compiler, but {compiler!r} was not found. Install one "
            "(on Debian or Ubuntu: apt install g++), or set CXX to the one that you have."
        )


def release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def build_options() -> dict:
    """Return the arguments of `setup` that describe the library."""
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    # torch looks for ninja on PATH, which lacks pip's ninja unless the environment is activated.
    with contextlib.suppress(ImportError):
        import ninja

        os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", os.defpath)])

    sources = sorted(path.relative_to(ROOT) for path in ROOT.glob("csrc/**/*.cpp"))

    class BuildLibrary(BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            # pip's folder for object files is temporary, so each reinstall would compile them all.
            python = f"{sys.version_info.major}.{sys.version_info.minor}"
            self.build_temp = str(ROOT / "build" / f"torch{torch.__version__}-python{python}")
            # Always link. setuptools would not notice an edited header or a deleted source.
            self.force = True

        def build_extensions(self) -> None:
            for built in Path(self.build_temp).rglob("*.o"):
                if built.relative_to(self.build_temp).with_suffix(".cpp") not in sources:
                    built.unlink()
            # Drop any -rpath to Python's own folder. That path must not end up in a wheel.
            for name in ("linker_so", "linker_so_cxx"):
                flags = getattr(self.compiler, name, [])
                flags[:] = [flag for flag in flags if not flag.startswith("-Wl,-rpath")]
                # On macOS Python links a bundle, which a program cannot link against.
                flags[:] = ["-dynamiclib" if flag == "-bundle" else flag for flag in flags]
            super().build_extensions()

        def get_ext_filename(self, name: str) -> str:
            return os.path.join(*name.split(".")) + ".so"

    own_name = "-Wl,-soname,libextension_aten.so"
    if sys.platform == "darwin":
        own_name = "-Wl,-install_name,@rpath/libextension_aten.so"
        # Python may target two CPU architectures; torch has only one.
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

    debug = os.environ.get("DEBUG") == "1"
    library = CppExtension(
        "extension_aten.libextension_aten",
        [source.as_posix() for source in sources],
        include_dirs=[str(ROOT / "csrc" / "compat")],
        define_macros=[
            ("AT_PER_OPERATOR_HEADERS", None),  # or ATen's headers declare every operator
            ("EXTENSION_ATEN_TORCH_VERSION", f'"{torch.__version__}"'),
        ],
        extra_compile_args=[
            *(["-O0", "-g"] if debug else ["-O2", "-g0"]),
            "-ftree-vectorize",
            "-ffp-contract=off",  # round a * b before adding c, as eager PyTorch does
            "-fno-trapping-math",  # lets float16 conversions vectorise, and changes no result
            "-fvisibility=hidden",
            "-Wno-attributes",  # this and the next: false alarms in torch's headers
            "-Wno-maybe-uninitialized",
            "-Wno-unknown-warning-option",  # Clang lacks the one above
            # Error messages quote __FILE__: keep this machine's folders out of them.
            f"-fmacro-prefix-map={ROOT}=extension_aten",
            f"-fmacro-prefix-map={Path(torch.__file__).parent}=torch",
        ],
        extra_link_args=[own_name],
        py_limited_api=True,  # leaves libtorch_python out
    )
    return {
        "ext_modules": [library],
        "cmdclass": {"build_ext": BuildLibrary},
        "options": {"bdist_wheel": {"py_limited_api": "cp311"}},
    }


@contextlib.contextmanager
def exclusive_build() -> Iterator[None]:
    """Allow one build at a time: builds share staging folders, and package all that is in them."""
    from filelock import FileLock  # which torch depends on

    (ROOT / "build").mkdir(exist_ok=True)
    # `develop` takes no lock: it runs this file again in a nested build, which would deadlock.
    with contextlib.nullcontext() if "develop" in sys.argv else FileLock(ROOT / "build/lock"):
        # Clear the staging folders. They may hold a deleted module, or a killed build's leftovers.
        for pattern in ("lib", "lib.*", "bdist.*"):
            for staging in ROOT.glob(f"build/{pattern}"):
                shutil.rmtree(staging)
        yield


if sys.argv[-1] == "egg_info" or "sdist" in sys.argv:
    setuptools.setup()  # Listing and packing the sources needs neither torch nor a compiler.
else:
    check_tools()
    with exclusive_build():
        setuptools.setup(**build_options())
