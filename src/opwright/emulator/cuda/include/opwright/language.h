// CUDA's keywords, and what rewrite.py puts in place of `<<<>>>` and `__shared__`.
#pragma once

#include <concepts>
#include <limits>
#include <map>
#include <tuple>
#include <type_traits>
#include <utility>

#include "opwright/runtime.h"
#include "opwright/variables.h"

// rewrite.py deals with __global__, __shared__, __launch_bounds__ and __noinline__, and in a .cu
// file with the next two.
#ifndef __device__
#define __host__
#define __device__
#endif
#define __constant__ __device__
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

// Room for a __shared__ variable or a __device__ array. Its constructor does not run, and an
// overrun hits nothing else.
template <typename T>
union Shared {
  char bytes[sizeof(T) + 2 * kSharedMargin + 128];
  struct {
    char margin[kSharedMargin];
    alignas(128) std::remove_const_t<T> value;
  } in;
};

// A NaN gives 0, or the top bit alone if either type has 64 bits.
template <class Integer, class Float>
constexpr Integer saturated(Float x) {
  using Limits = std::numeric_limits<Integer>;
  if (x != x)
    return sizeof(Float) < 8 && sizeof(Integer) < 8 ? 0 : 1ull << (8 * sizeof(Integer) - 1);
  return x <= Float(Limits::min())   ? Limits::min()
         : x >= Float(Limits::max()) ? Limits::max()
                                     : Integer(x);
}

// What casts.py has a value go through on its way to a 32-bit or 64-bit integer.
template <typename Integer>
struct Saturated {
  Integer value;
  template <typename T>
  [[gnu::always_inline]] constexpr explicit Saturated(T x) : value((Integer)x) {}
  template <std::floating_point Float>
  [[gnu::always_inline]] constexpr explicit Saturated(Float x) : value(saturated<Integer>(x)) {}
  [[gnu::always_inline]] constexpr operator Integer() const { return value; }
};

struct Configured {
  Config config;
  Site site;
  const char* name = "of cudaLaunchKernel";  // for a kernel that is launched by its address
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

// What a cast to `void*` goes through, in a file that has cudaLaunchKernel.
struct Address {
  void* value;
  operator void*() const { return value; }
  static auto& starters() {
    static std::map<const void*, void (*)(const void*, void**, Configured)> by_kernel;
    return by_kernel;
  }

  template <typename T>
  explicit Address(T pointer) : value((void*)pointer) {}
  template <typename... Parameters>
  explicit Address(void (*kernel)(Parameters...)) : value(reinterpret_cast<void*>(kernel)) {
    starters()[value] = [](const void* function, void** arguments, Configured configured) {
      const auto kernel = reinterpret_cast<void (*)(Parameters...)>(const_cast<void*>(function));
      const auto call = [=](auto&... given) { kernel(given...); };
      [&]<size_t... i>(std::index_sequence<i...>) {
        Launcher<decltype(call)>{call, configured.name, configured,
                                 function}(*static_cast<Parameters*>(arguments[i])...);
      }(std::index_sequence_for<Parameters...>());
    };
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
