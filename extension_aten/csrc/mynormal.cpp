// mynormal(mean, std, size) draws from a normal distribution, as torch.normal does.
// It is a factory, with no tensor argument, and has an out= overload.

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/Generator.h>
#include <ATen/ops/empty.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

#include <optional>

#include "batching.h"
#include "checks.h"
#include "dispatch.h"

namespace extension_aten {
namespace {

using Sizes = c10::SymIntArrayRef;
using MaybeGenerator = std::optional<at::Generator>;
using MaybeDtype = std::optional<at::ScalarType>;
using MaybeDevice = std::optional<at::Device>;

constexpr char kName[] = "extension_aten::mynormal";

// [kernels]
void check_arguments(double stddev, Sizes size, at::ScalarType dtype) {
  TORCH_CHECK(stddev >= 0, kName, ": expected std >= 0, but got ", stddev);  // refuses NaN too
  for (const c10::SymInt& length : size) {
    TORCH_SYM_CHECK(length.sym_ge(0), kName, ": expected no negative size, but got ", size);
  }
  check_floating(kName, dtype);
}

// Your own sampler goes here. A meta tensor has no data to fill, so nothing is drawn for it.
void draw(const at::Tensor& out, double mean, double stddev, const MaybeGenerator& generator) {
  if (!out.is_meta()) out.normal_(mean, stddev, generator);
}

at::Tensor mynormal(double mean, double stddev, Sizes size, MaybeGenerator generator,
                    MaybeDtype dtype, MaybeDevice device) {
  check_arguments(stddev, size, c10::dtype_or_default(dtype));
  at::Tensor out = at::empty_symint(size, at::TensorOptions().dtype(dtype).device(device));
  draw(out, mean, stddev, generator);
  return out;
}

at::Tensor& mynormal_out(double mean, double stddev, Sizes size, MaybeGenerator generator,
                         at::Tensor& out) {
  check_arguments(stddev, size, out.scalar_type());  // first, so that an error leaves `out` alone
  out.resize__symint(size);
  draw(out, mean, stddev, generator);
  return out;
}
// [/kernels]

const auto& mynormal_op() {
  static const auto op = find_operator<decltype(mynormal)>(kName);
  return op;
}

const auto& mynormal_out_op() {
  static const auto op = find_operator<decltype(mynormal_out)>(kName, "out");
  return op;
}

// [backend_select]
// The dispatcher reads the backend from the tensor arguments. There are none, so we name it:
// the one that holds dense floating-point tensors on `device`.
at::Tensor select_backend(double mean, double stddev, Sizes size, MaybeGenerator generator,
                          MaybeDtype dtype, MaybeDevice device) {
  const c10::DispatchKeySet backend(c10::computeDispatchKey(at::kFloat, at::kStrided, device));
  return mynormal_op().redispatch(backend, mean, stddev, size, generator, dtype, device);
}
// [/backend_select]

// [vmap]
// Runs inside every vmap, batched arguments or not. Without it each sample would get the same draw.
at::Tensor mynormal_vmap(double mean, double stddev, Sizes size, MaybeGenerator generator,
                         MaybeDtype dtype, MaybeDevice device) {
  using at::functorch::RandomnessType;
  c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchVmapMode);
  const auto vmap = current_vmap();
  TORCH_CHECK(vmap.randomness() != RandomnessType::Error, kName,
              " is random: pass randomness=\"same\" or randomness=\"different\" to vmap");
  if (vmap.randomness() == RandomnessType::Same) {
    return mynormal_op().call(mean, stddev, size, generator, dtype, device);
  }
  at::SymDimVector batch_size{vmap.batchSize()};
  batch_size.append(size.begin(), size.end());
  at::Tensor batch = mynormal_op().call(mean, stddev, batch_size, generator, dtype, device);
  return at::functorch::makeBatched(batch, /*dim=*/0, vmap.layerId());
}
// [/vmap]

at::Tensor& mynormal_out_vmap(double, double, Sizes, MaybeGenerator, at::Tensor&) {
  TORCH_CHECK(false, kName, ": out= does not work inside vmap; call it without out=");
}

// [out_autograd]
// Writing to `out` would cut it from its history, so refuse if autograd is following it.
at::Tensor& mynormal_out_autograd(double mean, double stddev, Sizes size, MaybeGenerator generator,
                                  at::Tensor& out) {
  TORCH_CHECK(!needs_derivative(out), kName,
              ": out= does not support automatic differentiation, but out requires grad");
  at::AutoDispatchBelowAutograd guard;
  return mynormal_out_op().call(mean, stddev, size, generator, out);
}

// The version counter is how a backward that saved `out` earlier learns that it has changed.
at::Tensor& mynormal_out_version(double mean, double stddev, Sizes size, MaybeGenerator generator,
                                 at::Tensor& out) {
  TORCH_CHECK(out.defined(), kName, ": expected a tensor for out, but got None");
  at::AutoDispatchBelowADInplaceOrView guard;
  mynormal_out_op().call(mean, stddev, size, generator, out);
  out.unsafeGetTensorImpl()->bump_version();
  return out;
}
// [/out_autograd]

// [out_functionalize]
// The compiler wants a graph with no writes: call the factory, and make its result out's new value.
at::Tensor& mynormal_out_functionalize(double mean, double stddev, Sizes size,
                                       MaybeGenerator generator, at::Tensor& out) {
  namespace functional = at::functionalization::impl;
  if (!functional::isFunctionalTensor(out)) {
    at::AutoDispatchSkipFunctionalize guard;
    return mynormal_out_op().call(mean, stddev, size, generator, out);
  }
  const at::Tensor result =
      mynormal_op().call(mean, stddev, size, generator, out.scalar_type(), out.device());
  functional::sync(out);
  functional::replace_(out,
                       functional::from_functional_tensor(result, /*assert_functional=*/false));
  functional::commit_update(out);  // tells out's base and its other views
  functional::sync(out);
  return out;
}
// [/out_functionalize]

// [backends]
void register_kernels(torch::Library& m) {
  m.impl("mynormal", TORCH_FN(mynormal));
  m.impl("mynormal.out", TORCH_FN(mynormal_out));
}

TORCH_LIBRARY_IMPL(extension_aten, CPU, m) {
  register_kernels(m);
}

TORCH_LIBRARY_IMPL(extension_aten, Meta, m) {
  register_kernels(m);
}

TORCH_LIBRARY_IMPL(extension_aten, BackendSelect, m) {
  m.impl("mynormal", TORCH_FN(select_backend));
}
// [/backends]

}  // namespace

// [schemas]
TORCH_LIBRARY_FRAGMENT(extension_aten, m) {
  m.def(
      "mynormal(float mean, float std, SymInt[] size, *, Generator? generator=None, "
      "ScalarType? dtype=None, Device? device=None) -> Tensor",
      {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
  m.def(
      "mynormal.out(float mean, float std, SymInt[] size, *, Generator? generator=None, "
      "Tensor(a!) out) -> Tensor(a!)",
      {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
}
// [/schemas]

TORCH_LIBRARY_IMPL(extension_aten, FuncTorchVmapMode, m) {
  m.impl("mynormal", TORCH_FN(mynormal_vmap));
  m.impl("mynormal.out", TORCH_FN(mynormal_out_vmap));
}

TORCH_LIBRARY_IMPL(extension_aten, Autograd, m) {
  m.impl("mynormal.out", TORCH_FN(mynormal_out_autograd));
}

TORCH_LIBRARY_IMPL(extension_aten, ADInplaceOrView, m) {
  m.impl("mynormal.out", TORCH_FN(mynormal_out_version));
}

TORCH_LIBRARY_IMPL(extension_aten, Functionalize, m) {
  m.impl("mynormal.out", TORCH_FN(mynormal_out_functionalize));
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
// Before torch 2.14, compiled training merges two equal calls in spite of the tag. It never merges
// two calls of empty(), so there we trace each draw as an operator on an empty tensor of its own.
namespace {

at::Tensor mynormal_like(const at::Tensor& like, double mean, double stddev,
                         MaybeGenerator generator) {
  return mynormal(mean, stddev, like.sym_sizes(), generator, like.scalar_type(), like.device());
}

at::Tensor mynormal_functionalize(double mean, double stddev, Sizes size, MaybeGenerator generator,
                                  MaybeDtype dtype, MaybeDevice device) {
  static const auto op = find_operator<decltype(mynormal_like)>("extension_aten::_mynormal_like");
  check_arguments(stddev, size, c10::dtype_or_default(dtype));
  const at::Tensor like = at::empty_symint(size, at::TensorOptions().dtype(dtype).device(device));
  return op.call(like, mean, stddev, generator);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(extension_aten, m) {
  m.def("_mynormal_like(Tensor like, float mean, float std, Generator? generator) -> Tensor",
        {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
  m.impl("_mynormal_like", c10::DispatchKey::CPU, TORCH_FN(mynormal_like));
  m.impl("_mynormal_like", c10::DispatchKey::Meta, TORCH_FN(mynormal_like));
  m.impl("mynormal", c10::DispatchKey::Functionalize, TORCH_FN(mynormal_functionalize));
}
#endif

}  // namespace extension_aten
