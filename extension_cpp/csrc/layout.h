// Support file: `opwright update` replaces it, unless you have edited it.
// Helpers that inspect a tensor's strides, and copy it if a kernel needs another memory layout.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace extension_cpp {

using torch::stable::Tensor;

// The number of elements in `t[i]`. `t.numel() / t.size(0)` would divide by zero if `t` has no row.
inline int64_t row_width(const Tensor& t) {
  int64_t width = 1;
  for (int64_t d = 1; d < t.dim(); ++d) width *= t.size(d);
  return width;
}

// How many consecutive elements of memory `t` covers without a gap, starting at its first element.
inline int64_t gapless_run(const Tensor& t) {
  const auto sizes = t.sizes(), strides = t.strides();
  int64_t run = 1;
  for (size_t pass = 0; pass < sizes.size(); ++pass) {
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (strides[d] == run && sizes[d] > 1) run *= sizes[d];
    }
  }
  return run;
}

// Dense: the elements fill one block of memory, in any order. Transposed and channels_last
// tensors are dense; `x[::2]` and expanded ones are not.
inline bool is_dense(const Tensor& t) {
  return gapless_run(t) == t.numel();
}

// Whether two tensors of the same shape have the same strides, ignoring dimensions of size 1.
inline bool same_layout(const Tensor& a, const Tensor& b) {
  const auto sizes = a.sizes(), a_strides = a.strides(), b_strides = b.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && a_strides[d] != b_strides[d]) return false;
  }
  return true;
}

// [laid_out_like]
// Returns `t` if it has the same memory layout as `dense`, or else a copy of `t` with that layout.
inline Tensor laid_out_like(const Tensor& t, const Tensor& dense) {
  if (same_layout(t, dense)) return t;
  Tensor copy = torch::stable::empty_like(dense);
  return torch::stable::copy_(copy, t);
}
// [/laid_out_like]

// Returns `t` if it is contiguous and has this dtype, or else a contiguous copy with this dtype.
inline Tensor contiguous_as(const Tensor& t, torch::headeronly::ScalarType dtype) {
  if (t.is_contiguous() && t.scalar_type() == dtype) return t;
  Tensor copy = torch::stable::new_empty(t, t.sizes(), dtype);
  return torch::stable::copy_(copy, t);
}

}  // namespace extension_cpp
