// cuRAND's Philox and XORWOW generators in a kernel. They give the numbers that NVIDIA's give.
#pragma once

#include <cmath>

#include "cuda_runtime.h"

// The members have cuRAND's names and places, since programs copy a state and store it in tensors.
struct curandStateXORWOW {
  unsigned d, v[5];
  int boxmuller_flag, boxmuller_flag_double;
  float boxmuller_extra;
  double boxmuller_extra_double;
};

struct curandStatePhilox4_32_10 {
  uint4 ctr, output;
  uint2 key;
  unsigned STATE;  // how many numbers of `output` are used
  int boxmuller_flag, boxmuller_flag_double;
  float boxmuller_extra;
  double boxmuller_extra_double;
};

using curandState = curandStateXORWOW;
using curandState_t = curandStateXORWOW;
using curandStateXORWOW_t = curandStateXORWOW;
using curandStatePhilox4_32_10_t = curandStatePhilox4_32_10;

// ---- XORWOW ----

inline unsigned curand(curandState* state) {
  opwright::step_xorwow(state->v);
  return state->v[4] + (state->d += 362437);
}

namespace opwright {
inline void skip(curandState* state, uint64_t steps, int shift) {
  unsigned own[5];  // so that the accesses to the state are checked
  for (int i = 0; i < 5; ++i) own[i] = state->v[i];
  skip_xorwow(own, steps, shift);
  for (int i = 0; i < 5; ++i) state->v[i] = own[i];
}
}  // namespace opwright

inline void skipahead(unsigned long long n, curandState* state) {
  opwright::skip(state, n, 0), state->d += 362437 * unsigned(n);
}

inline void skipahead_sequence(unsigned long long n, curandState* state) {
  opwright::skip(state, n, 67);
}

inline void curand_init(uint64_t seed, uint64_t subsequence, uint64_t offset, curandState* state) {
  const unsigned low = 1099087573u * (unsigned(seed) ^ 0xaad26b49);
  const unsigned high = 2591861531u * (unsigned(seed >> 32) ^ 0xf7dcefdd);
  *state = {6615241 + high + low,
            {123456789 + low, 362436069 ^ low, 521288629 + high, 88675123 ^ high, 5783321 + low}};
  skipahead_sequence(subsequence, state), skipahead(offset, state);
}

// ---- Philox ----

inline uint4 curand_Philox4x32_10(uint4 c, uint2 key) {
  for (int round = 0; round < 10; ++round, key.x += 0x9e3779b9, key.y += 0xbb67ae85) {
    const uint64_t a = uint64_t{0xd2511f53} * c.x, b = uint64_t{0xcd9e8d57} * c.z;
    c = {unsigned(b >> 32) ^ c.y ^ key.x, unsigned(b), unsigned(a >> 32) ^ c.w ^ key.y,
         unsigned(a)};
  }
  return c;
}

namespace opwright {
inline void count_on(curandStatePhilox4_32_10* state, unsigned __int128 by) {
  state->ctr = __builtin_bit_cast(uint4, __builtin_bit_cast(unsigned __int128, state->ctr) + by);
  state->output = curand_Philox4x32_10(state->ctr, state->key);
}
}  // namespace opwright

inline void skipahead(unsigned long long n, curandStatePhilox4_32_10* state) {
  const unsigned used = state->STATE + n % 4;
  state->STATE = used % 4;
  if (n / 4 + used / 4) opwright::count_on(state, n / 4 + used / 4);
}

inline void skipahead_sequence(unsigned long long n, curandStatePhilox4_32_10* state) {
  opwright::count_on(state, static_cast<unsigned __int128>(n) << 64);
}

inline void curand_init(uint64_t seed, uint64_t subsequence, uint64_t offset,
                        curandStatePhilox4_32_10* state) {
  *state = {.key = {unsigned(seed), unsigned(seed >> 32)}};
  skipahead_sequence(subsequence, state), skipahead(offset, state);
}

inline unsigned curand(curandStatePhilox4_32_10* state) {
  const unsigned result = (&state->output.x)[state->STATE % 4];
  return skipahead(1, state), result;
}

// ---- Distributions. Braces evaluate their items in order. ----

// clang-format off
namespace opwright {
inline float unit(unsigned bits, float range = 1) { return bits * (0x1p-32f * range) + 0x1p-33f * range; }
inline double unit_double(auto* state) {
  const uint64_t low = curand(state);
  return (low ^ uint64_t{curand(state)} << 21) * 0x1p-53 + 0x1p-54;
}

// Box and Muller's method makes two numbers, so the second is kept for the next call.
template <class T> T one_of_two(int& has_spare, T& spare, auto make) {
  if (!(has_spare = !has_spare)) return spare;
  const auto both = make();
  return spare = both.y, both.x;
}
}  // namespace opwright

inline uint4 curand4(curandStatePhilox4_32_10* s) { return {curand(s), curand(s), curand(s), curand(s)}; }
inline float curand_uniform(auto* s) { return opwright::unit(curand(s)); }
inline float4 curand_uniform4(curandStatePhilox4_32_10* s) { return {curand_uniform(s), curand_uniform(s), curand_uniform(s), curand_uniform(s)}; }
inline double curand_uniform_double(curandState* s) { return opwright::unit_double(s); }
inline double curand_uniform_double(curandStatePhilox4_32_10* s) { return curand(s) * 0x1p-32 + 0x1p-32; }
inline double2 curand_uniform2_double(curandStatePhilox4_32_10* s) { return {opwright::unit_double(s), opwright::unit_double(s)}; }

inline float2 curand_normal2(auto* s) {
  const float radius = std::sqrt(-2 * std::log(curand_uniform(s))), angle = opwright::unit(curand(s), 6.2831855f);
  return {std::sin(angle) * radius, std::cos(angle) * radius};
}
inline double2 curand_normal2_double(auto* s) {
  const double radius = std::sqrt(-2 * std::log(opwright::unit_double(s))), angle = 2 * opwright::unit_double(s) * M_PI;
  return {std::sin(angle) * radius, std::cos(angle) * radius};
}
inline float4 curand_normal4(curandStatePhilox4_32_10* s) {
  const float2 a = curand_normal2(s), b = curand_normal2(s);
  return {a.x, a.y, b.x, b.y};
}
inline float curand_normal(auto* s) { return opwright::one_of_two(s->boxmuller_flag, s->boxmuller_extra, [=] { return curand_normal2(s); }); }
inline double curand_normal_double(auto* s) { return opwright::one_of_two(s->boxmuller_flag_double, s->boxmuller_extra_double, [=] { return curand_normal2_double(s); }); }
// clang-format on
