// Support file: `opwright update` replaces it, unless you have edited it.
// Sums across the threads of a warp and of a block, in a fixed order.
#pragma once

#include "cuda/platform.cuh"

namespace extension_cpp {

constexpr int kWarp = 32;

// [reduce]
// Sums across a warp in five register shuffles. Every lane (thread of the warp) gets the sum.
template <typename A>
__device__ A warp_sum(A value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffff, value, distance);
  }
  return value;
}

// Sums across each row of a block: the threads with the same threadIdx.y. All threads must call it.
// The block's size must be a multiple of 32, and blockDim.x a multiple of 32 or a power of two.
template <typename A>
__device__ A row_sum(A value) {
  if (blockDim.x <= kWarp) {  // the row is inside one warp, so no barrier is needed
    for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(0xffffffff, value, distance);
    }
    return value;
  }
  __shared__ A warp_sums[kWarp];
  const unsigned lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  A* of_this_row = warp_sums + threadIdx.y * warps;
  value = warp_sum(value);
  if (lane == 0) of_this_row[threadIdx.x / kWarp] = value;
  __syncthreads();  // every warp has written before any reads
  value = lane < warps ? of_this_row[lane] : A(0);
  __syncthreads();  // every warp has read before the next call writes
  return warp_sum(value);
}
// [/reduce]

// Sums across a one-dimensional block. Every thread gets the sum.
template <typename A>
__device__ A block_sum(A value) {
  return row_sum(value);
}

}  // namespace extension_cpp
