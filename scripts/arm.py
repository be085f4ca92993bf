"""Linux on Arm, on an x86-64 machine: a cross compiler, and an Arm Python that runs under qemu."""

import os
import shutil
from pathlib import Path

from scripts.environments import FOLDER, TORCHES, UV, Failed, require, run

COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
PYTHON = "3.12"
# torch reads these as it loads, and crashes on the host's. They describe one Neoverse N1 core.
CPUINFO = """processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""
MIDR = "0x00000000414fd0c1\n"


def emulated_python() -> list[str | Path]:
    """Return the command that starts an Arm Python with torch and pytest."""
    require(COMPILER, "apt install g++-aarch64-linux-gnu")
    require(QEMU, "apt install qemu-user")
    require("micromamba", "it fetches a Python for Arm from conda-forge")
    prefix = FOLDER / "envs" / "arm"
    if not (prefix / "bin" / "python").exists():
        options = ["--override-channels", "-c", "conda-forge", "--platform", "linux-aarch64"]
        run("micromamba", "create", "-y", "--no-pyc", "-p", prefix, *options, f"python={PYTHON}")
    options = ["--python-platform", "aarch64-manylinux_2_28", "--python-version", PYTHON]
    options += ["--target", str(prefix / "lib" / f"python{PYTHON}" / "site-packages")]
    run(*UV, "pip", "install", *options, TORCHES["2.16"][1], "numpy", "pytest", "setuptools>=77")
    return [QEMU, "-cpu", "neoverse-n1", "-L", _system_root(), prefix / "bin" / "python"]


def _system_root() -> Path:
    """The folder in which qemu looks for a file before it takes the host's."""
    root = FOLDER / "envs" / "arm-root"
    shutil.rmtree(root, ignore_errors=True)
    files = {
        "proc/cpuinfo": "".join(map(CPUINFO.format, range(os.cpu_count() or 1))),
        "sys/devices/system/cpu/cpu0/regs/identification/midr_el1": MIDR,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    libc = Path(run(COMPILER, "-print-file-name=libc.so.6").strip())
    if not libc.is_absolute():
        raise Failed(f"{COMPILER} has no C library. Run `apt install libc6-dev-arm64-cross`.")
    (root / "lib").symlink_to(libc.resolve().parent)
    return root
