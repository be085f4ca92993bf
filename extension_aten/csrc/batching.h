// Support file: `opwright update` replaces it, unless you have edited it.
// vmap rules, each written once for a whole family of operators.
//
// Inside vmap a tensor is a wrapper that has one sample's shape. It holds the physical tensor (the
// whole batch), the position of the batch dimension, and the nesting level of its vmap.
// The rules are boxed: they take their arguments from a stack of IValues, so any signature works.

#pragma once

#include <ATen/OpMathType.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <torch/library.h>

#include <vector>

#include "pointwise_meta.h"

namespace extension_aten {

// The vmap that is running. In nested vmaps a rule is called once for each, innermost first.
inline at::functorch::DynamicLayer current_vmap() {
  auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer.has_value(), "extension_aten: a batched tensor has escaped from its vmap");
  return *layer;
}

// [unary]
// For a pointwise operator whose first argument is its only tensor.
inline void unary_rule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Without this guard, op.callBoxed below would dispatch to this rule again.
  c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const int64_t level = current_vmap().layerId();
  c10::IValue& x = *(stack->end() - op.schema().arguments().size());

  // 1. Take the physical tensor out. It has no batch_dim if only an outer vmap maps over it.
  auto [physical, batch_dim] = at::functorch::unwrapTensorAtLevel(x.toTensor(), level);
  x = physical;
  // 2. Call the operator once, on the whole batch. The result replaces the arguments.
  op.callBoxed(stack);
  // 3. Wrap the result. A pointwise operator leaves the batch dimension where it was.
  stack->back() = at::functorch::makeBatched(stack->back().toTensor(), batch_dim, level);
}

inline torch::CppFunction unary_batching() {
  return torch::CppFunction::makeFromBoxedFunction<&unary_rule>();
}
// [/unary]

// For a pointwise operator whose tensors broadcast and promote.
inline void broadcasting_rule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const int64_t level = current_vmap().layerId();
  const auto arguments = stack->end() - op.schema().arguments().size();
  std::vector<at::Tensor> samples;
  for (auto it = arguments; it != stack->end(); ++it) {
    if (it->isTensor()) samples.push_back(it->toTensor());
  }

  // Infer shape and dtype from one sample: a batch of 0-dim tensors promotes as a 0-dim tensor.
  const char* name = op.schema().name().c_str();
  const at::ScalarType dtype = result_dtype(name, samples);
  const int64_t sample_rank = static_cast<int64_t>(broadcast_sizes(name, samples).size());
  const bool mixed = std::any_of(samples.begin(), samples.end(),
                                 [&](const at::Tensor& x) { return x.scalar_type() != dtype; });

  std::optional<int64_t> result_batch_dim;
  for (auto it = arguments; it != stack->end(); ++it) {
    if (!it->isTensor()) continue;
    auto [physical, batch_dim] = at::functorch::unwrapTensorAtLevel(it->toTensor(), level);
    if (batch_dim.has_value()) {
      // Broadcasting aligns on the right, so insert 1s after the batch dimension to keep it first.
      physical = physical.movedim(*batch_dim, 0);
      while (physical.dim() <= sample_rank) physical = physical.unsqueeze(1);
      result_batch_dim = 0;
    }
    *it = mixed ? physical.to(at::toOpMathType(dtype)) : physical;
  }
  op.callBoxed(stack);
  const at::Tensor result = stack->back().toTensor();
  stack->back() =
      at::functorch::makeBatched(mixed ? result.to(dtype) : result, result_batch_dim, level);
}

inline torch::CppFunction broadcasting_batching() {
  return torch::CppFunction::makeFromBoxedFunction<&broadcasting_rule>();
}

}  // namespace extension_aten
