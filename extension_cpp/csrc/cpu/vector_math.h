// Support file: `opwright update` replaces it, unless you have edited it.
// Operations that the compilers' vector types lack: maximum, shuffles, and exp.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/convert.h"

namespace extension_cpp {

// A lane is one element of a vector.
template <typename V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <typename V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
// The result of comparing two Vs: a vector of integers with V's lane size and count. True is -1.
template <typename V>
using Mask = decltype(V{} < V{});

// Lane-wise minimum and maximum. Both return the lane of `b` where either lane is NaN.
template <typename V>
V smaller(V a, V b) {
  return a < b ? a : b;
}
template <typename V>
V larger(V a, V b) {
  return a > b ? a : b;
}

// Selects lanes I... from `a` and `b`, numbering the lanes as if `a` and `b` were one long vector.
template <int... I, typename V>
V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, Mask<V>{I...});
#endif
}

// Lane i changes places with lane i ^ Distance.
template <int Distance, typename V, int... I>
V swap_lanes(V v, std::integer_sequence<int, I...>) {
  return shuffle<(I ^ Distance)...>(v, v);
}

// Reduces with `combine`: each lane gets the reduction of all lanes a multiple of `period` away.
// `period` is a power of two. If it is 1, every lane gets the reduction of the whole vector.
template <typename V, typename Combine, int Distance = kLanes<V> / 2>
V fold_lanes(V v, int64_t period, Combine combine) {
  if constexpr (Distance > 0) {
    if (Distance < period) return v;
    v = combine(v, swap_lanes<Distance>(v, std::make_integer_sequence<int, kLanes<V>>()));
    return fold_lanes<V, Combine, Distance / 2>(v, period, combine);
  }
  return v;
}

template <typename V, typename B, typename C>
void multiply_add_in_place(V& a, const B& b, const C& c) {
  a = a * b + c;
}
#ifdef EXTENSION_CPP_AVX2
template <typename B, typename C>
EXTENSION_CPP_AVX2 void multiply_add_in_place(Float8& a, const B& b, const C& c) {
  // Subtracting a vector of zeros broadcasts a scalar to every lane. Do it here: in the caller,
  // where AVX2 is not yet enabled, g++ would broadcast one lane at a time.
  asm("vfmadd213ps %2, %1, %0" : "+x"(a) : "x"(b - Float8{}), "x"(c - Float8{}));
}
template <typename B, typename C>
EXTENSION_CPP_AVX512 void multiply_add_in_place(Float16& a, const B& b, const C& c) {
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b - Float16{}), "v"(c - Float16{}));
}
#endif

// a * b + c, where b and c may be numbers. With AVX it is one instruction, which rounds once.
template <typename V, typename B, typename C>
V multiply_add(V a, B b, C c) {
  multiply_add_in_place(a, b, c);
  return a;
}

// Sums terms K to Last of the Taylor series of exp(r), divided by r^K. The terms are evaluated in
// independent pairs, so that the CPU can overlap them.
template <int K, int Last, typename V>
V exp_series(V r, double factorial) {
  const V pair = multiply_add(r, Lane<V>(1 / (factorial * (K + 1))), Lane<V>(1 / factorial));
  if constexpr (K + 1 == Last) {
    return pair;
  } else {
    return multiply_add(exp_series<K + 2, Last>(r, factorial * (K + 1) * (K + 2)), r * r, pair);
  }
}

// exp(x) for x <= 0, which is what a softmax needs. NaN stays NaN, and a result that is too small
// for a normal float is 0. It splits x into n ln 2 + r, so that exp(x) = 2^n exp(r).
template <typename V>
EXTENSION_CPP_INLINE V exp_nonpositive(V x) {
  using A = Lane<V>;
  constexpr int fraction_bits = std::numeric_limits<A>::digits - 1;
  constexpr int bias = std::numeric_limits<A>::max_exponent - 1;
  constexpr double ln2 = 0.693147180559945309;
  // Adding `large` leaves no bits for a fraction, so it rounds x / ln 2 to the integer n. The
  // lowest bits of the sum then hold n + bias.
  constexpr A large = A(3ll << (fraction_bits - 1)) + bias;
  const V rounded = multiply_add(x, A(1 / ln2), large), n = rounded - large;
  // ln 2 in two parts. The first has so few bits that its product with n is exact.
  const V r = multiply_add(n, A(2.12194440054690583e-4), multiply_add(n, A(-0.693359375), x));
  const V exp_r = multiply_add(exp_series<2, sizeof(A) == 4 ? 7 : 13>(r, 2), r * r, r) + 1;
  const V two_to_n = (V)((Mask<V>)rounded << fraction_bits);
  return (V)((Mask<V>)(exp_r * two_to_n) & ~(x < A((1 - bias) * ln2)));
}

// For the single elements that are left after the last whole vector.
inline float exp_nonpositive(float x) {
  return std::exp(x);
}
inline double exp_nonpositive(double x) {
  return std::exp(x);
}

}  // namespace extension_cpp
