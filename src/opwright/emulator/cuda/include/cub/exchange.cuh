// CUB's loads, stores and exchanges of a block, and its small helpers.
//
// They use TempStorage and wait as CUB's own do, so to use that again without a barrier is a race.
#pragma once

#include <optional>

#include "collectives.cuh"

#define CUB_WARP_THREADS(arch) 32
#define CUB_PTX_WARP_THREADS 32
#define CUB_MAX(a, b) ((b) > (a) ? (b) : (a))
#define CUB_MIN(a, b) ((b) < (a) ? (b) : (a))

namespace cub {

// clang-format off
enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT, BLOCK_LOAD_STRIPED, BLOCK_LOAD_VECTORIZE, BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE, BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT, BLOCK_STORE_STRIPED, BLOCK_STORE_VECTORIZE, BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE, BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED
};

struct NullType {};
template <int N> struct Log2 { static constexpr int VALUE = N > 1 ? 32 - __builtin_clz(N - 1) : 0; };
template <int N> struct PowerOfTwo { static constexpr bool VALUE = (N & (N - 1)) == 0; };
template <class T> struct Uninitialized {
  alignas(T) char storage[sizeof(T)];
  T& Alias() { return reinterpret_cast<T&>(*this); }
};

inline int RowMajorTid(int, int, int) { return opwright::thread_rank(); }
inline unsigned LaneId() { return opwright::lane(); }
template <int kWidth> unsigned WarpMask(unsigned warp) {
  return ~0u >> (32 - kWidth) << (PowerOfTwo<kWidth>::VALUE && kWidth < 32 ? warp * kWidth : 0);
}

// `first` and `last` count from the start of the caller's part of the warp.
template <int kWidth, class T> T ShuffleIndex(T value, int source, unsigned mask, OPWRIGHT_SITE) {
  return opwright::shuffle("cub::ShuffleIndex", mask, value, opwright::source_index(LaneId(), source, kWidth), site);
}
template <int kWidth, class T> T ShuffleUp(T value, int by, int first, unsigned mask, OPWRIGHT_SITE) {
  return opwright::shuffle("cub::ShuffleUp", mask, value, LaneId() - (int(LaneId() % kWidth) - by >= first ? by : 0), site);
}
template <int kWidth, class T> T ShuffleDown(T value, int by, int last, unsigned mask, OPWRIGHT_SITE) {
  return opwright::shuffle("cub::ShuffleDown", mask, value, LaneId() + (int(LaneId() % kWidth) + by <= last ? by : 0), site);
}
// clang-format on

// A place for each thread's value, in rows that one thread each goes through.
template <class T, int kThreads, int kLegacyArch = 0>
struct BlockRakingLayout {
  static constexpr int SHARED_ELEMENTS = kThreads, SEGMENT_LENGTH = (kThreads + 31) / 32;
  static constexpr int RAKING_THREADS = (kThreads + SEGMENT_LENGTH - 1) / SEGMENT_LENGTH;
  static constexpr int USE_SEGMENT_PADDING = SEGMENT_LENGTH % 2 == 0 && SEGMENT_LENGTH > 2;
  static constexpr int GRID_ELEMENTS = RAKING_THREADS * (SEGMENT_LENGTH + USE_SEGMENT_PADDING);
  static constexpr bool UNGUARDED = kThreads % RAKING_THREADS == 0;
  struct TempStorage {
    alignas(16) alignas(T) char bytes[GRID_ELEMENTS * sizeof(T)];
  };
  static T* RakingPtr(TempStorage& storage, unsigned row) {
    return reinterpret_cast<T*>(&storage) + row * (SEGMENT_LENGTH + USE_SEGMENT_PADDING);
  }
  static T* PlacementPtr(TempStorage& storage, unsigned thread) {
    return RakingPtr(storage, thread / SEGMENT_LENGTH) + thread % SEGMENT_LENGTH;
  }
};

namespace detail {

enum Arrangement { Blocked, Striped, WarpStriped };

// The items of a block. Its storage has the size of CUB's, since kernels add such sizes up.
template <class T, int kThreads, int kItems, bool kExchanges, bool kWarpsTakeTurns>
struct Tile {
  static constexpr int kLanes = kThreads < 32 ? kThreads : 32;
  static constexpr int kHeld = (kWarpsTakeTurns ? kLanes : kThreads) * kItems;
  static constexpr int kPadding = kItems > 4 && PowerOfTwo<kItems>::VALUE ? kHeld / 32 : 0;
  struct Room {
    alignas(16) alignas(T) char bytes[(kHeld + kPadding) * sizeof(T)];
  };
  using TempStorage = std::conditional_t<kExchanges, Room, NullType>;
  explicit Tile(TempStorage& storage = private_storage<TempStorage>()) : storage(storage) {}

 protected:
  // Where in the tile this thread's item lies.
  int place(Arrangement how, int item) const {
    if (how == Blocked) return thread * kItems + item;
    if (how == Striped) return item * kThreads + thread;
    return thread / kLanes * kLanes * kItems + item * kLanes + thread % kLanes;
  }

  // `from(i)` gives the place of item `i`, which is left out if that is negative.
  template <class Out, class From>
  void exchange(const T (&in)[kItems], Out (&out)[kItems], From from, Arrangement to,
                bool within_warps, Site site) {
    T items[kItems];
    for (int i = 0; i < kItems; ++i) items[i] = in[i];
    for (int first = 0; first < kThreads * kItems; first += kHeld) {
      const auto slot = [&](int at) {
        at -= first;
        const bool is_held = at >= 0 && (at < kHeld || !kWarpsTakeTurns);
        return is_held ? reinterpret_cast<T*>(&storage) + at + (kPadding ? at / 32 : 0) : nullptr;
      };
      if (kWarpsTakeTurns) opwright::block_barrier(false, site);
      for (int i = 0; i < kItems; ++i) {
        if (T* own = slot(from(i))) *own = items[i];
      }
      within_warps ? __syncwarp(~0u, site) : void(opwright::block_barrier(false, site));
      for (int i = 0; i < kItems; ++i) {
        if (const T* own = slot(place(to, i))) out[i] = *own;
      }
    }
  }

  template <class Out>
  void exchange(const T (&in)[kItems], Out (&out)[kItems], Arrangement from, Arrangement to,
                Site site) {
    const auto source = [&](int i) { return place(from, i); };
    exchange(in, out, source, to, from == WarpStriped || to == WarpStriped, site);
  }

  TempStorage& storage;
  int thread = opwright::thread_rank();
};

// How each algorithm of a load or a store, in their order above, goes through the memory.
constexpr Arrangement kInMemory[] = {Blocked, Striped, Blocked, Striped, WarpStriped, WarpStriped};

}  // namespace detail

// clang-format off
template <class T, int kX, int kItems, bool kSlices = false, int kY = 1, int kZ = 1, int kLegacyArch = 0>
struct BlockExchange : detail::Tile<T, kX * kY * kZ, kItems, true, kSlices> {
  using BlockExchange::Tile::Tile;
#define OPWRIGHT_EXCHANGE(from, to)                                                                \
  template <class Out> void from##To##to(const T (&in)[kItems], Out (&out)[kItems], OPWRIGHT_SITE) { \
    this->exchange(in, out, detail::from, detail::to, site);                                       \
  }                                                                                                \
  void from##To##to(T (&items)[kItems], OPWRIGHT_SITE) { from##To##to(items, items, site); }
#define OPWRIGHT_SCATTER(name, to)                                                                 \
  template <class Out, class Rank>                                                                 \
  void name(const T (&in)[kItems], Out (&out)[kItems], Rank (&ranks)[kItems], OPWRIGHT_SITE) {     \
    this->exchange(in, out, [&](int i) { return int(ranks[i]); }, detail::to, false, site);        \
  }                                                                                                \
  template <class Rank> void name(T (&items)[kItems], Rank (&ranks)[kItems], OPWRIGHT_SITE) {      \
    name(items, items, ranks, site);                                                               \
  }
  OPWRIGHT_EXCHANGE(Blocked, Striped)      OPWRIGHT_EXCHANGE(Striped, Blocked)
  OPWRIGHT_EXCHANGE(Blocked, WarpStriped)  OPWRIGHT_EXCHANGE(WarpStriped, Blocked)
  OPWRIGHT_SCATTER(ScatterToBlocked, Blocked)  OPWRIGHT_SCATTER(ScatterToStriped, Striped)
};
// clang-format on

template <class T, int kX, int kItems, BlockLoadAlgorithm kHow = BLOCK_LOAD_DIRECT, int kY = 1,
          int kZ = 1, int kLegacyArch = 0>
struct BlockLoad : detail::Tile<T, kX * kY * kZ, kItems, (kHow >= BLOCK_LOAD_TRANSPOSE),
                                kHow == BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED> {
  using BlockLoad::Tile::Tile;

  template <class Iterator>
  void Load(Iterator from, T (&items)[kItems], int valid = INT_MAX, OPWRIGHT_SITE) {
    for (int i = 0; i < kItems; ++i) {
      if (const int at = this->place(detail::kInMemory[kHow], i); at < valid) items[i] = from[at];
    }
    if constexpr (kHow >= BLOCK_LOAD_TRANSPOSE) {
      this->exchange(items, items, detail::kInMemory[kHow], detail::Blocked, site);
    }
  }

  template <class Iterator, class Default>
  void Load(Iterator from, T (&items)[kItems], int valid, Default otherwise, OPWRIGHT_SITE) {
    for (T& item : items) item = otherwise;
    Load(from, items, valid, site);
  }
};

template <class T, int kX, int kItems, BlockStoreAlgorithm kHow = BLOCK_STORE_DIRECT, int kY = 1,
          int kZ = 1, int kLegacyArch = 0>
struct BlockStore : detail::Tile<T, kX * kY * kZ, kItems, (kHow >= BLOCK_STORE_TRANSPOSE),
                                 kHow == BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED> {
  using BlockStore::Tile::Tile;

  // As in CUB, one that transposes leaves `items` in the order of the memory.
  template <class Iterator>
  void Store(Iterator to, T (&items)[kItems], std::optional<int> valid = {}, OPWRIGHT_SITE) {
    if constexpr (kHow >= BLOCK_STORE_TRANSPOSE) {
      this->exchange(items, items, detail::Blocked, detail::kInMemory[kHow], site);
      if (valid) opwright::block_barrier(false, site);
    }
    for (int i = 0; i < kItems; ++i) {
      const int at = this->place(detail::kInMemory[kHow], i);
      if (!valid || at < *valid) to[at] = items[i];
    }
  }
};

}  // namespace cub
