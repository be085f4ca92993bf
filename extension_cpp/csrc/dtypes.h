// Support file: `opwright update` replaces it, unless you have edited it.
// The four dtypes that every kernel supports, and the type that each is computed in.
#pragma once

#include <torch/headeronly/core/Dispatch.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>

namespace extension_cpp {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;
using torch::headeronly::ScalarType;

// Half precision is a storage format: widen on load, compute in float, round once on store.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

inline ScalarType acc_dtype(ScalarType dtype) {
  return dtype == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

}  // namespace extension_cpp

// Runs a lambda with `scalar_t` set to the C++ type of `dtype`.
// clang-format off
#define EXTENSION_CPP_DISPATCH(dtype, name, ...)       \
  THO_DISPATCH_SWITCH(dtype, name,                     \
    THO_DISPATCH_CASE(ScalarType::Float, __VA_ARGS__)  \
    THO_DISPATCH_CASE(ScalarType::Double, __VA_ARGS__) \
    THO_DISPATCH_CASE(ScalarType::Half, __VA_ARGS__)   \
    THO_DISPATCH_CASE(ScalarType::BFloat16, __VA_ARGS__))
// clang-format on
