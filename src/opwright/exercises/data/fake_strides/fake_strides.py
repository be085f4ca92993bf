import torch
from torch import Tensor


@torch.library.custom_op("exercise::running_total", mutates_args=())
def running_total(x: Tensor) -> Tensor:
    """The running total down each column of a matrix."""
    rows, columns = x.shape
    return x.new_empty(columns, rows).t().copy_(x.cumsum(0))


@running_total.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)  # change this
