#include <torch/csrc/stable/library.h>

#include "checks.h"
#include "cuda/elementwise.cuh"

namespace extension_cpp {
namespace {

struct Mul {
  template <typename A>
  __device__ A operator()(A x, A y) const {
    return x * y;
  }
};

Tensor mymul_cuda(const Tensor& a, const Tensor& b) {
  constexpr const char* op = "extension_cpp::mymul";
  check_floating(op, "a", a);
  check_like(op, "b", b, a);
  Tensor out = torch::stable::empty_like(a);
  EXTENSION_CPP_DISPATCH(a.scalar_type(), op, [&] { elementwise<scalar_t>(a, b, out, Mul{}); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("mymul", TORCH_BOX(&mymul_cuda));
}

}  // namespace extension_cpp
