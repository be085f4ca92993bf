// Runs the blocks of a grid one after another, but sets one aside while it waits for others.
#pragma once

namespace opwright {
namespace {

constexpr size_t kMostBlocksAtOnce = 256, kMostThreadsAtOnce = 16384;
constexpr uint64_t kIdleWhileSetAside = 1 << 10;

// All that another block would overwrite.
struct WaitingBlock {
  uint32_t number = block_number, barrier = last_barrier;
  Thread* own_threads = threads;
  Clock met = warp_met;
  decltype(warp_knows) knows = warp_knows;
  decltype(named_barriers) named = std::exchange(named_barriers, {});
  std::vector<std::pair<Variable*, std::string>> shared;
  decltype(warp_rooms) rooms = std::exchange(warp_rooms, {});
  std::map<uintptr_t, Page> history;
  Outcome outcome;

  explicit WaitingBlock(Outcome outcome) : outcome(outcome) {
    for (auto& [begin, variable] : variables) {
      const bool is_own = variable.launch == launch_number && variable.block == block_number;
      const bool is_everyones = !variable.launch;  // dynamic, or declared outside the kernel
      if (variable.space != Space::Shared || !(is_own || is_everyones)) continue;
      shared.push_back({&variable, {reinterpret_cast<char*>(begin), variable.end - begin}});
      for (uintptr_t number = begin / kPageBytes; number * kPageBytes < variable.end; ++number) {
        const auto page = pages.find(number);
        if (page == pages.end() || page->second.block != block_number) continue;
        history[number] = std::exchange(page->second, {});
      }
    }
  }

  void resume() {
    block_number = number, last_barrier = barrier, threads = own_threads;
    warp_met = met, warp_knows = knows, named_barriers = std::move(named);
    blockIdx = block_index(number), warp_rooms = std::move(rooms);
    for (const auto& [variable, bytes] : shared) {
      bytes.copy(reinterpret_cast<char*>(variable->begin), bytes.size());
      variable->block = number;
    }
    for (auto& [number, page] : history) pages[number] = std::move(page);
  }
};

// Each block that is set aside keeps its threads, so the next needs others.
class ThreadSets {
 public:
  ~ThreadSets() {
    for (const auto& set : more_) {
      for (const Thread& thread : set) munmap(reinterpret_cast<void*>(thread.stack), kStackBytes);
    }
    threads = first_threads;
  }
  void take() {
    if (!unused_.empty()) return threads = unused_.back(), unused_.pop_back();
    threads = more_.emplace_back(thread_count).data();
    make_fibers();
  }
  void give_back() { unused_.push_back(threads); }

 private:
  std::vector<Thread*> unused_{first_threads};
  std::vector<std::vector<Thread>> more_;
};

// `waiting` cannot go on, and the first `started` of the `blocks` have had their chance.
Fault deadlock(const std::list<WaitingBlock>& waiting, uint64_t started, uint64_t blocks) {
  const WaitingBlock& block = waiting.back();
  const std::span own(block.own_threads, thread_count);
  const bool is_at_grid = block.outcome == Outcome::AtGridBarrier;
  const auto is_waiting = [=](const Thread& t) {
    return is_at_grid ? t.state == State::Ready
                      : t.spins >= kSpinsInATurn && t.state == State::Ready;
  };
  const auto found = std::ranges::find_if(own, is_waiting);
  const Thread& thread = found == own.end() ? own[0] : *found;
  const std::string what =
      text(who(block.number, &thread - own.data()), " waits for ever ",
           is_at_grid ? "at grid.sync()" : "for a value in memory to change", where(thread.path));
  if (started < blocks) {
    return {"barrier",
            text(what, "\nAll ", waiting.size(), " blocks that fit at once are waiting, so ",
                 "the rest of the ", blocks, " never start. Launch no more blocks than ",
                 "the GPU has room for, or let a block wait only for ones that have started.")};
  }
  return {"barrier", what + (is_at_grid ? "\nAnother block has returned without reaching it."
                                        : "\nEvery other thread has returned, or is waiting too.")};
}

void run_blocks() {
  forget_order(), polled.clear(), shared_windows.clear();
  static_shared_bytes = shuffled = 0;
  const uint64_t in_grid = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  const uint64_t blocks = python.far_end ? 1 : in_grid;
  const size_t room = std::min(kMostBlocksAtOnce, kMostThreadsAtOnce / thread_count);
  first_block = reversed || python.far_end ? in_grid - 1 : 0;
  ThreadSets sets;
  std::list<WaitingBlock> waiting;
  for (uint64_t started = 0; !stopped() && (started < blocks || !waiting.empty());) {
    const auto next = std::ranges::find(waiting, Outcome::Polls, &WaitingBlock::outcome);
    if (started < blocks && waiting.size() < room) {
      sets.take(), start_block(++started);
    } else if (next != waiting.end() && idle < kIdleForEver) {
      next->resume(), waiting.erase(next);
    } else if (next == waiting.end() && waiting.size() == blocks) {
      last_grid_barrier = ++now, idle = 0;
      for (WaitingBlock& block : waiting) block.outcome = Outcome::Polls;
      continue;
    } else {
      if (next != waiting.end()) waiting.splice(waiting.end(), waiting, next);
      fault = python.far_end ? Fault{"cut", ""} : deadlock(waiting, started, blocks);
      return;
    }
    if (const Outcome outcome = run_block(); outcome == Outcome::Ended) {
      sets.give_back(), idle = 0;
    } else {
      waiting.emplace_back(outcome),
          idle = outcome == Outcome::Polls ? idle + kIdleWhileSetAside : 0;
    }
  }
}

// Returns the fault of this run, if it has one. It is cut short some way after that many accesses.
std::optional<Fault> run_again(uint64_t accesses, const Garbage& garbage = kFirst) {
  forget_accesses();
  repetition = &garbage;
  ++launch_number, last_access = checked_accesses + accesses + 1000;
  run_blocks();
  repetition = nullptr;
  return std::exchange(fault, std::nullopt);
}

}  // namespace
}  // namespace opwright
