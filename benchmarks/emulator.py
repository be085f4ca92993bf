"""Times the CUDA emulator, with all of its checks, beside PyTorch's own CPU kernels."""

import resource
import sys
import warnings
from functools import partial
from pathlib import Path

import torch

from opwright import emulator, timing

CASES = {"add": (2**20,), "matmul": (256, 256)}


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    warnings.simplefilter("ignore", emulator.StreamWarning)
    torch.set_num_threads(1)  # as the emulator has
    emulator.load("benchmark", Path(__file__).with_suffix(".cu"), is_python_module=False)
    before = peak_megabytes()
    for name, shape in CASES.items():
        a, b, out, expected = (torch.rand(shape) for _ in range(4))
        ours = partial(getattr(torch.ops.emulator_benchmark, name), a, b, out)
        theirs = partial(getattr(torch, name), a, b, out=expected)
        timings = timing.compare({"emulated": ours, "torch": theirs}, rounds=3)
        torch.testing.assert_close(out, expected, rtol=1e-4, atol=0)
        seconds = f" ({timings.seconds['emulated']:.2f} s)" if timings else ""
        print(f"{name} {shape}: {timings.text('emulated', 'torch')}{seconds}")
    print(f"peak memory grew by {peak_megabytes() - before:.0f} MB")


if __name__ == "__main__":
    main()
