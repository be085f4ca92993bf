// Shuffles, votes, matches and reductions.
#include <cuda_bf16.h>

#include "harness.h"

constexpr unsigned kAll = 0xffffffff;

template <class T>
__device__ void shuffles(Arguments arguments, T scale) {
  const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  const auto of = [=](int source) { return scale * source; };
  const T mine = of(lane);
  for (int width : {32, 8, 1}) {
    const int rank = lane % width, first = lane - rank;
    CHECK(__shfl_sync(kAll, mine, 11, width) == of(first + 11 % width));
    CHECK(__shfl_sync(kAll, mine, lane - 1, width) == of(first + (rank + width - 1) % width));
    CHECK(__shfl_up_sync(kAll, mine, 3, width) == of(rank < 3 ? lane : lane - 3));
    CHECK(__shfl_down_sync(kAll, mine, 3, width) == of(rank + 3 < width ? lane + 3 : lane));
    const int other = lane ^ 9;
    CHECK(__shfl_xor_sync(kAll, mine, 9, width) == of(other < first + width ? other : lane));
  }
  CHECK(__match_any_sync(kAll, of(lane / 4)) == 0xfu << lane / 4 * 4);
  int all;
  CHECK(__match_all_sync(kAll, scale, &all) == kAll && all);
  CHECK(__match_all_sync(kAll, mine, &all) == 0 && !all);
}

CHECKS(shuffles_of_each_type, 1, dim3(16, 4)) {
  shuffles(arguments, -1), shuffles(arguments, 1u), shuffles(arguments, 0.5f);
  shuffles(arguments, 1l << 40), shuffles(arguments, 1ull << 40), shuffles(arguments, 0.1);
  const int lane = (threadIdx.y * 16 + threadIdx.x) % 32;
  CHECK(__half2float(__shfl_xor_sync(kAll, __int2half_rn(lane), 1)) == (lane ^ 1));
  CHECK(__high2float(__shfl_sync(kAll, __floats2half2_rn(0, lane), 7)) == 7);
  CHECK(__bfloat162float(__shfl_up_sync(kAll, __int2bfloat16_rn(lane), 1)) == max(lane - 1, 0));
  const __nv_bfloat162 pair = __floats2bfloat162_rn(lane, 0);
  CHECK(__low2float(__shfl_down_sync(kAll, pair, 1)) == min(lane + 1, 31));
}

CHECKS(votes_and_reductions, 1, 64) {
  const int lane = threadIdx.x % 32;
  CHECK(__ballot_sync(kAll, lane & 2) == 0xcccccccc);
  CHECK(__any_sync(kAll, lane == 31) && !__any_sync(kAll, 0));
  CHECK(__all_sync(kAll, lane + 1) && !__all_sync(kAll, lane));
  CHECK(__uni_sync(kAll, 0) && __uni_sync(kAll, 1) && !__uni_sync(kAll, lane));
  CHECK(__reduce_add_sync(kAll, -lane) == -496 && __reduce_add_sync(kAll, 1u) == 32);
  CHECK(__reduce_min_sync(kAll, lane - 5) == -5 && __reduce_max_sync(kAll, lane - 5) == 26);
  CHECK(__reduce_min_sync(kAll, lane - 5u) == 0 && __reduce_max_sync(kAll, lane - 5u) == ~0u);
  CHECK(__reduce_and_sync(kAll, lane + 64u) == 64 && __reduce_or_sync(kAll, lane + 0u) == 31);
  CHECK(__reduce_xor_sync(kAll, 3u << lane) == 1);
}

// The second warp has eight lanes.
CHECKS(partial_masks, 1, 40) {
  __shared__ int board[40];
  const int lane = threadIdx.x % 32;
  const unsigned present = threadIdx.x < 32 ? kAll : 0xff;
  const unsigned side = present & (lane % 2 ? 0xaaaaaaaa : 0x55555555);
  CHECK(__ballot_sync(side, 1) == side && __all_sync(side, 1));
  CHECK(__shfl_xor_sync(side, lane, 2) == (lane ^ 2));
  board[threadIdx.x] = lane;
  __syncwarp(side);
  CHECK(board[threadIdx.x ^ 2] == (lane ^ 2));
  if (lane % 2) return;
  const unsigned active = __activemask();  // a GPU promises no more than this
  CHECK(active >> lane & 1 && !(active & ~side));
}
