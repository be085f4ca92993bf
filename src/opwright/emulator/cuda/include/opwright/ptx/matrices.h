// The tensor cores: which lane holds which element, their product, and ldmatrix. mma.h uses these.
#pragma once

#include "opwright/ptx/memory.h"

namespace opwright::ptx {

enum class Element { f16, bf16, tf32, f32, f64, s32, s8, u8, s4, u4, e4m3, e5m2 };
enum class Role { A, B, C };  // in A times B plus C

struct Shape {
  int m, n, k;
};

struct Place {
  int row, column;
};

OPWRIGHT_INLINE constexpr int bits_of(Element element) {
  using enum Element;
  return element == f64                      ? 64
         : element == f16 || element == bf16 ? 16
         : element < s8                      ? 32
         : element == s4 || element == u4    ? 4
                                             : 8;
}

// Where a lane's element number `i` lies, as in the PTX manual's sections on matrix fragments.
//
// A matrix is cut into pieces of eight rows, or for B of eight columns, and each register holds a
// part of one piece. Four neighbouring lanes share a row, and each has some neighbouring elements
// of it. wmma's larger shapes repeat that, and its 8 by 32 is the transpose of its 32 by 8.
OPWRIGHT_INLINE Place place_of(Role role, Shape shape, Element element, int lane, int i) {
  const bool is_turned = shape.n == 32;
  if (is_turned) shape = {32, 8, shape.k};
  if (is_turned && role != Role::C) role = role == Role::A ? Role::B : Role::A;
  const int run = role == Role::C ? 2 : bits_of(element) < 32 ? 32 / bits_of(element) : 1;
  const int group = lane / 4, along = lane % 4 * run + i % run, piece = i / run;
  const int down = shape.m == 8 ? 1 : 2, deep = shape.k / (4 * run);
  Place place;
  if (role == Role::A) {
    const int repeat = piece / (down * deep) % (shape.m / (8 * down));
    place = {16 * repeat + 8 * (piece % down) + group, piece / down % deep * 4 * run + along};
  } else if (role == Role::B) {
    place = {piece % deep * 4 * run + along, piece / deep % (shape.n / 8) * 8 + group};
  } else {
    const int pieces = shape.m / 8;
    place = {piece % pieces * 8 + group, piece / pieces * 8 + along};
  }
  return is_turned ? Place{place.column, place.row} : place;
}

// One lane's elements of a matrix, side by side.
struct Fragment {
  const void* data;
  Element element;
};

OPWRIGHT_UNCHECKED inline double element_at(Fragment fragment, int i) {
  const int bits = bits_of(fragment.element);
  uint64_t code = 0;
  for (int byte = 0; byte * 8 < bits; ++byte) {
    code |= uint64_t(static_cast<const uint8_t*>(fragment.data)[i * bits / 8 + byte]) << 8 * byte;
  }
  if (bits == 4) code = code >> i % 2 * 4 & 15;
  switch (fragment.element) {
      // clang-format off
    case Element::f16: return Float16::decode(code);
    case Element::bf16: return BrainFloat16::decode(code);
    case Element::tf32: return __uint_as_float(code & ~0x1fff);  // the last 13 bits are ignored
    case Element::f32: return __uint_as_float(code);
    case Element::f64: return __longlong_as_double(code);
    case Element::s32: return int32_t(code);
    case Element::s8: return int8_t(code);
    case Element::s4: return int(code ^ 8) - 8;
    case Element::e4m3: return E4M3::decode(code);
    case Element::e5m2: return E5M2::decode(code);
    default: return code;
      // clang-format on
  }
}

// d = a times b plus c, for the whole warp. It adds in double and rounds once, and a GPU keeps
// fewer bits. `d` may be `c`.
OPWRIGHT_UNCHECKED inline void multiply(const char* name, Shape shape, Fragment a, Fragment b,
                                        Fragment c, void* d, Element result, bool saturates) {
  double* const left = static_cast<double*>(warp_room());
  double* const right = left + shape.m * shape.k;
  const int me = lane();
  uint64_t hash = 0;
  for (int i = 0; i < shape.m * shape.k / 32; ++i) {
    const Place at = place_of(Role::A, shape, a.element, me, i);
    hash = 31 * hash + __double_as_longlong(left[at.row * shape.k + at.column] = element_at(a, i));
  }
  for (int i = 0; i < shape.k * shape.n / 32; ++i) {
    const Place at = place_of(Role::B, shape, b.element, me, i);
    hash = 31 * hash + __double_as_longlong(right[at.column * shape.k + at.row] = element_at(b, i));
  }
  warp_instruction(name, hash ^ hash >> 32, false);
  double sums[8];
  for (int i = 0; i < shape.m * shape.n / 32; ++i) {
    const Place at = place_of(Role::C, shape, result, me, i);
    const double *row = left + at.row * shape.k, *column = right + at.column * shape.k;
    sums[i] = element_at(c, i);
    for (int k = 0; k < shape.k; ++k) sums[i] += row[k] * column[k];
  }
  for (int i = 0; i < shape.m * shape.n / 32; ++i) {
    const double sum = sums[i];
    if (result == Element::f16) static_cast<u16*>(d)[i] = Float16::encode(sum);
    if (result == Element::f32) static_cast<float*>(d)[i] = sum;
    if (result == Element::f64) static_cast<double*>(d)[i] = sum;
    if (result == Element::s32)
      static_cast<s32*>(d)[i] = saturates ? saturated<s32>(sum) : s64(sum);
  }
}

template <Element kElement, size_t kCount>
struct Words {
  std::conditional_t<kElement == Element::f64, u64, u32> at[kCount];
  Words() = default;
  OPWRIGHT_INLINE Words(Registers<kCount> given) {
    for (size_t i = 0; i < kCount; ++i) at[i] = given.at[i];
  }
};

template <uint64_t kWith, int kM, int kK, Element kD, Element kA, Element kB, Element kC,
          size_t kAs, size_t kBs, size_t kCs>
OPWRIGHT_INLINE Registers<kCs> mma_(Registers<kAs> a, Registers<kBs> b, Registers<kCs> c) {
  const Words<kA, kAs> left = a;
  const Words<kB, kBs> right = b;
  Words<kC, kCs> sums = c;
  multiply("mma.sync", {kM, 8, kK}, {left.at, kA}, {right.at, kB}, {sums.at, kC}, sums.at, kD,
           kWith & satfinite_);
  for (size_t i = 0; i < kCs; ++i) c.at[i] = sums.at[i];
  return c;
}

// `rows` has matrices of 8 by 8 elements of 16 bits. Returns this lane's two elements of one.
OPWRIGHT_UNCHECKED inline u32 pair_of(const void* rows, int matrix, bool is_transposed) {
  const u16* all = static_cast<const u16*>(rows) + 64 * matrix;
  const int group = lane() / 4, along = lane() % 4 * 2;
  const int first = is_transposed ? 8 * along + group : 8 * group + along;
  return all[first] | u32(all[first + (is_transposed ? 8 : 1)]) << 16;
}

// Lanes 0 to 7 give the rows of the first matrix, the next eight those of the second, and so on.
template <uint64_t kWith, class T, size_t kCount>
OPWRIGHT_INLINE Registers<kCount> ldmatrix_(Register address) {
  u64* const rows = static_cast<u64*>(warp_room());
  u64 hash = 0;
  if (lane() < 8 * kCount) {
    const char* row = pointer<kWith>(address);
    if (!(kWith & shared_) && !is_shared(row)) from_shared(0);  // which is a fault
    expect_alignment(row, 16, "a row for ldmatrix");
    read_tile(rows + 2 * lane(), row, 16);
    hash = peek(rows + 2 * lane()) * 31 + peek(rows + 2 * lane() + 1);
  }
  warp_instruction("ldmatrix", hash, false);
  Registers<kCount> result;
  for (size_t i = 0; i < kCount; ++i) result.at[i] = pair_of(rows, i, kWith & trans_);
  return result;
}

template <uint64_t kWith, class T>
OPWRIGHT_INLINE Register movmatrix_(u32 pair) {
  u32* const rows = static_cast<u32*>(warp_room());
  poke(rows + lane(), pair);
  warp_instruction("movmatrix", pair, false);
  return pair_of(rows, 0, true);
}

}  // namespace opwright::ptx
