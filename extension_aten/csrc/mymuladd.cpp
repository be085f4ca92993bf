// mymuladd(a, b, c) = a * b + c, in one pass, with broadcasting and type promotion.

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

constexpr char kName[] = "extension_aten::mymuladd";

// [kernels]
at::Tensor mymuladd_meta(const at::Tensor& a, const at::Tensor& b, double /*c*/) {
  return empty_pointwise(kName, {a, b});
}

at::Tensor mymuladd_cpu(const at::Tensor& a, const at::Tensor& b, double c) {
  // The same checks and the same allocation, so that the two kernels cannot disagree.
  at::Tensor out = mymuladd_meta(a, b, c);
  pointwise_cpu(out, [c](auto x, auto y) { return x * y + static_cast<decltype(x)>(c); }, a, b);
  return out;
}
// [/kernels]

// [autograd]
// Goes back through the dispatcher, so that tracing sees the call and Meta gets its turn.
at::Tensor below_autograd(const at::Tensor& a, const at::Tensor& b, double c) {
  static const auto op = find_operator<decltype(mymuladd_cpu)>(kName);
  at::AutoDispatchBelowADInplaceOrView guard;
  return op.call(a, b, c);
}

struct MyMulAdd : torch::autograd::Function<MyMulAdd> {
  static constexpr bool is_traceable = true;  // compiled autograd may trace the backward

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& a, const at::Tensor& b,
                            double c) {
    // Save what the formulas read. In a product, each gradient needs only the other input.
    ctx->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    return below_autograd(a, b, c);
  }

  // Differentiable operators only, which gives double backward. The engine sums each gradient
  // over the broadcast dimensions, and casts it to its input's dtype.
  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    return {ctx->needs_input_grad(0) ? grads[0].mul(saved[1]) : at::Tensor(),
            ctx->needs_input_grad(1) ? grads[0].mul(saved[0]) : at::Tensor(), at::Tensor()};
  }
};

at::Tensor mymuladd_autograd(const at::Tensor& a, const at::Tensor& b, double c) {
  TORCH_CHECK(a.defined() && b.defined(), kName, ": expected a tensor, but got None");
  if (needs_derivative(a) || needs_derivative(b)) return MyMulAdd::apply(a, b, c);
  return below_autograd(a, b, c);
}
// [/autograd]

}  // namespace

// There is no Autocast kernel: like a * b + c, the operator promotes, in an autocast region or not.
// [registration]
TORCH_LIBRARY_FRAGMENT(extension_aten, m) {
  m.def("mymuladd(Tensor a, Tensor b, float c) -> Tensor", {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(extension_aten, CPU, m) {
  m.impl("mymuladd", TORCH_FN(mymuladd_cpu));
}

TORCH_LIBRARY_IMPL(extension_aten, Meta, m) {
  m.impl("mymuladd", TORCH_FN(mymuladd_meta));
}

TORCH_LIBRARY_IMPL(extension_aten, Autograd, m) {
  m.impl("mymuladd", TORCH_FN(mymuladd_autograd));
}

TORCH_LIBRARY_IMPL(extension_aten, FuncTorchBatched, m) {
  m.impl("mymuladd", broadcasting_batching());
}
// [/registration]

}  // namespace extension_aten
