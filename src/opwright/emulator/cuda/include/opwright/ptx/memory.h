// PTX's loads, stores, atomic operations, fences and asynchronous copies.
#pragma once

#include "opwright/ptx/floats.h"

namespace opwright::ptx {

template <uint64_t kWith>
OPWRIGHT_INLINE char* pointer(Register address) {
  return kWith & shared_   ? from_shared(address)
         : kWith & global_ ? from_global(address)
                           : reinterpret_cast<char*>(address);
}

template <uint64_t kWith, class T>
OPWRIGHT_INLINE Register cvta_(Register address) {
  if (!(kWith & shared_)) return address;
  return kWith & to_ ? to_shared(reinterpret_cast<char*>(address)) : Register(from_shared(address));
}

template <uint64_t kWith>
constexpr Scope kScope = kWith & cta_ ? Scope::Block : Scope::Device;

template <uint64_t kWith>
OPWRIGHT_INLINE void fence_() {
  fence(kScope<kWith>);
}

template <class T, size_t kCount>
struct alignas(kCount * sizeof(Stored<T>)) Vector {
  Stored<T> at[kCount];
};

template <uint64_t kWith, class T, size_t kCount>
OPWRIGHT_INLINE Registers<kCount> ld_(Register address) {
  const auto* from = reinterpret_cast<const Vector<T, kCount>*>(pointer<kWith>(address));
  expect_alignment(from, sizeof *from, "ld");
  Vector<T, kCount> loaded;
  if constexpr (kWith & (volatile_ | relaxed_ | acquire_)) {
    for (size_t i = 0; i < kCount; ++i) loaded.at[i] = ((const volatile Stored<T>*)from)[i];
  } else {
    memcpy(&loaded, from, sizeof loaded);
  }
  Registers<kCount> result;
  for (size_t i = 0; i < kCount; ++i) result.at[i] = loaded.at[i];
  return result;
}

template <uint64_t kWith, class T, size_t kCount>
OPWRIGHT_INLINE void st_(Register address, Registers<kCount> values) {
  auto* to = reinterpret_cast<Stored<T>*>(pointer<kWith>(address));
  Vector<T, kCount> stored;
  expect_alignment(to, sizeof stored, "st");
  if (kWith & release_) fence_<kWith>();
  for (size_t i = 0; i < kCount; ++i) {
    const Stored<T> value = stored.at[i] = values.at[i];
    if constexpr (kWith & (relaxed_ | release_)) {
      atomic_update(to + i, Update::Replaces, [=](auto) { return value; }, kScope<kWith>);
    } else if constexpr (kWith & volatile_) {
      static_cast<volatile Stored<T>*>(to)[i] = value;
    }
  }
  if (!(kWith & (relaxed_ | release_ | volatile_))) memcpy(to, &stored, sizeof stored);
}

template <Choice kHow, class T>
OPWRIGHT_INLINE Register combined(Register old, Register b, Register c = 0) {
  using enum Choice;
  if constexpr (kHow == add_) return ptx::add_<0, T>(old, b);
  if constexpr (kHow == min_) return ptx::min_<0, T>(old, b);
  if constexpr (kHow == max_) return ptx::max_<0, T>(old, b);
  const Stored<T> x = old, y = b;
  if (kHow == inc_) return x >= y ? 0 : x + 1;
  if (kHow == dec_) return x == 0 || x > y ? y : x - 1;
  if (kHow == cas_) return x == y ? c : x;
  return kHow == and_ ? x & y : kHow == or_ ? x | y : kHow == xor_ ? x ^ y : y;
}

// `red` is this, without the result.
template <uint64_t kWith, Choice kHow, class T>
OPWRIGHT_INLINE Register atom_(Register address, Register b, Register c = 0) {
  using enum Choice;
  constexpr bool kAdds = kHow == add_ || kHow == xor_ || kHow == inc_ || kHow == dec_;
  constexpr Update kKind = kHow == exch_ ? Update::Replaces
                           : kAdds       ? Update::Adds
                                         : Update::Compares;
  if (kWith & release_) fence_<kWith>();
  const auto update = [=](Register old) { return combined<kHow, T>(old, b, c); };
  return atomic_update((Stored<T>*)pointer<kWith>(address), kKind, update, kScope<kWith>);
}

OPWRIGHT_INLINE void cp_async_(Register to, Register from, u32 bytes, u32 source_bytes, bool is_cg,
                               Site site = {}) {
  if (is_cg && bytes != 16) trap("cp.async.cg copies 16 bytes. For fewer, use cp.async.ca", site);
  copy_async(from_shared(to), source_bytes ? from_global(from) : nullptr, bytes, source_bytes);
}

}  // namespace opwright::ptx

// clang-format off
OPWRIGHT_INLINE size_t __cvta_generic_to_shared(const void* p) { return opwright::to_shared(p); }
OPWRIGHT_INLINE void* __cvta_shared_to_generic(size_t a) { return opwright::from_shared(a); }
OPWRIGHT_INLINE size_t __cvta_generic_to_global(const void* p) { return size_t(p); }
OPWRIGHT_INLINE void* __cvta_global_to_generic(size_t a) { return (void*)a; }
OPWRIGHT_INLINE unsigned __isShared(const void* p) { return opwright::is_shared(p); }
// clang-format on
