"""One broken operator for each kind of fault, with the check that must catch it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from audit_operators import (
    fresh,
    library,
    low_level,
    memory,
    operator,
    randn,
    sin,
    sin_backward,
    through_numpy,
)
from torch._functorch.utils import enable_single_level_autograd_function


class Broken(NamedTuple):
    check: str
    op: Any
    sample: tuple = (randn(4, 8),)
    reference: Any = None
    """Given only where nothing else can show the fault."""


X, Y = randn(4, 8), randn(4, 8, seed=1)
BINARY = "(Tensor a, Tensor b) -> Tensor"
IN_PLACE = "(Tensor(a!) x) -> ()"


def drops_tail(allocate, width=8):
    def kernel(x):
        out = allocate(x.numel(), dtype=x.dtype)
        whole = x.numel() // width * width
        out[:whole] = x.flatten()[:whole].sin()
        return out.view(x.shape)

    return kernel


def first_chunk_twice(x):
    out = sin(x).flatten()
    out[32768:] = out[: max(0, len(out) - 32768)].clone()
    return out.view(x.shape)


def ignores_offset(x):
    return sin(x.as_strided(x.shape, x.stride(), 0))


def only_float32(kernel):
    def checked(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return kernel(x)

    return checked


def writes_contiguously(x, out):
    memory(out).copy_(x.flatten())


def scratches_input(x):
    return x.contiguous().mul_(2).clone() if x.dtype == torch.float16 else sin(x)


def doubles_in_numpy(x):
    x.detach().numpy()[...] *= 2


def overwrites_gradient(ctx, grad):
    return grad.mul_(ctx.saved_tensors[0].cos())


def keep_on_ctx(ctx, inputs, output):
    ctx.x = inputs[0]


def keep_output_on_ctx(ctx, inputs, output):
    ctx.y = output.detach()


def save_slope(ctx, inputs, output):
    ctx.save_for_backward(inputs[0].cos())


def misreads_needs_input_grad(ctx, grad):
    a, b = ctx.saved_tensors
    return (grad * b, grad * a) if ctx.needs_input_grad[0] else (None, None)


def last_element_wrong(ctx, grad):
    result = sin_backward(ctx, grad).contiguous()
    if result.numel() % 8:
        result.view(-1)[-1] = 0
    return result


_workspace = torch.empty(2**18)


def in_workspace(x):
    return _workspace[: x.numel()].view(x.shape).copy_(x.sin())


def half_sum(x):
    """Add up pieces of each row, rounding to the input's dtype after each."""
    total = x.new_zeros(x.shape[0])
    for piece in x.abs().split(8, dim=1):
        total += piece.sum(1)
    return total


_slopes = {}


def keep_globally(ctx, inputs, output):
    _slopes["last"] = inputs[0].cos()


def differs_when_traced():
    """Return an operator that is made of others, and that takes another path under a compiler."""
    return low_level(
        lambda x: x.sin() if type(x) is torch.Tensor else x.cos(),
        fake=None,
        key="CompositeImplicitAutograd",
    )


def with_wrong_backward_rule():
    """Return an operator that torch.func can differentiate, whose backward has a bad vmap rule."""
    scale = operator(
        lambda g: 2 * g, vmap=lambda op, _, dims, g: (op(g).flip(dims[0]).roll(1, dims[0]), dims[0])
    )
    op = low_level(lambda x: 2 * x)

    class Twice(torch.autograd.function._SingleLevelFunction):
        @staticmethod
        def forward(x):
            with torch._C._AutoDispatchBelowAutograd():
                return op(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            with torch.no_grad():
                return scale(grad)

    def kernel(x):
        with enable_single_level_autograd_function():
            return Twice.apply(x)

    library.impl(op, kernel, "Autograd")
    return op


def with_wrong_jvp():
    op = low_level(through_numpy(np.sin))

    class Sin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            with torch._C._AutoDispatchBelowAutograd():
                return op(x)

        backward = staticmethod(sin_backward)

        @staticmethod
        def jvp(ctx, tangent):
            return -sin_backward(ctx, tangent)

    library.impl(op, Sin.apply, "Autograd")
    return op


BROKEN = {
    "wrong formula": Broken("reference", operator(lambda x: sin(x) * 1.01), reference=torch.sin),
    "ignores strides": Broken("layouts", operator(lambda x: memory(x).sin().view(x.shape))),
    "ignores strides of a vector": Broken(
        "layouts", operator(lambda x: memory(x).sin().view(x.shape)), (torch.ones(8),)
    ),
    "ignores strides of the second argument": Broken(
        "layouts", operator(lambda a, b: a.contiguous() * memory(b).view(b.shape), BINARY), (X, Y)
    ),
    "ignores the offset": Broken("layouts", operator(ignores_offset)),
    "ignores strides of out": Broken(
        "layouts",
        operator(
            writes_contiguously, "(Tensor x, Tensor(a!) out) -> ()", fake=None, mutates=["out"]
        ),
        (X, torch.empty(4, 8)),
    ),
    "leaves the tail unwritten": Broken("sizes", operator(drops_tail(torch.empty))),
    "leaves the tail zero": Broken("sizes", operator(drops_tail(torch.zeros))),
    "leaves a short tail zero": Broken("sizes", operator(drops_tail(torch.zeros, width=4))),
    "leaves the tail out of a sum": Broken(
        "sizes", operator(lambda x: x[:, : x.shape[1] // 8 * 8].sum(1), fake=None)
    ),
    "wrong past a thread grain": Broken("sizes", operator(first_chunk_twice)),
    "wrong shape when empty": Broken(
        "empty", operator(lambda x: sin(x) if x.numel() else x.new_empty(0)), reference=torch.sin
    ),
    "reads bfloat16 as float16": Broken(
        "dtype_bfloat16",
        operator(lambda x: sin(x.view(torch.half) if x.itemsize == 2 else x).to(x.dtype)),
    ),
    "wrong in float16": Broken(
        "dtype_float16", operator(lambda x: sin(x) * (1.1 if x.dtype == torch.half else 1))
    ),
    "reads float64 as float32": Broken(
        "dtype_float64",
        operator(lambda x: memory(x.contiguous()).view(torch.float)[: x.numel()].view(x.shape) * 2),
    ),
    "rounds float64 to float32": Broken(
        "dtype_float64", operator(lambda x: sin(x.float()).to(x.dtype)), reference=torch.sin
    ),
    "returns float32 for float16": Broken(
        "dtype_float16", operator(lambda x: sin(x.float())), reference=torch.sin
    ),
    "backward wrong in float16": Broken(
        "dtype_float16",
        operator(sin, backward=lambda ctx, g: g if g.itemsize == 2 else sin_backward(ctx, g)),
    ),
    "accumulates in bfloat16": Broken(
        "dtype_bfloat16", operator(half_sum, fake=None), reference=lambda x: x.abs().sum(1)
    ),
    "trusts the second dtype": Broken(
        "dtype_mixed",
        operator(lambda a, b: a * memory(b).view(a.dtype)[: a.numel()].view(a.shape), BINARY),
        (X, Y),
    ),
    "differs when it needs grad": Broken(
        "inference_mode", operator(lambda x: sin(x) + x.requires_grad)
    ),
    "fake has wrong strides": Broken("fake", operator(sin, fake=torch.empty_like)),
    "fake has a fixed dtype": Broken("fake", operator(sin, fake=lambda x: torch.empty(x.shape))),
    "fake rounds a size down": Broken(
        "fake",
        operator(lambda x: sin(x[:, ::2]), fake=lambda x: x.new_empty(x.shape[0], x.shape[1] // 2)),
    ),
    "fake hides a data-dependent size": Broken(
        "fake", operator(lambda x: x[x > 0], fake=lambda x: x.new_empty(x.numel()))
    ),
    "len in the fake": Broken(
        "dynamic_shapes", operator(sin, fake=lambda x: x.new_empty(len(x), x.shape[1]))
    ),
    "int in the fake": Broken(
        "dynamic_shapes", operator(sin, fake=lambda x: x.new_empty(x.shape[0], int(x.shape[1])))
    ),
    "int of a product in the fake": Broken(
        "dynamic_shapes",
        operator(lambda x: sin(x).flatten(), fake=lambda x: x.new_empty(int(x.numel()))),
    ),
    "int of a SymInt argument": Broken(
        "dynamic_shapes",
        operator(
            lambda x, n: x.new_zeros(n),
            "(Tensor x, SymInt n) -> Tensor",
            fake=lambda x, n: x.new_empty(int(n)),
        ),
        (X, 5),
    ),
    "int for SymInt": Broken(
        "dynamic_shapes",
        low_level(
            lambda x, rows: x.reshape(rows, -1).clone(),
            "(Tensor x, int rows) -> Tensor",
            fake=lambda x, rows: x.new_empty(rows, x.numel() // rows),
        ),
        (X, 4),
    ),
    "backward is wrong": Broken("backward", operator(sin, backward=lambda ctx, g: g)),
    "backward is off by a percent": Broken(
        "backward", operator(sin, backward=lambda ctx, g: 1.01 * sin_backward(ctx, g))
    ),
    "backward is wrong, with no float64": Broken(
        "backward", operator(only_float32(sin), backward=lambda c, g: 1.05 * sin_backward(c, g))
    ),
    "backward is wrong in the tail": Broken("backward", operator(sin, backward=last_element_wrong)),
    "backward is wrong beside a kink": Broken(
        "backward", operator(lambda x: x.relu(), backward=lambda ctx, g: g)
    ),
    "backward returns None": Broken(
        "backward",
        operator(torch.mul, BINARY, backward=lambda ctx, g: (g * ctx.saved_tensors[1], None)),
        (X, Y),
    ),
    "backward drops an output": Broken(
        "backward",
        operator(
            lambda x: (sin(x), 2 * x),
            "(Tensor x) -> (Tensor, Tensor)",
            backward=lambda ctx, g, h: sin_backward(ctx, g),
        ),
    ),
    "backward has the wrong shape": Broken(
        "backward", operator(sin, backward=lambda ctx, g: g.flatten())
    ),
    "backward misreads needs_input_grad": Broken(
        "backward", operator(torch.mul, BINARY, backward=misreads_needs_input_grad), (X, Y)
    ),
    "no backward": Broken("backward", low_level(through_numpy(np.sin))),
    "backward ignores strides": Broken(
        "backward_layouts",
        operator(sin, backward=lambda ctx, g: sin_backward(ctx, memory(g).view(g.shape))),
    ),
    "backward overwrites its gradient": Broken(
        "backward_writes", operator(sin, backward=overwrites_gradient)
    ),
    "slope from setup_context": Broken(
        "double_backward",
        operator(sin, backward=lambda ctx, g: g * ctx.saved_tensors[0], setup=save_slope),
    ),
    "slope from setup_context, with no float64": Broken(
        "double_backward",
        operator(only_float32(sin), backward=lambda c, g: g * c.saved_tensors[0], setup=save_slope),
    ),
    "once_differentiable": Broken(
        "double_backward",
        operator(sin, backward=torch.autograd.function.once_differentiable(sin_backward)),
    ),
    "input kept on ctx": Broken(
        "saved_tensors", operator(sin, backward=lambda ctx, g: g * ctx.x.cos(), setup=keep_on_ctx)
    ),
    "output kept on ctx": Broken(
        "saved_tensors",
        operator(torch.exp, backward=lambda ctx, g: g * ctx.y, setup=keep_output_on_ctx),
    ),
    "slope kept in a global": Broken(
        "saved_tensors",
        operator(sin, backward=lambda c, g: g * _slopes["last"], setup=keep_globally),
    ),
    "no version bump": Broken("version_counter", low_level(doubles_in_numpy, IN_PLACE, fake=None)),
    "writes a tensor that needs grad": Broken(
        "mutation_grad", operator(doubles_in_numpy, IN_PLACE, fake=None, mutates=["x"])
    ),
    "undeclared write in one dtype": Broken("mutation", operator(scratches_input)),
    "register_autograd alone": Broken("forward_ad", operator(sin, backward=sin_backward)),
    "wrong jvp": Broken("forward_ad", with_wrong_jvp()),
    "wrong rule for the backward": Broken("func_grad", with_wrong_backward_rule()),
    "vmap ignores in_dims": Broken("vmap", operator(sin, vmap=lambda op, _, dims, x: (op(x), 0))),
    "vmap reduces over the batch": Broken(
        "vmap", operator(lambda x: x.cumsum(-1), vmap=lambda op, _, dims, x: (op(x), dims[0]))
    ),
    "vmap assumes equal in_dims": Broken(
        "vmap",
        operator(torch.mul, BINARY, vmap=lambda op, _, dims, a, b: (op(a, b), dims[0] or 0)),
        (X, Y),
    ),
    "returns its input": Broken("aliasing", operator(lambda x: x)),
    "aliases through NumPy": Broken("aliasing", operator(lambda x: torch.from_numpy(x.numpy()))),
    "aliases in one dtype": Broken("aliasing", low_level(lambda x: x.half())),
    "shared workspace": Broken("aliasing", operator(in_workspace)),
    "untagged random": Broken("randomness", operator(lambda x: x + torch.rand_like(x))),
    "untagged random, with its own generator": Broken(
        "randomness", operator(through_numpy(lambda x: np.random.default_rng().permuted(x)))
    ),
    "only a side effect": Broken(
        "side_effects", operator(lambda x: None, "(Tensor x) -> ()", fake=lambda x: None)
    ),
    "no autocast rule": Broken(
        "autocast",
        operator(torch.mm, BINARY, fake=lambda a, b: a.new_empty(a.shape[0], b.shape[1])),
        (X, Y.T.contiguous()),
    ),
    "differs when compiled": Broken("compile", differs_when_traced()),
    "loses an output when exported": Broken(
        "export",
        operator(lambda x: [sin(x), 2 * x], "(Tensor x) -> Tensor[]", fake=lambda x: [fresh(x)]),
    ),
    "fake has the wrong shape": Broken("opcheck", operator(sin, fake=lambda x: fresh(x[0]))),
}
