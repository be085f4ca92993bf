#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "cuda/platform.cuh"
#include "kv_cache_write.h"

namespace extension_cpp {
namespace {

// [kernel]
// A block takes one row at a time. The scale stays in the GPU's memory: to read it on the host
// would wait for the GPU, and would fix its value in a CUDA graph.
template <typename C, typename T>
__global__ void kv_cache_write_kernel(C* cache, KvCacheWriteLayout layout, const T* values,
                                      const int64_t* slots, const Acc<T>* scale, int64_t rows,
                                      int64_t width) {
  const Acc<T> divisor = scale ? *scale : 1;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t slot = slots[row];
    CUDA_KERNEL_ASSERT(slot >= -1 && slot < layout.slots() &&
                       "extension_cpp::kv_cache_write: bad slot");
    if (slot == -1) continue;  // padding
    C* to = cache + layout.row_offset(slot);
    for (int64_t column = threadIdx.x; column < width; column += blockDim.x) {
      to[layout.column_offset(column)] = to_cache<C>(values[row * width + column], divisor);
    }
  }
}
// [/kernel]

// [launcher]
template <typename C, typename T>
void write_rows(C* data, const Tensor& cache, const Tensor& source, const Tensor& slots,
                const std::optional<Tensor>& scale) {
  const Tensor dense_slots = contiguous_as(slots, ScalarType::Long);
  std::optional<Tensor> divisor;
  if (scale) divisor = contiguous_as(*scale, acc_dtype(source.scalar_type()));

  const int64_t rows = slots.size(0), width = source.numel() / rows;
  const int64_t threads = std::clamp<int64_t>((width + 31) / 32 * 32, 32, 256);  // whole warps
  launch(kv_cache_write_kernel<C, T>, std::min(rows, kMaxBlocks), threads, current_stream(cache),
         data, KvCacheWriteLayout(cache), source.const_data_ptr<T>(),
         dense_slots.const_data_ptr<int64_t>(),
         divisor ? divisor->const_data_ptr<Acc<T>>() : nullptr, rows, width);
}

void kv_cache_write_cuda(const Tensor& cache, const Tensor& values, const Tensor& slots,
                         const std::optional<Tensor>& scale) {
  check_kv_cache_write(cache, values, slots, scale);
  if (slots.numel() == 0) return;  // a grid of no blocks is an error
  const DeviceGuard guard(cache.get_device_index());
  const Tensor source = kv_cache_write_source(cache, values);
  EXTENSION_CPP_DISPATCH(source.scalar_type(), kKvCacheWrite, [&] {
    with_cache_pointer<scalar_t>(cache, [&](auto* data) {
      write_rows<std::remove_pointer_t<decltype(data)>, scalar_t>(data, cache, source, slots,
                                                                  scale);
    });
  });
}
// [/launcher]

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("kv_cache_write", TORCH_BOX(&kv_cache_write_cuda));
}

}  // namespace extension_cpp
