from typing import Any

import torch

from opwright.emulator import emulate, far_end
from opwright.exercises.judging import Wrong, expect, passes, reads_all_of, trying


def check(file: Any) -> str:
    x = torch.rand(1000)
    with trying("1,000 values") as launches, emulate():
        expect("total", file.total(x), x.sum())
        reads_all_of(x, launches)
    with trying("only the last program") as launches, emulate(), far_end():
        file.total(x)
    if not 0 < launches[0].loads.bytes < x.nbytes:
        raise Wrong("The total is right, but each program should load only its own block.")
    checks = ["reference", "sizes", "kernel_fault"]
    return passes(checks, file.total, (x,), torch.sum, emulate=True, purpose="inference")
