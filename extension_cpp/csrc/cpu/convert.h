// Vector types, and moving them to and from memory: `widen` loads, `narrow` rounds and stores.
//
// Vectors are passed by reference. By value they travel in different registers with and without
// AVX, which would break a debug build, where nothing is inlined.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "dtypes.h"

namespace extension_cpp {

template <typename A, int Bytes>
struct Vector {
  typedef A Type __attribute__((vector_size(Bytes)));
};

template <typename T, typename V>
void widen(const T* p, V& v) {
  if constexpr (std::is_same_v<T, Acc<T>>) {
    std::memcpy(&v, p, sizeof v);
  } else {
    for (size_t i = 0; i < sizeof v / sizeof(float); ++i) v[i] = static_cast<float>(p[i]);
  }
}

template <typename V, typename T>
void narrow(const V& v, T* p) {
  if constexpr (std::is_same_v<T, Acc<T>>) {
    std::memcpy(p, &v, sizeof v);
  } else {
    for (size_t i = 0; i < sizeof v / sizeof(float); ++i) p[i] = static_cast<T>(v[i]);
  }
}

// Adds the lanes as a tree.
template <typename V>
double add_lanes(const V& v) {
  constexpr int width = sizeof v / sizeof v[0];
  if constexpr (width == 2) return v[0] + v[1];
  if constexpr (width == 4) return double(v[0] + v[2]) + (v[1] + v[3]);
  if constexpr (width == 8)
    return double((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

#if defined(__x86_64__)
#define EXTENSION_CPP_AVX2 __attribute__((target("avx2,f16c")))

using Float8 = Vector<float, 32>::Type;
using Bits8 = Vector<uint32_t, 32>::Type;

EXTENSION_CPP_AVX2 inline void widen(const Half* p, Float8& v) {
  v = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}

EXTENSION_CPP_AVX2 inline void narrow(const Float8& v, Half* p) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

// [bfloat16]
// A bfloat16 is the upper half of a float.
EXTENSION_CPP_AVX2 inline void widen(const BFloat16* p, Float8& v) {
  const __m256i bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  v = _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
}

EXTENSION_CPP_AVX2 inline void narrow(const Float8& v, BFloat16* p) {
  const Bits8 bits = (Bits8)v;
  // Round to nearest, ties to even. That could carry a NaN into infinity, so set all its bits.
  const Bits8 nan = (Bits8)_mm256_cmp_ps(v, v, _CMP_UNORD_Q);
  const __m256i upper = (__m256i)(((bits + 0x7fff + ((bits >> 16) & 1)) | nan) >> 16);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(p),
      _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256(upper, 1)));
}
// [/bfloat16]
#endif

}  // namespace extension_cpp
