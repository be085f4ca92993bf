// What ptx.py builds an `asm` statement from. Each register is 64 bits, of which an instruction
// uses as many as its type has. An instruction is a function template of its modifiers and its
// types.
#pragma once

#include "opwright/small_float.h"

namespace opwright::ptx {

using Register = uint64_t;

template <size_t kCount>
struct Registers {
  Register at[kCount];
};

// The modifiers that change what an instruction does. Each name has an underscore added.
// clang-format off
enum : uint64_t {
  rz_ = 1 << 0, rm_ = 1 << 1, rp_ = 1 << 2, rna_ = 1 << 3, integral_ = 1 << 4, ftz_ = 1 << 5,
  sat_ = 1 << 6, satfinite_ = 1 << 7, relu_ = 1 << 8, NaN_ = 1 << 9, hi_ = 1 << 10,
  wide_ = 1 << 11, l_ = 1 << 12, clamp_ = 1 << 13, shiftamt_ = 1 << 14, shared_ = 1 << 15,
  global_ = 1 << 16, to_ = 1 << 17, volatile_ = 1 << 18, relaxed_ = 1 << 19, acquire_ = 1 << 20,
  release_ = 1 << 21, cta_ = 1 << 22, trans_ = 1 << 23, arrive_ = 1 << 24,
  rni_ = integral_, rzi_ = integral_ | rz_, rmi_ = integral_ | rm_, rpi_ = integral_ | rp_,
  acq_rel_ = acquire_ | release_, cv_ = volatile_, wt_ = volatile_,
};

// A modifier that chooses one of several operations.
enum class Choice {
  eq_, ne_, lt_, le_, gt_, ge_, lo_, ls_, hi_, hs_, equ_, neu_, ltu_, leu_, gtu_, geu_, num_, nan_,
  add_, min_, max_, and_, or_, xor_, exch_, cas_, inc_, dec_,
  up_, down_, bfly_, idx_, all_, any_, uni_, ballot_,
};

// A floating-point type, which may be a pair. floats.h gives these their arithmetic.
template <class Format_, int kBits_, int kCount_ = 1>
struct Real {
  using Format = Format_;
  static constexpr int kBits = kBits_, kCount = kCount_;
};

using b8 = uint8_t; using b16 = uint16_t; using b32 = uint32_t; using b64 = uint64_t;
using u8 = uint8_t; using u16 = uint16_t; using u32 = uint32_t; using u64 = uint64_t;
using s8 = int8_t;  using s16 = int16_t;  using s32 = int32_t;  using s64 = int64_t;
using pred = uint8_t;  // of which only the last bit counts
using f32 = Real<float, 32>;          using f64 = Real<double, 64>;
using f16 = Real<Float16, 16>;        using f16x2 = Real<Float16, 16, 2>;
using bf16 = Real<BrainFloat16, 16>;  using bf16x2 = Real<BrainFloat16, 16, 2>;
using e4m3x2 = Real<E4M3, 8, 2>;      using e5m2x2 = Real<E5M2, 8, 2>;
struct tf32 : f32 {};
// clang-format on

template <class T>
concept Integer = std::is_integral_v<T>;
template <class T>
concept Floating = requires { T::kBits; };

template <class T>
constexpr int kBitsOf = 8 * sizeof(T);
template <Floating T>
constexpr int kBitsOf<T> = T::kBits * T::kCount;

// The type that has T's size in memory, and that extends to a register as T does.
template <class T>
using Stored = std::conditional_t<Integer<T>, T, Bits<char[kBitsOf<T> / 8]>>;

template <class T>
OPWRIGHT_INLINE Register input(T value) {
  if constexpr (std::is_integral_v<T> || std::is_enum_v<T> || std::is_pointer_v<T>) {
    return (Register)value;
  } else {
    return __builtin_bit_cast(Bits<T>, value);
  }
}

OPWRIGHT_INLINE Register unset_register(const char* name, Site site = {}) {
  return unset_bits(name, site.file, site.line, false);
}

// It stores its register in the variable when the statement ends.
template <class T>
struct Output {
  T& variable;
  Register bits;
  OPWRIGHT_INLINE operator Register&() { return bits; }
  OPWRIGHT_INLINE ~Output() {
    using Plain = std::remove_cv_t<T>;
    variable = __builtin_bit_cast(Plain, Bits<Plain>(bits));
  }
};

template <class T>
OPWRIGHT_INLINE Output<T> output(T& variable) {  // "=r"
  return {variable, 0};
}

template <class T>
OPWRIGHT_INLINE Output<T> doubtful_output(T& variable, Site site = {}) {  // which may stay unset
  return {variable, unset_register("an output of the asm statement", site)};
}

template <class T>
OPWRIGHT_INLINE Output<T> update(T& variable) {  // "+r"
  return {variable, input(variable)};
}

// The first part of a vector is the lowest.
template <class T, size_t kCount>
OPWRIGHT_INLINE Register pack(Registers<kCount> parts) {
  constexpr int kPart = kBitsOf<T> / kCount;
  Register whole = 0;
  for (size_t i = 0; i < kCount; ++i) whole |= (parts.at[i] & ~0ull >> (64 - kPart)) << kPart * i;
  return whole;
}

template <class T, size_t kCount>
OPWRIGHT_INLINE Registers<kCount> unpack(Register whole) {
  Registers<kCount> parts;
  for (size_t i = 0; i < kCount; ++i) parts.at[i] = whole >> kBitsOf<T> / kCount * i;
  return parts;
}

// Defines an instruction of up to four operands. `T` is its type, and `kWith` its modifiers.
#define OPWRIGHT_PTX(name, Concept, ...)                                                         \
  template <uint64_t kWith, Concept T>                                                           \
  OPWRIGHT_INLINE Register name##_(Register a, Register b = 0, Register c = 0, Register d = 0) { \
    return __VA_ARGS__;                                                                          \
  }

OPWRIGHT_PTX(mov, class, Stored<T>(a))
OPWRIGHT_PTX(selp, class, Stored<T>(c & 1 ? a : b))

}  // namespace opwright::ptx
