"""Builds two libraries: _cpu, and _cuda where it can. They are apart so that one wheel also
imports under CPU-only torch. USE_CUDA, DEBUG and TORCH_CUDA_ARCH_LIST are in the README."""

import json
import os
import sys
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

import toolchain  # noqa: E402

toolchain.check_torch()
toolchain.find_ninja()
COMPILER = toolchain.find_compiler()
CUDA = toolchain.find_cuda()
DEBUG = bool(toolchain.flag("DEBUG"))
if isinstance(CUDA, toolchain.Cuda):
    os.environ["CUDA_HOME"] = str(CUDA.home)
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(CUDA.architectures)

# Imported late, because it reads CUDA_HOME at import.
import torch  # noqa: E402
from torch.utils import cpp_extension  # noqa: E402


# [extensions]
def libraries() -> list[Extension]:
    # Use only what the stable ABI had in torch 2.10: the result loads in every later release.
    stable = ["-DTORCH_TARGET_VERSION=0x020a000000000000"]
    host = [
        *(["-O0", "-g"] if DEBUG else ["-O3", "-g0"]),
        "-fvisibility=hidden",
        "-ffp-contract=off",  # the same bits with every instruction set
        "-fno-math-errno",
        "-Wno-psabi",  # see csrc/cpu/convert.h
    ]
    if not DEBUG:  # keep this machine's paths out of error messages, and so out of the wheel
        host += [f"-ffile-prefix-map={path}/=" for path in (ROOT, Path(torch.__file__).parent)]

    cpu = cpp_extension.CppExtension(
        "extension_cpp._cpu",
        sources("cpu/*.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"cxx": stable + host},
        py_limited_api=True,
    )
    if not isinstance(CUDA, toolchain.Cuda):
        return [cpu]
    device = ["-DUSE_CUDA", *(["-O0", "-g", "-G"] if DEBUG else ["-O3"])]
    cuda = cpp_extension.CUDAExtension(
        "extension_cpp._cuda",
        sources("cuda/*.cu"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"nvcc": stable + device + [f'-Xcompiler="{f}"' for f in host]},
        py_limited_api=True,
    )
    return [cpu, cuda] if cuda.sources else [cpu]
    # [/extensions]


def sources(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in (ROOT / "csrc").glob(pattern))


class Build(cpp_extension.BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        # pip would compile in a new temporary folder each time. In a lasting one, ninja
        # recompiles only what has changed.
        self.build_temp = str(ROOT / "build" / f"torch-{torch.__version__}" / extension.name)
        # Python's own link flags may point into the folder where it is installed.
        for name in ("linker_so", "linker_so_cxx"):
            linker = getattr(self.compiler, name, [])
            linker[:] = [word for word in linker if not word.startswith("-Wl,-rpath")]
        super().build_extension(extension)

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("extension_cpp._cpu")).parent
        info = {"torch": torch.__version__, "compiler": COMPILER, "debug": DEBUG}
        if isinstance(CUDA, toolchain.Cuda) and len(self.extensions) > 1:
            info |= {"nvcc": CUDA.version, "architectures": CUDA.architectures}
        else:
            info["no_cuda"] = CUDA if isinstance(CUDA, str) else "there are no CUDA sources"
            print(f"extension_cpp: built without CUDA kernels, because {info['no_cuda']}")
            for stale in package.glob("_cuda.*"):
                stale.unlink()
        (package / "_build_info.json").write_text(json.dumps(info, indent=2) + "\n")


# [setup]
setup(
    ext_modules=libraries(),
    cmdclass={"build_ext": Build},
    # The libraries use no Python API, so one wheel serves Python 3.11 and every later one.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
# [/setup]
