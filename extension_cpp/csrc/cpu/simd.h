// Support file: `opwright update` replaces it, unless you have edited it.
// Vector instructions, chosen at run time.
//
// A kernel is written once, as a lambda that takes a `simd` argument. `vectorized` compiles it for
// the baseline instruction set and for AVX2, and runs the best that the CPU has.
// `vectorized_widest` adds AVX-512. So the library is built without -march=native, and one wheel
// runs everywhere.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "cpu/convert.h"
#include "dtypes.h"

namespace extension_cpp {

// [lanes]
// Loads and stores one element, for what is left after the last whole vector.
struct Scalar {
  template <typename T>
  Acc<T> load(const T* p) const {
    return static_cast<Acc<T>>(*p);
  }
  template <typename T>
  void store(T* p, Acc<T> value) const {
    *p = static_cast<T>(value);
  }
};

// Loads and stores a vector of Acc<T>. + - * work on two vectors, or on a vector and a scalar.
template <int Bytes>
struct Simd {
  template <typename T>
  static constexpr int kWidth = Bytes / sizeof(Acc<T>);
  template <typename T>
  using Vec = typename Vector<Acc<T>, Bytes>::Type;

  template <typename T>
  Vec<T> load(const T* p) const {
    Vec<T> v;
    widen(p, v);
    return Vec<T>(v);  // a copy, or a debug build by g++ puts `v` where it is not aligned for AVX
  }
  template <typename T>
  void store(T* p, Vec<T> v) const {
    narrow(v, p);
  }
};
// [/lanes]

// Whether the instructions of S can leave some lanes out. Only those of AVX-512 can.
template <typename S>
constexpr bool kHasMasks = std::is_same_v<S, Simd<64>>;

// Loads and stores the first `count` lanes of an AVX-512 vector, for what is left after the last
// whole one. The other lanes load as zero.
struct FirstLanes {
  int64_t count;

  template <typename T>
  using Stored = typename Vector<uint8_t, Simd<64>::kWidth<T> * sizeof(T)>::Type;

  template <typename T>
  EXTENSION_CPP_INLINE Simd<64>::Vec<T> load(const T* p) const {
    Stored<T> stored;
    load_first(p, count * sizeof(T), stored);
    return Simd<64>{}.load(reinterpret_cast<const T*>(&stored));
  }
  template <typename T>
  EXTENSION_CPP_INLINE void store(T* p, Simd<64>::Vec<T> v) const {
    Stored<T> stored;
    Simd<64>{}.store(reinterpret_cast<T*>(&stored), v);
    store_first(stored, count * sizeof(T), p);
  }
};

// [for_each]
// Calls `body(lanes, i)` over [0, n): with whole vectors, then for the elements that are left.
template <typename T, typename S, typename Body>
void for_each(S simd, int64_t n, Body body) {
  constexpr int width = S::template kWidth<T>;
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + width <= n; i += width) EXTENSION_CPP_INLINE body(simd, i);
  if constexpr (!kHasMasks<S>) {
    for (; i < n; ++i) body(Scalar{}, i);
  } else if (i < n) {
    EXTENSION_CPP_INLINE body(FirstLanes{n - i}, i);
  }
}
// [/for_each]

// Asks for `p[i]` to be brought into the cache. It is only a hint, so `i` may be past the end.
template <typename T>
void prefetch(const T* p, int64_t i) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + i * sizeof(T)));
}

// [sum]
// The sum of `term(lanes, i)` over [0, n). Four accumulators hide the latency of an addition.
// They are added into a double every 2048 elements, so the error does not grow with n.
template <typename T, typename S, typename Term>
double sum(S simd, int64_t n, Term term) {
  constexpr int width = S::template kWidth<T>;
  double total = 0;
  for (int64_t i = 0; i < n;) {
    const int64_t end = std::min(n, i + 2048);
    typename S::template Vec<T> s0{}, s1{}, s2{}, s3{};
    for (; i + 4 * width <= end; i += 4 * width) {
      s0 += term(simd, i);
      s1 += term(simd, i + width);
      s2 += term(simd, i + 2 * width);
      s3 += term(simd, i + 3 * width);
    }
    for (; i + width <= end; i += width) s0 += term(simd, i);
    if constexpr (!kHasMasks<S>) {
      for (; i < end; ++i) total += term(Scalar{}, i);
    } else if (i < end) {
      auto last = term(FirstLanes{end - i}, i);
      keep_first((end - i) * sizeof(Acc<T>), last);
      s1 += last;
    }
    total += add_lanes((s0 + s1) + (s2 + s3));
    i = end;
  }
  return total;
}
// [/sum]

// The sum of `term(i)` over [0, n), in each lane by itself. A term is a vector or a number. After
// 32 additions a sum moves up to the next level, so the error hardly grows with n.
template <typename Term>
auto sum_each_lane(int64_t n, Term term) {
  decltype(term(0)) s0{}, s1{}, s2{}, s3{};
  for (int64_t i = 0; i < n; ++i) {
    s0 += term(i);
    if (i % 32 != 31) continue;
    s1 += std::exchange(s0, decltype(s0){});
    if (i % 1024 == 1023) s2 += std::exchange(s1, s0);
    if (i % 32768 == 32767) s3 += std::exchange(s2, s0);
  }
  return s0 + s1 + s2 + s3;
}

#ifdef EXTENSION_CPP_AVX2
// The kernel and all that it calls must be inlined here, where AVX2 is allowed. `flatten` makes g++
// do that. Clang already inlines functions that are small or have one caller. Its `flatten` inlines
// only one level, which gives the deeper functions a second caller and stops their inlining.
// Never pass a vector to a `noinline` function: g++ would put it where that function does not look.
template <typename Kernel>
#ifndef __clang__
[[gnu::flatten]]
#endif
EXTENSION_CPP_AVX2 void run_avx2(Kernel kernel) {
  kernel(Simd<32>{});
}

template <typename Kernel>
#ifndef __clang__
[[gnu::flatten]]
#endif
EXTENSION_CPP_AVX512 void run_avx512(Kernel kernel) {
  kernel(Simd<64>{});
}

// ATEN_CPU_CAPABILITY=default or avx2 selects narrower vectors, as it does for PyTorch's kernels.
inline bool is_limited_to(const char* capability) {
  const char* wanted = std::getenv("ATEN_CPU_CAPABILITY");
  return wanted != nullptr && std::strcmp(wanted, capability) == 0;
}

inline bool use_avx2() {
  static const bool use = [] {
    if (is_limited_to("default")) return false;
    // Clang before 18 does not know __builtin_cpu_supports("f16c"), so ask the CPU itself.
    unsigned eax, ebx, ecx, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  return use;
}

inline bool use_avx512() {
  static const bool use = use_avx2() && !is_limited_to("avx2") &&
                          __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return use;
}
#endif

// [vectorized]
template <typename Kernel>
void vectorized(Kernel kernel) {
#ifdef EXTENSION_CPP_AVX2
  if (use_avx2()) return run_avx2(kernel);
#endif
  kernel(Simd<16>{});  // SSE2 on x86-64, NEON on Arm
}

// The same, with AVX-512 too. That compiles the kernel a third time, and gives it up to 16 lanes.
template <typename Kernel>
void vectorized_widest(Kernel kernel) {
#ifdef EXTENSION_CPP_AVX512
  if (use_avx512()) return run_avx512(kernel);
#endif
  vectorized(kernel);
}

// For a kernel that does little arithmetic, on runs of `n` elements. AVX-512 speeds up converting a
// 16-bit dtype. With a wider dtype or on short runs it gains little, and can be slower than AVX2.
template <typename T, typename Kernel>
void vectorized_for(int64_t n, Kernel kernel) {
  if constexpr (sizeof(T) == 2) {
    if (n >= 48) return vectorized_widest(kernel);
  }
  vectorized(kernel);
}
// [/vectorized]

}  // namespace extension_cpp
