// Support file: `opwright update` replaces it, unless you have edited it.
// The output of a pointwise operator: its dtype, device, sizes and strides, by PyTorch's rules.
//
// Under torch.compile and torch.export the sizes here are symbols. sizes(), numel() and a cast to
// int64_t all need concrete numbers, so this file uses only the sym_ versions.

#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <numeric>

#include "checks.h"

namespace extension_aten {

// Type promotion. A 0-dim tensor affects the result's dtype only when all the inputs are 0-dim.
inline at::ScalarType result_dtype(const char* op, at::TensorList inputs) {
  const bool all_scalars =
      std::all_of(inputs.begin(), inputs.end(), [](const at::Tensor& x) { return x.dim() == 0; });
  std::optional<at::ScalarType> result;
  for (const at::Tensor& x : inputs) {
    TORCH_CHECK(x.defined(), op, ": expected a tensor, but got None");
    check_floating(op, x.scalar_type());
    if (x.dim() > 0 || all_scalars) {
      result = c10::promoteTypes(result.value_or(x.scalar_type()), x.scalar_type());
    }
  }
  return *result;
}

// The inputs must be on one device, except that a 0-dim CPU tensor is allowed with any device.
inline at::Device result_device(const char* op, at::TensorList inputs) {
  std::optional<at::Device> result;
  for (const at::Tensor& x : inputs) {
    if (x.dim() == 0 && x.is_cpu()) continue;
    if (!result) result = x.device();
    TORCH_CHECK(x.device() == *result, op, ": expected all tensors on one device, but got ",
                *result, " and ", x.device());
  }
  return result.value_or(at::kCPU);
}

// [broadcast]
// Whether `size` is 1. Branching on a symbolic size specialises the graph on the result. For a
// data-dependent size, whose value is not known yet, this returns false.
inline bool is_one(const c10::SymInt& size) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(1));
}

inline at::SymDimVector broadcast_sizes(const char* op, at::TensorList inputs) {
  at::SymDimVector result;
  for (const at::Tensor& x : inputs) {
    const c10::SymIntArrayRef sizes = x.sym_sizes();  // never sizes()
    while (result.size() < sizes.size()) result.insert(result.begin(), 1);
    c10::SymInt* aligned = result.end() - sizes.size();  // shapes line up on the right
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (is_one(aligned[d])) {
        aligned[d] = sizes[d];
      } else if (!is_one(sizes[d])) {
        TORCH_SYM_CHECK(aligned[d].sym_eq(sizes[d]), op, ": expected shapes that broadcast, ",
                        "but got ", inputs[0].sym_sizes(), " and ", sizes);
      }
    }
  }
  return result;
}
// [/broadcast]

// Whether dimension i should get a smaller stride than dimension j, counting both from the right.
// The first input that is not broadcast along either decides. If none decides, returns nullopt.
inline std::optional<bool> steps_faster(at::TensorList inputs, int64_t i, int64_t j) {
  for (const at::Tensor& x : inputs) {
    const auto steps_along = [&](int64_t d) {
      return d < x.dim() && !is_one(x.sym_size(-1 - d)) &&
             !TORCH_GUARD_OR_FALSE(x.sym_stride(-1 - d).sym_eq(0));
    };
    if (!steps_along(i) || !steps_along(j)) continue;
    if (TORCH_GUARD_OR_FALSE(x.sym_stride(-1 - i).sym_ge(x.sym_stride(-1 - j)))) return false;
    if (TORCH_GUARD_OR_FALSE(x.sym_stride(-1 - j).sym_ge(x.sym_stride(-1 - i)))) return true;
  }
  return std::nullopt;
}

// Dense strides in the inputs' memory order, so the output stays transposed or channels_last.
inline at::SymDimVector dense_strides(c10::SymIntArrayRef sizes, at::TensorList inputs) {
  at::DimVector order(sizes.size());  // dimensions counted from the right, fastest first
  std::iota(order.begin(), order.end(), 0);
  for (int64_t next = 1; next < static_cast<int64_t>(order.size()); ++next) {
    for (int64_t moving = next, other = next - 1; other >= 0; --other) {  // insertion sort
      const std::optional<bool> faster = steps_faster(inputs, order[moving], order[other]);
      if (!faster.has_value()) continue;
      if (!*faster) break;
      std::swap(order[moving], order[other]);
      moving = other;
    }
  }
  at::SymDimVector strides(sizes.size());
  c10::SymInt stride = 1;
  for (const int64_t from_right : order) {
    const size_t d = sizes.size() - 1 - from_right;
    strides[d] = stride;
    stride *= sizes[d].max(1);
  }
  return strides;
}

// [empty]
// Checks the inputs and allocates the output. A Meta kernel needs to do nothing more.
inline at::Tensor empty_pointwise(const char* op, at::TensorList inputs) {
  const at::ScalarType dtype = result_dtype(op, inputs);
  const at::TensorOptions options = at::device(result_device(op, inputs)).dtype(dtype);
  const at::SymDimVector sizes = broadcast_sizes(op, inputs);
  const auto contiguous = [](const at::Tensor& x) { return x.is_contiguous_or_false(); };
  if (std::all_of(inputs.begin(), inputs.end(), contiguous)) {
    return at::empty_symint(sizes, options);
  }
  return at::empty_strided_symint(sizes, dense_strides(sizes, inputs), options);
}
// [/empty]

}  // namespace extension_aten
