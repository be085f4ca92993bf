"""softmax(q @ k.T / sqrt(width)) @ v and its gradients, on contiguous tensors.

The scores q @ k.T / sqrt(width) have a row for each query and a column for each key, so they are
far larger than the inputs. No kernel stores them. A program computes one BLOCK x BLOCK tile of
them, uses it, and moves on to the next.

Batch and heads count as one dimension here, called `head`. A tile's sizes must be powers of two, so
WIDTH and V_WIDTH are the true widths rounded up, and the extra columns hold zeros.
"""

import triton
import triton.language as tl

from .._launch import interpretable


# [tiles]
@triton.jit
def _my_block(length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's head and the first of its BLOCK rows.

    The grid has one axis, because the other two stop at 65,535. Both results are int64, so an
    offset that is computed from them does not wrap at 2**31.
    """
    program = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(tl.cast(length, tl.int64), BLOCK)
    return program // blocks, program % blocks * BLOCK


@triton.jit
def _tile(
    head: tl.tensor, rows: tl.tensor, length: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of these rows' elements, and the mask of those that exist."""
    row, column = rows[:, None], tl.arange(0, WIDTH)[None, :]
    return (head * length + row) * width + column, (row < length) & (column < width)


@triton.jit
def _load(
    t: tl.const,
    head: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _tile(head, rows, length, width, WIDTH)
    return tl.load(t + offsets, mask, other=0.0)
    # [/tiles]


# [scores]
@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Return a @ b, summed in float32, or in float64 if `b` has that dtype."""
    # Both operands need one dtype, and tensor cores are fastest with the narrow one. By default
    # tl.dot cuts float32 operands to TF32 on a GPU that has it, and "ieee" forbids that.
    return tl.dot(a.to(b.dtype), b, input_precision=None if TF32 else "ieee")


@triton.jit
def _scale(width: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    # It is computed here because Triton would round a Python float to float32.
    return 1 / tl.sqrt(tl.maximum(width, 1).to(dtype))


@triton.jit
def _hide(
    scores: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Where query i does not see key j, set the score to -inf, which gives it the weight 0."""
    seen = (i[:, None] < queries) & (j[None, :] < keys)
    if CAUSAL:
        seen &= j[None, :] <= i[:, None]
    return tl.where(seen, scores, -float("inf"))


@triton.jit
def _exp_minus(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return exp(x - shift). In a row of nothing but -inf, that is 0 here and not NaN."""
    return tl.exp(x - tl.where(shift == -float("inf"), 0, shift))
    # [/scores]


# [forward]
@interpretable
@triton.jit(do_not_specialize=["queries", "keys"])
def attention_kernel(
    q: tl.const,
    k: tl.const,
    v: tl.const,
    out: tl.tensor,
    logsumexp: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    v_width: tl.tensor,
    CAUSAL: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    """A program takes BLOCK queries, and walks along the keys that they see."""
    wide: tl.constexpr = logsumexp.dtype.element_ty
    scale = _scale(width, wide)
    head, first = _my_block(queries, BLOCK)
    i = first + tl.arange(0, BLOCK)
    qs = _load(q, head, i, queries, width, WIDTH)

    # A softmax subtracts the row's largest score, so that exp cannot overflow. That score is known
    # only after the last key. So an online softmax uses the largest so far, and corrects its sums
    # whenever it meets a larger one.
    largest = tl.full((BLOCK,), -float("inf"), wide)
    total = tl.full((BLOCK,), 0, wide)  # the sum of exp(score - largest)
    weighted = tl.full((BLOCK, V_WIDTH), 0, wide)  # the sum of exp(score - largest) * value

    end = tl.minimum(keys, first + BLOCK) if CAUSAL else tl.cast(keys, tl.int64)
    for start in range(0, end, BLOCK):
        # Score the next BLOCK keys.
        j = start + tl.arange(0, BLOCK).to(tl.int64)
        ks = _load(k, head, j, keys, width, WIDTH)
        vs = _load(v, head, j, keys, v_width, V_WIDTH)
        scores = _hide(_dot(qs, tl.trans(ks), TF32) * scale, i, j, queries, keys, CAUSAL)

        # Shrink the sums to what they would be with the new largest score, and add the new terms.
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shrink = _exp_minus(largest, new_largest)
        terms = _exp_minus(scores, new_largest[:, None])
        total = total * shrink + tl.sum(terms, 1)
        weighted = weighted * shrink[:, None] + _dot(terms, vs, TF32)
        largest = new_largest

    # Divide once, at the end. A query that gives no key any weight gets zeros, as in PyTorch.
    offsets, mask = _tile(head, i, queries, v_width, V_WIDTH)
    tl.store(out + offsets, weighted / tl.where(total == 0, 1, total)[:, None], mask)
    # With this one number for each query, the backward gets any weight from its score alone.
    tl.store(logsumexp + head * queries + i, largest + tl.log(total), i < queries)
    # [/forward]


# The gradients follow from the chain rule, where `mean` has one number for each query:
#
#     weights = exp(scores - logsumexp)            grad_v = weights.T @ grad
#     grad_weights = grad @ v.T                    grad_q = grad_scores @ k * scale
#     grad_scores = weights * (grad_weights - mean)    grad_k = grad_scores.T @ q * scale
#
# grad_q sums over the keys, and the other two sum over the queries. One kernel for all three would
# need atomic adds, whose order changes from run to run. With two kernels each sum belongs to one
# program, so the result always has the same bits. The price is that both compute the weights.


# [backward]
@interpretable
@triton.jit(do_not_specialize=["queries", "keys"])
def attention_grad_q_kernel(
    grad: tl.const,
    q: tl.const,
    k: tl.const,
    v: tl.const,
    logsumexp: tl.const,
    mean: tl.const,
    grad_q: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    v_width: tl.tensor,
    CAUSAL: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    """A program takes BLOCK queries, and walks along the keys that they see."""
    wide: tl.constexpr = logsumexp.dtype.element_ty
    scale = _scale(width, wide)
    head, first = _my_block(queries, BLOCK)
    i = first + tl.arange(0, BLOCK)
    qs = _load(q, head, i, queries, width, WIDTH)
    grads = _load(grad, head, i, queries, v_width, V_WIDTH)
    shifts = tl.load(logsumexp + head * queries + i, i < queries, other=0.0)
    means = tl.load(mean + head * queries + i, i < queries, other=0.0)

    for_q = tl.full((BLOCK, WIDTH), 0, wide)
    end = tl.minimum(keys, first + BLOCK) if CAUSAL else tl.cast(keys, tl.int64)
    for start in range(0, end, BLOCK):
        j = start + tl.arange(0, BLOCK).to(tl.int64)
        ks = _load(k, head, j, keys, width, WIDTH)
        vs = _load(v, head, j, keys, v_width, V_WIDTH)

        # Compute the forward's weights again, and pass the gradient back through the softmax.
        scores = _hide(_dot(qs, tl.trans(ks), TF32) * scale, i, j, queries, keys, CAUSAL)
        weights = _exp_minus(scores, shifts[:, None])
        grad_scores = weights * (_dot(grads, tl.trans(vs), TF32) - means[:, None])
        for_q += _dot(grad_scores, ks, TF32)

    offsets, mask = _tile(head, i, queries, width, WIDTH)
    tl.store(grad_q + offsets, for_q * scale, mask)


@interpretable
@triton.jit(do_not_specialize=["queries", "keys"])
def attention_grad_kv_kernel(
    grad: tl.const,
    q: tl.const,
    k: tl.const,
    v: tl.const,
    logsumexp: tl.const,
    mean: tl.const,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    v_width: tl.tensor,
    CAUSAL: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    """A program takes BLOCK keys, and walks along the queries that see them."""
    wide: tl.constexpr = logsumexp.dtype.element_ty
    scale = _scale(width, wide)
    head, first = _my_block(keys, BLOCK)
    j = first + tl.arange(0, BLOCK)
    ks = _load(k, head, j, keys, width, WIDTH)
    vs = _load(v, head, j, keys, v_width, V_WIDTH)

    for_k = tl.full((BLOCK, WIDTH), 0, wide)
    for_v = tl.full((BLOCK, V_WIDTH), 0, wide)
    for start in range(first if CAUSAL else 0, tl.cast(queries, tl.int64), BLOCK):
        i = start + tl.arange(0, BLOCK).to(tl.int64)
        qs = _load(q, head, i, queries, width, WIDTH)
        grads = _load(grad, head, i, queries, v_width, V_WIDTH)
        shifts = tl.load(logsumexp + head * queries + i, i < queries, other=0.0)
        means = tl.load(mean + head * queries + i, i < queries, other=0.0)

        # These are the same tiles as in the kernel above, but they are summed the other way.
        scores = _hide(_dot(qs, tl.trans(ks), TF32) * scale, i, j, queries, keys, CAUSAL)
        weights = _exp_minus(scores, shifts[:, None])
        grad_scores = weights * (_dot(grads, tl.trans(vs), TF32) - means[:, None])
        for_k += _dot(tl.trans(grad_scores), qs, TF32)
        for_v += _dot(tl.trans(weights), grads, TF32)

    offsets, mask = _tile(head, j, keys, width, WIDTH)
    tl.store(grad_k + offsets, for_k * scale, mask)
    offsets, mask = _tile(head, j, keys, v_width, V_WIDTH)
    tl.store(grad_v + offsets, for_v, mask)
    # [/backward]
