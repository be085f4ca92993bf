// Launchers that mix up the host and the GPU, and sound ones that resemble them. Each returns 2 *
// x.
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>
#include <curand_kernel.h>
#include <torch/library.h>

#include <ATen/cuda/CUDAGraphsUtils.cuh>

using at::Tensor;

// clang-format off
#define STREAM c10::cuda::getCurrentCUDAStream()
#define DATA(tensor) (tensor).data_ptr<float>()

__global__ void scale_kernel(const float* x, float* y, float by) { y[threadIdx.x] = x[threadIdx.x] * by; }

Tensor scale(Tensor x, Tensor y, float by = 2) {
  scale_kernel<<<1, x.numel(), 0, STREAM>>>(DATA(x), DATA(y), by);
  return y;
}

float second_in_cpp(const Tensor& x);

Tensor reads_the_gpus_memory(Tensor x, Tensor) {
  return scale(x, at::empty_like(x), DATA(x)[1]);  // !
}

Tensor reads_it_in_a_cpp_file(Tensor x, Tensor) {
  return scale(x, at::empty_like(x), second_in_cpp(x));  // !
}

Tensor writes_its_own_allocation(Tensor x, Tensor) {
  float* memory;
  cudaMalloc(&memory, 4);
  *memory = 2;  // !
  cudaFree(memory);
  return x;
}

Tensor result_with_no_device(Tensor x, Tensor) { return scale(x, at::zeros({4}).add(1)); }

Tensor clears_too_much(Tensor x, Tensor) {
  cudaMemsetAsync(DATA(x), 0, 8 * x.numel(), STREAM);  // !
  return x;
}

Tensor tests_the_architecture(Tensor x, Tensor) {
#if __CUDA_ARCH__ >= 800
  return scale(x, at::empty_like(x));  // !
#endif
  return x;
}

#if __CUDA_ARCH__ >= 800
constexpr int kFactor = 2;
#define FACTOR 3
#else
constexpr int kFactor = 3;
#define FACTOR 2
#endif
constexpr int kDerived = kFactor * 1;
__host__ __device__ float factor() { return FACTOR; }
#define OVERLOADS float pick(int) { return FACTOR; } float pick(float) { return 0; }
OVERLOADS

Tensor uses_the_kernels_constant(Tensor x, Tensor) {
  return scale(x, at::empty_like(x), kDerived);  // !
}

Tensor clears_on_no_stream(Tensor x, Tensor) {
  Tensor y = at::empty_like(x);
  cudaMemsetAsync(DATA(y), 0, 16);  // !
  return scale(x, y);
}

Tensor fetches_without_waiting(Tensor x, Tensor) {
  float by;
  cudaMemcpy(&by, DATA(x) + 1, 4, cudaMemcpyDeviceToHost);  // !
  return scale(x, at::empty_like(x), by);
}

Tensor sound_with_the_hosts_macros(Tensor x, Tensor) { return scale(x, at::empty_like(x), pick(1) * factor() / 2); }

Tensor sound_with_a_host_argument(Tensor x, Tensor host) {
  TORCH_CHECK(host.is_cpu());
  if (x.device().type() == at::kCPU) return x;
  return scale(x, at::empty_like(x), host.abs().data_ptr<float>()[1] * DATA(host)[0]);
}

Tensor sound_with_copies(Tensor x, Tensor) {
  Tensor staged = at::empty({4}), fetched = x.cpu();
  for (int i = 0; i < 4; ++i) DATA(staged)[i] = DATA(fetched)[i];
  return scale(x, at::zeros({4}).to(x.device()), 1).add(scale(staged.cuda(), at::empty_like(x), 1));
}

Tensor sound_after_a_resize(Tensor x, Tensor) {
  Tensor scratch = scale(x, at::empty({1000}, x.options()));
  scratch.resize_({100000});
  std::vector<std::vector<float>> in_the_freed_memory(8, std::vector<float>(1000, 2));
  return scale(x, at::empty_like(x), in_the_freed_memory[0][0]);
}

Tensor sound_after_waiting(Tensor x, Tensor) {
  float by;
  STREAM.synchronize();
  cudaMemcpy(&by, DATA(x) + 1, 4, cudaMemcpyDeviceToHost);
  return scale(x, at::empty_like(x), by);
}

Tensor sound_with_a_guard(Tensor x, Tensor) {
  const c10::cuda::CUDAGuard guard(x.device());
  return scale(x, at::empty_like(x));
}

__global__ void draw_kernel(float* y, at::PhiloxCudaState given) {
  const auto [seed, offset] = at::cuda::philox::unpack(given);
  curandStatePhilox4_32_10_t state;
  curand_init(seed, threadIdx.x, offset, &state);
  y[threadIdx.x] = curand_uniform(&state);
}

Tensor draws(Tensor x, Tensor) {
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(std::nullopt, at::cuda::detail::getDefaultCUDAGenerator());
  const std::lock_guard lock(generator->mutex_);
  const Tensor y = at::empty_like(x);
  draw_kernel<<<1, x.numel(), 0, STREAM>>>(DATA(y), generator->philox_cuda_state(1));
  return y;
}

#define ALL(X) X(reads_the_gpus_memory) X(reads_it_in_a_cpp_file) X(writes_its_own_allocation) \
  X(result_with_no_device) X(clears_too_much) X(tests_the_architecture) X(clears_on_no_stream) \
  X(uses_the_kernels_constant) X(fetches_without_waiting) X(sound_with_the_hosts_macros)       \
  X(sound_with_a_host_argument) X(sound_with_copies) X(sound_after_waiting) X(sound_with_a_guard) \
  X(sound_after_a_resize) X(draws)
#define DEFINE(name) m.def(#name "(Tensor x, Tensor host) -> Tensor"), m.impl(#name, at::kCUDA, &name);
TORCH_LIBRARY(launchers, m) { ALL(DEFINE) }
// clang-format on
