// mysquare(x) = x * x. The smallest whole operator: copy this file to start a unary one.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "batching.h"
#include "dispatch.h"
#include "pointwise_cpu.h"
#include "pointwise_meta.h"

namespace extension_aten {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr char kName[] = "extension_aten::mysquare";

at::Tensor mysquare_meta(const at::Tensor& x) {
  return empty_pointwise(kName, {x});
}

at::Tensor mysquare_cpu(const at::Tensor& x) {
  at::Tensor out = mysquare_meta(x);
  pointwise_cpu(out, [](auto value) { return value * value; }, x);
  return out;
}

at::Tensor below_autograd(const at::Tensor& x) {
  static const auto op = find_operator<decltype(mysquare_cpu)>(kName);
  at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(x);
}

struct MySquare : torch::autograd::Function<MySquare> {
  static constexpr bool is_traceable = true;  // compiled autograd may trace the backward

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x) {
    ctx->save_for_backward({x});
    return below_autograd(x);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return {grads[0].mul(ctx->get_saved_variables()[0]).mul(2)};
  }
};

at::Tensor mysquare_autograd(const at::Tensor& x) {
  return needs_derivative(x) ? MySquare::apply(x) : below_autograd(x);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(extension_aten, m) {
  m.def("mysquare(Tensor x) -> Tensor", {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(extension_aten, CPU, m) {
  m.impl("mysquare", TORCH_FN(mysquare_cpu));
}

TORCH_LIBRARY_IMPL(extension_aten, Meta, m) {
  m.impl("mysquare", TORCH_FN(mysquare_meta));
}

TORCH_LIBRARY_IMPL(extension_aten, Autograd, m) {
  m.impl("mysquare", TORCH_FN(mysquare_autograd));
}

// [batching]
TORCH_LIBRARY_IMPL(extension_aten, FuncTorchBatched, m) {
  m.impl("mysquare", unary_batching());
}
// [/batching]

}  // namespace extension_aten
