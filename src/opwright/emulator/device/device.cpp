// GPUs that are real to PyTorch's dispatcher, and whose memory is the host's.
//
// This file gives PyTorch what it asks of any device: memory, a guard, streams, events and random
// number generators. twins.h gives it the built-in operators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <chrono>
#include <map>
#include <mutex>
#include <set>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

DeviceIndex gpu_count;
thread_local DeviceIndex current_gpu = 0;

// The index -1 means the current GPU.
Device gpu(DeviceIndex index = -1) {
  TORCH_CHECK(index < gpu_count, "CUDA error: invalid device ordinal. There is no cuda:", +index,
              ". Pass --gpus ", index + 1, " to `opwright emulate` to get one.");
  return {c10::kCUDA, index < 0 ? current_gpu : index};
}

struct GpuMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, c10::free_cpu, gpu()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} gpu_memory;

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& sizes = *new std::map<uintptr_t, size_t>;  // tensors may outlive statics

  static void release(void* memory) {
    const std::lock_guard lock(mutex);
    sizes.erase(uintptr_t(memory));
    c10::free_cpu(memory);
  }
  static bool holds(const void* address) {
    const std::lock_guard lock(mutex);
    const auto next = sizes.upper_bound(uintptr_t(address));
    if (next == sizes.begin()) return false;
    const auto [begin, bytes] = *std::prev(next);
    return uintptr_t(address) - begin < bytes;
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex);
    sizes[uintptr_t(memory)] = bytes;
    return {memory, memory, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pinned_memory;

// Work has ended when its call returns. So streams differ only in name, nothing has to wait, and
// an event is the CPU's time.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Time = std::chrono::steady_clock::time_point;
  static inline thread_local c10::StreamId current_streams[128];
  static inline std::atomic<c10::StreamId> last_stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device device) const override { current_gpu = gpu(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    const Device before = gpu();
    setDevice(device);
    return before;
  }

  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, gpu(device.index()));
  }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, gpu(device.index()), ++last_stream);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream getStream(Device device) const override {
    device = gpu(device.index());
    return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream before = getStream(stream.device());
    current_streams[before.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new Time(Time::clock::now())), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Time*>(event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    return Milliseconds(*static_cast<Time*>(end) - *static_cast<Time*>(start)).count();
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

// As on a GPU, its state is a seed and an offset, which each use moves on.
struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state = std::make_shared<State>();

  explicit Generator(Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // For one built-in operator. A seed gives other numbers than it does on the CPU.
  at::Generator for_the_host() {
    const std::lock_guard lock(mutex_);
    const uint64_t mixed = (state->seed + 1) * 0x9e3779b97f4a7c15 >> 32;
    return at::detail::createCPUGenerator(mixed + (state->offset += 4) / 4);
  }

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    return set_current_seed(c10::detail::getNonDeterministicRandom()), state->seed;
  }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    TORCH_CHECK(given.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state.get(), given.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  uint64_t get_offset() const override { return state->offset; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state = static_cast<Generator&>(*other).state;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto alias = c10::make_intrusive<Generator>(device());
    alias->state = state;
    return alias;
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device());
    *copy->state = *state;
    return copy;
  }
};

auto& default_generators = *new std::vector<at::Generator>;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  std::string showConfig() const override { return "  - CUDA is emulated on the CPU\n"; }
  int getNumGPUs() const override { return gpu_count; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  DeviceIndex current_device() const override { return current_gpu; }
  Device getDeviceFromPtr(void*) const override { return gpu(); }
  void deviceSynchronize(DeviceIndex) const override {}
  c10::Allocator* getCUDADeviceAllocator() const override { return &gpu_memory; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return PinnedMemory::holds(address); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[gpu(index).index()];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(gpu(index));
  }
};

}  // namespace

#include "twins.h"

#pragma GCC visibility push(default)

// Python makes the default generators, since it can hold only those that it has made.
extern "C" void opwright_add_default_generator(c10::GeneratorImpl* generator) {
  default_generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

extern "C" void opwright_add_strict_operator(const char* name) {
  strict_operators.insert(name);
}

extern "C" void opwright_install(int gpus) {
  gpu_count = gpus;
  // torch has made its hooks by now, and has no way to replace them. They hold only a vtable.
  static_assert(sizeof(Hooks) == sizeof(void*));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new Guard);
  replace_kernels();
}

#pragma GCC visibility pop
