"""Short ways to define the small operators that these tests audit."""

import ctypes
import itertools

import numpy as np
import torch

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


def low_level(kernel, schema="(Tensor x) -> Tensor", *, fake=fresh, key="CPU"):
    """Return an operator defined with `Library`, which adds as little as C++ does."""
    name = f"op{next(_numbers)}"
    library.define(name + schema)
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
