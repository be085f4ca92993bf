"""Short ways to define the small operators that these tests audit."""

import ctypes
import itertools

import numpy as np
import torch
from torch.utils._pytree import tree_any, tree_flatten, tree_leaves, tree_map, tree_unflatten

library = torch.library.Library("audit_tests", "FRAGMENT")
_numbers = itertools.count()


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def fresh(x, *rest):
    return x.new_empty(x.shape)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*(t for t in inputs if isinstance(t, torch.Tensor)))


def operator(
    kernel,
    schema="(Tensor x) -> Tensor",
    *,
    fake=fresh,
    backward=None,
    setup=save_inputs,
    vmap=None,
    mutates=(),
    tags=(),
):
    """Return a `custom_op`."""
    name = f"audit_tests::op{next(_numbers)}"
    op = torch.library.custom_op(name, kernel, mutates_args=mutates, schema=schema, tags=tags)
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=setup)
    if vmap:
        op.register_vmap(lambda info, in_dims, *args: vmap(op, info, in_dims, *args))
    return op


def low_level(kernel, schema="(Tensor x) -> Tensor", *, fake=fresh, key="CPU", tags=()):
    """Return an operator defined with `Library`, which adds as little as C++ does."""
    name = f"op{next(_numbers)}"
    library.define(name + schema, tags=tags)
    library.impl(name, kernel, key)
    if fake:
        torch.library.register_fake(f"audit_tests::{name}", fake, lib=library)
    return getattr(torch.ops.audit_tests, name).default


def memory(t):
    """Return the memory at `t.data_ptr()` as a flat tensor, as a C kernel sees it."""
    if not t.numel():
        return t.new_empty(0)
    buffer = (ctypes.c_char * (t.numel() * t.element_size())).from_address(t.data_ptr())
    return torch.frombuffer(buffer, dtype=t.dtype)


def through_numpy(function):
    """Return a kernel that autograd cannot see into."""

    def kernel(*tensors):
        result = function(*(t.detach().numpy() for t in tensors))
        return torch.from_numpy(np.array(result, order="C"))

    return kernel


def sin(x):
    return x.contiguous().sin()


def sin_backward(ctx, grad):
    return grad * ctx.saved_tensors[0].cos()


def as_custom_op(op):
    """Return an ATen operator as a user would define it, and whether it is only for inference."""
    text = str(op._schema)
    arguments, _, returns = text[text.index("(") :].rpartition(" -> ")
    writes = [a.name for a in op._schema.arguments if a.is_write]
    schema = arguments + " -> ()" if writes else f"{arguments} -> {returns}".replace("(a)", "")

    def kernel(*args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            result = op(*args, **kwargs)
        dense = torch.contiguous_format
        return None if writes else tree_map(lambda t: t.clone(memory_format=dense), result)

    def setup(ctx, inputs, output, keyword_only_inputs=None):
        leaves, ctx.spec = tree_flatten((inputs, keyword_only_inputs or {}))
        ctx.others = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(t if isinstance(t, torch.Tensor) else None for t in leaves))

    def backward(ctx, *grads):
        leaves = [o if t is None else t for t, o in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, t in enumerate(leaves) if getattr(t, "requires_grad", False)]

        def floats(*tensors):
            changed = dict(enumerate(leaves)) | dict(zip(wanted, tensors, strict=True))
            args, kwargs = tree_unflatten(list(changed.values()), ctx.spec)
            return [t for t in tree_leaves(op(*args, **kwargs)) if t.is_floating_point()]

        pull = torch.func.vjp(floats, *(leaves[i] for i in wanted))[1]
        found = dict(zip(wanted, pull([g for g in grads if g.is_floating_point()]), strict=True))
        inputs = tree_unflatten([found.get(i) for i in range(len(leaves))], ctx.spec)[0]
        return tuple(g if tree_any(lambda t: t is not None, g) else None for g in inputs)

    tags = [tag for tag in op.tags if tag == torch.Tag.nondeterministic_seeded]
    wrapped = low_level(kernel, schema, fake=kernel, key="CompositeExplicitAutograd", tags=tags)
    if not writes and not tags:
        torch.library.register_autograd(wrapped, backward, setup_context=setup, lib=library)
    return wrapped, bool(writes or tags)
