import re
import subprocess
import sys

import launches
import pytest
import torch
import torch.nn.functional as F
import triton
from contract import Functional
from extension_triton.kernels.rms_norm import (
    BACKWARD_TILES,
    rms_norm_backward_kernel,
    rms_norm_kernel,
)
from helpers import DTYPES, all_dtypes, assert_matches, assert_rounded, large, leaves
from torch._subclasses import FakeTensorMode
from triton_contract import Triton

from extension_triton import ops

op = torch.ops.extension_triton.rms_norm.default
backward_op = torch.ops.extension_triton.rms_norm_backward.default


def reference(x, weight, eps=1e-6):
    # F.rms_norm written out, since it lacks some of the higher derivatives on some devices.
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class TestRmsNorm(Triton, Functional):
    op = op
    kernels = (rms_norm_kernel, rms_norm_backward_kernel)
    aligned_shapes = [(48, n) for n in (256, 64, 1024, 4096)]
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


@pytest.mark.kernel
def test_float16_squares_do_not_overflow(backend):
    x = (1e4 * torch.randn(3, 72, device=backend)).half()
    assert_matches(ops.rms_norm, reference, (x, torch.ones_like(x[0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_the_dtype_of_x(device, dtype):
    x, weight = torch.randn(3, 8, dtype=dtype, device=device), torch.randn(8, device=device)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_matches(ops.rms_norm, reference, (x, weight))


@pytest.mark.slow
def test_a_float32_weight_on_half_precision_compiles(compiler):
    specs = [((48, 1024), torch.bfloat16), ((1024,), torch.float32)]
    assert len(compiler.build(op, specs, (), "sm_90")) == 2


def test_a_long_row_stays_accurate(backend):
    x, weight = torch.rand(2, 40_000, device=backend) + 1, torch.randn(40_000, device=backend)
    assert_matches(ops.rms_norm, reference, (x, weight))


@pytest.mark.kernel
def test_a_program_that_takes_several_tiles(backend, monkeypatch):
    monkeypatch.setattr(sys.modules[ops.rms_norm.__module__], "_MAX_PROGRAMS", 2)
    inputs = torch.randn(43, 300, device=backend), torch.randn(300, device=backend)
    assert_matches(ops.rms_norm, reference, inputs)


def test_the_weight_gradient_is_deterministic(device):
    grad, x = torch.randn(2, 30_000 if device == "cuda" else 50, 130, device=device)
    results = [backward_op(grad, x, x[0], 1e-6)[1] for _ in range(3)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.slow
def test_the_backward_has_no_atomics_and_reaches_every_tile(compiler):
    tiles = []
    for shape in sorted(TestRmsNorm.aligned_shapes):
        specs = TestRmsNorm().specs(shape, torch.float32)
        _, backward = compiler.build(op, specs, (), "sm_90")
        assert not re.search(r"\b(atom|red)\.", backward.assembly)
        tiles.append(backward.constants)
    assert tiles == [tile.kwargs for tile in [*BACKWARD_TILES, BACKWARD_TILES[-1]]]


# A length that is no multiple of 16 needs the most registers: an address for every element.
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("n", [100, 300, 4096, 4099])
def test_no_registers_are_spilled(compiler, dtype, n, tmp_path):
    builds = compiler.build(op, TestRmsNorm().specs((48, n), dtype), (), "sm_90")
    assert len(builds) == 2
    for build in builds:
        (tmp_path / "cubin").write_bytes(build.binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.findall(r"STACK:(\d+)", usage) == ["0"], f"{build.kernel}: {usage}"


def test_scratch_memory_does_not_grow_with_the_rows(device):
    sizes = []
    with launches.intercepted(lambda _, grid, given, run: sizes.append(given["partial"].numel())):
        for rows in (20_000, 200_000):
            x = torch.empty(rows, 8, device=device)
            backward_op(x, x, x[0], 1e-6)
    assert sizes[0] == sizes[1]


def test_only_a_new_row_length_or_dtype_tunes_again(device, monkeypatch):
    monkeypatch.setattr(rms_norm_kernel, "cache", {})

    def tunings_after(shape, dtype=torch.float32):
        x = torch.ones(shape, dtype=dtype, device=device)
        ops.rms_norm(x, x.new_ones(shape[-1]))
        return len(rms_norm_kernel.cache)

    assert [tunings_after(shape) for shape in [(3, 24), (1, 24), (16, 24), (2, 5, 24)]] == [1] * 4
    assert tunings_after((3, 25)) == 2
    assert tunings_after((3, 25), torch.float16) == 3


def test_eps_keeps_double_precision(device):
    x = torch.full((1, 1), 1e-30, dtype=torch.float64, device=device)
    for eps in (0.1, 1e-60):
        expected = reference(x, x[0], eps)
        torch.testing.assert_close(ops.rms_norm(x, x[0], eps), expected, rtol=1e-14, atol=0)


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
    message = re.escape(f"extension_triton::rms_norm: expected {complaint}")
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


def test_the_last_rows_beyond_2_31_elements(emulator):
    rows, n, tile = 2**21 + 3, 1024, BACKWARD_TILES[1].kwargs
    x, weight = torch.empty(rows, n, dtype=torch.float16), torch.randn(n)
    x[-3:].normal_()
    # The launcher would give the last program thousands of tiles, so launch one for each tile.
    programs = rows // tile["ROWS"] + 1
    grad_x, partial = torch.empty_like(x), torch.empty(programs, n)
    partial[-1] = 0
    with emulator.far_end():
        result = ops.rms_norm(x, weight)
        rms_norm_backward_kernel[(programs,)](x, x, weight, 1e-6, grad_x, partial, rows, n, **tile)

    tail, exact_weight = leaves([x[-3:], weight], torch.float64)
    expected = reference(tail, exact_weight)
    expected.backward(tail.detach())
    assert_rounded(result[-3:], expected, x.dtype)
    assert_rounded(grad_x[-3:], tail.grad, x.dtype)
    assert_rounded(partial[-1], exact_weight.grad, weight.dtype)


@large
def test_beyond_2_31_elements(gpu):
    x = torch.ones(2**21 + 3, 1024, dtype=torch.bfloat16, device=gpu)
    x[-2:].normal_()
    weight = torch.ones(1024, device=gpu)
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
