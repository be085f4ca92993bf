// PTX's instructions for integers and bits.
#pragma once

#include "opwright/ptx/registers.h"

namespace opwright::ptx {

template <Integer T>
constexpr T clamped(__int128 x) {
  using Limits = std::numeric_limits<T>;
  return x < Limits::min() ? Limits::min() : x > Limits::max() ? Limits::max() : T(x);
}

template <uint64_t kWith, Integer T>
constexpr Register narrowed(__int128 x) {
  return kWith & sat_ ? clamped<T>(x) : T(x);
}

template <uint64_t kWith, Integer T>
constexpr Register product(T a, T b) {
  const unsigned __int128 whole = (unsigned __int128)a * b;
  return kWith & wide_ ? Register(whole) : T(kWith & hi_ ? whole >> kBitsOf<T> : whole);
}

constexpr Register ones(Register count) {
  return count < 64 ? (Register{1} << count) - 1 : ~Register{0};
}

// A field that reaches past the top is filled with zeros, or with the sign.
template <Integer T>
constexpr T field_of(T word, uint8_t start, uint8_t length) {
  const Register field = Register(__int128(word) >> (start < 64 ? start : 64)) & ones(length);
  const bool is_negative =
      std::is_signed_v<T> && length && field >> (length < 64 ? length - 1 : 63);
  return is_negative ? field | ~ones(length) : field;
}

constexpr Register with_field(Register field, Register word, uint8_t start, uint8_t length) {
  return start > 63 ? word : (word & ~(ones(length) << start)) | (field & ones(length)) << start;
}

template <uint64_t kWith, Integer T>
constexpr uint32_t highest_bit(T word) {
  const Register bits = word < 0 ? T(~word) : word;
  if (!bits) return ~0u;
  return kWith & shiftamt_ ? __builtin_clzll(bits) - (64 - kBitsOf<T>) : 63 - __builtin_clzll(bits);
}

// Bit number 4a + 2b + c of the table is the result for the bits a, b and c.
constexpr uint32_t looked_up(uint32_t a, uint32_t b, uint32_t c, uint8_t table) {
  uint32_t word = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) word |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return word;
}

// Each digit picks one of eight bytes. Its top bit asks for that byte's sign in place of the byte.
inline uint32_t permuted(uint32_t low, uint32_t high, uint32_t digits) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i, digits >>= 4) {
    const int8_t byte = join(high, low) >> 8 * (digits & 7);
    word |= uint32_t(uint8_t(digits & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return word;
}

template <uint64_t kWith>
inline uint32_t funnelled(uint32_t low, uint32_t high, uint32_t shift) {
  shift = kWith & clamp_ ? min(shift, 32u) : shift % 32;
  return join(high, low) >> (kWith & l_ ? 32 - shift : shift);
}

// clang-format off
OPWRIGHT_PTX(add, Integer, narrowed<kWith, T>(__int128(T(a)) + T(b)))
OPWRIGHT_PTX(sub, Integer, narrowed<kWith, T>(__int128(T(a)) - T(b)))
OPWRIGHT_PTX(mul, Integer, product<kWith, T>(a, b))
OPWRIGHT_PTX(mad, Integer, kWith & wide_ ? product<kWith, T>(a, b) + c : T(product<kWith, T>(a, b) + c))
OPWRIGHT_PTX(div, Integer, T(T(a) / T(b)))
OPWRIGHT_PTX(rem, Integer, T(T(a) % T(b)))
OPWRIGHT_PTX(neg, Integer, T(-a))
OPWRIGHT_PTX(abs, Integer, T(T(a) < 0 ? -a : a))
OPWRIGHT_PTX(min, Integer, T(T(a) < T(b) ? a : b))
OPWRIGHT_PTX(max, Integer, T(T(a) > T(b) ? a : b))
OPWRIGHT_PTX(and, Integer, T(a & b))
OPWRIGHT_PTX(or, Integer, T(a | b))
OPWRIGHT_PTX(xor, Integer, T(a ^ b))
OPWRIGHT_PTX(not, Integer, T(~a))
OPWRIGHT_PTX(shl, Integer, u32(b) < 64 ? T(a << u32(b)) : 0)  // a wide shift is defined here
OPWRIGHT_PTX(shr, Integer, T(__int128(T(a)) >> min(u32(b), 64u)))
OPWRIGHT_PTX(shf, Integer, funnelled<kWith>(a, b, c))
OPWRIGHT_PTX(lop3, Integer, looked_up(a, b, c, d))
OPWRIGHT_PTX(prmt, Integer, permuted(a, b, c))
OPWRIGHT_PTX(bfe, Integer, field_of<T>(a, b, c))
OPWRIGHT_PTX(bfi, Integer, T(with_field(a, b, c, d)))
OPWRIGHT_PTX(bfind, Integer, highest_bit<kWith, T>(a))
OPWRIGHT_PTX(popc, Integer, __popcll(T(a)))
OPWRIGHT_PTX(clz, Integer, __clzll(T(a)) - (64 - kBitsOf<T>))
OPWRIGHT_PTX(brev, Integer, __brevll(a) >> (64 - kBitsOf<T>))
// clang-format on

template <uint64_t kWith, Integer A, Integer B>
OPWRIGHT_INLINE Register dp4a_(Register a, Register b, Register c) {
  return dot<std::conditional_t<std::is_signed_v<A>, s8, u8>,
             std::conditional_t<std::is_signed_v<B>, s8, u8>>(a, b, c);
}

}  // namespace opwright::ptx
