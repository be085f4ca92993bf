"""Virtual environments for the matrix, and running commands in them."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from scripts.sources import ROOT

FOLDER = Path(os.environ.get("MATRIX_DIR") or ROOT / "_build" / "matrix").resolve()
UV = (sys.executable, "-m", "uv")

# For each torch, the Python that it is tested on and the requirement that installs it.
TORCHES = {
    "2.11": ("3.12", "torch==2.11.*"),
    "2.13-cpu": ("3.11", "torch==2.13.0+cpu"),
    "2.16": ("3.13", "torch==2.16.*"),
}
TOOLS = ("setuptools>=77", "hatchling>=1.27", "cmake", "ninja", "numpy", "pytest", "pytest-xdist")
CPU_ADVICE = (
    "pip found no CPU-only torch 2.13. Set PIP_EXTRA_INDEX_URL to the index that PyTorch's "
    "installation guide gives for CPU builds."
)


class Failed(Exception):
    pass


def run(
    *command: str | Path, cwd: Path | None = None, fails: bool = False, **variables: str
) -> str:
    """Run a command and return its output. If it ends the wrong way, print that and raise."""
    words = list(map(str, command))
    print(f"$ {shlex.join(words)}", flush=True)
    # Nothing may leak in from the environment that runs the matrix, or from the make that did.
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "MAKELEVEL")
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    result = subprocess.run(
        words, cwd=cwd or FOLDER, env=environment | variables, capture_output=True, text=True
    )
    if (result.returncode != 0) != fails:
        print(result.stdout, result.stderr, sep="\n", flush=True)
        raise Failed(f"exit status {result.returncode} from: {shlex.join(words)}")
    return result.stdout + result.stderr if fails else result.stdout


def require(program: str, advice: str) -> None:
    if not shutil.which(program):
        raise Failed(f"this row needs {program} on PATH ({advice})")


def fresh(name: str) -> Path:
    """Return an empty folder to work in."""
    folder = FOLDER / "work" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def find_python(version: str) -> str:
    """Look in $PYTHON_3_12 (say), here, on PATH and in pyenv. Failing those, leave it to uv."""
    variable = f"PYTHON_{version.replace('.', '_')}"
    if named := os.environ.get(variable):
        if not _is_python(named, version):
            raise Failed(f"{variable}={named} is not a working Python {version}")
        return named
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [sys.executable, f"python{version}"]
    candidates += map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python")))
    return next((python for python in candidates if _is_python(python, version)), version)


def _is_python(python: str, version: str) -> bool:
    if shutil.which(python) is None:
        return False
    answer = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
    return answer.startswith(f"Python {version}.")


def bare(name: str, interpreter: str = sys.executable) -> Path:
    """Return the Python of a new environment that has only pip."""
    folder = FOLDER / "envs" / name
    run(*UV, "venv", "--clear", "--seed", "--python", interpreter, folder)
    return folder / "bin" / "python"


def with_torch(torch: str, name: str | None = None) -> Path:
    """Return the Python of an environment with this torch, the test tools and the audit."""
    version, requirement = TORCHES[torch]
    python = FOLDER / "envs" / (name or torch) / "bin" / "python"
    if not python.exists():
        bare(name or torch, find_python(version))
    install = (*UV, "pip", "install", "--python", python)
    if torch.endswith("cpu"):
        try:  # with pip, so that pip's settings say where CPU builds come from
            run(python, "-m", "pip", "install", "--no-compile", requirement)
            run(python, "-c", "import torch; assert torch.version.cuda is None")
        except Failed as error:
            raise Failed(CPU_ADVICE) from error
    run(*install, requirement, *TOOLS)
    run(*install, "--no-deps", "--reinstall", ROOT)
    return python


def like_this_one() -> Path:
    """Return the Python of a second environment, with this one's torch and requirements.txt."""
    python = FOLDER / "envs" / "machines" / "bin" / "python"
    if not python.exists():
        bare("machines")
    torch = f"torch=={metadata.version('torch')}"
    run(*UV, "pip", "install", "--python", python, torch, "-r", ROOT / "requirements.txt")
    return python
