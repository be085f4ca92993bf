// CUB's device-wide algorithms.
//
// Each asks for temporary storage, checks that it is given as much, and writes all over it. The
// sizes are not CUB's, but they grow with the number of items as those do.
#pragma once

#include "../opwright/algorithms.h"
#include "../thrust/iterators.h"
#include "collectives.cuh"

namespace cub {

template <class T, class Offset = ptrdiff_t>
using CountingInputIterator = thrust::counting_iterator<T>;
template <class T, class Offset = ptrdiff_t>
using ConstantInputIterator = thrust::constant_iterator<T>;
template <class T, class Function, class Iterator, class Offset = ptrdiff_t>
using TransformInputIterator = thrust::transform_iterator<Function, Iterator, T, T>;

template <class T>
struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

namespace detail {

using opwright::ValueOf;

struct Job {
  const char* name;
  void* storage;
  size_t& bytes;
  int64_t count;
  cudaStream_t stream;
  size_t bytes_per_item = 0;

  template <class Body>
  cudaError_t operator()(Body body) const {
    const size_t needed = 256 + count / 128 + count * bytes_per_item;
    if (!storage) return bytes = needed, cudaSuccess;
    if (bytes < needed) {
      const std::string detail = std::string(name) + " needs " + std::to_string(needed) +
                                 " bytes of temporary storage, but is told of " +
                                 std::to_string(bytes) + ". On a GPU it would do nothing.";
      opwright::refuse("out_of_bounds", detail.c_str());
    }
    const auto whole = [=, storage = storage]() mutable {
      return std::memset(storage, 0x55, needed), body(), cudaSuccess;
    };
    return opwright::run_once(name, stream, whole);
  }
};

// The bits by which a radix sort orders a key.
template <class Key>
uint64_t radix(Key key, int begin_bit, int end_bit) {
  const uint64_t sign = uint64_t{1} << (8 * sizeof(Key) - 1);
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &key, sizeof key);
  if constexpr (!std::is_integral_v<Key>) {
    bits = bits > sign ? ~bits & (sign - 1) : bits | sign;  // so that -0.0 equals 0.0
  } else if constexpr (std::is_signed_v<Key>) {
    bits ^= sign;
  }
  return end_bit > begin_bit ? bits << (64 - end_bit) >> (64 - end_bit + begin_bit) : 0;
}

template <class Key, class In, class Out, class Starts, class Ends>
cudaError_t radix_sort(Job job, bool descends, const Key* keys, Key* new_keys, In values,
                       Out new_values, int segments, Starts starts, Ends ends, int begin_bit,
                       int end_bit) {
  if (job.storage && job.count && keys == new_keys) {
    opwright::refuse("race", "a radix sort is given one array as its input and its output");
  }
  if (end_bit > int(8 * sizeof(Key))) opwright::refuse("launch", "end_bit is beyond the key");
  return job([=] {
    const auto less = [=](Key a, Key b) {
      return radix(descends ? b : a, begin_bit, end_bit) <
             radix(descends ? a : b, begin_bit, end_bit);
    };
    for (int i = 0; i < segments; ++i) {
      const int64_t at = starts[i], count = std::max<int64_t>(ends[i] - at, 0);
      if constexpr (std::is_null_pointer_v<In>) {
        opwright::sort_into(keys + at, new_keys + at, nullptr, nullptr, count, less);
      } else {
        opwright::sort_into(keys + at, new_keys + at, values + at, new_values + at, count, less);
      }
    }
  });
}

// What the items of `out` are, or else those of `in`, if it takes anything.
template <class Out, class In>
using Result = std::conditional_t<std::is_same_v<ValueOf<Out>, thrust::detail::Anything>,
                                  ValueOf<In>, ValueOf<Out>>;

}  // namespace detail

// clang-format off
// `...` are the parameters between the storage and the stream.
#define OPWRIGHT_DEVICE(name, ...) \
  static cudaError_t name(void* storage, size_t& bytes, __VA_ARGS__, cudaStream_t stream = nullptr)
#define OPWRIGHT_JOB(name, ...) detail::Job{"cub::" #name, storage, bytes, int64_t(n), stream, __VA_ARGS__}

struct DeviceScan {
  template <class In, class Out, class Op>
  OPWRIGHT_DEVICE(InclusiveScan, In in, Out out, Op op, std::integral auto n) {
    using Total = std::decay_t<decltype(op(*in, *in))>;
    return OPWRIGHT_JOB(DeviceScan)([=] { opwright::scan_into<Total>(in, out, n, op); });
  }
  template <class In, class Out, class Op, class Start>
  OPWRIGHT_DEVICE(ExclusiveScan, In in, Out out, Op op, Start start, std::integral auto n) {
    using Total = std::decay_t<decltype(op(start, *in))>;
    return OPWRIGHT_JOB(DeviceScan)([=] { opwright::scan_into<Total>(in, out, n, op, Total(start)); });
  }
  OPWRIGHT_DEVICE(InclusiveSum, auto in, auto out, std::integral auto n) {
    return InclusiveScan(storage, bytes, in, out, Sum(), n, stream);
  }
  OPWRIGHT_DEVICE(ExclusiveSum, auto in, auto out, std::integral auto n) {
    return ExclusiveScan(storage, bytes, in, out, Sum(), detail::ValueOf<decltype(in)>{}, n, stream);
  }
  OPWRIGHT_DEVICE(InclusiveSum, auto data, std::integral auto n) { return InclusiveSum(storage, bytes, data, data, n, stream); }
  OPWRIGHT_DEVICE(ExclusiveSum, auto data, std::integral auto n) { return ExclusiveSum(storage, bytes, data, data, n, stream); }
};

struct DeviceReduce {
  OPWRIGHT_DEVICE(Reduce, auto in, auto out, std::integral auto n, auto op, auto start) {
    using Total = std::decay_t<decltype(op(start, *in))>;
    return OPWRIGHT_JOB(DeviceReduce)([=] { *out = std::accumulate(in, in + n, Total(start), op); });
  }
#define OPWRIGHT_REDUCTION(name, T, start)                                                         \
  template <class In, class Out> OPWRIGHT_DEVICE(name, In in, Out out, std::integral auto n) {     \
    using Item = T;                                                                                \
    return Reduce(storage, bytes, in, out, n, cub::name(), Item(start), stream);                   \
  }
#define OPWRIGHT_ARG_REDUCTION(name, if_empty)                                                     \
  template <class In, class Out> OPWRIGHT_DEVICE(name, In in, Out out, int n) {                    \
    using Item = detail::ValueOf<In>;                                                              \
    return OPWRIGHT_JOB(DeviceReduce)([=] {                                                        \
      detail::ValueOf<Out> best(!n, n ? Item(*in) : std::numeric_limits<Item>::if_empty());        \
      for (int i = 1; i < n; ++i) best = cub::name()(best, decltype(best)(i, in[i]));              \
      *out = best;                                                                                 \
    });                                                                                            \
  }
  template <class In, class Out> using Total = detail::Result<Out, In>;
  OPWRIGHT_REDUCTION(Sum, decltype(Total<In, Out>()), )
  OPWRIGHT_REDUCTION(Min, detail::ValueOf<In>, std::numeric_limits<Item>::max())
  OPWRIGHT_REDUCTION(Max, detail::ValueOf<In>, std::numeric_limits<Item>::lowest())
  OPWRIGHT_ARG_REDUCTION(ArgMin, max)  OPWRIGHT_ARG_REDUCTION(ArgMax, lowest)
  OPWRIGHT_DEVICE(ReduceByKey, auto keys, auto new_keys, auto values, auto sums, auto runs, auto op, std::integral auto n) {
    using Total = std::decay_t<decltype(op(*values, *values))>;
    return OPWRIGHT_JOB(DeviceReduce)([=] { *runs = opwright::fold_runs<Total>(keys, new_keys, values, sums, n, std::equal_to<>(), op); });
  }
};

struct DeviceRunLengthEncode {
  OPWRIGHT_DEVICE(Encode, auto in, auto unique, auto lengths, auto runs, std::integral auto n) {
    return DeviceReduce::ReduceByKey(storage, bytes, in, unique, thrust::constant_iterator<int64_t>(1), lengths, runs, Sum(), n, stream);
  }
};

struct DeviceSelect {
#define OPWRIGHT_SELECT(test) OPWRIGHT_JOB(DeviceSelect)([=]() mutable {                           \
    int64_t kept = 0;                                                                              \
    for (int64_t i = 0; i < int64_t(n); ++i) if (test) out[kept++] = in[i];                        \
    *count = kept;                                                                                 \
  })
  OPWRIGHT_DEVICE(Flagged, auto in, auto flags, auto out, auto count, std::integral auto n) { return OPWRIGHT_SELECT(flags[i]); }
  OPWRIGHT_DEVICE(If, auto in, auto out, auto count, std::integral auto n, auto keeps) { return OPWRIGHT_SELECT(keeps(in[i])); }
  OPWRIGHT_DEVICE(Unique, auto in, auto out, auto count, std::integral auto n) { return OPWRIGHT_SELECT(!i || !(in[i] == in[i - 1])); }
};

// The sorts of one class. OPWRIGHT_SEGMENTS are more parameters, which give OPWRIGHT_RANGES.
#define OPWRIGHT_BITS int begin_bit = 0, int end_bit = 8 * sizeof(Key)
#define OPWRIGHT_SORTS(owner, suffix, descends)                                                    \
  template <class Key, class Value>                                                                \
  OPWRIGHT_DEVICE(SortPairs##suffix, const Key* keys, Key* new_keys, const Value* values, Value* new_values, std::integral auto n, OPWRIGHT_SEGMENTS OPWRIGHT_BITS) { \
    return detail::radix_sort(OPWRIGHT_JOB(owner, sizeof(Key) + sizeof(Value)), descends, keys, new_keys, values, new_values, OPWRIGHT_RANGES, begin_bit, end_bit); \
  }                                                                                                \
  template <class Key>                                                                             \
  OPWRIGHT_DEVICE(SortKeys##suffix, const Key* keys, Key* new_keys, std::integral auto n, OPWRIGHT_SEGMENTS OPWRIGHT_BITS) { \
    return detail::radix_sort(OPWRIGHT_JOB(owner, sizeof(Key)), descends, keys, new_keys, nullptr, nullptr, OPWRIGHT_RANGES, begin_bit, end_bit); \
  }                                                                                                \
  template <class Key, class Value>                                                                \
  OPWRIGHT_DEVICE(SortPairs##suffix, DoubleBuffer<Key>& keys, DoubleBuffer<Value>& values, std::integral auto n, OPWRIGHT_SEGMENTS OPWRIGHT_BITS) { \
    keys.selector ^= bool(storage), values.selector ^= bool(storage);                              \
    return detail::radix_sort(OPWRIGHT_JOB(owner), descends, keys.Alternate(), keys.Current(), values.Alternate(), values.Current(), OPWRIGHT_RANGES, begin_bit, end_bit); \
  }                                                                                                \
  template <class Key>                                                                             \
  OPWRIGHT_DEVICE(SortKeys##suffix, DoubleBuffer<Key>& keys, std::integral auto n, OPWRIGHT_SEGMENTS OPWRIGHT_BITS) { \
    keys.selector ^= bool(storage);                                                                \
    return detail::radix_sort(OPWRIGHT_JOB(owner), descends, keys.Alternate(), keys.Current(), nullptr, nullptr, OPWRIGHT_RANGES, begin_bit, end_bit); \
  }

#define OPWRIGHT_SEGMENTS
#define OPWRIGHT_RANGES 1, thrust::constant_iterator<int64_t>(0), thrust::constant_iterator<int64_t>(n)
struct DeviceRadixSort { OPWRIGHT_SORTS(DeviceRadixSort, , false) OPWRIGHT_SORTS(DeviceRadixSort, Descending, true) };
#undef OPWRIGHT_SEGMENTS
#undef OPWRIGHT_RANGES
#define OPWRIGHT_SEGMENTS int segments, auto starts, auto ends,
#define OPWRIGHT_RANGES segments, starts, ends
struct DeviceSegmentedRadixSort { OPWRIGHT_SORTS(DeviceSegmentedRadixSort, , false) OPWRIGHT_SORTS(DeviceSegmentedRadixSort, Descending, true) };
// clang-format on

}  // namespace cub
