// Kernels for test_emulated.py. A flag that is false plants a fault.
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/utils/pybind.h>  // torch/extension.h takes three times as long to compile

__global__ void row_sum_kernel(const float* x, float* out, int64_t width, bool waits) {
  __shared__ float partial[32];
  float sum = 0;
  for (int64_t i = threadIdx.x; i < width; i += 32) sum += x[blockIdx.x * width + i];
  partial[threadIdx.x] = sum;
  if (waits) __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < 32; ++i) sum += partial[i];
  out[blockIdx.x] = sum;
}

at::Tensor row_sum(at::Tensor x, bool waits) {
  x = x.contiguous();
  auto out = at::empty({x.size(0)}, x.options());
  if (x.size(0) == 0) return out;
  row_sum_kernel<<<x.size(0), 32, 0, at::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), x.size(1), waits);
  return out;
}

template <typename Index, typename Count>
__global__ void twice_kernel(const float* x, float* out, Count count) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) out[i] = 2 * x[i];
}

at::Tensor twice(at::Tensor x, bool wide_index, bool wide_count, bool dense) {
  if (dense) x = x.contiguous();
  auto out = at::empty(x.sizes(), x.options());
  if (x.numel() == 0) return out;
  const auto launch = [&](auto kernel) {
    kernel<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  };
  if (!wide_index) {
    launch(twice_kernel<int, int64_t>);
  } else if (!wide_count) {
    launch(twice_kernel<int64_t, int>);
  } else {
    launch(twice_kernel<int64_t, int64_t>);
  }
  return out;
}

// One block for each row of src. Without an atomic, two rows that have one index race.
__global__ void scatter_kernel(const float* src, const int64_t* index, float* out, int64_t width,
                               bool atomic) {
  assert(index[blockIdx.x] >= 0);
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    float* target = out + index[blockIdx.x] * width + i;
    const float value = src[blockIdx.x * width + i];
    atomic ? atomicAdd(target, value) : * target += value;
  }
}

at::Tensor scatter(at::Tensor src, at::Tensor index, int64_t size, bool atomic) {
  TORCH_CHECK(index.size(0) == src.size(0), "expected an index for each row");
  src = src.contiguous(), index = index.contiguous();
  auto out = at::zeros({size, src.size(1)}, src.options());
  if (src.numel() == 0) return out;
  scatter_kernel<<<src.size(0), 32, 0, at::cuda::getCurrentCUDAStream()>>>(
      src.data_ptr<float>(), index.data_ptr<int64_t>(), out.data_ptr<float>(), src.size(1), atomic);
  return out;
}

// Each of these plants one fault in a kernel that doubles a matrix, with a block for each row.
enum Flaw { kNone, kStream, kShift, kAssertion, kUnsignedRead, kUnsignedWrite, kUnsignedLoop };

__global__ void rows_kernel(const float* x, float* out, int64_t rows, int64_t width, int flaw) {
  if (flaw == kAssertion) assert(width <= 1024);
  const int64_t start = blockIdx.x * width, wrapped = blockIdx.x * unsigned(width);
  if (flaw == kUnsignedLoop) {
    for (unsigned i = blockIdx.x * 32 + threadIdx.x; i < rows * width; i += gridDim.x * 32) {
      out[i] = 2 * x[i];
    }
    return;
  }
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    const unsigned one = ~0u >> (flaw == kShift ? i : i % 32) & 1;
    const float value = 2 * one * x[(flaw == kUnsignedRead ? wrapped : start) + i];
    out[(flaw == kUnsignedWrite ? wrapped : start) + i] = value;
  }
}

at::Tensor by_rows(at::Tensor x, int64_t flaw) {
  x = x.contiguous();
  auto out = at::empty(x.sizes(), x.options());
  if (x.numel() == 0) return out;
  const cudaStream_t stream = flaw == kStream ? nullptr : at::cuda::getCurrentCUDAStream().stream();
  const int64_t capped = std::min<int64_t>((x.numel() + 31) / 32, 1 << 20);
  const int64_t blocks = flaw == kUnsignedLoop ? capped : x.size(0);
  rows_kernel<<<blocks, 32, 0, stream>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.size(0),
                                         x.size(1), flaw);
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("row_sum", row_sum).def("twice", twice).def("scatter", scatter).def("by_rows", by_rows);
}
