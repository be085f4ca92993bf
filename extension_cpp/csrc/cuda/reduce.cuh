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

// Each row of a block's threads, which have one threadIdx.y, gets its own sum. All threads must
// call it, the block must be whole warps, and a row must be whole warps or a power of two.
template <typename A>
__device__ A row_sum(A value) {
  if (blockDim.x <= kWarp) {  // the row lies in one warp, so it waits for no other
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

// Every thread of a block that has one dimension gets the sum.
template <typename A>
__device__ A block_sum(A value) {
  return row_sum(value);
}

}  // namespace extension_cpp
