from typing import Any

import torch

from opwright.exercises.judging import expect, shares_the_work, trying


def check(kernels: Any) -> str:
    for n, bins, blocks, threads in [(50, 8, 2, 32), (1000, 16, 3, 96), (3000, 700, 2, 128)]:
        for lowest, end in [(0, bins), (-3, bins + 3)]:
            values = torch.randint(lowest, end, (n,), dtype=torch.int32)
            counts = torch.zeros(bins, dtype=torch.int32)
            case = f"{n} values from {lowest} to {end - 1}, {bins} bins, {blocks} blocks"
            with trying(f"{case} of {threads} threads") as launches:
                kernels.histogram[blocks, threads](values, counts, n, bins)
                expect("counts", counts, (values[:, None] == torch.arange(bins)).sum(0))
    shares_the_work(launches[0], most=1500)
    return "In the emulator it gave the right counts for six inputs, with no fault."
