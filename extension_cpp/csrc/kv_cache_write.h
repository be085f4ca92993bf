// What the CPU and CUDA kernels of kv_cache_write share: the checks, the place of an element in
// the cache, and quantising.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/macros/Macros.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "checks.h"
#include "layout.h"

namespace extension_cpp {
namespace {  // so that the linker never mixes these up with those of a copy of this file

using torch::headeronly::Float8_e4m3fn;

constexpr const char* kKvCacheWrite = "extension_cpp::kv_cache_write";

// [layout]
// A kernel that writes cannot work on a contiguous copy, so it follows the cache's own strides.
// The cache's shape is (pages, page_size, ...), and the dimensions after those two make a row.
struct KvCacheWriteLayout {
  static constexpr int kMaxDims = 8;
  int dims;
  int64_t sizes[kMaxDims], strides[kMaxDims];

  explicit KvCacheWriteLayout(const Tensor& cache) : dims(2), sizes{}, strides{} {
    for (int d = 0; d < 2; ++d) sizes[d] = cache.size(d), strides[d] = cache.stride(d);
    for (int d = 2; d < cache.dim(); ++d) {
      if (cache.size(d) == 1) continue;
      // Two dimensions with no gap between them count as one, so most rows have only one.
      if (dims > 2 && strides[dims - 1] == cache.size(d) * cache.stride(d)) {
        sizes[dims - 1] *= cache.size(d);
      } else {
        sizes[dims++] = cache.size(d);
      }
      strides[dims - 1] = cache.stride(d);
    }
  }
  C10_HOST_DEVICE int64_t slots() const { return sizes[0] * sizes[1]; }
  C10_HOST_DEVICE int64_t row_offset(int64_t slot) const {
    return slot / sizes[1] * strides[0] + slot % sizes[1] * strides[1];
  }
  C10_HOST_DEVICE int64_t column_offset(int64_t column) const {
    int64_t offset = 0;
    for (int d = kMaxDims - 1; d > 2; --d) {
      if (d >= dims) continue;
      offset += column % sizes[d] * strides[d];
      column /= sizes[d];
    }
    return offset + column * strides[2];
  }
};
// [/layout]

// [quantise]
// What a cache of type C holds for a value. A cast alone would wrap round in int8 and may give NaN
// in float8, so a value beyond the range is first moved to its end.
template <typename C, typename T>
C10_HOST_DEVICE C to_cache(T value, Acc<T> scale) {
  if constexpr (std::is_same_v<C, T>) {
    return value;
  } else {
    const Acc<T> x = Acc<T>(value) / scale;
    if constexpr (std::is_same_v<C, int8_t>) {
      return x != x ? 0 : C(std::rint(x < -128 ? -128 : x > 127 ? 127 : x));  // ties go to even
    } else {
      return C(float(x < -448 ? -448 : x > 448 ? 448 : x));
    }
  }
}
// [/quantise]

inline bool is_quantised(const Tensor& cache) {
  return cache.scalar_type() == ScalarType::Char ||
         cache.scalar_type() == ScalarType::Float8_e4m3fn;
}

// [checks]
inline void check_kv_cache_write(const Tensor& cache, const Tensor& values, const Tensor& slots,
                                 const std::optional<Tensor>& scale) {
  constexpr const char* op = kKvCacheWrite;
  check_tensor(op, "cache", cache);
  check_floating(op, "values", values);
  check_device(op, "values", values, cache);
  check_indices(op, "slots", slots, cache);
  if (cache.dim() < 2 || cache.dim() > KvCacheWriteLayout::kMaxDims) {
    fail(op, "cache", "from 2 to 8 dimensions", "shape " + shape_of(cache));
  }
  std::vector<int64_t> shape(cache.sizes().begin() + 1, cache.sizes().end());
  shape[0] = slots.size(0);
  check_shape(op, "values", values, shape);
  for (int64_t d = 0; d < cache.dim(); ++d) {
    if (cache.size(d) > 1 && cache.stride(d) == 0 && cache.numel() > 0) {
      fail(op, "cache", "a memory location for each element", "an expanded tensor");
    }
  }
  if (!is_quantised(cache)) {
    if (!is_floating(cache)) {
      fail(op, "cache", "dtype float32, float64, float16, bfloat16, int8 or float8_e4m3fn",
           dtype_of(cache));
    }
    if (scale) fail(op, "scale", "the value None for a cache that is not quantised", "a tensor");
    return;
  }
  if (!scale) fail(op, "scale", "a tensor for an int8 or float8 cache", "None");
  check_floating(op, "scale", *scale);
  check_device(op, "scale", *scale, cache);
  check_shape(op, "scale", *scale, {});
}
// [/checks]

// The values, contiguous and in the dtype that the kernel reads. If they lie among the cache's own
// elements, as when a page is copied, they are cloned: or else a write could come before a read.
inline Tensor kv_cache_write_source(const Tensor& cache, const Tensor& values) {
  const Tensor dense = contiguous_as(values, (is_quantised(cache) ? values : cache).scalar_type());
  int64_t span = 1;
  for (int64_t d = 0; d < cache.dim(); ++d) span += (cache.size(d) - 1) * cache.stride(d);
  const auto from = reinterpret_cast<uintptr_t>(dense.const_data_ptr());
  const auto to = reinterpret_cast<uintptr_t>(cache.const_data_ptr());
  const bool apart =
      from >= to + span * cache.element_size() || to >= from + dense.numel() * dense.element_size();
  return apart ? dense : torch::stable::clone(dense);
}

// Calls `write` with a pointer to the cache, of the cache's own type. The values are of type T.
template <typename T, typename Write>
void with_cache_pointer(const Tensor& cache, Write write) {
  void* data = cache.mutable_data_ptr();
  if (!is_quantised(cache)) return write(static_cast<T*>(data));
  if (cache.scalar_type() == ScalarType::Char) return write(static_cast<int8_t*>(data));
  write(static_cast<Float8_e4m3fn*>(data));
}

}  // namespace
}  // namespace extension_cpp
