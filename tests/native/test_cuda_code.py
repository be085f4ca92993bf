"""What nvcc makes of the kernels. They are compiled here, and not run."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from scripts.sources import ROOT

CSRC = ROOT / "extension_cpp" / "csrc"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


@pytest.mark.parametrize("stem", ["mymuladd", "rms_norm"])
def test_16_byte_accesses_and_no_spills(stem, tmp_path):
    command = ["nvcc", "-cubin", "-arch=sm_90", "-O3", "-std=c++20", "--keep", "-Xptxas=-v"]
    command += [
        "--expt-relaxed-constexpr",
        "-DUSE_CUDA",
        "-DTORCH_TARGET_VERSION=0x020a000000000000",
    ]
    command += [
        f"-I{CSRC}",
        f"-I{Path(torch.__file__).parent / 'include'}",
        CSRC / f"cuda/{stem}.cu",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", result.stderr)
    assert set(usage) == {("0", "0")}

    # The mangled name holds the pack size: Li4E is a template argument of 4.
    kernels = (tmp_path / f"{stem}.ptx").read_text().split(".entry ")[1:]
    packed = [kernel for kernel in kernels if re.match(r"\w+Li[248]E", kernel)]
    assert len(packed) == {"mymuladd": 4, "rms_norm": 12}[stem]
    for kernel in packed:
        accesses = re.findall(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", kernel)
        sizes = [(kind, int(count or 1) * int(bits) // 8) for kind, count, bits in accesses]
        assert {("ld", 16), ("st", 16)} <= set(sizes), kernel[:200]
        # The elementwise tail has two loads and a store of one element.
        assert sum(size < 16 for _, size in sizes) <= (3 if stem == "mymuladd" else 0), kernel[:200]
