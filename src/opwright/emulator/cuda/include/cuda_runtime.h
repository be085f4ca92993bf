// CUDA's runtime API, for devices on which all work has ended when its call returns. As with
// nvcc, every .cu file gets this header, and with it the language.
#pragma once

#include <chrono>
#include <cstring>

// clang-format off
#include "opwright/tensors.h"
#include "opwright/language.h"
#include "opwright/vectors.h"
#ifdef __CUDACC__
#include "opwright/math.h"
#include "opwright/intrinsics.h"
#include "opwright/atomics.h"
#include "opwright/warp.h"
#include "opwright/ptx/matrices.h"
#include "opwright/ptx/warps.h"
#else
#define __global__
#endif
// clang-format on

#define CUDA_VERSION 12080
#define CUDART_VERSION CUDA_VERSION
#define cudaStreamLegacy (reinterpret_cast<cudaStream_t>(1))
#define cudaStreamPerThread (reinterpret_cast<cudaStream_t>(2))
constexpr unsigned cudaStreamDefault = 0, cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2;

enum cudaError {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidDevice = 101
};
using cudaError_t = cudaError;
using cudaEvent_t = std::chrono::steady_clock::time_point*;

// clang-format off
enum cudaMemcpyKind {
  cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1 };
enum cudaSharedCarveout { cudaSharedmemCarveoutMaxL1 = 0, cudaSharedmemCarveoutMaxShared = 100 };

// The limits of sm_80. It has few multiprocessors, so that grids that are sized by them stay small.
struct cudaDeviceProp {
  char name[256] = "Opwright's emulator";
  int major = 8, minor = 0, multiProcessorCount = 4, warpSize = 32, regsPerBlock = 65536;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, maxBlocksPerMultiProcessor = 32;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {INT_MAX, 65535, 65535};
  int l2CacheSize = 40 << 20, cooperativeLaunch = 1;
  size_t sharedMemPerBlock = opwright::kSharedBytes, sharedMemPerMultiprocessor = 164 << 10;
  size_t sharedMemPerBlockOptin = opwright::kOptInSharedBytes;
  size_t totalGlobalMem = size_t{16} << 30, totalConstMem = 64 << 10;
};

#define OPWRIGHT_ATTRIBUTES(X) \
  X(ComputeCapabilityMajor, major) X(ComputeCapabilityMinor, minor) X(WarpSize, warpSize) \
  X(MultiProcessorCount, multiProcessorCount) X(MaxThreadsPerBlock, maxThreadsPerBlock) \
  X(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor) X(L2CacheSize, l2CacheSize) \
  X(MaxGridDimX, maxGridSize[0]) X(MaxGridDimY, maxGridSize[1]) X(MaxGridDimZ, maxGridSize[2]) \
  X(MaxSharedMemoryPerBlock, sharedMemPerBlock) X(CooperativeLaunch, cooperativeLaunch) \
  X(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin) \
  X(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor)
#define OPWRIGHT_ENUMERATOR(name, field) cudaDevAttr##name,
#define OPWRIGHT_VALUE(name, field) int(cudaDeviceProp{}.field),
enum cudaDeviceAttr { OPWRIGHT_ATTRIBUTES(OPWRIGHT_ENUMERATOR) };

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {OPWRIGHT_ATTRIBUTES(OPWRIGHT_VALUE)};
  return *value = values[attribute], cudaSuccess;
}
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) { return *p = {}, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = opwright::current_device(), cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = opwright::device_count(), cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
  return device < opwright::device_count() ? (opwright::exchange_device(device), cudaSuccess) : cudaErrorInvalidDevice;
}

// A launch that fails throws, so no error is ever left to find.
#define OPWRIGHT_SUCCEEDS(name) template <typename... A> cudaError_t name(A...) { return cudaSuccess; }
OPWRIGHT_SUCCEEDS(cudaGetLastError) OPWRIGHT_SUCCEEDS(cudaPeekAtLastError)
OPWRIGHT_SUCCEEDS(cudaStreamWaitEvent) OPWRIGHT_SUCCEEDS(cudaStreamQuery)
OPWRIGHT_SUCCEEDS(cudaEventQuery) OPWRIGHT_SUCCEEDS(cudaFuncSetCacheConfig)
#define OPWRIGHT_WAITS(name) template <typename... A> cudaError_t name(A...) { return opwright::wait_for_gpu(), cudaSuccess; }
OPWRIGHT_WAITS(cudaDeviceSynchronize) OPWRIGHT_WAITS(cudaStreamSynchronize) OPWRIGHT_WAITS(cudaEventSynchronize)

inline const char* cudaGetErrorString(cudaError_t e) {
  return e == cudaSuccess ? "no error" : e == cudaErrorInvalidValue ? "invalid argument" : e == cudaErrorInvalidDevice ? "invalid device ordinal" : "out of memory";
}
inline const char* cudaGetErrorName(cudaError_t e) {
  return e == cudaSuccess ? "cudaSuccess" : e == cudaErrorInvalidValue ? "cudaErrorInvalidValue" : e == cudaErrorInvalidDevice ? "cudaErrorInvalidDevice" : "cudaErrorMemoryAllocation";
}

// ---- Streams and events. An event's time is the CPU's. ----
inline cudaError_t cudaStreamCreate(cudaStream_t* s) { return *s = reinterpret_cast<cudaStream_t>(new char), cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaStreamCreate(s); }
inline cudaError_t cudaStreamDestroy(cudaStream_t s) { return delete reinterpret_cast<char*>(s), cudaSuccess; }
inline cudaError_t cudaEventCreate(cudaEvent_t* e) { return *e = new std::chrono::steady_clock::time_point, cudaSuccess; }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) { return cudaEventCreate(e); }
inline cudaError_t cudaEventDestroy(cudaEvent_t e) { return delete e, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t = nullptr) { return *e = std::chrono::steady_clock::now(), cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  return *ms = std::chrono::duration<float, std::milli>(*to - *from).count(), cudaSuccess;
}

// ---- Memory ----
template <typename T> cudaError_t cudaMalloc(T** p, size_t n, bool for_both = false) {
  return (*p = static_cast<T*>(opwright::allocate(n, for_both))) ? cudaSuccess : cudaErrorMemoryAllocation;
}
template <typename T> cudaError_t cudaMallocAsync(T** p, size_t n, cudaStream_t) { return cudaMalloc(p, n); }
template <typename T> cudaError_t cudaMallocManaged(T** p, size_t n, unsigned = 1) { return cudaMalloc(p, n, true); }
template <typename T> cudaError_t cudaMallocHost(T** p, size_t n, unsigned = 0) { return cudaMalloc(p, n, true); }
inline cudaError_t cudaFree(void* p) { return !p || opwright::release(p) ? cudaSuccess : cudaErrorInvalidValue; }
inline cudaError_t cudaFreeAsync(void* p, cudaStream_t) { return cudaFree(p); }
inline cudaError_t cudaFreeHost(void* p) { return cudaFree(p); }

namespace opwright {
// A copy that is given no stream makes the host wait.
inline cudaError_t copy(void* to, const void* from, size_t n, cudaMemcpyKind kind, const cudaStream_t* stream, Site site) {
  const auto way = kind == cudaMemcpyDeviceToHost ? Transfer::ToHost
                   : kind == cudaMemcpyHostToDevice && !stream ? Transfer::BlockingFromHost : Transfer::Other;
  const bool is_hosts = kind == cudaMemcpyHostToHost;
  return transfer({"cudaMemcpy", to, from, n, way, is_hosts ? current_stream() : stream ? *stream : nullptr, site}), cudaSuccess;
}
}  // namespace opwright
#define OPWRIGHT_COPY(name, result, ...) \
  inline cudaError_t name(__VA_ARGS__, opwright::Site site = {}) { const cudaStream_t* stream = nullptr; return result; } \
  inline cudaError_t name##Async(__VA_ARGS__, cudaStream_t given = nullptr, opwright::Site site = {}) { const cudaStream_t* stream = &given; return result; }
OPWRIGHT_COPY(cudaMemcpy, opwright::copy(to, from, n, kind, stream, site), void* to, const void* from, size_t n, cudaMemcpyKind kind)
OPWRIGHT_COPY(cudaMemset, (opwright::transfer({"cudaMemset", to, nullptr, n, {}, stream ? *stream : nullptr, site}, byte), cudaSuccess), void* to, int byte, size_t n)
OPWRIGHT_COPY(cudaMemcpyToSymbol, offset + n > sizeof symbol ? cudaErrorInvalidValue : opwright::copy((char*)&symbol + offset, from, n, kind, stream, site),
              auto& symbol, const void* from, size_t n, size_t offset = 0, cudaMemcpyKind kind = cudaMemcpyHostToDevice)
OPWRIGHT_COPY(cudaMemcpyFromSymbol, offset + n > sizeof symbol ? cudaErrorInvalidValue : opwright::copy(to, (const char*)&symbol + offset, n, kind, stream, site),
              void* to, const auto& symbol, size_t n, size_t offset = 0, cudaMemcpyKind kind = cudaMemcpyDeviceToHost)
template <typename T> cudaError_t cudaGetSymbolAddress(void** p, const T& symbol) { return *p = (void*)&symbol, cudaSuccess; }

// ---- Kernels ----
#define OPWRIGHT_LAUNCH(name, is_cooperative) \
  template <typename Kernel> \
  cudaError_t name(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes = 0, cudaStream_t stream = nullptr, opwright::Site site = {}) { \
    const void* address = opwright::Address(kernel); \
    const auto start = opwright::Address::starters()[address]; \
    if (!start) throw std::runtime_error("To be emulated, " #name " must be in the file that casts its kernel to void*."); \
    return start(address, arguments, {{grid, block, shared_bytes, stream, is_cooperative}, site}), cudaSuccess; \
  }
OPWRIGHT_LAUNCH(cudaLaunchKernel, false)
OPWRIGHT_LAUNCH(cudaLaunchCooperativeKernel, true)
template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (size_t(value) > opwright::kOptInSharedBytes) return cudaErrorInvalidValue;
  return opwright::opt_in_to_shared_memory((const void*)kernel, value), cudaSuccess;
}
template <typename Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) { return *blocks = 1, cudaSuccess; }
template <typename Kernel>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* grid, int* block, Kernel, size_t = 0, int limit = 0) {
  return *grid = cudaDeviceProp{}.multiProcessorCount, *block = limit && limit < 256 ? limit : 256, cudaSuccess;
}
// clang-format on
