"""Asks nvcc, where there is one, whether a source keeps host code and device code apart.

The emulator sees only the calls that a launch makes, and only those of the user's own functions.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

# Other errors may come from this machine's toolkit, or from a flag that we do not pass on.
_MIXES_SIDES = re.compile(
    r"^(.+)\((\d+)\): error: (.*(?:__host__|__device__|__global__|in device code).*)", re.MULTILINE
)


def find() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=home and os.path.join(home, "bin"))


def objections(nvcc: str, arguments: Sequence[str]) -> str:
    """Raise a CalledProcessError if nvcc cannot judge, as with a full disk or a missing header."""
    command = [nvcc, "-ptx", "-o", os.devnull, "-std=c++20", "-arch=compute_80", "-w"]
    command += ["--expt-relaxed-constexpr", "--extended-lambda", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not re.search(r"\(\d+\): error", report := result.stderr):
        result.check_returncode()
    return "\n".join("{}:{}: error: {}".format(*found) for found in _MIXES_SIDES.findall(report))
