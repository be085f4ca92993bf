// Each kernel but the last two has one fault, in the lines that end with `// !`. Each runs as two
// blocks of 64 threads.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>
#include <mma.h>

using namespace nvcuda;
using Sums = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

#define KERNEL(name) __global__ void name(float* x, float* out)
#define TID threadIdx.x
#define GID (blockIdx.x * blockDim.x + threadIdx.x)

// clang-format off
__device__ float load_matrix(const void* row) {
  unsigned pair;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(pair) : "r"(unsigned(__cvta_generic_to_shared(row))));
  return __uint_as_float(pair);
}

KERNEL(no_wait) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + TID, x + GID, 4);  // !
  __pipeline_commit();
  __syncthreads();
  out[GID] = s[TID];  // !
}

KERNEL(no_commit) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + TID, x + GID, 4);  // !
  __pipeline_wait_prior(0);
  out[GID] = s[TID];  // !
}

KERNEL(waits_for_one_group_too_few) {
  __shared__ float s[2][64];
  for (int i = 0; i < 2; ++i) __pipeline_memcpy_async(&s[i][TID], x + GID, 4), __pipeline_commit();  // !
  __pipeline_wait_prior(1);
  out[GID] = s[0][TID];
  out[GID] += s[1][TID];  // !
}

KERNEL(barrier_before_the_wait) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + TID, x + GID, 4);  // !
  __pipeline_commit();
  __syncthreads();
  __pipeline_wait_prior(0);
  out[GID] = s[63 - TID];  // !
}

KERNEL(refilled_while_it_is_read) {
  __shared__ float s[64];
  for (int step = 0; step < 2; ++step) {
    __pipeline_memcpy_async(s + TID, x + 64 * step + TID, 4), __pipeline_commit();  // !
    __pipeline_wait_prior(0);
    __syncthreads();
    out[GID] += s[63 - TID];  // !
  }
}

KERNEL(overwritten_in_flight) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + TID, x + GID, 4), __pipeline_commit();  // !
  s[TID] = 0;  // !
  __pipeline_wait_prior(0);
  out[GID] = s[TID];
}

KERNEL(source_overwritten) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + TID, x + GID, 4), __pipeline_commit();  // !
  x[GID] = 0;
  __pipeline_wait_prior(0);
}

KERNEL(two_groups_at_one_barrier) {
  asm volatile("bar.sync 1, 32;");  // !
}

KERNEL(ldmatrix_with_no_barrier) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  out[GID] = load_matrix(s + 32 - TID / 32 * 32 + TID % 8 * 4);  // !
}

KERNEL(named_barrier_for_each_warp) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  asm volatile("bar.sync %0, 32;" ::"r"(1 + TID / 32));
  out[GID] = s[63 - TID];  // !
}

KERNEL(write_after_arriving) {
  __shared__ float s;
  if (TID < 32) asm volatile("bar.arrive 1, 64;"); else asm volatile("bar.sync 1, 64;");
  if (TID == 0) s = x[0];  // !
  if (TID == 32) out[GID] = s;  // !
}

KERNEL(relaxed_flag) {
  int seen = 0;
  if (TID > 0) return;
  if (blockIdx.x == 1) out[1] = 1;  // !
  if (blockIdx.x == 1) asm volatile("st.relaxed.gpu.b32 [%0], 1;" ::"l"(out) : "memory");
  while (!seen) asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(seen) : "l"(out) : "memory");
  if (blockIdx.x == 0) out[2] = out[1];  // !
}

KERNEL(ldmatrix_of_an_unwritten_row) {
  __shared__ float s[32];
  if (TID < 28) s[TID] = x[TID];
  __syncthreads();
  out[GID] = load_matrix(s + TID % 8 * 4);  // !
}

KERNEL(fragment_not_filled) {
  Sums sums;  // !
  if (GID < 32) wmma::store_matrix_sync(out, sums, 16, wmma::mem_row_major);
}

KERNEL(output_under_a_predicate) {
  float value = 0;
  asm("{ .reg .pred p; setp.lt.u32 p, %1, 9; @p mov.f32 %0, 1.0; }" : "=f"(value) : "r"(TID));  // !
  out[GID] = value;
}

KERNEL(misaligned_row) {
  __shared__ float s[8][6];
  out[GID] = load_matrix(s[TID % 8]);  // !
}

KERNEL(misaligned_copy) {
  __shared__ float4 s[64];
  __pipeline_memcpy_async(s + TID, x + TID, 16);  // !
}

KERNEL(misaligned_tile) {
  Sums sums;
  wmma::load_matrix_sync(sums, x + 4, 16, wmma::mem_row_major);  // !
}

KERNEL(misaligned_leading_dimension) {
  Sums sums;
  wmma::load_matrix_sync(sums, x, 18, wmma::mem_row_major);  // !
}

KERNEL(tile_past_the_end) {
  Sums sums;
  wmma::load_matrix_sync(sums, x, 36, wmma::mem_row_major);  // !
}

KERNEL(copy_past_the_end) {
  __shared__ float4 s[64];
  __pipeline_memcpy_async(s + TID, x + 4 * GID + 4, 16);  // !
}

KERNEL(row_past_the_end) {
  __shared__ float s[28];
  out[GID] = load_matrix(s + TID % 8 * 4);  // !
}

KERNEL(global_pointer_as_a_shared_address) {
  out[GID] = load_matrix(x);  // !
}

KERNEL(ldmatrix_after_lanes_have_returned) {
  __shared__ float s[32];
  if (TID % 32 >= 8) return;
  load_matrix(s);  // !
}

KERNEL(ldmatrix_beside_a_barrier) {
  __shared__ float s[32];
  if (TID < 8) load_matrix(s);  // !
  __syncthreads();
}

KERNEL(ldmatrix_from_two_branches) {
  __shared__ float s[64];
  s[TID] = 1;
  __syncthreads();
  if (TID % 2) out[GID] = load_matrix(s);  // !
  else out[GID] = 2 * load_matrix(s + 32);  // !
}

KERNEL(a_tile_for_each_lane) {
  Sums sums;
  wmma::load_matrix_sync(sums, x + TID / 16 * 16, 16, wmma::mem_row_major);  // !
}

KERNEL(too_few_reach_a_named_barrier) {
  if (TID < 32) asm volatile("bar.sync 1, 64;");  // !
}

KERNEL(waits_for_a_flag_that_nobody_sets) {
  while (TID == 0 && atomicAdd(out, 0) == 0) {}  // !
}

KERNEL(one_block_skips_the_grids_barrier) {
  if (blockIdx.x == 0) cooperative_groups::this_grid().sync();  // !
}

KERNEL(waits_for_all_blocks) {
  if (TID == 0) atomicAdd(out, 1);
  while (TID == 0 && *static_cast<volatile float*>(out) < gridDim.x) {}  // !
}

KERNEL(gives_up_by_itself) {
  for (int i = 0; i < 70000 && !*static_cast<volatile float*>(x); ++i) {}
  out[GID] = 1;
}
// clang-format on
