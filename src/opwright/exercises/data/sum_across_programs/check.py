from typing import Any

import torch

from opwright.emulator import emulate
from opwright.exercises.judging import expect, passes, reads_all_of, trying


def check(file: Any) -> str:
    x = torch.rand(1000)
    with trying("1,000 values") as launches, emulate():
        expect("total", file.total(x), x.sum())
        reads_all_of(x, launches)
    checks = ["reference", "sizes", "kernel_fault"]
    return passes(checks, file.total, (x,), torch.sum, emulate=True, purpose="inference")
