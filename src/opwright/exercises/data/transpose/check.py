from typing import Any

import torch

from opwright.exercises.judging import Wrong, expect, trying, unwritten

BUDGET = 2 * 64 * 96 * 4 // 32


def check(kernels: Any) -> str:
    for rows, columns in [(45, 70), (33, 1), (1, 40), (64, 96)]:
        x, out = torch.randn(rows, columns), unwritten(columns, rows)
        with trying(f"a matrix of {rows} by {columns}") as launches:
            kernels.transpose[(-(-columns // 32), -(-rows // 32)), (32, 32)](x, out, rows, columns)
            expect("out", out, x.t())
    (launch,) = launches
    if (used := launch.loads.transactions + launch.stores.transactions) > BUDGET:
        raise Wrong(f"It takes {used:,} transactions, but the budget is {BUDGET:,}.\n\n{launch}")
    if any(line.transactions > line.least for line in launch.lines):
        raise Wrong(f"It meets the budget, but has a bank conflict.\n\n{launch}")
    return f"In the emulator it was right for four shapes, and took {used:,} transactions."
