// Support file: `opwright update` replaces it, unless you have edited it.
// 16-byte loads and stores, and the number of blocks to launch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/platform.cuh"

namespace extension_cpp {

// [pack]
// N neighbouring elements. The alignment is what lets nvcc move 16 bytes in one instruction.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <typename T>
constexpr int kPackSize = 16 / sizeof(T);

// `load` and `store` bind a reference, because that is where Clang's sanitizer checks alignment.
template <int N, typename T>
__device__ Pack<T, N> load(const T* p) {
  const auto& memory = *reinterpret_cast<const Pack<T, N>*>(p);
  return memory;
}

template <int N, typename T>
__device__ void store(T* p, const Pack<T, N>& pack) {
  auto& memory = *reinterpret_cast<Pack<T, N>*>(p);
  memory = pack;
}

// A contiguous tensor need not be aligned: x[1:] is not.
template <typename... T>
bool aligned(const T*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}
// [/pack]

inline unsigned count_blocks(int64_t items, int64_t per_block) {
  return static_cast<unsigned>(std::min((items + per_block - 1) / per_block, kMaxBlocks));
}

}  // namespace extension_cpp
