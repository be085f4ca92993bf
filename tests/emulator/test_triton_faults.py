"""A Triton launch that leaves its tensors, or that a GPU would refuse, raises KernelFault."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from opwright.emulator import KernelFault, far_end, waive  # noqa: E402
from opwright.emulator.triton import interpret  # noqa: E402


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    with interpret():
        yield


def fault(text):
    return pytest.raises(KernelFault, match=text)


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@triton.jit
def put(where, values, mask):
    tl.store(where, values, mask)


@triton.jit
def cache_write(cache, values, slots, WIDTH: tl.constexpr):
    slot, i = tl.load(slots + tl.program_id(0)), tl.arange(0, WIDTH)
    put(cache + slot * WIDTH + i, tl.load(values + tl.program_id(0) * WIDTH + i), slot != -1)


def test_a_store_is_named_and_stopped_and_the_next_launch_works():
    memory, values = torch.zeros(5, 4), torch.ones(2, 4)
    with pytest.raises(KernelFault) as caught:
        cache_write[(2,)](memory[1:4], values, torch.tensor([-1, 3]), 4)
    assert (caught.value.kind, caught.value.kernel) == ("out_of_bounds", "cache_write")
    assert caught.value.detail == (
        f"a store at {line_of(put, 'tl.store')}, called from {line_of(cache_write, 'put(')}, in "
        "program (1, 0, 0), is at offset 12 of `cache`, which spans 12 elements (4 of its "
        "addresses are outside)."
    )
    assert not memory.any()
    cache_write[(2,)](memory[1:4], values, torch.tensor([-1, 2]), 4)
    assert memory.sum(1).tolist() == [0, 0, 0, 4, 0]


@pytest.mark.parametrize("slot", [-2, 2**40, 2**58])
def test_a_wild_index(slot):
    with fault(f"offset {4 * slot} of `cache`") as caught:
        cache_write[(1,)](torch.zeros(3, 4), torch.ones(4), torch.tensor([slot]), 4)
    assert "32-bit" not in caught.value.detail


def test_a_load_that_lands_in_another_argument():
    values, cache = torch.zeros(2, 4)
    with fault("a load .* offset 4 of `values`"):
        cache_write[(2,)](cache, values, torch.tensor([0, 0]), 4)


@triton.jit
def peek(x, offset):
    tl.load(x + offset, volatile=True)  # or the compiler drops it, since nothing uses it


@pytest.mark.parametrize(
    ("x", "span"),
    [
        (torch.ones(6, 6)[1:3, 1:3], 8),
        (torch.ones(3).expand(5, 3), 3),
        (torch.ones(9, dtype=torch.bool)[:5], 5),
        (torch.tensor(1.0), 1),
        (torch.ones(0, 3), 0),
    ],
)
def test_a_view_spans_from_its_first_element_to_its_last(x, span):
    for offset in range(span):
        peek[(1,)](x, offset)
    for offset in (-1, span):
        with fault(f"offset {offset} of `x`, which spans {span} elements"):
            peek[(1,)](x, offset)


@pytest.mark.parametrize("how", ["add", "max", "cas"])
def test_atomics(how):
    @triton.jit
    def kernel(bins, index, HOW: tl.constexpr):
        if HOW == "add":
            tl.atomic_add(bins + index, 1.0)
        elif HOW == "max":
            tl.atomic_max(bins + index, 1.0)
        else:
            tl.atomic_cas(bins + index, 0.0, 1.0)

    bins = torch.zeros(4)
    kernel[(1,)](bins[:3], 2, how)
    with fault("an atomic .* offset 3 of `bins`"):
        kernel[(1,)](bins[:3], 3, how)
    assert bins.tolist() == [0, 0, 1, 0]


def test_a_pointer_keeps_its_tensor_through_a_cast_and_a_choice():
    @triton.jit
    def kernel(a, b, n):
        i = tl.arange(0, 8)
        pairs = tl.where(i < 4, a + 2 * i, b + 2 * i - 8).to(tl.pointer_type(tl.int64))
        tl.load(pairs, i < n, volatile=True)

    a, b = torch.ones(8), torch.ones(5)
    kernel[(1,)](a, b, 6)
    with fault("offset 4 of `b`"):  # its second half is outside
        kernel[(1,)](a, b, 7)
    with fault("misaligned .* no multiple of 8"):
        kernel[(1,)](a[1:], b, 3)


def test_pointers_from_a_table():
    @triton.jit
    def gather(table, out):
        i = tl.arange(0, 2)
        tl.store(out + i, tl.load(tl.load(table + i).to(tl.pointer_type(tl.float32)) + 1))

    a, b, out = torch.arange(2.0), torch.arange(2.0**16) + 5, torch.zeros(2)
    with_no_address = torch._to_functional_tensor(a)
    gather[(1,)](torch.tensor([a.data_ptr(), b.data_ptr()]), out)
    assert out.tolist() == [1, 6] and with_no_address.shape == (2,)
    with fault("address 0x4, made from an integer"):
        gather[(1,)](torch.tensor([a.data_ptr(), 0]), out)
    with fault("where no tensor is"):  # just past the end of `a`
        gather[(1,)](torch.tensor([a.data_ptr() + 4, b.data_ptr()]), out)


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
@pytest.mark.skipif(TorchVersion(triton.__version__) >= "3.9", reason="3.9 has no block pointers")
def test_block_pointers():
    @triton.jit
    def double(x, rows, LOAD: tl.constexpr, STORE: tl.constexpr):
        block = tl.make_block_ptr(x, (rows, 4), (4, 1), (0, 0), (2, 4), (1, 0))
        block = tl.advance(block, (2, 0))
        tl.store(block, 2 * tl.load(block, boundary_check=LOAD), boundary_check=STORE)

    double[(1,)](x := torch.ones(3, 4), 3, (0,), (0,))
    assert x[:, 0].tolist() == [1, 1, 2]
    with fault("a load .* offset 12 of `x`"):
        double[(1,)](x, 3, (), (0,))
    with fault("a store .* offset 12 of `x`"):
        double[(1,)](x, 3, (0,), ())


def test_descriptors():
    @triton.jit
    def copy(source, out, rows):
        target = tl.make_tensor_descriptor(out, [rows, 4], [4, 1], [4, 4])
        target.store([0, 0], source.load([0, 0]))

    x, out = torch.randn(3, 4), torch.zeros(3, 4)
    copy[(1,)](TensorDescriptor.from_tensor(x, [4, 4]), out, 3)
    assert torch.equal(out, x)
    with fault("a store .* offset 12 of `out`"):
        copy[(1,)](TensorDescriptor.from_tensor(x, [4, 4]), out, 4)
    with fault("a load .* offset 12 of `source`"):
        copy[(1,)](TensorDescriptor(x, [4, 4], [4, 1], [4, 4]), out, 3)


@pytest.mark.parametrize("grid", [(1, 65_536), (1, 1, 65_536), (2**31,), (-1,), (1, 1, 1, 1)])
def test_a_grid_that_a_gpu_would_refuse(grid):
    with fault(re.escape(str(grid))) as caught:
        peek[grid](torch.ones(1), 0)
    assert caught.value.kind == "launch"


def test_the_largest_grid():
    with far_end():
        peek[(2**31 - 1, 65_535, 65_535)](torch.ones(1), 0)


@triton.jit
def number_rows(x, stride, INDEX: tl.constexpr):
    row = tl.program_id(0).to(INDEX)
    tl.store(x + row * stride + tl.arange(0, 64), 7)


def resident_kilobytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_the_far_end_shows_a_32_bit_offset_and_touches_no_memory():
    before = resident_kilobytes()
    x = torch.empty(2**25 + 1, 64, dtype=torch.int8)
    with far_end():
        number_rows[(len(x),)](x, 64, tl.int64)
        assert (x[-1] == 7).all()
        with fault(r"\(33554432, 0, 0\), is at offset -2147483648 of `x`.*32-bit offset"):
            number_rows[(len(x),)](x, 64, tl.int32)
    assert resident_kilobytes() - before < 100_000


@triton.jit
def sum_kernel(x, out, n, FAULT: tl.constexpr):
    total = 0.0 if FAULT == "loop" else tl.zeros((8,), tl.float32)
    for start in range(0, n.to(tl.int64) if FAULT == "one" else n, 8):
        total += tl.load(x + start + tl.arange(0, 8), start + tl.arange(0, 8) < n, 0.0)
    tl.static_assert(FAULT != "meant", "not this one")
    tl.store(out, tl.sum(total))


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("loop", {}, "Loop-carried variable total"),
        ("one", {}, "becomes a constant, here n"),
        ("", {"num_warps": 3}, "num_warps must be a power of 2"),
        ("", {"num_wraps": 4}, "num_wraps was specified but unrecognised"),
    ],
)
def test_what_tritons_compiler_refuses(kind, options, words):
    x, out = torch.ones(9), torch.zeros(1)
    sum_kernel[(1,)](x, out, 9, "one")
    with fault(f"(?s)compile in kernel sum_kernel.*{words}"):
        sum_kernel[(1,)](x, out, 1, kind, **options)
    assert out.item() == 9


def test_a_static_assertion_is_no_fault_and_an_autotuner_passes_over_it():
    with pytest.raises(triton.CompilationError, match="not this one"):
        sum_kernel[(1,)](x := torch.ones(9), out := torch.zeros(1), 9, "meant")
    configs = [triton.Config({"FAULT": kind}) for kind in ("meant", "")]
    triton.autotune(configs, [])(sum_kernel)[(1,)](x, out, 9)
    assert out.item() == 9
    with fault(r"(?s)offset 9 of `x`.*config is Config\({'FAULT': ''}"):
        triton.autotune(configs, [])(sum_kernel)[(1,)](x, out, 10)


@triton.jit
def shifted(x, out, BY: tl.constexpr):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.gather(tl.load(x + i), i + BY, 0))


@pytest.mark.parametrize(("by", "element"), [(-1, -1), (1, 4)])
def test_a_gather_outside_its_block(by, element):
    with fault(f"tl.gather at .* takes element {element} of an axis of 4"):
        shifted[(1,)](torch.ones(4), torch.ones(4), by)


def test_too_many_warps_are_a_fault_that_an_autotuner_passes_over():
    x, out = torch.ones(4), torch.zeros(4)
    with fault("num_warps is 64"):
        shifted[(1,)](x, out, 0, num_warps=64)
    configs = [triton.Config({"BY": 0}, num_warps=warps) for warps in (64, 32)]
    triton.autotune(configs, [])(shifted)[(1,)](x, out)
    assert out.equal(x)


@triton.jit
def constant():
    return 1.0


@triton.jit
def another_constant():
    return 2.0


def test_a_helper_that_is_defined_anew_is_used(monkeypatch):
    @triton.jit
    def kernel(out):
        tl.store(out, constant())

    kernel[(1,)](before := torch.zeros(1))
    monkeypatch.setitem(globals(), "constant", another_constant)
    kernel[(1,)](after := torch.zeros(1))
    assert (before.item(), after.item()) == (1, 2)


def test_a_waived_overrun_is_held_back_and_the_launch_goes_on():
    @triton.jit
    def twice(x, out):
        i = tl.arange(0, 8)
        values = tl.load(x + i)
        tl.store(out + i, 2 * values)

    load = inspect.getsourcelines(twice.fn)[1] + 3
    whole = torch.zeros(8)
    with waive("out_of_bounds", f"test_triton_faults.py:{load}"):
        with fault("a store"):
            twice[(1,)](torch.ones(5), whole[:6])
        with waive("out_of_bounds", f"emulator/test_triton_faults.py:{load + 1}"):
            twice[(1,)](torch.ones(5), whole[:6])
    assert whole.tolist() == [2] * 5 + [0] * 3
