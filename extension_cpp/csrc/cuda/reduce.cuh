// Support file: `opwright update` replaces it, unless you have edited it.
// Sums across the threads of a warp and of a block, in a fixed order.
#pragma once

#include "cuda/platform.cuh"

namespace extension_cpp {

constexpr int kWarp = 32;

// [reduce]
// Every lane gets the sum, in five exchanges between registers.
template <typename A>
__device__ A warp_sum(A value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffff, value, distance);
  }
  return value;
}

// Every thread gets the sum. All threads must call it, and the block must be whole warps.
template <typename A>
__device__ A block_sum(A value) {
  __shared__ A warp_sums[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_sum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();  // every warp has written before any reads
  value = lane < blockDim.x / kWarp ? warp_sums[lane] : A(0);
  __syncthreads();  // every warp has read before the next call writes
  return warp_sum(value);
}
// [/reduce]

}  // namespace extension_cpp
