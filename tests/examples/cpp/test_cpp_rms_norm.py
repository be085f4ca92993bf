import re

import pytest
import torch
import torch.nn.functional as F
from contract import Functional
from helpers import DTYPES, all_dtypes, assert_matches, assert_rounded, large, leaves
from torch._subclasses import FakeTensorMode

from extension_cpp import ops

op = torch.ops.extension_cpp.rms_norm.default
backward_op = torch.ops.extension_cpp.rms_norm_backward.default


def reference(x, weight, eps=1e-6):
    # F.rms_norm written out, since it lacks some of the higher derivatives on some devices.
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class TestRmsNorm(Functional):
    op = op
    sizes = [(5,), (2, 3, 4, 8), *Functional.sizes]

    def function(self, x, weight):
        return ops.rms_norm(x, weight)

    def reference(self, x, weight):
        return reference(x, weight)

    def shapes(self, shape):
        return shape, shape[-1:]


@pytest.mark.kernel
@pytest.mark.parametrize("eps", [0.0, 1e-6, 0.5])
def test_it_is_the_built_in(backend, eps):
    def built_in(x, weight):
        return F.rms_norm(x, weight.shape, weight, eps)

    inputs = torch.randn(3, 4, 37, device=backend), torch.randn(37, device=backend)
    assert_matches(lambda x, weight: ops.rms_norm(x, weight, eps), built_in, inputs)


@pytest.mark.kernel
@all_dtypes
def test_a_weight_of_another_dtype(backend, dtype):
    for other in [torch.float32] if dtype == torch.float64 else set(DTYPES) - {torch.float64}:
        for n in (40, 37):
            x, weight = torch.randn(6, n, dtype=dtype), torch.randn(n, dtype=other)
            assert_matches(ops.rms_norm, reference, (x.to(backend), weight.to(backend)))


# On CUDA a row gets a part of a warp, a warp, several warps, the largest block, or several blocks.
# No number of rows here fills the last block, and with no eps a thread that has no row makes NaN.
@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(70, 2), (37, 24), (43, 128), (23, 257), (27, 776), (7, 2049), (2, 8192), (7, 8193)]
    + [(2, 32_776), (1, 70_001)],
    ids=str,
)
def test_each_way_to_share_out_a_row(backend, dtype, shape):
    x, weight = torch.randn(shape, dtype=dtype), torch.randn(shape[1], dtype=dtype)
    x += x.sign()  # away from 0, where the gradient has no bound
    assert_matches(
        lambda x, weight: ops.rms_norm(x, weight, 0.0),
        lambda x, weight: reference(x, weight, 0.0),
        (x.to(backend), weight.to(backend)),
    )


@pytest.mark.kernel
def test_float16_squares_do_not_overflow(backend):
    x = (1e4 * torch.randn(3, 72, device=backend)).half()
    assert_matches(ops.rms_norm, reference, (x, torch.ones_like(x[0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_the_dtype_of_x(device, dtype):
    x, weight = torch.randn(3, 8, dtype=dtype, device=device), torch.randn(8, device=device)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_matches(ops.rms_norm, reference, (x, weight))


# Each row's 1 / rms is rounded once, in both kernels. With only a few rows, luck would decide.
@pytest.mark.parametrize("shape", [(16, 1 << 18), (1 << 17, 16), (256, 1027)], ids=str)
def test_as_accurate_as_pytorch(shape):
    def results(f, dtype):
        x, weight = leaves(inputs, dtype)
        y = f(x, weight)
        return y, *torch.autograd.grad(y, (x, weight), grad.to(dtype))

    def built_in(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    inputs, grad = (torch.rand(shape) + 1, torch.randn(shape[-1])), torch.rand(shape)
    exact = results(built_in, torch.float64)
    ours, theirs = (results(f, torch.float32) for f in (ops.rms_norm, built_in))
    for our, their, wanted in zip(ours, theirs, exact, strict=True):
        assert (our - wanted).norm() <= (their - wanted).norm()


def test_the_weight_gradient_is_deterministic(device):
    grad, x = torch.randn(2, 3000, 130, device=device)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3, 3):
            torch.set_num_threads(count)
            results.append(backward_op(grad, x, x[0], 1e-6)[1])
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("shape", [(300, 24), (50, 520), (3, 33_000)], ids=str)
def test_the_order_of_cuda_threads_changes_no_bit(emulated, shape):
    grad, x = torch.randn(2, *shape)
    results = []
    for reverse in (False, True):
        with emulated(reverse=reverse):
            results.append((op(x, x[0], 1e-6), *backward_op(grad, x, x[0], 1e-6)))
    assert all(map(torch.equal, *results))


def test_only_the_inputs_are_saved(device):
    x, weight = leaves([torch.randn(4, 8, device=device), torch.randn(8, device=device)])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ops.rms_norm(x, weight)
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), weight.data_ptr()]


def test_half_precision_with_a_batch_of_weights_rounds_once(device):
    x, weights = torch.randn(2, 3, 40, dtype=torch.bfloat16, device=device)
    ours = torch.vmap(ops.rms_norm, (None, 0))(x, weights)
    assert_rounded(ours, reference(x.double(), weights.double()[:, None]), torch.bfloat16)


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        (((2, 3), (4,)), "weight to have shape [3], but got [4]"),
        (((2, 3), (2, 3)), "weight to have shape [3], but got [2, 3]"),
        (((2, 3), ()), "weight to have shape [3], but got []"),
        (((), (1,)), "x to have at least one dimension, but got shape []"),
    ],
)
def test_kernel_and_fake_give_one_error(backend, shapes, complaint):
    message = re.escape(f"extension_cpp::rms_norm: expected {complaint}")
    inputs = [torch.ones(shape, device=backend) for shape in shapes]
    with pytest.raises(RuntimeError, match=message):
        ops.rms_norm(*inputs)
    with FakeTensorMode() as mode, pytest.raises(RuntimeError, match=message):
        ops.rms_norm(*map(mode.from_tensor, inputs))
    with pytest.raises(RuntimeError, match=message):
        torch.vmap(ops.rms_norm, (0, None))(inputs[0][None], inputs[1])


def test_the_backward_checks_its_gradient(backend):
    x = torch.ones(2, 3, device=backend)
    with pytest.raises(RuntimeError, match=r"grad to have shape \[2, 3\], but got \[3\]"):
        backward_op(x[0], x, x[0], 1e-6)


def test_the_last_row_beyond_2_31_elements(far_end):
    x, weight = torch.empty(3 * 2**20, 1024, dtype=torch.float16), torch.randn(1024)
    x[-1].normal_()
    row, exact_weight = leaves([x[-1], weight], torch.float64)
    expected = reference(row, exact_weight)
    expected.backward(row.detach())
    assert_rounded(ops.rms_norm(x, weight)[-1], expected, x.dtype)
    assert_rounded(backward_op(x, x, weight, 1e-6)[0][-1], row.grad, x.dtype)


@large
def test_beyond_2_31_elements(device):
    x = torch.ones(2**21 + 3, 1024, dtype=torch.bfloat16, device=device)
    x[-2:].normal_()
    weight = torch.ones(1024, device=device)
    tail, exact_weight = leaves([x[-3:], weight], torch.float64)
    expected = reference(tail, exact_weight)
    assert_rounded(ops.rms_norm(x, weight)[-3:], expected, x.dtype)

    grad = torch.zeros_like(x)
    grad[-3:].normal_()
    grad_x, grad_weight = backward_op(grad, x, weight, 1e-6)
    expected.backward(grad[-3:].double())
    assert_rounded(grad_x[-3:], tail.grad, x.dtype)
    assert_rounded(grad_weight, exact_weight.grad, weight.dtype)


def test_a_tensor_is_not_taken_for_a_number():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match="type float, but got Tensor"):
        ops.rms_norm(x, x, x.sum())
