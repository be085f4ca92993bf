"""Defining and calling an operator, mutation, vmap and autocast."""

import cProfile

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from .entries import compiled, defined, error, operator, square, symptom, text_of


def clear(x: Tensor) -> None:
    x.zero_()


def through_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy() ** 2)


@error("infer_schema(func): Parameter ... has unsupported type")
def dict_argument():
    def kernel(x: Tensor, options: dict[str, int]) -> Tensor: ...

    operator(kernel)


@error("must have a type annotation")
def no_annotation():
    operator(lambda x: x * x)


@error("missing 1 required keyword-only argument: 'mutates_args'")
def no_mutates_args():
    torch.library.custom_op("trouble::undeclared", square)


@error("Functions without tensor inputs are required to have a")
def factory_with_no_device():
    def ones(n: int) -> Tensor: ...

    operator(ones, device_types="cpu")


@error("Expected a value of type ... for argument")
def list_for_a_tensor():
    operator()([1.0, 2.0])


@error("Can't call numpy() on Tensor that requires grad")
def numpy_of_a_parameter():
    through_numpy(torch.ones(1, requires_grad=True))


@error("not implemented for 'Half'")
def no_case_for_the_dtype():
    torch.linalg.cholesky(torch.eye(2).half())  # its kernel uses one of those macros


@error("expected scalar type ... but found")
def pointer_of_another_dtype():
    weight = torch.ones(2, dtype=torch.float64)
    torch.nn.functional.nll_loss(torch.ones(1, 2), torch.tensor([0]), weight)


@error("missing 1 required positional argument")
def fake_without_the_default():
    op = defined("(Tensor x, Tensor? bias=None) -> Tensor", square)
    torch.library.register_fake(op, lambda x, bias: x.new_empty(x.shape))
    x = torch.ones(1, device="meta")
    op(x, x)
    op(x, None)


@error("Could not run ... with arguments from the ... backend")
def no_kernel_for_the_device():
    operator(device_types="cuda")(torch.ones(3))


@symptom("Results are wrong for a transposed or sliced input")
def strides_ignored():
    def raw(x: Tensor) -> Tensor:
        return square(x.as_strided([x.numel()], [1])).view(x.shape)

    op, x = operator(raw), torch.randn(3, 4)
    assert_close(op(x), x * x)
    for view in (x.T, x[:, ::2]):
        assert not torch.allclose(op(view), view * view)
        assert_close(op(view.contiguous()), view * view)


@symptom("The operator is slower than the PyTorch code that it replaced")
def call_overhead():
    def calls(function):  # counted, because a time is no basis for a test
        x = torch.ones(1)
        function(x)
        with cProfile.Profile() as profile:
            function(x)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(operator()) > calls(defined("(Tensor x) -> Tensor", square)) > calls(square)


@error("The output of this custom operator (1) must not also be an input")
def returns_a_view():
    def flatten(x: Tensor) -> Tensor:
        return x.view(-1)

    operator(flatten)(torch.ones(2, 3))


@error("Argument ... is not defined as mutable but was mutated")
def undeclared_write():
    torch.library.opcheck(operator(clear, fake=lambda x: None), (torch.ones(3),))


@error("Cannot register autograd formula for non-functional operator")
def formula_for_a_write():
    operator(clear, fake=None, backward=lambda grad, x: None, mutates_args={"x"})


@error("auto_functionalized_v2 was not removed")
def write_beside_an_unsupported_dtype():
    def clear_first(x: Tensor, other: Tensor) -> None:
        x.zero_()

    op = operator(clear_first, fake=None, mutates_args={"x"})
    real, z = torch.ones(2), torch.ones(2, dtype=torch.complex64)
    scales = torch.ones(2).to(torch.float8_e8m0fnu)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # skips a slow probe of the CPU
        for arguments in [(real, scales), (z, real)]:
            with pytest.raises(RuntimeError, match="was not removed") as caught:
                compiled(op, backend="inductor")(*arguments)
        fixed = compiled(lambda x, scales: op(x, scales.view(torch.uint8)), backend="inductor")
        fixed(torch.view_as_real(z), scales)
    assert not z.any()
    return text_of(caught.value)


@error("in mutates_args were not found in the custom op's signature")
def misspelt_argument():
    operator(clear, fake=None, mutates_args={"cache"})


@symptom("A compiled write lands in the wrong part of a cache")
def offset_of_a_view_is_lost():
    def clear_layer(x: Tensor, layer: int) -> None:
        x[layer].zero_()

    view, whole = (operator(f, fake=None, mutates_args={"x"}) for f in (clear, clear_layer))
    for step, expected in [(lambda x: view(x[1]), [0, 1]), (lambda x: whole(x, 1), [1, 0])]:
        caches = torch.ones(2, 3, 4)
        with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
            compiled(step, backend="inductor", dynamic=True)(caches)
        assert caches[:, 0, 0].tolist() == expected


@symptom("A write or a side effect disappears under torch.compile")
def dead_code():
    for declared, expected in [((), 1), ({"x"}, 0)]:
        x = torch.ones(1)
        compiled(operator(clear, fake=lambda x: None, mutates_args=declared))(x)
        assert x.item() == expected


@symptom("Gradients are wrong after an in-place operator")
def no_version_bump():
    def gradient(kernel):
        weight, x = torch.ones(1, requires_grad=True), torch.ones(1)
        loss = weight * x
        defined("(Tensor(a!) x) -> ()", kernel)(x)
        return torch.autograd.grad(loss, weight)[0].item()

    def raw(x):
        x.numpy()[:] = 0

    def counted(x):
        raw(x)
        torch.autograd.graph.increment_version(x)

    assert gradient(raw) == 0  # the true gradient is 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(counted)


@symptom("An earlier result changes when the operator is called again")
def shared_workspace():
    workspace = torch.empty(1)

    def reusing(x: Tensor) -> Tensor:
        return torch.mul(x, x, out=workspace)

    for op, expected in [(operator(reusing), [9, 9]), (operator(), [4, 9])]:
        results = [op(torch.tensor([value])) for value in (2.0, 3.0)]
        assert torch.cat(results).tolist() == expected


@error("Batching rule not implemented for")
def vmap_over_a_write():
    torch.vmap(operator(clear, fake=None, mutates_args={"x"}))(torch.ones(2, 3))


@symptom("vmap is wrong unless the batch is dimension 0")
def in_dims_ignored():
    wrong, right, x = operator(), operator(), torch.randn(3, 3)
    wrong.register_vmap(lambda info, in_dims, x: (wrong(x), 0))
    right.register_vmap(lambda info, in_dims, x: (right(x), in_dims[0]))
    assert_close(torch.vmap(wrong)(x), x * x)
    assert not torch.allclose(torch.vmap(wrong, in_dims=1)(x), (x * x).T)
    assert_close(torch.vmap(right, in_dims=1)(x), (x * x).T)


@error("Got unsupported ScalarType BFloat16")
def bfloat16_reaches_numpy():
    with torch.autocast("cpu", torch.bfloat16):
        operator(through_numpy)(torch.eye(2) @ torch.eye(2))


@symptom("Eager and compiled code give different dtypes under autocast")
def no_autocast_rule():
    def matrix_square(x: Tensor) -> Tensor:
        return x @ x

    def dtypes():
        with torch.autocast("cpu", torch.bfloat16):
            return [function(torch.eye(2)).dtype for function in (op, compiled(op))]

    op = operator(matrix_square)
    assert dtypes() == [torch.bfloat16, torch.float32]
    op.register_autocast("cpu", torch.bfloat16)
    assert dtypes() == [torch.bfloat16, torch.bfloat16]


@symptom("A write to a cache is lost under autocast")
def cast_cache():
    def store(cache: Tensor, values: Tensor) -> None:
        cache.copy_(values)

    def own_rule(cache, values):
        with torch.autocast("cpu", enabled=False):
            fixed(cache, values.float())

    lost, fixed = (operator(store, fake=None, mutates_args={"cache"}) for _ in range(2))
    lost.register_autocast("cpu", torch.float32)
    torch.library.impl(fixed._qualname, "AutocastCPU", own_rule)
    for op, expected in [(lost, 0), (fixed, 1)]:
        cache = torch.zeros(1, dtype=torch.bfloat16)
        with torch.autocast("cpu"):
            op(cache, torch.ones(1))
        assert cache == expected
