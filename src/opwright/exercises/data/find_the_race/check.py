from typing import Any

import torch

from opwright.exercises.judging import Wrong, expect, trying, unwritten


def check(kernels: Any) -> str:
    x, out = torch.randn(3, 128), unwritten(3, 128)
    with trying("3 blocks of 128 threads") as launches:
        kernels.running_total[3, 128](x, out)
        expect("out", out.flatten(), x.cumsum(1).flatten())
    if (requests := sum(line.requests for line in launches[0].lines) // 3) > 200:
        raise Wrong(
            f"The race is gone, but a block now runs {requests} loads and stores, where about 100 "
            "will do. Keep the seven steps in which all threads take part."
        )
    return "In the emulator it gave the right result, with no race."
