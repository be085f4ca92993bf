from typing import Any

import torch

from opwright.exercises.judging import passes


def check(file: Any) -> str:
    checks = ["fake", "dynamic_shapes"]
    return passes(checks, file.running_total, (torch.randn(5, 3),), lambda x: x.cumsum(0))
