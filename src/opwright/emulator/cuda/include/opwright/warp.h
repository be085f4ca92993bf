// What the lanes of a warp do together: shuffles, votes, matches and reductions.
#pragma once

#include "atomics.h"

namespace opwright {

inline unsigned lane() {
  return thread_rank() % kWarpSize;
}

// The value that lane `source` brings. A large one travels in pieces.
template <class T>
OPWRIGHT_INLINE T shuffle(const char* name, unsigned mask, T value, unsigned source, Site site) {
  if constexpr (sizeof(T) == sizeof(Bits<T>) && std::is_trivially_copyable_v<T>) {
    Bits<T> bits = warp_shuffle(name, mask, __builtin_bit_cast(Bits<T>, value), source, site);
    return __builtin_bit_cast(T, bits);
  } else {
    uint64_t pieces[(sizeof(T) + 7) / 8] = {};
    __builtin_memcpy(pieces, &value, sizeof(T));
    for (uint64_t& piece : pieces) piece = warp_shuffle(name, mask, piece, source, site);
    __builtin_memcpy(static_cast<void*>(&value), pieces, sizeof(T));
    return value;
  }
}

// The lane that each kind of shuffle reads, in a warp that is cut into parts of `width` lanes.
inline unsigned source_index(unsigned me, unsigned index, unsigned width) {
  return (me & -width) | (index & (width - 1));
}
inline unsigned source_up(unsigned me, unsigned delta, unsigned width) {
  return (me & (width - 1)) >= delta % kWarpSize ? me - delta % kWarpSize : me;
}
inline unsigned source_down(unsigned me, unsigned delta, unsigned width) {
  return (me & (width - 1)) + delta % kWarpSize < width ? me + delta % kWarpSize : me;
}
inline unsigned source_xor(unsigned me, unsigned bits, unsigned width) {
  unsigned other = (me ^ bits) % kWarpSize;
  return other <= (me | (width - 1)) ? other : me;  // an earlier part may be read, but no later one
}

// Of the lanes that came, those that brought the same value as this one, and the others.
struct Match {
  unsigned same, different;
};
OPWRIGHT_UNCHECKED inline Match compare_lanes(const Exchange& exchange, uint64_t value) {
  unsigned same = 0;
  for (unsigned i = 0; i < kWarpSize; ++i) same |= unsigned(exchange.values[i] == value) << i;
  return {exchange.lanes & same, exchange.lanes & ~same};
}

template <class T>
OPWRIGHT_INLINE Match match(const char* name, unsigned mask, T value, Site site) {
  uint64_t bits = __builtin_bit_cast(Bits<T>, value);
  return compare_lanes(warp_exchange(name, mask, bits, site), bits);
}

// `same` are the lanes that voted yes.
OPWRIGHT_INLINE Match vote(const char* name, unsigned mask, bool yes, Site site) {
  return compare_lanes(warp_exchange(name, mask, yes, site), true);
}

template <class T, class Operation>
OPWRIGHT_UNCHECKED T fold_lanes(const Exchange& exchange, Operation operation) {
  unsigned lanes = exchange.lanes;
  T result = exchange.values[__builtin_ctz(lanes)];
  while (lanes &= lanes - 1) result = operation(result, exchange.values[__builtin_ctz(lanes)]);
  return result;
}

}  // namespace opwright

// clang-format off
#define OPWRIGHT_SITE opwright::Site site = {}
#define OPWRIGHT_SHUFFLE(name, T, source)                                                          \
  template <int = 0>                                                                               \
  OPWRIGHT_INLINE T name(unsigned mask, T value, unsigned n, int width = 32, OPWRIGHT_SITE) {      \
    if (width < 1 || 32 % width) opwright::bad_shuffle_width(#name, width, site);                  \
    return opwright::shuffle(#name, mask, value, source(opwright::lane(), n, width), site);        \
  }
#define OPWRIGHT_SHUFFLES(T)                                                                       \
  OPWRIGHT_SHUFFLE(__shfl_sync, T, opwright::source_index)                                         \
  OPWRIGHT_SHUFFLE(__shfl_up_sync, T, opwright::source_up)                                         \
  OPWRIGHT_SHUFFLE(__shfl_down_sync, T, opwright::source_down)                                     \
  OPWRIGHT_SHUFFLE(__shfl_xor_sync, T, opwright::source_xor)
#define OPWRIGHT_WARP(T) OPWRIGHT_SHUFFLES(T)                                                      \
  OPWRIGHT_INLINE unsigned __match_any_sync(unsigned mask, T value, OPWRIGHT_SITE) {               \
    return opwright::match("__match_any_sync", mask, value, site).same;                            \
  }                                                                                                \
  OPWRIGHT_INLINE unsigned __match_all_sync(unsigned mask, T value, int* all, OPWRIGHT_SITE) {     \
    return (*all = !opwright::match("__match_all_sync", mask, value, site).different) ? mask : 0;  \
  }
OPWRIGHT_WARP(int)       OPWRIGHT_WARP(long)           OPWRIGHT_WARP(long long)
OPWRIGHT_WARP(unsigned)  OPWRIGHT_WARP(unsigned long)  OPWRIGHT_WARP(unsigned long long)
OPWRIGHT_WARP(float)     OPWRIGHT_WARP(double)

#define OPWRIGHT_VOTE(name, T, result)                                                             \
  OPWRIGHT_INLINE T name(unsigned mask, int predicate, OPWRIGHT_SITE) {                            \
    auto [yes, no] = opwright::vote(#name, mask, predicate, site);                                 \
    return result;                                                                                 \
  }
OPWRIGHT_VOTE(__ballot_sync, unsigned, yes)  OPWRIGHT_VOTE(__uni_sync, int, !yes || !no)
OPWRIGHT_VOTE(__any_sync, int, yes != 0)     OPWRIGHT_VOTE(__all_sync, int, !no)

#define OPWRIGHT_REDUCE(name, T, result)                                                           \
  template <int = 0> OPWRIGHT_INLINE T name(unsigned mask, T value, OPWRIGHT_SITE) {               \
    return opwright::fold_lanes<T>(opwright::warp_exchange(#name, mask, value, site),              \
                                   [](T a, T b) { return result; });                               \
  }
OPWRIGHT_REDUCE(__reduce_add_sync, int, unsigned(a) + b)
OPWRIGHT_REDUCE(__reduce_min_sync, int, min(a, b))
OPWRIGHT_REDUCE(__reduce_max_sync, int, max(a, b))
OPWRIGHT_REDUCE(__reduce_add_sync, unsigned, a + b)
OPWRIGHT_REDUCE(__reduce_min_sync, unsigned, min(a, b))
OPWRIGHT_REDUCE(__reduce_max_sync, unsigned, max(a, b))
OPWRIGHT_REDUCE(__reduce_and_sync, unsigned, a & b)
OPWRIGHT_REDUCE(__reduce_or_sync, unsigned, a | b)
OPWRIGHT_REDUCE(__reduce_xor_sync, unsigned, a ^ b)

OPWRIGHT_INLINE unsigned __activemask(OPWRIGHT_SITE) { return opwright::active_lanes(site); }
OPWRIGHT_INLINE void __syncwarp(unsigned mask = ~0u, OPWRIGHT_SITE) {
  opwright::warp_exchange("__syncwarp", mask, 0, site);
}
// clang-format on
