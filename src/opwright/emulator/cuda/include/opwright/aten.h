// What c10/cuda and ATen/cuda offer a launcher: guards, streams and checks.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/Exception.h>
#include <cuda_runtime.h>

#include <optional>

#define C10_CUDA_CHECK(call)                                         \
  do {                                                               \
    const cudaError_t opwright_error = call;                         \
    TORCH_CHECK(opwright_error == cudaSuccess,                       \
                "CUDA error: ", cudaGetErrorString(opwright_error)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_CHECK_WARN C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

namespace c10::cuda {

// clang-format off
struct OptionalCUDAGuard {
  const int before = opwright::current_device();
  OptionalCUDAGuard() {}
  explicit OptionalCUDAGuard(std::optional<Device> device) { if (device) set_device(*device); }
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) { if (index) set_index(*index); }
  OptionalCUDAGuard(const OptionalCUDAGuard&) = delete;
  ~OptionalCUDAGuard() { set_index(before); }
  void set_device(Device device) { set_index(device.index()); }
  void set_index(DeviceIndex index) { opwright::exchange_device(index); }
};

struct CUDAGuard : OptionalCUDAGuard {
  explicit CUDAGuard(Device device) { set_device(device); }
  explicit CUDAGuard(DeviceIndex index) { set_index(index); }
};

inline DeviceIndex device_count() { return opwright::device_count(); }
inline DeviceIndex current_device() { return opwright::current_device(); }
inline void set_device(DeviceIndex index) { opwright::exchange_device(index); }
inline void device_synchronize() { opwright::wait_for_gpu(); }
inline void stream_synchronize(cudaStream_t) { opwright::wait_for_gpu(); }
inline cudaError_t GetDevice(DeviceIndex* index) { return *index = current_device(), cudaSuccess; }
inline cudaError_t SetDevice(DeviceIndex index) { return cudaSetDevice(index); }
inline cudaError_t MaybeSetDevice(DeviceIndex index) { return cudaSetDevice(index); }

struct CUDAStream {
  cudaStream_t handle;
  DeviceIndex index;
  CUDAStream(cudaStream_t handle, DeviceIndex index) : handle(handle), index(index < 0 ? current_device() : index) {}
  operator cudaStream_t() const { return handle; }
  cudaStream_t stream() const { return handle; }
  DeviceIndex device_index() const { return index; }
  Device device() const { return opwright_on_cpu ? Device(kCPU) : Device(kCUDA, index); }
  void synchronize() const { opwright::wait_for_gpu(); }
  bool query() const { return true; }
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex index = -1) { return {opwright::current_stream(index), index}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex index = -1) { return {nullptr, index}; }
inline CUDAStream getStreamFromPool(bool = false, DeviceIndex index = -1) { static char pool; return {reinterpret_cast<cudaStream_t>(&pool), index}; }
inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex index) { return {stream, index}; }
inline void setCurrentCUDAStream(CUDAStream stream) { opwright::current_stream(stream.index) = stream; }

struct CUDAStreamGuard {
  const CUDAGuard device;
  const CUDAStream before = getCurrentCUDAStream();
  explicit CUDAStreamGuard(CUDAStream stream) : device(stream.index) { setCurrentCUDAStream(stream); }
  ~CUDAStreamGuard() { setCurrentCUDAStream(before); }
};

namespace CUDACachingAllocator {
inline void* raw_alloc(size_t bytes) { return opwright::allocate(bytes); }
inline void raw_delete(void* memory) { opwright::release(memory); }
struct CUDAAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override { void* memory = raw_alloc(bytes); return {memory, memory, raw_delete, getCurrentCUDAStream().device()}; }
  DeleterFnPtr raw_deleter() const override { return raw_delete; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline CUDAAllocator* get() { static CUDAAllocator allocator; return &allocator; }
}  // namespace CUDACachingAllocator

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;
inline cudaDeviceProp* getDeviceProperties(int) { static cudaDeviceProp properties; return &properties; }
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline c10::Allocator* getCUDADeviceAllocator() { return CUDACachingAllocator::get(); }
inline int warp_size() { return opwright::kWarpSize; }
inline bool is_available() { return true; }
template <typename T> T ATenCeilDiv(T a, T b) { return (a + b - 1) / b; }
// clang-format on

}  // namespace at::cuda
