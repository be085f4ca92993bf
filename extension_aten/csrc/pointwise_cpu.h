// Support file: `opwright update` replaces it, unless you have edited it.
// The CPU loop of a pointwise operator. TensorIterator handles broadcasting, strides and threads.

#pragma once

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>

#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace extension_aten {

// Computes elements [begin, n) of one inner loop of TensorIterator. Operand 0 is the output, and
// operand I + 1 is input I. The strides are in bytes.
template <typename T, typename Formula, size_t... I>
[[gnu::always_inline]] inline void pointwise_run(char** data, const int64_t* strides, int64_t n,
                                                 Formula formula, std::index_sequence<I...>,
                                                 int64_t begin = 0) {
  using Wide = at::opmath_type<T>;  // float for the half-precision dtypes, else T
  T* const out = reinterpret_cast<T*>(data[0]);
  const T* const in[] = {reinterpret_cast<const T*>(data[I + 1])...};
  constexpr int64_t kSize = sizeof(T);
  if (strides[0] == kSize && ((strides[I + 1] == kSize) && ...)) {
    for (int64_t i = begin; i < n; ++i) out[i] = formula(Wide(in[I][i])...);  // this vectorises
  } else {
    const int64_t step[] = {strides[0] / kSize, strides[I + 1] / kSize...};
    for (int64_t i = begin; i < n; ++i) out[i * step[0]] = formula(Wide(in[I][i * step[I + 1]])...);
  }
}

#ifdef __x86_64__
// The same loop, compiled again for AVX2, so there is no need for -march=native. An AVX2 CPU also
// converts eight float16 values in one instruction. Compilers miss that, so we use intrinsics.
template <typename T, typename Formula, size_t... I>
[[gnu::target("avx2,f16c"), gnu::flatten]] void pointwise_run_avx2(char** data,
                                                                   const int64_t* strides,
                                                                   int64_t n, Formula formula,
                                                                   std::index_sequence<I...> all) {
  int64_t done = 0;
  if constexpr (std::is_same_v<T, at::Half>) {
    // An input with a stride of 0 is one value that is broadcast.
    const bool even = strides[0] == 2 && ((strides[I + 1] == 2 || strides[I + 1] == 0) && ...);
    const at::Half* const in[] = {reinterpret_cast<const at::Half*>(data[I + 1])...};
    const bool moves[] = {strides[I + 1] != 0 ...};
    for (char* const out = data[0]; even && done + 8 <= n; done += 8) {
      const __m256 wide[] = {
          _mm256_cvtph_ps(moves[I] ? _mm_loadu_si128(reinterpret_cast<const __m128i*>(in[I] + done))
                                   : _mm_set1_epi16(in[I]->x))...};
      float result[8];
      for (int lane = 0; lane < 8; ++lane) result[lane] = formula(wide[I][lane]...);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 2 * done),
                       _mm256_cvtps_ph(_mm256_loadu_ps(result), _MM_FROUND_TO_NEAREST_INT));
    }
  }
  pointwise_run<T>(data, strides, n, formula, all, done);
}
#endif

// Sets each element of `out` to formula(inputs...). The formula gets floats or doubles.
template <typename Formula, typename... Tensors>
void pointwise_cpu(const at::Tensor& out, Formula formula, const Tensors&... inputs) {
  const at::ScalarType dtype = out.scalar_type();
  if (((inputs.scalar_type() != dtype) || ...)) {
    // Mixed dtypes are rare, so simply copy the inputs to one dtype. Use at least float32, so that
    // a 0-dim float32 input is not rounded when the other input is half precision.
    const at::ScalarType wide = at::toOpMathType(dtype);
    const at::Tensor result = wide == dtype ? out : at::empty_like(out, wide);
    pointwise_cpu(result, formula, inputs.to(wide)...);
    out.copy_(result);
    return;
  }
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).add_output(out);  // `out` is new: it overlaps nothing
  (config.add_const_input(inputs), ...);
  at::TensorIterator iter = config.build();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "pointwise_cpu", [&] {
    iter.for_each([&](char** data, const int64_t* strides, int64_t n) {
      constexpr auto all = std::index_sequence_for<Tensors...>();
#ifdef __x86_64__
      if (__builtin_cpu_supports("avx2")) {
        return pointwise_run_avx2<scalar_t>(data, strides, n, formula, all);
      }
#endif
      pointwise_run<scalar_t>(data, strides, n, formula, all);
    });
  });
}

}  // namespace extension_aten
