// kv_cache_write puts row i of `values` into slot slots[i] of a paged cache, in place.
#include "kv_cache_write.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "cpu/kv_cache_write_quantise.h"
#include "cpu/simd.h"

namespace extension_cpp {
namespace {

// [loop]
// Writes `n` values to places that are `stride` apart.
template <typename C, typename T, typename S>
void write_run(S simd, const T* from, C* to, int64_t n, int64_t stride, Acc<T> scale) {
  int64_t done = 0;
  if constexpr (std::is_same_v<C, T>) {
    if (stride == 1) return void(std::copy_n(from, n, to));
  } else if constexpr (std::is_same_v<Acc<T>, float>) {
    if (stride == 1) done = quantise_vectors(simd, from, to, n, scale);
  }
  for (int64_t i = done; i < n; ++i) to[i * stride] = to_cache<C>(from[i], scale);
}

template <typename T>
void prefetch_start(const T* row, int64_t n) {
  for (int64_t i = 0; i < std::min<int64_t>(n, 256); i += 64 / sizeof(T)) prefetch(row, i);
}

// The threads share out the slots, and not the rows. So two rows with the same slot are written by
// one thread, in order, and the later one stays. A prime keeps a pattern in the slots from
// giving all the work to one thread.
constexpr int64_t kShares = 61;
// Less work than this, in elements, is not worth waking a thread for.
constexpr int64_t kGrain = 32768;

template <typename C, typename T>
void write_rows(C* cache, const KvCacheWriteLayout& layout, const T* values, const int64_t* slots,
                Acc<T> scale, int64_t rows, int64_t width) {
  // A row is made of runs of evenly spaced elements. In a contiguous cache it is one run.
  const int64_t run = layout.dims == 2 ? 1 : layout.sizes[layout.dims - 1];
  const int64_t stride = layout.strides[layout.dims - 1];
  const int64_t grain = 1 + kShares * kGrain / (rows * width);
  torch::stable::parallel_for(0, kShares, grain, [&](int64_t begin, int64_t end) {
    vectorized([=](auto simd) {
      constexpr int64_t batch = 256, ahead = 2;
      int64_t mine[batch], places[batch];
      for (int64_t first = 0; first < rows; first += batch) {
        // List this thread's rows with no `if`, which the CPU would guess wrong half of the time.
        int64_t count = 0;
        for (int64_t row = first; row < std::min(rows, first + batch); ++row) {
          const int64_t share = slots[row] % kShares;  // -1 for padding, which is no thread's
          mine[count] = row;
          count += (share >= begin) & (share < end);
        }
        for (int64_t i = 0; i < count; ++i) places[i] = layout.row_offset(slots[mine[i]]);
        for (int64_t i = 0; i < count; ++i) {
          if (i + ahead < count) {  // nor can it guess where the next rows are
            prefetch_start(values + mine[i + ahead] * width, width);
            prefetch_start(cache + places[i + ahead], run);
          }
          for (int64_t column = 0; column < width; column += run) {
            C* to = cache + places[i] + (column == 0 ? 0 : layout.column_offset(column));
            write_run(simd, values + mine[i] * width + column, to, run, stride, scale);
          }
        }
      }
    });
  });
}
// [/loop]

// [kernel]
void kv_cache_write_cpu(const Tensor& cache, const Tensor& values, const Tensor& slots,
                        const std::optional<Tensor>& scale) {
  check_kv_cache_write(cache, values, slots, scale);
  const KvCacheWriteLayout layout(cache);
  const Tensor dense_slots = contiguous_as(slots, ScalarType::Long);
  const int64_t* targets = dense_slots.const_data_ptr<int64_t>();
  const int64_t rows = slots.size(0);

  // Check every slot before the first write, so that a call that fails leaves the cache as it was.
  for (int64_t row = 0; row < rows; ++row) {
    if (targets[row] < -1 || targets[row] >= layout.slots()) {
      fail(kKvCacheWrite, "slots", "values in [-1, " + std::to_string(layout.slots()) + ")",
           std::to_string(targets[row]) + " at position " + std::to_string(row));
    }
  }
  if (values.numel() == 0) return;

  const Tensor source = kv_cache_write_source(cache, values);
  const double divisor =
      scale ? *contiguous_as(*scale, ScalarType::Double).const_data_ptr<double>() : 1;
  EXTENSION_CPP_DISPATCH(source.scalar_type(), kKvCacheWrite, [&] {
    with_cache_pointer<scalar_t>(cache, [&](auto* data) {
      write_rows(data, layout, source.const_data_ptr<scalar_t>(), targets, Acc<scalar_t>(divisor),
                 rows, values.numel() / rows);
    });
  });
}
// [/kernel]

}  // namespace

// [register]
// (a!) declares that `cache` is written to. Without it the compiler would drop or reorder the call.
// `Tensor?` is an optional tensor, which the kernel gets as a std::optional.
STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def("kv_cache_write(Tensor(a!) cache, Tensor values, Tensor slots, Tensor? scale=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("kv_cache_write", TORCH_BOX(&kv_cache_write_cpu));
}
// [/register]

}  // namespace extension_cpp
