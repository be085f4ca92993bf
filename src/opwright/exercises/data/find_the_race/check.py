from typing import Any

import torch

from opwright.exercises.judging import expect, shares_the_work, trying, unwritten


def check(kernels: Any) -> str:
    x, out = torch.randn(3, 128), unwritten(3, 128)
    with trying("3 blocks of 128 threads") as launches:
        kernels.running_total[3, 128](x, out)
        expect("out", out.flatten(), x.cumsum(1).flatten())
    shares_the_work(launches[0], most=3 * 32)
    shares_the_work(launches[0], most=3 * 230, space="shared")
    return "In the emulator it gave the right result, with no race."
