// Whether an earlier access is certain to come before the running thread's next one, on any GPU.
//
// It is if a barrier, __syncwarp(), or a fence and an atomic operation lie between them. The order
// in which we happened to run the threads does not count.
#pragma once

namespace opwright {
namespace {

// A Load is a volatile read. An Agreed write stored the value that another thread had stored.
// Initial says only that an atomic operation has given the memory a value. A cp.async is InFlight
// until its thread has waited for it, and has then Landed.
enum class Kind : uint16_t { None, Initial, Read, Load, Atomic, Write, Agreed, InFlight, Landed };

struct Access {
  uint32_t block, time;
  uint16_t trace;
  uint16_t thread : 12;
  Kind kind : 4;
  explicit operator bool() const { return kind != Kind::None; }
};

using Clock = std::array<uint32_t, kMaxThreads / kWarpSize>;  // a time for each warp of a block

void advance(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

// An atomic operation after a fence. It publishes what came before the fence to each thread that
// later does an atomic operation at the same address.
struct Release {
  uint32_t thread, time;
  Clock seen;
  Known known;
  uint64_t addresses;
};

uint32_t now;  // goes up at each synchronisation
uint32_t last_barrier, last_grid_barrier;
Clock warp_met;
std::array<Clock, kMaxThreads / kWarpSize> warp_knows;  // what named barriers have put before each
std::unordered_map<uint32_t, std::vector<Release>> releases;  // by block
std::unordered_map<uintptr_t, Received> handed_on;            // at each 4-byte word

std::unordered_map<uintptr_t, size_t> flag_numbers;  // of the words that have been released

bool same_warp(unsigned a, unsigned b) {
  return a / kWarpSize == b / kWarpSize;
}

// True if that thread and this one have since been in a shuffle, a vote or __syncwarp() together.
inline bool has_met(const Access& a) {
  return a.block == block_number && same_warp(a.thread, current) &&
         a.time < std::max(warp_met[current / kWarpSize], self().met[a.thread % kWarpSize]);
}

// For each warp, the time before which its accesses are behind the running thread.
Clock clock_of_this_warp() {
  const unsigned warp = current / kWarpSize;
  Clock clock = warp_knows[warp];
  clock[warp] = std::max(clock[warp], warp_met[warp]);
  for (uint32_t& time : clock) time = std::max(time, last_barrier);
  return clock;
}

inline bool synchronised(const Access& a) {
  if (a.kind == Kind::InFlight) return false;
  if (a.block != block_number) return a.time < last_grid_barrier;
  if (a.thread == current || a.time < last_barrier) return true;
  if (a.time < warp_knows[current / kWarpSize][a.thread / kWarpSize]) return true;
  // A shuffle or a vote orders no memory, unless a fence or __syncwarp() has flushed it.
  return a.time < threads[a.thread].flushed && has_met(a);
}

// A read is done by the time that its value is shuffled. shuffled_reads.h finds out if it is.
inline bool may_be_shuffled(const Access& a) {
  return a.kind < Kind::Atomic && has_met(a);
}

bool published(const Access& a) {
  const auto found = releases.find(a.block);
  if (found == releases.end() || a.kind == Kind::InFlight) return false;
  return std::any_of(found->second.rbegin(), found->second.rend(), [&](const Release& r) {
    const uint32_t fence = a.block == block_number ? r.known.block_fence : r.known.device_fence;
    const bool seen = a.thread == r.thread || a.time < r.seen[a.thread / kWarpSize];
    const bool is_the_release = a.time == r.time && a.kind == Kind::Atomic;
    const Received& received = self().known.received;
    return r.time <= received.time && r.addresses & received.addresses && seen &&
           (a.time < fence || is_the_release);
  });
}

inline bool unordered(const Access& a) {
  return a.kind > Kind::Initial && !synchronised(a) && !published(a);
}

void note_fence(Scope scope) {
  self().known.block_fence = self().flushed = ++now;
  if (scope == Scope::Device) self().known.device_fence = now;
}

void note_atomic(uintptr_t address, size_t bytes, bool writes) {
  Thread& thread = self();
  const uint32_t fence = thread.known.block_fence;
  ++now;
  if (handed_on.empty() && !fence) return;
  const Busy busy;
  for (uintptr_t word = address / 4; word * 4 < address + bytes; ++word) {
    const auto found = handed_on.find(word);
    if (found != handed_on.end()) thread.known.received.add(found->second);
    if (writes && fence) {
      std::vector<Release>& own = releases[block_number];
      const Clock seen = clock_of_this_warp();
      if (std::max(fence, std::ranges::max(seen)) >= thread.released) {
        thread.released = now, thread.release = own.size();
        own.push_back({current, now, seen, thread.known});
      }
      const uint64_t bit =
          uint64_t{1} << flag_numbers.try_emplace(word, flag_numbers.size()).first->second % 64;
      own[thread.release].addresses |= bit;
      thread.known.received.add({now, bit});
    }
    if (writes && thread.known.received.time) handed_on[word] = thread.known.received;
  }
}

void share_knowledge(unsigned first, unsigned count, unsigned lanes = ~0u) {
  Known all{};
  for (unsigned i = 0; i < count; ++i) {
    if (lanes >> i % kWarpSize & 1) all.add(threads[first + i].known);
  }
  for (unsigned i = 0; i < count; ++i) {
    if (lanes >> i % kWarpSize & 1) threads[first + i].known = all;
  }
}

void note_barrier() {
  last_barrier = ++now;
  share_knowledge(0, thread_count);
}

// `first` is the warp's first thread, and it has `count` lanes.
void note_meeting(unsigned first, unsigned count, unsigned lanes, bool flushes) {
  ++now;
  for (unsigned rest = flushes ? lanes : 0; rest; rest &= rest - 1) {
    threads[first + std::countr_zero(rest)].flushed = now;
  }
  share_knowledge(first, count, lanes);
  if (unsigned(std::popcount(lanes)) == count) {
    warp_met[first / kWarpSize] = now;
    return;
  }
  // Each of these lanes has now met the others, and whomever they had met.
  uint32_t met[kWarpSize] = {};
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    const unsigned lane = std::countr_zero(rest);
    for (unsigned i = 0; i < count; ++i) met[i] = std::max(met[i], threads[first + lane].met[i]);
    met[lane] = now;
  }
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    std::copy_n(met, kWarpSize, threads[first + std::countr_zero(rest)].met);
  }
}

void forget_order() {
  now = last_barrier = last_grid_barrier = 0, warp_met = {}, warp_knows = {};
  for (unsigned i = 0; i < thread_count; ++i) std::ranges::fill(threads[i].met, 0);
  releases.clear(), handed_on.clear(), flag_numbers.clear();
}

}  // namespace
}  // namespace opwright
