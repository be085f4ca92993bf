// Support file: `opwright update` replaces it, unless you have edited it.
// Everything that needs the CUDA runtime.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/tensor.h>

#include <type_traits>

namespace extension_cpp {

// The most blocks in a launch. Grid-stride loops cover any remaining work. Tests lower this limit.
#ifndef EXTENSION_CPP_MAX_BLOCKS
#define EXTENSION_CPP_MAX_BLOCKS (1 << 20)
#endif
constexpr int64_t kMaxBlocks = EXTENSION_CPP_MAX_BLOCKS;

// [platform]
// Makes a tensor's GPU the current one until the end of the scope.
using torch::stable::accelerator::DeviceGuard;

// The stream on which PyTorch is queueing work. A kernel on any other stream would race with the
// operators before and after it, and would be left out of a CUDA graph.
inline cudaStream_t current_stream(const torch::stable::Tensor& t) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(t.get_device_index(), &stream));
  return static_cast<cudaStream_t>(stream);
}
// [/platform]

// [launch]
// The same as kernel<<<grid, block, shared_bytes, stream>>>(arguments...), with its error checked.
// `shared_bytes` is the size of the kernel's `extern __shared__` array.
template <typename... Parameters, typename... Arguments>
std::enable_if_t<sizeof...(Parameters) == sizeof...(Arguments)> launch(
    void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
    Arguments... arguments) {
  // A kernel must opt in to over 48 KB of shared memory, and its static arrays count towards that.
  if (shared_bytes > 32 * 1024) {
    STD_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        static_cast<int>(shared_bytes)));
  }
  kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
  STD_CUDA_KERNEL_LAUNCH_CHECK();
}

// Without dynamic shared memory.
template <typename... Parameters, typename... Arguments>
std::enable_if_t<sizeof...(Parameters) == sizeof...(Arguments)> launch(
    void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
    Arguments... arguments) {
  launch(kernel, grid, block, size_t{0}, stream, arguments...);
}
// [/launch]

}  // namespace extension_cpp
