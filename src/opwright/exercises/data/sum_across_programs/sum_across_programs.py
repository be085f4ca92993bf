import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def total_kernel(x: tl.const, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    pass  # your code goes here


def total(x: Tensor) -> Tensor:
    out = x.new_zeros(())
    total_kernel[(triton.cdiv(x.numel(), 256),)](x.contiguous(), out, x.numel(), 256)
    return out
