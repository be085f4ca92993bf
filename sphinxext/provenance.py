"""Says what ran a page, and shows where its GPU kernels were seen to run."""

import functools
import platform
import sys
from collections import defaultdict
from importlib import metadata
from typing import TYPE_CHECKING

import wrapt

from opwright import events
from opwright.emulator.news import Effort
from opwright.kernels import states
from scripts.sources import ROOT
from sphinxext.freshness import compiler_version

if TYPE_CHECKING:
    from opwright.kernels.watch import Watcher

_SEEN: dict[str, set[str]] = defaultdict(set)  # for "CUDA" and "Triton"


def watch_gpu_kernels() -> None:
    """Note each run of a CUDA or Triton kernel in this process, from now on.

    This imports nothing itself: a page has variables to set before Triton is imported.
    """

    @functools.cache
    def watcher() -> "Watcher":
        from opwright.kernels.watch import Run, Watcher

        events.listen(Run, lambda run: _SEEN[run.kernel.kind].update(run.states))
        return Watcher()

    events.listen(Effort, _note_emulated)
    when_imported = wrapt.when_imported
    when_imported("extension_cpp")(lambda _: watcher().dispatcher("extension_cpp", ("CUDA",)))
    when_imported("triton")(lambda _: watcher().triton())


def _note_emulated(effort: Effort) -> None:
    if effort.kind == "CUDA" and effort.launches:
        _SEEN["CUDA"].add(states.EMULATED)


def describe_tools() -> str:
    return (
        f"Run with torch {metadata.version('torch')}, Python {platform.python_version()} and "
        f"{compiler_version()}, on {platform.system()} {platform.machine()}."
    )


def describe_run() -> str:
    """A few sentences about this process in rST."""
    import torch

    sentences = [describe_tools(), f"CPU threads: {torch.get_num_threads()}."]
    if torch.cuda.is_initialized():
        sentences.append(f"GPU: {torch.cuda.get_device_name()}.")
    if package := sys.modules.get("extension_cpp"):
        built = states.of_cuda_build(package.build_info(), ROOT / "extension_cpp" / "csrc")
        build = states.describe(built, "**")
        sentences.append(f"The CUDA library of extension_cpp was {build}.")
        if "CUDA" not in _SEEN:
            sentences.append("This page used none of its CUDA kernels.")
    for kind, seen in sorted(_SEEN.items()):
        sentences.append(f"On this page, {kind} kernels {states.describe(seen, '**')}.")
    return " ".join(sentences)
