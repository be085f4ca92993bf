// A kernel for tensor cores loads whole tiles, and loads the next one early. So it often reads
// shared memory that is unwritten, or that others are writing, and then drops the value.
//
// In a launch that has used cp.async, ldmatrix or wmma, such a read gives an undefined value. As in
// undefined.h, it is a fault if a result changes when the launch runs again with garbage there.
#pragma once

namespace opwright {
namespace {

bool loads_tiles;

// Either the access number `nth` of one thread, or each read that may race with that thread's
// write.
struct DoubtfulBytes {
  size_t bytes, number;  // the second is its place in `undefined`
  unsigned thread;
  uint32_t nth, written;
  std::optional<Clock> since;  // the reads of each warp, from this time until it was `written`

  bool are_read_now() const {
    if (!since) return current == thread && self().checks == nth;
    return current != thread && (*since)[current / kWarpSize] <= now && now <= written;
  }
};
std::multimap<std::pair<uint32_t, uintptr_t>, DoubtfulBytes>
    doubtful_bytes;  // by block and address
std::map<FaultPlace, size_t> doubtful_places;

template <typename Describe>
[[gnu::cold]] void doubt(uintptr_t address, size_t bytes, bool is_overwritten,
                         const FaultPlace& place, Describe describe) {
  if (repetition) return;
  const Busy busy;
  const auto [known, is_new] = doubtful_places.try_emplace(place, undefined.size());
  if (is_new) {
    undefined.push_back({nullptr, {}, describe()});
    undefined.back().fault.detail.pop_back();  // its full stop, since more will follow
  }
  DoubtfulBytes doubtful{bytes, known->second, current, self().checks, now};
  if (is_overwritten) doubtful.since = clock_of_this_warp();
  doubtful_bytes.insert({{block_number, address}, doubtful});
}

// Called just before each access of a repetition.
[[gnu::noinline]] void cover_doubtful_bytes(uintptr_t address, size_t bytes, Kind kind) {
  if (repetition == &kFirst) return;
  const auto begin = uintptr_t(covered.first);
  if (kind < Kind::Atomic || (address < begin + covered.second.size() && begin < address + bytes)) {
    uncover();
  }
  if (kind >= Kind::Atomic) return;
  const Busy busy;
  const auto end = doubtful_bytes.lower_bound({block_number, address + bytes});
  for (auto at = doubtful_bytes.lower_bound({block_number, address & -kWidestAccess}); at != end;
       ++at) {
    const auto& [place, doubtful] = *at;
    const uintptr_t from = std::max(place.second, address);
    const uintptr_t to = std::min(place.second + doubtful.bytes, address + bytes);
    if (from >= to || suspect.value_or(doubtful.number) != doubtful.number) continue;
    if (!doubtful.are_read_now()) continue;
    if (!covered.first) covered = {(char*)address, std::string((char*)address, bytes)};
    std::memset(reinterpret_cast<char*>(from), char(repetition->bits), to - from);
  }
}

}  // namespace
}  // namespace opwright
