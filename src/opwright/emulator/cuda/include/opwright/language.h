// CUDA's keywords, and what rewrite.py puts in place of `<<<>>>` and `__shared__`.
#pragma once

#include <new>
#include <tuple>
#include <type_traits>
#include <utility>

#include "opwright/runtime.h"

// rewrite.py deals with __global__, __shared__, __launch_bounds__ and __noinline__, and in a .cu
// file with the next two.
#ifndef __device__
#define __host__
#define __device__
#endif
#define __constant__
#define __managed__
#define __grid_constant__
#define __maxnreg__(registers)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(test) ((void)0)
#define __restrict__  // or the compiler could keep a value from before a barrier

#define __assert_fail opwright_assert_fail
extern "C" __attribute__((noreturn)) void opwright_assert_fail(const char*, const char*, unsigned,
                                                               const char*) noexcept;
#define __assert_rtn(function, file, line, test) opwright_assert_fail(test, file, line, function)

#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr int warpSize = opwright::kWarpSize;

inline void __syncthreads(opwright::Site site = {}) {
  opwright::block_barrier(false, site);
}

inline int __syncthreads_count(int vote, opwright::Site site = {}) {
  return opwright::block_barrier(vote, site).yes;
}

inline int __syncthreads_or(int vote, opwright::Site site = {}) {
  return __syncthreads_count(vote, site) != 0;
}

inline int __syncthreads_and(int vote, opwright::Site site = {}) {
  return __syncthreads_count(!vote, site) == 0;
}

[[noreturn]] inline void __trap(opwright::Site site = {}) {
  opwright::trap("the kernel called __trap()", site);
}

namespace opwright {

// Room for a __shared__ variable. Its constructor does not run, and an overrun hits nothing else.
template <typename T>
union Shared {
  char bytes[sizeof(T) + 2 * kSharedMargin + 128];
  struct {
    char margin[kSharedMargin];
    alignas(128) std::remove_const_t<T> value;
  } in;
};

// A constant expression may not read padding, so this is one only for a type that has none.
template <typename T>
constexpr bool read_each_byte(T value) {
  struct Bytes {
    unsigned char of[sizeof(T)];
  };
  int sum = 0;
  for (const int byte : __builtin_bit_cast(Bytes, value).of) sum += byte;
  return sum >= 0;
}

template <typename T>
concept Unpadded =
    std::is_scalar_v<T> || std::is_union_v<T> || std::has_unique_object_representations_v<T> ||
    requires { typename std::bool_constant<read_each_byte(T{})>; };

// A struct that gives some of its members an initial value, and may be constructed twice.
template <typename T>
concept PartlySet = std::is_trivially_copyable_v<T> && !std::is_trivial_v<T> && requires {
  new T;
  typename std::bool_constant<(T{}, true)>;
};

// unset.py calls this for a local variable that has no initial value.
template <typename T>
[[gnu::always_inline]] constexpr void unset(T& variable, const char* name, Site site = {}) {
  using Plain = std::remove_cv_t<T>;
  using Element = std::remove_all_extents_t<Plain>;
  if (std::is_constant_evaluated() || (std::is_const_v<T> && !std::is_scalar_v<T>)) return;
  auto* const plain = const_cast<Plain*>(__builtin_addressof(variable));
  if constexpr (std::is_integral_v<Element>) {
    const Element value = unset_bits(name, site.file, site.line, true);
    for (size_t i = 0; i < sizeof(T) / sizeof value; ++i)
      static_cast<Element*>(static_cast<void*>(plain))[i] = value;
  } else if constexpr (std::is_trivial_v<Plain> || PartlySet<Element>) {
    const int byte = unset_bits(name, site.file, site.line, false);
    // Padding must not get the bits, since it may be stored with the rest.
#if __has_builtin(__builtin_clear_padding)
    __builtin_memset(plain, byte, sizeof(T));
    __builtin_clear_padding(plain);
#else
    if (Unpadded<Element>) __builtin_memset(plain, byte, sizeof(T));
#endif
    if constexpr (PartlySet<Element>) ::new (plain) Plain;
  }
}

// The same for a member, in a constructor. It takes an address, because a member may be packed.
template <typename T>
[[gnu::always_inline]] constexpr void unset_member(const volatile void* member, const char* name,
                                                   Site site = {}) {
  if constexpr (std::is_trivial_v<T> && !std::is_empty_v<T> && requires {
                  T{};
                  requires sizeof(T) > 0;
                }) {
    if (std::is_constant_evaluated()) return;
    std::remove_cv_t<T> value{};
    unset(value, name, site);
    __builtin_memcpy(const_cast<void*>(member), &value, sizeof(T));
  }
}

// The same as an initial value, for the head of a `for` loop.
template <typename T>
[[gnu::always_inline]] constexpr T unset_value(const char* name, Site site = {}) {
  T value;
  return unset(value, name, site), value;
}

struct Configured {
  Config config;
  Site site;
};

inline Configured configure(Site site, dim3 grid, dim3 block, size_t shared_bytes = 0,
                            cudaStream_t stream = nullptr) {
  return {{grid, block, shared_bytes, stream}, site};
}

// `call` calls the kernel with any arguments, and so lets them choose among templates. They are
// evaluated once, and each thread gets a copy.
template <typename Call>
struct Launcher {
  Call call;
  const char* name;
  Configured configured;
  const void* function = nullptr;

  template <typename... Arguments>
    requires std::is_invocable_v<const Call&, std::decay_t<Arguments>&...>
  void operator()(Arguments&&... arguments) const {
    struct Closure {
      std::tuple<std::decay_t<Arguments>...> arguments;
      Call call;
    } closure{{std::forward<Arguments>(arguments)...}, call};
    const auto run = [](const void* data) {
      auto& closure = *static_cast<Closure*>(const_cast<void*>(data));
      std::apply(closure.call, closure.arguments);
    };
    launch({configured.config, name, configured.site, function, run, &closure, sizeof closure});
  }
};

// Where the name alone says which function it is, `0` and `{1, 2}` can be arguments too.
template <typename Call, typename... Parameters>
struct TypedLauncher : Launcher<Call> {
  using Launcher<Call>::operator();
  template <typename Never = void>
  void operator()(Parameters... arguments) const {
    Launcher<Call>::template operator()<Parameters&...>(arguments...);
  }
};

struct AddressOf {
  template <typename... Parameters>
  auto operator()(void (*function)(Parameters...)) const {
    return function;
  }
};

template <typename Call, typename... Parameters>
TypedLauncher<Call, Parameters...> typed(Launcher<Call> launcher, void (*function)(Parameters...)) {
  launcher.function = reinterpret_cast<const void*>(function);
  return {launcher};
}

template <typename Call, typename Find>
auto launcher(Call call, Find find, const char* name, Configured configured) {
  const Launcher<Call> any{call, name, configured};
  if constexpr (std::is_invocable_v<Find, AddressOf>) {
    return typed(any, find(AddressOf{}));
  } else {
    return any;
  }
}

}  // namespace opwright
