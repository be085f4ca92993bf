// Some lanes of a warp that work as one, for cooperative groups and CUB.
#pragma once

#include "warp.h"

namespace opwright {

// Ranks count the lanes of `mask` from the lowest. `name` is what a fault calls the operation.
struct Lanes {
  unsigned mask;

  // The caller's part, when the warp is cut into parts of `width` lanes.
  static Lanes part(unsigned width) {
    return {~0u >> (kWarpSize - width) << lane() / width * width};
  }

  unsigned size() const { return __popc(mask); }
  unsigned rank() const { return __popc(mask & ((1u << lane()) - 1)); }
  unsigned lane_of(unsigned rank) const {
    bool no_gaps = !((mask + (mask & -mask)) & mask);
    return no_gaps ? __builtin_ctz(mask) + rank : __fns(mask, 0, rank + 1);
  }

  // From a bit for each lane to a bit for each rank.
  unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0;
    for (unsigned i = 0; i < size(); ++i) ranks |= (lanes >> lane_of(i) & 1) << i;
    return ranks;
  }

  // The value of rank `source`, or the caller's own if there is no such rank.
  template <class T>
  OPWRIGHT_INLINE T read(const char* name, T value, unsigned source, Site site) const {
    return shuffle(name, mask, value, source < size() ? lane_of(source) : lane(), site);
  }

  // Rank 0 gets the result for the first `valid` ranks. The others get only a part of it.
  template <class T, class Operation>
  T reduce(const char* name, T value, Operation operation, int valid, Site site) const {
    for (int step = 1, me = rank(), end = size(); step < end; step *= 2) {
      T other = read(name, value, me + step, site);
      if (me + step < min(valid, end)) value = operation(value, other);
    }
    return value;
  }

  // Each gets the result for the ranks up to its own.
  template <class T, class Operation>
  T scan(const char* name, T value, Operation operation, Site site) const {
    for (unsigned step = 1, me = rank(); step < size(); step *= 2) {
      T other = read(name, value, me - step, site);
      if (me >= step) value = operation(other, value);
    }
    return value;
  }
};

}  // namespace opwright
