from typing import Any

import torch

from opwright.exercises.judging import passes


def check(file: Any) -> str:
    sample = torch.randn(5, 3), torch.tensor([2.0]), torch.randn(5, 3)
    return passes(["mutation"], file.update_mean, sample, None)
