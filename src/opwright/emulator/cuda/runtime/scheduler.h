// Runs the threads of each block, and lets them go on when all that they wait for have arrived.
#pragma once

namespace opwright {
namespace {

Votes votes;
bool is_at_grid_barrier;
std::array<std::array<std::vector<double>, 2>, kMaxThreads / kWarpSize> warp_rooms;

// See note_poll().
constexpr unsigned kSpinsInATurn = 256, kMostSameReads = 1 << 20, kIdleForEver = 1 << 24;
std::unordered_map<uintptr_t, uint64_t> polled;  // the last value at each address
uintptr_t last_read;
unsigned same_reads;

// ---- Fibers. swapcontext() makes a system call, so it only starts them. ----

void wait(State state) {
  check_stored_values();
  self().state = state;
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void fiber() {
  if (!_setjmp(self().start)) _longjmp(scheduler, 1);
  running->run(running->arguments);  // every later thread with this number starts here too
  check_stored_values();
  self().state = State::Done, idle = 0;
  _longjmp(scheduler, 1);
}

void make_fiber(unsigned i) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack, 1 << 16, PROT_NONE);  // so that an overflow is caught
  threads[current = i].stack = uintptr_t(stack);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  // The room above takes an overrun of a local array. It varies, to spread the stacks in the cache.
  context.uc_stack.ss_size = kStackBytes - (1 << 16) - i % 128 * 320;
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void make_fibers() {
  for (unsigned i = 0; i < thread_count; ++i) {
    if (!threads[i].stack) make_fiber(i);
    threads[i].index = unravel(i, blockDim);
  }
}

[[gnu::noinline]] void resume(unsigned i) {
  Thread& thread = threads[current = i];
  last_read = 0;
  threadIdx = thread.index;
  if (!_setjmp(scheduler)) {
    watched_stack = thread.watched ? thread.stack : 0;
    busy = 0;
    if (!interruption) _longjmp(thread.watched ? thread.resume : thread.start, 1);
  }
  stop(), watched_stack = 0;
  uncover();
  // After reading unwritten memory, a thread may well go astray. The others may yet show a race.
  if (fault && unwritten_read && fault->kind != "race" && !interruption) {
    fault.reset(), rewrites.clear(), self().state = State::Done;
  }
}

bool stopped() {
  return fault || interruption;
}

// ---- Warps. `first` is a warp's first thread, and it has `count` lanes. ----

bool same_call(const Thread& a, const Thread& b) {
  if (a.state != b.state) return false;
  if (a.state == State::AtActiveMask) return a.site == b.site;
  return a.mask == b.mask && (a.name == b.name || !std::strcmp(a.name, b.name));
}

template <typename Test>
unsigned lanes_where(unsigned first, unsigned count, Test test) {
  unsigned lanes = 0;
  for (unsigned i = 0; i < count; ++i) lanes |= unsigned(test(threads[first + i])) << i;
  return lanes;
}

std::string waiting(unsigned i) {
  const Thread& t = threads[i];
  const std::string start = who(block_number, i) + " waits at ";
  if (t.state == State::AtBarrier) {
    return start + (t.named.number == kGridBarrier ? "grid.sync()" : "__syncthreads") +
           where(t.path);
  }
  if (t.state == State::AtNamedBarrier || t.state == State::InNamedBarrier) {
    return text(start, "the barrier ", t.named.number, " for ", t.named.count, " threads",
                where(t.path));
  }
  if (t.source == kWholeWarp) return start + t.name + where(t.path);
  return text(start, t.name, " with mask 0x", std::hex, t.mask, where(t.site));
}

void exchange(unsigned first, unsigned lanes) {
  Exchange all{lanes, {}};
  for (unsigned i = 0; i < kWarpSize; ++i) {
    all.values[i] = lanes >> i & 1 ? threads[first + i].value : 0;
  }
  note_exchange(all);
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    const unsigned i = first + std::countr_zero(rest);
    Thread& thread = threads[i];
    if (thread.source < 0) {
      thread.exchange = all;
    } else if (lanes >> thread.source & 1) {
      thread.value = all.values[thread.source];
    } else {
      const Garbage garbage = undefined_value(thread.name, thread.site, [&] {
        return Fault{"barrier", text(waiting(i), "\nIt asks for the value of lane ", thread.source,
                                     ", which has returned, or is not in the mask or the block. ",
                                     "That value is undefined")};
      });
      thread.value = garbage.bits ? garbage.bits : garbage.integer;
    }
    thread.state = State::Ready;
  }
}

// Threads that have reached one barrier by two paths, with the report. The compiler may only have
// copied the code, so runtime.py compares their source lines.
std::map<std::pair<Trace, Trace>, std::string> paths_to_a_barrier;

// For an instruction of the tensor cores, which these lanes have reached.
bool is_whole_warp(unsigned first, unsigned count, unsigned lanes) {
  const unsigned leader = first + std::countr_zero(lanes), absent = std::countr_one(lanes);
  constexpr const char* kRule = "\nAll 32 lanes of a warp must run this instruction together.";
  if (absent < kWarpSize) {
    fault = {"barrier",
             text("lane ", absent, absent < count ? " has returned" : " is not in the block",
                  ", and never arrives.\n", waiting(leader), kRule)};
    return false;
  }
  for (unsigned i = first; i < first + kWarpSize && !repetition; ++i) {
    if (threads[i].path == threads[leader].path) continue;
    std::string& report = paths_to_a_barrier[{threads[leader].path, threads[i].path}];
    if (!report.empty()) continue;
    report = text("the lanes of a warp are in different branches.\n", waiting(leader), "\n",
                  waiting(i), kRule);
  }
  return true;
}

// Completes each call that all of its lanes have reached, and says whether there was one.
bool meet(unsigned first, unsigned count) {
  const auto in = [&](State state) {
    return lanes_where(first, count, [=](const Thread& t) { return t.state == state; });
  };
  const unsigned returned = in(State::Done), present = ~0u >> (kWarpSize - count);
  if (returned == present) return false;
  bool any = false;
  // __activemask comes last, so that as many lanes as can have caught up.
  for (const State state : {State::AtWarp, State::AtActiveMask}) {
    for (unsigned rest = any ? 0 : in(state); rest;) {
      const Thread& leader = threads[first + std::countr_zero(rest)];
      const unsigned lanes =
          lanes_where(first, count, [&](auto& t) { return same_call(leader, t); });
      rest &= ~lanes;
      if (state == State::AtWarp) {
        if (leader.mask & present & ~returned & ~lanes) continue;
        if (leader.source == kWholeWarp && !is_whole_warp(first, count, lanes)) return false;
        note_meeting(first, count, leader.mask & present, !std::strcmp(leader.name, "__syncwarp"));
      }
      exchange(first, lanes);
      any = true;
    }
  }
  return any || arrive_at_named_barrier(first / kWarpSize);
}

// ---- Blocks ----

std::string waiting_apart(const Thread& a, const Thread& b) {
  return text("the threads of a block wait at different barriers.\n", waiting(&a - threads), "\n",
              waiting(&b - threads), "\nAll that have not returned must reach the same one, ",
              "through the same calls.");
}

// No thread can run. Lets them pass their barrier, and says whether they were all at the same one.
bool pass_barrier() {
  const std::span block(threads, thread_count);
  const auto lane = std::ranges::find(block, State::AtWarp, &Thread::state);
  if (lane != block.end()) {
    const unsigned i = lane - block.begin(), first = i / kWarpSize * kWarpSize;
    const unsigned absent =
        lane->mask & lanes_where(first, std::min(kWarpSize, thread_count - first), [&](auto& t) {
          return t.state != State::Done && !same_call(*lane, t);
        });
    fault = {"barrier", text(lane->source == kWholeWarp
                                 ? "a lane never arrives at an instruction that needs all 32.\n"
                                 : "a lane in the mask never arrives.\n",
                             waiting(i), "\n", waiting(first + std::countr_zero(absent)))};
    return false;
  }
  for (const State state : {State::AtNamedBarrier, State::InNamedBarrier}) {
    const auto stuck = std::ranges::find(block, state, &Thread::state);
    if (stuck == block.end()) continue;
    const unsigned arrived = named_barriers[stuck->named.number].arrived;
    fault = {"barrier", text(waiting(stuck - block.begin()), "\nOnly ", arrived,
                             " threads, in whole warps, ever arrive there.")};
    return false;
  }
  const auto leader = std::ranges::find(block, State::AtBarrier, &Thread::state);
  if (leader == block.end()) return false;
  votes = {};
  for (Thread& thread : block) {
    if (thread.state == State::Done) continue;
    const bool is_by_number = thread.site == kAnywhere || leader->site == kAnywhere;
    if (is_by_number ? thread.named != leader->named : thread.site != leader->site) {
      const FaultPlace place{"barrier", leader->path, thread.path};
      if (!passed_places.contains(place)) {
        if (!found_later({"barrier", waiting_apart(*leader, thread)})) return false;
        passed_places[place] = {};
      }
    } else if (!is_by_number && thread.path != leader->path && !repetition) {
      std::string& report = paths_to_a_barrier[{leader->path, thread.path}];
      if (report.empty()) report = waiting_apart(*leader, thread);
    }
    votes.threads += 1, votes.yes += thread.value;
  }
  is_at_grid_barrier = leader->named.number == kGridBarrier;
  for (Thread& thread : block) {
    if (thread.state != State::Done) thread.state = State::Ready;
  }
  note_barrier();
  return true;
}

void start_block(uint32_t number) {
  block_number = number, blockIdx = block_index(number), idle = 0;
  std::memset(dynamic_shared, 0, running->config.shared_bytes);
  named_barriers.clear();
  for (Thread& thread : std::span(threads, thread_count)) {
    thread.state = State::Ready, thread.watched = thread.room = false;
    thread.arrays.clear(), thread.copies.clear();
    thread.known = {},
    thread.released = thread.flushed = thread.spins = thread.checks = thread.turn = 0;
  }
}

enum class Outcome { Ended, Polls, AtGridBarrier };

// Each warp runs as far ahead as it may, before the next one starts.
Outcome run_block() {
  const auto nth = [](unsigned i, unsigned of) { return reversed ? of - 1 - i : i; };
  const unsigned warps = (thread_count + kWarpSize - 1) / kWarpSize;
  while (true) {
    for (unsigned w = 0; w < warps; ++w) {
      const unsigned first = nth(w, warps) * kWarpSize;
      const unsigned count = std::min(kWarpSize, thread_count - first);
      do {
        for (unsigned i = 0; i < count && !stopped(); ++i) {
          if (threads[first + nth(i, count)].state == State::Ready) resume(first + nth(i, count));
        }
        if (counting) count_turn();
      } while (!stopped() && meet(first, count));
      if (stopped()) return Outcome::Ended;
    }
    // After a long time only one thread goes on, to see whether its loop ends by itself.
    bool yielded = false;
    for (Thread& thread : std::span(threads, thread_count)) {
      if (thread.state != State::Yielded || (yielded && idle > kIdleForEver / 2)) continue;
      thread.state = State::Ready, yielded = true;
    }
    const bool has_work = std::exchange(has_woken, false) || yielded;
    if (!has_work || (yielded && vain_polls >= kSpinsInATurn)) {
      if (unwritten_read) fault = unwritten_read;
      if (!fault && yielded) return vain_polls = 0, Outcome::Polls;
      if (fault || !pass_barrier()) return Outcome::Ended;
      if (is_at_grid_barrier) return Outcome::AtGridBarrier;
    }
  }
}

}  // namespace
}  // namespace opwright
