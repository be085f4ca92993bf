// Cross-entropy on the stable ABI. before.cpp is the same code bound with pybind11.

// [forward]
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/Dispatch.h>

#include <algorithm>
#include <cmath>

namespace stable = torch::stable;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Stands in for AT_DISPATCH_FLOATING_TYPES. Write one case for each dtype that the kernel serves.
// clang-format off
#define DISPATCH_FLOATING_TYPES(dtype, name, ...)     \
  THO_DISPATCH_SWITCH(dtype, name,                    \
    THO_DISPATCH_CASE(ScalarType::Float, __VA_ARGS__) \
    THO_DISPATCH_CASE(ScalarType::Double, __VA_ARGS__))
// clang-format on

// Returns each row's loss, in float64, and the row's softmax, which the backward needs.
std::tuple<Tensor, Tensor> cross_entropy(Tensor logits, Tensor target) {
  STD_TORCH_CHECK(logits.is_cpu() && target.is_cpu(), "expected CPU tensors");
  STD_TORCH_CHECK(logits.dim() == 2, "logits must have 2 dimensions, not ", logits.dim());
  STD_TORCH_CHECK(target.dim() == 1 && target.size(0) == logits.size(0),
                  "expected one target per row");
  STD_TORCH_CHECK(target.scalar_type() == ScalarType::Long, "target must be int64");
  logits = stable::contiguous(logits);
  target = stable::contiguous(target);
  const int64_t rows = logits.size(0), classes = logits.size(1);
  auto loss = stable::new_empty(logits, {rows}, ScalarType::Double);
  auto probs = stable::empty_like(logits);

  const int64_t* index = target.const_data_ptr<int64_t>();
  double* losses = loss.mutable_data_ptr<double>();
  DISPATCH_FLOATING_TYPES(logits.scalar_type(), "cross_entropy", [&] {
    const scalar_t* x = logits.const_data_ptr<scalar_t>();
    scalar_t* p = probs.mutable_data_ptr<scalar_t>();
    for (int64_t i = 0; i < rows; ++i, x += classes, p += classes) {
      STD_TORCH_CHECK(0 <= index[i] && index[i] < classes, "target ", index[i], " is out of range");
      const double largest = *std::max_element(x, x + classes);
      double sum = 0;
      for (int64_t j = 0; j < classes; ++j) sum += std::exp(x[j] - largest);
      for (int64_t j = 0; j < classes; ++j) p[j] = std::exp(x[j] - largest) / sum;
      losses[i] = largest - x[index[i]] + std::log(sum);
    }
  });
  return {loss, probs};
}
// [/forward]

// Returns the gradient of the logits, given the gradient of each row's loss.
Tensor cross_entropy_backward(Tensor grad, Tensor probs, Tensor target) {
  STD_TORCH_CHECK(grad.is_cpu() && probs.is_cpu() && target.is_cpu(), "expected CPU tensors");
  STD_TORCH_CHECK(probs.dim() == 2, "probs must have 2 dimensions, not ", probs.dim());
  const int64_t rows = probs.size(0), classes = probs.size(1);
  STD_TORCH_CHECK(grad.numel() == rows && target.numel() == rows,
                  "expected one grad and one target per row");
  grad = stable::contiguous(grad);
  probs = stable::contiguous(probs);
  target = stable::contiguous(target);
  auto result = stable::empty_like(probs);

  const int64_t* index = target.const_data_ptr<int64_t>();
  const double* g = grad.const_data_ptr<double>();
  DISPATCH_FLOATING_TYPES(probs.scalar_type(), "cross_entropy_backward", [&] {
    const scalar_t* p = probs.const_data_ptr<scalar_t>();
    scalar_t* out = result.mutable_data_ptr<scalar_t>();
    for (int64_t i = 0; i < rows; ++i, p += classes, out += classes) {
      for (int64_t j = 0; j < classes; ++j) out[j] = g[i] * (p[j] - (j == index[i]));
    }
  });
  return result;
}

// [register]
// Each operator's schema: its name, its arguments and its results.
STABLE_TORCH_LIBRARY(my_port, m) {
  m.def("cross_entropy(Tensor logits, Tensor target) -> (Tensor, Tensor)");
  m.def("cross_entropy_backward(Tensor grad, Tensor probs, Tensor target) -> Tensor");
}

// The kernels for CPU tensors. CUDA kernels go in a second block, which says CUDA.
STABLE_TORCH_LIBRARY_IMPL(my_port, CPU, m) {
  m.impl("cross_entropy", TORCH_BOX(&cross_entropy));
  m.impl("cross_entropy_backward", TORCH_BOX(&cross_entropy_backward));
}
// [/register]
