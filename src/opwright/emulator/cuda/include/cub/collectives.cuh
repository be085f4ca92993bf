// CUB's reductions and scans of a warp and of a block.
//
// They use memory as CUB's default algorithms do. A warp only shuffles. The warps of a block meet
// in TempStorage, so to use that again without a barrier is a race. What CUB leaves undefined, such
// as a reduction's result in any thread but the first, is not right here either.
#pragma once

#include <concepts>
#include <cuda/std/limits>

#include "../cuda/functional"
#include "../opwright/lanes.h"
#include "../opwright/language.h"

#define CUB_VERSION 300001
#define CUB_MAJOR_VERSION 3
#define CUB_MINOR_VERSION 0
#define CUB_SUBMINOR_VERSION 1

namespace cub {

enum BlockReduceAlgorithm {
  BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY,
  BLOCK_REDUCE_RAKING,
  BLOCK_REDUCE_WARP_REDUCTIONS
};
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

// CUB 2 has these three, and CUB 3 only the names on the right.
using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;

template <class KeyType, class ValueType>
struct KeyValuePair {
  using Key = KeyType;
  using Value = ValueType;
  KeyValuePair() = default;
  KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
  bool operator==(const KeyValuePair&) const = default;
  Key key;
  Value value;
};

// clang-format off
#define OPWRIGHT_ARG(name, better) struct name {                                                   \
    template <class Pair> Pair operator()(const Pair& a, const Pair& b) const {                    \
      return b.value better a.value || (a.value == b.value && b.key < a.key) ? b : a;              \
    }                                                                                              \
  };
OPWRIGHT_ARG(ArgMax, >) OPWRIGHT_ARG(ArgMin, <);
// clang-format on

namespace detail {

using opwright::kWarpSize, opwright::Lanes, opwright::Site;

template <class TempStorage>
TempStorage& private_storage() {
  static opwright::Shared<TempStorage> room = {};  // __shared__ is rewritten only in users' files
  opwright::declare_shared(&room.in.value, sizeof(TempStorage), 0, "TempStorage");
  return room.in.value;
}

template <class T, int kWidth>
struct Warp {
  struct TempStorage {};
  explicit Warp(TempStorage&) {}

 protected:
  Lanes lanes = Lanes::part(kWidth);
};

template <class T, int kThreads>
struct Block {
  static constexpr int kWarps = (kThreads + kWarpSize - 1) / kWarpSize;
  struct TempStorage {
    alignas(T) char bytes[kWarps + 1][sizeof(T)];  // one for each warp, and a scan's prefix
  };
  explicit Block(TempStorage& storage = private_storage<TempStorage>())
      : slots(reinterpret_cast<T*>(&storage)) {}

 protected:
  T* slots;
  int thread = opwright::thread_rank(), warp = thread / kWarpSize;
  Lanes lanes{~0u >> (warp == kWarps - 1 ? kWarps * kWarpSize - kThreads : 0)};
};

// What a thread brings, and where its results go: one item or an array of them.
// clang-format off
template <class T>
struct Input {
  template <class Item> requires(!std::is_array_v<Item> && std::is_convertible_v<const Item&, T>)
  OPWRIGHT_INLINE Input(const Item& item) : first(item) {}
  template <class... Fields> requires(sizeof...(Fields) > 1)
  OPWRIGHT_INLINE Input(Fields... fields) : first{fields...} {}
  template <int kCount>
  OPWRIGHT_INLINE Input(const T (&items)[kCount]) : first(items[0]), items(items), count(kCount) {}

  template <class Operation> T fold(Operation operation) const {
    T result = first;
    for (int i = 1; i < count; ++i) result = operation(result, items[i]);
    return result;
  }

  T first;
  const T* items = nullptr;
  int count = 1;
};

template <class T>
struct Output {
  Output(T& item) : items(&item) {}
  template <int kCount> Output(T (&items)[kCount]) : items(items) {}
  T* items;
};
// clang-format on

// The result for the items so far. There may be none, since an operation need have no identity.
template <class T>
struct Prefix {
  template <class Operation>
  OPWRIGHT_INLINE void add(T item, Operation operation) {
    value = empty ? item : T(operation(value, item)), empty = false;
  }

  template <bool kInclusive, class Operation>
  void scan(Input<T> in, T* out, Operation operation) {
    for (int i = 0; i < in.count; ++i) {
      T before = value;
      add(i ? in.items[i] : in.first, operation);
      out[i] = kInclusive ? value : before;
    }
  }

  T value{};
  bool empty = true;
};

}  // namespace detail

// clang-format off
template <class T, int kWidth = 32, int kLegacyArch = 0>
struct WarpReduce : detail::Warp<T, kWidth> {
  using detail::Warp<T, kWidth>::Warp;
  template <class Op> T Reduce(detail::Input<T> in, Op op, int valid = kWidth, OPWRIGHT_SITE) {
    return this->lanes.reduce("cub::WarpReduce", in.fold(op), op, valid, site);
  }
#define OPWRIGHT_REDUCE_BY(name, all)                                                              \
  T name(detail::Input<T> in, int valid = all, OPWRIGHT_SITE) {                                    \
    return Reduce(in, cub::name(), valid, site);                                                   \
  }
  OPWRIGHT_REDUCE_BY(Sum, kWidth)  OPWRIGHT_REDUCE_BY(Max, kWidth)  OPWRIGHT_REDUCE_BY(Min, kWidth)
};

template <class T, int kX, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int kY = 1,
          int kZ = 1, int kLegacyArch = 0>
struct BlockReduce : detail::Block<T, kX * kY * kZ> {
  using detail::Block<T, kX * kY * kZ>::Block;
  template <class Op>
  T Reduce(detail::Input<T> in, Op op, int valid = kX * kY * kZ, OPWRIGHT_SITE) {
    const int valid_here = valid - this->warp * 32;
    T result = this->lanes.reduce("cub::BlockReduce", in.fold(op), op, valid_here, site);
    if (this->lanes.rank() == 0) this->slots[this->warp] = result;
    opwright::block_barrier(false, site);
    for (int warp = 1; this->thread == 0 && warp < this->kWarps && warp * 32 < valid; ++warp) {
      T other = this->slots[warp];
      result = op(result, other);
    }
    return result;
  }
  OPWRIGHT_REDUCE_BY(Sum, kX * kY * kZ)
};

// The forms of a scan. Each calls scan(), with the aggregate's place or null, and with a `start`:
// nothing, the initial value, or the callback that gives it.
#define OPWRIGHT_SCAN(name, inclusive, op, start, all, ...)                                        \
  void name(detail::Input<T> in, detail::Output<T> out, __VA_ARGS__ __VA_OPT__(,) OPWRIGHT_SITE) { \
    scan<inclusive>(in, out.items, op, start, all, site);                                          \
  }
#define OPWRIGHT_SCANS(name, inclusive, zero)                                                      \
  OPWRIGHT_SCAN(name##Sum, inclusive, Sum(), zero, nullptr)                                        \
  OPWRIGHT_SCAN(name##Sum, inclusive, Sum(), zero, &all, T& all)                                   \
  template <std::invocable<T&, T&> Op>                                                             \
  OPWRIGHT_SCAN(name##Scan, inclusive, op, nullptr, nullptr, Op op)                                \
  template <std::invocable<T&, T&> Op>                                                             \
  OPWRIGHT_SCAN(name##Scan, inclusive, op, nullptr, &all, Op op, T& all)                           \
  template <std::invocable<T&, T&> Op>                                                             \
  OPWRIGHT_SCAN(name##Scan, inclusive, op, start, nullptr, T start, Op op)                         \
  template <std::invocable<T&, T&> Op>                                                             \
  OPWRIGHT_SCAN(name##Scan, inclusive, op, start, &all, T start, Op op, T& all)
#define OPWRIGHT_CALLBACK_SCANS(name, inclusive)                                                   \
  template <std::invocable<T&> Callback>                                                           \
  OPWRIGHT_SCAN(name##Sum, inclusive, Sum(), &callback, nullptr, Callback& callback)               \
  template <class Op, std::invocable<T&> Callback>                                                 \
  OPWRIGHT_SCAN(name##Scan, inclusive, op, &callback, nullptr, Op op, Callback& callback)
// clang-format on

template <class T, int kWidth = 32, int kLegacyArch = 0>
struct WarpScan : detail::Warp<T, kWidth> {
  using detail::Warp<T, kWidth>::Warp;
  OPWRIGHT_SCANS(Inclusive, true, nullptr)
  OPWRIGHT_SCANS(Exclusive, false, T{})

  template <class Op>
  void Scan(T in, T& inclusive, T& exclusive, Op op, OPWRIGHT_SITE) {
    InclusiveScan(in, inclusive, op, site), ExclusiveScan(in, exclusive, op, site);
  }

  template <class Op>
  void Scan(T in, T& inclusive, T& exclusive, T start, Op op, OPWRIGHT_SITE) {
    InclusiveScan(in, inclusive, start, op, site), ExclusiveScan(in, exclusive, start, op, site);
  }

  T Broadcast(T in, unsigned source, OPWRIGHT_SITE) {
    return this->lanes.read("cub::WarpScan", in, source, site);
  }

 private:
  template <bool kInclusive, class Op, class Start>
  void scan(detail::Input<T> in, T* out, Op op, Start start, T* all, opwright::Site site) {
    T through = this->lanes.scan("cub::WarpScan", in.fold(op), op, site);
    if (all) *all = Broadcast(through, kWidth - 1, site);
    detail::Prefix<T> before;
    if constexpr (std::is_same_v<Start, T>) before.add(start, op);
    T neighbour = Broadcast(through, this->lanes.rank() - 1, site);
    if (this->lanes.rank() > 0) before.add(neighbour, op);
    before.template scan<kInclusive>(in, out, op);
  }
};

template <class T, int kX, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int kY = 1, int kZ = 1,
          int kLegacyArch = 0>
struct BlockScan : detail::Block<T, kX * kY * kZ> {
  using detail::Block<T, kX * kY * kZ>::Block;
  OPWRIGHT_SCANS(Inclusive, true, nullptr)
  OPWRIGHT_SCANS(Exclusive, false, T{})
  OPWRIGHT_CALLBACK_SCANS(Inclusive, true)
  OPWRIGHT_CALLBACK_SCANS(Exclusive, false)

 private:
  template <bool kInclusive, class Op, class Start>
  void scan(detail::Input<T> in, T* out, Op op, Start start, T* all, opwright::Site site) {
    const unsigned rank = this->lanes.rank();
    T through = this->lanes.scan("cub::BlockScan", in.fold(op), op, site);
    T neighbour = this->lanes.read("cub::BlockScan", through, rank - 1, site);
    if (rank == this->lanes.size() - 1) this->slots[this->warp] = through;
    opwright::block_barrier(false, site);

    detail::Prefix<T> before, earlier_warps, total;
    for (int warp = 0; warp < this->kWarps; ++warp) {
      if (warp == this->warp) earlier_warps = total;
      total.add(this->slots[warp], op);
    }
    if (all) *all = total.value;
    if constexpr (std::is_same_v<Start, T>) {
      before.add(start, op);
    } else if constexpr (!std::is_null_pointer_v<Start>) {
      if (this->warp == 0) {  // the whole first warp calls it, and the first thread's answer counts
        T prefix = (*start)(total.value);
        if (rank == 0) this->slots[this->kWarps] = prefix;
      }
      opwright::block_barrier(false, site);
      before.add(this->slots[this->kWarps], op);
    }
    if (!earlier_warps.empty) before.add(earlier_warps.value, op);
    if (rank > 0) before.add(neighbour, op);
    before.template scan<kInclusive>(in, out, op);
  }
};

}  // namespace cub
