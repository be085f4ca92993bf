# Support file: `opwright update` replaces it, unless you have edited it.
"""Builds two libraries: _cpu and, if possible, _cuda. They are separate so that one wheel also
imports under CPU-only torch. USE_CUDA, DEBUG and TORCH_CUDA_ARCH_LIST are in the README."""

import contextlib
import gc
import json
import os
import shutil
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build"
sys.path.insert(0, str(ROOT))

import toolchain  # noqa: E402


# [extensions]
def libraries(with_cuda: bool, debug: bool) -> list[Extension]:
    from torch.utils.cpp_extension import CppExtension, CUDAExtension

    # Use only what the stable ABI had in torch 2.10: the result loads in every later release.
    stable = ["-DTORCH_TARGET_VERSION=0x020a000000000000"]
    host = [
        *(["-O0", "-g"] if debug else ["-O3", "-g0"]),
        "-fvisibility=hidden",
        "-ffp-contract=off",  # round a product before adding to it, as eager PyTorch does
        "-fno-math-errno",
        "-Wno-psabi",  # see csrc/cpu/convert.h
    ]
    if not debug:  # keep this machine's paths out of error messages, and so out of the wheel
        host += [f"-ffile-prefix-map={path}/=" for path in (ROOT, toolchain.torch_folder())]
    # g++ must inline a whole kernel (see csrc/cpu/simd.h), but skips functions that it has cloned.
    no_clones = [] if "clang" in toolchain.find_compiler() else ["-fno-ipa-cp", "-fno-ipa-sra"]

    cpu = CppExtension(
        "extension_cpp._cpu",
        sources("cpu/*.cpp") or [empty_source()],
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"cxx": stable + host + no_clones},
        py_limited_api=True,
    )
    if not with_cuda:
        return [cpu]
    device = ["-DUSE_CUDA", *(["-O0", "-g", "-G"] if debug else ["-O3"])]
    cuda = CUDAExtension(
        "extension_cpp._cuda",
        sources("cuda/*.cu"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"nvcc": stable + device + [f'-Xcompiler="{f}"' for f in host]},
        py_limited_api=True,
    )
    return [cpu, cuda]
    # [/extensions]


def sources(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in (ROOT / "csrc").glob(pattern))


def digests() -> dict[str, str]:
    """Hash each source file. The tests use the hashes to detect edits made since the build."""
    suffixes = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl")
    files = [p for p in (ROOT / "csrc").rglob("*") if p.suffix in suffixes and p.is_file()]
    return {str(p.relative_to(ROOT / "csrc")): sha256(p.read_bytes()).hexdigest() for p in files}


def empty_source() -> str:
    """Create an empty source file, so that a project with no operator yet still links."""
    BUILD.mkdir(exist_ok=True)
    (BUILD / "empty.cpp").touch()
    return "build/empty.cpp"


def build_command(info: dict[str, Any]) -> type:
    from torch.utils.cpp_extension import BuildExtension

    class Build(BuildExtension):
        def build_extension(self, extension: Extension) -> None:
            # pip would compile in a new temporary folder each time. In a permanent folder, ninja
            # recompiles only what has changed.
            self.build_temp = str(BUILD / f"torch-{info['torch']}" / extension.name)
            self.touch_replaced_sources(Path(f"{self.build_temp}.json"))
            # Drop Python's own -rpath flags, which may point into its installation folder.
            for name in ("linker_so", "linker_so_cxx"):
                linker = getattr(self.compiler, name, [])
                linker[:] = [word for word in linker if not word.startswith("-Wl,-rpath")]
            super().build_extension(extension)

        def touch_replaced_sources(self, record: Path) -> None:
            # ninja compares timestamps, so it would miss a file that was replaced by an older one.
            before = json.loads(record.read_text()) if record.exists() else {}
            for name, digest in info["sources"].items():
                if digest != before.get(name) and Path(self.build_temp).exists():
                    (ROOT / "csrc" / name).touch()
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(info["sources"]))

        def run(self) -> None:
            super().run()
            package = Path(self.get_ext_fullpath("extension_cpp._cpu")).parent
            if "no_cuda" in info:
                print(f"extension_cpp: built without CUDA kernels, because {info['no_cuda']}")
                for stale in package.glob("_cuda.*.so"):  # from an earlier editable install
                    stale.unlink()
            (package / "_build_info.json").write_text(json.dumps(info, indent=2) + "\n")

    return Build


def prepare() -> dict[str, Any]:
    """Check the tools, set the environment for torch's build helpers, and return the build info."""
    toolchain.check_system()
    info: dict[str, Any] = {
        "torch": toolchain.check_packages(),
        "compiler": toolchain.find_compiler(),
        "debug": bool(toolchain.flag("DEBUG")),
    }
    toolchain.find_ninja()
    cuda = toolchain.find_cuda() if sources("cuda/*.cu") else "there are no CUDA sources"
    if isinstance(cuda, str):
        return info | {"no_cuda": cuda}
    os.environ["CUDA_HOME"] = str(cuda.home)  # torch.utils.cpp_extension reads it at import
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(cuda.architectures)
    return info | {"nvcc": cuda.version, "architectures": cuda.architectures}


def compiling() -> bool:
    """pip runs this file several times. Only the run that compiles needs torch's slow import."""
    commands = ("bdist", "build", "develop", "editable_wheel", "install")
    return any(word.startswith(commands) for word in sys.argv[1:])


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


if compiling():
    info = prepare()
    with exclusive_build():
        info["sources"] = digests()
        # [setup]
        setup(
            ext_modules=libraries(with_cuda="nvcc" in info, debug=info["debug"]),
            cmdclass={"build_ext": build_command(info)},
            # The libraries use no Python API, so one wheel serves Python 3.11 and every later one.
            options={"bdist_wheel": {"py_limited_api": "cp311"}},
        )
        # [/setup]
    gc.freeze()  # saves half a second of garbage-collecting torch's objects at exit
else:
    if "dist_info" in sys.argv:  # an install will follow: fail before pip downloads anything
        toolchain.check_system()
        toolchain.check_packages()
    setup()
