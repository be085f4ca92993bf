"""New values that stay in the domain that a sample shows: its range, order and matrix structure."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opwright.auditing.calls import FLOATS, Call


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def uniform(like: Tensor, rng: torch.Generator) -> Tensor:
    """Return float64 values in [0, 1), with the shape and device of `like`."""
    return torch.rand(like.shape, generator=rng, dtype=torch.float64, device="cpu").to(like.device)


def signed(like: Tensor, rng: torch.Generator) -> Tensor:
    """Return float64 values of either sign, between 0.5 and 1.5 in size."""
    values = 2 * uniform(like, rng) - 1
    return values + torch.where(values < 0, -0.5, 0.5)


def permutation(size: int, rng: torch.Generator) -> Tensor:
    return torch.randperm(size, generator=rng, device="cpu")


def magnitude(t: Tensor) -> float:
    """Return the root mean square of the finite elements."""
    t = t.detach().double()
    finite = t[t.isfinite()]
    return finite.square().mean().sqrt().item() if finite.numel() else 0.0


def matrix_structure(t: Tensor) -> str | None:
    """Return `"symmetric"`, `"lower"` or `"upper"` if `t` holds such square matrices."""
    if t.ndim < 2 or t.shape[-1] != t.shape[-2] or t.shape[-1] < 2 or t.dtype not in FLOATS:
        return None
    if not t.numel() or t.min() == t.max():
        return None
    if torch.allclose(t, t.mT, rtol=1e-4, atol=1e-6 * magnitude(t)):
        return "symmetric"
    return "lower" if t.equal(t.tril()) else "upper" if t.equal(t.triu()) else None


def impose(structure: str | None, t: Tensor) -> Tensor:
    if structure == "symmetric":
        return (t + t.mT) / 2
    return t.tril() if structure == "lower" else t.triu() if structure == "upper" else t


def is_sorted(t: Tensor) -> bool:
    if t.ndim == 0 or t.shape[-1] < 3 or not t.numel():
        return False
    return bool((t[..., 1:] >= t[..., :-1]).all() and (t[..., -1] > t[..., 0]).all())


def tile(t: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeat `t` to a shape of the same rank."""
    for dim, size in enumerate(shape):
        if size != t.shape[dim]:
            t = t.index_select(dim, torch.arange(size, device=t.device) % t.shape[dim])
    return t.clone(memory_format=torch.contiguous_format)


def draw(t: Tensor, shape: Sequence[int], rng: torch.Generator, spread: float = 0.5) -> Tensor:
    """Return values like those of `t`, each moved up to `spread` of the way to another of them."""
    tiled = tile(t, shape)
    if t.dtype not in FLOATS or not tiled.numel():
        return tiled
    pool = t[t.isfinite()].double()
    if not pool.numel():
        return tiled
    base = tiled.double()
    if pool.min() == pool.max():
        moved = base * (1 - spread * uniform(base, rng))
    elif ((pool == 0) | (pool == 1)).all():
        return tiled  # A mask, or labels.
    else:
        others = pool[(uniform(base, rng) * pool.numel()).long()]
        # The mean keeps an element that drew itself from staying tied with its repeats.
        moved = base.lerp(others.lerp(pool.mean(), 0.1), spread * uniform(base, rng))
    moved = torch.where(base.isfinite(), moved, base)

    if structure := matrix_structure(t):
        moved = impose(structure, moved)
        if (t.diagonal(dim1=-2, dim2=-1) > 0).all() and moved.isfinite().all():
            # A dominant diagonal keeps the matrix positive definite, or well conditioned.
            moved.diagonal(dim1=-2, dim2=-1).copy_(moved.abs().sum(-1) + magnitude(t) / 10)
    elif is_sorted(t):
        moved = moved.sort().values
    return moved.to(t.dtype).contiguous()


def vary(call: Call, rng: torch.Generator, spread: float = 0.5) -> Call:
    """Return the call with other floating-point values."""
    return call.swap({i: draw(t, t.shape, rng, spread) for i, t in call.floats.items()})


def cast(call: Call, dtype: torch.dtype, only: torch.dtype | None = None) -> Call:
    """Cast the floating-point tensors and dtype arguments: all, or those that are `only`."""
    sources = FLOATS if only is None else (only,)
    changes: dict[int, object] = {
        i: t.to(dtype) for i, t in call.floats.items() if t.dtype in sources
    }
    for i, value in enumerate(call.values):
        if isinstance(value, torch.dtype) and value in sources:
            changes[i] = dtype
    return call.swap(changes)
