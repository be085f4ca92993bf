// Support file: `opwright update` replaces it, unless you have edited it.
// Calling an operator through the dispatcher.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>

namespace extension_aten {

// The look-up is slow: keep the result in a static variable.
template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

// [needs_derivative]
// Whether `x` needs a derivative. If no input does, an Autograd kernel can skip the autograd
// function. A forward-mode tangent counts too: the autograd function rejects it with an error,
// whereas skipping the function would give zeros.
inline bool needs_derivative(const at::Tensor& x) {
  return (x.requires_grad() && at::GradMode::is_enabled()) || x._fw_grad(/*level=*/0).defined();
}
// [/needs_derivative]

}  // namespace extension_aten
