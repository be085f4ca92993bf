// Launched with blocks of 128 threads, and one thread for each element.
__global__ void running_total(const float* x, float* out) {
  __shared__ float sums[128];
  const int t = threadIdx.x, i = blockIdx.x * 128 + t;
  sums[t] = x[i];
  __syncthreads();
  for (int distance = 1; distance < 128; distance *= 2) {
    if (t >= distance) sums[t] += sums[t - distance];
    __syncthreads();
  }
  out[i] = sums[t];
}
