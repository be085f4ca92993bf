// PTX's bar.sync and bar.arrive, at which only some warps of a block meet.
#pragma once

namespace opwright {
namespace {

struct NamedBarrier {
  unsigned arrived = 0, waiting = 0;  // a number of threads, and a bit for each warp
  unsigned count = 0;
  Clock clock{}, arrivals{}, earlier_arrivals{};  // the last are from when it last opened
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

const char* misuse_of(const NamedBarrier& barrier, const Thread& thread) {
  if (barrier.arrived && barrier.count != thread.named.count)
    return "Another warp gave it another number of threads.";
  Clock known = clock_of_this_warp();
  known[current / kWarpSize] = now;
  // A flag in memory may have told it that the barrier has opened.
  if (thread.known.received.time ||
      std::ranges::equal(barrier.earlier_arrivals, known, std::less_equal()))
    return nullptr;
  return "Other warps have just met there, and nothing kept this one from taking the place of one "
         "of them. Give each group of warps a barrier of its own.";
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
  current = &*leader - threads;
  if (const char* misuse = misuse_of(barrier, *leader)) {
    fault = {"barrier", text(who(), " reaches the barrier ", number, " for ", count, " threads",
                             where(leader->path), "\n", misuse)};
    return false;
  }
  advance(barrier.clock, warp_knows[warp]);
  barrier.count = count, barrier.arrivals[warp] = barrier.clock[warp] = ++now;
  for (Thread& thread : lanes) {
    barrier.known.add(thread.known);
    if (thread.state != State::Done) thread.state = waits ? State::InNamedBarrier : State::Ready;
  }
  barrier.waiting |= unsigned(waits) << warp;
  if ((barrier.arrived += kWarpSize) >= count) {
    open(barrier), barrier = {.earlier_arrivals = barrier.arrivals};
  }
  return true;
}

}  // namespace
}  // namespace opwright
