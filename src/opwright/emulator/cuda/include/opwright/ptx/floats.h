// PTX's arithmetic on floats and on pairs of them, its comparisons and its conversions.
//
// Each computes in double and rounds once. An approximate instruction is as exact as the CPU's.
#pragma once

#include "opwright/ptx/integers.h"

namespace opwright::ptx {

template <uint64_t kWith>
constexpr int kRounding = kWith & rz_   ? FE_TOWARDZERO
                          : kWith & rm_ ? FE_DOWNWARD
                          : kWith & rp_ ? FE_UPWARD
                                        : FE_TONEAREST;

// With .ftz, a subnormal number counts as zero.
template <uint64_t kWith, Floating T>
OPWRIGHT_INLINE Register flushed(Register bits) {
  constexpr Register kSign = Register{1} << (T::kBits - 1);
  constexpr Register kExponent = std::is_same_v<typename T::Format, Float16> ? 0x7c00
                                 : T::kBits == 64 ? 0x7ffull << 52
                                                  : 0xffull << (T::kBits == 32 ? 23 : 7);
  return kWith & ftz_ && !(bits & kExponent) ? bits & kSign : bits;
}

template <uint64_t kWith, Floating T>
inline double decoded(Register bits, int part = 0) {
  bits = flushed<kWith, T>(bits >> T::kBits * part & ones(T::kBits));
  if constexpr (T::kBits == 64) {
    return __longlong_as_double(bits);
  } else if constexpr (T::kBits == 32) {
    return __uint_as_float(bits);
  } else {
    return T::Format::decode(bits);
  }
}

// `x` is a double or an integer.
template <uint64_t kWith, Floating T, class Number>
inline Register encoded(Number x) {
  if (kWith & sat_) x = x > 0 ? (x < 1 ? x : 1) : 0;
  if (kWith & relu_ && x <= 0) x = 0;
  if constexpr (T::kBits == 64) {
    return __double_as_longlong(to_float<double>(x, kRounding<kWith>));
  } else if constexpr (T::kBits == 32) {
    const float near = kRounding<kWith> == FE_TONEAREST ? x : to_float<float>(x, kRounding<kWith>);
    return x != x ? 0x7fffffff : flushed<kWith, T>(__float_as_uint(near));
  } else {
    return flushed<kWith, T>(T::Format::encode(x, kRounding<kWith>, kWith & satfinite_));
  }
}

template <uint64_t kWith, Floating T, class Function>
inline Register on_each_part(Register a, Register b, Register c, Function function) {
  Register result = 0;
  for (int i = 0; i < T::kCount; ++i) {
    const double x = decoded<kWith, T>(a, i), y = decoded<kWith, T>(b, i);
    result |= encoded<kWith, T>(double(function(x, y, decoded<kWith, T>(c, i)))) << T::kBits * i;
  }
  return result;
}

template <Floating T>
inline double fused(double x, double y, double z) {
  return T::kBits == 64 ? __builtin_fma(x, y, z) : sticky_fma(x, y, z);
}

// -0 is less than 0. A NaN loses against a number, unless the instruction has .NaN.
template <uint64_t kWith>
inline double extreme(double x, double y, bool wants_less) {
  if (x != x || y != y) return kWith & NaN_ ? x + y : x != x ? y : x;
  return (x == y ? bool(__builtin_signbit(x)) : x < y) == wants_less ? x : y;
}

// clang-format off
#define OPWRIGHT_PTX_REAL(name, ...) \
  OPWRIGHT_PTX(name, Floating, on_each_part<kWith, T>(a, b, c, [](double x, double y, double z) { return __VA_ARGS__; }))
OPWRIGHT_PTX_REAL(add, fused<T>(x, 1, y))
OPWRIGHT_PTX_REAL(sub, fused<T>(x, 1, -y))
OPWRIGHT_PTX_REAL(mul, x * y)
OPWRIGHT_PTX_REAL(fma, fused<T>(x, y, z))
OPWRIGHT_PTX_REAL(mad, fused<T>(x, y, z))
OPWRIGHT_PTX_REAL(div, x / y)
OPWRIGHT_PTX_REAL(neg, -x)
OPWRIGHT_PTX_REAL(abs, __builtin_fabs(x))
OPWRIGHT_PTX_REAL(min, extreme<kWith>(x, y, true))
OPWRIGHT_PTX_REAL(max, extreme<kWith>(x, y, false))
OPWRIGHT_PTX_REAL(copysign, __builtin_copysign(y, x))
OPWRIGHT_PTX_REAL(rcp, 1 / x)
OPWRIGHT_PTX_REAL(sqrt, __builtin_sqrt(x))
OPWRIGHT_PTX_REAL(rsqrt, 1 / __builtin_sqrt(x))
OPWRIGHT_PTX_REAL(ex2, __builtin_exp2(x))
OPWRIGHT_PTX_REAL(lg2, __builtin_log2(x))
OPWRIGHT_PTX_REAL(sin, __builtin_sin(x))
OPWRIGHT_PTX_REAL(cos, __builtin_cos(x))
OPWRIGHT_PTX_REAL(tanh, __builtin_tanh(x))
// clang-format on

template <uint64_t kWith, class T>
OPWRIGHT_INLINE auto number(Register bits, int part = 0) {
  if constexpr (Integer<T>) {
    return T(bits);
  } else {
    return decoded<kWith, T>(bits, part);
  }
}

// The second result is the opposite of the first.
template <uint64_t kWith, Choice kHow, class T>
OPWRIGHT_INLINE Registers<2> setp_(Register a, Register b) {
  using enum Choice;
  const auto x = number<kWith, T>(a), y = number<kWith, T>(b);
  const auto is = [](auto... these) { return ((kHow == these) || ...); };
  const bool yes = x < y    ? is(ne_, lt_, le_, lo_, ls_, neu_, ltu_, leu_, num_)
                   : x > y  ? is(ne_, gt_, ge_, hi_, hs_, neu_, gtu_, geu_, num_)
                   : x == y ? is(eq_, le_, ge_, ls_, hs_, equ_, leu_, geu_, num_)
                            : is(equ_, neu_, ltu_, leu_, gtu_, geu_, nan_);
  return {yes, !yes};
}

inline double whole_number(double x, int mode) {
  return mode == FE_TONEAREST  ? __builtin_rint(x)
         : mode == FE_UPWARD   ? __builtin_ceil(x)
         : mode == FE_DOWNWARD ? __builtin_floor(x)
                               : __builtin_trunc(x);
}

// When two floats become a pair, the first is the upper one.
template <uint64_t kWith, class To, class From>
OPWRIGHT_INLINE Register cvt_(Register a, Register b = 0) {
  constexpr uint64_t kRead = kBitsOf<From> == 32 ? kWith : kWith & ~ftz_;
  constexpr uint64_t kWrite = kBitsOf<To> == 32 ? kWith : kWith & ~ftz_;
  auto x = number<kRead, From>(a);
  if constexpr (Floating<From> && kWith & integral_) x = whole_number(x, kRounding<kWith>);
  if constexpr (Integer<To> && Integer<From>) {
    return narrowed<kWith, To>(x);
  } else if constexpr (Integer<To>) {  // which always saturates
    return From::kBits == 64 ? saturated<To>(x) : saturated<To>(float(x));
  } else if constexpr (std::is_same_v<To, tf32>) {  // to the nearest, and a tie away from zero
    return x != x ? 0x7fffe000 : (u32(a) + 0x1000) & ~0x1fff;
  } else if constexpr (To::kCount == 1) {
    return encoded<kWrite & ~(kWith & integral_ ? rzi_ | rm_ | rp_ : 0), To>(x);
  } else if constexpr (From::kCount == 1) {
    return encoded<kWith, To>(x) << To::kBits | encoded<kWith, To>(number<0, From>(b));
  } else {
    return encoded<kWith, To>(number<0, From>(a, 1)) << To::kBits | encoded<kWith, To>(x);
  }
}

}  // namespace opwright::ptx
