// What the CPU and CUDA kernels of rms_norm share: names and argument checks.
#pragma once

#include "checks.h"

namespace extension_cpp {

constexpr const char* kRmsNorm = "extension_cpp::rms_norm";
constexpr const char* kRmsNormBackward = "extension_cpp::rms_norm_backward";

inline void check_rms_norm(const char* op, const Tensor& x, const Tensor& weight) {
  check_floating(op, "x", x);
  check_floating(op, "weight", weight);
  check_device(op, "weight", weight, x);
  if (x.dim() == 0) fail(op, "x", "at least one dimension", "shape []");
  const int64_t n = x.size(x.dim() - 1);
  if (weight.dim() != 1 || weight.size(0) != n) {
    fail(op, "weight", "shape [" + std::to_string(n) + "]", shape_of(weight));
  }
}

}  // namespace extension_cpp
