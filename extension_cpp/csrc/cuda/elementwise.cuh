// Support file: `opwright update` replaces it, unless you have edited it.
// The kernel and launcher that every elementwise CUDA operator shares.
#pragma once

#include "cuda/pack.cuh"
#include "dtypes.h"
#include "layout.h"

namespace extension_cpp {

// [kernel]
// No __restrict__ here: `out` may be one of the inputs.
template <typename T, int N, typename F>
__global__ void elementwise_kernel(const T* a, const T* b, T* out, int64_t n, F f) {
  // Cast to int64_t before multiplying: these built-in variables have 32 bits.
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;

  // Whole packs of N elements. Neighbouring threads take neighbouring packs, so loads coalesce.
  for (int64_t i = thread * N; i + N <= n; i += threads * N) {
    const auto x = load<N>(a + i), y = load<N>(b + i);
    Pack<T, N> z;
#pragma unroll
    for (int k = 0; k < N; ++k) z.at[k] = T(f(Acc<T>(x.at[k]), Acc<T>(y.at[k])));
    store(out + i, z);
  }

  // The tail, which is shorter than a pack.
  const int64_t tail = n / N * N + thread;
  if (tail < n) out[tail] = T(f(Acc<T>(a[tail]), Acc<T>(b[tail])));
}
// [/kernel]

// [launcher]
// out = f(a, b), element by element. All three have the same shape and dtype, and `out` is dense.
template <typename T, typename F>
void elementwise(const Tensor& a, const Tensor& b, const Tensor& out, F f) {
  const int64_t n = out.numel();
  if (n == 0) return;  // a grid of no blocks is an error
  const DeviceGuard guard(out.get_device_index());
  const cudaStream_t stream = current_stream(out);

  const Tensor a_flat = laid_out_like(a, out), b_flat = laid_out_like(b, out);
  const T *x = a_flat.const_data_ptr<T>(), *y = b_flat.const_data_ptr<T>();
  T* z = out.mutable_data_ptr<T>();

  constexpr int threads = 256, N = kPackSize<T>;
  if (aligned(x, y, z)) {
    launch(elementwise_kernel<T, N, F>, count_blocks(n, threads * N), threads, stream, x, y, z, n,
           f);
  } else {
    launch(elementwise_kernel<T, 1, F>, count_blocks(n, threads), threads, stream, x, y, z, n, f);
  }
}
// [/launcher]

}  // namespace extension_cpp
