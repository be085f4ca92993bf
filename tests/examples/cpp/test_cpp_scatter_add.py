import pytest
import torch
from indexed import Indexed
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from extension_cpp import ops


def reference(src, index, size):
    return src.new_zeros(size, *src.shape[1:]).index_add(0, index, src)


class TestScatterAdd(Indexed):
    op = torch.ops.extension_cpp.scatter_add.default

    # The size changes with the input, so under torch.compile and torch.export it is a symbol.
    def function(self, x, index):
        return ops.scatter_add(x, index, index.numel() + 1)

    def reference(self, x, index):
        return reference(x, index, index.numel() + 1)

    def indices(self, rows):
        return torch.randint(rows // 2 + 1, (rows,))


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_summed_in_float32(backend, dtype):
    ones = torch.ones(4096, dtype=dtype, device=backend)
    assert ops.scatter_add(ones, torch.zeros_like(ones, dtype=torch.int32), 1).item() == 4096


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_bad_index_on_the_cpu(bad):
    complaint = rf"scatter_add: expected index to have values in \[0, 3\), but got {bad} at .* 1"
    with pytest.raises(RuntimeError, match=complaint):
        ops.scatter_add(torch.ones(2, 4), torch.tensor([0, bad]), 3)


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_bad_index_is_a_device_assertion(emulated, bad):
    with emulated(), pytest.raises(RuntimeError, match="extension_cpp::scatter_add: bad index"):
        ops.scatter_add(torch.ones(2, 4), torch.tensor([0, bad]), 3)


def test_a_negative_size_is_refused():
    for where in ("cpu", "meta"):
        with pytest.raises(RuntimeError, match="size to have a value of 0 or more, but got -1"):
            ops.scatter_add(torch.ones(1, device=where), torch.zeros(1, device=where).int(), -1)


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def in_order(src):
    """Add the rows one at a time, in float32."""
    return sum(src.cpu().unbind(), torch.zeros(src.shape[1]))[None]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "exported"])
def test_the_order_of_the_threads_matters_unless_determinism_is_asked(
    emulated, deterministic, traced
):
    src, index = torch.randn(500, 3) * 100, torch.zeros(500, dtype=torch.int64)
    function = lambda src, index: ops.scatter_add(src, index, 1)  # noqa: E731
    if traced:  # before the switch is turned, which the program must still obey
        function = make_fx(function)(src, index)

    def run(reverse):
        with emulated(reverse=reverse):
            return function(src, index)

    assert not torch.equal(run(False), run(True))
    deterministic(True)
    assert torch.equal(run(False), in_order(src))
    assert torch.equal(run(True), in_order(src))


@pytest.mark.kernel
def test_determinism_on_a_gpu(gpu, deterministic):
    src, index = torch.randn(5000, 3, device=gpu), torch.zeros(5000, device=gpu).int()
    deterministic(True)
    assert torch.equal(ops.scatter_add(src, index, 1).cpu(), in_order(src))


@pytest.mark.slow
def test_a_size_that_depends_on_data(device):
    def function(src, index):
        return ops.scatter_add(src, index, index.max().item() + 1)

    src, index = torch.randn(4, 2, device=device), torch.tensor([0, 4, 4, 1], device=device)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        result = torch.compile(function, fullgraph=True, backend="aot_eager")(src, index)
    assert_close(result, reference(src, index, 5))
