"""What an operator with Triton kernels must do besides. Make `Triton` the first base of its test
class, and name its forward and backward kernels in `kernels`."""

import logging
import re
import warnings
from unittest import mock

import launches
import pytest
import torch
from helpers import DTYPES, LAYOUTS, assert_matches
from sampling import sampled
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from triton.runtime import Autotuner

from opwright.kernels.targets import TARGETS


def vectorised(instruction, ptx):
    """Whether most of the global loads ("ld") or stores ("st") move 16 bytes."""
    found = re.findall(rf"\b{instruction}\.global\S*", ptx)
    wide = [name.endswith((".v4.b32", ".v2.b64")) for name in found]
    if instruction == "ld":
        # A pipelined loop loads with cp.async, whose third operand is the number of bytes.
        sizes = re.findall(r"\bcp\.async\.c[ag]\.shared\S* *\[.*?\], *\[.*?\], *(\w+)", ptx)
        wide += [int(size, 0) == 16 for size in sizes]
    return 2 * sum(wide) > len(wide)


class Triton:
    kernels = ()
    # Multiples of 16, which Triton takes as aligned. Between them they reach every fixed config.
    aligned_shapes = [(64, 1024)]
    direct_layouts = ["contiguous", "misaligned"]  # those that reach the kernel with no copy

    def specs(self, shape, dtype):
        return [(s, dtype) for s in self.shapes(shape)]

    def names(self):
        return {launches.jit_function(kernel).__name__ for kernel in self.kernels}

    @pytest.mark.kernel
    def test_the_kernels_make_the_result(self, device):
        inputs = self.inputs((3, 5), device)
        with launches.recorded() as seen:
            assert_matches(self.function, self.reference, inputs)
        assert [kernel for kernel, _ in seen] == list(self.kernels)

        def write_sevens(kernel, grid, arguments, run):
            for p in launches.jit_function(kernel).params:
                if not p.is_const and torch.is_tensor(arguments.get(p.name)):
                    arguments[p.name].fill_(7)

        with launches.intercepted(write_sevens):
            assert (self.function(*inputs) == 7).all()

    @pytest.mark.kernel
    def test_every_config_is_right(self, backend):
        for rows, n in self.aligned_shapes:
            assert_matches(self.function, self.reference, self.inputs((rows // 8, n + 3), backend))
        for kernel in (k for k in self.kernels if isinstance(k, Autotuner)):
            for config in kernel.configs:
                with mock.patch.object(kernel, "configs", [config]):
                    for shape in [(35, 67), (3, 4099)]:
                        inputs = self.inputs(shape, backend)
                        torch.testing.assert_close(self.function(*inputs), self.reference(*inputs))

    def test_dense_inputs_are_not_copied(self, device):
        for layout in self.direct_layouts:
            inputs = [LAYOUTS[layout](t) for t in self.inputs((2, 3, 4, 5), device)]
            with launches.recorded() as seen:
                result = self.function(*inputs)
            pointers = {t.data_ptr() for t in seen[0][1].values() if torch.is_tensor(t)}
            assert {t.data_ptr() for t in inputs} <= pointers, layout
            assert result.stride() == inputs[0].stride(), layout

    @pytest.mark.slow
    def test_the_compiler_sees_the_kernels_and_logs_nothing(self, device):
        graphs = []

        def collect(graph, example_inputs):
            graphs.append(graph)
            return boxed_nop(graph, example_inputs)

        torch.compiler.reset()
        backend = aot_autograd(fw_compiler=collect)
        compiled = torch.compile(self.function, backend=backend, fullgraph=True, dynamic=True)
        with (
            mock.patch.object(logging.Logger, "handle") as log,
            warnings.catch_warnings(action="error", category=RuntimeWarning),
        ):
            for shape in [(5, 7), (2, 2), (7, 7), (40, 300)]:
                assert_matches(compiled, self.reference, self.inputs(shape, device))
        assert [c.args[0] for c in log.mock_calls if c.args[0].levelno >= logging.WARNING] == []
        assert len(graphs) == 2, "expected one forward and one backward graph for all sizes"
        nodes = [node for graph in graphs for node in graph.graph.nodes]
        assert sum("kernel_idx" in node.kwargs for node in nodes) == len(self.kernels)

    @pytest.mark.slow
    def test_a_size_that_depends_on_data(self, device):
        def some_rows(function, keep, *inputs):
            return function(*(t[keep] if t.dim() == 2 else t for t in inputs))

        torch.compiler.reset()
        compiled = torch.compile(some_rows, backend="aot_eager", fullgraph=True)
        inputs = self.inputs((4, 6), device)
        for count in (3, 1, 0):
            keep = torch.arange(4, device=device) < count
            assert_matches(
                lambda *t, keep=keep: compiled(self.function, keep, *t),
                lambda *t, keep=keep: some_rows(self.reference, keep, *t),
                inputs,
            )

    def test_cpu_tensors_need_the_interpreter(self, monkeypatch):
        monkeypatch.setattr("extension_triton._launch._INTERPRETED", False)
        with pytest.raises(NotImplementedError, match=f"{self.op.name()}: .*TRITON_INTERPRET=1"):
            self.function(*self.inputs((2, 3)))

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", sampled(DTYPES, "torch.bfloat16"), ids=str)
    def test_sm_90_in_every_config(self, compiler, dtype):
        for shape in self.aligned_shapes:
            specs = self.specs(shape, dtype)
            builds = compiler.build(self.op, specs, self.constants, "sm_90", every_config=True)
            assert {build.kernel for build in builds} == self.names()
            for build in builds:
                where = f"{build.kernel} with {build.constants}"
                assert ".target sm_90" in build.assembly and build.binary, where
                assert vectorised("ld", build.assembly), f"{where}: loads are not vectorised"
                assert vectorised("st", build.assembly), f"{where}: stores are not vectorised"
                # The interpreter's adapter takes the annotations on trust.
                assert build.written == build.not_const, f"{where}: mark each input tl.const"
                if dtype == torch.float64:
                    assert not re.search(r"\.f32|approx", build.assembly), f"{where} loses bits"

    @pytest.mark.slow
    @pytest.mark.parametrize("target", sampled(sorted(set(TARGETS) - {"sm_90"}), "gfx942"))
    def test_bfloat16_on_the_other_targets(self, compiler, target):
        specs = self.specs(self.aligned_shapes[0], torch.bfloat16)
        builds = compiler.build(self.op, specs, self.constants, target)
        assert {build.kernel for build in builds} == self.names()
        assert all(target in build.assembly and build.binary for build in builds)

    # Triton makes a constant of an argument that is 1, and an int64 of one that is large.
    @pytest.mark.slow
    @pytest.mark.parametrize("shape", [(1, 1), (2**31 + 1, 3)], ids=str)
    def test_extreme_sizes_compile(self, compiler, shape):
        builds = compiler.build(self.op, self.specs(shape, torch.float16), self.constants, "sm_90")
        assert {build.kernel for build in builds} == self.names()
        # Nothing is aligned here, which shows that the check for wide loads can fail.
        assert not vectorised("ld", builds[0].assembly)
