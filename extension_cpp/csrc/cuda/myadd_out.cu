#include <torch/csrc/stable/library.h>

#include "cuda/elementwise.cuh"
#include "myadd_out.h"

namespace extension_cpp {
namespace {

struct Add {
  template <typename A>
  __device__ A operator()(A x, A y) const {
    return x + y;
  }
};

void add(const Tensor& a, const Tensor& b, const Tensor& out) {
  EXTENSION_CPP_DISPATCH(a.scalar_type(), kMyaddOut,
                         [&] { elementwise<scalar_t>(a, b, out, Add{}); });
}

void myadd_out_cuda(const Tensor& a, const Tensor& b, const Tensor& out) {
  myadd_out_with(a, b, out, add);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("myadd_out", TORCH_BOX(&myadd_out_cuda));
}

}  // namespace extension_cpp
