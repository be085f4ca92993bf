from typing import Any

import torch

from opwright.exercises.judging import Wrong, expect, trying, unwritten


def check(kernels: Any) -> str:
    for n in [256, 1, 700, 1024]:
        x, sums = torch.randn(n), unwritten(blocks := -(-n // 256))
        with trying(f"n = {n}") as launches:
            kernels.block_sum[blocks, 256](x, sums, n)
            expect("sums", sums, torch.stack([part.sum() for part in x.split(256)]))
    (launch,) = launches
    loads = [line for line in launch.lines if (line.space, line.kind) == ("global", "load")]
    if sum(line.requests for line in loads) > 1024 // 32:
        raise Wrong(
            f"The sums are right, but a thread loads more than its own element.\n\n{launch}"
        )
    if launch.stores.accesses > blocks:
        raise Wrong(f"The sums are right, but each is stored more than once.\n\n{launch}")
    return "In the emulator it gave the right sums at four sizes, with no fault."
