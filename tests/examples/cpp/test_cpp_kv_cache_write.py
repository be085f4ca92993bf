import io

import pytest
import torch
from contract import Module
from helpers import LAYOUTS, all_dtypes

from extension_cpp import ops

op = torch.ops.extension_cpp.kv_cache_write.default
FP8 = torch.float8_e4m3fn
RANGES = {torch.int8: (-128, 127), FP8: (-448, 448)}


def reference(cache, values, slots, scale=None):
    if scale is not None:
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        values = (values / scale.to(values.dtype)).clamp(*RANGES[cache.dtype])
        values = values.round() if cache.dtype == torch.int8 else values
    for slot, row in zip(slots.tolist(), values, strict=True):
        if slot != -1:
            cache[divmod(slot, cache.shape[1])] = row


def same(a, b):
    torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.kernel
@all_dtypes
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, *RANGES], ids=str)
def test_sizes(backend, dtype, stored):
    scale = torch.tensor(0.003, device=backend) if stored in RANGES else None
    for rows, row in [(0, (3,)), (4, (0,)), (4, ()), (1, (1,)), (13, (2, 5)), (7, (300,))]:
        cache = torch.randn(5, 3, *row, device=backend).to(stored)
        values = torch.randn(rows, *row, dtype=dtype, device=backend)
        slots = (torch.randperm(16)[:rows] - 1).to(backend, torch.int32)
        reference(expected := cache.clone(), values, slots, scale)
        assert ops.kv_cache_write(cache, values, slots, scale) is None
        same(cache, expected)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", ["transposed", "gapped", "misaligned", "channels_last"])
def test_layouts(backend, layout):
    cache, values = (LAYOUTS[layout](torch.randn(s).to(backend)) for s in [(3, 2, 4, 5), (3, 4, 5)])
    slots = torch.tensor([5, 9, -1, 9, 2, 9], device=backend)[::2]
    reference(expected := cache.clone(), values, slots)
    ops.kv_cache_write(cache, values, slots)
    same(cache, expected)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (torch.int8, [0, 2, 2, -2, 127, -128, 127, -128, 0]),
        (FP8, [0.5, 1.5, 2.5, -2.5, 448, -448, 448, -448, torch.nan]),
    ],
)
def test_rounding_and_saturation(backend, stored, expected):
    values = torch.tensor([[1, 3, 5, -5, 1e3, -1e30, torch.inf, -torch.inf, torch.nan]])
    cache = torch.ones(1, 1, 9).to(backend, stored)
    slots, scale = torch.tensor([0], device=backend), torch.tensor(2.0, device=backend)
    ops.kv_cache_write(cache, values.to(backend), slots, scale)
    same(cache.flatten().cpu(), torch.tensor(expected))


@pytest.mark.kernel
@pytest.mark.parametrize(("rows", "distinct"), [(2, 1), (128, 9), (129, 1), (300, 40), (300, 600)])
def test_of_rows_with_one_slot_the_last_stays(backend, rows, distinct):
    cache, values = torch.zeros(200, 3, 2, device=backend), torch.randn(rows, 2, device=backend)
    slots = torch.randint(distinct, (rows,), device=backend) * (600 // distinct)
    slots[2::7] = -1
    reference(expected := cache.clone(), values, slots)
    ops.kv_cache_write(cache, values, slots)
    same(cache, expected)


@pytest.mark.kernel
def test_values_may_lie_in_the_cache(backend):
    cache, slots = torch.randn(2, 4, 3, device=backend), torch.tensor([1, 2, 3, 4], device=backend)
    reference(expected := cache.clone(), cache[0], slots)
    ops.kv_cache_write(cache, cache[0], slots)
    same(cache, expected)


def test_the_last_slot_beyond_2_31_elements(far_end):
    cache, values = torch.empty(2**20, 3, 1024, dtype=torch.int8), torch.full((1, 1024), 7.0)
    ops.kv_cache_write(cache, values, torch.tensor([3 * 2**20 - 1]).int(), torch.tensor(1.0))
    assert cache[-1, -1].eq(7).all()


@pytest.mark.parametrize("bad", [-2, 6, 2**40])
def test_a_bad_slot(emulated, bad):
    cache, values, slots = torch.zeros(2, 3, 4), torch.ones(2, 4), torch.tensor([0, bad])
    with pytest.raises(RuntimeError, match=rf"kv_cache_write: .*\[-1, 6\), but got {bad} at .* 1"):
        ops.kv_cache_write(cache, values, slots)
    assert not cache.any()
    assert cache._version == 0
    with emulated(), pytest.raises(RuntimeError, match="extension_cpp::kv_cache_write: bad slot"):
        ops.kv_cache_write(cache, values, slots)


BAD_CALLS = {
    r"values to have shape \[2, 4\], but got \[2, 3\]": lambda c, v, s: (c, v[:, 1:], s),
    "slots to have dtype int32 or int64": lambda c, v, s: (c, v, s.float()),
    "from 2 to 8 dimensions": lambda c, v, s: (c[0, 0], v, s),
    "int8 or float8_e4m3fn, but got torch.uint8": lambda c, v, s: (c.byte(), v, s, v[0, 0]),
    "scale to have a tensor": lambda c, v, s: (c.char(), v, s),
    "scale to have the value None": lambda c, v, s: (c, v, s, v[0, 0]),
    r"scale to have shape \[\], but got \[4\]": lambda c, v, s: (c.char(), v, s, v[0]),
    "requires grad": lambda c, v, s: (c.requires_grad_(), v, s),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_the_kernel_and_the_fake_refuse_alike(device, complaint):
    for where in (device, "meta"):
        inputs = (t.to(where) for t in (torch.zeros(2, 3, 4), torch.ones(2, 4), torch.arange(2)))
        with pytest.raises(RuntimeError, match=f"{op.name()}: .*{complaint}"):
            ops.kv_cache_write(*BAD_CALLS[complaint](*inputs))


def test_an_expanded_cache_is_refused(device):
    cache, slots = torch.zeros(1, 3, device=device).expand(2, 3), torch.arange(1, device=device)
    with pytest.raises(RuntimeError, match="an expanded tensor"):
        ops.kv_cache_write(cache, torch.ones(1, device=device), slots)


def test_autograd_notices_the_write(device):
    cache = torch.ones(1, 2, device=device)
    loss = (torch.ones_like(cache, requires_grad=True) * cache).sum()
    ops.kv_cache_write(cache, cache[0, :1] + 1, torch.tensor([0], device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def whole(write, caches, values, slots, scale):
    write(caches[1], values, slots, scale)


def keys_and_values(write, caches, values, slots, scale):
    write(caches[1, :, :, 0], values[:, 0], slots, scale)
    write(caches[2, :, :, 1], values[:, 1], slots, scale)
    return caches[2, 0].float() + 1


def arguments(device, stored, pages, rows):
    caches = torch.randn(3, pages, 4, 2, 5, device=device).to(stored)
    scale = torch.tensor(0.1, device=device) if stored in RANGES else None
    slots = torch.randperm(4 * pages, device=device)[:rows] - 1
    return caches, torch.randn(rows, 2, 5, device=device), slots, scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "stored", "dynamic"),
    [
        (whole, torch.float32, True),
        (keys_and_values, torch.int8, True),
        (keys_and_values, FP8, None),  # static at first, and dynamic once the sizes have changed
    ],
)
def test_compiled_code_writes_through_views_and_copies_no_cache(device, step, stored, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    for pages, rows in [(600, 7), (900, 11)]:
        caches, *rest = arguments(device, stored, pages, rows)
        compiled(ops.kv_cache_write, caches.clone(), *rest)  # compile outside the profile
        expected = step(reference, expected_caches := caches.clone(), *rest)
        with torch.profiler.profile(profile_memory=True) as profile:
            result = compiled(ops.kv_cache_write, caches, *rest)
        same(caches, expected_caches)
        torch.testing.assert_close(result, expected)
        events = profile.events()
        assert op.name() in [event.name for event in events]
        allocated = max(max(e.cpu_memory_usage, e.device_memory_usage) for e in events)
        assert allocated < caches[0].nbytes // 4


@pytest.mark.slow
def test_export_saved_and_loaded(device):
    def step(*inputs):
        return keys_and_values(ops.kv_cache_write, *inputs)

    any_size = torch.export.Dim.DYNAMIC
    dynamic = ({1: any_size}, {0: any_size}, {0: any_size}, None)
    inputs = arguments(device, torch.int8, 6, 7)
    program = torch.export.export(Module(step), inputs, dynamic_shapes=(dynamic,))
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file)
    assert op in [node.target for node in loaded.graph.nodes]
    for each in (loaded, loaded.run_decompositions()):
        caches, *rest = arguments(device, torch.int8, 9, 11)
        expected = keys_and_values(reference, expected_caches := caches.clone(), *rest)
        same(each.module()(caches, *rest), expected)
        same(caches, expected_caches)
