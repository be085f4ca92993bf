// Host code as people write it on the ATen API.
#include <ATen/AccumulateType.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_fp16.h>

#include <ATen/cuda/Atomic.cuh>

#include "launchers.h"

#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda() && x.device().type() == torch::kCUDA, #x)
#define LAUNCH(kernel, n, ...) \
  kernel<<<(n + 63) / 64, 64, 0, at::cuda::getCurrentCUDAStream()>>>(__VA_ARGS__)

template <typename T>
__global__ void bin_kernel(
    const torch::PackedTensorAccessor32<T, 1, torch::RestrictPtrTraits> values,
    const int64_t* __restrict__ index, T* sums, int* counts, const float* weights) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= values.size(0)) return;
  gpuAtomicAdd(sums + index[i], weights ? T(values[i] * weights[i]) : values[i]);
  atomicAdd(counts + index[i], 1);
}

std::tuple<torch::Tensor, torch::Tensor> bin_sums(torch::Tensor values, torch::Tensor index,
                                                  int64_t bins) {
  CHECK_INPUT(values);
  if (values.device().is_cpu()) return {};
  TORCH_CHECK(!index.is_cpu() && torch::zeros(1).is_cpu() && values.type().is_cuda());
  const at::TensorArg first{values, "values", 1}, second{index, "index", 2};
  at::checkAllSameGPU("bin_sums", {first, second});
  const at::cuda::OptionalCUDAGuard guard(device_of(values));
  auto sums = torch::zeros({bins}, values.options());
  auto counts = torch::zeros({bins}, torch::dtype(torch::kInt).device(torch::kCUDA));
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, values.scalar_type(), "bin_sums", [&] {
    LAUNCH(bin_kernel, values.numel(),
           values.packed_accessor32<scalar_t, 1, torch::RestrictPtrTraits>(),
           index.data_ptr<int64_t>(), sums.data_ptr<scalar_t>(), counts.data_ptr<int>(), NULL);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {sums, counts};
}

__global__ void cache_kernel(half* cache, const float* rows, const int* slots, int* unused,
                             float scale = 1) {
  const int at = slots[blockIdx.x] * blockDim.x + threadIdx.x;
  cache[at] = __float2half(scale * rows[blockIdx.x * blockDim.x + threadIdx.x]);
}

void write_cache(torch::Tensor cache, torch::Tensor rows, torch::Tensor slots) {
  const c10::cuda::CUDAGuard guard(cache.get_device());
  int evaluations = 0;
  // It names no stream.
  cache_kernel<<<rows.size(0), rows.size(1)>>>(reinterpret_cast<half*>(cache.data_ptr<at::Half>()),
                                               rows.const_data_ptr<float>(), slots.data_ptr<int>(),
                                               nullptr, ++evaluations);
  TORCH_CHECK(evaluations == 1 && cudaDeviceSynchronize() == cudaSuccess);
}

__constant__ float constants[4];

__global__ void polynomial_kernel(const float* x, float* y, int n, const int* degree,
                                  float* unused) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  for (int k = *degree; k >= 0 && i < n; --k) y[i] = y[i] * x[i] + constants[k];
}

torch::Tensor polynomial(torch::Tensor x, std::vector<double> coefficients) {
  const std::vector<float> narrow(coefficients.begin(), coefficients.end());
  const int degree = narrow.size() - 1;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  AT_CUDA_CHECK(cudaMemcpyToSymbol(constants, narrow.data(), 4 * narrow.size()));
  int* on_device;
  C10_CUDA_CHECK(cudaMalloc(&on_device, sizeof degree));
  C10_CUDA_CHECK(cudaMemcpy(on_device, &degree, sizeof degree, cudaMemcpyHostToDevice));
  auto y = torch::empty_like(x);
  cudaMemsetAsync(y.data_ptr(), 0, y.nbytes(), stream);
  const int threads = at::cuda::getCurrentDeviceProperties()->maxThreadsPerBlock;
  polynomial_kernel<<<1, threads, 0, stream>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel(),
                                               on_device, 0);
  C10_CUDA_CHECK(cudaFree(on_device));
  return y;
}

__global__ void add_from_table(const float* const* table, int which, float* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] += table[which][threadIdx.x];
}

torch::Tensor sum_of_list(std::vector<torch::Tensor> tensors) {
  std::vector<int64_t> pointers;
  for (const auto& t : tensors) pointers.push_back(reinterpret_cast<int64_t>(t.data_ptr<float>()));
  const auto table = torch::tensor(pointers).to(torch::kCUDA);
  auto y = torch::zeros_like(tensors[0]);
  for (int i = 0; i < tensors.size(); ++i) {
    LAUNCH(add_from_table, 1, static_cast<float**>(table.data_ptr()), i, y.data_ptr<float>(),
           y.numel());
  }
  return y;
}

__global__ void copy_kernel(const float* x, float* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = x ? x[threadIdx.x] : 7;
}

void fill_at(int64_t address, int64_t n) {
  LAUNCH(copy_kernel, n, nullptr, reinterpret_cast<float*>(address), n);
}

torch::Tensor from_a_freed_copy(torch::Tensor x) {
  auto y = torch::empty(x.sizes(), x.options());
  const float* gone = x.contiguous().data_ptr<float>();
  LAUNCH(copy_kernel, 1, gone, y.data_ptr<float>(), x.numel());
  return y;
}

torch::Tensor from_host_memory(torch::Tensor x) {
  const std::vector<float> host(x.numel());
  LAUNCH(copy_kernel, 1, host.data(), x.data_ptr<float>(), x.numel());
  return x;
}

TORCH_LIBRARY_FRAGMENT(everyday, m) {
  m.def("bin_sums(Tensor values, Tensor index, int bins) -> (Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(everyday, CUDA, m) {
  m.impl("bin_sums", &bin_sums);
}
