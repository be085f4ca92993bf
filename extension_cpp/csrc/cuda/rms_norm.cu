#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <optional>
#include <tuple>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "layout.h"
#include "rms_norm.h"

namespace extension_cpp {
namespace {

// [shape]
constexpr int kThreads = 512, kMaxThreads = 1024;  // in a block: as a rule, and at most
// Two blocks for each of an H100's 132 multiprocessors. It is a constant, and not asked of the GPU,
// so that every GPU adds in the same order.
constexpr int64_t kFullGrid = 2 * 132;

constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// A block's x runs along a row, and its y across rows. A short row gets one warp, or a part of one.
// A longer row gets a thread for every `per_thread` packs. More rows fill up the block.
dim3 block_for(int64_t rows, int64_t packs, int per_thread) {
  int64_t x = std::min<int64_t>(ceil_div(packs, per_thread * kWarp) * kWarp, kMaxThreads);
  while (x / 2 >= packs) x /= 2;
  const int64_t per_warp = ceil_div(kWarp, x);  // rows, for a block must be whole warps
  return dim3(x, std::clamp<int64_t>(kThreads / x, 1, ceil_div(rows, per_warp) * per_warp));
}
// [/shape]

// Blocks cannot wait for each other. So where several share a row, a launch before theirs cuts the
// row into pieces, and leaves the sums of each piece in memory.
template <typename A>
struct Pieces {
  Pack<A, 2>* sums = nullptr;  // of x * x, and of grad * weight * x
  int64_t count = 0;           // in each row; 0 if there was no such launch

  // A thread takes one piece for its share of the row. Such a row has a whole block to itself.
  __device__ Pack<A, 2> share(int64_t row) const {
    return threadIdx.x < count ? sums[row * count + threadIdx.x] : Pack<A, 2>{};
  }
};

// The forward has no `grad`.
template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxThreads)
    pieces_kernel(const T* __restrict__ grad, const T* __restrict__ x, const W* __restrict__ weight,
                  Pieces<Acc<T>> pieces, int64_t rows, int64_t n) {
  using A = Acc<T>;
  const int64_t first = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  const int64_t step = gridDim.x * blockDim.x * N;
  for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
    A squares = 0, dot = 0;
    for (int64_t i = first; i < n; i += step) {
      const auto in = load<N>(x + row * n + i);
      const auto g = grad ? load<N>(grad + row * n + i) : Pack<T, N>{};
      const auto w = grad ? load<N>(weight + i) : Pack<W, N>{};
#pragma unroll
      for (int k = 0; k < N; ++k) {
        squares += A(in.at[k]) * A(in.at[k]);
        dot += A(g.at[k]) * A(w.at[k]) * A(in.at[k]);
      }
    }
    const Pack<A, 2> sums = {block_sum(squares), block_sum(dot)};
    if (threadIdx.x == 0) pieces.sums[row * pieces.count + blockIdx.x] = sums;
  }
}

// [forward]
// Each row of a block's threads takes one row of x at a time. T is the dtype of x, W that of the
// weight, and N divides n.
template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxThreads)
    forward_kernel(const T* __restrict__ x, const W* __restrict__ weight, T* __restrict__ y,
                   Pieces<Acc<T>> pieces, int64_t rows, int64_t n, Acc<T> eps) {
  using A = Acc<T>;
  const int64_t first = (blockIdx.x * blockDim.x + threadIdx.x) * N;
  const int64_t step = gridDim.x * blockDim.x * N;
  for (int64_t top = blockIdx.y * blockDim.y; top < rows; top += gridDim.y * blockDim.y) {
    // A thread beyond the last row has no elements, but the others wait for it in row_sum.
    const int64_t row = top + threadIdx.y, length = row < rows ? n : 0;

    // Each thread sums its share of the squares, and row_sum adds the shares.
    A squares = 0;
    if (pieces.count) {
      squares = pieces.share(row).at[0];
    } else {
      for (int64_t i = first; i < length; i += step) {
        const auto in = load<N>(x + row * n + i);
#pragma unroll
        for (int k = 0; k < N; ++k) squares += A(in.at[k]) * A(in.at[k]);
      }
    }
    const A r = rsqrt(row_sum(squares) / A(n) + eps);

    // Read the row again, from the cache if it fits there, and scale it.
    for (int64_t i = first; i < length; i += step) {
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

// K columns that belong to one thread, in packs of N. The next thread has the packs next to them,
// and the next block along the grid's x takes over where this block's columns end.
template <int N, int K>
struct Columns {
  static constexpr int kPacks = K / N;
  int64_t first;  // the number of the first pack
  int left;       // packs from there to the end of the row, cut down to fit an int

  __device__ explicit Columns(int64_t n)
      : first(int64_t{blockIdx.x} * blockDim.x * kPacks + threadIdx.x),
        left(n / N - first < kMaxThreads * kPacks ? n / N - first : kMaxThreads * kPacks) {}

  // A column beyond the end of the row reads as 0.
  template <typename T>
  __device__ Pack<T, K> read(const T* row) const {
    Pack<T, K> values;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int offset = p * blockDim.x;
      Pack<T, N> pack = {};
      if (offset < left) pack = reinterpret_cast<const Pack<T, N>*>(row)[first + offset];
#pragma unroll
      for (int k = 0; k < N; ++k) values.at[p * N + k] = pack.at[k];
    }
    return values;
  }

  // It indexes packs, because nvcc 13.0 splits `store(row + i, pack)` into narrow stores here.
  template <typename T>
  __device__ void write(T* row, const Pack<T, K>& values) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int offset = p * blockDim.x;
      Pack<T, N> pack;
#pragma unroll
      for (int k = 0; k < N; ++k) pack.at[k] = values.at[p * N + k];
      if (offset < left) reinterpret_cast<Pack<T, N>*>(row)[first + offset] = pack;
    }
  }
};

// [columns]
// The threads at threadIdx.y == 0 get the sums of the block's columns of threads. All must call it.
template <typename A>
__device__ A column_sum(A value) {
  __shared__ A values[kMaxThreads];
  A* own = values + threadIdx.y * blockDim.x + threadIdx.x;
  *own = value;
  for (unsigned distance = 1; distance < blockDim.y; distance *= 2) {
    __syncthreads();  // the last step's sums are written
    const bool adds = (threadIdx.y & (2 * distance - 1)) == 0;
    if (adds && threadIdx.y + distance < blockDim.y) *own += own[distance * blockDim.x];
  }
  __syncthreads();  // all have read before the next call writes
  return *own;
}

// Adds the rows of `partials`. The threads of one threadIdx.x share a column.
template <typename A, typename W>
__global__ void __launch_bounds__(kMaxThreads)
    column_sum_kernel(const A* __restrict__ partials, W* __restrict__ out, int64_t rows,
                      int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  double total = 0;
  if (i < n) {
    for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) total += partials[row * n + i];
  }
  total = column_sum(total);
  if (i < n && threadIdx.y == 0) out[i] = W(A(total));
}
// [/columns]

// [backward]
// How many columns a thread holds. In a block of 1,024 threads, each has only 64 registers.
template <typename T>
constexpr int kHeld = sizeof(T) == 8 ? 2 : 8;

// The formula is in cpu/rms_norm.cpp. A block takes a chunk of the rows, and a thread the same
// columns of each. So the thread reads every element once, and adds up its share of grad_weight in
// registers. The block's shares become one row of `partials`: no atomics, so no change of order.
template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxThreads)
    backward_kernel(const T* __restrict__ grad, const T* __restrict__ x,
                    const W* __restrict__ weight, T* __restrict__ grad_x,
                    Acc<T>* __restrict__ partials, Pieces<Acc<T>> pieces, int64_t rows, int64_t n,
                    Acc<T> eps) {
  using A = Acc<T>;
  constexpr int K = kHeld<T>;
  const Columns<N, K> mine(n);
  const auto w = mine.read(weight);
  Pack<A, K> shares = {};

  const int64_t begin = rows * blockIdx.y / gridDim.y, end = rows * (blockIdx.y + 1) / gridDim.y;
  for (int64_t top = begin; top < end; top += blockDim.y) {
    const int64_t row = top + threadIdx.y;
    Pack<T, K> g = {}, in = {};
    if (row < end) g = mine.read(grad + row * n), in = mine.read(x + row * n);
    A squares = 0, dot = 0;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      squares += A(in.at[k]) * A(in.at[k]);
      dot += A(g.at[k]) * A(w.at[k]) * A(in.at[k]);
    }
    if (pieces.count) {
      const auto sums = pieces.share(row);
      squares = sums.at[0], dot = sums.at[1];
    }
    const A r = rsqrt(row_sum(squares) / A(n) + eps);
    const A mean = row_sum(dot) * r / A(n);
    if (row >= end) break;  // it came along only because the others wait for it in row_sum

    Pack<T, K> out;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const A z = A(in.at[k]) * r;
      out.at[k] = T((A(g.at[k]) * A(w.at[k]) - z * mean) * r);
      shares.at[k] += A(g.at[k]) * z;
    }
    mine.write(grad_x + row * n, out);
  }

#pragma unroll
  for (int k = 0; k < K; ++k) shares.at[k] = column_sum(shares.at[k]);
  if (threadIdx.y == 0) mine.write(partials + blockIdx.y * n, shares);
}
// [/backward]

// A grid's y stops at 65,535. The kernels stride over the rows that are left.
unsigned count_blocks_across(int64_t rows, int64_t per_block) {
  return std::min(count_blocks(rows, per_block), 1u << 15);
}

// Enough pieces of each row to fill the GPU, provided that each is worth a block.
int64_t count_pieces(int64_t rows, int64_t n) {
  static_assert(kFullGrid <= kThreads, "a block needs a thread for each piece");
  return std::clamp<int64_t>(kFullGrid / rows, 1, ceil_div(n, 32 * kMaxThreads));
}

// Scratch comes from PyTorch's allocator, which knows about streams and CUDA graphs.
Tensor new_scratch(const Tensor& input, int64_t rows, int64_t n) {
  return torch::stable::new_empty(input, {rows, n}, acc_dtype(input.scalar_type()));
}

// The result points into `scratch`, which the caller keeps until it has launched the reader.
template <typename T, typename W>
Pieces<Acc<T>> sum_pieces(const T* grad, const Tensor& input, const W* weight, int64_t n,
                          bool packed, std::optional<Tensor>& scratch, cudaStream_t stream) {
  const int64_t rows = input.numel() / n, count = count_pieces(rows, n);
  scratch = new_scratch(input, rows, 2 * count);
  const Pieces<Acc<T>> pieces{static_cast<Pack<Acc<T>, 2>*>(scratch->mutable_data_ptr()), count};
  launch(packed ? pieces_kernel<T, W, kPackSize<T>> : pieces_kernel<T, W, 1>,
         dim3(count, count_blocks_across(rows, 1)), kMaxThreads, stream, grad,
         input.const_data_ptr<T>(), weight, pieces, rows, n);
  return pieces;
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
  const dim3 block = packed ? block_for(rows, n / N, 16 / N) : block_for(rows, n, 16);
  const dim3 grid(count_pieces(rows, n), count_blocks_across(rows, block.y));

  std::optional<Tensor> scratch;
  Pieces<Acc<T>> pieces;
  if (grid.x > 1) pieces = sum_pieces<T>(nullptr, input, w, n, packed, scratch, stream);
  launch(packed ? forward_kernel<T, W, N> : forward_kernel<T, W, 1>, grid, block, stream, x, w, y,
         pieces, rows, n, static_cast<Acc<T>>(eps));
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
  const T *g = grad.const_data_ptr<T>(), *x = input.const_data_ptr<T>();
  const W* w = weight.const_data_ptr<W>();
  T* dx = grad_x.mutable_data_ptr<T>();
  const int64_t n = weight.numel(), rows = input.numel() / n;

  constexpr int N = kPackSize<T>, K = kHeld<T>;
  const bool packed = n % N == 0 && aligned(g, x, w, dx);
  dim3 block = packed ? block_for(rows, n / N, K / N) : block_for(rows, n, K);
  std::optional<Tensor> sums;
  Pieces<Acc<T>> pieces;
  if (n > kMaxThreads * K) {  // one block's registers cannot hold the row
    block = dim3(kThreads);
    pieces = sum_pieces(g, input, w, n, packed, sums, stream);
  }

  // Each chunk of rows costs a row of scratch, so there are no more chunks than fill the GPU.
  const int64_t along = ceil_div(n, block.x * K);
  const int64_t chunks = std::clamp<int64_t>(kFullGrid / along, 1, count_blocks(rows, block.y));
  const Tensor scratch = new_scratch(input, chunks, n);
  Acc<T>* partials = scratch.mutable_data_ptr<Acc<T>>();
  launch(packed ? backward_kernel<T, W, N> : backward_kernel<T, W, 1>, dim3(along, chunks), block,
         stream, g, x, w, dx, partials, pieces, rows, n, static_cast<Acc<T>>(eps));

  // Up to 32 threads share a column, a warp reads 32 neighbours, and a block has 8 warps or more.
  const int64_t down = std::min<int64_t>(chunks, kMaxThreads / kWarp);
  const int64_t columns = ceil_div(8, down) * kWarp;
  launch(column_sum_kernel<Acc<T>, W>, ceil_div(n, columns), dim3(columns, down), stream, partials,
         grad_weight.mutable_data_ptr<W>(), chunks, n);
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
