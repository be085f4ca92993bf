// One kernel in place of all of PyTorch's CUDA kernels. It runs the CPU kernel on *twins*, which
// are CPU tensors that share their memory with the arguments.
#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/native/transformers/attention.h>

namespace {

using at::Tensor;
using c10::DispatchKey;

// The twins of one call. Tensors that share a storage get twins that do, or the CPU kernel would
// not notice an overlap.
class Twins {
 public:
  Tensor of(const Tensor& tensor, Device device) {
    for (const auto& [on_gpu, on_host] : tensors_) {
      if (tensor.is_same(device.is_cpu() ? on_gpu : on_host)) {
        return device.is_cpu() ? on_host : on_gpu;
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_quantized() && !tensor.is_nested(),
                                "A quantized or nested tensor is not emulated here.");
    const c10::DispatchKeySet views(
        {DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor});
    const auto keys = c10::DispatchKeySet(tensor.options().device(device).computeDispatchKey()) |
                      (tensor.key_set() & views);
    Tensor twin;
    if (tensor.is_sparse()) {
      twin = at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype());
    } else if (tensor.layout() != c10::kStrided) {
      twin = at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, device, tensor.layout(),
                                                              tensor.dtype());
    } else {
      twin = at::detail::make_tensor<c10::TensorImpl>(of(tensor.storage(), device), keys,
                                                      tensor.dtype());
    }
    update(twin, tensor);
    device.is_cpu() ? tensors_.emplace_back(tensor, twin) : tensors_.emplace_back(twin, tensor);
    return twin;
  }

  c10::Storage of(const c10::Storage& storage, Device device) {
    for (const auto& [on_gpu, on_host] : storages_) {
      if (!storage.is_alias_of(device.is_cpu() ? on_gpu : on_host)) continue;
      if (device.is_cpu()) return on_host;
      if (on_gpu.data() != on_host.data()) {  // the kernel has made it larger
        on_gpu.set_data_ptr_noswap(borrow(on_host, device));
        on_gpu.set_nbytes(on_host.nbytes());
      }
      return on_gpu;
    }
    const c10::Storage twin({}, storage.nbytes(), borrow(storage, device),
                            device.is_cpu() ? c10::GetCPUAllocator() : &gpu_memory,
                            storage.resizable());
    device.is_cpu() ? storages_.emplace_back(storage, twin) : storages_.emplace_back(twin, storage);
    return twin;
  }

  // Gives `tensor` the shape and the memory of its twin.
  void update(const Tensor& tensor, const Tensor& twin) {
    c10::TensorImpl *to = tensor.unsafeGetTensorImpl(), *from = twin.unsafeGetTensorImpl();
    const auto part = [&](const Tensor& member) { return of(member, tensor.device()); };
    if (auto* coo = dynamic_cast<at::SparseTensorImpl*>(from)) {
      auto* target = static_cast<at::SparseTensorImpl*>(to);
      target->raw_resize_(coo->sparse_dim(), coo->dense_dim(), coo->sizes());
      target->set_indices_and_values_unsafe(part(coo->indices()), part(coo->values()));
      target->set_coalesced(coo->coalesced());
    } else if (auto* csr = dynamic_cast<at::SparseCsrTensorImpl*>(from)) {
      static_cast<at::SparseCsrTensorImpl*>(to)->set_member_tensors(
          part(csr->compressed_indices()), part(csr->plain_indices()), part(csr->values()),
          csr->sizes());
    } else {
      const c10::Storage storage = of(twin.storage(), tensor.device());
      if (!storage.is_alias_of(tensor.storage())) to->set_storage_keep_dtype(storage);
      if (to->sizes() != from->sizes() || to->strides() != from->strides() ||
          to->storage_offset() != from->storage_offset()) {
        to->set_sizes_and_strides(from->sizes(), from->strides(), from->storage_offset());
      }
    }
  }

 private:
  static c10::DataPtr borrow(const c10::Storage& owner, Device device) {
    const auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
    return {const_cast<void*>(owner.data()), new c10::Storage(owner), release, device};
  }

  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

template <typename Change>
c10::IValue with_tensors_changed(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors_changed(list.get(i), change));
  return list;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// The operators whose CUDA kernels start by checking the device of each positional argument.
std::set<std::string> strict_operators;

// A copy may join any two devices. Otherwise only these tensors may stay on the host.
bool may_differ(const c10::FunctionSchema& schema, const c10::Argument& argument, const Tensor& t) {
  if (schema.name().starts_with("aten::copy_")) return true;
  if (strict_operators.contains(c10::toString(schema.operator_name())) && !argument.kwarg_only()) {
    return false;
  }
  const bool are_indices =
      argument.name() == "indices" && schema.name().find("index") != size_t(-1);
  return t.is_cpu() && !is_written(argument) && (t.dim() == 0 || are_indices);
}

Device device_of_call(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<Device> found;
  for (const c10::IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) return gpu(value.toDevice().index());
    with_tensors_changed(value, [&](const Tensor& tensor) {
      if (!found && tensor.is_cuda()) found = tensor.device();
      return tensor;
    });
  }
  TORCH_CHECK(found, "Expected a 'cpu' device type for generator but found 'cuda'");
  return *found;
}

at::Generator host_generator(const c10::IValue& given, Device device) {
  const auto chosen = given.isNone() ? default_generators[device.index()] : given.toGenerator();
  TORCH_CHECK(chosen.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  return chosen.get<Generator>()->for_the_host();
}

// A view reads no memory, and a composite kernel only calls other operators.
void run_unchanged(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  keys = keys.remove_backend(c10::BackendComponent::CUDABit) |
         c10::DispatchKeySet(c10::BackendComponent::CPUBit);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(keys.highestPriorityTypeId()),
                              op.operator_name(), " is not emulated, because PyTorch has no CPU ",
                              "kernel for it. This part of the program needs a real GPU.");
  op.redispatchBoxed(keys, stack);
}

void run_on_twins(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Device device = device_of_call(torch::jit::last(*stack, schema.arguments().size()));
  const c10::DeviceGuard guard(device);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Twins twins;
  std::vector<Tensor> written, on_host;
  auto value = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    if (value->isDevice()) *value = Device(c10::kCPU);
    if (value->isStorage()) {
      TORCH_CHECK(value->toStorage().device() == device, "The storage is not on ", device);
      *value = twins.of(value->toStorage(), c10::kCPU);
    }
    if (argument.name() == "generator") *value = host_generator(*value, device);
    *value = with_tensors_changed(*value, [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.device() == device || may_differ(schema, argument, tensor),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), "! (when checking argument ", argument.name(),
                  " of ", schema.name(), ")");
      if (!tensor.is_cuda()) return on_host.emplace_back(tensor);
      if (is_written(argument)) written.push_back(tensor);
      return twins.of(tensor, c10::kCPU);
    });
    ++value;
  }
  try {
    run_unchanged(op, keys, stack);
    for (const Tensor& tensor : written) twins.update(tensor, twins.of(tensor, c10::kCPU));
    for (value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
      *value = with_tensors_changed(*value, [&](const Tensor& tensor) {
        const auto is_it = [&](const Tensor& argument) { return tensor.is_same(argument); };
        return std::ranges::any_of(on_host, is_it) ? tensor : twins.of(tensor, device);
      });
    }
  } catch (c10::NotImplementedError& error) {
    error.add_context(c10::str("(The emulator runs ", schema.name(), " with its CPU kernel.)"));
    throw;
  }
}

// These have one kernel for all devices, which calls into CUDA itself.
constexpr std::string_view kCallCuda[] = {"aten::copy_", "aten::convolution_backward",
                                          "aten::ldexp", "aten::ldexp_"};

void replace_kernels() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // that a kernel is overridden
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto& dispatcher = c10::Dispatcher::singleton();
  const bool has_cuda_kernels = dispatcher.findSchemaOrThrow("aten::add", "Tensor")
                                    .hasKernelForDispatchKey(DispatchKey::CUDA);
  for (const DispatchKey key :
       {DispatchKey::CUDA, DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA,
        DispatchKey::QuantizedCUDA, DispatchKey::NestedTensorCUDA}) {
    const DispatchKey cpu = c10::toRuntimePerBackendFunctionalityKey(c10::toFunctionalityKey(key),
                                                                     c10::BackendComponent::CPUBit);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op) continue;
      const bool is_whole = key == DispatchKey::CUDA && std::ranges::count(kCallCuda, name.name) &&
                            !op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
      if (!is_whole && !op->hasKernelForDispatchKey(has_cuda_kernels ? key : cpu)) continue;
      const bool is_view = std::ranges::any_of(op->schema().returns(), [](const auto& result) {
        return result.alias_info() && !is_written(result);
      });
      const bool is_nested =
          key == DispatchKey::NestedTensorCUDA || name.name.starts_with("aten::_nested");
      const bool needs_twins =
          is_whole || (op->hasKernelForDispatchKey(cpu) && !is_view && !is_nested);
      auto kernel = needs_twins ? c10::KernelFunction::makeFromBoxedFunction<&run_on_twins>()
                                : c10::KernelFunction::makeFromBoxedFunction<&run_unchanged>();
      new auto(
          dispatcher.registerImpl(name, key, kernel, std::nullopt, nullptr, "opwright emulate"));
    }
  }
  // Attention would ask the card which of its fused kernels it can run.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(
      [](auto...) { return int64_t(at::SDPBackend::math); });
}

}  // namespace
