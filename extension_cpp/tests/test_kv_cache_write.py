import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.kv_cache_write.default
device = each_device(op)
RANGES = {torch.int8: (-128, 127), torch.float8_e4m3fn: (-448, 448)}


def reference(cache, values, slots, scale=None):
    if (slots < -1).any():
        raise IndexError("the only negative slot is -1")
    if scale is not None:
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        values = (values / scale.to(values.dtype)).clamp(*RANGES[cache.dtype])
        values = values.round() if cache.dtype == torch.int8 else values
    # Of several rows with one slot, the last stays.
    kept = sorted({slot: row for row, slot in enumerate(slots.tolist()) if slot != -1}.values())
    page_size = cache.shape[1]
    cache[slots[kept] // page_size, slots[kept] % page_size] = values[kept].to(cache.dtype)


def sample(pages=3, page_size=4, width=5):
    slots = torch.randperm(pages * page_size)[::2] - 1  # no slot comes twice, and one may be -1
    return torch.randn(pages, page_size, width), torch.randn(len(slots), width), slots


def quantised_sample(pages=3, page_size=4, width=5):
    cache, values, slots = sample(pages, page_size, width)
    return cache.to(torch.int8), values, slots, torch.tensor(0.01)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("quantised", [None, *RANGES], ids=str)
def test_it_writes_through_a_view(device, dtype, quantised):
    # Each layer's cache holds keys and values, and only the values of one layer are written.
    ours = torch.randn(2, 3, 4, 2, 40, device=device).to(quantised or dtype)
    expected = ours.clone()
    values = torch.randn(5, 40, dtype=dtype, device=device)
    slots = torch.tensor([11, -1, 0, 5, 11], device=device)
    scale = torch.tensor(0.004, device=device) if quantised else None  # so that some saturate
    ops.kv_cache_write(ours[1, :, :, 1], values, slots, scale)
    reference(expected[1, :, :, 1], values, slots, scale)
    assert_close(ours.double(), expected.double(), rtol=0, atol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_rows_with_one_slot(device, dtype):
    # The reference works in float64, so that it cannot share a rounding error with the kernel.
    cache = torch.zeros(2, 4, 3, dtype=dtype, device=device)
    values = torch.randint(1, 100, (600, 3), device=device).to(dtype)
    slots, expected = torch.full((600,), 5, device=device), cache.to(torch.float64, copy=True)
    ops.kv_cache_write(cache, values, slots)
    reference(expected, values.double(), slots)
    assert_close(cache, expected.to(dtype))


def test_values_that_need_a_gradient_are_refused(device):
    cache, values, slots = (t.to(device) for t in sample())
    with pytest.raises(RuntimeError, match="requires grad"):
        ops.kv_cache_write(cache, values.requires_grad_(), slots)


# With "inference", the audit would not check that autograd is told of the write.
test_audit = audit(op, [sample, quantised_sample], reference, purpose="training")
