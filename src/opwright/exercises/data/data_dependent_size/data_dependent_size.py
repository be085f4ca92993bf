import torch
from torch import Tensor


@torch.library.custom_op("exercise::runs", mutates_args=())
def runs(x: Tensor) -> tuple[Tensor, Tensor]:
    """For [7, 7, 2, 7], the values [7, 2, 7] and the lengths [2, 1, 1]."""
    return torch.unique_consecutive(x, return_counts=True)


@runs.register_fake
def _(x: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("your code goes here")
