// The vector types, with CUDA's alignments, and their make_ functions.
#pragma once

#include "runtime.h"

// Inlined code is reported at the line that called it. And g++ checks neither a struct that is
// passed to a call nor one that is returned from it, unless the call is inlined.
#define OPWRIGHT_INLINE inline __attribute__((always_inline))

// clang-format off
#define OPWRIGHT_VECTOR4(name, T, alignment)                                                       \
  struct alignas(alignment) name { T x, y, z, w; };                                                \
  OPWRIGHT_INLINE constexpr name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
#define OPWRIGHT_VECTORS_BUT_3(name, T)                                                            \
  struct name##1 { T x; };                                                                         \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                               \
  OPWRIGHT_INLINE constexpr name##1 make_##name##1(T x) { return {x}; }                            \
  OPWRIGHT_INLINE constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  OPWRIGHT_INLINE constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  OPWRIGHT_VECTOR4(name##4, T, sizeof(T) < 4 ? 4 * sizeof(T) : 16)
#define OPWRIGHT_VECTORS(name, T) struct name##3 { T x, y, z; }; OPWRIGHT_VECTORS_BUT_3(name, T)
#define OPWRIGHT_WIDE_VECTORS(name, T) OPWRIGHT_VECTORS(name, T)                                   \
  OPWRIGHT_VECTOR4(name##4_16a, T, 16) OPWRIGHT_VECTOR4(name##4_32a, T, 32)

OPWRIGHT_VECTORS(char, signed char)         OPWRIGHT_VECTORS(uchar, unsigned char)
OPWRIGHT_VECTORS(short, short)              OPWRIGHT_VECTORS(ushort, unsigned short)
OPWRIGHT_VECTORS(int, int)                  OPWRIGHT_VECTORS_BUT_3(uint, unsigned)
OPWRIGHT_WIDE_VECTORS(long, long)           OPWRIGHT_WIDE_VECTORS(ulong, unsigned long)
OPWRIGHT_WIDE_VECTORS(longlong, long long)  OPWRIGHT_WIDE_VECTORS(ulonglong, unsigned long long)
OPWRIGHT_VECTORS(float, float)              OPWRIGHT_WIDE_VECTORS(double, double);
// clang-format on
