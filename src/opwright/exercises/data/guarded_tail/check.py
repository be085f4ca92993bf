from typing import Any

import torch

from opwright.exercises.judging import expect, trying, unwritten


def check(kernels: Any) -> str:
    for n, threads in [(10, 4), (256, 128), (257, 128), (1000, 256), (2, 32), (1, 32)]:
        x, out, blocks = torch.randn(n), unwritten(n - 1), -(-n // threads)
        with trying(f"n = {n}, and {blocks} blocks of {threads} threads"):
            kernels.differences[blocks, threads](x, out, n)
            expect("out", out, x.diff())
    return "In the emulator it gave the right result at six sizes, with no fault."
