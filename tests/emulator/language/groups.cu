// Cooperative groups.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

#include "harness.h"

namespace cg = cooperative_groups;

// It takes any group, as in NVIDIA's introduction. The first thread gets the sum.
__device__ int sum_in(cg::thread_group group, int* board, int value) {
  const int rank = group.thread_rank();
  for (int step = group.size() / 2; step > 0; step /= 2) {
    board[rank] = value;
    group.sync();
    if (rank < step) value += board[rank + step];
    group.sync();
  }
  return value;
}

CHECKS(blocks_and_the_grid, dim3(2, 3), dim3(8, 4, 2)) {
  __shared__ int board[64];
  const cg::thread_block block = cg::this_thread_block();
  const int rank = (threadIdx.z * 4 + threadIdx.y) * 8 + threadIdx.x;
  CHECK(block.thread_rank() == rank && block.size() == 64 && block.num_threads() == 64);
  CHECK(block.group_index().y == blockIdx.y && block.thread_index().z == threadIdx.z);
  CHECK(block.dim_threads().y == 4 && block.group_dim().z == 2);
  const cg::grid_group grid = cg::this_grid();
  CHECK(grid.block_rank() == blockIdx.y * 2 + blockIdx.x && grid.num_blocks() == 6);
  CHECK(grid.thread_rank() == grid.block_rank() * 64 + rank && grid.size() == 384);
  CHECK(sum_in(block, board, rank) == 2016 || rank > 0);
  cg::sync(block);
  const cg::thread_group eight = cg::tiled_partition(block, 8);
  CHECK(sum_in(eight, board + rank / 8 * 8, rank) == 8 * rank + 28 || rank % 8 > 0);
  CHECK(cg::this_thread().size() == 1 && cg::this_thread().thread_rank() == 0);
}

// For a group of `size` threads, in which the caller is number `rank`.
template <class Group>
__device__ void collectives(Arguments arguments, const Group& group, int rank, int size) {
  CHECK(group.thread_rank() == rank && group.size() == size);
  CHECK(group.shfl(rank, size - 1) == size - 1 && group.shfl(make_int3(0, 0, rank), 0).z == 0);
  CHECK(group.shfl_up(rank, 1) == rank - 1 || rank == 0);
  CHECK(group.shfl_down(rank, 1) == rank + 1 || rank == size - 1);
  const unsigned all = ~0u >> (32 - size);
  CHECK(group.ballot(rank % 2) == (0xaaaaaaaa & all) && group.any(rank == 0) && !group.all(rank));
  CHECK(group.match_any(rank / 2) == (3u << rank / 2 * 2 & all));
  int same;
  CHECK(group.match_all(7, same) == all && same);
  CHECK(cg::reduce(group, rank + 0.5f, cg::plus<float>()) == size * size / 2.0f);
  CHECK(cg::reduce(group, rank, cg::greater<int>()) == size - 1);
  CHECK(cg::reduce(group, -rank, cg::less<int>()) == 1 - size);
  CHECK(cg::reduce(group, 1u << rank, cg::bit_or<unsigned>()) == all);
  CHECK(cg::reduce(group, 1u << rank, cg::bit_xor<unsigned>()) == all);
  CHECK(cg::reduce(group, ~(1u << rank), cg::bit_and<unsigned>()) == ~all);
  CHECK(cg::inclusive_scan(group, rank) == rank * (rank + 1) / 2);
  CHECK(cg::exclusive_scan(group, 2) == 2 * rank);
  CHECK(cg::inclusive_scan(group, 9 - rank, [](int a, int b) { return max(a, b); }) == 9);
}

CHECKS(tiles, 1, 64) {
  const int rank = threadIdx.x;
  const cg::thread_block_tile<32> warp = cg::tiled_partition<32>(cg::this_thread_block());
  const auto four = cg::tiled_partition<4>(warp);
  collectives(arguments, warp, rank % 32, 32), collectives(arguments, four, rank % 4, 4);
  CHECK(warp.meta_group_rank() == rank / 32 && warp.meta_group_size() == 2);
  CHECK(four.meta_group_rank() == rank % 32 / 4 && four.meta_group_size() == 8);
  CHECK(four.shfl_xor(rank, 3) == (rank ^ 3) && four.shfl_down(rank, 4) == rank);
  static_assert(decltype(four)::size() == 4);

  const int lane = rank % 32;
  collectives(arguments, cg::labeled_partition(warp, lane % 3), lane / 3, lane % 3 < 2 ? 11 : 10);
  CHECK(cg::binary_partition(warp, lane < 5).size() == (lane < 5 ? 5 : 27));
}

// However the lanes are grouped, each gets a ticket of its own. The third tensor is zeroed memory.
CHECKS(coalesced, 1, 64) {
  int* counts = static_cast<int*>(arguments.data[2]);
  if (threadIdx.x % 3 == 0) {
    const cg::coalesced_group active = cg::coalesced_threads();
    const int first = active.thread_rank() == 0 ? atomicAdd(counts, active.size()) : 0;
    atomicAdd(counts + 1 + active.shfl(first, 0) + active.thread_rank(), 1);
  }
  __syncthreads();
  CHECK(counts[0] == 22 && counts[1 + threadIdx.x] == (threadIdx.x < 22));
}

// The rest are run by the emulator alone.

KERNEL(grid_sync, 2, 32) {
  cg::this_grid().sync();
}

KERNEL(half_a_tile_reduces, 1, 32) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  if (threadIdx.x < 16) cg::reduce(warp, 1.0f, cg::plus<float>());
  __syncthreads();
}
