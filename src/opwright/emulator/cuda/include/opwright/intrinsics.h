// Casts, conversions, integer intrinsics, loads and stores with a cache hint, and the clock.
#pragma once

#include <ctime>
#include <limits>
#include <type_traits>

#include "language.h"
#include "math.h"

namespace opwright {

template <class Integer, class Float>
Integer to_integer(Float x, int mode) {
  return saturated<Integer>(mode == FE_TONEAREST  ? rint(x)
                            : mode == FE_UPWARD   ? ceil(x)
                            : mode == FE_DOWNWARD ? floor(x)
                                                  : x);
}

template <class Float, class From>
Float to_float(From x, int mode) {
  return rounded(x == 0 ? FE_TONEAREST : mode, [](From a, From, From) { return Float(a); }, x);
}

// Part number `index` of a word that holds several of the type Part.
template <class Part>
int part(unsigned word, int index) {
  return Part(word >> 8 * sizeof(Part) * index);
}

template <class Part, class Operation>
unsigned each_part(unsigned a, unsigned b, Operation operation) {
  unsigned word = 0;
  for (unsigned i = 0; i < 4 / sizeof(Part); ++i) {
    std::make_unsigned_t<Part> result = operation(part<Part>(a, i), part<Part>(b, i));
    word |= unsigned(result) << 8 * sizeof(Part) * i;
  }
  return word;
}

template <class Part>
int saturate(int x) {
  return min(max(x, int(std::numeric_limits<Part>::min())), int(std::numeric_limits<Part>::max()));
}

// Adds to `sum` the products of the parts of `a` with the bytes of `b`.
template <class Part, class Byte>
unsigned dot(unsigned a, unsigned b, unsigned sum) {
  for (unsigned i = 0; i < 4 / sizeof(Part); ++i) sum += part<Part>(a, i) * part<Byte>(b, i);
  return sum;
}

inline uint64_t join(unsigned high, unsigned low) {
  return uint64_t(high) << 32 | low;
}

}  // namespace opwright

// ---- Casts and conversions ----

// clang-format off
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int h, int l) { return __longlong_as_double(opwright::join(h, l)); }

#define OPWRIGHT_CONVERT(suffix, mode, name, To, From, how)                                        \
  template <int = 0> To name##suffix(From x) { return opwright::how<To>(x, mode); }
#define OPWRIGHT_CONVERSIONS(name, T)                                                              \
  OPWRIGHT_EACH_MODE(OPWRIGHT_CONVERT, __float2##name, T, float, to_integer)                       \
  OPWRIGHT_EACH_MODE(OPWRIGHT_CONVERT, __double2##name, T, double, to_integer)                     \
  OPWRIGHT_EACH_MODE(OPWRIGHT_CONVERT, __##name##2float, float, T, to_float)
OPWRIGHT_CONVERSIONS(int, int)       OPWRIGHT_CONVERSIONS(uint, unsigned)
OPWRIGHT_CONVERSIONS(ll, long long)  OPWRIGHT_CONVERSIONS(ull, unsigned long long)
OPWRIGHT_EACH_MODE(OPWRIGHT_CONVERT, __ll2double, double, long long, to_float)
OPWRIGHT_EACH_MODE(OPWRIGHT_CONVERT, __ull2double, double, unsigned long long, to_float)
OPWRIGHT_EACH_MODE(OPWRIGHT_CONVERT, __double2float, float, double, to_float)
inline double __int2double_rn(int x) { return x; }
inline double __uint2double_rn(unsigned x) { return x; }

// ---- Integers ----

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128_t(a) * b >> 64; }
inline unsigned long long __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline int __mul24(int a, int b) { return int64_t(a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __hadd(int a, int b) { return (int64_t(a) + b) >> 1; }
inline int __rhadd(int a, int b) { return (int64_t(a) + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (uint64_t(a) + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (uint64_t(a) + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned c) { return abs(int64_t(a) - b) + c; }
inline unsigned __usad(unsigned a, unsigned b, unsigned c) { return abs(int64_t(a) - b) + c; }

#define OPWRIGHT_FUNNEL(name, shift)                                                               \
  inline unsigned name(unsigned low, unsigned high, unsigned n) {                                  \
    return opwright::join(high, low) >> (shift);                                                   \
  }
OPWRIGHT_FUNNEL(__funnelshift_l, 32 - n % 32)  OPWRIGHT_FUNNEL(__funnelshift_lc, 32 - min(n, 32u))
OPWRIGHT_FUNNEL(__funnelshift_r, n % 32)       OPWRIGHT_FUNNEL(__funnelshift_rc, min(n, 32u))

#define OPWRIGHT_DOT(name, T, Part, Byte, Parts, Bytes, shift)                                     \
  inline T name(T a, T b, T c) { return opwright::dot<Part, Byte>(a, b >> shift, c); }             \
  inline T name(Parts a, Bytes b, T c) {                                                           \
    return name(__builtin_bit_cast(T, a), __builtin_bit_cast(T, b), c);                            \
  }
OPWRIGHT_DOT(__dp4a, int, int8_t, int8_t, char4, char4, 0)
OPWRIGHT_DOT(__dp4a, unsigned, uint8_t, uint8_t, uchar4, uchar4, 0)
OPWRIGHT_DOT(__dp2a_lo, int, int16_t, int8_t, short2, char4, 0)
OPWRIGHT_DOT(__dp2a_lo, unsigned, uint16_t, uint8_t, ushort2, uchar4, 0)
OPWRIGHT_DOT(__dp2a_hi, int, int16_t, int8_t, short2, char4, 16)
OPWRIGHT_DOT(__dp2a_hi, unsigned, uint16_t, uint8_t, ushort2, uchar4, 16)

// On each half of a word (__vadd2), and on each byte (__vadd4).
#define OPWRIGHT_PARTS(name, Type, result)                                                         \
  template <class Part = Type> unsigned name(unsigned x, unsigned y) {                             \
    return opwright::each_part<Part>(x, y, [](int a, int b) { return result; });                   \
  }
#define OPWRIGHT_SIMD(name, sign, result)                                                          \
  OPWRIGHT_PARTS(__v##name##2, sign##16_t, result) OPWRIGHT_PARTS(__v##name##4, sign##8_t, result)
#define OPWRIGHT_SIMD_SIGNS(name, after, result)                                                   \
  OPWRIGHT_SIMD(name##s##after, int, result) OPWRIGHT_SIMD(name##u##after, uint, result)
OPWRIGHT_SIMD(add, int, a + b)          OPWRIGHT_SIMD_SIGNS(add, s, opwright::saturate<Part>(a + b))
OPWRIGHT_SIMD(sub, int, a - b)          OPWRIGHT_SIMD_SIGNS(sub, s, opwright::saturate<Part>(a - b))
OPWRIGHT_SIMD(cmpeq, int, -(a == b))     OPWRIGHT_SIMD(cmpne, int, -(a != b))
OPWRIGHT_SIMD_SIGNS(cmplt, , -(a < b))   OPWRIGHT_SIMD_SIGNS(cmple, , -(a <= b))
OPWRIGHT_SIMD_SIGNS(cmpgt, , -(a > b))   OPWRIGHT_SIMD_SIGNS(cmpge, , -(a >= b))
OPWRIGHT_SIMD_SIGNS(min, , min(a, b))    OPWRIGHT_SIMD_SIGNS(max, , max(a, b))
OPWRIGHT_SIMD_SIGNS(absdiff, , abs(a - b));
// clang-format on

inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int i = 0; i < 64; ++i) reversed |= (x >> i & 1) << (63 - i);
  return reversed;
}

inline unsigned __brev(unsigned x) {
  return __brevll(x) >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= (opwright::join(high, low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return word;
}

// The position of set bit number `offset`, counted up or down from `base`.
inline unsigned __fns(unsigned mask, unsigned base, int offset) {
  if (offset == 0) return mask >> base & 1 ? base : ~0u;
  for (int left = abs(offset); base < 32; base += offset > 0 ? 1 : -1) {
    if (mask >> base & 1 && --left == 0) return base;
  }
  return ~0u;
}

// ---- Memory and time ----

// clang-format off
// Clang checks the alignment of a reference, but not that of a struct which is only copied.
#define OPWRIGHT_LOAD(name)                                                                        \
  template <class T> requires std::is_trivially_copyable_v<T>                                      \
  OPWRIGHT_INLINE T name(const T* address) { const T& aligned = *address; return aligned; }
#define OPWRIGHT_STORE(name) template <class T>                                                    \
  OPWRIGHT_INLINE void name(T* address, std::type_identity_t<T> value) { *address = value; }
OPWRIGHT_LOAD(__ldg)    OPWRIGHT_LOAD(__ldca)   OPWRIGHT_LOAD(__ldcg)   OPWRIGHT_LOAD(__ldcs)
OPWRIGHT_LOAD(__ldlu)   OPWRIGHT_LOAD(__ldcv)
OPWRIGHT_STORE(__stwb)  OPWRIGHT_STORE(__stcg)  OPWRIGHT_STORE(__stcs)  OPWRIGHT_STORE(__stwt)

OPWRIGHT_INLINE void __nanosleep(unsigned) { opwright::let_others_run(); }
// clang-format on

// It ticks once a nanosecond. `clock()` is the C library's.
OPWRIGHT_UNCHECKED inline long long clock64() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}
