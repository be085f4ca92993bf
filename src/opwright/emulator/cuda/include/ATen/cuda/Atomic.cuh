// PyTorch's atomics. Its own header reaches a small integer through the whole word round it, which
// would look like a race with the neighbours, or like an overrun at the end of a tensor.
#pragma once

#include <cuda_bf16.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <torch/headeronly/util/complex.h>

// A NaN wins.
template <class T>
T safe_max(T a, T b) {
  std::conditional_t<std::is_class_v<T>, float, T> x = a, y = b;
  return x != x || x > y ? a : b;
}

template <class T>
T safe_min(T a, T b) {
  std::conditional_t<std::is_class_v<T>, float, T> x = a, y = b;
  return x != x || x < y ? a : b;
}

// clang-format off
#define OPWRIGHT_GPU_ATOMIC(name, R, T, kind, result)                                              \
  OPWRIGHT_INLINE R name(T* address, T value) {                                                    \
    return R(atomic_update(address, opwright::Update::kind, [=](T old) { return result; }));       \
  }
#define OPWRIGHT_GPU_ADD(name, R, T) OPWRIGHT_GPU_ATOMIC(name, R, T, Adds, old + value)
#define OPWRIGHT_GPU_ATOMICS(R, T)                                                                 \
  OPWRIGHT_GPU_ADD(gpuAtomicAddNoReturn, void, T)                                                  \
  OPWRIGHT_GPU_ATOMIC(gpuAtomicMul, R, T, Adds, old * value)                                       \
  OPWRIGHT_GPU_ATOMIC(gpuAtomicMax, R, T, Compares, safe_max(old, value))                          \
  OPWRIGHT_GPU_ATOMIC(gpuAtomicMin, R, T, Compares, safe_min(old, value))
// For the types that CUDA has no atomicAdd for.
#define OPWRIGHT_GPU_ADDS(R, T)                                                                    \
  OPWRIGHT_GPU_ADD(gpuAtomicAdd, R, T) OPWRIGHT_GPU_ADD(atomicAdd, R, T)

OPWRIGHT_GPU_ATOMICS(void, uint8_t)                 OPWRIGHT_GPU_ADDS(void, uint8_t)
OPWRIGHT_GPU_ATOMICS(void, int8_t)                  OPWRIGHT_GPU_ADDS(void, int8_t)
OPWRIGHT_GPU_ATOMICS(void, int16_t)                 OPWRIGHT_GPU_ADDS(void, int16_t)
OPWRIGHT_GPU_ATOMICS(void, int32_t)                 OPWRIGHT_GPU_ADD(gpuAtomicAdd, int32_t, int32_t)
OPWRIGHT_GPU_ATOMICS(void, int64_t)                 OPWRIGHT_GPU_ADDS(void, int64_t)
OPWRIGHT_GPU_ATOMICS(c10::Half, c10::Half)          OPWRIGHT_GPU_ADDS(c10::Half, c10::Half)
OPWRIGHT_GPU_ATOMICS(c10::BFloat16, c10::BFloat16)  OPWRIGHT_GPU_ADDS(c10::BFloat16, c10::BFloat16)
OPWRIGHT_GPU_ATOMICS(float, float)                  OPWRIGHT_GPU_ADD(gpuAtomicAdd, float, float)
OPWRIGHT_GPU_ATOMICS(double, double)                OPWRIGHT_GPU_ADD(gpuAtomicAdd, double, double)
OPWRIGHT_GPU_ADD(gpuAtomicAddNoReturn, void, bool)  OPWRIGHT_GPU_ADDS(void, bool);
// clang-format on

template <class T>
OPWRIGHT_INLINE void gpuAtomicAdd(c10::complex<T>* address, c10::complex<T> value) {
  gpuAtomicAdd(&address->real_, value.real_), gpuAtomicAdd(&address->imag_, value.imag_);
}

template <class T>
OPWRIGHT_INLINE void gpuAtomicAddNoReturn(c10::complex<T>* address, c10::complex<T> value) {
  gpuAtomicAdd(address, value);
}
