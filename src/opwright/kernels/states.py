"""The words for what happened to a kernel. Every report takes them from here, so all agree."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

ON_THE_CPU = "ran on the CPU"
EMULATED = f"{ON_THE_CPU} (emulated)"
INTERPRETED = f"{ON_THE_CPU} (interpreted)"
ON_A_GPU = "ran on a GPU"
COMPILED = "compiled"
NOT_BUILT = "not built"
ORDER = (ON_A_GPU, ON_THE_CPU, COMPILED, NOT_BUILT)


def on_gpu(name: str) -> str:
    return f"{ON_A_GPU} ({name})"


def compiled_for(target: str) -> str:
    return f"{COMPILED} for {target}"


def not_built(reason: str) -> str:
    return f"{NOT_BUILT}, because {reason}"


def of_cuda_build(info: Mapping[str, Any], csrc: Path | None) -> set[str]:
    """The states that a build recorded, in the `build_info()` of the C++ template.

    The kernels count as compiled only if the sources in `csrc` are those that the build recorded.
    """
    if "no_cuda" in info:
        return {not_built(info["no_cuda"])}
    if csrc is None or "sources" not in info:
        return set()
    built = info["sources"]
    for name in sorted({*built, *(f"cuda/{path.name}" for path in csrc.glob("cuda/*.cu"))}):
        path = csrc / name
        now = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        if now != built.get(name) and not name.startswith("cpu/"):
            return {not_built(f"csrc/{name} changed after the last install")}
    return set(map(compiled_for, info["architectures"]))


def describe(states: Iterable[str], emphasis: str = "") -> str:
    """Join states into one phrase, with `emphasis` on either side of each one's name."""
    phrases, states = [], sorted(set(states))
    for name in ORDER:
        details = [state.removeprefix(name) for state in states if state.startswith(name)]
        if name == COMPILED and details:
            details = [" for " + ", ".join(detail.removeprefix(" for ") for detail in details)]
        phrases += [f"{emphasis}{name}{emphasis}{detail}" for detail in details]
    return "; ".join(phrases) or "not run"
