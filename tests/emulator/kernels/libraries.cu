// Uses of CUB, Thrust and cuRAND. `x` is a shuffle of the numbers below 256, and `out` has as many.
// Each case that starts with `right_` checks itself. A report must show each line that ends in `//
// !`.
#include <cuda_runtime.h>
#include <curand_kernel.h>
#include <thrust/binary_search.h>
#include <thrust/count.h>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/extrema.h>
#include <thrust/gather.h>
#include <thrust/host_vector.h>
#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/discard_iterator.h>
#include <thrust/iterator/permutation_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/iterator/zip_iterator.h>
#include <thrust/remove.h>
#include <thrust/reverse.h>
#include <thrust/scan.h>
#include <thrust/scatter.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>
#include <thrust/transform_reduce.h>
#include <thrust/unique.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cassert>
#include <cub/cub.cuh>
#include <map>

std::map<std::string, void (*)(float*, float*)> cases;
#define CASE(name)                                     \
  void name(float* x, float* out);                     \
  const bool name##_is_listed = (cases[#name] = name); \
  void name(float* x, float* out)
#define CHECK(...) STD_TORCH_CHECK((__VA_ARGS__), "line ", __LINE__, " is wrong")
#define HOLDS(all, ...) CHECK(std::vector<int>(all.begin(), all.end()) == std::vector{__VA_ARGS__})
#define CUB(algorithm, ...)                                           \
  {                                                                   \
    size_t bytes = 0;                                                 \
    cub::algorithm(nullptr, bytes, __VA_ARGS__);                      \
    thrust::device_vector<char> storage(bytes);                       \
    CHECK(!cub::algorithm(storage.data().get(), bytes, __VA_ARGS__)); \
  }
using Ints = thrust::device_vector<int>;

// clang-format off
struct IsOdd { __host__ __device__ bool operator()(int n) const { return n % 2; } };
struct Square { __host__ __device__ int operator()(int n) const { return n * n; } };
struct Later { __host__ __device__ int operator()(int, int b) const { return b; } };

template <cub::BlockLoadAlgorithm kLoad, cub::BlockStoreAlgorithm kStore>
__global__ void doubled(const float* x, float* out, int n) {
  using Load = cub::BlockLoad<float, 64, 8, kLoad>;
  using Store = cub::BlockStore<float, 64, 8, kStore>;
  __shared__ union { typename Load::TempStorage load; typename Store::TempStorage store; } room;
  float items[8];
  Load(room.load).Load(x, items, n, -1.0f);
  for (int i = 0; i < 8; ++i) {
    const int at = kLoad == cub::BLOCK_LOAD_STRIPED ? i * 64 + threadIdx.x : threadIdx.x * 8 + i;
    assert(items[i] == (at < n ? x[at] : -1));
    items[i] *= 2;
  }
  __syncthreads();
  Store(room.store).Store(out, items, n);
}

template <int kHow>
void load_and_store(float* x, float* out) {
  const thrust::device_ptr<float> given(x), result(out);
  thrust::fill_n(result, 256, 7.0f);
  doubled<cub::BlockLoadAlgorithm(kHow), cub::BlockStoreAlgorithm(kHow)><<<1, 64>>>(x, out, 250);
  for (int i = 0; i < 256; ++i) CHECK(result[i] == (i < 250 ? 2 * given[i] : 7));
  if constexpr (kHow < 5) load_and_store<kHow + 1>(x, out);
}
CASE(right_block_loads_and_stores) { load_and_store<0>(x, out); }

template <bool kSlices>
__global__ void exchanges() {
  using Exchange = cub::BlockExchange<int, 64, 8, kSlices>;
  using Raking = cub::BlockRakingLayout<int, 64>;
  static_assert(sizeof(typename Exchange::TempStorage) == (kSlices ? 1056 : 2112));
  static_assert(Raking::RAKING_THREADS == 32 && Raking::SEGMENT_LENGTH == 2 && cub::Log2<5>::VALUE == 3);
  __shared__ typename Exchange::TempStorage room;
  __shared__ Raking::TempStorage grid;
  const int me = cub::RowMajorTid(64, 1, 1);
  int items[8], ranks[8];
  for (int i = 0; i < 8; ++i) items[i] = me * 8 + i;
  Exchange(room).BlockedToStriped(items, items), __syncthreads();
  for (int i = 0; i < 8; ++i) assert(items[i] == i * 64 + me), ranks[i] = 511 - items[i];
  Exchange(room).ScatterToBlocked(items, ranks), __syncthreads();
  for (int i = 0; i < 8; ++i) assert(items[i] == 511 - me * 8 - i);
  *Raking::PlacementPtr(grid, me) = me, __syncthreads();
  if (me < 32) assert(Raking::RakingPtr(grid, me)[1] == 2 * me + 1);
  const unsigned mask = cub::WarpMask<16>(me % 32 / 16);
  assert(cub::ShuffleDown<16>(me, 3, 15, mask) == me + 3 * (me % 16 < 13));
  assert(cub::ShuffleUp<16>(me, 3, 0, mask) == me - 3 * (me % 16 >= 3));
  assert(cub::ShuffleIndex<16>(me, 2, mask) == me / 16 * 16 + 2);
}
CASE(right_block_exchanges) { exchanges<false><<<1, 64>>>(), exchanges<true><<<1, 64>>>(); }

// A scan with a callback ends with a barrier, so Mamba uses its storage again at once.
struct RunningTotal { int total; __device__ int operator()(int more) { return (total += more) - more; } };
__global__ void scans_in_a_loop() {
  __shared__ cub::BlockScan<int, 64, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage room;
  RunningTotal running{0};
  for (int i = 0, sum; i < 3; ++i) {
    cub::BlockScan<int, 64, cub::BLOCK_SCAN_WARP_SCANS>(room).ExclusiveSum(1, sum, running);
    assert(sum == 64 * i + threadIdx.x);
  }
}
CASE(right_scans_in_a_loop) { scans_in_a_loop<<<1, 64>>>(); }

CASE(right_device_scans_reductions_and_selections) {
  Ints given{3, 3, -2, 5, 5}, results(5), more(5), one(1);
  int *in = given.data().get(), *to = results.data().get(), *single = one.data().get();
  CUB(DeviceScan::InclusiveSum, in, to, 5) HOLDS(results, 3, 6, 4, 9, 14);
  CUB(DeviceScan::ExclusiveSum, to, 5) HOLDS(results, 0, 3, 9, 13, 22);
  CUB(DeviceScan::ExclusiveScan, in, to, Later(), 9, 5) HOLDS(results, 9, 3, 3, -2, 5);
  CUB(DeviceReduce::Sum, in, single, 5) HOLDS(one, 14);
  CUB(DeviceReduce::Min, in, single, 5) HOLDS(one, -2);
  CUB(DeviceReduce::Max, in, single, 0) HOLDS(one, INT_MIN);
  thrust::device_vector<cub::KeyValuePair<int, int>> best(1);
  CUB(DeviceReduce::ArgMax, in, best.data().get(), 5) CHECK(cub::KeyValuePair<int, int>(best[0]).key == 3);
  CUB(DeviceSelect::If, in, to, single, 5, IsOdd()) results.resize(one[0]); HOLDS(results, 3, 3, 5, 5);
  results.resize(5), to = results.data().get();
  CUB(DeviceSelect::Flagged, in, thrust::counting_iterator<int>(-1), to, single, 5) CHECK(one[0] == 4 && results[1] == -2);
  CUB(DeviceSelect::Unique, in, to, single, 5) CHECK(one[0] == 3 && results[2] == 5);
  CUB(DeviceRunLengthEncode::Encode, in, to, more.data().get(), single, 5) HOLDS(more, 2, 1, 2, 0, 0);
}

CASE(right_radix_sorts) {
  thrust::device_vector<float> keys{0.0f, 2.5f, -0.0f, -1.0f, -3.0f}, sorted(5);
  Ints values{0, 1, 2, 3, 4}, moved(5), offsets{0, 2, 5};
  int *in = values.data().get(), *to = moved.data().get(), *starts = offsets.data().get();
  CUB(DeviceRadixSort::SortPairs, keys.data().get(), sorted.data().get(), in, to, 5) HOLDS(moved, 4, 3, 0, 2, 1);
  CUB(DeviceRadixSort::SortPairsDescending, keys.data().get(), sorted.data().get(), in, to, 5) HOLDS(moved, 1, 0, 2, 3, 4);
  CUB(DeviceRadixSort::SortKeys, in, to, 5, 1, 2) HOLDS(moved, 0, 1, 4, 2, 3);
  CUB(DeviceSegmentedRadixSort::SortKeysDescending, in, to, 5, 2, starts, starts + 1) HOLDS(moved, 1, 0, 4, 3, 2);
  values[2] = -7;
  cub::DoubleBuffer<int> both(in, to);
  CUB(DeviceRadixSort::SortKeys, both, 5) CHECK(*thrust::device_ptr<int>(both.Current()) == -7);
}

__global__ void sorts_its_own(int* all) { thrust::sort(thrust::seq, all + 3 * threadIdx.x, all + 3 * threadIdx.x + 3); }
CASE(right_thrust) {
  Ints a(std::vector{4, 1, 4, 2, 1, 3}), b(6), c(6);
  thrust::sequence(b.begin(), b.end());
  thrust::stable_sort_by_key(a.begin(), a.end(), b.begin()); HOLDS(b, 1, 4, 3, 5, 0, 2);
  const auto ends = thrust::reduce_by_key(a.begin(), a.end(), b.begin(), thrust::make_discard_iterator(), c.begin());
  CHECK(ends.second - c.begin() == 4); HOLDS(c, 5, 3, 5, 2, 0, 0);
  thrust::lower_bound(a.begin(), a.end(), b.begin(), b.end(), c.begin()); HOLDS(c, 0, 4, 3, 6, 0, 2);
  thrust::gather(b.begin(), b.end(), a.begin(), c.begin()); HOLDS(c, 1, 4, 3, 4, 1, 2);
  thrust::scatter(c.begin(), c.end(), b.begin(), a.rbegin()); HOLDS(a, 4, 4, 3, 2, 1, 1);
  CHECK(thrust::equal(c.begin(), c.end(), thrust::make_permutation_iterator(a.rbegin(), b.begin())));
  thrust::exclusive_scan(a.begin(), a.end(), c.begin(), 10); HOLDS(c, 10, 14, 18, 21, 23, 24);
  thrust::inclusive_scan(a.rbegin(), a.rend(), c.rbegin()); HOLDS(c, 15, 11, 7, 4, 2, 1);
  CHECK(thrust::transform_reduce(a.begin(), a.end(), Square(), 0, cuda::std::plus<int>()) == 47);
  CHECK(thrust::count_if(thrust::make_counting_iterator(3), thrust::make_counting_iterator(8), IsOdd()) == 3);
  const auto pairs = thrust::make_zip_iterator(a.begin(), b.begin());
  thrust::sort(pairs, pairs + 6); HOLDS(b, 0, 2, 5, 3, 1, 4);
  thrust::transform(a.begin(), a.end(), thrust::make_constant_iterator(2), c.begin(), cuda::std::multiplies<int>());
  c.erase(thrust::unique(c.begin(), c.end()), c.end()); HOLDS(c, 2, 4, 6, 8);
  thrust::reverse(b.begin(), b.end()), sorts_its_own<<<1, 2>>>(thrust::raw_pointer_cast(b.data()));
  const thrust::host_vector<int> copy = b; HOLDS(copy, 1, 3, 4, 0, 2, 5);
  CHECK(thrust::copy_if(b.begin(), b.end(), c.begin(), IsOdd()) == c.begin() + 3); HOLDS(c, 1, 3, 5, 8);
  const thrust::device_ptr<int> start = &c[0];
  c.resize(thrust::remove_if(c.begin(), c.end(), thrust::make_counting_iterator(0), IsOdd()) - c.begin()), c[0] += c.back();
  CHECK(thrust::reduce(start, &c[0] + 2) == 11);
  CHECK(*thrust::max_element(thrust::device_pointer_cast(x), thrust::device_pointer_cast(x + 256)) == 255);
  thrust::sort(thrust::device, x, x + 256, cuda::std::greater<float>());
  CHECK(thrust::reduce(thrust::cuda::par.on(nullptr), x, x + 2) == 509);
}

__global__ void put(float* out, int at, double value) { out[at + threadIdx.x] = value; }
template <class T> __global__ void put_size(float* out) { out[9] = sizeof(T); }
CASE(right_launches_without_brackets) {
  int at = 3;
  double value = 2.5;
  void* arguments[] = {&out, &at, &value};
  const void* chosen = reinterpret_cast<const void*>(put_size<short>);
  CHECK(!cudaLaunchKernel((void*)put, 1, 2, arguments, 0, nullptr) && !cudaLaunchKernel(chosen, 1, 1, arguments, 0, nullptr));
  CHECK(thrust::reduce(thrust::device, out, out + 256) == 7);
}

template <class State>
__global__ void draw(double* out) {
  State state;
  curand_init(0x123456789abcULL, 5000000000ULL * threadIdx.x, 7 * threadIdx.x, &state);
  out += 5 * threadIdx.x;
  out[0] = curand(&state), out[1] = curand_uniform(&state), out[2] = curand_uniform_double(&state);
  out[3] = curand_normal(&state), out[3] += curand_normal(&state);
  skipahead(1ULL << 40, &state), out[4] = curand_normal_double(&state);
}
CASE(xorwow) { draw<curandState><<<1, 2>>>(reinterpret_cast<double*>(out)); }
CASE(philox) { draw<curandStatePhilox4_32_10_t><<<1, 2>>>(reinterpret_cast<double*>(out)); }

__global__ void loads_twice(const float* x) {
  float items[2];
  for (int i = 0; i < 2; ++i) cub::BlockLoad<float, 64, 2, cub::BLOCK_LOAD_TRANSPOSE>().Load(x + 128 * i, items);
}
CASE(race_in_storage_that_is_used_again) {
  loads_twice<<<1, 64>>>(x);
}
CASE(race_in_a_scatter) {
  thrust::scatter(thrust::device, x, x + 256, thrust::make_constant_iterator(0), out);  // !
}
CASE(race_of_a_sort_in_place) {
  CUB(DeviceRadixSort::SortKeys, x, x, 256)  // !
}
CASE(out_of_bounds_in_a_scan) {
  CUB(DeviceScan::InclusiveSum, x, out + 1, 256)  // !
}
CASE(out_of_bounds_in_storage_for_fewer_items) {
  size_t bytes = 0;
  cub::DeviceRadixSort::SortKeys(nullptr, bytes, x, out, 100);
  thrust::device_vector<char> storage(bytes);
  cub::DeviceRadixSort::SortKeys(storage.data().get(), bytes, x, out, 256);  // !
}
CASE(out_of_bounds_in_storage_that_is_smaller_than_told) {
  size_t bytes = 0;
  cub::DeviceReduce::Sum(nullptr, bytes, x, out, 256);
  thrust::device_vector<char> storage(bytes / 4);
  cub::DeviceReduce::Sum(storage.data().get(), bytes, x, out, 256);  // !
}
CASE(out_of_bounds_in_a_vector) {
  Ints few(3);
  few[3] = 1;  // !
}
CASE(wrong_device_for_a_raw_pointer_with_no_policy) {
  Ints some(3);
  thrust::fill_n(thrust::raw_pointer_cast(some.data()), 3, 1);  // !
}
// clang-format on

void run(std::string name, torch::stable::Tensor x, torch::stable::Tensor out) {
  cases.at(name)(static_cast<float*>(x.data_ptr()), static_cast<float*>(out.data_ptr()));
  CHECK(!cudaDeviceSynchronize());
}

STABLE_TORCH_LIBRARY(NAMESPACE, m) {
  m.def("run(str name, Tensor(a!) x, Tensor(b!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(NAMESPACE, CUDA, m) {
  m.impl("run", TORCH_BOX(&run));
}
