"""Asks nvcc, where there is one, whether a source keeps host code and device code apart.

The emulator sees only the calls that a launch makes, and only those of the user's own functions.
"""

import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opwright.emulator.cuda import cache, functions
from opwright.emulator.cuda.rewrite import UsersCode
from opwright.emulator.faults import BuildError

# Other errors may come from this machine's toolkit, or from a flag that we do not pass on.
_MIXES_SIDES = re.compile(
    r"^(.+)\((\d+)\): error: (.*(?:__host__|__device__|__global__|in device code).*)", re.MULTILINE
)


def find() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=home and os.path.join(home, "bin"))


def check(nvcc: str, arguments: Sequence[str], source: Path, text: str) -> str:
    """Raise a BuildError if nvcc objects. If it cannot judge, return why not.

    nvcc takes longer than the whole build. So once it has accepted a source, it is asked again only
    if a declaration in the preprocessed `text` has gained or lost a name or an operator.
    """

    def ask(verdict: Path) -> None:
        if objections := _objections(nvcc, [*arguments, str(source)]):
            raise BuildError(f"nvcc refuses the source.\n{objections}")
        verdict.touch()

    try:
        cache.get(cache.path_of("accepted", (nvcc, _vocabulary(text))), ask)
    except subprocess.CalledProcessError as error:
        return str(error.stderr.strip().partition("\n")[0] or error)
    return ""


def _vocabulary(text: str) -> object:
    code = UsersCode(text)
    try:
        starts = [0, *(each.first for each in functions.declarations(code)), len(code)]
    except SyntaxError:
        return text
    words = [re.sub(r"^[\d.]+", lambda n: re.sub(r"\d+", "0", n[0]), t.text) for t in code.tokens]
    return [sorted(set(words[first:end])) for first, end in itertools.pairwise(starts)]


def _objections(nvcc: str, arguments: Sequence[str]) -> str:
    """Raise a CalledProcessError if nvcc cannot judge, as with a full disk or a missing header."""
    command = [nvcc, "-ptx", "-o", os.devnull, "-std=c++20", "-arch=compute_80", "-w"]
    command += ["--expt-relaxed-constexpr", "--extended-lambda", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not re.search(r"\(\d+\): error", report := result.stderr):
        result.check_returncode()
    return "\n".join("{}:{}: error: {}".format(*found) for found in _MIXES_SIDES.findall(report))
