from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("exercise::row_max", mutates_args=())
def row_max(x: Tensor) -> Tensor:
    if x.dim() != 2:
        raise ValueError("x must be a matrix")
    return x.amax(1)


@row_max.register_vmap
def _(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    return row_max(x), 0  # change this
