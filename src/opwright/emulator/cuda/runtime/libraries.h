// What the stand-ins for CUB, Thrust and cuRAND need of the runtime.
#pragma once

namespace opwright {
namespace {

// A step of XORWOW is linear in its 160 bits. A matrix here holds what becomes of each bit.
using Xorwow = std::array<unsigned, 5>;
using XorwowMatrix = std::array<Xorwow, 160>;

Xorwow times(const XorwowMatrix& matrix, const Xorwow& state) {
  Xorwow result{};
  for (size_t bit = 0; bit < matrix.size(); ++bit) {
    const unsigned is_set = -(state[bit / 32] >> bit % 32 & 1);
    for (size_t i = 0; i < result.size(); ++i) result[i] ^= matrix[bit][i] & is_set;
  }
  return result;
}

// The matrices of 1, 2, 4, ... steps.
std::vector<XorwowMatrix> xorwow_powers() {
  std::vector<XorwowMatrix> powers(67 + 64);
  for (size_t bit = 0; bit < 160; ++bit) {
    powers[0][bit][bit / 32] = 1u << bit % 32;
    step_xorwow(powers[0][bit].data());
  }
  for (size_t k = 1; k < powers.size(); ++k) {
    for (size_t bit = 0; bit < 160; ++bit)
      powers[k][bit] = times(powers[k - 1], powers[k - 1][bit]);
  }
  return powers;
}

}  // namespace

void skip_xorwow(unsigned* state, uint64_t steps, int shift) {
  std::optional<Busy> busy;
  if (in_kernel()) busy.emplace();
  static const auto powers = xorwow_powers();
  Xorwow bits;
  std::copy_n(state, bits.size(), bits.begin());
  for (; steps; steps &= steps - 1) bits = times(powers[shift + std::countr_zero(steps)], bits);
  std::ranges::copy(bits, state);
}

void leave_kernel() {
  check_stored_values();
  watched_stack = 0;
}

void* scratch(size_t bytes) {
  if (!in_kernel()) return std::malloc(bytes);
  const Busy busy;
  const auto begin = uintptr_t(std::malloc(bytes + 1));
  allow({begin, begin + bytes + 1, Space::Unchecked, "a library's own memory", kBoth});
  return reinterpret_cast<void*>(begin);
}

void free_scratch(void* memory) {
  if (!in_kernel()) return std::free(memory);
  const Busy busy;
  usable.erase(uintptr_t(memory)), std::free(memory);
}

}  // namespace opwright
