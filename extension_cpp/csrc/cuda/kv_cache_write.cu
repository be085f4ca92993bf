#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "cuda/platform.cuh"
#include "kv_cache_write.h"

namespace extension_cpp {
namespace {

// Blocks run in any order, so of several rows with one slot only the last may write. A few rows
// are simply compared. For more, a first kernel notes each slot's last row in a hash table.
constexpr int64_t kFewRows = 128;

struct LastRows {
  const int64_t* slots;
  int64_t rows;
  unsigned long long* table;  // 2 * rows entries: 0 if free, or else a row's number plus 1

  // A slot's entry is the first one from here on that is free, or that holds a row of this slot.
  __device__ int64_t start(int64_t slot) const {
    return (uint64_t(slot) * 0x9e3779b97f4a7c15 >> 24) % (2 * rows);  // spreads out runs of slots
  }

  __device__ void note(int64_t row) const {
    for (int64_t i = start(slots[row]);; i = (i + 1) % (2 * rows)) {
      const unsigned long long entry = row + 1, found = atomicCAS(&table[i], 0ull, entry);
      if (found == 0) return;
      if (slots[found - 1] == slots[row]) return void(atomicMax(&table[i], entry));
    }
  }

  __device__ int64_t last_like(int64_t row) const {
    if (!table) {
      int64_t last = rows - 1;
      while (slots[last] != slots[row]) --last;
      return last;
    }
    int64_t i = start(slots[row]);
    while (slots[table[i] - 1] != slots[row]) i = (i + 1) % (2 * rows);
    return table[i] - 1;
  }
};

__global__ void note_last_rows_kernel(LastRows last) {
  const int64_t first = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  for (int64_t row = first; row < last.rows; row += int64_t{gridDim.x} * blockDim.x) {
    if (last.slots[row] != -1) last.note(row);
  }
}

// [kernel]
// A block takes one row at a time. The scale stays in the GPU's memory: to read it on the host
// would wait for the GPU, and would fix its value in a CUDA graph.
template <typename C, typename T>
__global__ void kv_cache_write_kernel(C* cache, KvCacheWriteLayout layout, const T* values,
                                      LastRows last, const Acc<T>* scale, int64_t width) {
  const Acc<T> divisor = scale ? *scale : 1;
  for (int64_t row = blockIdx.x; row < last.rows; row += gridDim.x) {
    const int64_t slot = last.slots[row];
    CUDA_KERNEL_ASSERT(slot >= -1 && slot < layout.slots() &&
                       "extension_cpp::kv_cache_write: bad slot");
    if (slot == -1 || last.last_like(row) != row) continue;  // padding, or a later row wins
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
  LastRows last{dense_slots.const_data_ptr<int64_t>(), rows, nullptr};
  std::optional<Tensor> table;
  if (rows > kFewRows) {
    table = torch::stable::new_zeros(dense_slots, {2 * rows});
    last.table = static_cast<unsigned long long*>(table->mutable_data_ptr());
    launch(note_last_rows_kernel, std::min(rows / 256 + 1, kMaxBlocks), 256, current_stream(cache),
           last);
  }

  const int64_t threads = std::clamp<int64_t>((width + 31) / 32 * 32, 32, 256);  // whole warps
  launch(kv_cache_write_kernel<C, T>, std::min(rows, kMaxBlocks), threads, current_stream(cache),
         data, KvCacheWriteLayout(cache), source.const_data_ptr<T>(), last,
         divisor ? divisor->const_data_ptr<Acc<T>>() : nullptr, width);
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
