"""New values that stay in the domain that a sample shows: its range, order and matrix structure."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opwright.auditing.calls import COMPLEX, FLOATS, Call, Change, Outputs

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FULLY_SUPPORTED = (*FLOATS, *COMPLEX, *_INTEGERS)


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


def bits(t: Tensor) -> Tensor:
    """View a dtype for which torch has few operators, such as float8, as plain integers."""
    if t.dtype in _FULLY_SUPPORTED:
        return t
    return t.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[t.itemsize])


def widen(t: Tensor) -> Tensor:
    """Return the values in float64. A complex number becomes a last dimension of two."""
    t = t.detach()
    if t.is_floating_point() and "_x2" in str(t.dtype):  # Two numbers to a byte: keep the code.
        t = bits(t)
    return (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t.resolve_neg()).double()


def narrow(wide: Tensor, like: Tensor) -> Tensor:
    """Undo `widen`."""
    return (torch.view_as_complex(wide.contiguous()) if like.is_complex() else wide).to(like.dtype)


def magnitude(t: Tensor) -> float:
    """Return the root mean square of the finite elements."""
    t = widen(t)
    finite = t if t.sum().isfinite() else t[t.isfinite()]  # the first test is the quicker
    return finite.square().mean().sqrt().item() if finite.numel() else 0.0


def same_results(a: Outputs | None, b: Outputs | None, rtol: float = 0.0) -> bool:
    """A rough comparison, to choose inputs by. It never judges an operator."""
    if a is None or b is None or [t.shape for t in a.values()] != [t.shape for t in b.values()]:
        return False
    pairs = zip(map(widen, a.values()), map(widen, b.values()), strict=True)
    return all(x.allclose(y, rtol, rtol * magnitude(y), equal_nan=True) for x, y in pairs)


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
    tiled = bits(t)
    for dim, size in enumerate(shape):
        if size != t.shape[dim]:
            tiled = tiled.index_select(dim, torch.arange(size, device=t.device) % t.shape[dim])
    return tiled.clone(memory_format=torch.contiguous_format).view(t.dtype)


def draw(t: Tensor, shape: Sequence[int], rng: torch.Generator, spread: float = 0.5) -> Tensor:
    """Return values like those of `t`, each moved up to `spread` of the way to another of them."""
    tiled = tile(t, shape)
    if t.dtype in COMPLEX and t.numel() and not _is_hermitian(t):
        return torch.complex(draw(t.real, shape, rng, spread), draw(t.imag, shape, rng, spread))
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


def _is_hermitian(t: Tensor) -> bool:
    return t.ndim >= 2 and t.shape[-1] == t.shape[-2] > 1 and torch.allclose(t, t.mH, atol=1e-5)


def free_values(call: Call) -> dict[int, Tensor]:
    """Return the tensors whose values the audit may choose."""
    slots = call.slots
    return {i: t for i, t in call.inexact.items() if slots[i].role == "data" and not slots[i].state}


def vary(call: Call, rng: torch.Generator, spread: float = 0.5) -> Call:
    """Return the call with other floating-point values."""
    values = {i: draw(t, t.shape, rng, spread) for i, t in free_values(call).items()}
    return call.swap(values, "", Change.VALUES)


def edited(call: Call, i: int, rng: torch.Generator) -> Tensor:
    """Return other values for one tensor, which are as valid as those that it has."""
    t, role = call.values[i], call.slots[i].role
    if not t.numel():
        return t
    if role == "offsets":
        moved = t.clone()  # The same lengths in another order, so that none is longer than before.
        moved[1:] = t[0] + t.diff().roll(1).cumsum(0)
        return moved
    if (
        role == "data"
        and t.dtype in FLOATS + COMPLEX
        and not (drawn := draw(t, t.shape, rng)).equal(t)
    ):
        return drawn
    if not t.ndim:
        return t
    longest = 0 if role == "coordinates" else max(range(t.ndim), key=t.shape.__getitem__)
    return t if role == "index" and is_sorted(t) else bits(t).roll(1, longest).view(t.dtype)
