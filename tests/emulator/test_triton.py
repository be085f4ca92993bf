"""Ordinary Triton kernels run unchanged inside `interpret()`, and mean what they mean on a GPU."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import forking
import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda import libdevice as for_cuda  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from opwright import events  # noqa: E402
from opwright.emulator import KernelFault, Traffic, count, far_end  # noqa: E402
from opwright.emulator.news import Effort  # noqa: E402
from opwright.emulator.state import STATE  # noqa: E402
from opwright.emulator.triton import adapter, interpret  # noqa: E402
from opwright.kernels import states, watch  # noqa: E402


@triton.jit
def columns(n, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    return offsets, offsets < n


@triton.autotune([triton.Config({"SCALE": s}, num_warps=2) for s in (1, 2)], key=["n"])
@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def row_statistics(x, sums, places, n, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    offsets, mask = columns(n, BLOCK)
    values = tl.load(x + row * n + offsets, mask, other=0)
    tl.atomic_add(sums + row, values.sum(0) * SCALE)
    tl.store(places + row, tl.argmax(tl.where(mask, values, -float("inf")), 0))


def statistics(x):
    sums, places = torch.zeros(len(x)), torch.empty(len(x), dtype=torch.int64)
    row_statistics[lambda meta: (x.numel() // meta["n"],)](x, sums, places, x.shape[1])
    return sums, places


def test_an_autotuner_runs_its_first_config_once_and_caches_nothing():
    x = torch.randn(3, 11)
    with interpret(), events.collected(Effort) as efforts:
        torch.testing.assert_close(statistics(x), (x.sum(1), x.argmax(1)))
    assert [(e.kind, e.launches, e.programs) for e in efforts] == [("Triton", 1, 3)]
    assert row_statistics.best_config is row_statistics.configs[0] and not row_statistics.cache


def test_the_first_config_is_one_that_pruning_left():
    prune = {"early_config_prune": lambda configs, args, **kwargs: configs[1:]}
    configs = [triton.Config({"VALUE": value}) for value in (1, 2, 3)]
    with interpret():

        @triton.autotune(configs, key=[], prune_configs_by=prune)
        @triton.jit
        def fill(out, VALUE: tl.constexpr):
            tl.store(out, VALUE)

        fill[(1,)](out := torch.zeros(1))
    assert out.item() == 2


def test_blocks_nest_and_the_last_leaves_everything_as_it_was():
    from torch._higher_order_ops import triton_kernel_wrap

    owners = [triton.JITFunction, InterpretedFunction, triton.runtime.Autotuner, triton_kernel_wrap]
    owners += [tl, tl.core, tl.math, tl.tensor, sys.modules[__name__]]
    with interpret():
        statistics(torch.ones(1, 1))
    before = [dict(vars(owner)) for owner in owners]
    with interpret():
        with interpret():
            statistics(torch.ones(1, 1))
        statistics(torch.ones(1, 1))
    assert [dict(vars(owner)) for owner in owners] == before
    assert "__getattribute__" not in vars(triton.JITFunction) and "np" not in globals()


def test_a_patch_that_someone_adds_meanwhile_stays(monkeypatch):
    from torch.export import _trace

    name = "custom_triton_ops_decomposition_disabled"
    monkeypatch.setattr(adapter, "V", SimpleNamespace(fake_mode="that of Inductor"))
    with interpret():
        ours = getattr(_trace, name)
        monkeypatch.setattr(_trace, name, lambda: ("theirs", ours()))
        assert getattr(_trace, name)() == ("theirs", True)
    assert getattr(_trace, name)() == ("theirs", False)


def test_tensors_on_another_device_are_left_to_triton():
    kernel = triton.JITFunction(columns.fn)
    with mock.patch.object(triton.JITFunction, "run") as native, interpret():
        kernel[(1,)](torch.empty(1, device="meta"), 1)
    native.assert_called_once()


@pytest.mark.parametrize("watched_first", [False, True])
def test_a_watch_sees_an_interpreted_launch(monkeypatch, watched_first):
    for kind in (triton.JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", kind.run)  # so that the watch ends with the test
    if watched_first:
        watch.Watcher().triton()
    with interpret(), events.collected(watch.Run) as runs:
        if not watched_first:
            watch.Watcher().triton()
        statistics(torch.ones(1, 1))
    name = f"{__name__}.row_statistics"
    assert [(run.kernel.name, run.states) for run in runs] == [(name, {states.INTERPRETED})]


def test_launches_from_several_threads():
    with interpret(), ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: statistics(torch.ones(2, n))[0].tolist(), range(1, 13))
        assert list(sums) == [[n, n] for n in range(1, 13)]


@triton.jit
def sign_in(count, order):
    me = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    tl.store(order + tl.atomic_add(count, 1), me)


@interpret()
def test_the_order_of_programs():
    def order(grid=(3, 2)):
        count, order = torch.zeros(1, dtype=torch.int32), torch.empty(6, dtype=torch.int32)
        sign_in.run(count, order, grid=grid, warmup=False)
        return order[:count].tolist()

    assert order() == [0, 1, 2, 3, 4, 5]
    with mock.patch.object(STATE, "reverse", True):
        assert order() == [5, 4, 3, 2, 1, 0]
    with far_end():
        assert order() == [5]
        assert order((0, 2)) == []


@interpret()
def test_scalars_have_the_types_that_a_gpu_gives_them():
    @triton.jit
    def kernel(out, small, large, wide: tl.int64, single, double: tl.float64, pair, flag=True):
        tl.store(out, small * 4)
        tl.store(out + 1, large * 4)
        tl.store(out + 2, wide * 4)
        tl.store(out + 3, single.to(tl.float64))
        tl.store(out + 4, double)
        tl.store(out + 5, tl.load(pair[0]) + pair[1] + flag)

    out = torch.zeros(6, dtype=torch.float64)
    kernel[(1,)](out, 2**30 + 1, 2**31, 2**30, 0.1, 0.1, (torch.ones(1), 2), num_stages=2)
    assert out.tolist() == [4, 2**33, 2**32, torch.tensor(0.1).item(), 0.1, 4]


@interpret()
def test_a_loop_counts_in_tensors():
    @triton.jit
    def kernel(out, n):
        for i in range(n):
            tl.store(out + i, i * 2**30)
        for i in tl.range(n - 1, -1, -1, num_stages=2):
            tl.store(out + n + i, i.to(tl.int64) * 2**30)

    kernel[(1,)](out := torch.zeros(6, dtype=torch.int64), 3)
    assert out.tolist() == [0, 2**30, -(2**31), 0, 2**30, 2**31]


@pytest.mark.filterwarnings("ignore:.*non-scalar tensor")
@interpret()
def test_python_operators_are_elementwise():
    @triton.jit
    def kernel(out, absent):
        i = tl.arange(0, 8)
        tl.store(out + i, max(min(i, 4), 2), i < 6 and not i < 1 or i == 7)
        if absent is not None and tl.load(absent) > 0:
            tl.store(out, 9)

    kernel[(1,)](out := torch.zeros(8), None)
    assert out.tolist() == [0, 2, 2, 3, 4, 4, 0, 4]


@interpret()
def test_the_standard_library_and_a_closure():
    @triton.jit
    def larger(a, b):
        return tl.maximum(a, b)

    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 8)
        values = tl.load(x + i)
        tl.store(out + i, tl.softmax(values))
        tl.store(out + 8 + i, tl.sort(values))
        tl.store(out + 16 + i, tl.cumsum(tl.flip(values, 0), 0))
        tl.store(out + 24 + i, tl.associative_scan(values, 0, larger))
        tl.store(out + 32 + i, tl.sigmoid(values) + tl.zeros_like(values))
        tl.store(out + 40 + i, tl.rand(123, i))

    kernel[(1,)](x := torch.randn(8), out := torch.zeros(6, 8))
    expected = [x.softmax(0), x.sort()[0], x.flip(0).cumsum(0), x.cummax(0)[0], x.sigmoid()]
    torch.testing.assert_close(out[:5], torch.stack(expected))
    assert len(out[5].unique()) == 8 and 0 <= out[5].min() < out[5].max() < 1


@triton.jit
def apply(x, out, F: tl.constexpr):
    i = tl.arange(0, 8)
    tl.store(out + i, F(tl.load(x + i)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@interpret()
def test_libdevice(dtype):
    @triton.jit
    def mixed(x):
        return libdevice.pow(x, 3) + libdevice.atan2(x, x * x) + for_cuda.tanh(x)

    @triton.jit
    def rounded(x):
        return for_cuda.float2int_rn(for_cuda.mul_rn(x, x).to(tl.float32))

    x = torch.tensor([0.1, 0.5, 0.9, 1.5, 2.5, -0.5, torch.inf, torch.nan], dtype=dtype)
    names = "acos asinh erf erfc erfinv exp expm1 floor isinf isnan lgamma log1p rsqrt tanh trunc"
    cases = {getattr(for_cuda, name): getattr(x, name)() for name in names.split()}
    cases[for_cuda.rint] = x.round()
    cases[for_cuda.round] = (x + x.sign() / 2).trunc()
    cases[mixed] = x**3 + x.atan2(x * x) + x.tanh()
    cases[rounded] = (x * x).round().double().nan_to_num(0, 2**31 - 1)
    for function, expected in cases.items():
        apply[(1,)](x, out := torch.empty_like(x), function)
        torch.testing.assert_close(out, expected.to(dtype), equal_nan=True, msg=function.__name__)
    with pytest.raises(NotImplementedError, match="__nv_j0f? is not emulated"):
        apply[(1,)](x, out, for_cuda.j0)


@interpret()
def test_a_device_assert_needs_debug_mode_as_on_a_gpu():
    @triton.jit
    def kernel(n):
        tl.device_assert(n > 0, "n must be positive")

    kernel[(1,)](0)
    with pytest.raises(AssertionError, match="n must be positive"):
        kernel[(1,)](0, debug=True)


@interpret()
def test_a_launch_is_counted():
    with count() as launches:
        statistics(torch.ones(3, 16))
    (launch,) = launches
    assert (launch.kernel, launch.grid, launch.warps) == ("row_statistics", (3, 1, 1), 6)
    assert launch.loads == Traffic(accesses=3 * 5, bytes=3 * (64 + 4), transactions=3 * 3)
    assert launch.stores == Traffic(accesses=3 * 2, bytes=3 * (4 + 8), transactions=3 * 2)


@interpret()
def test_the_lines_of_a_launch_and_its_pictures():
    @triton.jit
    def spread(x, out, n):
        i = tl.arange(0, 64)
        values = tl.load(x + 8 * i, i < n)
        tl.store(out + i, values, i < n)

    with count() as launches:
        spread[(1,)](torch.ones(512), torch.ones(64), 48)
    load, store = launches[0].lines
    assert (load.kind, load.transactions, load.least, load.active) == ("load", 48, 6, 0.75)
    assert (store.line, store.transactions, store.least) == (load.line + 1, 6, 6)
    assert "values = tl.load(" in str(launches[0]) and "far apart" in str(launches[0])
    assert "32 sectors of 32 bytes, and 4 would do" in launches[0].picture().caption
    for grid, n, words in [((1,), 60, "element 50 of"), ((2,), 48, "two accesses to element")]:
        with pytest.raises(KernelFault) as caught:
            spread[grid](x := torch.arange(512.0), x[:50], n)
        assert words in caught.value.picture().caption


@pytest.mark.slow
def test_all_of_this_holds_in_the_other_mode_of_triton():
    mode = "0" if isinstance(tl.sum, InterpretedFunction) else "1"
    files = sorted(Path(__file__).parent.glob("test_triton*.py"))
    in_this_process = "not other_mode and not the_template"
    result = forking.run(
        [sys.executable, "-m", "pytest", "-q", "-k", in_this_process, *files],
        env={**os.environ, "TRITON_INTERPRET": mode},
    )
    assert result.returncode == 0, result.stdout + result.stderr
