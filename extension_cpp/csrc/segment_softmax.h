// What the CPU and CUDA kernels of segment_softmax share: names and argument checks.
#pragma once

#include "checks.h"

namespace extension_cpp {

constexpr const char* kSegmentSoftmax = "extension_cpp::segment_softmax";
constexpr const char* kSegmentSoftmaxBackward = "extension_cpp::segment_softmax_backward";

inline void check_segment_softmax(const char* op, const char* name, const Tensor& x,
                                  const Tensor& offsets) {
  check_floating(op, name, x);
  check_has_rows(op, name, x);
  check_indices(op, "offsets", offsets, x);
  // One offset alone means no segment, which leaves no place for a row.
  if (offsets.size(0) < (x.size(0) == 0 ? 1 : 2)) {
    fail(op, "offsets", "a start for each segment and then the end", "shape " + shape_of(offsets));
  }
}

}  // namespace extension_cpp
