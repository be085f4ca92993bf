import triton
import triton.language as tl

from .._launch import interpretable, read_scalar


# [kernel]
@interpretable
@triton.jit
def mymuladd_kernel(
    a: tl.const,  # a pointer that the kernel only reads
    b: tl.const,
    c: tl.const,
    out: tl.tensor,
    numel: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Program ids are 32-bit. Widen before multiplying, or offsets wrap at 2**31 elements.
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    # The last block hangs over the end.
    mask = offsets < numel
    # Half precision is computed in float32, and rounded once, by the store.
    addend = read_scalar(c, a)
    x = tl.load(a + offsets, mask).to(addend.dtype)
    y = tl.load(b + offsets, mask).to(addend.dtype)
    tl.store(out + offsets, x * y + addend, mask)
    # [/kernel]
