// Runs the threads of one CUDA block on one CPU thread, each on a stack of its own.
//
// A warp runs as far as it can, to a barrier or to the end, before the next one starts. That is
// the most unfair schedule that a GPU may choose, so a missing barrier gives a wrong answer in
// one of the two orders.
#pragma once

#include <ucontext.h>  // on macOS, only with the _XOPEN_SOURCE that __init__.py defines

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace emulator {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 1 << 16;

enum class State { Ready, AtShuffle, AtBarrier, Done };

struct Fiber {
  ucontext_t context;
  State state;
  unsigned mask, source_lane;  // of the shuffle that it waits at
  uint64_t sent, received;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

inline std::vector<Fiber> fibers;
inline unsigned current;
inline ucontext_t scheduler;
inline std::function<void()> kernel;

[[noreturn]] inline void fail(const std::string& what) {
  throw std::runtime_error("CUDA emulator: " + what);
}

inline void wait(State state) {
  fibers[current].state = state;
  swapcontext(&fibers[current].context, &scheduler);
}

inline unsigned count(unsigned begin, unsigned end, State state) {
  return std::count_if(fibers.begin() + begin, fibers.begin() + end,
                       [=](const Fiber& fiber) { return fiber.state == state; });
}

template <typename Enter>
void run_warp(unsigned begin, unsigned end, bool reverse, Enter enter) {
  while (true) {
    for (unsigned i = begin; i < end; ++i) {
      current = reverse ? begin + end - 1 - i : i;
      if (fibers[current].state != State::Ready) continue;
      enter(current);
      swapcontext(&scheduler, &fibers[current].context);
    }
    const unsigned waiting = count(begin, end, State::AtShuffle);
    if (waiting == 0) return;
    for (unsigned i = begin; i < end; ++i) {
      if (fibers[i].state == State::AtShuffle && fibers[i].mask != 0xffffffff) {
        fail("a shuffle or __syncwarp with a partial mask is not supported");
      }
    }
    if (waiting != kWarpSize) fail("only part of a warp reached a shuffle or __syncwarp");
    for (unsigned i = begin; i < end; ++i) {
      fibers[i].received = fibers[begin + fibers[i].source_lane].sent;
      fibers[i].state = State::Ready;
    }
  }
}

// Runs `kernel` for each thread. `enter(thread)` is called whenever a thread gets the CPU.
template <typename Enter>
void run_block(unsigned threads, bool reverse, Enter enter) {
  if (fibers.size() < threads) fibers.resize(threads);
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack.get();
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = &scheduler;
    fiber.state = State::Ready;
    makecontext(
        &fiber.context,
        [] {
          kernel();
          fibers[current].state = State::Done;
        },
        0);
  }
  const unsigned warps = (threads + kWarpSize - 1) / kWarpSize;
  while (true) {
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned begin = (reverse ? warps - 1 - i : i) * kWarpSize;
      run_warp(begin, std::min(begin + kWarpSize, threads), reverse, enter);
    }
    if (count(0, threads, State::Done) == threads) return;
    if (count(0, threads, State::AtBarrier) != threads) {
      fail("only part of a block reached __syncthreads");
    }
    for (unsigned i = 0; i < threads; ++i) fibers[i].state = State::Ready;
  }
}

}  // namespace emulator
