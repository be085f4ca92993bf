import torch
from torch import Tensor

from .._checks import (
    FLOATING,
    check_device,
    check_floating,
    check_indices,
    check_shape,
    check_tensor,
    fail,
)
from .._derivatives import call, register_out_rules
from .._native import explain_missing_kernels

_NAME = "extension_cpp::kv_cache_write"
_op = torch.ops.extension_cpp.kv_cache_write.default


# [wrapper]
def kv_cache_write(
    cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None = None
) -> None:
    """Do `cache[slot // page_size, slot % page_size] = values[i]` for each `slot = slots[i]`.

    `cache` has the shape (pages, page_size, ...), and may be a view of a larger one. `slots` is
    int32 or int64, and a slot of -1 is skipped. Of several rows with one slot, the last stays. An
    int8 or float8_e4m3fn cache gets `values / scale`, rounded and saturated, where `scale` is a
    0-dim tensor.
    """
    call(_op, cache, values, slots, scale)
    # [/wrapper]


# [fake]
# The operator returns nothing, so its fake kernel has only the checks to make.
@torch.library.register_fake(_op)
def _fake(cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None = None) -> None:
    check_tensor(_NAME, "cache", cache)
    check_floating(_NAME, "values", values)
    check_device(_NAME, "values", values, cache)
    check_indices(_NAME, "slots", slots, cache)
    if not 2 <= cache.dim() <= 8:
        fail(_NAME, "cache", "from 2 to 8 dimensions", f"shape {list(cache.shape)}")
    check_shape(_NAME, "values", values, (slots.shape[0], *cache.shape[2:]))
    if cache.dtype in FLOATING:
        if scale is not None:
            fail(_NAME, "scale", "the value None for a cache that is not quantised", "a tensor")
        return
    if cache.dtype not in (torch.int8, torch.float8_e4m3fn):
        dtypes = "dtype float32, float64, float16, bfloat16, int8 or float8_e4m3fn"
        fail(_NAME, "cache", dtypes, cache.dtype)
    if scale is None:
        fail(_NAME, "scale", "a tensor for an int8 or float8 cache", "None")
    check_floating(_NAME, "scale", scale)
    check_device(_NAME, "scale", scale, cache)
    check_shape(_NAME, "scale", scale, ())
    # [/fake]


# [rules]
# There is no gradient. This refuses tensors that need one, and tells autograd about the write.
register_out_rules(_op)
explain_missing_kernels(_op)
# [/rules]
