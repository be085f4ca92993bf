"""Sound custom operators that a careless checker would accuse."""

import numpy as np
import torch
import torch.nn.functional as F
from audit_operators import (
    fresh,
    low_level,
    operator,
    randn,
    sin,
    sin_backward,
    through_numpy,
)

X, Y = randn(4, 8), randn(4, 8, seed=1)
BINARY = "(Tensor a, Tensor b) -> Tensor"


def float32_sin(x):
    if x.dtype != torch.float32:
        raise TypeError("float32 only")
    return through_numpy(np.sin)(x)


def rms_norm(x, weight):
    wide = x.contiguous().float()
    scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (wide * scale * weight.float()).to(x.dtype)


def rms_norm_backward(ctx, grad):
    x, weight = ctx.saved_tensors
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    scaled, unit = grad * weight, x * scale
    return scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)), (grad * unit).sum(0)


def blockwise(x):
    """Scale each block of 32 elements by its largest, so that position matters by design."""
    blocks = F.pad(x.flatten(), (0, -x.numel() % 32)).view(-1, 32)
    return (blocks / blocks.abs().amax(1, keepdim=True)).flatten()[: x.numel()].view(x.shape) + 0


def positives_fake(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def rotate(x, cos):
    first, second = x.contiguous().chunk(2, -1)
    return torch.cat([first * cos - second, second * cos + first], -1)


def guarded_add(a, b, out):
    if torch.is_grad_enabled() and any(t.requires_grad for t in (a, b, out)):
        raise RuntimeError("out= operators do not support autograd")
    torch.add(a, b, out=out)


def add_out():
    schema = "(Tensor a, Tensor b, Tensor(a!) out) -> ()"
    return low_level(guarded_add, schema, fake=None, key="CompositeImplicitAutograd")


def matmul_with_autocast():
    op = operator(torch.mm, BINARY, fake=lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
    op.register_autocast("cpu", torch.bfloat16)
    return op


def with_effect():
    op = low_level(lambda x: None, "(Tensor x) -> ()", fake=lambda x: None)
    torch.fx.node.has_side_effect(op)
    return op


def straight_through(x):
    return x + (x.round() - x).detach()


def binary_rule(op, info, in_dims, *args):
    pairs = zip(args, in_dims, strict=True)
    moved = [
        t.expand(info.batch_size, *t.shape) if d is None else t.movedim(d, 0) for t, d in pairs
    ]
    return op(*moved), 0


def mul_backward(ctx, grad):
    a, b = ctx.saved_tensors
    return grad * b, grad * a


SOUND = {
    "product with every rule": (
        operator(torch.mul, BINARY, fake=torch.mul, backward=mul_backward, vmap=binary_rule),
        (X, Y),
        torch.mul,
    ),
    "follows its input's strides": (
        operator(torch.sin, fake=torch.empty_like, backward=sin_backward),
        (randn(2, 3, 4, 5),),
        None,
    ),
    "float32 only": (operator(float32_sin, backward=sin_backward), (X,), sin),
    "float32 inside": (operator(rms_norm, BINARY, backward=rms_norm_backward), (X, Y[0]), None),
    "reference in float64": (operator(sin), (X,), lambda x: x.double().sin()),
    "kink at the sample": (
        operator(
            lambda x: x.contiguous().relu(), backward=lambda c, g: g * (c.saved_tensors[0] > 0)
        ),
        (X.relu(),),
        None,
    ),
    "surrogate gradient": (
        operator(lambda x: x.contiguous().round(), backward=lambda ctx, grad: grad.clone()),
        (3 * X,),
        straight_through,
    ),
    "blockwise": (operator(blockwise), (randn(4, 32),), None),
    "sizes in a ratio": (operator(rotate, BINARY), (randn(3, 8), randn(3, 4)), None),
    "data-dependent size": (operator(lambda x: x[x > 0], fake=positives_fake), (X,), None),
    "tagged random": (
        operator(
            lambda x: x.contiguous() + torch.rand(x.shape, dtype=x.dtype),
            backward=lambda ctx, grad: grad.clone(),
            tags=(torch.Tag.nondeterministic_seeded,),
        ),
        (X,),
        lambda x: x + torch.rand_like(x),
    ),
    "int that is no size": (
        low_level(
            lambda x, dim, power: x.contiguous().pow(power).cumsum(dim),
            "(Tensor x, int dim, int power) -> Tensor",
            key="CompositeImplicitAutograd",
            fake=None,
        ),
        (randn(2, 3, 4), 2, 3),
        None,
    ),
    "out= that refuses autograd": (add_out(), (X, Y, torch.empty(4, 8)), lambda a, b, out: a + b),
    "autocast rule": (matmul_with_autocast(), (X, Y.T.contiguous()), torch.mm),
    "declared side effect": (with_effect(), (X,), None),
}


def related(reference, schema, sample, holds, fake=fresh):
    """An operator that checks nothing, like many in C++. It records each input that is invalid."""
    broken = []

    def kernel(*args):
        if not holds(*args):
            broken.append(args)
        return reference(*args)

    return low_level(kernel, schema, fake=fake), sample, reference, broken


def by_lengths(x, lengths):
    out, start = x.new_empty(x.shape), 0
    for n in lengths.tolist():
        out[start : start + n] = x[start : start + n].softmax(0)
        start += n
    return out


def by_offsets(x, offsets, scale):
    pairs = zip(offsets[:-1].tolist(), offsets[1:].tolist(), scale, strict=False)
    return torch.cat([x[:0], *(x[a:b].softmax(0) * s for a, b, s in pairs)])


def crops(image, boxes):
    corners = boxes.long().tolist()
    sums = [image[:, y0 : y1 + 1, x0 : x1 + 1].sum((1, 2)) for x0, y0, x1, y1 in corners]
    return torch.stack(sums) if sums else image.new_empty(0, len(image))


def twice_the_first(x, total):
    if total != x.numel():
        raise ValueError("total must be the number of elements")
    return 2 * x.contiguous()


def write_slots(cache, values, slots):
    cache[slots // cache.shape[1], slots % cache.shape[1]] = values


def inside(t, end):
    return not t.numel() or bool(t.max() < end)


RELATED = {
    "an index below a size": related(
        lambda src, index, size: src.new_zeros(size, src.shape[1]).index_add(0, index, src),
        "(Tensor src, Tensor index, SymInt size) -> Tensor",
        (randn(9, 4), torch.tensor([0, 4, 2, 2, 1, 0, 3, 4, 2]), 5),
        lambda src, index, size: inside(index, size),
        lambda src, index, size: src.new_empty(size, src.shape[1]),
    ),
    "lengths that add up": related(
        by_lengths,
        "(Tensor x, Tensor n) -> Tensor",
        (randn(10, 3), torch.tensor([2, 1, 4, 3])),
        lambda x, n: n.sum() == len(x) and (n >= 0).all(),
    ),
    "offsets with one more entry": related(
        by_offsets,
        "(Tensor x, Tensor offsets, Tensor scale) -> Tensor",
        (randn(10, 3), torch.tensor([0, 2, 3, 7, 10]), randn(4)),
        lambda x, offsets, scale: offsets[-1] == len(x) and len(offsets) == len(scale) + 1,
    ),
    "the longest segment": related(
        lambda x, cu_seqlens, max_seqlen: x * 2,
        "(Tensor x, Tensor cu_seqlens, int max_seqlen) -> Tensor",
        (randn(14, 3), torch.tensor([0, 4, 10, 14]), 6),
        lambda x, ends, longest: ends[-1] == len(x) and inside(ends.diff(), longest + 1),
    ),
    "two sets of offsets": related(
        lambda q, k, cu_q, cu_k: q * 2,
        "(Tensor q, Tensor k, Tensor cu_q, Tensor cu_k) -> Tensor",
        (randn(9, 3), randn(14, 3), torch.tensor([0, 2, 7, 9]), torch.tensor([0, 4, 10, 14])),
        lambda q, k, cu_q, cu_k: cu_q[-1] == len(q) and cu_k[-1] == len(k),
    ),
    "a table of lengths": related(
        lambda x, lengths: x * 2,
        "(Tensor x, Tensor lengths) -> Tensor",
        (randn(17), torch.tensor([[1, 3, 2], [4, 2, 5]])),
        lambda x, lengths: lengths.sum() == len(x),
    ),
    "lengths that fit into their pages": related(
        lambda cache, tables, seq_lens: cache * 2,
        "(Tensor cache, Tensor tables, Tensor seq_lens) -> Tensor",
        (randn(16, 4, 6), torch.arange(15).view(3, 5), torch.tensor([17, 6, 11])),
        lambda cache, tables, n: (
            not cache.numel() or inside(n, tables.shape[1] * cache.shape[1] + 1)
        ),
    ),
    "boxes in an image": related(
        crops,
        "(Tensor image, Tensor where) -> Tensor",
        (randn(3, 10, 12), torch.tensor([[1.5, 0.5, 7.5, 8.5], [2.5, 3.5, 10.5, 6.5]])),
        lambda image, b: inside(b[:, 2], image.shape[2]) and inside(b[:, 3], image.shape[1]),
        lambda image, boxes: image.new_empty(boxes.shape[0], image.shape[0]),
    ),
    "distinct slots in pages": related(
        write_slots,
        "(Tensor(a!) cache, Tensor values, Tensor slots) -> ()",
        (randn(3, 4, 6), randn(5, 6), torch.tensor([7, 0, 9, 11, 2])),
        lambda cache, values, slots: (
            inside(slots, cache.shape[:2].numel()) and len(slots.unique()) == len(slots)
        ),
        lambda *args: None,
    ),
    "k equals a size by chance": related(
        lambda x, k: x.topk(k).values.contiguous(),
        "(Tensor x, int k) -> Tensor",
        (X, 4),
        lambda x, k: True,
        lambda x, k: x.new_empty(x.shape[0], k),
    ),
    "a block size equals a size by chance": related(
        lambda x, block: x.contiguous() * (block & (block - 1) == 0),
        "(Tensor x, int block) -> Tensor",
        (X, 8),
        lambda x, block: True,
    ),
    "a costly argument equals a size by chance": related(
        lambda x, steps: x.contiguous() * steps,
        "(Tensor x, int steps) -> Tensor",
        (X, 4),
        lambda x, steps: steps < 100,
    ),
    "a count that is not named like one": related(
        twice_the_first,
        "(Tensor x, SymInt total) -> Tensor",
        (X, 32),
        lambda x, total: total <= x.numel(),
    ),
    "free signs": related(
        lambda x: tuple(t.contiguous() for t in torch.linalg.eigh(x)),
        "(Tensor x) -> (Tensor, Tensor)",
        (randn(5, 4, seed=1).T @ randn(5, 4, seed=1),),
        lambda x: True,
        lambda x: (x.new_empty(x.shape[:-1]), x.new_empty(x.shape)),
    ),
}
