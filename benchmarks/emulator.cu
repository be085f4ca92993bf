// The two kernels that emulator.py times.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

__global__ void add_kernel(const float* a, const float* b, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

constexpr int kTile = 16;

__global__ void matmul_kernel(const float* a, const float* b, float* out, int n) {
  __shared__ float a_tile[kTile][kTile], b_tile[kTile][kTile];
  const int x = threadIdx.x, y = threadIdx.y;
  const int row = blockIdx.y * kTile + y, column = blockIdx.x * kTile + x;
  float sum = 0;
  for (int start = 0; start < n; start += kTile) {
    a_tile[y][x] = a[row * n + start + x];
    b_tile[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += a_tile[y][k] * b_tile[k][x];
    __syncthreads();
  }
  out[row * n + column] = sum;
}

void add(Tensor a, Tensor b, Tensor out) {
  add_kernel<<<(a.numel() + 255) / 256, 256>>>(a.const_data_ptr<float>(), b.const_data_ptr<float>(),
                                               out.mutable_data_ptr<float>(), a.numel());
}

void matmul(Tensor a, Tensor b, Tensor out) {
  const int n = a.size(0);
  matmul_kernel<<<dim3(n / kTile, n / kTile), dim3(kTile, kTile)>>>(
      a.const_data_ptr<float>(), b.const_data_ptr<float>(), out.mutable_data_ptr<float>(), n);
}

STABLE_TORCH_LIBRARY(emulator_benchmark, m) {
  m.def("add(Tensor a, Tensor b, Tensor(a!) out) -> ()");
  m.def("matmul(Tensor a, Tensor b, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(emulator_benchmark, CUDA, m) {
  m.impl("add", TORCH_BOX(&add));
  m.impl("matmul", TORCH_BOX(&matmul));
}
