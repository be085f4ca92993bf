import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def softmax_kernel(
    x: tl.const, keep: tl.const, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    pass  # your code goes here


def masked_softmax(x: Tensor, keep: Tensor) -> Tensor:
    if x.shape != keep.shape:
        raise ValueError("x and keep must have one shape")
    rows, width = x.shape
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    softmax_kernel[(rows,)](x.contiguous(), keep.contiguous(), out, width, block)
    return out
