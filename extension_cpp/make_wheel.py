# Support file: `opwright update` replaces it, unless you have edited it.
"""Build a wheel for PyPI, test it, and put it in dist/. Any other arguments go to pytest."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib.metadata import distributions
from pathlib import Path

from toolchain import DEFAULT_ARCHITECTURES

ROOT = Path(__file__).resolve().parent
# auditwheel copies the shared libraries that ours need into the wheel. Exclude those listed here:
# they come with torch or the GPU driver, and a second copy in the process would clash.
PROVIDED = "torch c10 gomp cuda cublas cudnn cufft cufile curand cusolver cusparse nccl nv"
TEST = """
import sys, pytest
status = pytest.main(sys.argv[1:])
import extension_cpp as tested
if not tested.__file__.startswith(sys.prefix):
    sys.exit(f"The tests imported {tested.__file__}, which is not the wheel's.")
print(f"Tested {tested.__file__}. Its CUDA kernels are {tested.cuda_status()}.")
sys.exit(status)
"""


def run(step: str, *arguments: str | Path, python: str = sys.executable, cwd: Path = ROOT) -> None:
    print(f"== {step}", flush=True)
    if subprocess.run([python, *arguments], cwd=cwd).returncode != 0:
        sys.exit(f"error: {step} failed, so no wheel was added to dist/.")


_, pytest_arguments = argparse.ArgumentParser(description=__doc__).parse_known_args()
if sys.platform != "linux":
    sys.exit("error: this script makes Linux wheels. Elsewhere, run `pip wheel --no-deps .`.")
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
tools = ("pip", "setuptools", "auditwheel", "twine", "pytest", "numpy")
missing = [name for name in tools if not importlib.util.find_spec(name)]
if missing := missing + ([] if shutil.which("patchelf") else ["patchelf"]):
    sys.exit(f"error: some tools are missing. Run `pip install {' '.join(missing)}`.")
if not os.environ.get("TORCH_CUDA_ARCH_LIST"):  # the wheel is for more GPUs than this machine's
    os.environ["TORCH_CUDA_ARCH_LIST"] = " ".join(DEFAULT_ARCHITECTURES)

with tempfile.TemporaryDirectory() as scratch:
    work, offline = Path(scratch).resolve(), ("--no-deps", "--no-index")
    run("Building", "-m", "pip", "wheel", *offline, "--no-build-isolation", "-w", work, ROOT)
    excluded = [f"--exclude=lib{name}*" for name in PROVIDED.split()]
    run("Repairing", "-m", "auditwheel", "repair", *excluded, *work.glob("*.whl"), cwd=work)
    (wheel,) = work.glob("wheelhouse/*.whl")
    run("Checking the metadata", "-m", "twine", "check", "--strict", wheel)
    (package,) = distributions(path=[str(wheel)])
    if "+" in package.version or any("@" in line for line in package.requires or ()):
        sys.exit("error: PyPI refuses a + in the version, and a URL as a dependency. Remove it.")

    venv.create(work / "env", symlinks=True)
    python = str(work / "env/bin/python")
    os.environ.pop("PYTHONPATH", None)
    run("Installing", "-m", "pip", "--python", python, "install", *offline, wheel)
    # The new environment borrows this one's packages, such as torch, but not the project's sources.
    borrowed = [path for path in sys.path if Path(path).resolve() not in (ROOT, ROOT / "src")]
    next(work.glob("env/lib/*/site-packages")).joinpath("lent.pth").write_text("\n".join(borrowed))
    for path in (*ROOT.glob("tests"), *ROOT.glob("csrc")):  # the emulator reads csrc/
        shutil.copytree(path, work / path.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", work)
    run("Testing", "-c", TEST, *pytest_arguments, python=python, cwd=work)

    (ROOT / "dist").mkdir(exist_ok=True)
    Path(shutil.copy(wheel, ROOT / f"dist/.{wheel.stem}")).replace(ROOT / "dist" / wheel.name)
    print(f"Wrote dist/{wheel.name}")
