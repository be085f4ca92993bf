"""`register_derivatives` on signatures that none of the examples has."""

import itertools
import weakref

import pytest
import torch
from extension_cpp._derivatives import register_derivatives
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

from extension_cpp import ops

LIBRARY = torch.library.Library("signatures", "FRAGMENT")
NUMBERS = itertools.count()


def define(signature, kernel):
    name = f"op{next(NUMBERS)}"
    LIBRARY.define(name + signature)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.signatures, name).default


def leaves(n):
    return [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(n)]


def assert_differentiates(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)

    def loss(*inputs):
        return sum(t.sin().sum() for t in torch.utils._pytree.tree_leaves(function(*inputs)))

    expected = torch.autograd.grad(loss(*inputs), inputs)
    assert_close(func.grad(loss, tuple(range(len(inputs))))(*inputs), expected)


def test_without_a_jvp_forward_mode_raises():
    op = define("(Tensor x) -> Tensor", lambda x: 3 * x)
    register_derivatives(op, lambda ctx, grad: 3 * grad)
    (x,) = leaves(1)
    assert gradcheck(op, [x])
    assert_close(func.grad(lambda x: op(x).sum())(x), torch.full_like(x, 3))
    with pytest.raises(NotImplementedError, match=f"{op.name()} has no forward-mode derivative"):
        func.jvp(op, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="given no jvp"):
        op(forward_ad.make_dual(x.detach(), x.detach()))


def test_an_optional_tensor_and_keyword_only_arguments():
    def kernel(x, bias=None, *, scale=2.0):
        return x * scale + (0 if bias is None else bias)

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.scale, ctx.has_bias = keyword_only_inputs["scale"], inputs[1] is not None

    def jvp(inputs, tangents):
        x, bias, _ = tangents
        return (0 if x is None else x * inputs[2]) + (0 if bias is None else bias)

    op = define("(Tensor x, Tensor? bias=None, *, float scale=2.0) -> Tensor", kernel)
    register_derivatives(
        op,
        lambda ctx, grad: (grad * ctx.scale, grad if ctx.has_bias else None),
        jvp,
        setup_context=setup_context,
    )
    assert_differentiates(op, leaves(1))
    assert_differentiates(lambda x, bias: op(x, bias, scale=5.0), leaves(2))


def test_a_keyword_only_tensor_needs_its_gradient():
    def kernel(x, *, shift):
        return x + shift

    forgets, remembers = (define("(Tensor x, *, Tensor shift) -> Tensor", kernel) for _ in "12")
    register_derivatives(remembers, lambda ctx, grad: (grad, grad))
    register_derivatives(forgets, lambda ctx, grad: grad)
    x, shift = leaves(2)
    assert gradcheck(lambda x, shift: remembers(x, shift=shift), (x, shift))
    assert gradcheck(lambda x: forgets(x, shift=shift.detach()), [x])
    with pytest.raises(RuntimeError, match="the backward returned 1 values, but 2 are needed"):
        forgets(x, shift=shift).sum().backward()


@pytest.mark.parametrize("kind", ["Tensor[]", "Tensor?[]"])
def test_lists_in_and_out(kind):
    def kernel(xs, factors):
        return [x * f for x, f in zip(xs, factors, strict=True) if x is not None], torch.tensor(7)

    def setup_context(ctx, inputs, output):
        ctx.given, ctx.factors = [x is not None for x in inputs[0]], inputs[1]

    def backward(ctx, grads, no_grad):
        assert [len(ctx.needs_input_grad[0]), ctx.needs_input_grad[1]] == [len(ctx.given), False]
        rest = iter(grads)
        grads = [next(rest) if given else None for given in ctx.given]
        return [g if g is None else g * f for g, f in zip(grads, ctx.factors, strict=True)], None

    def jvp(inputs, tangents):
        each = zip(*inputs, tangents[0], strict=True)
        return [x * 0 if t is None else t * f for x, f, t in each if x is not None], None

    op = define(f"({kind} xs, float[] factors) -> (Tensor[], Tensor)", kernel)
    register_derivatives(op, backward, jvp, setup_context=setup_context)
    middle = None if "?" in kind else torch.ones(3, dtype=torch.float64)
    assert_differentiates(lambda a, b: tuple(op([a, middle, b], [2.0, 3.0, 4.0])[0]), leaves(2))


def test_a_list_of_the_wrong_length_is_reported():
    op = define("(Tensor[] xs) -> Tensor", sum)
    register_derivatives(op, lambda ctx, grad: [grad])
    with pytest.raises(RuntimeError, match="must return a list of 2 for a list of 2 tensors"):
        op(leaves(2)).sum().backward()


@pytest.mark.slow
def test_a_list_under_compile():
    op = define("(Tensor?[] xs, *, int n=1) -> Tensor", lambda xs, *, n=1: n * xs[0] + xs[2])
    register_derivatives(op, lambda ctx, grad: [2 * grad, None, grad])
    a, b = leaves(2)
    torch.compile(
        lambda: op([a, None, b], n=2).sum(), backend="aot_eager", fullgraph=True
    )().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2] * 3, [1] * 3)


def test_the_graph_keeps_only_the_inputs_that_were_saved():
    a, b = torch.ones(3, requires_grad=True) * 2, torch.ones(3)
    y, unsaved = ops.mymuladd(a, b, 1.0), weakref.ref(a)  # a's gradient needs b alone
    del a
    assert unsaved() is None
    assert y.grad_fn is not None
