# Support file: `opwright update` replaces it, unless you have edited it.
"""Finds the compilers for setup.py, and says what to do when one is missing or incompatible."""

import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

OLDEST = {"torch": "2.11", "setuptools": "77"}
# Used if there is no GPU: Turing to Hopper, and PTX that the driver compiles for newer GPUs.
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "9.0+PTX")


@dataclass(frozen=True)
class Cuda:
    home: Path
    version: str
    architectures: list[str]


def stop(message: str) -> NoReturn:
    raise SystemExit(f"error: cannot build extension_cpp: {message}")


def flag(name: str) -> bool | None:
    """Read a switch from the environment. None means that it is not set."""
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "off", "false", "no", "1", "on", "true", "yes"):
        stop(f"{name} must be 0 or 1, but is {os.environ[name]!r}.")
    return value in ("1", "on", "true", "yes") if value else None


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        stop("torch is not installed. Install it first, or leave out --no-build-isolation.")
    return Path(spec.origin).parent


def torch_versions() -> tuple[str, str | None]:
    """Return `torch.__version__` and `torch.version.cuda`, without importing torch (slow)."""
    names = runpy.run_path(str(torch_folder() / "version.py"))
    return names["__version__"], names["cuda"]


def check_packages() -> str:
    """Check what pip does not check under --no-build-isolation, and return torch's version."""
    torch, _ = torch_versions()
    installed = {"torch": torch}
    if "build_ext" not in sys.argv:  # compiling in place needs nothing recent of setuptools
        installed["setuptools"] = importlib.import_module("setuptools").__version__
    for name, found in installed.items():
        if _release(found) < _release(OLDEST[name]):
            stop(
                f"it needs {name} {OLDEST[name]} or later, but found {found}. "
                f'Run `pip install "{name}>={OLDEST[name]}"`.'
            )
    return torch


def check_system() -> None:
    if sys.platform == "win32":
        stop("Windows is not supported. Build it in WSL, the Windows Subsystem for Linux.")
    if sys.platform == "darwin":  # Python may target two CPU architectures; torch has only one
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")


def find_compiler() -> str:
    """Return the C++ compiler's version line."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        stop(f"no C++ compiler: {command[0]!r} was not found. Install g++, or set CXX.")
    return _output(*command, "--version").partition("\n")[0]


def find_ninja() -> None:
    """Put pip's ninja on PATH, for an environment that is not activated."""
    if shutil.which("ninja"):
        return
    try:
        import ninja
    except ModuleNotFoundError:
        stop("ninja is not installed. Run `pip install ninja`.")
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])


def find_cuda() -> Cuda | str:
    """Return the CUDA toolkit to build with, or the reason for building without one."""
    torch, torch_cuda = torch_versions()

    def absent(reason: str, remedy: str) -> str:
        if flag("USE_CUDA"):
            stop(f"USE_CUDA=1, but {reason}. {remedy}, or set USE_CUDA=0.")
        return reason

    if flag("USE_CUDA") is False:
        return "USE_CUDA=0 was set"
    if torch_cuda is None:
        return absent(f"torch {torch} has no CUDA support", "Install a CUDA build")
    home = _cuda_home()
    if home is None:
        return absent("nvcc was not found", "Install the CUDA toolkit and put nvcc on PATH")

    nvcc = str(home / "bin" / "nvcc")
    release = re.search(r"release (\d+\.\d+)", _output(nvcc, "--version"))
    if release is None:
        stop(f"{nvcc} --version names no release. Repair the toolkit, or set USE_CUDA=0.")
    if release[1].split(".")[0] != torch_cuda.split(".")[0]:
        return absent(
            f"nvcc is CUDA {release[1]}, but torch {torch} was built with CUDA {torch_cuda}",
            "Set CUDA_HOME to a matching toolkit, install a matching torch and pass "
            "--no-build-isolation to pip",
        )
    return Cuda(home, release[1], _architectures(nvcc, release[1]))


def _cuda_home() -> Path | None:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            if not Path(home, "bin", "nvcc").is_file():
                stop(f"{variable}={home} has no bin/nvcc. Correct or unset it, or set USE_CUDA=0.")
            return Path(home)
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    # nvcc may be a wrapper script, far from its toolkit. A dry run prints the true root.
    top = re.search(r"^#\$ TOP=(.+)$", _output(nvcc, "--dryrun", "-E", "-x", "cu", "-"), re.M)
    if top and Path(top[1], "bin", "nvcc").is_file():
        return Path(top[1]).resolve()
    return Path(nvcc).resolve().parents[1]


def _architectures(nvcc: str, release: str) -> list[str]:
    """TORCH_CUDA_ARCH_LIST if it is set; otherwise this machine's GPUs; otherwise the default."""
    codes = sorted(map(int, re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))))
    known = [f"{code // 10}.{code % 10}" for code in codes]
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if wanted in ([], ["native"]):
        import torch

        # A GPU whose driver is too old for this torch is counted, but querying it raises.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = map(torch.cuda.get_device_capability, range(count))
        wanted = [f"{major}.{minor}" for major, minor in sorted(set(gpus))]
        if not set(wanted) <= set(known):  # a GPU too new for nvcc can run the defaults' PTX
            wanted = sorted({*DEFAULT_ARCHITECTURES, *set(wanted).intersection(known)})
    for entry in wanted:
        number = re.fullmatch(r"(\d+\.\d)[af]?(\+PTX)?", entry)
        if number is None or number[1] not in known:
            stop(
                f"nvcc {release} cannot compile for architecture {entry!r}. "
                f"Set TORCH_CUDA_ARCH_LIST to some of: {' '.join(known)}."
            )
    return wanted or list(DEFAULT_ARCHITECTURES)


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def _output(*command: str) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return result.stdout + result.stderr
