"""Faults that only an unusual input shows. Each comes with its repair, which must pass."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from audit_operators import low_level, memory, operator, randn


class Pair(NamedTuple):
    check: str
    faulty: Any
    sound: Any
    sample: tuple
    reference: Any


X, Y = randn(4, 8), randn(4, 8, seed=1)
TABLE, PICKS = randn(10, 6), torch.tensor([7, 2, 5, 0])
BINARY = "(Tensor a, Tensor b) -> Tensor"


def edge(faulty, reference, *sample, sound=None):
    return Pair("edge_cases", faulty, sound or reference, sample, reference)


def refusing(function, is_valid):
    def checked(*args):
        if not is_valid(*args):
            raise ValueError("this input is not supported")
        return function(*args)

    return checked


def quantise(x, floor, dtype=torch.float8_e4m3fn):
    step = x.float().abs().amax(-1, keepdim=True).clamp_min(floor) / 120
    return (x.float() / step).to(dtype), step


def rms_norm(x, wide=torch.float64, eps=1e-6):
    return (x.to(wide) * (x.to(wide).square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def masked_softmax(x, mask):
    return x.masked_fill(~mask, -torch.inf).softmax(-1)


def cross_entropies(x, target, ignore_index):
    return F.cross_entropy(x, target, ignore_index=ignore_index, reduction="none")


def scatter(method):
    return lambda src, index, size: method(src.new_zeros(size, src.shape[1]), 0, index, src)


def only_when_deterministic(right, wrong):
    return lambda *args: (right if torch.are_deterministic_algorithms_enabled() else wrong)(*args)


def segment_means(x, offsets, least):
    pairs = zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
    return torch.stack([x[a:b].sum(0) / max(b - a, least) for a, b in pairs])


def lookup(spread):
    def backward(ctx, grad):
        x, picks = ctx.saved_tensors
        return spread(torch.zeros_like(x), 0, picks.long(), grad), None

    return operator(lambda x, i: x.index_select(0, i), BINARY, fake=None, backward=backward)


def with_slope(function, slope):
    return operator(function, fake=None, backward=lambda c, g: slope(g, *c.saved_tensors))


def spread_backward(faulty):
    def slope(grad, x):
        shared = (grad * x).sum(-1, keepdim=True)
        if faulty and x.shape[0] >= 1024 and x.shape[1] < 64:
            shared = shared.roll(1, 0)
        return grad * x.sum(-1, keepdim=True) + shared

    return with_slope(lambda x: x * x.sum(-1, keepdim=True), slope)


def add_segments(x, offsets):
    segments = torch.repeat_interleave(offsets.diff())
    return x.new_zeros(len(offsets) - 1, x.shape[1]).index_add(0, segments, x)


def segment_sums(reach):
    def slope(grad, x, offsets):
        segments = torch.repeat_interleave(offsets.diff())
        return grad[segments] * (segments < reach)[:, None], None

    schema = "(Tensor x, Tensor offsets) -> Tensor"
    return operator(
        add_segments, schema, fake=None, backward=lambda c, g: slope(g, *c.saved_tensors)
    )


def prepared(key):
    copies = {}

    def gain(x, weight):
        # The entry keeps its tensor alive, so that no other can have its address.
        return x * copies.setdefault(key(weight), (weight, weight.clone()))[1]

    return gain


def tuned(repeats):
    seen = set()

    def halve(x):
        for _ in range(1 if x.numel() in seen or x.numel() == 32 else repeats):
            x.div_(2)
        seen.add(x.numel())

    return halve


def ignoring_strides(then):
    return lambda x: then(memory(x).view(x.shape))


def in_any_layout(dtype, then):
    return Pair("layouts", ignoring_strides(then), then, ((3 * X).to(dtype),), None)


def complex_square(conjugate):
    return with_slope(lambda z: z * z, lambda g, z: 2 * g * (z.conj() if conjugate else z))


def scaled(half_is_wrong):
    def function(x, scale):
        if scale.dtype != torch.float32:
            raise TypeError("scale must be float32")
        return (x * scale).to(x.dtype) + (half_is_wrong and x.dtype == torch.float16)

    return function


def reuses(width):
    def kernel(x):
        return x if x.shape[-1] % width == 0 else x.clone(memory_format=torch.contiguous_format)

    return kernel


PAIRS = {
    "exp overflows": edge(lambda x: x.exp() / x.exp().sum(-1, True), lambda x: x.softmax(-1), X),
    "the maximum starts at 0": edge(
        lambda x: F.normalize((x - x.amax(-1, True).clamp_min(0)).exp(), p=1, dim=-1),
        lambda x: x.softmax(-1),
        X,
    ),
    "a square overflows float16": edge(lambda x: rms_norm(x, x.dtype), rms_norm, X),
    "epsilon is ignored": edge(lambda x: rms_norm(x, eps=1e-12), rms_norm, X),
    "a cast does not saturate": edge(
        lambda x: x.round().int().to(torch.int8), lambda x: x.round().clamp(-128, 127).char(), X
    ),
    "float8 does not saturate": edge(
        lambda x: x.to(torch.float8_e5m2),
        lambda x: x.clamp(-57344, 57344).to(torch.float8_e5m2),
        X,
    ),
    "-128 has no opposite": edge(
        lambda q: q.abs().float(), lambda q: q.float().abs(), (9 * X).char()
    ),
    "a slot of -1 is not skipped": edge(
        lambda cache, rows, slots: cache.__setitem__(slots, rows),
        lambda cache, rows, slots: cache.__setitem__(slots[slots >= 0], rows[slots >= 0]),
        TABLE,
        TABLE[:4] + 1,
        PICKS,
    ),
    "ignored rows count in the mean": edge(
        lambda x, target, ignore_index: cross_entropies(x, target, ignore_index).mean(),
        lambda x, target, ignore_index: F.cross_entropy(x, target, ignore_index=ignore_index),
        X,
        PICKS,
        -100,
    ),
    "a row of zeros has no scale": edge(lambda x: quantise(x, 0), lambda x: quantise(x, 1e-30), X),
    "a mask keeps nothing": edge(
        masked_softmax, lambda x, m: masked_softmax(x, m).nan_to_num(), X, Y > -1
    ),
    "a repeated index overwrites": edge(
        scatter(torch.index_copy), scatter(torch.index_add), X, torch.tensor([3, 0, 2, 1]), 6
    ),
    "a repeated index overwrites on the fast path": edge(
        only_when_deterministic(scatter(torch.index_add), scatter(torch.index_copy)),
        scatter(torch.index_add),
        *(X, torch.tensor([3, 0, 2, 1]), 6),
    ),
    "the fast path is wrong": Pair(
        "reference", only_when_deterministic(torch.sin, torch.cos), torch.sin, (X,), torch.sin
    ),
    "the fast path leaves out a tail": Pair(
        "sizes",
        only_when_deterministic(lambda x: x.sum(1), lambda x: x[:, :4096].sum(1)),
        lambda x: x.sum(1),
        (X,),
        lambda x: x.sum(1),
    ),
    "an unused index divides by zero": edge(
        lambda x, ids, size: (
            scatter(torch.index_add)(x, ids, size) / ids.bincount(None, size)[:, None]
        ),
        lambda x, ids, size: x.new_zeros(size, x.shape[1]).index_reduce(
            0, ids, x, "mean", include_self=False
        ),
        X,
        torch.tensor([0, 2, 1, 2]),
        3,
    ),
    "a negative index is clamped": edge(
        lambda x, picks: x[picks.clamp_min(0)],
        lambda x, picks: x[picks],
        TABLE,
        PICKS,
        sound=lambda x, picks: x.index_select(0, picks),
    ),
    "an empty segment": edge(
        lambda x, offsets: segment_means(x, offsets, 0),
        lambda x, offsets: segment_means(x, offsets, 1),
        TABLE,
        torch.tensor([0, 3, 4, 10]),
    ),
    "an operand of size 1": edge(
        lambda a, b: a * b.as_strided(a.shape, a.stride()) if len(a) > 1 else a * b,
        torch.mul,
        X,
        Y,
        sound=refusing(torch.mul, lambda a, b: a.shape == b.shape),
    ),
    "an empty member ends the list": edge(
        lambda xs: sum((x.sum(0) for x in xs[: [*map(len, xs), 0].index(0)]), xs[0].sum(0) * 0),
        lambda xs: torch.cat(xs).sum(0),
        [X, Y[:3], Y[:2]],
    ),
    "the gradient of a repeated index": Pair(
        "backward",
        lookup(torch.index_copy),
        lookup(torch.index_add),
        (TABLE, PICKS),
        lambda x, i: x[i],
    ),
    "the gradient of many short rows": Pair(
        "backward", spread_backward(True), spread_backward(False), (randn(4, 96),), None
    ),
    "the gradient of many short segments": Pair(
        "backward",
        segment_sums(1024),
        segment_sums(10**9),
        (TABLE, torch.tensor([0, 3, 4, 10])),
        add_segments,
    ),
    "the gradient overflows": Pair(
        "backward",
        with_slope(F.softplus, lambda g, x: g * x.exp() / (1 + x.exp())),
        with_slope(F.softplus, lambda g, x: g * x.sigmoid()),
        (X,),
        F.softplus,
    ),
    "a complex gradient lacks its conjugate": Pair(
        "backward", complex_square(False), complex_square(True), (torch.complex(X, Y),), None
    ),
    "a copy is kept by address": Pair(
        "stale_state", prepared(torch.Tensor.data_ptr), torch.mul, (X, Y[0]), None
    ),
    "a copy is kept by shape": Pair(
        "stale_state", prepared(lambda t: t.shape), torch.mul, (X, Y[0]), torch.mul
    ),
    "the first call at a size": Pair("sizes", tuned(3), tuned(1), (X,), None),
    "an alias at some sizes": Pair(
        "aliasing", operator(reuses(8)), operator(torch.clone), (randn(4, 6),), None
    ),
    "an alias at a large size": Pair(
        "aliasing", low_level(reuses(1027)), low_level(torch.clone), (randn(4, 6),), None
    ),
    "strides of float8": in_any_layout(torch.float8_e4m3fn, torch.Tensor.float),
    "strides of complex numbers": in_any_layout(torch.complex64, torch.exp),
    "strides of int8": in_any_layout(torch.int8, torch.neg),
    "strides of uint16": in_any_layout(torch.uint16, torch.Tensor.float),
    "strides of a mask": Pair(
        "layouts", ignoring_strides(torch.logical_not), torch.logical_not, (X > 0,), None
    ),
    "an empty input is not cast back": Pair(
        "dtype_float16",
        lambda x: x.sin() if x.numel() else x.float(),
        torch.sin,
        (X,),
        None,
    ),
    "a long softmax leaves out a part of its sum": Pair(
        "sizes",
        lambda x: x.exp() / x[:, :60_000].exp().sum(1, True),
        lambda x: x.exp() / x.exp().sum(1, True),
        (X / 100 + 1,),
        lambda x: x.softmax(1),
    ),
    "float16 beside a float32 scale": Pair(
        "dtype_float16", scaled(True), scaled(False), (X, Y[0]), None
    ),
}
