#include <torch/csrc/stable/library.h>

#include "checks.h"
#include "cpu/elementwise.h"

namespace extension_cpp {
namespace {

Tensor mymul_cpu(const Tensor& a, const Tensor& b) {
  constexpr const char* op = "extension_cpp::mymul";
  check_floating(op, "a", a);
  check_like(op, "b", b, a);
  Tensor out = torch::stable::empty_like(a);
  EXTENSION_CPP_DISPATCH(a.scalar_type(), op, [&] {
    // `x` and `y` are vectors. To call std::exp or the like, declare them as Acc<scalar_t>.
    elementwise<scalar_t>(a, b, out, [](auto x, auto y) { return x * y; });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def("mymul(Tensor a, Tensor b) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("mymul", TORCH_BOX(&mymul_cpu));
}

}  // namespace extension_cpp
