// Support file: `opwright update` replaces it, unless you have edited it.
// Argument checks. _checks.py has the same checks and messages for the fake kernels.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <stdexcept>
#include <string>

#include "dtypes.h"

namespace extension_cpp {

using torch::stable::Tensor;

// `cold` marks functions that only run on an error, so the compiler spends little time on them.
[[gnu::cold]] inline std::string shape_text(torch::headeronly::IntHeaderOnlyArrayRef shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

[[gnu::cold]] inline std::string shape_of(const Tensor& t) {
  return shape_text(t.sizes());
}

[[gnu::cold]] inline std::string dtype_of(const Tensor& t) {
  // clang-format off
  switch (t.scalar_type()) {
    case ScalarType::Double: return "torch.float64";
    case ScalarType::Float: return "torch.float32";
    case ScalarType::Half: return "torch.float16";
    case ScalarType::BFloat16: return "torch.bfloat16";
    case ScalarType::Long: return "torch.int64";
    case ScalarType::Int: return "torch.int32";
    case ScalarType::Char: return "torch.int8";
    case ScalarType::Byte: return "torch.uint8";
    case ScalarType::Bool: return "torch.bool";
    case ScalarType::ComplexFloat: return "torch.complex64";
    default: return torch::headeronly::toString(t.scalar_type());
  }
  // clang-format on
}

[[gnu::cold]] inline std::string device_of(const Tensor& t) {
  if (t.is_cuda()) return "cuda:" + std::to_string(t.get_device_index());
  return t.is_cpu() ? "cpu" : "another device";
}

// Python sees a RuntimeError.
[[noreturn, gnu::cold]] inline void fail(const char* op, const char* argument,
                                         const std::string& expected, const std::string& actual) {
  throw std::runtime_error(std::string(op) + ": expected " + argument + " to have " + expected +
                           ", but got " + actual);
}

// The dispatcher passes None to the kernel as an undefined tensor.
inline void check_tensor(const char* op, const char* argument, const Tensor& t) {
  if (!t.defined()) fail(op, argument, "type Tensor", "None");
}

inline bool is_floating(const Tensor& t) {
  const ScalarType dtype = t.scalar_type();
  return dtype == ScalarType::Float || dtype == ScalarType::Double || dtype == ScalarType::Half ||
         dtype == ScalarType::BFloat16;
}

inline void check_floating(const char* op, const char* argument, const Tensor& t) {
  check_tensor(op, argument, t);
  if (!is_floating(t)) {
    fail(op, argument, "dtype float32, float64, float16 or bfloat16", dtype_of(t));
  }
}

inline void check_device(const char* op, const char* argument, const Tensor& t,
                         const Tensor& like) {
  check_tensor(op, argument, t);
  if (t.is_cuda() != like.is_cuda() || t.get_device_index() != like.get_device_index()) {
    fail(op, argument, "device " + device_of(like), device_of(t));
  }
}

inline void check_shape(const char* op, const char* argument, const Tensor& t,
                        torch::headeronly::IntHeaderOnlyArrayRef shape) {
  if (!t.sizes().equals(shape)) fail(op, argument, "shape " + shape_text(shape), shape_of(t));
}

inline void check_like(const char* op, const char* argument, const Tensor& t, const Tensor& like) {
  check_device(op, argument, t, like);
  if (t.scalar_type() != like.scalar_type()) {
    fail(op, argument, "dtype " + dtype_of(like), dtype_of(t));
  }
  check_shape(op, argument, t, like.sizes());
}

// The kernel must check the indices' values: reading them here would synchronise with the GPU.
inline void check_indices(const char* op, const char* argument, const Tensor& t,
                          const Tensor& like) {
  check_tensor(op, argument, t);
  if (t.scalar_type() != ScalarType::Int && t.scalar_type() != ScalarType::Long) {
    fail(op, argument, "dtype int32 or int64", dtype_of(t));
  }
  check_device(op, argument, t, like);
  if (t.dim() != 1) fail(op, argument, "one dimension", "shape " + shape_of(t));
}

inline void check_has_rows(const char* op, const char* argument, const Tensor& t) {
  if (t.dim() == 0) fail(op, argument, "at least one dimension", "shape []");
}

}  // namespace extension_cpp
