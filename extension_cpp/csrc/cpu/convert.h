// Support file: `opwright update` replaces it, unless you have edited it.
// Vector types, and moving them to and from memory: `widen` loads, `narrow` rounds and stores.
//
// Vectors are passed by reference. Code with AVX and code without it use different registers to
// pass a vector by value, which would break a debug build, where nothing is inlined.
#pragma once

#include <cstdint>
#include <cstring>

#include "dtypes.h"

// Code gets AVX instructions only where it is inlined: see `run_avx2` in simd.h. Clang would not
// inline a large function that has two callers, so this marks a function or a call that it must.
#ifdef __clang__
#define EXTENSION_CPP_INLINE [[clang::always_inline]]
#else
#define EXTENSION_CPP_INLINE
#endif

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

// Sums the lanes (the elements) of a vector pairwise.
template <typename V>
double add_lanes(const V& v) {
  if constexpr (sizeof v == 2 * sizeof v[0]) {
    return double(v[0]) + v[1];
  } else {
    typename Vector<std::decay_t<decltype(v[0])>, sizeof v / 2>::Type halves[2];
    std::memcpy(halves, &v, sizeof v);
    return add_lanes(halves[0] + halves[1]);
  }
}

#if defined(__x86_64__)
#define EXTENSION_CPP_AVX2 __attribute__((target("avx2,f16c")))
#define EXTENSION_CPP_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c")))

// The code below uses inline assembly, because <immintrin.h> adds 20% to each file's compile time.
using Float8 = Vector<float, 32>::Type;
using Bits8 = Vector<uint32_t, 32>::Type;
using Packed8 = Vector<uint16_t, 16>::Type;

inline Packed8 load_packed(const void* p) {
  Packed8 packed;
  std::memcpy(&packed, p, sizeof packed);
  return packed;
}

EXTENSION_CPP_AVX2 inline void widen(const Half* p, Float8& v) {
  asm("vcvtph2ps %1, %0" : "=x"(v) : "x"(load_packed(p)));
}

EXTENSION_CPP_AVX2 inline void narrow(const Float8& v, Half* p) {
  Packed8 packed;
  asm("vcvtps2ph $0, %1, %0" : "=x"(packed) : "x"(v));  // 0: round to nearest, ties to even
  std::memcpy(static_cast<void*>(p), &packed, sizeof packed);
}

// A bfloat16 is the upper half of a float.
EXTENSION_CPP_AVX2 inline void widen(const BFloat16* p, Float8& v) {
  // Load the eight values into both halves of the vector, then move each to the top of its lane.
  const Bits8 to_top = Bits8{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  Bits8 twice;
  asm("vbroadcasti128 %1, %0" : "=x"(twice) : "m"(*reinterpret_cast<const char (*)[16]>(p)));
  asm("vpshufb %2, %1, %0" : "=x"(v) : "x"(twice), "x"(to_top));
}

EXTENSION_CPP_AVX2 inline void narrow(const Float8& v, BFloat16* p) {
  const Bits8 bits = (Bits8)v;
  // Round to nearest, ties to even. That could turn a NaN into infinity, so set all bits of a NaN.
  Bits8 rounded = (bits + 0x7fff + ((bits >> 16) & 1)) | (Bits8)(v != v);
  // Gather the upper two bytes of every lane: within each half of the vector, then across the two.
  const Bits8 upper_bytes = {0x07060302, 0x0f0e0b0a, 0, 0, 0x07060302, 0x0f0e0b0a, 0, 0};
  asm("vpshufb %1, %0, %0; vpermq $8, %0, %0" : "+x"(rounded) : "x"(upper_bytes));
  const Vector<uint32_t, 16>::Type packed = {rounded[0], rounded[1], rounded[2], rounded[3]};
  std::memcpy(static_cast<void*>(p), &packed, sizeof packed);
}

// The same for AVX-512. Its instructions take a mask, which has one bit for each lane. `%g` names
// the whole of a register. Clang gets that wrong for the upper sixteen, which "x" leaves out.
using Float16 = Vector<float, 64>::Type;  // sixteen floats
using Bits16 = Vector<uint32_t, 64>::Type;
using Packed16 = Vector<uint16_t, 32>::Type;

EXTENSION_CPP_AVX512 inline void widen(const Half* p, Float16& v) {
  Packed16 packed;
  std::memcpy(&packed, p, sizeof packed);
  asm("vcvtph2ps %1, %0" : "=v"(v) : "v"(packed));
}

EXTENSION_CPP_AVX512 inline void narrow(const Float16& v, Half* p) {
  Packed16 packed;
  asm("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(v));
  std::memcpy(static_cast<void*>(p), &packed, sizeof packed);
}

EXTENSION_CPP_AVX512 inline void widen(const BFloat16* p, Float16& v) {
  Packed16 packed;
  std::memcpy(&packed, p, sizeof packed);
  // Move value i to the upper half of lane i. The mask sets the lower halves to zero.
  const Bits16 to_top = Bits16{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(v) : "x"(packed), "v"(to_top), "Yk"(0xaaaaaaaau));
}

EXTENSION_CPP_AVX512 inline void narrow(const Float16& v, BFloat16* p) {
  // Rounding could turn a NaN into infinity, so replace each NaN by one with no low bit set.
  Float16 rounded = v;
  asm("vfixupimmps $0, %1, %0, %0" : "+v"(rounded) : "v"(Bits16{} + 0x33));
  // Round to nearest by adding half of the last place. Ties go to even: leave out the lanes that
  // are even and have nothing below that half.
  uint16_t adds;
  asm("vptestmd %2, %1, %0" : "=Yk"(adds) : "v"(rounded), "v"(Bits16{} + 0x17fff));
  asm("vpaddd %1, %0, %0%{%2%}" : "+v"(rounded) : "v"(Bits16{} + 0x8000), "Yk"(adds));
  const Bits16 upper_halves = Bits16{0, 1, 2, 3, 4, 5, 6, 7} * 0x00040004 + 0x00030001;
  Packed16 packed;
  asm("vpermw %1, %2, %g0" : "=x"(packed) : "v"(rounded), "v"(upper_halves));
  std::memcpy(static_cast<void*>(p), &packed, sizeof packed);
}

// Sets all but the first `bytes` bytes of `v` to zero.
template <typename V>
EXTENSION_CPP_AVX512 void keep_first(int bytes, V& v) {
  asm("vmovdqu8 %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"((1ull << bytes) - 1));
}

// Loads the first `bytes` bytes of `v`, and sets the rest to zero. It reads no other memory.
template <typename V>
EXTENSION_CPP_AVX512 void load_first(const void* p, int bytes, V& v) {
  asm("vmovdqu8 %1, %0%{%2%}%{z%}"
      : "=v"(v)
      : "m"(*static_cast<const char (*)[sizeof v]>(p)), "Yk"((1ull << bytes) - 1));
}

// Stores the first `bytes` bytes of `v`. It writes no other memory.
template <typename V>
EXTENSION_CPP_AVX512 void store_first(const V& v, int bytes, void* p) {
  asm("vmovdqu8 %1, %0%{%2%}"
      : "+m"(*static_cast<char (*)[sizeof v]>(p))
      : "v"(v), "Yk"((1ull << bytes) - 1));
}
#endif

}  // namespace extension_cpp
