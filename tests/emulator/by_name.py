"""Runs the kernels of a file that includes kernels/by_name.cuh: emulated, and on a GPU."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from opwright import emulator

KERNELS = Path(__file__).parent / "kernels"
PLACES = ["forward", "reverse", pytest.param("cuda", marks=pytest.mark.gpu)]


def load(source, place):
    device, loader = ("cuda", cpp_extension) if place == "cuda" else ("cpu", emulator)
    name = f"{source.stem}_{device}"
    flags = ["-DUSE_CUDA", f"-DNAMESPACE={name}", f"-I{KERNELS}"]
    loader.load(name, [str(source)], extra_cuda_cflags=flags, is_python_module=False)

    def launch(kernel, x, size, blocks=1, threads=32, shared=0):
        """Return the `size` floats of `out`. The kernel gets the bytes of `x`."""
        x = x.to(device, copy=True).flatten().view(torch.float32)
        out = torch.zeros(size, device=device)
        on_cpu = emulator.emulate(reverse=place == "reverse")
        with on_cpu if device == "cpu" else contextlib.nullcontext():
            getattr(torch.ops, name).run(kernel, x, out, blocks, 1, threads, shared)
        return out.cpu()

    return launch


def compile_with_nvcc(source, folder):
    """As far as machine code, since only ptxas reads inline PTX."""
    command = ["nvcc", "-cubin", "-std=c++20", "-arch=sm_89", "-DUSE_CUDA", "-w", f"-I{KERNELS}"]
    command += ["--expt-relaxed-constexpr"]  # as torch's own build passes it
    command += [f"-I{Path(torch.__file__).parent / 'include'}", "-o", folder / "out"]
    result = subprocess.run([*command, source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
