// Each kernel has one fault. A report must show each line that ends in `// !`.
#include <cassert>
#include <cstring>

#define NAMESPACE faulty
#include <array>

#include "by_name.cuh"

// clang-format off
KERNEL(plus_in_place_of_atomic) {
  out[0] += x[GID];  // !
}

KERNEL(plus_between_blocks) {
  if (TID == 0) out[0] += x[GID];  // !
}

KERNEL(no_barrier) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  out[GID] = s[63 - TID];  // !
}

// In the order in which the emulator runs threads, the result is right.
KERNEL(no_barrier_but_lucky) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  if (TID >= 32) out[GID] = s[TID - 32];  // !
}

KERNEL(no_second_barrier) {
  __shared__ float s[64];
  for (int round = 0; round < 2; ++round) {
    s[TID] = 1;  // !
    __syncthreads();
    out[GID] += s[63 - TID];  // !
  }
}

KERNEL(lanes_in_step) {
  __shared__ float memory[64];
  volatile float* s = memory;
  s[TID] = x[GID];
  __syncthreads();
  if (TID < 32) {
    for (int d = 32; d; d /= 2) s[TID] = s[TID] + s[TID + d];  // !
  }
  if (TID == 0) out[blockIdx.x] = s[0];
}

KERNEL(syncwarp_between_warps) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  __syncwarp();
  out[GID] = s[TID ^ 32];  // !
}

KERNEL(syncwarp_of_half_a_warp) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  __syncwarp(TID % 32 < 16 ? 0xffff : 0xffff0000);
  out[GID] = s[TID ^ 16];  // !
}

KERNEL(different_values) {
  out[0] = x[GID];  // !
}

KERNEL(neighbour_in_another_block) {
  x[GID] = 2;  // !
  __syncthreads();
  if (blockIdx.x) out[GID] = x[GID - 1];  // !
}

KERNEL(zeroed_by_one_block) {
  if (GID == 0) out[0] = 0;  // !
  __syncthreads();
  atomicAdd(out, x[GID]);  // !
}

KERNEL(read_before_all_have_added) {
  atomicAdd(out, x[GID]);  // !
  if (GID == n - 1) out[1] = out[0];  // !
}

KERNEL(counter_without_fence) {
  if (TID) return;
  out[1 + blockIdx.x] = x[GID];  // !
  if (atomicAdd(reinterpret_cast<unsigned*>(out + 8), 1) != gridDim.x - 1) return;
  out[0] = out[1] + out[2];  // !
}

KERNEL(counter_with_block_fence) {
  if (TID) return;
  out[1 + blockIdx.x] = x[GID];  // !
  __threadfence_block();
  if (atomicAdd(reinterpret_cast<unsigned*>(out + 8), 1) != gridDim.x - 1) return;
  out[0] = out[1] + out[2];  // !
}

KERNEL(maximum_by_exchange) {
  if (x[GID] > out[0]) atomicExch(out, x[GID]);  // !
}

KERNEL(byte_inside_a_word) {
  if (GID == 0) out[0] = 1;  // !
  if (GID == 1) reinterpret_cast<char*>(out)[3] = 7;  // !
}

__device__ float total;
KERNEL(device_variable) {
  total += x[GID];  // !
}

struct Moments { float mean, count; };
__device__ __noinline__ Moments merge(Moments a, Moments b) { return {a.mean + b.mean, a.count + b.count}; }
KERNEL(structs_through_a_call) {
  __shared__ Moments s[64];
  s[TID] = {x[GID], 1};
  __syncthreads();
  s[TID] = merge(s[TID], s[63 - TID]);  // !
}

KERNEL(one_read_too_many) {
  out[GID] = x[GID + 1];  // !
}

KERNEL(one_write_too_many) {
  out[GID + 1] = 5;  // !
}

KERNEL(before_the_start) {
  out[GID] = x[int(GID) - 1];  // !
}

KERNEL(far_away) {
  out[int64_t{n} << 30] = 5;  // !
}

KERNEL(null_pointer) {
  float* volatile nothing = nullptr;
  out[GID] = nothing[TID];  // !
}

KERNEL(long_memcpy) {
  if (GID == 0) memcpy(out, x, 4 * n + 4);  // !
}

KERNEL(past_shared) {
  __shared__ float first[32], second[32];
  first[TID] = x[GID];  // !
  __syncthreads();
  second[TID % 32] = 1;
}

KERNEL(past_dynamic_shared) {
  extern __shared__ float s[];
  s[TID] = x[GID];  // !
}

KERNEL(atomic_past_the_end) {
  atomicAdd(out + n, 1.0f);  // !
}

KERNEL(misaligned_load) {
  const float4 v = *reinterpret_cast<const float4*>(x + 1);  // !
  out[GID] = v.x + v.w;
}

KERNEL(misaligned_store) {
  if (GID == 0) *reinterpret_cast<float2*>(out + 1) = make_float2(1, 2);  // !
}

KERNEL(half_written_shared) {
  __shared__ float s[64];
  if (TID < 32) s[TID] = x[GID];
  __syncthreads();
  out[GID] = s[TID];  // !
}

KERNEL(written_by_the_first_block_only) {
  __shared__ float s;
  if (GID == 0) s = 1;
  __syncthreads();
  out[GID] = s;  // !
}

KERNEL(histogram_not_zeroed) {
  __shared__ int bins[4];
  atomicAdd(&bins[TID % 4], 1);  // !
}

KERNEL(barrier_in_a_branch) {
  if (TID < 32) __syncthreads();  // !
  out[GID] = 1;
  __syncthreads();  // !
}

KERNEL(shuffle_in_a_branch) {
  if (TID % 32 < 16) out[GID] = __shfl_xor_sync(~0u, x[GID], 1);  // !
  __syncthreads();  // !
}

KERNEL(shuffle_from_a_lane_that_returned) {
  if (TID >= 20) return;
  const float other = __shfl_down_sync(~0u, x[GID], 16);  // !
  atomicAdd(out, 2 * other + 1);  // !
}

KERNEL(maximum_with_a_lane_that_returned) {
  if (TID >= 20) return;
  out[GID] = fmaxf(x[GID], __shfl_down_sync(~0u, x[GID], 16));  // !
}

KERNEL(shuffle_of_width_12) {
  out[GID] = __shfl_down_sync(~0u, x[GID], 1, 12);  // !
}

KERNEL(two_barriers_on_one_line) {
  if (TID < 32) __syncthreads(); else __syncthreads();  // !
}

KERNEL(shuffle_as_barrier) {
  __shared__ float s[64];
  s[TID] = x[GID];  // !
  const float first = __shfl_sync(~0u, x[GID], 0) + __ballot_sync(~0u, 1);
  out[GID] = first + s[TID ^ 1];  // !
}

KERNEL(shuffle_before_an_overwrite) {
  const float own = x[GID];
  const float neighbour = x[GID ^ 1];  // !
  const float first = __shfl_sync(~0u, own, 0);
  x[GID] += first + neighbour;  // !
}

KERNEL(vote_before_an_overwrite) {
  const float count = out[GID / 32];  // !
  const unsigned votes = __ballot_sync(~0u, x[GID] > 3);
  if (TID % 32 == 0) out[GID / 32] = count + __popc(votes);  // !
  x[GID] = count;
}

KERNEL(stencil_in_a_loop_before_a_shuffle) {
  float v[3];
  for (int k = 0; k < n / 40; ++k) v[k] = x[GID / 32 * 32 + (TID + k + 31) % 32];  // !
  const float first = __shfl_sync(~0u, v[1], 0);
  x[GID] = first + v[0] + v[2];  // !
}

__device__ float from_across(float* s, float value) {
  s[TID] = value;
  __syncthreads();
  return s[63 - TID];
}
KERNEL(one_barrier_from_two_branches) {
  __shared__ float s[64];
  if (TID < 32) {
    out[GID] = from_across(s, x[GID]);  // !
  } else {
    out[GID] = from_across(s, 0);  // !
  }
}

#define EITHER(test) if (test) { out[GID] = from_across(s, 1); } else { out[GID] = from_across(s, 2); }
KERNEL(one_barrier_twice_in_a_macro) {
  __shared__ float s[64];
  EITHER(TID < 32)  // !
}

KERNEL(atomic_of_a_block_between_blocks) {
  atomicAdd_block(out, x[GID]);  // !
}

KERNEL(flag_at_another_address) {
  if (TID) return;
  out[blockIdx.x] = 1;  // !
  __threadfence();
  atomicAdd(&out[2 + blockIdx.x], 1);
  out[4 + blockIdx.x] = out[1 - blockIdx.x];  // !
}

KERNEL(unset_sum) {
  float sum;  // !
  for (int i = 0; i < n; ++i) sum += x[i];
  out[GID] = sum;  // !
}

KERNEL(unset_minimum) {
  float first = x[0], least;  // !
  for (int i = 0; i < n; ++i) least = fminf(least, -x[i]);
  out[GID] = least + first;  // !
}

KERNEL(unset_count) {
  unsigned int counts[2];  // !
  counts[0] = 0;
  for (int i = 0; i < n; ++i) counts[i % 2] += x[i] > 3;
  atomicAdd(out, counts[0] + counts[1]);  // !
}

KERNEL(unset_turns) {
  int turns;  // !
  if (TID == 0) turns = n;
  float v = 0;
  for (int i = 1; i < turns; ++i) v = v * 0.5f + 1;
  out[GID] = v;
}

KERNEL(unset_index) {
  for (int i; i < n; ++i) out[GID] += x[i];  // !
}

template <typename T>
class Mean {
 public:
  __device__ explicit Mean(int count) : count(count) {}
  __device__ T get() const { return sum / count; }
  T sum;
 private:
  int count;
};
KERNEL(unset_by_a_constructor) {
  Mean<float> mean(n);
  mean.sum += x[GID];
  out[GID] = mean.get();  // !
}

KERNEL(unset_in_an_initialiser_list) {
  struct Average {
    __device__ Average(int count) : mean(sum / count) {}  // !
    float sum, mean;
  };
  out[GID] = Average(n).mean;
}

struct Pair : Moments {
  __device__ Pair(const float* x) : is_set(load(x)) {}
  __device__ bool load(const float* x) { return first = *x, true; }
  float first, second;
  bool is_set;
};
KERNEL(unset_beside_a_method) {
  out[GID] = Pair(x).second;  // !
}

struct Padded { bool is_set; float* at; struct { char tag; double values[2]; } inner; int bits : 3; };
KERNEL(unset_in_a_padded_struct) {
  Padded padded[2];  // !
  out[GID] = padded[1].inner.values[1];  // !
}

struct Counted { float sum; int count = 0; };
KERNEL(unset_beside_a_default) {
  Counted all[2];  // !
  for (int i = 0; i < n; ++i) all[i % 2].sum += x[i], ++all[i % 2].count;
  out[GID] = all[0].sum / all[0].count;  // !
}

KERNEL(unset_vector) {
  float4 v;  // !
  v.x = v.y = v.z = x[GID];
  out[GID] = v.x + v.w;  // !
}

KERNEL(unset_union) {
  union { float number; short halves[2]; } u;  // !
  u.halves[0] = 0;
  out[GID] = u.number;  // !
}

KERNEL(unset_after_a_label) {
  switch (n) {
    case 128: bool found;  // !
      for (int i = 0; i < n; ++i) if (x[i] < 0) found = true;
      out[GID] = found;  // !
  }
}

KERNEL(unset_in_its_own_value) {
  const float sum = x[GID];
  if (sum > 0) {
    const float sum = 2 * sum + 1, twice = 2 * sum;  // !
    out[GID] = twice;  // !
  }
}

KERNEL(unset_in_its_own_brackets) {
  float sum(sum + x[GID]);  // !
  out[GID] = sum;  // !
}

KERNEL(unset_in_its_own_braces) {
  float sum{sum + x[GID]};  // !
  out[GID] = sum;  // !
}

KERNEL(absent_lane_times_zero) {
  if (TID >= 20) return;
  out[GID] = 1 + __shfl_down_sync(~0u, x[GID], 16) * (TID < 4);  // !
}

KERNEL(past_a_local_array) {
  float own[4] = {};
  for (int i = 0; i <= n / 32; ++i) own[i] = x[i];  // !
  out[GID] = own[TID % 4];
}

__device__ void fill(float* to, const float* from, int count) {
  for (int i = 0; i < count; ++i) to[i] = from[i];
}
KERNEL(past_an_array_through_a_call) {
  float own[4] = {};
  fill(own, x, n / 32 + 1);  // !
  out[GID] = own[TID % 4];
}

KERNEL(before_a_local_array) {
  float own[4] = {};
  out[GID] = own[int(TID) % 4 - 1];  // !
}

KERNEL(past_one_of_two_arrays) {
  float even[4], odd[8];
  float* next = TID % 2 ? odd : even;
  for (int i = 0; i <= n / 32; ++i) *next++ = x[i];  // !
  out[GID] = TID % 2 ? odd[TID % 4] : even[TID % 4];
}

KERNEL(into_the_next_member) {
  struct {
    float v[4], w;
  } s = {};
  s.v[n / 32] = x[GID];  // !
  out[GID] = s.w;
}

KERNEL(into_the_next_row) {
  __shared__ float tile[3][32];
  tile[TID / 32][TID % 32] = tile[2][0] = 1;
  __syncthreads();
  out[GID] = tile[TID / 32][TID % 32 + 1];  // !
}

KERNEL(atomic_into_the_next_row) {
  __shared__ int counts[2][32];
  counts[TID / 32][TID % 32] = 0;
  __syncthreads();
  atomicAdd(&counts[n / 128][int(TID % 32) - 1], 1);  // !
}

KERNEL(wide_store_into_the_next_row) {
  __shared__ float4 tile[2][4];
  if (TID == 0) (reinterpret_cast<float4*>(&(tile[n / 256][n / 32]))[0]) = {};  // !
}

struct Fragment {
  float values[4];
};
KERNEL(past_a_struct_through_a_call) {
  Fragment own = {};
  fill(own.values, x, n / 32 + 1);  // !
  out[GID] = own.values[TID % 4];
}

KERNEL(past_a_vector_step_by_step) {
  float4 own = {};
  for (float *at = &own.x, *end = at + n / 32; at <= end; ++at) *at = x[0];  // !
  out[GID] = own.y;
}

KERNEL(past_a_std_array) {
  std::array<float, 4> own{};
  own[n / 32] = x[GID];  // !
}

struct Couple {
  float values[2];
  __device__ Couple() : values{1, 2} {}
  __device__ ~Couple() {}
  __device__ float operator[](int i) const { return values[i]; }
};
KERNEL(into_the_next_struct) {
  Couple pairs[2];
  out[GID] = pairs[0][n / 64];  // !
}

KERNEL(past_an_array_with_constructors) {
  Couple pairs[2];
  for (const Couple* at = pairs; at <= pairs + n / 64; ++at) out[GID] += at->values[0];  // !
}

KERNEL(past_an_array_before_a_label) {
  switch (n) {
    case 128:
      float own[4];
      static_assert(sizeof(decltype(own)) == 16);
      for (float* at = own; at <= own + n / 32; ++at) *at = x[0];  // !
      out[GID] = own[TID % 4];
    default:
      break;
  }
}

static __constant__ float steps[] = {1, 2, 3, 4}, more_steps[4];
KERNEL(past_a_constant_array_step_by_step) {
  for (const float* at = steps; at <= steps + n / 32;) out[GID] += *at++;  // !
}

__constant__ float weights[4][2];
KERNEL(past_a_constant_array) {
  out[GID] = weights[TID % 5][1];  // !
}

#ifdef __OPWRIGHT_EMULATOR__  // nvcc refuses it
float twice(float value) { return 2 * value; }
KERNEL(calls_host_code) {
  out[GID] = twice(x[GID]);
}
#endif

KERNEL(mask_without_own_lane) {
  out[GID] = __shfl_sync(0xffff, x[GID], 0);  // !
}

KERNEL(failed_assert) {
  assert(GID != 70);  // !
}

KERNEL(divides_by_zero) {
  out[GID] = n / (n - 128);  // !
}

__device__ float forgets_its_result(float* out) { *out = 1; }
KERNEL(no_return) {
  forgets_its_result(out + GID);
}

KERNEL(wide_cast) {
  const int wide = x[GID] * 1e9f;  // !
  out[GID] = wide;
}

KERNEL(narrow_cast) {
  out[GID] = int8_t(x[GID] + 100);  // !
}

KERNEL(wide_shift) {
  out[GID] = (1u << n / 4) - 1;  // !
}

KERNEL(never_ends) {
  while (n) {}
}

KERNEL(counts_for_ever) {
  while (atomicXor(reinterpret_cast<int*>(out), 1) < 2) {}
}

KERNEL(with_static_shared) {
  __shared__ float s[8 << 10];
  s[TID] = 1;
}

__global__ void __launch_bounds__(64, 2) bounded(float* x, float* out, int n) {}
const bool bounded_is_listed = (kernels["bounded"] = bounded);

KERNEL(index_of_32_bits) {
  const int i = GID;
  x[i] = 1;  // !
}

KERNEL(index_of_64_bits) {
  x[int64_t{blockIdx.x} * blockDim.x + TID] = 1;
}

KERNEL(either_tensor) {
  for (int i = 0; i < n / 64; ++i) (i ? x : out)[GID] = 2;
}

KERNEL(shifted_ones) {
  out[GID + 1] = 1;
}

KERNEL(ones_from_an_offset) {
  if (TID) out[GID + int(x[0])] = 1;
}

KERNEL(ones_up_to_an_end) {
  for (float* at = x + GID; at < out; at += n) *at = 1;
}

// `x` holds two pointers and a shift.
KERNEL(ones_through_a_table) {
  const int64_t* table = reinterpret_cast<int64_t*>(x);
  reinterpret_cast<float*>(table[blockIdx.x])[TID + (blockIdx.x ? 0 : table[2])] = 1;
}

KERNEL(structs_past_the_end) {
  __shared__ float2 ones;
  ones = {1, 1};
  __syncthreads();
  reinterpret_cast<float2*>(out)[GID] = ones;  // !
  x[GID] += 1;
}

KERNEL(strided_ones) {
  const float beyond = x[n + 41];  // !
  x[2 * GID] = 1 + (beyond > 9);  // !
}

KERNEL(copy) {
  out[GID] = x[GID];
}
// clang-format on
