// Counts a launch's traffic to global memory, for counting.py.
//
// A GPU runs one load or store for a whole warp, as one request, and moves each 32-byte sector that
// some lane needs. Here the lanes run one after another, each until it must wait. So a request is
// put together afterwards, from the accesses that they made in the same place for the nth time.
#pragma once

namespace opwright {
namespace {

constexpr uintptr_t kSectorBytes = 32, kWidestAccess = 16;

// runtime.py has the same two structs.
struct Traffic {
  uint64_t accesses, bytes, transactions;
};

struct Counts {
  dim3 grid, block;
  Traffic loads, stores;
};

struct Tally {
  Traffic total;
  // The rest is about the turn of the warp that is running.
  std::vector<std::pair<uint64_t, uintptr_t>> touched;  // requests and their sectors
  std::unordered_map<uint16_t, uint32_t> visits;        // of each place, by the thread `visitor`
  unsigned visitor;

  void add(uintptr_t address, size_t bytes, uint16_t place) {
    if (std::exchange(visitor, current) != current) visits.clear();
    // A struct moves in aligned pieces of one width: a float3 in three, and eight floats in two.
    const size_t width = size_t{1} << std::countr_zero(address | bytes | kWidestAccess);
    for (uintptr_t at = address; at != address + bytes; at += width) {
      touched.emplace_back(uint64_t{place} << 32 | visits[place]++, at / kSectorBytes);
    }
    total.accesses += bytes / width, total.bytes += bytes;
  }

  void end_turn() {
    std::sort(touched.begin(), touched.end());
    total.transactions += std::unique(touched.begin(), touched.end()) - touched.begin();
    touched.clear(), visits.clear();
  }
};

bool counting;
Tally loads, stores;

[[gnu::noinline]] void count_access(uintptr_t address, size_t bytes, Kind kind, uint16_t trace) {
  const Busy busy;
  const Region* region = bytes ? find_region(address, bytes) : nullptr;
  if (!region || region->space != Space::Global) return;
  if (region->is_variable()) return;  // it may as well be a constant
  if (kind != Kind::Write) loads.add(address, bytes, trace);
  if (kind == Kind::Write || kind == Kind::Atomic) stores.add(address, bytes, trace);
}

// Each lane of a warp has run as far as it can.
void count_turn() {
  loads.end_turn(), stores.end_turn();
}

Counts take_counts() {
  return {gridDim, blockDim, std::exchange(loads, {}).total, std::exchange(stores, {}).total};
}

}  // namespace
}  // namespace opwright
