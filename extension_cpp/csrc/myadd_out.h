// What the CPU and CUDA kernels of myadd_out share: the rules for writing into a given tensor.
#pragma once

#include <cstdint>

#include "checks.h"
#include "layout.h"

namespace extension_cpp {
namespace {  // so that the linker never mixes these up with those of a copy of this file

constexpr const char* kMyaddOut = "extension_cpp::myadd_out";

// The number of elements from the tensor's first to its last, gaps included.
inline int64_t span(const Tensor& t) {
  int64_t last = 0;
  for (int64_t d = 0; d < t.dim(); ++d) last += (t.size(d) - 1) * t.stride(d);
  return last + 1;
}

// Like PyTorch, this judges only tensors without gaps: `x[::2]` and `x[1::2]` interleave but share
// nothing. A tensor with gaps goes through a copy, so its result is right in any case.
inline void check_no_partial_overlap(const char* argument, const Tensor& t, const Tensor& out) {
  if (gapless_run(t) != span(t) || !is_dense(out)) return;
  const auto begin = reinterpret_cast<uintptr_t>(t.const_data_ptr());
  const auto out_begin = reinterpret_cast<uintptr_t>(out.const_data_ptr());
  if (begin == out_begin && same_layout(t, out)) return;
  if (begin < out_begin + span(out) * out.element_size() &&
      out_begin < begin + span(t) * t.element_size()) {
    fail(kMyaddOut, argument, "exactly the memory of out or none of it",
         "a partial overlap. Clone it first");
  }
}

// Checks everything before anything is written, then calls `add(a, b, dense_out)`.
template <typename Add>
void myadd_out_with(const Tensor& a, const Tensor& b, Tensor out, Add add) {
  check_floating(kMyaddOut, "a", a);
  check_like(kMyaddOut, "b", b, a);
  check_like(kMyaddOut, "out", out, a);
  if (out.numel() == 0) return;
  for (int64_t d = 0; d < out.dim(); ++d) {
    if (out.size(d) > 1 && out.stride(d) == 0) {
      fail(kMyaddOut, "out", "a memory location for each element",
           "an expanded tensor, whose elements overlap");
    }
  }
  check_no_partial_overlap("a", a, out);
  check_no_partial_overlap("b", b, out);

  if (is_dense(out)) {
    add(a, b, out);
  } else {
    const Tensor result = torch::stable::empty_like(out);
    add(a, b, result);
    torch::stable::copy_(out, result);
  }
}

}  // namespace
}  // namespace extension_cpp
