"""mysquare against x * x."""

import itertools

import pytest
import torch
from extension_aten.ops import mysquare
from torch import func
from torch.testing import assert_close


@pytest.mark.kernel
def test_layouts(dtype, layout):
    x = layout(torch.randn(2, 3, 5, 7, dtype=dtype))
    assert_close(mysquare(x), x * x, rtol=0, atol=0, check_stride=True)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(), (0, 3), (100_003,)], ids=str)
def test_sizes(dtype, shape):
    x = torch.randn(shape, dtype=dtype)
    assert_close(mysquare(x), x * x)


@pytest.mark.kernel
def test_nan_and_infinity(dtype):
    x = torch.tensor([torch.nan, -torch.inf, torch.finfo(dtype).max], dtype=dtype)
    assert_close(mysquare(x), x * x, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_dtypes_are_refused(device):
    with pytest.raises(RuntimeError, match="mysquare: expected dtype float32.*but got Long"):
        mysquare(torch.arange(3, device=device))


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
def test_func_derivatives_raise_and_never_give_zeros(transform):
    with pytest.raises(RuntimeError, match=r"cannot use C\+\+ torch::autograd::Function"):
        transform(mysquare)(torch.randn(3))


@pytest.mark.parametrize("outer, inner", list(itertools.product([0, 1, 2, -1], [0, 1])))
def test_vmap_over_any_dimension(outer, inner):
    x = torch.randn(2, 3, 4)
    assert_close(func.vmap(mysquare, outer)(x), (x * x).movedim(outer, 0))
    nested = func.vmap(func.vmap(mysquare, inner, inner), outer, outer)
    assert_close(nested(x), x * x)


def test_vmap_calls_the_kernel_once():
    x = torch.randn(50, 3)
    with torch.profiler.profile() as profile:
        func.vmap(mysquare)(x)
    assert [event.name for event in profile.events()].count("aten::empty") == 1


def test_an_input_from_an_outer_vmap():
    """The input's level is not the running vmap's, and another transform lies between the two."""

    def per_sample_gradients(square):
        def loss(weights, sample):
            return func.vmap(lambda weight: weight * square(sample))(weights).sum()

        return func.vmap(func.grad(loss), (None, 0))

    weights, samples = torch.randn(4), torch.randn(5, 3)
    expected = per_sample_gradients(torch.square)(weights, samples)
    assert_close(per_sample_gradients(mysquare)(weights, samples), expected)


def test_backward_through_vmap():
    x = torch.randn(3, 4, requires_grad=True)
    func.vmap(mysquare, 1)(x).sum().backward()
    assert_close(x.grad, 2 * x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, smallest",
    [
        (lambda x: mysquare(x.T).T.clone(), (2, 2)),
        # Not square: there torch 2.16 compiles this vmap again, for torch.square too.
        (lambda x: func.vmap(mysquare, 1)(x.T), (2, 3)),
    ],
    ids=["plain", "vmap"],
)
def test_one_graph_serves_all_sizes(compile_counting, function, smallest):
    compiled, counter = compile_counting(function)
    for shape in [(3, 4), smallest, (33, 7)]:
        x = torch.randn(shape)
        assert_close(compiled(x), x * x)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_on_the_bare_library(run_on_bare_library):
    run_on_bare_library("""
        from torch.testing import assert_close

        class Model(torch.nn.Module):
            def forward(self, x):
                return ops.mysquare(x)

        x = torch.randn(4, 3)
        assert ops.mysquare(x.to("meta")).shape == x.shape
        assert_close(torch.vmap(ops.mysquare, 1, 1)(x), x * x)
        assert_close(torch.compile(Model(), backend="aot_eager", fullgraph=True)(x), x * x)
        assert_close(torch.export.export(Model(), (x,)).module()(x), x * x)
    """)
