from typing import Any

import torch

from opwright.exercises.judging import Wrong, passes


def check(file: Any) -> str:
    calls = []

    @file.row_max.register_kernel("cpu")
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        if x.dim() != 2:
            raise Wrong(
                f"The rule calls row_max with the shape {list(x.shape)}, but it takes a matrix."
            )
        return x.amax(1)

    torch.vmap(file.row_max)(torch.randn(4, 5, 3))
    if len(calls) != 1:
        raise Wrong(f"A batch of 4 takes {len(calls)} calls of the operator, but should take one.")
    for shape in [(1, 5, 3), (4, 1, 3), (4, 5, 1)]:
        if (found := torch.vmap(file.row_max)(torch.randn(shape)).shape) != shape[:2]:
            raise Wrong(
                f"A batch of shape {list(shape)} gives {list(found)}, not {list(shape[:2])}."
            )
    return passes(["vmap"], file.row_max, (torch.randn(5, 3),), lambda x: x.amax(1))
