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
  check_has_rows(op, "x", x);
  check_shape(op, "weight", weight, {x.size(x.dim() - 1)});
}

}  // namespace extension_cpp
