#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "layout.h"
#include "rms_norm.h"

namespace extension_cpp {
namespace {

constexpr int kMaxThreads = 512;
// The backward's grid, and so the rows of its scratch, whatever the input's size.
constexpr int64_t kMaxPartials = 512;

// [forward]
// One block takes one row at a time. T is the dtype of x, W that of the weight, and N divides n.
template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxThreads)
    forward_kernel(const T* __restrict__ x, const W* __restrict__ weight, T* __restrict__ y,
                   int64_t rows, int64_t n, Acc<T> eps) {
  using A = Acc<T>;
  const int64_t first = threadIdx.x * N, step = blockDim.x * N;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    // Each thread sums its share of the squares, and the block adds the shares.
    A squares = 0;
    for (int64_t i = first; i < n; i += step) {
      const auto in = load<N>(x + row * n + i);
#pragma unroll
      for (int k = 0; k < N; ++k) squares += A(in.at[k]) * A(in.at[k]);
    }
    const A r = rsqrt(block_sum(squares) / A(n) + eps);

    // Read the row again, from the cache now, and scale it.
    for (int64_t i = first; i < n; i += step) {
      const auto in = load<N>(x + row * n + i);
      const auto w = load<N>(weight + i);
      Pack<T, N> out;
#pragma unroll
      for (int k = 0; k < N; ++k) out.at[k] = T(A(in.at[k]) * r * A(w.at[k]));
      store(y + row * n + i, out);
    }
  }
}
// [/forward]

// [backward]
// The formula is in cpu/rms_norm.cpp. A block adds its rows' shares of grad_weight into its own
// row of `partials`, where each column belongs to one thread: no atomics, so no change of order.
template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxThreads)
    backward_kernel(const T* __restrict__ grad, const T* __restrict__ x,
                    const W* __restrict__ weight, T* __restrict__ grad_x,
                    Acc<T>* __restrict__ partials, int64_t rows, int64_t n, Acc<T> eps) {
  using A = Acc<T>;
  const int64_t first = threadIdx.x * N, step = blockDim.x * N;
  A* partial = partials + blockIdx.x * n;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    A squares = 0, dot = 0;
    for (int64_t i = first; i < n; i += step) {
      const auto g = load<N>(grad + row * n + i), in = load<N>(x + row * n + i);
      const auto w = load<N>(weight + i);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        squares += A(in.at[k]) * A(in.at[k]);
        dot += A(g.at[k]) * A(w.at[k]) * A(in.at[k]);
      }
    }
    const A r = rsqrt(block_sum(squares) / A(n) + eps);
    const A mean = block_sum(dot) * r / A(n);

    for (int64_t i = first; i < n; i += step) {
      const auto g = load<N>(grad + row * n + i), in = load<N>(x + row * n + i);
      const auto w = load<N>(weight + i);
      Pack<A, N> share = {};
      if (row != blockIdx.x) share = load<N>(partial + i);
      Pack<T, N> out;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const A z = A(in.at[k]) * r;
        out.at[k] = T((A(g.at[k]) * A(w.at[k]) - z * mean) * r);
        share.at[k] += A(g.at[k]) * z;
      }
      store(grad_x + row * n + i, out);
      store(partial + i, share);
    }
  }
}

// Adds the rows of `partials` in order, one thread a column.
template <typename A, typename W>
__global__ void column_sum_kernel(const A* __restrict__ partials, W* __restrict__ out, int64_t rows,
                                  int64_t n) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < n; i += threads) {
    double total = 0;
    for (int64_t row = 0; row < rows; ++row) total += partials[row * n + i];
    out[i] = W(A(total));
  }
}
// [/backward]

// Whole warps, and about two packs a thread.
unsigned count_threads(int64_t packs) {
  return static_cast<unsigned>(std::min<int64_t>((packs / (2 * kWarp) + 1) * kWarp, kMaxThreads));
}

// [launcher]
template <typename T, typename W>
void forward(const Tensor& input, const Tensor& weight, const Tensor& output, double eps,
             cudaStream_t stream) {
  const T* x = input.const_data_ptr<T>();
  const W* w = weight.const_data_ptr<W>();
  T* y = output.mutable_data_ptr<T>();
  const int64_t n = weight.numel(), rows = input.numel() / n;

  // Packs need every row to start on a 16-byte boundary.
  constexpr int N = kPackSize<T>;
  const bool packed = n % N == 0 && aligned(x, w, y);
  launch(packed ? forward_kernel<T, W, N> : forward_kernel<T, W, 1>, count_blocks(rows, 1),
         count_threads(packed ? n / N : n), stream, x, w, y, rows, n, static_cast<Acc<T>>(eps));
}

// The kernels take a weight in the dtype of x, or in the wider one that they compute in.
Tensor kernel_weight(const Tensor& weight, ScalarType x_dtype) {
  return contiguous_as(weight, weight.scalar_type() == x_dtype ? x_dtype : acc_dtype(x_dtype));
}

Tensor rms_norm_cuda(const Tensor& x, const Tensor& weight, double eps) {
  check_rms_norm(kRmsNorm, x, weight);
  Tensor y = torch::stable::new_empty(x, x.sizes());
  if (y.numel() == 0) return y;
  const DeviceGuard guard(x.get_device_index());
  const cudaStream_t stream = current_stream(x);

  const ScalarType dtype = x.scalar_type();
  const Tensor input = contiguous_as(x, dtype), w = kernel_weight(weight, dtype);
  EXTENSION_CPP_DISPATCH(dtype, kRmsNorm, [&] {
    if (w.scalar_type() == dtype) return forward<scalar_t, scalar_t>(input, w, y, eps, stream);
    forward<scalar_t, Acc<scalar_t>>(input, w, y, eps, stream);
  });
  return y;
}
// [/launcher]

template <typename T, typename W>
void backward(const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& grad_x,
              const Tensor& grad_weight, double eps, cudaStream_t stream) {
  const int64_t n = weight.numel(), rows = input.numel() / n;
  const int64_t blocks = count_blocks(std::min(rows, kMaxPartials), 1);
  // Scratch comes from PyTorch's allocator, which knows about streams and CUDA graphs.
  const Tensor scratch =
      torch::stable::new_empty(input, {blocks, n}, acc_dtype(input.scalar_type()));
  const T *g = grad.const_data_ptr<T>(), *x = input.const_data_ptr<T>();
  const W* w = weight.const_data_ptr<W>();
  T* dx = grad_x.mutable_data_ptr<T>();
  Acc<T>* partials = scratch.mutable_data_ptr<Acc<T>>();

  constexpr int N = kPackSize<T>;
  const bool packed = n % N == 0 && aligned(g, x, w, dx, partials);
  launch(packed ? backward_kernel<T, W, N> : backward_kernel<T, W, 1>, blocks,
         count_threads(packed ? n / N : n), stream, g, x, w, dx, partials, rows, n,
         static_cast<Acc<T>>(eps));
  launch(column_sum_kernel<Acc<T>, W>, count_blocks(n, kWarp), kWarp, stream, partials,
         grad_weight.mutable_data_ptr<W>(), blocks, n);
}

std::tuple<Tensor, Tensor> rms_norm_backward_cuda(const Tensor& grad, const Tensor& x,
                                                  const Tensor& weight, double eps) {
  check_rms_norm(kRmsNormBackward, x, weight);
  check_like(kRmsNormBackward, "grad", grad, x);
  Tensor dx = torch::stable::new_empty(x, x.sizes());
  if (x.numel() == 0) return {dx, torch::stable::new_zeros(weight, weight.sizes())};
  const DeviceGuard guard(x.get_device_index());
  const cudaStream_t stream = current_stream(x);

  const ScalarType dtype = x.scalar_type();
  const Tensor g = contiguous_as(grad, dtype), input = contiguous_as(x, dtype);
  const Tensor w = kernel_weight(weight, dtype), dw = torch::stable::new_empty(w, w.sizes());
  EXTENSION_CPP_DISPATCH(dtype, kRmsNormBackward, [&] {
    if (w.scalar_type() == dtype)
      return backward<scalar_t, scalar_t>(g, input, w, dx, dw, eps, stream);
    backward<scalar_t, Acc<scalar_t>>(g, input, w, dx, dw, eps, stream);
  });
  return {dx, contiguous_as(dw, weight.scalar_type())};
}

}  // namespace

// [register]
STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm_cuda));
  m.impl("rms_norm_backward", TORCH_BOX(&rms_norm_backward_cuda));
}
// [/register]

}  // namespace extension_cpp
