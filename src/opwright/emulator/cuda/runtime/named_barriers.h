// PTX's bar.sync and bar.arrive, at which only some warps of a block meet.
#pragma once

namespace opwright {
namespace {

struct NamedBarrier {
  unsigned arrived = 0, waiting = 0;  // a number of threads, and a bit for each warp
  Clock clock{};
  Known known{};
};
std::map<unsigned, NamedBarrier> named_barriers;  // those of this block that some warp has reached
bool has_woken;                                   // a warp that has had its turn

std::span<Thread> lanes_of(unsigned warp) {
  return {threads + warp * kWarpSize, std::min(kWarpSize, thread_count - warp * kWarpSize)};
}

void open(const NamedBarrier& barrier) {
  for (unsigned rest = barrier.waiting; rest; rest &= rest - 1) {
    const unsigned warp = std::countr_zero(rest);
    advance(warp_knows[warp], barrier.clock);
    for (Thread& thread : lanes_of(warp)) {
      if (thread.state != State::Done) thread.state = State::Ready;
      thread.known.add(barrier.known);
    }
  }
  has_woken = true;
}

// A warp arrives when all its lanes that have not returned are there. Says whether this one has.
bool arrive_at_named_barrier(unsigned warp) {
  const std::span lanes = lanes_of(warp);
  const auto leader = std::ranges::find(lanes, State::AtNamedBarrier, &Thread::state);
  const auto is_there = [&](const Thread& t) {
    return t.state == State::Done || (t.state == leader->state && t.named == leader->named);
  };
  if (leader == lanes.end() || !std::ranges::all_of(lanes, is_there)) return false;
  const auto [number, count, waits] = leader->named;
  NamedBarrier& barrier = named_barriers[number];
  advance(barrier.clock, warp_knows[warp]);
  barrier.clock[warp] = ++now;
  for (Thread& thread : lanes) {
    barrier.known.add(thread.known);
    if (thread.state != State::Done) thread.state = waits ? State::InNamedBarrier : State::Ready;
  }
  barrier.waiting |= unsigned(waits) << warp;
  if ((barrier.arrived += kWarpSize) >= count) open(barrier), named_barriers.erase(number);
  return true;
}

}  // namespace
}  // namespace opwright
