from typing import Any

import torch

from opwright.exercises.judging import Wrong, passes


def check(file: Any) -> str:
    checks = ["fake", "dynamic_shapes"]
    passed = passes(checks, file.running_total, (torch.randn(5, 3),), lambda x: x.cumsum(0))
    result = file.running_total(x := torch.empty(3, 5, device="meta").t())
    if not result.is_meta:
        raise Wrong(f"For a tensor on the meta device, the result is on {result.device}.")
    if result.untyped_storage() is x.untyped_storage():
        raise Wrong("For a column-major input, the fake kernel returns a view, and no new tensor.")
    return passed
