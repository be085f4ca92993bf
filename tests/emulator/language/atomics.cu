// CUDA's atomics and PyTorch's. The third tensor is zeroed memory.
#include <ATen/cuda/Atomic.cuh>

#include "harness.h"

// A cell that holds `before` must hold `after` once `call` is done, which must return `before`.
#define TURNS(before, call, after) (*p = T(before), call == T(before) && *p == T(after))
#define IN_EACH_SCOPE(before, f, after, ...)                                                     \
  (TURNS(before, f(p, __VA_ARGS__), after) && TURNS(before, f##_block(p, __VA_ARGS__), after) && \
   TURNS(before, f##_system(p, __VA_ARGS__), after))

template <class T>
__device__ void one_at_a_time(Arguments arguments) {
  T* p = static_cast<T*>(arguments.data[2]);
  constexpr bool integer = T(0.5) == 0;
  if constexpr (!same_type<T, long long>) CHECK(IN_EACH_SCOPE(5, atomicAdd, 8, T(3)));
  if constexpr (!same_type<T, long long> && !same_type<T, double>) {
    CHECK(IN_EACH_SCOPE(5, atomicExch, 3, T(3)));
  }
  if constexpr (integer) {
    CHECK(IN_EACH_SCOPE(5, atomicMin, 3, T(3)) && IN_EACH_SCOPE(5, atomicMax, 5, T(3)));
    CHECK(IN_EACH_SCOPE(5, atomicMax, T(-1) < 0 ? 5 : -1, T(-1)));
    CHECK(IN_EACH_SCOPE(5, atomicAnd, 1, T(3)) && IN_EACH_SCOPE(5, atomicOr, 7, T(3)));
    CHECK(IN_EACH_SCOPE(5, atomicXor, 6, T(3)));
  }
  if constexpr (integer && !same_type<T, long long>) {
    CHECK(IN_EACH_SCOPE(5, atomicCAS, 3, T(5), T(3)) && IN_EACH_SCOPE(5, atomicCAS, 5, T(4), T(3)));
  }
  if constexpr (integer && sizeof(T) == 4) CHECK(IN_EACH_SCOPE(5, atomicSub, 2, T(3)));
  if constexpr (same_type<T, unsigned>) {
    CHECK(IN_EACH_SCOPE(5, atomicInc, 6, 6) && IN_EACH_SCOPE(5, atomicInc, 0, 5));
    CHECK(IN_EACH_SCOPE(5, atomicDec, 4, 5) && IN_EACH_SCOPE(5, atomicDec, 3, 3));
    CHECK(IN_EACH_SCOPE(0, atomicDec, 9, 9));
  }
}

template <class T>
__device__ void torch_atomics(Arguments arguments, int slot) {
  T* p = reinterpret_cast<T*>(static_cast<double2*>(arguments.data[2]) + slot) + 1;
  const auto now = [=] { return __threadfence(), double(*p); };
  gpuAtomicAdd(p, T(2)), gpuAtomicAddNoReturn(p, T(3)), gpuAtomicMul(p, T(4));
  CHECK(now() == 20 && double(p[-1]) == 0);
  gpuAtomicMax(p, T(30)), gpuAtomicMax(p, T(10));
  CHECK(now() == 30);
  gpuAtomicMin(p, T(7)), gpuAtomicMin(p, T(9)), atomicAdd(p, T(1));
  CHECK(now() == 8);
  if constexpr (!std::is_integral_v<T>) {
    CHECK(double(gpuAtomicMax(p, T(NAN))) == 8 && isnan(now()));
    gpuAtomicMin(p, T(1));
    CHECK(isnan(now()));
  }
}

template <class... T>
__device__ void torch_atomics_for(Arguments arguments) {
  int slot = 0;
  (torch_atomics<T>(arguments, slot++), ...);
}

CHECKS(each_atomic, 1, 1) {
  one_at_a_time<int>(arguments), one_at_a_time<unsigned>(arguments);
  one_at_a_time<long long>(arguments), one_at_a_time<unsigned long long>(arguments);
  one_at_a_time<float>(arguments), one_at_a_time<double>(arguments);
  using T = unsigned short;
  T* p = static_cast<T*>(arguments.data[2]);
  CHECK(TURNS(5, atomicCAS(p, T(5), T(3)), 3));
}

CHECKS(each_torch_atomic, 1, 1) {
  torch_atomics_for<uint8_t, int8_t, int16_t, int32_t, int64_t, c10::Half, c10::BFloat16, float,
                    double>(arguments);
}

struct Totals {
  c10::complex<float> complex;
  __half2 halves;
  __nv_bfloat162 brains;
  __half half;
  __nv_bfloat16 brain;
  float sum;
  unsigned done;
  bool any;
  uint8_t bytes[3];
};

// The block that finishes last sees every total.
CHECKS(contended, 3, 64) {
  Totals& totals = *static_cast<Totals*>(arguments.data[2]);
  __shared__ int in_block;
  if (threadIdx.x == 0) in_block = 0;
  __syncthreads();
  atomicAdd_block(&in_block, 1), atomicAdd(&totals.sum, 0.5f);
  atomicAdd(&totals.half, __float2half(1)), atomicAdd(&totals.halves, __floats2half2_rn(1, 2));
  atomicAdd(&totals.brain, __float2bfloat16(1));
  atomicAdd(&totals.brains, __floats2bfloat162_rn(1, 2));
  atomicAdd(&totals.any, threadIdx.x == 9), gpuAtomicAdd(totals.bytes + blockIdx.x, uint8_t(1));
  gpuAtomicAdd(&totals.complex, c10::complex<float>(1, -1));
  __threadfence_block(), __threadfence_system();
  __syncthreads();
  CHECK(in_block == 64);
  __threadfence();
  if (threadIdx.x > 0 || atomicInc(&totals.done, 2) < 2) return;
  __threadfence();
  CHECK(totals.sum == 96 && totals.any && totals.bytes[0] == 64 && totals.bytes[2] == 64);
  CHECK(__half2float(totals.half) == 192 && __bfloat162float(totals.brain) == 192);
  CHECK(__high2float(totals.halves) == 384 && __high2float(totals.brains) == 384);
  CHECK(totals.complex.real() == 192 && totals.complex.imag() == -192);
}

// These are what the macros in PyTorch's flags take away.
template <class T>
concept Adds = requires(T a) { a + a; };
static_assert(!Adds<__half> && !Adds<__half2> && Adds<__nv_bfloat16> && Adds<__nv_bfloat162>);
static_assert(!std::is_convertible_v<float, __half> &&
              !std::is_convertible_v<__nv_bfloat16, float>);
static_assert(std::is_trivially_default_constructible_v<__half>);

CHECKS(torch_types, 1, 1) {
  const c10::Half half = 1.5f;
  const c10::BFloat16 brain = 1.5f;
  CHECK(half.x == 0x3e00 && brain.x == 0x3fc0 && float(-half) == -1.5f && half * half > brain);
  CHECK(__half2float(__hmul(half, half)) == 2.25f && float(c10::Half(__float2half(2))) == 2);
#ifdef __CUDA_ARCH__  // nvcc's pass for the host does not see this overload
  CHECK(__ldg(static_cast<const c10::Half*>(arguments.data[2])).x == 0);
#endif
  CHECK(__ldg(static_cast<const c10::BFloat16*>(arguments.data[2])).x == 0);
}

// This one is run by the emulator alone.
KERNEL(reads_beside_an_atomic_sum, 1, 2) {
  float* sum = static_cast<float*>(arguments.data[0]);
  atomicAdd(sum, 1.0f);
  sum[1 + threadIdx.x] = *sum;
}
