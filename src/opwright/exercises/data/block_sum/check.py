from typing import Any

import torch

from opwright.exercises.judging import Wrong, expect, shares_the_work, trying, unwritten


def check(kernels: Any) -> str:
    for n in [256, 1, 700, 1024]:
        x, sums = torch.randn(n), unwritten(blocks := -(-n // 256))
        with trying(f"n = {n}") as launches:
            kernels.block_sum[blocks, 256](x, sums, n)
            expect("sums", sums, torch.stack([part.sum() for part in x.split(256)]))
    (launch,) = launches
    if launch.stores.accesses > blocks:
        raise Wrong(f"The sums are right, but each is stored more than once.\n\n{launch}")
    shares_the_work(launch, most=1024 // 32 + blocks)
    shares_the_work(launch, most=128 * blocks, space="shared")
    return "In the emulator it gave the right sums at four sizes, with no fault."
