#include "myadd_out.h"

#include <torch/csrc/stable/library.h>

#include "cpu/elementwise.h"

namespace extension_cpp {
namespace {

void add(const Tensor& a, const Tensor& b, const Tensor& out) {
  EXTENSION_CPP_DISPATCH(a.scalar_type(), kMyaddOut, [&] {
    // `x` and `y` are vectors. To call std::exp or the like, declare them as Acc<scalar_t>.
    elementwise<scalar_t>(a, b, out, [](auto x, auto y) { return x + y; });
  });
}

void myadd_out_cpu(const Tensor& a, const Tensor& b, const Tensor& out) {
  myadd_out_with(a, b, out, add);
}

}  // namespace

// (a!) declares that `out` is written to. Without it the compiler would drop or reorder the call.
STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def("myadd_out(Tensor a, Tensor b, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("myadd_out", TORCH_BOX(&myadd_out_cpu));
}

}  // namespace extension_cpp
