// Cross-entropy bound with pybind11. after.cpp is the same code on the stable ABI.

// [forward]
#include <torch/extension.h>

#include <algorithm>
#include <cmath>

// Returns each row's loss, in float64, and the row's softmax, which the backward needs.
std::tuple<torch::Tensor, torch::Tensor> cross_entropy(torch::Tensor logits, torch::Tensor target) {
  TORCH_CHECK(logits.is_cpu() && target.is_cpu(), "expected CPU tensors");
  TORCH_CHECK(logits.dim() == 2, "logits must have 2 dimensions, not ", logits.dim());
  TORCH_CHECK(target.dim() == 1 && target.size(0) == logits.size(0), "expected one target per row");
  TORCH_CHECK(target.dtype() == torch::kInt64, "target must be int64");
  logits = logits.contiguous();
  target = target.contiguous();
  const int64_t rows = logits.size(0), classes = logits.size(1);
  auto loss = torch::empty({rows}, logits.options().dtype(torch::kFloat64));
  auto probs = torch::empty_like(logits);

  const int64_t* index = target.data_ptr<int64_t>();
  double* losses = loss.data_ptr<double>();
  AT_DISPATCH_FLOATING_TYPES(logits.scalar_type(), "cross_entropy", [&] {
    const scalar_t* x = logits.data_ptr<scalar_t>();
    scalar_t* p = probs.data_ptr<scalar_t>();
    for (int64_t i = 0; i < rows; ++i, x += classes, p += classes) {
      TORCH_CHECK(0 <= index[i] && index[i] < classes, "target ", index[i], " is out of range");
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
torch::Tensor cross_entropy_backward(torch::Tensor grad, torch::Tensor probs,
                                     torch::Tensor target) {
  TORCH_CHECK(grad.is_cpu() && probs.is_cpu() && target.is_cpu(), "expected CPU tensors");
  TORCH_CHECK(probs.dim() == 2, "probs must have 2 dimensions, not ", probs.dim());
  const int64_t rows = probs.size(0), classes = probs.size(1);
  TORCH_CHECK(grad.numel() == rows && target.numel() == rows,
              "expected one grad and one target per row");
  grad = grad.contiguous();
  probs = probs.contiguous();
  target = target.contiguous();
  auto result = torch::empty_like(probs);

  const int64_t* index = target.data_ptr<int64_t>();
  const double* g = grad.data_ptr<double>();
  AT_DISPATCH_FLOATING_TYPES(probs.scalar_type(), "cross_entropy_backward", [&] {
    const scalar_t* p = probs.data_ptr<scalar_t>();
    scalar_t* out = result.data_ptr<scalar_t>();
    for (int64_t i = 0; i < rows; ++i, p += classes, out += classes) {
      for (int64_t j = 0; j < classes; ++j) out[j] = g[i] * (p[j] - (j == index[i]));
    }
  });
  return result;
}

// [module]
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("cross_entropy", &cross_entropy);
  m.def("cross_entropy_backward", &cross_entropy_backward);
}
// [/module]
