"""What an operator of one floating tensor and one tensor of indices must do.

Subclass `Indexed`, and give it `op`, `function`, `reference` and `indices`.
"""

import io

import pytest
import torch
from contract import TRANSFORMS, Module
from helpers import all_dtypes, all_layouts, assert_matches
from torch.testing import assert_close


class Indexed:
    op = None  # the torch.ops overload
    sizes = [(0,), (0, 3), (3, 0), (1,), (40,), (7, 1), (9, 2, 3), (5, 33), (300, 70)]

    def function(self, x, indices):
        raise NotImplementedError

    def reference(self, x, indices):
        raise NotImplementedError

    def indices(self, rows):
        """Valid indices for so many rows, on the CPU."""
        raise NotImplementedError

    def check(self, x, indices=None, function=None, **options):
        indices = (self.indices(len(x)) if indices is None else indices).to(x.device)
        function = function or self.function
        assert_matches(
            lambda x: function(x, indices), lambda x: self.reference(x, indices), [x], **options
        )

    @pytest.mark.kernel
    @all_layouts
    def test_layouts(self, backend, layout):
        gapped = self.indices(6).int().repeat_interleave(2).to(backend)[::2]
        x = torch.randn(6, 3, 2, 4, device=backend)
        self.check(layout(x), gapped, grad_layout=layout)

    @pytest.mark.kernel
    @all_dtypes
    def test_sizes(self, backend, dtype):
        for shape in self.sizes:
            self.check(torch.randn(shape, dtype=dtype, device=backend))

    @pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
    def test_transforms(self, device, transform):
        x, indices = torch.randn(4, 2, dtype=torch.float64, device=device), self.indices(4)
        ours, expected = (
            transform(lambda x, f=f: f(x, indices.to(device)), [x])
            for f in (self.function, self.reference)
        )
        assert_close(ours, expected)

    @pytest.mark.parametrize("in_dims", [(0, None), (2, None), (None, 0), (1, 1)], ids=str)
    def test_vmap(self, device, in_dims):
        samples = [(torch.randn(5, 2).to(device), self.indices(5).to(device)) for _ in range(3)]
        inputs = [
            each[0] if dim is None else torch.stack(each, dim)
            for each, dim in zip(zip(*samples, strict=True), in_dims, strict=True)
        ]
        expected = [
            self.reference(*(samples[0 if d is None else i][j] for j, d in enumerate(in_dims)))
            for i in range(3)
        ]
        assert_close(torch.vmap(self.function, in_dims)(*inputs), torch.stack(expected))

    @pytest.mark.slow
    def test_inductor_makes_one_graph_for_all_sizes(self, device):
        torch.compiler.reset()
        compiled = torch.compile(self.function, fullgraph=True, dynamic=True)
        self.check(torch.randn(11, 7, device=device), function=compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            for shape in [(2, 2), (9, 33), (64, 3)]:
                self.check(torch.randn(shape, device=device), function=compiled)

    @pytest.mark.slow
    def test_export_saved_and_loaded(self, device):
        inputs = torch.randn(11, 7, device=device), self.indices(11).to(device)
        dynamic = tuple([torch.export.Dim.DYNAMIC] * t.dim() for t in inputs)
        program = torch.export.export(Module(self.function), inputs, dynamic_shapes=(dynamic,))
        torch.export.save(program, file := io.BytesIO())
        file.seek(0)
        loaded = torch.export.load(file)
        assert self.op in [node.target for node in loaded.graph.nodes]
        self.check(torch.randn(30, 4, device=device), function=loaded.module())

    BAD_CALLS = {
        "float32.*got torch.int64": lambda x, i: (x.long(), i),
        "int32 or int64, but got torch.float32": lambda x, i: (x, i.float()),
        "int32 or int64, but got torch.bool": lambda x, i: (x, i.bool()),
        "one dimension": lambda x, i: (x, i[None]),
        "at least one dimension": lambda x, i: (x[0, 0], i),
        r"but got (shape )?\[0\]": lambda x, i: (x, i[:0]),
    }

    @pytest.mark.parametrize("complaint", BAD_CALLS)
    def test_the_kernel_and_the_fake_refuse_alike(self, backend, complaint):
        for where in (backend, "meta"):
            inputs = torch.randn(4, 2).to(where), self.indices(4).to(where)
            with pytest.raises(RuntimeError, match=f"{self.op.name()}: .*{complaint}"):
                self.function(*self.BAD_CALLS[complaint](*inputs))

    def test_cuda_graph(self, gpu):
        x, indices = torch.randn(64, 32, device=gpu), self.indices(64).to(gpu)
        self.function(x, indices)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # waiting for the GPU would raise
            result = self.function(x, indices)
        x.normal_()
        graph.replay()
        assert_close(result, self.reference(x, indices))
