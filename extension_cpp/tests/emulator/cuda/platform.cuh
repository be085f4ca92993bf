// Stands in for csrc/cuda/platform.cuh, and for the part of CUDA C++ that is defined below.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "fibers.h"

// Register the kernels for CPU tensors, in a namespace of their own.
#undef STABLE_TORCH_LIBRARY_IMPL
#define EMULATOR_IMPL(ns, m, uid) _STABLE_TORCH_LIBRARY_IMPL(ns, CPU, m, uid)
#define STABLE_TORCH_LIBRARY_IMPL(ns, key, m) EMULATOR_IMPL(EMULATED_NAMESPACE, m, __COUNTER__)

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = emulator::kWarpSize;
using cudaStream_t = void*;

namespace emulator {

inline unsigned lane() {
  return current % kWarpSize;
}

template <typename T>
T shuffle(unsigned mask, T value, unsigned source_lane) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  Fiber& self = fibers[current];
  self.mask = mask;
  self.source_lane = source_lane < kWarpSize ? source_lane : lane();
  std::memcpy(&self.sent, &value, sizeof value);
  wait(State::AtShuffle);
  std::memcpy(&value, &self.received, sizeof value);
  return value;
}

inline dim3 unravel(uint64_t i, dim3 size) {
  return dim3(i % size.x, i / size.x % size.y, i / size.x / size.y);
}

}  // namespace emulator

// clang-format off
inline void __syncthreads() { emulator::wait(emulator::State::AtBarrier); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::shuffle(mask, 0, 0); }
template <typename T> T __shfl_sync(unsigned mask, T v, int lane) { return emulator::shuffle(mask, v, lane & 31); }
template <typename T> T __shfl_xor_sync(unsigned mask, T v, int bits) { return emulator::shuffle(mask, v, emulator::lane() ^ bits); }
template <typename T> T __shfl_up_sync(unsigned mask, T v, unsigned by) { return emulator::shuffle(mask, v, emulator::lane() - by); }
template <typename T> T __shfl_down_sync(unsigned mask, T v, unsigned by) { return emulator::shuffle(mask, v, emulator::lane() + by); }
template <typename T> T atomicAdd(T* p, T v) { const T old = *p; *p += v; return old; }
template <typename T> T __ldg(const T* p) { return *p; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
// clang-format on

namespace extension_cpp {

// The C library's versions of these would take and return double.
using std::abs, std::exp, std::log, std::sqrt, std::tanh;
template <typename A>
A rsqrt(A x) {
  return 1 / std::sqrt(x);
}

// Small, so that small inputs take a kernel round its grid-stride loop.
constexpr int64_t kMaxBlocks = 5;

struct DeviceGuard {
  explicit DeviceGuard(int) {}
};

inline cudaStream_t current_stream(const torch::stable::Tensor&) {
  return nullptr;
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t,
            Arguments... arguments) {
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (blocks == 0 || threads == 0 || threads > 1024 || block.z > 64 || grid.x > 0x7fffffff ||
      grid.y > 65535 || grid.z > 65535) {
    emulator::fail("invalid configuration: " + std::to_string(blocks) + " blocks of " +
                   std::to_string(threads) + " threads");
  }
  const char* order = std::getenv("CUDA_EMULATOR_ORDER");
  const bool reverse = order != nullptr && std::strcmp(order, "reverse") == 0;
  gridDim = grid;
  blockDim = block;
  emulator::kernel = [&] { kernel(arguments...); };
  for (uint64_t i = 0; i < blocks; ++i) {
    blockIdx = emulator::unravel(reverse ? blocks - 1 - i : i, grid);
    emulator::run_block(threads, reverse,
                        [=](unsigned thread) { threadIdx = emulator::unravel(thread, block); });
  }
}

}  // namespace extension_cpp
