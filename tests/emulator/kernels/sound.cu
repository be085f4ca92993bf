// Idioms that look like faults and are not. Each runs as 4 blocks of 64 threads on 256 numbers.
#include <math_constants.h>

#include <cstdio>
#include <cstring>
#include <cuda/std/limits>

#include "by_name.cuh"

// clang-format off
KERNEL(sum_by_atomics) {
  __shared__ float partial;
  if (TID == 0) atomicExch(&partial, 0.0f);
  __syncthreads();
  atomicAdd(&partial, x[GID]);
  __syncthreads();
  if (TID == 0) atomicAdd(out, partial);
}

KERNEL(sum_by_compare_and_swap) {
  int* word = reinterpret_cast<int*>(out);
  int seen = *word, expected;
  do {
    expected = seen;
    seen = atomicCAS(word, expected, __float_as_int(__int_as_float(expected) + x[GID]));
  } while (seen != expected);
}

KERNEL(sum_with_syncwarp) {
  __shared__ float s[64];
  s[TID] = x[GID];
  __syncthreads();
  if (TID >= 32) return;
  for (int d = 32; d; d /= 2) {
    const float sum = s[TID] + s[TID + d];
    __syncwarp();
    s[TID] = sum;
    __syncwarp();
  }
  if (TID == 0) atomicAdd(out, s[0]);
}

__device__ unsigned finished;
KERNEL(sum_by_the_last_block) {
  __shared__ bool is_last;
  __shared__ float s[64];
  volatile float* partials = out + 1;
  s[TID] = x[GID];
  __syncthreads();
  if (TID == 0) {
    float sum = 0;
    for (float v : s) sum += v;
    partials[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(&finished, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last && TID < gridDim.x) atomicAdd(out, partials[TID]);
  if (is_last && TID == 0) finished = 0;
}

// Here every thread writes, and the counter's thread has no fence after the barrier.
KERNEL(sum_after_all_have_fenced) {
  __shared__ bool is_last;
  x[GID] *= 2;
  __threadfence();
  __syncthreads();
  if (TID == 0) is_last = atomicAdd(reinterpret_cast<unsigned*>(out + 1), 1) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  for (int i = TID; i < n; i += blockDim.x) atomicAdd(out, x[i] / 2);
}

KERNEL(sum_under_a_lock) {
  int* lock = reinterpret_cast<int*>(out + 1);
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *static_cast<volatile float*>(out) += x[GID];
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL(sum_after_a_wait_for_a_later_warp) {
  __shared__ volatile int ready;
  __shared__ float value;
  if (TID == 0) ready = 0;
  __syncthreads();
  if (TID == 63) {
    value = 0;
    for (int i = 0; i < 64; ++i) value += x[blockIdx.x * 64 + i];
    __threadfence_block();
    ready = 1;
  } else if (TID == 0) {
    while (!ready) {}
    __threadfence_block();
    atomicAdd(out, value);
  }
}

KERNEL(sum_after_early_returns) {
  __shared__ float s[40];
  if (TID >= 40) return void(atomicAdd(out, x[GID]));
  s[TID] = x[GID];
  __syncthreads();
  atomicAdd(out, s[39 - TID]);
}

KERNEL(sum_with_unused_values_from_lanes_that_returned) {
  if (TID % 32 >= 20) return void(atomicAdd(out, x[GID]));
  float v = x[GID];
  for (int d = 16; d; d /= 2) {
    const float other = __shfl_down_sync(~0u, v, d);
    if (TID % 32 + d < 20) v += other;
  }
  if (TID % 32 == 0) atomicAdd(out, v);
}

KERNEL(sum_in_half_warps) {
  __shared__ float s[64];
  const unsigned mask = TID % 32 < 16 ? 0xffff : 0xffff0000;
  s[TID] = x[GID];
  __syncwarp(mask);
  float v = s[TID ^ 5];
  for (int d = 8; d; d /= 2) v += __shfl_down_sync(mask, v, d);  // some lanes read outside the mask
  if (TID % 16 == 0) atomicAdd(out, v);
}

KERNEL(sum_in_vectors_and_bytes) {
  extern __shared__ __align__(16) unsigned char bytes[];
  if (TID < 16) reinterpret_cast<float4*>(&bytes)[TID] = reinterpret_cast<float4*>(x)[blockIdx.x * 16 + TID];
  __syncthreads();
  float v;
  memcpy(&v, bytes + 4 * TID, 4);
  atomicAdd(out, v);
}

struct Padded { bool valid; double value; };
KERNEL(sum_of_padded_structs) {
  __shared__ Padded s[64];
  [=] { s[TID].valid = true, s[TID].value = x[GID]; }();  // a lambda does not copy shared memory
  __syncthreads();
  const Padded other = s[63 - TID];
  if (other.valid) atomicAdd(out, float(other.value));
}

// Its arrays are set only in part, and a lane that takes no part is read, but nothing uses either.
struct Loader {
  __device__ static float get(const float* x, int i);
};
float Loader::get(const float* x, int i) { return x[i]; }
constexpr int half_of(int n) { return n / 2; }
KERNEL(sum_beside_undefined_values) {
  float items[4], sum = 0;
  Padded last;
  if (TID % 32 >= 16) return;
  for (int i = 0; i < half_of(n) / 64; ++i) items[i] = Loader::get(x, GID + 16 * i);
  for (int i = 0; i < 4; ++i) sum += i < 2 ? items[i] : 0;
  const float other = __shfl_down_sync(~0u, sum, 8);
  if (TID % 32 < 8) atomicAdd(out, sum + other);
  last.valid = true, last.value = sum;
  if (GID == 0) reinterpret_cast<Padded*>(out)[1] = last;
}

template <bool, typename T, int>
__device__ T first(const T* x) { return *x; }
KERNEL(sum_of_declarations_that_set) {
  float whole, rest = modff(first<(4 >= 2), float, 1>(x + GID), &whole);
  float nothing = 0 * first<4 >= 2, float, 1>(x), items[2];
  for (int i = 0; i < n / 256; ++i) items[i] = nothing;
  if (GID == 0) out[1] = clock64() % 1000;  // so no two runs agree
  atomicAdd(out, whole + rest + items[0]);
}

// A store may follow a reduction of what was loaded, and a fence makes a shuffle order a store.
KERNEL(sum_over_what_was_shuffled) {
  float v = x[GID];
  for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
  x[GID ^ 1] = v;
  __threadfence_block();
  if (__shfl_sync(~0u, TID, 0) == TID) atomicAdd(out, x[GID]);
}

// The compiler gives each branch its own copy of the barrier.
__device__ float exchanged(float* s, float value) {
  s[TID] = value;
  __syncthreads();
  return s[63 - TID];
}
KERNEL(sum_with_a_barrier_between_branches) {
  __shared__ float s[64];
  const bool is_low = TID < 32;
  float v = x[GID];
  if (is_low) atomicAdd(out, v), v = 0;
  v = exchanged(s, v);
  if (is_low) atomicAdd(out, v);
}

struct Parts {
  __device__ Parts(const float* x, int) : Parts(x) {}
  __device__ Parts(const float* x) : is_set(load(x)) {}
  __device__ Parts(float value);
  __device__ bool load(const float* x) { return first = *x, true; }
  float first, second = 0;
  bool is_set;
  friend struct Loader;
};
__device__ Parts::Parts(float value) { first = value; }
struct Adds {};
struct __attribute__((packed, aligned(1))) Packed {
  __device__ Packed() : tag(1) {}
  [[no_unique_address]] Adds operation;
  char tag;
  float first;
};
KERNEL(sum_of_constructed_members) {
  const float first = Parts(x + GID, 0).first;
  Packed packed;
  packed.first = Parts(first).first + Parts(first).second;
  int divisor, divisors[2];  // a GPU does not stop at a division by zero
  if (x[GID] > 100) divisor = divisors[TID % 2] = n;
  volatile int quotient = n / divisor * (n / divisors[TID % 2]);
  atomicAdd(out, x[GID] > 100 ? packed.first * packed.tag * quotient : first);
}

struct Ticket { float* at; int unused, count = 0; };
KERNEL(sum_after_a_lookup) {
  Ticket ticket;
  ticket.at = x + GID / 32 * 32;
  atomicAdd(out, x[GID] + ticket.count);
  __syncwarp();
  if (!__any_sync(~0u, ticket.at[31 - TID % 32] == -7) && TID % 32 == 0) *ticket.at = -7;
}

KERNEL(sum_of_neighbours_that_were_shuffled) {
  float sum = 0;
  for (int k = 0; k < n / 64; ++k) sum += x[GID / 32 * 32 + (TID + k) % 32];
  x[GID] = __shfl_xor_sync(~0u, sum, 1);
  atomicAdd(out, x[GID] / 4);
}

// The emulator moves arrays, which must still do all that an array does.
extern __constant__ float ones[2];
__constant__ float ones[2] = {1, 1};
namespace tables { static const __device__ int signs[][2] = {{-1, 1}, {1, -1}}, zero = 0; }
constexpr __device__ int sum_up_to(int count) {
  int terms[3] = {1, 2, 3}, sum = 0;
  for (int i = 0; i < count; ++i) sum += terms[i];
  return sum;
}
struct PointsAtItself { float value, *at = &value; };
KERNEL(sum_through_arrays) {
  static_assert(sum_up_to(3) == 6);
  const int places[2] = {0, sizeof places};
  float first[2] = {x[GID]}, second[2] = {sizeof second}, *last = second + 1;
  constexpr int length = std::size(first);
  float third[2] = {first[0] + *last};
  const auto as_it_was = [=] { return third[places[0]]; };
  third[0] = 0;
  PointsAtItself boxes[length];
  *boxes[1].at = as_it_was() * tables::signs[TID % 2][1 - TID % 2] * ones[TID % 2];
  switch (sum_up_to(n / 128)) {
    case 3: float skipped[1]; skipped[0] = boxes[1].value; atomicAdd(out, skipped[0]); break;
    default: break;
  }
}

struct __attribute__((packed)) Tagged { char tag; float values[2]; };
struct Header { int count; float rest[1]; };
KERNEL(sum_through_flat_rows_and_unused_addresses) {
  __shared__ float tile[2][32], room[65];
  tile[0][TID] = x[GID];
  float* below = tile[TID / 32 + 2];
  const float *before = &room[int(TID) - 2], *beside = &(tile[0 + TID / 32][TID + 1]);
  reinterpret_cast<Header*>(room)->rest[TID] = tile[0][TID];
  const auto* wide = reinterpret_cast<const float2*>(&tile[TID + 2][0]);
  float a[2]{}, *b[2][2], (*c)[2] = &a, d[sizeof(Tagged[2])];
  const auto take = [](float* e[2][2], int f[3]) { return std::extent_v<Header[3]>; };
  if (n < 0) *out = wide->x + (tile)[0][TID] + tile[0u][TID] + (*tile)[TID] + take(b, nullptr);
  using Pairs = Tagged[2];
  if (n < 0) *out = offsetof(Tagged, values[1]) + alignof(Header[2]) + std::is_same_v<Pairs, Tagged[3]>;
  Tagged tagged{};
  const std::array<std::array<int, 2>, 1> ones = {{1, 1}};
  if (n < 0) *out = *below + *before + *beside + *(&tagged.values[1]);
  float last[1] = {room[TID + 1] * ones[0][1] * tables::signs[0][2 + n / 512] * tables::signs[1][0]};
  last[0] -= 1;
  if constexpr (std::size(last) == 1) *last += 1;
  if (n > 0) goto add;
  last[0] = 0;
add:
  atomicAdd(out, last[0]);
}

KERNEL(sum_after_casts_that_saturate) {
  using Function = int(float);
  int (*none)[sizeof(int) * 2] = nullptr;
  const float huge = 1e30f + x[GID], nothing = -1 - x[GID];
  const auto one = [](int) noexcept { return (int)true; };
  const bool are_right = (uint32_t)floorf(nothing) == 0 && (int)huge == INT_MAX && int(-huge) == INT_MIN &&
                         static_cast<std::int64_t>(huge) == INT64_MAX && (unsigned long long)nothing == 0 &&
                         (float)(int)(huge * NAN) == 0 && (size_t)none == 0 && unsigned(-one(0)) == ~0u;
  if (are_right) atomicAdd(out, x[GID]);
}

KERNEL(flag_of_one_value) {
  __shared__ float any;
  any = 1;
  for (int round = 0; round < 2; ++round) {
    if (x[GID] >= 0) out[0] = any;
  }
}

KERNEL(peek_before_maximum) {
  int* best = reinterpret_cast<int*>(out);
  const int mine = __float_as_int(x[GID]);  // not negative, so integers have the same order
  if (x[GID] == CUDART_INF_F || mine == cuda::std::numeric_limits<int>::max()) return;
  if (mine > *best) atomicMax(best, mine);
}

KERNEL(neighbouring_bytes) {
  reinterpret_cast<unsigned char*>(out)[GID] = GID;
}

KERNEL(opted_in) {
  extern __shared__ float s[];
  s[16383 - TID] = x[GID];
  out[GID] = s[16383 - TID];
}

KERNEL(prints) {
  float value;  // so that the emulator repeats the launch
  for (int i = 0; i < n / 256; ++i) value = x[GID];
  if (GID == 65) printf("thread %d of block %d has %.1f\n", TID, blockIdx.x, value);
}
// clang-format on
