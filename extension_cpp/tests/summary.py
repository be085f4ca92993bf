# Support file: `opwright update` replaces it, unless you have edited it.
"""Ends pytest's report with where the CUDA kernels ran, and whether they are compiled."""

import hashlib
import re
from pathlib import Path

import torch

import extension_cpp

CSRC = Path(__file__).resolve().parents[1] / "csrc"


def cuda_operators():
    """Return, for each .cu file, the names of the operators that it registers."""
    # Parse the sources. The dispatcher cannot tell: a build without nvcc registers no CUDA kernel.
    found = {}
    for path in sorted(CSRC.rglob("*.cu")):
        code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", path.read_text("utf-8", "replace"))
        found[path] = set(re.findall(r'\.impl\(\s*"(?:\w+::)?([\w.]+)"', code))
    return found


def changed_since_build(device):
    """Return the files in csrc/ that changed since the "cpu" or "cuda" library was built."""
    if (built := extension_cpp.build_info().get("sources")) is None:
        return []  # an older setup.py built the library, and recorded no source hashes
    compiled = CSRC.glob("cpu/*.cpp" if device == "cpu" else "cuda/*.cu")
    names = {*built, *(path.relative_to(CSRC).as_posix() for path in compiled)}
    other = "cuda/" if device == "cpu" else "cpu/"

    def digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None

    ours = sorted(name for name in names if not name.startswith(other))
    return [f"csrc/{name}" for name in ours if digest(CSRC / name) != built.get(name)]


def _facts(reporter, kind):
    """Return the values that passing tests recorded in `user_properties` under the name `kind`."""
    passed = {report.nodeid for report in reporter.stats.get("passed", [])}
    # Read the teardown reports: only they include what fixtures recorded during teardown.
    reports = [report for report in reporter.stats.get("", []) if report.nodeid in passed]
    return {tuple(value) for r in reports for name, value in r.user_properties if name == kind}


def pytest_terminal_summary(terminalreporter):
    ran, info, states = _facts(terminalreporter, "ran"), extension_cpp.build_info(), []
    places, operators = {place for _, place in ran}, {name for name, _ in ran}
    if "cuda" in places:
        states.append(f"ran on a GPU ({torch.cuda.get_device_name()})")
    if "emulated" in places:
        states.append("ran on the CPU (emulated)")
    if "no_cuda" in info:
        states.append(f"not built, because {info['no_cuda']}")
    elif "sources" not in info:
        states.append("built from sources that setup.py did not record")
    elif changed := changed_since_build("cuda"):
        states.append(f"not built, because {', '.join(changed)} changed after the last install")
    else:
        states.append(f"compiled for {', '.join(info['architectures'])}")

    files = cuda_operators()
    # A .cu file that registers no operator is a helper, so it counts as run if any operator ran.
    missed = [p.name for p, names in files.items() if not (names or operators) & operators]
    # The workflow publishes only if this line says "none".
    terminalreporter.write_line(f"Not run by any test that passed: {', '.join(missed) or 'none'}")
    terminalreporter.write_line(f"CUDA kernels: {'; '.join(states)}")
