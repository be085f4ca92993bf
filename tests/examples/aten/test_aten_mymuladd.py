"""mymuladd against a * b + c."""

import io
import itertools

import pytest
import torch
from extension_aten.ops import mymuladd
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SHAPES = [((), ()), ((), (3,)), ((4, 1), (3,)), ((2, 1, 5), (3, 1)), ((0, 3), (3,)), ((1,), (0,))]


def reference(a, b, c):
    return a * b + c


def model(a, b):
    return mymuladd(a, b, 0.5)


def long_strides(x):
    """The stride of a dimension of size 1 means nothing."""
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def check(a, b, c=0.3):
    """Values against float64; dtype and layout against the built-in; Meta against CPU."""
    result, builtin = mymuladd(a, b, c), reference(a, b, c)
    assert_close(result, reference(a.double(), b.double(), c).to(builtin.dtype), equal_nan=True)
    assert result.numel() == 0 or long_strides(result) == long_strides(builtin)
    a, b = (torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (a, b))
    meta = mymuladd(a, b, c)
    assert (meta.shape, meta.stride(), meta.dtype) == (result.shape, result.stride(), result.dtype)


@pytest.mark.kernel
def test_layouts(dtype, layout):
    a, b = torch.randn(2, 2, 3, 5, 7, dtype=dtype)
    check(layout(a), layout(b))
    check(layout(a), b)
    check(a, layout(b))
    check(a[0, :, :1, :1], layout(b))


@pytest.mark.kernel
def test_every_pair_of_permutations():
    orders = list(itertools.permutations(range(3)))
    for first, second, shape in itertools.product(orders, orders, [(2, 3, 4), (2, 1, 4)]):
        a = torch.empty_permuted(shape, first).normal_()
        check(a, torch.empty_permuted((2, 3, 4), second).normal_())


@pytest.mark.kernel
@pytest.mark.parametrize("size", [1, 7, 33, 100_003])
def test_sizes_past_a_vector_and_a_thread(dtype, size):
    check(*torch.randn(2, size, dtype=dtype))


@pytest.mark.kernel
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_broadcasting_and_promotion(shapes):
    for first, second in itertools.product(DTYPES, DTYPES):
        a, b = torch.randn(shapes[0], dtype=first), torch.randn(shapes[1], dtype=second)
        check(a, b)
        check(b, a)


@pytest.mark.kernel
def test_a_wide_scalar_is_not_rounded_first():
    check(torch.full((3,), 1e-3, dtype=torch.float16), torch.tensor(1e5))


@pytest.mark.kernel
def test_float32_equals_eager_exactly():
    a, b = torch.randn(2, 1001)
    assert torch.equal(mymuladd(a, b, 0.3), reference(a, b, 0.3))


@pytest.mark.kernel
@pytest.mark.parametrize("c", [1, float("inf"), float("nan")])
def test_nan_and_infinity(dtype, c):
    values = torch.tensor([0, 1, -torch.inf, torch.inf, torch.nan], dtype=dtype)
    check(values[:, None], values, c)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_errors_name_the_operator(device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"mymuladd: .*broadcast.*\[2, 3\] and \[2\]"):
        mymuladd(x, x[:, 0], 1.0)
    for wrong in (torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn):
        with pytest.raises(RuntimeError, match="mymuladd: expected dtype float32"):
            mymuladd(x, x.to(wrong), 1.0)
    with pytest.raises(RuntimeError, match="mymuladd: expected a tensor, but got None"):
        mymuladd(x.requires_grad_(), None, 1.0)


def test_devices():
    meta = torch.ones(3, device="meta")
    assert mymuladd(torch.tensor(2.0), meta, 1.0).is_meta
    with pytest.raises(RuntimeError, match="mymuladd: .*one device, but got cpu and meta"):
        mymuladd(torch.ones(3), meta, 1.0)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(NotImplementedError, match="mymuladd.*SparseCPU"):
        mymuladd(torch.ones(3).to_sparse(), torch.ones(3), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("region", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_promotes(region, compile_counting):
    a, b = torch.randn(2, 5)
    with torch.autocast("cpu", dtype=region):
        for first, second in itertools.product(DTYPES, DTYPES):
            check(a.to(first), b.to(second))
        compiled, _ = compile_counting(model)
        assert_close(compiled(a.to(region), b), reference(a.to(region), b, 0.5))


def test_inference_mode():
    a = torch.randn(3, requires_grad=True)
    with torch.inference_mode():
        check(a, torch.randn(3))


@pytest.mark.kernel
@pytest.mark.parametrize("shapes", SHAPES[:4], ids=str)
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)], ids=str)
def test_first_and_second_derivatives(shapes, needs):
    a, b = (torch.randn(s).double().requires_grad_(n) for s, n in zip(shapes, needs, strict=True))
    assert gradcheck(mymuladd, (a, b, 0.5), check_batched_grad=True)
    assert gradgradcheck(mymuladd, (a, b, 0.5))


@pytest.mark.kernel
def test_backward_with_any_gradient(dtype, layout):
    inputs = torch.randn(2, 3, 4, 5, dtype=dtype).requires_grad_(), torch.randn(5).requires_grad_()
    expected = reference(*inputs, 0.5)
    grad = layout(torch.randn_like(expected))
    expected = torch.autograd.grad(expected, inputs, grad)
    assert_close(torch.autograd.grad(mymuladd(*inputs, 0.5), inputs, grad), expected)
    recomputed = checkpoint(mymuladd, *inputs, 0.5, use_reentrant=False)
    assert_close(torch.autograd.grad(recomputed, inputs, grad), expected)


@pytest.mark.parametrize("function", [mymuladd, reference], ids=["ours", "built-in"])
def test_only_what_the_backward_needs_is_saved(function):
    a, b = torch.randn(3, requires_grad=True).clone(), torch.randn(3)
    total = function(a, b, 0.5).sum()
    a.add_(1)
    total.backward(retain_graph=True)
    b.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize(
    "transform",
    [
        func.grad,
        func.jacrev,
        func.jacfwd,
        func.hessian,
        lambda f: func.vmap(func.grad(f)),
        lambda f: func.grad(lambda x: func.vmap(f)(x).sum()),
        lambda f: lambda x: func.jvp(f, (x,), (x,)),
        # Only the outer transform differentiates the operator.
        lambda f: func.grad(lambda x: func.grad(lambda y: y * f(x))(torch.tensor(1.0))),
        lambda f: func.jacfwd(lambda x: func.jacfwd(lambda y: y * f(x))(torch.tensor(1.0))),
    ],
)
def test_func_derivatives_raise_and_never_give_zeros(transform):
    with pytest.raises(RuntimeError, match=r"cannot use C\+\+ torch::autograd::Function"):
        transform(lambda x: mymuladd(x, torch.tensor(2.0), 0.5).sum())(torch.randn(3))


@pytest.mark.parametrize("grad_mode", [True, False])
def test_dual_tensors_raise(grad_mode):
    x = torch.randn(3)
    with forward_ad.dual_level(), torch.set_grad_enabled(grad_mode):
        dual = forward_ad.make_dual(x, x)
        with pytest.raises(RuntimeError, match="jvp is not implemented"):
            mymuladd(x, dual, 0.5)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("second", [torch.float32, torch.float64], ids=str)
def test_vmap_equals_a_loop(shapes, second):
    a, b = torch.randn(5, *shapes[0]), torch.randn(5, *shapes[1], dtype=second)
    for i, j in itertools.product([None, *range(a.dim())], [None, *range(b.dim())]):
        if i is None and j is None:
            continue
        x = a[0] if i is None else a.movedim(0, i)
        y = b[0] if j is None else b.movedim(0, j)
        loop = [reference(x if i is None else a[n], y if j is None else b[n], 1) for n in range(5)]
        assert_close(func.vmap(mymuladd, (i, j, None))(x, y, 1.0), torch.stack(loop))


def test_nested_vmap_and_its_backward():
    a, b = torch.randn(4, 3, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    result = func.vmap(lambda x: func.vmap(lambda y: mymuladd(x, y, 0.5))(b))(a)
    expected = reference(a[:, None], b, 0.5)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), (a, b)) for y in (result, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_one_inductor_graph_serves_all_sizes(compile_counting, order):
    compiled, counter = compile_counting(model, backend="inductor")
    for shape in [(3, 4, 5), (2, 2, 2), (33, 7, 9)]:
        a = torch.empty_permuted(shape, order).normal_().requires_grad_()
        b = torch.randn(shape[1:], requires_grad=True)
        result, expected = compiled(a, b), reference(a, b, 0.5)
        assert_close(result, expected)
        grad = torch.randn(shape)
        assert_close(*(torch.autograd.grad(y, (a, b), grad) for y in (result, expected)))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_sizes_that_depend_on_data():
    class Model(torch.nn.Module):
        def forward(self, x):
            rows = x[x[:, 0] > 0].T.contiguous().T
            return mymuladd(rows, rows, 0.5)

    exported = torch.export.export(Model(), (torch.randn(9, 3),)).module()
    for x in (torch.randn(9, 3), -torch.ones(9, 3)):
        assert_close(exported(x), Model()(x))


@pytest.mark.slow
def test_export_with_dynamic_shapes_saved_and_loaded():
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return mymuladd(a.permute(2, 0, 1), b, 0.5)

    i, j, k = torch.export.dims("i", "j", "k")
    inputs = torch.randn(3, 4, 5), torch.randn(4)
    program = torch.export.export(Model(), inputs, dynamic_shapes=[(i, j, k), (j,)])
    program = program.run_decompositions()
    assert mymuladd in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    a, b = torch.randn(7, 2, 6), torch.randn(2)
    assert_close(torch.export.load(file).module()(a, b), reference(a.permute(2, 0, 1), b, 0.5))


@pytest.mark.kernel
def test_every_float16_is_rounded_once():
    a = torch.arange(-(2**15), 2**15 - 3).short().view(torch.float16)
    for b in (a.flip(0), torch.tensor([1.7]).half()):
        expected = (a.float() * b.float() + 0.25).half()
        for pair in ((a, b), (b, a)):
            assert_close(mymuladd(*pair, 0.25), expected, rtol=0, atol=0, equal_nan=True)
