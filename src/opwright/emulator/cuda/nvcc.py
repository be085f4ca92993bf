"""Asks nvcc, where there is one, what the emulator cannot know.

One thing is whether a source keeps host code and device code apart: the emulator sees only the
calls that a launch makes, of the user's own functions. The other is what a kernel needs of a GPU.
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
from opwright.emulator.occupancy import Needs

# Other errors may come from this machine's toolkit, or from a flag that we do not pass on.
_MIXES_SIDES = re.compile(
    r"^(.+)\((\d+)\): error: (.*(?:__host__|__device__|__global__|in device code).*)", re.MULTILINE
)
_LANGUAGE = ["-std=c++20", "-w", "--expt-relaxed-constexpr", "--extended-lambda"]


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
    command = [nvcc, "-ptx", "-o", os.devnull, "-arch=compute_80", *_LANGUAGE, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not re.search(r"\(\d+\): error", report := result.stderr):
        result.check_returncode()
    return "\n".join("{}:{}: error: {}".format(*found) for found in _MIXES_SIDES.findall(report))


def needs(
    capability: int, arguments: Sequence[str], source: Path, instances: Sequence[str], state: object
) -> dict[str, Needs]:
    """For each kernel of a source, by its demangled name. `state` changes with any edit."""
    if not (nvcc := find()):
        raise BuildError("Only nvcc knows a kernel's registers, and it was not found.")

    def ask(answer: Path) -> None:
        # Taking its address has an instance of a template compiled.
        lines = [f"const void* opwright_{i} = (const void*){n};" for i, n in enumerate(instances)]
        (unit := answer.with_suffix(".cu")).write_text("\n".join(lines))
        command = [nvcc, "-cubin", "-o", os.devnull, f"-arch=sm_{capability}", "-Xptxas=-v"]
        command += [*_LANGUAGE, *arguments, "-include", str(source), str(unit)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            first = re.search(r".*(error|fatal).*|$", result.stderr)
            raise BuildError(f"nvcc cannot compile {source.name}. {first and first[0]}")
        answer.write_text(subprocess.check_output("c++filt", input=result.stderr, text=True))

    report = cache.get(cache.path_of("needs.txt", (nvcc, capability, arguments, state)), ask)
    found = {}
    for entry in report.read_text().split("Compiling entry function '")[1:]:
        patterns = ("registers", "bytes spill stores", "bytes smem")
        numbers = (re.search(rf"(\d+) {pattern}", entry) for pattern in patterns)
        found[entry.partition("' for ")[0]] = Needs(*(int(n[1]) if n else 0 for n in numbers))
    return found
