#include <torch/csrc/stable/library.h>

#include "checks.h"
#include "cuda/elementwise.cuh"

namespace extension_cpp {
namespace {

// [kernel]
template <typename A>
struct MulAdd {
  A c;
  __device__ A operator()(A x, A y) const { return x * y + c; }
};

Tensor mymuladd_cuda(const Tensor& a, const Tensor& b, double c) {
  constexpr const char* op = "extension_cpp::mymuladd";
  check_floating(op, "a", a);
  check_like(op, "b", b, a);
  Tensor out = torch::stable::empty_like(a);
  EXTENSION_CPP_DISPATCH(a.scalar_type(), op, [&] {
    using A = Acc<scalar_t>;
    elementwise<scalar_t>(a, b, out, MulAdd<A>{static_cast<A>(c)});
  });
  return out;
}
// [/kernel]

}  // namespace

// [register]
STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CUDA, m) {
  m.impl("mymuladd", TORCH_BOX(&mymuladd_cuda));
}
// [/register]

}  // namespace extension_cpp
