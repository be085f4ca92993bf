"""What a binary elementwise operator must do besides: broadcast, promote, and copy nothing."""

import itertools
import re

import pytest
import torch
from contract import Functional
from helpers import DTYPES, LAYOUTS, assert_matches, assert_rounded, leaves
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close


class Binary(Functional):
    sizes = [(), *Functional.sizes]

    def shapes(self, shape):
        return shape, shape

    def raw(self, a, b):
        return self.op(a, b, *self.constants)

    @pytest.mark.parametrize("layout", ["contiguous", "transposed", "channels_last", "misaligned"])
    def test_dense_inputs_are_not_copied(self, device, layout):
        a, b = map(LAYOUTS[layout], self.inputs((2, 3, 4, 5), device))
        with torch.autograd.profiler.profile() as profile:
            result = self.function(a, b)
        assert result.stride() == a.stride()
        assert "aten::copy_" not in [event.name for event in profile.function_events]

    @pytest.mark.parametrize(
        "shapes", [((3, 5), (5,)), ((3, 1), (1, 5)), ((), (4,)), ((0, 1), (3,))], ids=str
    )
    def test_broadcasting(self, device, shapes):
        for order in (shapes, shapes[::-1]):
            inputs = [torch.randn(shape, device=device) for shape in order]
            assert_matches(self.function, self.reference, inputs)
            batched = [torch.stack([t, -t]) for t in inputs]
            assert_close(torch.vmap(self.function)(*batched), torch.vmap(self.reference)(*batched))

    @pytest.mark.slow
    def test_broadcasting_makes_one_graph(self, device):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(self.function, backend=counter, fullgraph=True, dynamic=True)
        for m, n in [(5, 7), (3, 3), (2, 9)]:
            inputs = torch.randn(m, n, device=device), torch.randn(n, device=device)
            assert_matches(compiled, self.reference, inputs)
        assert counter.frame_count == 1

    @pytest.mark.parametrize("shapes", [((9,), (9,)), ((9,), ()), ((), (9,)), ((), ())], ids=str)
    def test_type_promotion(self, device, shapes):
        for dtypes in itertools.product(DTYPES, DTYPES):
            a, b = leaves(
                torch.randn(s, dtype=d, device=device) for s, d in zip(shapes, dtypes, strict=True)
            )
            result = self.function(a, b)
            assert_rounded(
                result, self.reference(a.double(), b.double()), self.reference(a, b).dtype
            )
            result.sum().backward()
            assert (a.grad.dtype, b.grad.dtype) == dtypes

    def test_a_0_dim_cpu_tensor_is_a_number(self, device):
        a, b = torch.full((3,), 2.0**-10, dtype=torch.float16, device=device), torch.tensor(1e5)
        assert_rounded(self.function(a, b), self.reference(a.double(), b), torch.float16)

    def test_autocast_promotes(self, device):
        for dtypes in itertools.product([torch.float32, torch.bfloat16], repeat=2):
            a, b = (torch.randn(9, dtype=dtype, device=device) for dtype in dtypes)
            exact = self.reference(a.double(), b.double())
            with torch.autocast(device, dtype=torch.bfloat16):
                for f in (self.function, self.raw):
                    assert_rounded(f(a, b), exact, self.reference(a, b).dtype)

    def test_a_missing_tangent_is_not_a_zero(self, device):
        a, b = torch.tensor([[torch.inf], [2.0]], device=device)
        ours, expected = (
            torch.func.jvp(lambda a, f=f: f(a, b), (a,), (b,))
            for f in (self.function, self.reference)
        )
        assert_close(ours, expected)

    def test_an_input_that_no_gradient_needs_may_change(self, device):
        leaf, b = self.inputs((3,), device)
        a = leaf.requires_grad_().clone()
        result, expected = self.function(a, b), self.reference(a, b)
        a.add_(1)
        grads = [torch.autograd.grad(t.sum(), leaf, retain_graph=True) for t in (result, expected)]
        assert_close(*grads)

    @pytest.mark.parametrize(
        ("b", "complaint"),
        [
            (torch.ones(4), "shape [3], but got [4]"),
            (torch.ones(3, 1), "shape [3], but got [3, 1]"),
            (torch.ones(3).double(), "dtype torch.float32, but got torch.float64"),
        ],
    )
    def test_kernel_and_fake_give_one_error(self, backend, b, complaint):
        message = re.escape(f"{self.op.name()}: expected b to have {complaint}")
        inputs = torch.ones(3, device=backend), b.to(backend)
        with pytest.raises(RuntimeError, match=message):
            self.raw(*inputs)
        with FakeTensorMode() as mode, pytest.raises(RuntimeError, match=message):
            self.raw(*map(mode.from_tensor, inputs))

    def test_bad_arguments_to_the_function(self, device):
        a, name = torch.ones(3, device=device), self.op.name()
        with pytest.raises(RuntimeError, match=rf"{name}: .*broadcasts with \[3\], but got \[4\]"):
            self.function(a, a.new_ones(4))
        with pytest.raises(TypeError, match=f"{name}: .*Tensor, but got float"):
            self.function(a, 2.0)
        for f in (self.function, self.raw):
            with pytest.raises(RuntimeError, match=f"{name}: .*device {a.device}, but got meta"):
                f(a, a.to("meta"))

    def test_cpu_with_cuda_raises(self, gpu):
        with pytest.raises(RuntimeError, match="device cuda:0, but got cpu"):
            self.raw(torch.ones(3, device=gpu), torch.ones(3))
