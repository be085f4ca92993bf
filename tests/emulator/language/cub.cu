// CUB's reductions and scans.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "harness.h"

#if CUB_VERSION >= 200800
#include <cuda/functional>
#include <cuda/std/functional>
using Plus = cuda::std::plus<>;
using Max = cuda::maximum<>;
using Min = cuda::minimum<int>;
#else
using Plus = cub::Sum;
using Max = cub::Max;
using Min = cub::Min;
#endif

// It is associative but not commutative, and so shows the order.
struct Later {
  __device__ int operator()(int, int b) const { return b; }
};

struct RunningTotal {
  int total;
  __device__ int operator()(int aggregate) { return (total += aggregate) - aggregate; }
};

__device__ int triangle(int n) {
  return n * (n + 1) / 2;
}

template <int kWidth>
__device__ void in_a_warp(Arguments arguments) {
  using Reduce = cub::WarpReduce<int, kWidth>;
  using Scan = cub::WarpScan<int, kWidth>;
  __shared__ typename Reduce::TempStorage reduce_storage[64 / kWidth];
  __shared__ typename Scan::TempStorage scan_storage[64 / kWidth];
  Reduce reduce(reduce_storage[threadIdx.x / kWidth]);
  Scan scan(scan_storage[threadIdx.x / kWidth]);
  const int rank = threadIdx.x % kWidth;
  int out, other, all;
  CHECK(reduce.Sum(rank + 1) == triangle(kWidth) || rank > 0), __syncwarp();
  CHECK(reduce.Sum(rank + 1, 5) == 15 || rank > 0), __syncwarp();
  CHECK(reduce.Reduce(rank, Max()) == kWidth - 1 || rank > 0), __syncwarp();
  CHECK(reduce.Reduce(rank, Later(), 3) == 2 || rank > 0), __syncwarp();
  scan.InclusiveSum(rank, out), __syncwarp();
  CHECK(out == triangle(rank));
  scan.ExclusiveSum(2, out, all), __syncwarp();
  CHECK(out == 2 * rank && all == 2 * kWidth);
  scan.InclusiveScan(rank, out, Later(), all), __syncwarp();
  CHECK(out == rank && all == kWidth - 1);
  scan.ExclusiveScan(rank, out, 3, Max()), __syncwarp();
  CHECK(out == max(3, rank - 1));
  scan.Scan(1, out, other, Plus()), __syncwarp();
  CHECK(out == rank + 1 && (other == rank || rank == 0));
  CHECK(scan.Broadcast(rank, 5) == 5);
}

CHECKS(warps, 1, 64) {
  in_a_warp<32>(arguments), in_a_warp<8>(arguments);
}

// The last warp is not full.
CHECKS(block_reductions, 2, dim3(25, 3)) {
  using Reduce = cub::BlockReduce<int, 25, cub::BLOCK_REDUCE_WARP_REDUCTIONS, 3>;
  __shared__ Reduce::TempStorage storage;
  const int rank = threadIdx.y * 25 + threadIdx.x;
  int items[] = {rank, 1, -rank};
  CHECK(Reduce(storage).Sum(rank) == triangle(74) || rank > 0), __syncthreads();
  CHECK(Reduce(storage).Sum(items) == 75 || rank > 0), __syncthreads();
  CHECK(Reduce(storage).Reduce(items, Min()) == -74 || rank > 0), __syncthreads();
  CHECK(Reduce(storage).Reduce(rank, Later()) == 74 || rank > 0), __syncthreads();
  for (int valid : {1, 32, 33, 70, 100}) {
    const int last = min(valid, 75) - 1;
    CHECK(Reduce(storage).Sum(rank, valid) == triangle(last) || rank > 0), __syncthreads();
    CHECK(Reduce(storage).Reduce(rank, Max(), valid) == last || rank > 0), __syncthreads();
  }
  CHECK(Reduce().Sum(rank < 9) == 9 || rank > 0);
}

CHECKS(pairs, 1, 128) {
  using Pair = cub::KeyValuePair<int, double>;
  using Reduce = cub::BlockReduce<Pair, 128, cub::BLOCK_REDUCE_RAKING>;
  __shared__ Reduce::TempStorage storage[2];
  const Pair mine(127 - threadIdx.x, threadIdx.x % 50);
  const Pair most = Reduce(storage[0]).Reduce(mine, cub::ArgMax());
  const Pair least = Reduce(storage[1]).Reduce(mine, cub::ArgMin());
  if (threadIdx.x == 0) CHECK(most.key == 28 && most.value == 49 && least.key == 27);
}

CHECKS(block_scans, 2, 80) {
  using Scan = cub::BlockScan<int, 80, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int rank = threadIdx.x;
  int out, all;
  Scan(storage).InclusiveSum(rank, out), __syncthreads();
  CHECK(out == triangle(rank));
  Scan(storage).ExclusiveSum(rank < 40, out, all), __syncthreads();
  CHECK(out == min(rank, 40) && all == 40);
  Scan(storage).InclusiveScan(rank, out, Later(), all), __syncthreads();
  CHECK(out == rank && all == 79);
  Scan(storage).ExclusiveScan(rank, out, -5, Later()), __syncthreads();
  CHECK(out == (rank ? rank - 1 : -5));
  Scan(storage).ExclusiveScan(1, out, 100, Plus(), all), __syncthreads();
  CHECK(out == 100 + rank && all == 80);

  int items[] = {2 * rank, 2 * rank + 1}, results[2];
  Scan(storage).InclusiveSum(items, results, all), __syncthreads();
  CHECK(results[0] == triangle(2 * rank) && results[1] == triangle(2 * rank + 1) && all == 12720);
  Scan(storage).ExclusiveSum(items, items), __syncthreads();
  CHECK(items[0] == triangle(2 * rank - 1) && items[1] == triangle(2 * rank));

  RunningTotal running{7};
  Scan(storage).ExclusiveSum(1, out, running), __syncthreads();
  CHECK(out == 7 + rank);
  int ones[] = {1, 1};
  Scan(storage).InclusiveScan(ones, results, Plus(), running);
  CHECK(results[1] == 89 + 2 * rank && (running.total == 247 || rank > 0));
}

// The rest are run by the emulator alone.

KERNEL(reduce_twice, 1, 64) {
  using Reduce = cub::BlockReduce<int, 64>;
  __shared__ Reduce::TempStorage storage;
  const int first = Reduce(storage).Sum(1);
  static_cast<int*>(arguments.data[0])[threadIdx.x] = first + Reduce(storage).Sum(2);
}

KERNEL(scan_twice, 1, 64) {
  using Scan = cub::BlockScan<int, 64>;
  __shared__ Scan::TempStorage storage;
  int* out = static_cast<int*>(arguments.data[0]) + threadIdx.x;
  Scan(storage).InclusiveSum(1, *out);
  Scan(storage).InclusiveSum(2, *out);
}
