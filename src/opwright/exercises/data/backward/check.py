from typing import Any

import torch

from opwright.exercises.judging import passes


def check(file: Any) -> str:
    checks = ["backward", "backward_layouts", "backward_writes", "saved_tensors"]
    return passes(checks, file.log_add, (torch.randn(5, 3), torch.randn(5, 3)), torch.logaddexp)
