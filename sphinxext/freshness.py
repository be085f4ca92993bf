"""Decides when a page must run again: when anything that it can have used has changed."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from scripts.prepare import compiler
from scripts.sources import ROOT, TEMPLATES, digest

# A script that contains the word on the left depends on the folders on the right.
_USES = {
    **{template: [template] for template in TEMPLATES},
    "import opwright": ["src/opwright"],
    "from opwright": ["src/opwright"],
    "# %% finished": ["src/opwright/auditing", "src/opwright/emulator"],  # see audits.py
    "template_path": list(TEMPLATES),
    "opwright new": list(TEMPLATES),
    "from benchmarks": ["benchmarks", "src/opwright", *TEMPLATES],
}
_SETTINGS = ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "ATEN_CPU_CAPABILITY")


@functools.cache
def compiler_version() -> str:
    return subprocess.check_output([*compiler(), "--version"], text=True).partition("\n")[0]


@functools.cache
def _environment() -> str:
    packages = sorted(
        {info.name for folder in sys.path for info in Path(folder).glob("*.dist-info")}
    )
    gpus = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    settings = [os.environ.get(name) for name in _SETTINGS]
    site = ["conf.py", *(f"sphinxext/{p.name}" for p in sorted(ROOT.glob("sphinxext/*.py")))]
    footer = ["kernels", "events.py", "internals.py"]  # what every page's footer comes from
    site += [f"src/opwright/{name}" for name in footer]
    return digest(site, sys.version, packages, compiler_version(), gpus, settings)


def fingerprint(script: Path) -> str:
    text = script.read_text()
    folders = sorted({folder for word, used in _USES.items() if word in text for folder in used})
    return fingerprint_of(folders, text)


def fingerprint_of(folders: list[str], *facts: object) -> str:
    return digest(folders, *facts, _environment())
