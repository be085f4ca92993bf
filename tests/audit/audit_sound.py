"""Sound custom operators that a careless checker would accuse."""

import numpy as np
import torch
import torch.nn.functional as F
from audit_operators import (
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
            lambda x, dim, power: x.contiguous().detach().pow(power).cumsum(dim),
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
