"""What every functional operator must do, tested against its plain PyTorch expression.

This holds only what the audit in the template's own tests does not check, or checks with a wider
tolerance. Subclass `Functional`, and give it `op`, `function`, `reference` and `shapes`.
"""

import io
import itertools
import weakref

import pytest
import torch
from helpers import LAYOUTS, all_dtypes, all_layouts, assert_matches, leaves
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def scalar(f):
    return lambda *inputs: f(*inputs).sin().sum()


def every(inputs):
    return tuple(range(len(inputs)))


def nested(*transforms):
    def apply(f, inputs):
        f = scalar(f)
        for transform in reversed(transforms):
            f = transform(f, every(inputs))
        return f(*inputs)

    return apply


def per_sample_gradients(f, inputs):
    x, *rest = inputs
    in_dims = (0, *[None] * len(rest))
    return torch.vmap(func.grad(scalar(f), every(inputs)), in_dims)(
        torch.stack([x, 2 * x + 1]), *rest
    )


def dual_tensors(f, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            f(*(forward_ad.make_dual(t, t.cos()) for t in inputs))
        ).tangent


def through_no_grad(f, inputs):
    def g(*inputs):
        with torch.no_grad():
            constant = f(*inputs)
        return f(*inputs) * constant

    return nested(func.jacrev, func.grad)(g, inputs)


def backward_through_vmap(f, inputs):
    inputs = leaves([t[None] for t in inputs])
    return torch.autograd.grad(torch.vmap(scalar(f))(*inputs).sum(), inputs)


TRANSFORMS = {
    "grad": nested(func.grad),
    "jvp": lambda f, inputs: func.jvp(f, tuple(inputs), tuple(t.cos() for t in inputs)),
    "dual_tensors": dual_tensors,
    "jacrev": lambda f, inputs: func.jacrev(f, every(inputs))(*inputs),
    "jacfwd_of_each": lambda f, inputs: [func.jacfwd(f, i)(*inputs) for i in every(inputs)],
    "hessian": nested(func.hessian),
    "hessian_of_each": lambda f, inputs: [
        func.hessian(scalar(f), i)(*inputs) for i in every(inputs)
    ],
    "jacfwd_jacfwd": nested(func.jacfwd, func.jacfwd),
    "jacrev_jacfwd": nested(func.jacrev, func.jacfwd),
    "jacrev_jacrev": nested(func.jacrev, func.jacrev),
    "third_order": nested(func.jacfwd, func.jacrev, func.jacrev),
    "per_sample_gradients": per_sample_gradients,
    "through_no_grad": through_no_grad,
    "backward_through_vmap": backward_through_vmap,
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Functional:
    op = None  # the torch.ops overload
    constants = ()  # its arguments after the tensors
    # Empty, tiny, round a vector, a pack, a warp and a block, and enough for several threads.
    sizes = [(0, 3), (3, 0), (1, 1), (2, 7), (3, 33), (7, 64), (6, 1027), (2, 8200), (66, 520)]

    def function(self, *inputs):
        """The public function, on tensors alone."""
        raise NotImplementedError

    def reference(self, *inputs):
        """The same in plain PyTorch."""
        raise NotImplementedError

    def shapes(self, shape):
        """The shapes of all tensor arguments, given that of the first."""
        raise NotImplementedError

    def inputs(self, shape, device="cpu", dtype=torch.float32):
        return [torch.randn(s, dtype=dtype, device=device) for s in self.shapes(shape)]

    @pytest.mark.kernel
    @all_dtypes
    def test_sizes(self, backend, dtype):
        for shape in self.sizes:
            assert_matches(self.function, self.reference, self.inputs(shape, backend, dtype))

    @pytest.mark.kernel
    @all_layouts
    def test_layouts_in_half_precision(self, backend, layout):
        plain = self.inputs((2, 3, 2, 24), backend, torch.bfloat16)
        assert_matches(self.function, self.reference, [layout(t) for t in plain], layout)
        assert_matches(self.function, self.reference, plain, layout)
        for i in every(plain):
            inputs = [*plain[:i], layout(plain[i]), *plain[i + 1 :]]
            assert_matches(self.function, self.reference, inputs)

    @pytest.mark.kernel
    @all_dtypes
    def test_nan_and_infinity(self, backend, dtype):
        inputs = self.inputs((5, 19), backend, dtype)
        x = inputs[0]
        x[0, 1], x[1, 2], x[2, 18], x[3] = torch.nan, torch.inf, -torch.inf, 0
        expected = self.reference(*(t.double() for t in inputs)).to(dtype)
        assert_close(self.function(*inputs), expected, equal_nan=True)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpoint(self, device, reentrant):
        ours, expected = (leaves(inputs) for inputs in [self.inputs((3, 5), device)] * 2)
        checkpoint(scalar(self.function), *ours, use_reentrant=reentrant).backward()
        scalar(self.reference)(*expected).backward()
        assert_close([t.grad for t in ours], [t.grad for t in expected])

    def test_a_checkpoint_frees_the_inputs(self, device):
        def block(*inputs):
            inputs = [t + 1 for t in inputs]
            references.extend(weakref.ref(t) for t in inputs)
            return self.function(*inputs)

        references = []
        result = checkpoint(block, *leaves(self.inputs((3, 5), device)), use_reentrant=False)
        assert result.requires_grad
        assert all(reference() is None for reference in references)

    def test_meta_tensors(self, device):
        inputs = [LAYOUTS["transposed"](t) for t in self.inputs((2, 3, 4), device)]
        real, meta = self.function(*inputs), self.function(*(t.to("meta") for t in inputs))
        assert meta.is_meta
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)

    @pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
    def test_transforms(self, device, transform):
        inputs = self.inputs((2, 3), device, torch.float64)
        assert_close(transform(self.function, inputs), transform(self.reference, inputs))

    @pytest.mark.slow
    @pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
    @pytest.mark.parametrize("name", ["grad", "jvp", "dual_tensors"])
    def test_transforms_under_compile(self, device, name, compiler):
        torch.compiler.reset()
        inputs, transform = self.inputs((2, 3), device), TRANSFORMS[name]
        compiled = torch.compile(transform, backend=compiler, fullgraph=True)
        assert_close(
            compiled(lambda *x: self.function(*x), inputs), transform(self.reference, inputs)
        )

    def test_vmap_is_one_call_for_any_in_dims(self, device):
        shapes = self.shapes((2, 5))
        for in_dims in itertools.product(*([None, *range(len(s) + 1)] for s in shapes)):
            if all(dim is None for dim in in_dims):
                continue
            inputs = [
                torch.randn(s if dim is None else (*s[:dim], 4, *s[dim:]), device=device)
                for s, dim in zip(shapes, in_dims, strict=True)
            ]
            with torch.autograd.profiler.profile() as profile:
                result = torch.vmap(self.function, in_dims)(*inputs)
            assert_close(result, torch.vmap(self.reference, in_dims)(*inputs))
            calls = [event for event in profile.function_events if event.name == self.op.name()]
            assert 0 < len(calls) < 4, "the rule loops over the batch"

    @pytest.mark.slow
    def test_inductor_makes_one_graph_for_all_sizes(self, device):
        torch.compiler.reset()
        compiled = torch.compile(self.function, fullgraph=True, dynamic=True)
        assert_matches(compiled, self.reference, self.inputs((5, 7), device))
        with torch.compiler.set_stance("fail_on_recompile"):
            for shape in [(2, 2), (9, 33), (64, 3)]:
                assert_matches(compiled, self.reference, self.inputs(shape, device))
        transposed = [LAYOUTS["transposed"](t) for t in self.inputs((5, 7), device)]
        assert_matches(compiled, self.reference, transposed)

    @pytest.mark.slow
    def test_export_saved_and_loaded(self, device):
        inputs = tuple(self.inputs((4, 6), device, torch.float64))
        dynamic = tuple([torch.export.Dim.DYNAMIC] * t.dim() for t in inputs)
        program = torch.export.export(Module(self.function), inputs, dynamic_shapes=(dynamic,))
        file = io.BytesIO()
        torch.export.save(program, file)
        file.seek(0)
        loaded = torch.export.load(file)
        assert self.op in [node.target for node in loaded.graph.nodes]
        module, inputs = loaded.module(), self.inputs((2, 3), device, torch.float64)
        assert_matches(module, self.reference, self.inputs((9, 17), device, torch.float64))
        for transform in TRANSFORMS.values():
            assert_close(transform(module, inputs), transform(self.reference, inputs))

    def test_a_trace_holds_the_operator_alone(self, device):
        graph = make_fx(lambda *x: self.op(*x, *self.constants))(*self.inputs((2, 3), device)).graph
        assert [node.target for node in graph.nodes if node.op == "call_function"] == [self.op]

    def test_inference_mode(self, device):
        with torch.inference_mode():
            inputs = self.inputs((3, 5), device)
            assert_close(self.function(*inputs), self.reference(*inputs))

    @pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64], ids=str)
    def test_other_dtypes_raise(self, backend, dtype):
        for where in (backend, "meta"):
            inputs = [t.to(dtype) for t in self.inputs((2, 3), where)]
            with pytest.raises(RuntimeError, match=f"{self.op.name()}: .*float32.*got {dtype}"):
                self.function(*inputs)

    def test_sparse_raises(self):
        inputs = [t.to_sparse() for t in self.inputs((2, 3))]
        with pytest.raises(NotImplementedError, match=f"{self.op.name()}: .*dense.*sparse_coo"):
            self.function(*inputs)

    def test_side_stream_and_cuda_graph(self, gpu):
        inputs = leaves(self.inputs((64, 1024), gpu))

        def step(f):
            result = f(*inputs)
            return result.detach(), *torch.autograd.grad(result, inputs, torch.ones_like(result))

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(self.function)  # warm up
            torch.cuda._sleep(10**8)  # a kernel on another stream would now miss the next write
            inputs[0].detach().normal_()
            results = step(self.function)
        torch.cuda.current_stream().wait_stream(side)
        assert_close(results, step(self.reference), rtol=1e-4, atol=1e-4)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(self.function)
        inputs[0].detach().normal_()
        graph.replay()
        assert_close(results, step(self.reference), rtol=1e-4, atol=1e-4)

    @pytest.mark.slow
    def test_reduce_overhead(self, gpu):
        torch.compiler.reset()
        compiled = torch.compile(self.function, mode="reduce-overhead", fullgraph=True)
        for _ in range(4):  # warm-up, recording, and replays
            torch.compiler.cudagraph_mark_step_begin()
            assert_matches(compiled, self.reference, self.inputs((8, 96), gpu))

    def test_gpu_that_is_not_current(self, gpu):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        with torch.cuda.device(0):
            assert_matches(self.function, self.reference, self.inputs((8, 96), "cuda:1"))
            assert torch.cuda.current_device() == 0
