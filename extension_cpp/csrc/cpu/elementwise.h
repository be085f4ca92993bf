// Support file: `opwright update` replaces it, unless you have edited it.
// The loop that every elementwise CPU operator shares.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <type_traits>

#include "cpu/simd.h"
#include "layout.h"

namespace extension_cpp {

// f(x, y) of two vectors or two numbers. An `f` that takes only numbers is called for each lane.
template <typename F, typename V>
EXTENSION_CPP_INLINE V apply_to_lanes(F f, V x, V y) {
  if constexpr (std::is_invocable_v<F, V, V>) {
    EXTENSION_CPP_INLINE return f(x, y);
  } else {
    for (size_t i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = f(x[i], y[i]);
    return x;
  }
}

// [loop]
// out = f(a, b), element by element. All three have the same shape and dtype, and `out` is dense.
template <typename T, typename F>
void elementwise(const Tensor& a, const Tensor& b, const Tensor& out, F f) {
  // When all three are laid out alike, their memory can be walked as flat arrays.
  const Tensor a_flat = laid_out_like(a, out), b_flat = laid_out_like(b, out);
  const T *a_data = a_flat.const_data_ptr<T>(), *b_data = b_flat.const_data_ptr<T>();
  T* out_data = out.mutable_data_ptr<T>();

  // Use PyTorch's threads, so torch.set_num_threads applies. Small inputs stay on this thread.
  constexpr int64_t grain = 32768;
  torch::stable::parallel_for(0, out.numel(), grain, [&](int64_t begin, int64_t end) {
    const T *x = a_data + begin, *y = b_data + begin;
    T* z = out_data + begin;
    vectorized_for<T>(end - begin, [=](auto simd) {
      // `lanes` is a whole vector for most of the range, and something narrower for its tail.
      for_each<T>(simd, end - begin, [=](auto lanes, int64_t i) {
        prefetch(z, i + 1024 / sizeof(T));  // a store must first fetch its cache line
        lanes.store(z + i, apply_to_lanes(f, lanes.load(x + i), lanes.load(y + i)));
      });
    });
  });
}
// [/loop]

}  // namespace extension_cpp
