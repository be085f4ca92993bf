from typing import Any

import torch

from opwright.exercises.judging import expect, shares_the_work, trying, unwritten


def check(kernels: Any) -> str:
    for n, threads in [(10, 4), (256, 128), (257, 128), (2, 32), (1, 32), (1000, 256)]:
        x, out, blocks = torch.randn(n), unwritten(n - 1), -(-n // threads)
        with trying(f"n = {n}, and {blocks} blocks of {threads} threads") as launches:
            kernels.differences[blocks, threads](x, out, n)
            expect("out", out, x.diff())
    shares_the_work(launches[0], most=200)
    return "In the emulator it gave the right result at six sizes, with no fault."
