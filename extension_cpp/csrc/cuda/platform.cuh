// Support file: `opwright update` replaces it, unless you have edited it.
// Everything that needs the CUDA runtime.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/tensor.h>

namespace extension_cpp {

// The largest grid that is launched. Kernels stride over whatever is left. Tests make it smaller.
#ifndef EXTENSION_CPP_MAX_BLOCKS
#define EXTENSION_CPP_MAX_BLOCKS (1 << 20)
#endif
constexpr int64_t kMaxBlocks = EXTENSION_CPP_MAX_BLOCKS;

// [platform]
// Makes a tensor's GPU the current one until the end of the scope.
using torch::stable::accelerator::DeviceGuard;

// The stream on which PyTorch is queueing work. A kernel on any other would race with its
// neighbours, and would be left out of a CUDA graph.
inline cudaStream_t current_stream(const torch::stable::Tensor& t) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(t.get_device_index(), &stream));
  return static_cast<cudaStream_t>(stream);
}

// Every launch goes through here, so none can forget the stream or the check.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
            Arguments... arguments) {
  kernel<<<grid, block, 0, stream>>>(arguments...);
  STD_CUDA_KERNEL_LAUNCH_CHECK();
}
// [/platform]

}  // namespace extension_cpp
