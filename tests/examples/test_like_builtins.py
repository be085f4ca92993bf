"""Uses of a built-in that are easy to forget, tried on every template that has the function."""

import importlib
import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import extension_aten


@pytest.fixture(params=["extension_cpp", "extension_triton"])
def package(request):
    if request.param == "extension_triton":
        pytest.importorskip("triton", reason="Triton is not installed")
    return importlib.import_module(request.param)


@pytest.fixture
def randn(package):
    return lambda *shape, **options: torch.randn(shape, device=package.kernel_device(), **options)


@pytest.mark.slow
def test_compiled_autograd(package, randn):
    x, weight = randn(2, 3, requires_grad=True), randn(3, requires_grad=True)
    loss = package.ops.rms_norm(package.ops.mymuladd(x, x, 1.0), weight).sum()
    expected = torch.autograd.grad(F.rms_norm(x * x + 1, [3], weight, 1e-6).sum(), [x, weight])
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close((x.grad, weight.grad), expected)


def test_symbolic_trace(package, randn):
    def function(x, weight):
        y = package.ops.rms_norm(package.ops.mymuladd(x, weight, 1.0), weight)
        return package.ops.rms_norm(y, None, None)

    inputs = randn(2, 3), randn(3)
    assert_close(torch.fx.symbolic_trace(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_symbolic_trace_of_the_other_cpp_operators():
    from extension_cpp import ops

    def function(x, index, offsets, cache, out):
        y = ops.segment_softmax(ops.scatter_add(ops.mymul(x, x), index, 2), offsets)
        ops.myadd_out(y, y, out)
        ops.kv_cache_write(cache, out, index)

    inputs = torch.randn(2, 3), torch.tensor([1, 0]), torch.tensor([0, 2])
    traced, eager = ([torch.zeros(1, 2, 3), torch.zeros(2, 3)] for _ in range(2))
    torch.fx.symbolic_trace(function)(*inputs, *traced)
    function(*inputs, *eager)
    assert eager[0].all()
    assert_close(traced, eager)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_none_means_what_it_means_to_the_built_in(package, randn, dtype):
    x, weight = randn(2, 3, dtype=dtype) * 1e-4, randn(3, dtype=dtype)  # small, so that eps matters
    assert_close(package.ops.rms_norm(x, weight, None), F.rms_norm(x, [3], weight, None))
    assert_close(package.ops.rms_norm(x, None), F.rms_norm(x, [3], None, 1e-6))


def test_a_nested_tensor_is_refused_by_name(package, randn):
    x = torch.nested.nested_tensor([randn(2, 3), randn(1, 3)])
    with pytest.raises(NotImplementedError, match=f"{package.__name__}::mymuladd: .*nested"):
        package.ops.mymuladd(x, x, 1.0)


def reloaded(function):
    torch.save(function, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", ["extension_cpp", "extension_aten"])
def test_functions_can_be_pickled(name):
    function = importlib.import_module(name).ops.mymuladd
    assert reloaded(function) is function


def test_a_parameter_is_not_taken_for_a_number(package, randn):
    x, c = randn(3, requires_grad=True), torch.nn.Parameter(torch.tensor(1.5))
    with pytest.raises(TypeError, match=f"{package.__name__}::mymuladd: .*c .*float"):
        package.ops.mymuladd(x, x, c)


def test_nor_by_the_aten_template():
    x, c = torch.ones(3), torch.nn.Parameter(torch.tensor(1.5))
    ops, refused = extension_aten.ops, pytest.raises(TypeError, match="extension_aten.*type float")
    for call in [
        lambda: ops.mymuladd(x, x, c),
        lambda: torch.ops.extension_aten.mymuladd.default(x, x, c=c),
        lambda: ops.mynormal(c, 1.0, [2]),
        lambda: torch.func.jvp(lambda c: ops.mymuladd(x, x, c), (c.detach(),), (c.detach(),)),
    ]:
        with refused:
            call()
    assert ops.mymuladd(x, x, c.detach()).tolist() == [2.5] * 3  # there is nothing to lose
