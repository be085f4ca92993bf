// Rounding to, and reading of, the floating-point formats of 16 and 8 bits.
#pragma once

#include "warp.h"

namespace opwright {

// kLargest is the code of the largest finite number. The next is infinity, unless it is the last.
// The functions are called in so many places that inlining them would double a build's time.
template <int kExponentBits, int kFractionBits, unsigned kLargest>
struct SmallFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr unsigned kSign = 1 << (kExponentBits + kFractionBits), kNan = kSign - 1;

  [[gnu::noinline]] static unsigned encode(double x, int mode = FE_TONEAREST,
                                           bool saturate = false) {
    if (x != x) return kNan;
    uint64_t bits = __builtin_bit_cast(uint64_t, x);
    bool negative = bits >> 63, away = mode == (negative ? FE_DOWNWARD : FE_UPWARD);
    int exponent = int(bits >> 52 & 0x7ff) - 1023 + kBias;
    uint64_t significand = (bits & ((1ull << 52) - 1)) | uint64_t(x != 0) << 52;
    int dropped = min(52 - kFractionBits + max(1 - exponent, 0), 62);
    if (mode == FE_TONEAREST)
      significand += (1ull << (dropped - 1)) - 1 + (significand >> dropped & 1);
    if (away) significand += (1ull << dropped) - 1;
    unsigned code = (max(exponent - 1, 0) << kFractionBits) + (significand >> dropped);
    if (code > kLargest)
      code = kLargest + (!saturate && (mode == FE_TONEAREST || away || isinf(x)));
    return (negative ? kSign : 0) | code;
  }

  // A long integer is first cut to a double whose last bit says that more was there.
  template <class Integer>
    requires std::is_integral_v<Integer>
  static unsigned encode(Integer x, int mode = FE_TONEAREST, bool saturate = false) {
    bool negative = double(x) < 0;
    uint64_t size = negative ? -uint64_t(x) : x;
    if (size >> 53) size = (size & ~0x7ffull) | (size & 0x7ff ? 0x800 : 0);
    return encode(negative ? -double(size) : double(size), mode, saturate);
  }

  [[gnu::noinline]] static float decode(unsigned code) {
    unsigned size = code & kNan, shifted = size << (23 - kFractionBits);
    if (kExponentBits == 8) return __uint_as_float(code << 16);
    float x = __uint_as_float(shifted + ((127 - kBias) << 23));
    if (size >> kFractionBits == 0) x = 2 * x - __uint_as_float((128 - kBias) << 23);
    if (size > kLargest) x = size == kLargest + 1 && size != kNan ? INFINITY : NAN;
    return code & kSign ? -x : x;
  }
};
using Float16 = SmallFloat<5, 10, 0x7bff>;
using BrainFloat16 = SmallFloat<8, 7, 0x7f7f>;
using E4M3 = SmallFloat<4, 3, 0x7e>;
using E5M2 = SmallFloat<5, 2, 0x7b>;

// a * b + c, for factors whose product is exact. If the sum is not, its last bit is made odd, so
// that rounding it to a small format is like rounding once.
[[gnu::noinline]] inline double sticky_fma(double a, double b, double c) {
  double product = a * b, sum = product + c, part = sum - product;
  double error = (product - (sum - part)) + (c - part);
  if (!isfinite(sum) || error == 0 || __double_as_longlong(sum) & 1) return sum;
  return nextafter(sum, error * INFINITY);
}

// As fmin and fmax, but -0 is less than 0.
inline float least(float a, float b) {
  return a == b && signbit(a) ? a : min(a, b);
}
inline float greatest(float a, float b) {
  return a == b && signbit(b) ? a : max(a, b);
}

}  // namespace opwright
