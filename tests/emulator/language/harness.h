// The two kinds of test kernel: CHECKS, which know the right answers, and ROWS, which do not.
#pragma once

struct Arguments {
  void* data[4];
  long long count;  // of the first tensor's elements
};

// Makes a launch known to binding.cpp.
bool add_launch(const char* name, void (*launch)(Arguments));

// clang-format off
#define KERNEL(name, ...)                                                                          \
  __global__ void name(Arguments arguments);                                                       \
  static bool name##_added = add_launch(#name, [](Arguments a) { name<<<__VA_ARGS__>>>(a); });     \
  __global__ void name(Arguments arguments)

// CHECK marks its line in a tensor of passes, or in one of failures. It must fit on one line.
#define CHECKS(name, ...) KERNEL(name, __VA_ARGS__)
#define CHECK(...) (static_cast<int*>(arguments.data[(__VA_ARGS__) ? 0 : 1])[__LINE__] = 1)

// Each ROW(expression) fills the next row of a table of doubles, from the inputs x, y and z.
#define ROWS(name) template <class T>                                                              \
  __device__ void name(T x, T y, T z, double* cell, long long count)
#define ROW(...) (*cell = widen(__VA_ARGS__), cell += count)
#define ROWS_FOR(name, T)                                                                          \
  KERNEL(name##_##T, 4, 64) {                                                                      \
    const auto input = [&](int k) { return static_cast<const T*>(arguments.data[k]); };            \
    for (int i = blockIdx.x * 64 + threadIdx.x; i < arguments.count; i += 256) {                   \
      name<T>(input(0)[i], input(1)[i], input(2)[i], static_cast<double*>(arguments.data[3]) + i,  \
              arguments.count);                                                                    \
    }                                                                                              \
  }
// clang-format on

#ifdef __CUDACC__
template <class T>
__device__ double widen(T x) {
  return x;
}

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;
#endif
