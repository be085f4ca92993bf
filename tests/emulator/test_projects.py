"""`emulate` and `load`, on a project that uses the ATen API and pybind11."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from opwright import emulator
from opwright.emulator import KernelFault, StreamWarning

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::opwright.emulator.StreamWarning"),
]

CSRC = Path(__file__).parent / "kernels" / "project"
ops = torch.ops.everyday


@pytest.fixture
def module():
    with emulator.emulate(CSRC, module="everyday_native"):
        yield importlib.import_module("everyday_native")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_an_index_and_two_results(module, dtype):
    values, index = (torch.arange(200) % 5).to(dtype)[::2], torch.arange(100) % 7
    expected = torch.zeros(7, dtype=dtype).index_add(0, index, values), index.bincount().int()
    for function in (module.bin_sums, ops.bin_sums):  # whose schema is in the .cu file
        torch.testing.assert_close(function(values, index, 7), expected, rtol=0, atol=0)


def test_faults_have_their_type_from_each_kind_of_caller(module):
    for function in (module.bin_sums, ops.bin_sums):
        with pytest.raises(KernelFault, match=r"launchers.cu:\d+: gpuAtomicAdd") as caught:
            function(torch.ones(2), torch.tensor([0, 7]), 7)
        assert (caught.value.kind, caught.value.kernel) == ("out_of_bounds", "bin_kernel")
    with pytest.raises(KernelFault, match="host's memory|at byte"):
        module.Plan().run(torch.ones(4))


def test_a_wrong_dtype_is_refused_as_by_torch(module):
    with pytest.raises(RuntimeError, match="expected scalar type Long but found Int"):
        module.bin_sums(torch.ones(2), torch.zeros(2, dtype=torch.int32), 7)


def test_a_cache_on_the_default_stream(module):
    cache, rows = torch.zeros(6, 8, dtype=torch.float16), torch.randn(2, 8)
    with pytest.warns(StreamWarning, match=r"(?s)cache_kernel.*launchers.cu:\d+: cache_kernel<<<"):
        ops.write_cache(cache, rows, torch.tensor([4, 1], dtype=torch.int32))
    assert torch.equal(cache[[4, 1]], rows.half()) and not cache[[0, 2, 3, 5]].any()
    with pytest.raises(KernelFault, match="race"):
        ops.write_cache(cache, rows, torch.tensor([4, 4], dtype=torch.int32))


def test_constants_the_runtimes_calls_and_the_other_kernels_of_an_operator(module):
    x = torch.randn(50)
    torch.testing.assert_close(ops.polynomial(x, [1, 2, 3]), 1 + 2 * x + 3 * x * x)
    assert ops.polynomial(x.to("meta"), [1]).is_meta
    assert torch.Tag.pt2_compliant_tag in ops.polynomial.default.tags
    with pytest.raises(RuntimeError, match="CUDA error: invalid argument"):
        ops.polynomial(x, [1, 2, 3, 4, 5])


def test_pointers_from_a_table_and_from_python(module):
    tensors = [torch.randn(9) for _ in range(3)]
    torch.testing.assert_close(module.sum_of_list(tensors), sum(tensors))
    x = torch.zeros(9)
    module.fill_at(x.data_ptr(), 9)
    assert x.eq(7).all()
    with pytest.raises(KernelFault, match="at byte 36"):
        module.fill_at(x.data_ptr(), 10)


def test_a_pointer_that_outlives_its_tensor(module):
    assert module.from_a_freed_copy(torch.ones(3)).tolist() == [1] * 3
    with pytest.raises(KernelFault, match="has been freed"):
        module.from_a_freed_copy(torch.ones(3, 2).t())


def test_a_missing_cuda_kernel_is_an_error_and_all_ends_with_the_block():
    with emulator.emulate(CSRC, module="everyday_native") as calls:
        ops.polynomial(torch.ones(1), [1])
        with pytest.raises(NotImplementedError, match="everyday::cpu_only has no CUDA kernel"):
            ops.cpu_only(torch.ones(1), [1])
    assert calls == {"polynomial": 1} and "everyday_native" not in sys.modules
    with pytest.raises(NotImplementedError, match="Could not run"):
        ops.polynomial(torch.ones(1), [1])


def test_a_package_whose_compiled_module_was_never_built(tmp_path, monkeypatch):
    (tmp_path / "unbuilt").mkdir()
    (tmp_path / "unbuilt" / "__init__.py").write_text("from . import _C")
    (tmp_path / "nothing.cu").write_text("__global__ void nothing() {}")
    monkeypatch.syspath_prepend(tmp_path)
    with emulator.emulate(tmp_path, module="unbuilt._C"):
        assert importlib.import_module("unbuilt")._C.__name__ == "unbuilt._C"


def test_a_folder_that_is_missing_or_empty(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"), emulator.emulate(tmp_path / "csrc"):
        pass
    with pytest.raises(emulator.BuildError, match="no .cu file"), emulator.emulate(tmp_path):
        pass
