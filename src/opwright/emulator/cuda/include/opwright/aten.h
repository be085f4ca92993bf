// What c10/cuda and ATen/cuda offer a launcher: guards, streams and checks.
#pragma once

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

// There is one device, so a guard has nothing to do.
struct CUDAGuard {
  explicit CUDAGuard(Device) {}
  explicit CUDAGuard(DeviceIndex) {}
  void set_device(Device) {}
  void set_index(DeviceIndex) {}
};

struct OptionalCUDAGuard {
  OptionalCUDAGuard() {}
  explicit OptionalCUDAGuard(std::optional<Device>) {}
  explicit OptionalCUDAGuard(std::optional<DeviceIndex>) {}
  void set_device(Device) {}
  void set_index(DeviceIndex) {}
};

// clang-format off
struct CUDAStream {
  cudaStream_t handle;
  operator cudaStream_t() const { return handle; }
  cudaStream_t stream() const { return handle; }
  DeviceIndex device_index() const { return 0; }
  Device device() const { return kCPU; }
  void synchronize() const {}
  bool query() const { return true; }
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {opwright::current_stream()}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {nullptr}; }
inline CUDAStream getStreamFromPool(bool = false, DeviceIndex = -1) { static char pool; return {reinterpret_cast<cudaStream_t>(&pool)}; }
inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex) { return {stream}; }
inline void setCurrentCUDAStream(CUDAStream stream) { opwright::current_stream() = stream; }

struct CUDAStreamGuard {
  const CUDAStream before = getCurrentCUDAStream();
  explicit CUDAStreamGuard(CUDAStream stream) { setCurrentCUDAStream(stream); }
  ~CUDAStreamGuard() { setCurrentCUDAStream(before); }
};

inline DeviceIndex device_count() { return 1; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(DeviceIndex) {}
inline void device_synchronize() {}
inline void stream_synchronize(cudaStream_t) {}
inline cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
inline cudaError_t SetDevice(DeviceIndex) { return cudaSuccess; }
inline cudaError_t MaybeSetDevice(DeviceIndex) { return cudaSuccess; }

namespace CUDACachingAllocator {
inline void* raw_alloc(size_t bytes) { return opwright::allocate(bytes); }
inline void raw_delete(void* memory) { opwright::release(memory); }
}  // namespace CUDACachingAllocator

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;
inline cudaDeviceProp* getDeviceProperties(int) { static cudaDeviceProp properties; return &properties; }
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return opwright::kWarpSize; }
inline bool is_available() { return true; }
template <typename T> T ATenCeilDiv(T a, T b) { return (a + b - 1) / b; }
// clang-format on

}  // namespace at::cuda
