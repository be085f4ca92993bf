// Support file: `opwright update` replaces it, unless you have edited it.
// Allocates a large output in a way that lets glibc's malloc reuse the memory on the next call.
//
// To align a large block, glibc trims a few bytes off each end. If its cache of small chunks has
// room, these scraps go there, and do not merge with the block when the block is freed. Without
// them the block is too small for the next aligned request, so the next call gets fresh memory and
// a page fault for every 4 kB. The stable ABI's handles are small allocations that take chunks from
// this cache, and so leave room in it. We therefore fill the cache just before allocating.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

namespace extension_cpp {

// Whether PyTorch fills new tensors with NaN, as in deterministic mode. The stable ABI cannot read
// that setting, so inspect a small new tensor. If it holds NaN by chance, we only lose some speed.
inline bool fills_new_tensors(const torch::stable::Tensor& like) {
  const auto probe = torch::stable::new_empty(like, {4}, torch::headeronly::ScalarType::Float);
  const float* values = probe.const_data_ptr<float>();
  return std::all_of(values, values + 4, [](float value) { return std::isnan(value); });
}

// `torch::stable::new_empty(like, like.sizes())`, for a CPU tensor.
inline torch::stable::Tensor new_contiguous(const torch::stable::Tensor& like) {
#ifdef __GLIBC__
  if (like.numel() * like.element_size() >= 4 << 20 && !fills_new_tensors(like)) {
    std::vector<int64_t> strides(like.dim(), 1);
    for (int64_t d = like.dim() - 1; d > 0; --d) strides[d - 1] = strides[d] * like.size(d);
    int32_t dtype;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));

    // Fill glibc's cache, which holds seven chunks of each size that a scrap can have.
    for (size_t bytes = 24; bytes <= 88; bytes += 16) {
      void* volatile blocks[7];
      for (auto& block : blocks) block = std::malloc(bytes);
      for (auto& block : blocks) std::free(block);
    }
    // Bypass the dispatcher: its own allocations would drain the cache that we just filled.
    AtenTensorHandle result;
    if (aoti_torch_empty_strided(like.dim(), like.sizes().data(), strides.data(), dtype,
                                 aoti_torch_device_type_cpu(), 0, &result) == AOTI_TORCH_SUCCESS) {
      return torch::stable::Tensor(result);
    }
  }
#endif
  return torch::stable::new_empty(like, like.sizes());  // also raises PyTorch's own error, if any
}

}  // namespace extension_cpp
