// Cooperative groups: the grid, a block, and groups of lanes within a warp.
#pragma once

#include "opwright/lanes.h"

namespace cooperative_groups {

// clang-format off
class thread_group {
 public:
  explicit thread_group(opwright::Lanes lanes = {0}) : lanes(lanes) {}
  unsigned num_threads() const {
    return lanes.mask ? lanes.size() : blockDim.x * blockDim.y * blockDim.z;
  }
  unsigned size() const { return num_threads(); }
  unsigned thread_rank() const { return lanes.mask ? lanes.rank() : opwright::thread_rank(); }
  void sync(OPWRIGHT_SITE) const {
    lanes.mask ? __syncwarp(lanes.mask, site) : void(opwright::block_barrier(false, site));
  }

  opwright::Lanes lanes;  // none, if it is the whole block
};

struct thread_block : thread_group {
  static void sync(OPWRIGHT_SITE) { opwright::block_barrier(false, site); }
  static unsigned num_threads() { return thread_group().size(); }
  static unsigned size() { return num_threads(); }
  static unsigned thread_rank() { return opwright::thread_rank(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

struct grid_group {
  using Count = unsigned long long;
  static bool is_valid() { return opwright::is_cooperative(); }
  static void sync(OPWRIGHT_SITE) { opwright::grid_barrier(site); }
  static Count num_blocks() { return Count(gridDim.x) * gridDim.y * gridDim.z; }
  static Count block_rank() {
    return (Count(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static Count num_threads() { return num_blocks() * thread_block::size(); }
  static Count size() { return num_threads(); }
  static Count thread_rank() {
    return block_rank() * thread_block::size() + opwright::thread_rank();
  }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
};

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(opwright::Lanes lanes, unsigned index = 0, unsigned count = 1)
      : thread_group(lanes), index_(index), count_(count) {}
  unsigned meta_group_rank() const { return index_; }
  unsigned meta_group_size() const { return count_; }

#define OPWRIGHT_GROUP_SHUFFLE(name, source)                                                       \
  template <class T> OPWRIGHT_INLINE T name(T value, unsigned n, OPWRIGHT_SITE) const {            \
    return lanes.read(#name, value, source, site);                                                 \
  }
  OPWRIGHT_GROUP_SHUFFLE(shfl, n % size())       OPWRIGHT_GROUP_SHUFFLE(shfl_up, thread_rank() - n)
  OPWRIGHT_GROUP_SHUFFLE(shfl_xor, thread_rank() ^ n)
  OPWRIGHT_GROUP_SHUFFLE(shfl_down, thread_rank() + n)

  int any(int vote, OPWRIGHT_SITE) const { return __any_sync(lanes.mask, vote, site); }
  int all(int vote, OPWRIGHT_SITE) const { return __all_sync(lanes.mask, vote, site); }
  unsigned ballot(int vote, OPWRIGHT_SITE) const {
    return lanes.by_rank(__ballot_sync(lanes.mask, vote, site));
  }
  template <class T> unsigned match_any(T value, OPWRIGHT_SITE) const {
    return lanes.by_rank(__match_any_sync(lanes.mask, value, site));
  }
  template <class T> unsigned match_all(T value, int& all, OPWRIGHT_SITE) const {
    return lanes.by_rank(__match_all_sync(lanes.mask, value, &all, site));
  }

 private:
  unsigned index_, count_;
};

template <unsigned kSize, class Parent = void>
struct thread_block_tile : thread_block_tile<kSize> {
  using thread_block_tile<kSize>::thread_block_tile;
};

template <unsigned kSize>
struct thread_block_tile<kSize, void> : coalesced_group {
  static_assert(kSize && !(kSize & (kSize - 1)), "a tile's size must be a power of two");
  static_assert(kSize <= opwright::kWarpSize, "a tile of more than 32 threads is not emulated");
  explicit thread_block_tile(const thread_group& parent)
      : coalesced_group(opwright::Lanes::part(kSize), parent.thread_rank() / kSize,
                        (parent.size() + kSize - 1) / kSize) {}
  static constexpr unsigned num_threads() { return kSize; }
  static constexpr unsigned size() { return kSize; }
};

inline grid_group this_grid() { return {}; }
inline thread_block this_thread_block() { return thread_block(); }
inline thread_block_tile<1> this_thread() { return thread_block_tile<1>(thread_group()); }
inline coalesced_group coalesced_threads(OPWRIGHT_SITE) {
  return coalesced_group({__activemask(site)});
}

template <class Group> void sync(const Group& group, OPWRIGHT_SITE) { group.sync(site); }
template <class Group> auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> auto group_size(const Group& group) { return group.size(); }
// clang-format on

template <unsigned kSize, class Parent>
thread_block_tile<kSize, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<kSize, Parent>(parent);
}

inline coalesced_group tiled_partition(const thread_group& parent, unsigned size, OPWRIGHT_SITE) {
  if (__popc(size) != 1 || size > opwright::kWarpSize) {
    opwright::trap("a tile's size must be a power of two, and at most 32", site);
  }
  unsigned index = parent.thread_rank() / size, mask = 0;
  for (unsigned rank = index * size; rank < min((index + 1) * size, parent.size()); ++rank) {
    mask |= 1u << (parent.lanes.mask ? parent.lanes.lane_of(rank) : rank % opwright::kWarpSize);
  }
  return coalesced_group({mask}, index, (parent.size() + size - 1) / size);
}

template <class Label>
coalesced_group labeled_partition(const coalesced_group& parent, Label label, OPWRIGHT_SITE) {
  return coalesced_group(
      {opwright::match("labeled_partition", parent.lanes.mask, label, site).same});
}

inline coalesced_group binary_partition(const coalesced_group& parent, bool side, OPWRIGHT_SITE) {
  auto [same, others] = opwright::match("binary_partition", parent.lanes.mask, side, site);
  return coalesced_group({same}, side, 2);
}

}  // namespace cooperative_groups
