// PTX's instructions in which the lanes of a warp, or the warps of a block, act together.
#pragma once

#include "opwright/ptx/memory.h"

namespace opwright::ptx {

// The low five bits of `c` are the last lane that may be read, and bits 8 to 12 mark the bits of a
// lane's number that say which part of the warp it is in. The second result says if it read
// another.
template <uint64_t kWith, Choice kHow, class T>
OPWRIGHT_INLINE Registers<2> shfl_(u32 value, Register b, Register c, u32 mask, Site site = {}) {
  using enum Choice;
  const int me = lane(), step = b % kWarpSize, part = (c >> 8) % kWarpSize;
  const int last = (me & part) | (c % kWarpSize & ~part);
  const int other = kHow == up_     ? me - step
                    : kHow == down_ ? me + step
                    : kHow == bfly_ ? me ^ step
                                    : (me & part) | (step & ~part);
  const bool is_inside = kHow == up_ ? other >= last : other <= last;
  return {shuffle("shfl.sync", mask, value, is_inside ? other : me, site), is_inside};
}

template <uint64_t kWith, Choice kHow, class T>
OPWRIGHT_INLINE Register vote_(Register predicate, u32 mask, Site site = {}) {
  using enum Choice;
  const auto [yes, no] = vote("vote.sync", mask, predicate & 1, site);
  return kHow == all_ ? !no : kHow == any_ ? yes != 0 : kHow == uni_ ? !yes || !no : yes;
}

template <uint64_t kWith, Choice kHow, class T>
OPWRIGHT_INLINE Register redux_(u32 value, u32 mask, Site site = {}) {
  const auto combine = [](T a, T b) { return T(combined<kHow, T>(a, b)); };
  return fold_lanes<T>(warp_exchange("redux.sync", mask, value, site), combine);
}

// With no `count`, it is for the whole block.
template <uint64_t kWith>
OPWRIGHT_INLINE void bar_(u32 number, u32 count = 0) {
  named_barrier(number, count, !(kWith & arrive_));
}

}  // namespace opwright::ptx
