from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("exercise::log_add", mutates_args=())
def log_add(a: Tensor, b: Tensor) -> Tensor:
    if a.shape != b.shape:
        raise ValueError("a and b must have one shape")
    return torch.logaddexp(a, b)


def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    pass  # save what the backward needs


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("your code goes here")


log_add.register_autograd(backward, setup_context=setup_context)
