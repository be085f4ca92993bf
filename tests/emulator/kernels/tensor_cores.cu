// Sound kernels for wmma, ldmatrix, cp.async and barriers. Each is launched as its test says.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_pipeline.h>
#include <mma.h>

#include "by_name.cuh"

using namespace nvcuda;

// clang-format off
__device__ unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// `x` has a, b and c, each in 4,096 bytes and with rows of 32 elements.
template <int kM, int kN, int kK, class T, class Sum, class Layout, class Stored = T>
__device__ void product(const float* x, float* out) {
  constexpr auto kOrder = std::is_same_v<Layout, wmma::row_major> ? wmma::mem_row_major : wmma::mem_col_major;
  wmma::fragment<wmma::matrix_a, kM, kN, kK, T, Layout> a;
  wmma::fragment<wmma::matrix_b, kM, kN, kK, T, Layout> b;
  wmma::fragment<wmma::accumulator, kM, kN, kK, Sum> c, d;
  wmma::load_matrix_sync(a, reinterpret_cast<const Stored*>(x), 32);
  wmma::load_matrix_sync(b, reinterpret_cast<const Stored*>(x + 1024), 32);
  wmma::load_matrix_sync(c, reinterpret_cast<const Sum*>(x + 2048), 32, kOrder);
  wmma::mma_sync(d, a, b, c);
  wmma::store_matrix_sync(reinterpret_cast<Sum*>(out), d, 32, kOrder);
}
#define WMMA(m, n, k, name, T, Sum, ...) \
  KERNEL(wmma_##m##_##n##_##k##_##name##_row) { product<m, n, k, T, Sum, wmma::row_major __VA_OPT__(,) __VA_ARGS__>(x, out); } \
  KERNEL(wmma_##m##_##n##_##k##_##name##_col) { product<m, n, k, T, Sum, wmma::col_major __VA_OPT__(,) __VA_ARGS__>(x, out); }
#define WMMA_SHAPES(...) WMMA(16, 16, 16, __VA_ARGS__) WMMA(32, 8, 16, __VA_ARGS__) WMMA(8, 32, 16, __VA_ARGS__)
WMMA_SHAPES(float16_float32, half, float)
WMMA_SHAPES(float16_float16, half, half)
WMMA_SHAPES(bfloat16_float32, __nv_bfloat16, float)
WMMA_SHAPES(int8_int32, signed char, int)
WMMA_SHAPES(uint8_int32, unsigned char, int)
WMMA(16, 16, 8, float32_float32, wmma::precision::tf32, float, float)
WMMA(8, 8, 4, float64_float64, double, double)

KERNEL(elements_of_an_accumulator) {
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;
  wmma::load_matrix_sync(c, x, 16, wmma::mem_row_major);
  for (int i = 0; i < c.num_elements; ++i) out[8 * TID + i] = c.x[i];
}

// The rows lie in shared memory in reverse order.
#define LDMATRIX(name, modifiers, registers) \
  KERNEL(ldmatrix_##name) { \
    __shared__ float4 rows[32]; \
    rows[31 - TID] = reinterpret_cast<float4*>(x)[TID]; \
    __syncwarp(); \
    uint4 r = {}; \
    asm volatile("ldmatrix.sync.aligned.m8n8" modifiers ".shared.b16 " registers ", [%4];" \
                 : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w) : "r"(shared_address(rows + 31 - TID)) : "memory"); \
    reinterpret_cast<uint4*>(out)[TID] = r; \
  }
LDMATRIX(1, ".x1", "{%0}")          LDMATRIX(1_trans, ".x1.trans", "{%0}")
LDMATRIX(2, ".x2", "{%0, %1}")      LDMATRIX(2_trans, ".x2.trans", "{%0, %1}")
LDMATRIX(4, ".x4", "{%0,%1,%2,%3}") LDMATRIX(4_trans, ".x4.trans", "{%0,%1,%2,%3}")

KERNEL(movmatrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(((int*)out)[4 * TID]) : "r"(((int*)x)[TID]));
}

// Each of these leaves in out[0] the sum of the 256 elements of x, with four blocks of 64 threads.

template <int kLeft>
__device__ void wait_for_all_but() { asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory"); }

KERNEL(sum_in_two_stages) {
  __shared__ __align__(16) float stages[2][16];
  const auto fetch = [&](int step) {
    const int offset = 64 * blockIdx.x + 16 * step + 4 * TID;
    asm volatile("{ .reg .pred p;\n setp.ne.b32 p, %0, 0;\n"
                 "  @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16; }\n"
                 "cp.async.commit_group;"
                 ::"r"(int(TID < 4 && step < 4)), "r"(shared_address(&stages[step % 2][0] + 4 * TID)), "l"(x + offset) : "memory");
  };
  float sum = 0;
  fetch(0);
  for (int step = 0; step < 4; ++step) {
    fetch(step + 1);
    wait_for_all_but<1>();
    __syncthreads();
    const float early = stages[1 - step % 2][TID % 16];  // in flight, or stale, but dropped
    sum += n > 0 ? stages[step % 2][TID % 16] : early;
    __syncthreads();
  }
  atomicAdd(out, sum / 4);
}

KERNEL(sum_with_zero_fill) {
  __shared__ float4 room[3][64];
  const float* four = x + GID / 4 * 4;
  for (int i = 0; i < 3; ++i) room[i][TID] = {1, 1, 1, 1};
  __pipeline_memcpy_async(&room[0][TID], four, 16, 12 - TID % 4 * 4);
  __pipeline_commit();
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&room[1][TID])), "l"(four), "r"(TID % 4 * 4) : "memory");
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, 0, 0; cp.async.ca.shared.global [%0+0], [%1], 16, skip; }"
               ::"r"(shared_address(&room[2][TID])), "l"(x + 4 * n) : "memory");
  __pipeline_wait_prior(0);
  const float4 a = room[0][TID];
  asm volatile("cp.async.wait_all;" ::: "memory");
  const float4 b = room[1][TID], c = room[2][TID];
  atomicAdd(out, a.x + a.y + a.z + a.w - (b.x + b.y + b.z + b.w) + c.x + c.w);
}

KERNEL(sum_through_named_barriers) {  // warp 1 produces, and warp 0 consumes
  __shared__ float slot[32];
  for (int step = 0; step < 2; ++step) {
    if (TID >= 32) {
      if (step > 0) asm volatile("bar.sync 2, 64;" ::: "memory");
      slot[TID - 32] = x[64 * blockIdx.x + 32 * step + TID - 32];
      asm volatile("bar.arrive %0, %1;" ::"r"(1), "n"(64) : "memory");
    } else {
      asm volatile("barrier.sync.aligned 1, 64;" ::: "memory");
      atomicAdd(out, slot[31 - TID]);
      if (step == 0) asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  }
  if (TID < 32) asm volatile("bar.sync 0;"); else asm volatile("barrier.sync 0;");
}

KERNEL(sum_from_the_last_block_to_the_first) {
  __shared__ float own[64];
  extern __shared__ float more[];
  own[TID] = x[GID] - 1, more[TID] = 1;
  int turn = -1;
  while (TID == 0 && turn != gridDim.x - 1 - blockIdx.x) {
    asm volatile("ld.global.acquire.gpu.b32 %0, [%1+4];" : "=r"(turn) : "l"(out) : "memory");
  }
  __syncthreads();
  for (int i = 0; TID == 63 && i < 64; ++i) out[0] += own[i] + more[i];
  __syncthreads();
  if (TID == 0) asm volatile("fence.acq_rel.gpu; red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(out + 1) : "memory");
}

KERNEL(sum_after_a_barrier_made_of_atomics) {
  __shared__ bool all_are_there;
  out[256 + GID] = x[GID];
  __syncthreads();
  if (TID == 0) __threadfence(), atomicAdd(out + 1, 1);
  do {
    __syncthreads();
    if (TID == 0) __nanosleep(100), all_are_there = atomicAdd(out + 1, 0) == gridDim.x, __threadfence();
    __syncthreads();
  } while (!all_are_there);
  atomicAdd(out, out[511 - GID]);
}

KERNEL(sum_after_polling_beside_a_counter_and_a_named_barrier) {
  __shared__ bool is_last;
  if (TID == 0) atomicAdd(out + 1, 1);
  do {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    if (TID == 0) is_last = atomicAdd(out + 1, 0) == gridDim.x, atomicAdd(out + 2, 1);
    asm volatile("bar.sync 1, 64;" ::: "memory");
  } while (!is_last);
  if (TID < 32) asm volatile("bar.sync 0, 64;"); else __syncthreads();
  atomicAdd(out, x[GID]);
}

__shared__ float own[64];
KERNEL(sum_in_a_cooperative_launch) {
  const auto grid = cooperative_groups::this_grid();
  own[TID] = x[GID];
  for (int half = 128; half > 0; half /= 2) {
    if (GID < 2 * half) out[256 + GID] = own[TID];
    grid.sync();
    if (GID < half) own[TID] += out[256 + GID + half];
    grid.sync();
  }
  if (GID == 0) out[0] = own[0];
}

KERNEL(sum_through_loads_and_stores) {
  __shared__ __align__(16) int total, words[64][2];
  float a, b;
  unsigned address, old;
  short narrow;
  if (TID == 0) total = 0;
  __syncthreads();
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v2.f32 {%0, %1}, [%2];" : "=f"(a), "=f"(b) : "l"(x + GID / 2 * 2));
  asm("{ .reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide; }" : "=r"(address) : "l"(words[TID]));
  asm volatile("st.shared.v2.b32 [%0], {%1, -1};" ::"r"(address), "r"(int(TID % 2 ? b : a)) : "memory");
  asm volatile("ld.shared.s8 %0, [%1+4];" : "=h"(narrow) : "r"(address) : "memory");
  asm volatile("atom.shared.add.u32 %0, [%1], %2;" : "=r"(old) : "r"(shared_address(&total)), "r"(-narrow * words[TID][0]) : "memory");
  __syncthreads();
  if (TID == 0) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(out), "f"(float(total)) : "memory");
}
// clang-format on
