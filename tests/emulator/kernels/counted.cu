// Kernels whose traffic can be counted by hand. Each runs as one warp, unless its test says more.
#define NAMESPACE counted
#include "by_name.cuh"

namespace {

struct alignas(16) Eight {
  float at[8];
};

struct alignas(16) Many {
  float at[1024];
};

__constant__ float factors[2] = {2, 3};

__device__ __noinline__ float fetch(const float* p) {
  return *p;
}

}  // namespace

// clang-format off
KERNEL(coalesced) { out[GID] = x[GID]; }
KERNEL(shifted) { out[TID] = x[TID + 1]; }
KERNEL(permuted) { out[TID] = x[TID * 5 % 32]; }
KERNEL(every_second) { out[TID] = x[2 * TID]; }
KERNEL(strided) { out[8 * TID] = x[32 * TID]; }
KERNEL(broadcast) { out[TID] = x[0]; }
KERNEL(bytes) { reinterpret_cast<char*>(out)[TID] = reinterpret_cast<char*>(x)[TID]; }
KERNEL(vector_copy) { reinterpret_cast<float4*>(out)[TID] = reinterpret_cast<float4*>(x)[TID]; }

KERNEL(vector_load) {
  const float4 v = reinterpret_cast<float4*>(x)[TID];
  out[TID] = v.x + v.y + v.z + v.w;
}

KERNEL(vector_store) {
  const float v = x[TID];
  reinterpret_cast<float4*>(out)[TID] = make_float4(v, 2 * v, 3 * v, 4 * v);
}

KERNEL(vector_in_place) {
  float4 v = __ldg(reinterpret_cast<float4*>(x) + TID);
  v.x *= 2, v.y *= 3, v.z *= 4, v.w *= 5;
  reinterpret_cast<float4*>(out)[TID] = v;
}

KERNEL(four_scalars) { out[TID] = x[4 * TID] + x[4 * TID + 1] + x[4 * TID + 2] + x[4 * TID + 3]; }
KERNEL(three_floats) { reinterpret_cast<float3*>(out)[TID] = reinterpret_cast<float3*>(x)[TID]; }
KERNEL(eight_floats) { reinterpret_cast<Eight*>(out)[TID] = reinterpret_cast<Eight*>(x)[TID]; }
KERNEL(large_struct) { if (TID == 0) *reinterpret_cast<Many*>(out) = *reinterpret_cast<Many*>(x); }
KERNEL(first_lanes) { if (TID < 9) out[TID] = x[TID]; }

KERNEL(two_branches) {
  if (TID % 2) out[TID] = fetch(x + TID) + 1;
  else atomicAdd(out + TID, x[TID]);
}

KERNEL(one_function_twice) { out[TID] = fetch(x + TID) + fetch(x + 31 - TID); }

KERNEL(uneven_loop) {
  float sum = 0;
  for (int i = TID; i < n / 1024 * 72; i += 32) sum += x[i];
  out[TID] = sum;
}

KERNEL(branch_in_a_loop) {
  float sum = 0;
  for (int row = 0; row < n / 32; ++row)
    if (row >= TID) sum += x[32 * row + TID];
  out[TID] = sum;
}

struct Four { float at[4]; };
KERNEL(unaligned_struct) { reinterpret_cast<Four*>(out)[TID] = reinterpret_cast<Four*>(x)[TID]; }

KERNEL(loop_with_barrier) {
  for (int i = 0; i < n / 1024 * 3; ++i) {
    out[TID] = x[TID];
    __syncthreads();
  }
}

KERNEL(one_counter) { atomicAdd(out, x[TID]); }

KERNEL(other_memory) {
  __shared__ float s[32];
  s[TID] = factors[TID % 2];
  __syncthreads();
  out[TID] = __shfl_xor_sync(~0u, s[31 - TID], 1);
}

KERNEL(overrun) { out[TID] = x[TID == 31 ? n : TID]; }
// clang-format on
