"""RMSNorm on a contiguous `rows` x `n` matrix, with r = 1 / rms(x) and z = x * r.

A program takes ROWS rows and walks along them BLOCK columns at a time: once to reduce, and once to
write. So a row may have any length, and no constexpr ties a compiled graph to one length.
"""

import triton
import triton.language as tl

from .._launch import interpretable, read_scalar

# [forward]
TILES = [
    triton.Config({"ROWS": 8, "BLOCK": 256}, num_warps=4),
    triton.Config({"ROWS": 32, "BLOCK": 64}, num_warps=4),
    triton.Config({"ROWS": 4, "BLOCK": 1024}, num_warps=8),
    triton.Config({"ROWS": 2, "BLOCK": 4096}, num_warps=16),
]


@interpretable
# Triton adds the dtypes to the key. With `rows` in it, every new batch size would tune again.
@triton.autotune(TILES, key=["n"])
@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x: tl.const,
    weight: tl.const,
    eps: tl.const,
    out: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    epsilon = read_scalar(eps, x)
    wide: tl.constexpr = epsilon.dtype
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    length = tl.cast(n, tl.int64)

    squares = tl.full((ROWS, BLOCK), 0, wide)
    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        mask = (row < rows) & (column < length)
        xs = tl.load(x + row * length + column, mask, other=0.0).to(wide)
        squares += xs * xs
    r = 1 / tl.sqrt(tl.sum(squares, 1)[:, None] / length + epsilon)

    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        mask = (row < rows) & (column < length)
        xs = tl.load(x + row * length + column, mask).to(wide)
        ws = tl.load(weight + column, column < length).to(wide)
        tl.store(out + row * length + column, xs * r * ws, mask)
        # [/forward]


# [backward_tiles]
# From narrow to wide. With up to 8 warps a thread may have 255 registers, and with 16 only 128.
BACKWARD_TILES = [
    triton.Config({"ROWS": 32, "BLOCK": 64}, num_warps=4),
    triton.Config({"ROWS": 8, "BLOCK": 256}, num_warps=4),
    triton.Config({"ROWS": 2, "BLOCK": 1024}, num_warps=8),
]
# [/backward_tiles]


# [backward]
@interpretable
@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward_kernel(
    grad: tl.const,
    x: tl.const,
    weight: tl.const,
    eps: tl.const,
    grad_x: tl.tensor,
    partial: tl.tensor,  # zeros: one row for each program, to add its share of grad_weight to
    rows: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    epsilon = read_scalar(eps, x)
    wide: tl.constexpr = epsilon.dtype
    program = tl.program_id(0).to(tl.int64)
    length = tl.cast(n, tl.int64)

    # The number of programs is bounded, so each takes many tiles, always in the same order.
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)

        squares = tl.full((ROWS, BLOCK), 0, wide)
        products = tl.full((ROWS, BLOCK), 0, wide)
        for start in range(0, length, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
            mask = (row < rows) & (column < length)
            xs = tl.load(x + row * length + column, mask, other=0.0).to(wide)
            gs = tl.load(grad + row * length + column, mask, other=0.0).to(wide)
            ws = tl.load(weight + column, column < length, other=0.0).to(wide)
            squares += xs * xs
            products += gs * ws * xs
        r = 1 / tl.sqrt(tl.sum(squares, 1)[:, None] / length + epsilon)
        along_z = tl.sum(products, 1)[:, None] * r / length

        for start in range(0, length, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
            mask = (row < rows) & (column < length)
            z = tl.load(x + row * length + column, mask).to(wide) * r
            gs = tl.load(grad + row * length + column, mask).to(wide)
            ws = tl.load(weight + column, column < length).to(wide)
            tl.store(grad_x + row * length + column, (gs * ws - z * along_z) * r, mask)
            # A row beyond the last holds anything, NaN included, so select rather than multiply.
            share = tl.sum(tl.where(mask, gs * z, 0), 0)[None, :]
            mine = partial + program * length + column
            tl.store(mine, tl.load(mine, column < length) + share, column < length)
        tl.debug_barrier()  # the next tile may read `partial` from other threads than wrote it
        # [/backward]
