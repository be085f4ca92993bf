// Atomic operations, for the types that a GPU has them for, and fences.
#pragma once

#include "intrinsics.h"

namespace opwright {

template <class T>
using Bits =
    std::conditional_t<sizeof(T) <= 2, std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>,
                       std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <class Word>
OPWRIGHT_UNCHECKED Word peek(const Word* address) {
  return *address;
}

template <class Word>
OPWRIGHT_UNCHECKED void poke(Word* address, Word value) {
  *address = value;
}

// Sets *address to update(*address), and returns what was there. No other thread runs in between.
template <class T, class Function>
OPWRIGHT_INLINE T atomic_update(T* address, Update kind, Function update,
                                Scope scope = Scope::Device) {
  atomic_access(address, sizeof(T), kind, scope);
  auto* word = reinterpret_cast<Bits<T>*>(address);
  T old = __builtin_bit_cast(T, peek(word));
  poke(word, __builtin_bit_cast(Bits<T>, T(update(old))));
  return old;
}

}  // namespace opwright

// clang-format off
// These are templates only so that the compiler spends no time on the unused ones.
#define OPWRIGHT_ATOMIC(name, scope, T, kind, result, ...)                                         \
  template <int = 0> OPWRIGHT_INLINE T name(T* address, __VA_ARGS__) {                             \
    return atomic_update(address, opwright::Update::kind, [=](T old) { return result; },           \
                         opwright::Scope::scope);                                                  \
  }
#define OPWRIGHT_SCOPES(name, ...) OPWRIGHT_ATOMIC(name, Device, __VA_ARGS__)                      \
  OPWRIGHT_ATOMIC(name##_block, Block, __VA_ARGS__)                                                \
  OPWRIGHT_ATOMIC(name##_system, Device, __VA_ARGS__)
#define OPWRIGHT_ADD(T) OPWRIGHT_SCOPES(atomicAdd, T, Adds, old + value, T value)
#define OPWRIGHT_SUB(T) OPWRIGHT_SCOPES(atomicSub, T, Adds, old - value, T value)
#define OPWRIGHT_EXCH(T) OPWRIGHT_SCOPES(atomicExch, T, Replaces, value, T value)
#define OPWRIGHT_CAS(T)                                                                            \
  OPWRIGHT_SCOPES(atomicCAS, T, Compares, old == compare ? value : old, T compare, T value)
#define OPWRIGHT_LOGIC(T)                                                                          \
  OPWRIGHT_SCOPES(atomicMin, T, Compares, min(old, value), T value)                                \
  OPWRIGHT_SCOPES(atomicMax, T, Compares, max(old, value), T value)                                \
  OPWRIGHT_SCOPES(atomicAnd, T, Compares, old & value, T value)                                    \
  OPWRIGHT_SCOPES(atomicOr, T, Compares, old | value, T value)                                     \
  OPWRIGHT_SCOPES(atomicXor, T, Adds, old ^ value, T value)
#define OPWRIGHT_INTEGER(T) OPWRIGHT_ADD(T) OPWRIGHT_EXCH(T) OPWRIGHT_CAS(T) OPWRIGHT_LOGIC(T)

OPWRIGHT_INTEGER(int)                 OPWRIGHT_SUB(int)
OPWRIGHT_INTEGER(unsigned)            OPWRIGHT_SUB(unsigned)
OPWRIGHT_INTEGER(unsigned long long)  OPWRIGHT_LOGIC(long long)  OPWRIGHT_CAS(unsigned short)
OPWRIGHT_ADD(float)                   OPWRIGHT_EXCH(float)       OPWRIGHT_ADD(double)
OPWRIGHT_SCOPES(atomicInc, unsigned, Adds, old >= last ? 0 : old + 1, unsigned last)
OPWRIGHT_SCOPES(atomicDec, unsigned, Adds, old == 0 || old > last ? last : old - 1, unsigned last)

OPWRIGHT_INLINE void __threadfence_block() { opwright::fence(opwright::Scope::Block); }
OPWRIGHT_INLINE void __threadfence() { opwright::fence(opwright::Scope::Device); }
OPWRIGHT_INLINE void __threadfence_system() { opwright::fence(opwright::Scope::Device); }
// clang-format on
