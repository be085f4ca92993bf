// `to_cache` for a run of neighbours, with vector instructions. It gives the very same bytes.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/simd.h"
#include "cpu/vector_math.h"
#include "kv_cache_write.h"

namespace extension_cpp {
namespace {

// What a cache of type C holds for each float in `x`, in the lowest byte of an integer lane.
template <typename C, typename V>
Mask<V> cache_bytes(V x) {
  using Bits = Mask<V>;
  // Floats of one sign have the same order as their bits, and integers are cheaper to clamp.
  if constexpr (std::is_same_v<C, int8_t>) {
    const V number = (V)((Bits)x & (x == x));
    const Bits rounded = (Bits)(number + 0x1.8p23f);  // a sum this large has no fraction
    constexpr int zero = 0x4b400000;                  // the bits of 0x1.8p23f
    return smaller(larger(rounded, Bits{} + zero - 128), Bits{} + zero + 127);
  } else {
    constexpr int most = 0x43e00000, least_normal = 0x3c800000;  // the bits of 448 and of 2^-6
    const Bits size = smaller((Bits)x & 0x7fffffff, Bits{} + most);
    // Keep 3 of the 23 bits of the fraction, with ties to even, and move the exponent's bias to 7.
    const Bits normal = (size + (0x7ffff - ((127 - 7) << 23)) + ((size >> 20) & 1)) >> 20;
    const Bits tiny = (Bits)((V)size + 0x1p14f);  // these go in even steps of 2^-9
    // NaN is 0x7f, which is one more than 448. A true comparison is -1.
    return ((size < least_normal ? tiny : normal) - (x != x)) | (((Bits)x >> 24) & 0x80);
  }
}

// Returns how many of the `n` values it has written. The rest are left to `to_cache`.
template <typename C, typename T, typename S>
int64_t quantise_vectors(S simd, const T* from, C* to, int64_t n, float scale) {
  constexpr int64_t width = S::template kWidth<T>, block = 64;
  int64_t done = 0;
  for (; done + block <= n; done += block) {
    int32_t wide[block];
    for (int64_t i = 0; i < block; i += width) {
      const auto bytes = cache_bytes<C>(simd.load(from + done + i) / scale);
      std::memcpy(wide + i, &bytes, sizeof bytes);
    }
    std::copy_n(wide, block, reinterpret_cast<uint8_t*>(to + done));
  }
  return done;
}

}  // namespace
}  // namespace extension_cpp
