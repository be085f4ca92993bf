// A block takes one tile at a time: blockDim.x columns of one segment. threadIdx.x picks the
// column, so that neighbouring threads read neighbouring memory, and the blockDim.y threads of a
// column share out its rows.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cmath>

#include "cuda/platform.cuh"
#include "layout.h"
#include "segment_softmax.h"

namespace extension_cpp {
namespace {

// [tiles]
struct Segments {
  const int64_t* offsets;
  int64_t count, rows, width, tiles_across;
};

// Column number `index` of segment number `segment`. It has `rows` elements, which may be none.
struct Column {
  int64_t segment, index, first_row, rows, width;

  __device__ int64_t at(int64_t row) const { return (first_row + row) * width + index; }
};

// This thread's column of a tile. In a segment's last tile, `index` can be `width` or more.
// Such a column has no rows, and nothing may be stored for it.
__device__ Column column_of(const Segments& s, int64_t tile) {
  const int64_t segment = tile / s.tiles_across;
  const int64_t index = tile % s.tiles_across * blockDim.x + threadIdx.x;
  const int64_t begin = s.offsets[segment], end = s.offsets[segment + 1];
  const bool starts_well = segment == 0 ? begin == 0 : begin >= 0;
  const bool ends_well = segment == s.count - 1 ? end == s.rows : end <= s.rows;
  CUDA_KERNEL_ASSERT(starts_well && ends_well && begin <= end &&
                     "extension_cpp::segment_softmax: bad offsets");
  // A thread beyond the last column gets no element. It must still come to every barrier.
  return {segment, index, begin, index < s.width ? end - begin : 0, s.width};
}
// [/tiles]

// [reduce]
enum class Combine { kMax, kSum };

// Combines the values of a column's threads, and gives each of them the result.
__device__ double across_rows(double value, Combine how) {
  // One value for each thread. The size is not known here: the launch gives it, with the block's.
  extern __shared__ double values[];
  double* mine = &values[threadIdx.y * blockDim.x + threadIdx.x];
  *mine = value;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();  // the upper half has written before the lower half reads
    if (threadIdx.y < half) {
      const double other = mine[half * blockDim.x];
      *mine = how == Combine::kMax ? fmax(*mine, other) : *mine + other;
    }
  }
  __syncthreads();  // the first row has the result before any thread reads it
  value = values[threadIdx.x];
  __syncthreads();  // all have read before the next call writes
  return value;
}
// [/reduce]

// [forward]
template <typename T>
__global__ void forward_kernel(Segments segments, const T* x, T* y) {
  using A = Acc<T>;
  for (int64_t tile = blockIdx.x; tile < segments.count * segments.tiles_across;
       tile += gridDim.x) {
    const Column column = column_of(segments, tile);

    // Subtracting the largest value changes no result, and keeps exp from overflowing.
    // `fmax` skips a NaN, which reaches this result through the sum.
    A largest = -INFINITY;
    for (int64_t row = threadIdx.y; row < column.rows; row += blockDim.y) {
      largest = fmax(largest, A(x[column.at(row)]));
    }
    largest = A(across_rows(largest, Combine::kMax));

    double part = 0;  // in float, the error would grow with the segment's length
    for (int64_t row = threadIdx.y; row < column.rows; row += blockDim.y) {
      part += exp(A(x[column.at(row)]) - largest);
    }
    const A sum = A(across_rows(part, Combine::kSum));

    for (int64_t row = threadIdx.y; row < column.rows; row += blockDim.y) {
      y[column.at(row)] = T(exp(A(x[column.at(row)]) - largest) / sum);
    }
  }
}
// [/forward]

// [backward]
// grad_x = y * (grad - sum(grad * y))
template <typename T>
__global__ void backward_kernel(Segments segments, const T* grad, const T* y, T* grad_x) {
  using A = Acc<T>;
  for (int64_t tile = blockIdx.x; tile < segments.count * segments.tiles_across;
       tile += gridDim.x) {
    const Column column = column_of(segments, tile);
    double part = 0;
    for (int64_t row = threadIdx.y; row < column.rows; row += blockDim.y) {
      part += A(grad[column.at(row)]) * A(y[column.at(row)]);
    }
    const A dot = A(across_rows(part, Combine::kSum));
    for (int64_t row = threadIdx.y; row < column.rows; row += blockDim.y) {
      const int64_t i = column.at(row);
      grad_x[i] = T(A(y[i]) * (A(grad[i]) - dot));
    }
  }
}
// [/backward]

// [launcher]
// Launches either kernel on the segments of `x`.
template <typename Kernel, typename... Pointers>
void launch_on_tiles(Kernel kernel, const Tensor& x, const Tensor& offsets, Pointers... pointers) {
  const int64_t count = offsets.size(0) - 1, rows = x.size(0), width = row_width(x);
  if (count == 0) return;
  const DeviceGuard guard(x.get_device_index());
  const Tensor dense = contiguous_as(offsets, ScalarType::Long);

  // Only the GPU knows each segment's length, so the block is fitted to the average. It has from
  // 32 to 256 threads, and both of its sides are powers of two.
  dim3 block(1, 1);
  while (block.x < 32 && block.x < width) block.x *= 2;
  while (block.x * block.y < (block.y * count < rows / 4 ? 256 : 32)) block.y *= 2;
  const size_t shared_bytes = block.x * block.y * sizeof(double);

  // Without any column there is still a tile for each segment, which checks its offsets.
  const int64_t across = std::max<int64_t>((width + block.x - 1) / block.x, 1);
  const Segments segments{dense.const_data_ptr<int64_t>(), count, rows, width, across};
  launch(kernel, std::min(count * across, kMaxBlocks), block, shared_bytes, current_stream(x),
         segments, pointers...);
}
// [/launcher]

Tensor segment_softmax_cuda(const Tensor& x, const Tensor& offsets) {
  check_segment_softmax(kSegmentSoftmax, "x", x, offsets);
  const Tensor dense_x = contiguous_as(x, x.scalar_type());
  Tensor y = torch::stable::new_empty(x, x.sizes());
  EXTENSION_CPP_DISPATCH(x.scalar_type(), kSegmentSoftmax, [&] {
    launch_on_tiles(forward_kernel<scalar_t>, x, offsets, dense_x.const_data_ptr<scalar_t>(),
                    y.mutable_data_ptr<scalar_t>());
  });
  return y;
}

Tensor segment_softmax_backward_cuda(const Tensor& grad, const Tensor& y, const Tensor& offsets) {
  check_segment_softmax(kSegmentSoftmaxBackward, "y", y, offsets);
  check_like(kSegmentSoftmaxBackward, "grad", grad, y);
  const Tensor dense_grad = contiguous_as(grad, y.scalar_type());
  const Tensor dense_y = contiguous_as(y, y.scalar_type());
  Tensor grad_x = torch::stable::new_empty(y, y.sizes());
  EXTENSION_CPP_DISPATCH(y.scalar_type(), kSegmentSoftmaxBackward, [&] {
    launch_on_tiles(backward_kernel<scalar_t>, y, offsets, dense_grad.const_data_ptr<scalar_t>(),
                    dense_y.const_data_ptr<scalar_t>(), grad_x.mutable_data_ptr<scalar_t>());
  });
  return grad_x;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("segment_softmax", TORCH_BOX(&segment_softmax_cuda));
  m.impl("segment_softmax_backward", TORCH_BOX(&segment_softmax_backward_cuda));
}

}  // namespace extension_cpp
