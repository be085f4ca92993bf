// One operator that launches any kernel of the form (float* x, float* out, int n), by its name.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/tensor.h>

#include <map>
#include <string>

namespace {

using Kernel = void (*)(float*, float*, int);
std::map<std::string, Kernel> kernels;

#define KERNEL(name)                                     \
  __global__ void name(float* x, float* out, int n);     \
  const bool name##_is_listed = (kernels[#name] = name); \
  __global__ void name(float* x, float* out, int n)
#define TID threadIdx.x
#define GID (blockIdx.x * blockDim.x + threadIdx.x)

cudaStream_t current_stream() {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(0, &stream));
  return static_cast<cudaStream_t>(stream);
}

void run(std::string name, torch::stable::Tensor x, torch::stable::Tensor out, int64_t blocks_x,
         int64_t blocks_y, int64_t threads, int64_t shared_bytes) {
  const Kernel kernel = kernels.at(name);
  if (name == "opted_in") {
    STD_CUDA_CHECK(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10));
  }
  if (name.find("cooperative") != name.npos) {
    void *first = x.data_ptr(), *second = out.data_ptr();
    int n = x.numel();
    void* arguments[] = {&first, &second, &n};
    STD_CUDA_CHECK(cudaLaunchCooperativeKernel((void*)kernel, dim3(blocks_x, blocks_y),
                                               dim3(threads), arguments, shared_bytes,
                                               current_stream()));
    return;
  }
  kernel<<<dim3(blocks_x, blocks_y), threads, shared_bytes, current_stream()>>>(
      static_cast<float*>(x.data_ptr()), static_cast<float*>(out.data_ptr()), x.numel());
  STD_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

STABLE_TORCH_LIBRARY(NAMESPACE, m) {
  m.def(
      "run(str name, Tensor(a!) x, Tensor(b!) out, int bx, int by, int threads, int shared) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(NAMESPACE, CUDA, m) {
  m.impl("run", TORCH_BOX(&run));
}
