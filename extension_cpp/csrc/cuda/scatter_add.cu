#include <torch/csrc/stable/library.h>

#include "cuda/platform.cuh"
#include "layout.h"
#include "scatter_add.h"

namespace extension_cpp {
namespace {

// [kernel]
// `threads` threads share out the n elements of `src`, which has `width` of them in a row.
template <typename T>
__global__ void scatter_add_kernel(const T* src, const int64_t* index, Acc<T>* sums, int64_t n,
                                   int64_t width, int64_t size, int64_t threads) {
  // Widen before multiplying: these built-in variables have 32 bits.
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread >= threads) return;  // the last block has threads to spare
  for (int64_t i = thread; i < n; i += threads) {
    const int64_t target = index[i / width], column = i % width;
    // A kernel cannot throw. This stops it, and a later CUDA call raises the error.
    CUDA_KERNEL_ASSERT(target >= 0 && target < size && "extension_cpp::scatter_add: bad index");
    // Two rows can have one target. With `+=`, one thread would overwrite what another has added.
    atomicAdd(&sums[target * width + column], Acc<T>(src[i]));
  }
}
// [/kernel]

// [launcher]
Tensor scatter_add_cuda(const Tensor& src, const Tensor& index, int64_t size, bool deterministic) {
  check_scatter_add(src, index, size);
  const DeviceGuard guard(src.get_device_index());  // launch on the GPU that holds the tensors
  const cudaStream_t stream = current_stream(src);  // and after PyTorch's earlier work on them

  const Tensor dense_src = contiguous_as(src, src.scalar_type());
  const Tensor dense_index = contiguous_as(index, ScalarType::Long);
  const Tensor sums = scatter_add_zeros(src, size);
  const int64_t n = src.numel();
  if (n == 0) return contiguous_as(sums, src.scalar_type());  // a grid of no blocks is an error

  // With a thread for each element, the order of the additions, and so their rounding, changes
  // from run to run. With a thread for each column the order is fixed, but little runs in parallel.
  const int64_t width = row_width(src), threads = deterministic ? width : n;
  const unsigned blocks = (threads + 255) / 256;
  EXTENSION_CPP_DISPATCH(src.scalar_type(), kScatterAdd, [&] {
    scatter_add_kernel<<<blocks, 256, 0, stream>>>(
        dense_src.const_data_ptr<scalar_t>(), dense_index.const_data_ptr<int64_t>(),
        sums.mutable_data_ptr<Acc<scalar_t>>(), n, width, size, threads);
  });
  STD_CUDA_KERNEL_LAUNCH_CHECK();  // a launch that the GPU refuses says nothing by itself
  return contiguous_as(sums, src.scalar_type());
}
// [/launcher]

}  // namespace

// [register]
STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("scatter_add", TORCH_BOX(&scatter_add_cuda));
}
// [/register]

}  // namespace extension_cpp
