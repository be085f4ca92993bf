// What the CPU and CUDA kernels of scatter_add share: the checks, and the tensor to add into.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <vector>

#include "checks.h"

namespace extension_cpp {

constexpr const char* kScatterAdd = "extension_cpp::scatter_add";

// [checks]
// The dispatcher has checked the arguments' types, and nothing more.
inline void check_scatter_add(const Tensor& src, const Tensor& index, int64_t size) {
  check_floating(kScatterAdd, "src", src);
  check_has_rows(kScatterAdd, "src", src);
  check_indices(kScatterAdd, "index", index, src);
  check_shape(kScatterAdd, "index", index, {src.size(0)});
  if (size < 0) fail(kScatterAdd, "size", "a value of 0 or more", std::to_string(size));
}

// Zeros in the shape of the result. For half precision they are float32, because a sum in float16
// stops growing: 2048 + 1 rounds to 2048.
inline Tensor scatter_add_zeros(const Tensor& src, int64_t size) {
  std::vector<int64_t> shape = src.sizes().vec();
  shape[0] = size;
  return torch::stable::new_zeros(src, shape, acc_dtype(src.scalar_type()));
}
// [/checks]

}  // namespace extension_cpp
