// Whose memory is whose: the host's or a GPU's.
//
// Under `opwright emulate`, a tensor's device says so. In any other process all tensors are CPU
// tensors, and a launcher may expect any of its arguments on the host. Two things are still certain
// there: what ATen makes without being given a device is the host's, and no memory is both.
#pragma once

namespace opwright {
namespace {

// An owner is the index of a GPU, or one of these. Pinned and managed memory belongs to Both.
constexpr int kHost = -1, kBoth = -2, kOneOfThem = -3;

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// A storage may have been freed, or have moved to grow. Memory from cudaMalloc has none.
bool still_holds(const std::optional<WeakStorage>& storage, uintptr_t begin, uintptr_t end) {
  if (!storage) return true;
  const auto owner = storage->lock();
  const auto data = owner ? uintptr_t(owner->data()) : 0;
  return owner && data <= begin && end <= data + owner->nbytes();
}

// What has happened to a storage, or to memory from cudaMalloc, during the call from Python.
struct Use {
  uintptr_t begin, end;
  std::optional<WeakStorage> storage;
  int owner;
  std::string name, host_access;
  const char* kernel = nullptr;  // the last that touched it
  bool exists() const { return still_holds(storage, begin, end); }
};

struct Call {
  std::map<uintptr_t, Use> uses;  // by first address
  std::string fault;
  bool has_waited = false;  // for the GPU, since the last launch
  std::array<std::pair<uintptr_t, size_t>, 8>
      fetched{};  // the last elements that Thrust has copied
  at::CallbackHandle observer = 0;
};

thread_local Call* call;

const c10::impl::DeviceGuardImplInterface* gpus() {
  return python.has_gpus ? c10::impl::getDeviceGuardImpl(c10::kCUDA) : nullptr;
}

Use* use_at(uintptr_t address) {
  if (!call) return nullptr;
  auto next = call->uses.upper_bound(address);
  if (next == call->uses.begin()) return nullptr;
  Use& use = (--next)->second;
  return address < use.end && use.exists() ? &use : nullptr;
}

// Call this once nothing more can happen to the memory.
void judge(const Use& use) {
  if (use.host_access.empty() || !call->fault.empty()) return;
  if (use.owner < 0 && !(use.owner == kOneOfThem && use.kernel)) return;
  call->fault = text(use.host_access, "\nThat memory is the GPU's",
                     use.kernel ? text(", since the kernel ", use.kernel, " uses it") : "",
                     ", so on a GPU this line crashes. Copy the value to the host first, with ",
                     ".item(), .cpu() or cudaMemcpy, or pass the pointer to the kernel.");
}

void forget_uses(uintptr_t begin, uintptr_t end) {
  auto next = call->uses.lower_bound(end);
  while (next != call->uses.begin() && std::prev(next)->second.end > begin) {
    judge(std::prev(next)->second);
    call->uses.erase(std::prev(next));
  }
}

Use& new_use(const Use& use) {
  forget_uses(use.begin, use.end);
  return call->uses[use.begin] = use;
}

Use* use_of(const c10::TensorImpl& tensor) {
  const bool is_traced =
      tensor.is_python_dispatch() || tensor.key_set().has(c10::DispatchKey::Functionalize);
  if (!call || is_traced || !tensor.has_storage()) return nullptr;
  const c10::Storage& storage = tensor.storage();
  if (tensor.is_meta() || !storage.nbytes()) return nullptr;
  const auto begin = uintptr_t(storage.data()), end = begin + storage.nbytes();
  if (Use* known = use_at(begin); known && known->end >= end) return known;
  return &new_use({begin, end, storage.getWeakStorageImpl(), kOneOfThem});
}

// `on_cpu` says that the library was built to take CPU tensors for the GPU's.
int owner_of(const c10::TensorImpl& tensor, bool on_cpu) {
  const c10::Allocator* allocator = tensor.storage().allocator();
  if (tensor.is_cuda()) return tensor.device().index();
  if (allocator && allocator != c10::GetCPUAllocator()) return kBoth;
  const Use* use = use_of(tensor);
  return !on_cpu ? kHost : use ? use->owner : kOneOfThem;
}

[[gnu::noinline]] void note_host_access(uintptr_t address, bool writes) {
  Use* use = use_at(address);
  if (!use || use->name.empty() || !use->host_access.empty()) return;
  const auto has_it = [=](auto element) { return address - element.first < element.second; };
  if (std::ranges::any_of(call->fetched, has_it)) return;
  use->host_access =
      text("the host ", writes ? "writes " : "reads ", use->name, where_in_host_code());
}

// ---- Following ATen's operators, in a call with CPU tensors ----

struct Origin : at::ObserverContext {
  bool names_device = false, is_host = true;
  std::vector<const Use*> inputs;

  void add(const c10::IValue& value) {
    names_device |= value.isDevice();
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) add(item);
    } else if (value.isTensor() && value.toTensor().defined()) {
      inputs.push_back(use_of(*value.toTensor().unsafeGetTensorImpl()));
      is_host &= inputs.back() && inputs.back()->owner == kHost;
    }
  }
};

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& op) {
  auto origin = std::make_unique<Origin>();
  for (const c10::IValue& value : op.inputs()) origin->add(value);
  const std::string_view name = op.name();
  origin->names_device |=
      origin->inputs.size() == 2 && (name == "aten::to" || name == "aten::type_as");
  origin->is_host &= !origin->names_device && name.starts_with("aten::");
  return origin;
}

void after_operator(const at::RecordFunction& op, at::ObserverContext* context) {
  if (!context) return;
  const auto& origin = *static_cast<Origin*>(context);
  for (const c10::IValue& value : op.outputs()) {
    Use* use = value.isTensor() ? use_of(*value.toTensor().unsafeGetTensorImpl()) : nullptr;
    if (!use) continue;
    if (std::ranges::count(origin.inputs, use) == 0) {
      use->owner = origin.is_host ? kHost : kOneOfThem;
    } else if (origin.names_device) {
      use->owner = kBoth;  // with a GPU, this may have been a copy from one to the other
    }
  }
}

void follow_operators() {
  call->observer =
      at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace

int device_count() {
  return gpus() ? gpus()->deviceCount() : 1;
}

int current_device() {
  return gpus() ? gpus()->getDevice().index() : 0;
}

int exchange_device(int index) {
  if (index < 0 || !gpus()) return current_device();
  return gpus()->exchangeDevice({c10::kCUDA, c10::DeviceIndex(index)}).index();
}

}  // namespace opwright
