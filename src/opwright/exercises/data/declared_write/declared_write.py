import torch
from torch import Tensor


@torch.library.custom_op("exercise::update_mean", mutates_args=())  # change this
def update_mean(mean: Tensor, count: Tensor, x: Tensor) -> None:
    """Add `x` to the mean of all tensors so far. `count[0]` is their number."""
    count[0] += 1
    step = x - mean
    mean.add_(step.div_(count[0]))
