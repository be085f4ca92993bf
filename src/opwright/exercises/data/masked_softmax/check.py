from typing import Any

import torch

from opwright.emulator import emulate
from opwright.exercises.judging import expect, passes, reads_all_of, trying


def reference(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
    return torch.where(keep, x.masked_fill(~keep, -torch.inf).softmax(1), 0)


def check(file: Any) -> str:
    x, keep = torch.randn(5, 11), torch.rand(5, 11) < 0.7
    cases = {
        "rows of 11 values, all of them kept": (x, torch.ones_like(keep)),
        "rows of which only a part is kept": (x, keep),
        "values near 200": (x + 200, keep),
        "large values at the places that are not kept": (x + 1000 * ~keep, keep),
        "values near -1e20": (x - 1e20, keep),
        "rows that keep nothing": (x, torch.zeros_like(keep)),
    }
    for case, arguments in cases.items():
        with trying(case) as launches, emulate():
            expect("out", file.masked_softmax(*arguments), reference(*arguments))
            reads_all_of(keep, launches)
    checks = ["reference", "sizes", "edge_cases", "kernel_fault"]
    return passes(
        checks, file.masked_softmax, (x, keep), reference, emulate=True, purpose="inference"
    )
