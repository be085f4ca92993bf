// Support file: `opwright update` replaces it, unless you have edited it.
// The CPU loop of a pointwise operator. TensorIterator handles broadcasting, strides and threads.

#pragma once

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>

#include <utility>

// Compiles a function twice, and picks one when the library loads: no need for -march=native.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define EXTENSION_ATEN_VECTORISED [[gnu::flatten, gnu::target_clones("avx2", "default")]]
#else
#define EXTENSION_ATEN_VECTORISED
#endif

namespace extension_aten {

// One run of n elements. Operand 0 is the output, operand I + 1 is input I; strides are in bytes.
template <typename T, typename Formula, size_t... I>
EXTENSION_ATEN_VECTORISED void pointwise_run(char** data, const int64_t* strides, int64_t n,
                                             Formula formula, std::index_sequence<I...>) {
  using Wide = at::opmath_type<T>;  // float for the half-precision dtypes, else T
  T* const out = reinterpret_cast<T*>(data[0]);
  const T* const in[] = {reinterpret_cast<const T*>(data[I + 1])...};
  constexpr int64_t kSize = sizeof(T);
  if (strides[0] == kSize && ((strides[I + 1] == kSize) && ...)) {
    for (int64_t i = 0; i < n; ++i) out[i] = formula(Wide(in[I][i])...);  // this one vectorises
  } else {
    const int64_t step[] = {strides[0] / kSize, strides[I + 1] / kSize...};
    for (int64_t i = 0; i < n; ++i) out[i * step[0]] = formula(Wide(in[I][i * step[I + 1]])...);
  }
}

// Sets each element of `out` to formula(inputs...). The formula gets floats or doubles.
template <typename Formula, typename... Tensors>
void pointwise_cpu(const at::Tensor& out, Formula formula, const Tensors&... inputs) {
  const at::ScalarType dtype = out.scalar_type();
  if (((inputs.scalar_type() != dtype) || ...)) {
    // Mixed dtypes are rare, so they pay for copies. Widening keeps a 0-dim float32 input whole
    // beside a half-precision one.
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
      pointwise_run<scalar_t>(data, strides, n, formula, std::index_sequence_for<Tensors...>());
    });
  });
}

}  // namespace extension_aten
