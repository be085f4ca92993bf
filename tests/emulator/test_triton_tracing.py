"""A plain `triton_op` compiles and exports inside `interpret()`."""

import io
import os
import sys

import forking
import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402
from torch import Tensor  # noqa: E402
from torch._subclasses.functional_tensor import dispatch_functionalize  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.library import triton_op, wrap_triton  # noqa: E402

from opwright.emulator import KernelFault  # noqa: E402
from opwright.emulator.triton import interpret  # noqa: E402


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    torch.compiler.reset()
    with interpret(), torch._inductor.config.patch(fx_graph_cache=False):
        yield


@triton.jit
def row(base, index, width, BLOCK: tl.constexpr):
    return base + index * width + tl.arange(0, BLOCK)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16)], key=[])
@triton.jit
def lookup_kernel(table, index, rows, sums, width, BLOCK: tl.constexpr):
    i, mask = tl.program_id(0), tl.arange(0, BLOCK) < width
    values = tl.load(row(table, tl.load(index + i), width, BLOCK), mask, other=0)
    tl.store(row(rows, i, width, BLOCK), values, mask)
    tl.store(sums + i, tl.sum(values))


@triton.jit
def add_rows_kernel(table, index, rows, width, BLOCK: tl.constexpr):
    i, mask = tl.program_id(0), tl.arange(0, BLOCK) < width
    values = tl.load(row(rows, i, width, BLOCK), mask)
    tl.atomic_add(row(table, tl.load(index + i), width, BLOCK), values, mask)


@triton_op("interpreted::lookup", mutates_args=())
def lookup(table: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    n, width = index.shape[0], table.shape[1]
    rows, sums = table.new_empty(n, width), table.new_empty(n)
    wrap_triton(lookup_kernel)[(n,)](table, index, rows, sums, width)
    return rows, sums


@triton_op("interpreted::add_rows", mutates_args=["table"])
def add_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    launch = wrap_triton(add_rows_kernel)[(index.shape[0],)]
    launch(table, index, rows.contiguous(), table.shape[1], BLOCK=8, num_warps=1)


def backward(ctx, grad_rows, grad_sums):
    table, index = ctx.saved_tensors
    grad = torch.zeros_like(table)
    add_rows(grad, index, grad_rows + grad_sums[:, None])
    return grad, None


lookup.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Model(torch.nn.Module):
    def forward(self, table, index, cache):
        rows, sums = lookup(table, index)
        add_rows(cache, index, rows.detach())
        return rows, sums


def inputs():
    return torch.randn(4, 5), torch.tensor([3, 0, 3]), torch.zeros(4, 5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compile_with_two_outputs_a_write_and_a_backward(backend):
    table, index, cache = inputs()
    compiled = torch.compile(Model(), backend=backend, fullgraph=True, dynamic=True)
    results = compiled(table.requires_grad_(), index, cache)
    expected = table[index], table[index].sum(1)
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(cache, torch.zeros(4, 5).index_add(0, index, table[index]))
    grads = [torch.randn_like(t) for t in expected]
    torch.testing.assert_close(*(torch.autograd.grad(t, table, grads) for t in (results, expected)))
    assert table._version == index._version == 0
    with pytest.raises(KernelFault, match="offset 20 of `table`"):
        compiled(table, index + 1, cache)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    program = torch.export.export(Model(), inputs(), strict=strict).run_decompositions()
    torch.export.save(program, file := io.BytesIO())
    table, index, cache = inputs()
    rows, _ = torch.export.load(file).module()(table, index, cache)
    torch.testing.assert_close(rows, table[index])
    torch.testing.assert_close(cache[3], 2 * table[3])


@pytest.mark.slow
def test_opcheck():
    table, index, cache = inputs()
    torch.library.opcheck(add_rows, (cache, index, table[:3]))


@pytest.mark.slow
def test_a_bare_launch_breaks_the_graph_and_says_why():
    def function(table, index, rows):
        add_rows_kernel[(len(index),)](table, index, rows, 5, BLOCK=8)
        return table

    table, index, cache = inputs()
    torch.compile(function, backend="aot_eager")(cache, index, table)
    torch.testing.assert_close(cache[0], table[1])
    torch.compiler.reset()
    with pytest.raises(Exception, match="only inside a torch.library.triton_op"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(cache, index, table)


def test_a_launch_on_fake_tensors_asks_for_wrap_triton():
    with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match="wrap_triton"):
        add_rows_kernel[(1,)](*inputs(), 5, BLOCK=8)


def test_pytorch_finds_what_a_kernel_writes_as_it_does_with_a_gpu():
    def launch(table, index, rows):
        wrap_triton(add_rows_kernel)[(3,)](table, index, rows, 5, BLOCK=8)

    table, index, _ = inputs()
    graph = make_fx(dispatch_functionalize(launch), tracing_mode="fake")(
        table, index, table[:3] + 1
    )
    assert [node.kwargs["tensors_to_clone"] for node in graph.graph.nodes if node.kwargs] == [
        ["table"]
    ]


TEMPLATE = """
import torch
from opwright import events
from opwright.emulator.news import Effort

events.listen(Effort, (efforts := []).append)
from opwright.emulator.triton import interpret

def check():
    torch.compiler.reset()
    x = torch.ones(3)
    compiled = torch.compile(ops.mymuladd, backend="aot_eager", fullgraph=True)
    assert compiled(x, x, 2.0).tolist() == [3] * 3 and x._version == 0

with interpret():
    from extension_triton import ops
    check()
check()
assert [effort.launches for effort in efforts] == [1]
"""


@pytest.mark.slow
def test_the_template_may_be_imported_inside_the_block_and_used_after_it():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", TEMPLATE]
    result = forking.run(command, env=environment)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
