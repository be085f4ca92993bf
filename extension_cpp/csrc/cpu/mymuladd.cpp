#include <torch/csrc/stable/library.h>

#include "checks.h"
#include "cpu/elementwise.h"

namespace extension_cpp {
namespace {

// [kernel]
Tensor mymuladd_cpu(const Tensor& a, const Tensor& b, double c) {
  // The dispatcher checks that these are tensors, and nothing more.
  constexpr const char* op = "extension_cpp::mymuladd";
  check_floating(op, "a", a);
  check_like(op, "b", b, a);

  // empty_like keeps the strides of a dense input, so a transposed one needs no copy.
  Tensor out = torch::stable::empty_like(a);

  // The lambda is compiled once for each dtype, with scalar_t set to its C++ type.
  EXTENSION_CPP_DISPATCH(a.scalar_type(), op, [&] {
    const auto offset = static_cast<Acc<scalar_t>>(c);
    // `x` and `y` are vectors. To call std::exp or the like, declare them as Acc<scalar_t>.
    elementwise<scalar_t>(a, b, out, [=](auto x, auto y) { return x * y + offset; });
  });
  return out;
}
// [/kernel]

}  // namespace

// [schema]
STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def("mymuladd(Tensor a, Tensor b, float c) -> Tensor");
}
// [/schema]

// [register]
STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("mymuladd", TORCH_BOX(&mymuladd_cpu));
}
// [/register]

}  // namespace extension_cpp
