// What the instructions in include/opwright/ptx need of the runtime.
#pragma once

namespace opwright {
namespace {

// A shared address has 32 bits. Each variable gets a window of them, with room for its margins.
constexpr unsigned kWindowBits = 20;

const Variable* shared_variable_near(uintptr_t address) {
  const Variable* variable = variable_near(address);
  return variable && variable->space == Space::Shared ? variable : nullptr;
}

[[noreturn]] void fail_at(const Trace& trace, const char* kind, const std::string& what,
                          const char* remedy) {
  fail({kind, text(who(), " ", what, where(trace), "\n", remedy)});
}

}  // namespace

bool is_shared(const void* pointer) {
  return shared_variable_near(uintptr_t(pointer));
}

uint32_t to_shared(const void* pointer) {
  const Busy busy;
  const Variable* variable = shared_variable_near(uintptr_t(pointer));
  if (!variable) return 0;
  const size_t i = std::ranges::find(shared_windows, variable->begin) - shared_windows.begin();
  if (i == shared_windows.size()) shared_windows.push_back(variable->begin);
  return ((i + 1) << kWindowBits) + kSharedMargin + (uintptr_t(pointer) - variable->begin);
}

char* from_shared(uint64_t address) {
  if (is_shared(reinterpret_cast<char*>(address))) return reinterpret_cast<char*>(address);
  const size_t i = (uint32_t(address) >> kWindowBits) - size_t{1};
  if (i < shared_windows.size() && address >> 32 == 0) {
    return reinterpret_cast<char*>(shared_windows[i]) + address % (1 << kWindowBits) -
           kSharedMargin;
  }
  stop();
  fail_at(caller(), "out_of_bounds", "uses a shared address that leads to no shared memory",
          "Make it from a pointer into shared memory, with __cvta_generic_to_shared.");
}

char* from_global(uint64_t address) {
  if (!is_shared(reinterpret_cast<char*>(address))) return reinterpret_cast<char*>(address);
  stop();
  fail_at(caller(), "out_of_bounds", "uses a pointer into shared memory as a global address",
          "Check the order of the operands.");
}

void expect_alignment(const void* pointer, size_t alignment, const char* what) {
  if (uintptr_t(pointer) % alignment)
    found_misaligned(uintptr_t(pointer), alignment, what, caller());
}

void expect_leading_dimension(size_t bytes) {
  if (bytes % 16 == 0) return;
  const Trace trace = caller();
  found({"misaligned", trace, {}}, [&] {
    return text(
        who(), " gives wmma a leading dimension of ", bytes, " bytes", where(trace),
        "\nIt must be a multiple of 16 bytes: 8 halves, or 4 floats. Pad the rows by that.");
  });
}

void read_tile(void* to, const void* from, size_t bytes) {
  loads_tiles = true;
  plain(from, bytes, Kind::Read), std::memcpy(to, from, bytes);
}

void write_tile(void* to, const void* from, size_t bytes) {
  plain(to, bytes, Kind::Write), std::memcpy(to, from, bytes);
}

void copy_async(void* to, const void* from, size_t bytes, size_t source_bytes) {
  Copy copy{uintptr_t(to), bytes, self().groups, from, source_bytes, {}, caller()};
  char* const data = copy.data.data();
  if ((bytes != 4 && bytes != 8 && bytes != 16) || source_bytes > bytes || !is_shared(to)) {
    stop();
    fail_at(caller(), "out_of_bounds",
            text("asks cp.async for ", source_bytes, " bytes, to fill ", bytes, " bytes of ",
                 is_shared(to) ? "shared" : "other", " memory"),
            "It fills 4, 8 or 16 bytes of shared memory, and reads at most that many.");
  }
  for (const void* end : {const_cast<const void*>(to), source_bytes ? from : nullptr}) {
    if (uintptr_t(end) % bytes) found_misaligned(uintptr_t(end), bytes, "cp.async", caller());
  }
  loads_tiles = true;
  if (source_bytes) plain(from, source_bytes, Kind::Read), std::memcpy(data, from, source_bytes);
  plain(to, bytes, Kind::InFlight), std::memcpy(to, data, bytes);
  const Busy busy;
  self().copies.push_back(copy);
}

void commit_copies() {
  ++self().groups;
}

// A copy may read and write at any time from when it was issued until now.
void wait_for_copies(size_t groups_left) {
  check_stored_values();
  const Busy busy;
  std::erase_if(self().copies, [&](const Copy& copy) {
    if (copy.group + groups_left >= self().groups) return false;
    if (copy.source_bytes && std::memcmp(copy.source, copy.data.data(), copy.source_bytes)) {
      found({"race", copy.trace, {}}, [&] {
        return text("the source of a cp.async of ", who(), " is overwritten before the wait",
                    where(copy.trace), "\nThe copy may read it at any time until then.");
      });
    }
    Page& page = pages[copy.address / kPageBytes];
    for (size_t i = 0; i < copy.bytes && page.block == block_number; i += size_t{1} << page.shift) {
      Access& write = page.cells[(copy.address + i) % kPageBytes >> page.shift].write;
      if (write.kind != Kind::InFlight) continue;
      write.kind = Kind::Landed, write.thread = current, write.time = now;
    }
    return true;
  });
}

void* warp_room() {
  const Busy busy;
  std::vector<double>& room = warp_rooms[current / kWarpSize][self().room ^= 1];
  room.resize(kWarpRoomBytes / sizeof(double));
  return room.data();
}

const Exchange& warp_instruction(const char* name, uint64_t value, bool orders_memory) {
  Thread& thread = self();
  thread.path = caller(), checked_accesses += 16;  // it is about that much work
  if (orders_memory) thread.flushed = ++now;
  wait_for_lanes(State::AtWarp, name, ~0u, value, kWholeWarp, {});
  return thread.exchange;
}

void expect_same_in_warp(const Exchange& exchange, const char* what) {
  if (std::ranges::count(exchange.values, exchange.values[0]) == kWarpSize) return;
  stop();
  fail_at(caller(), "barrier",
          text("is in a warp whose lanes give wmma different values for ", what),
          "All 32 lanes work on one tile. Compute its place from the warp's number.");
}

void named_barrier(unsigned number, unsigned count, bool waits) {
  const Trace trace = self().path = caller();
  if (number >= 16 || count % kWarpSize || count >= thread_count + kWarpSize || !(count || waits)) {
    stop();
    fail_at(trace, "barrier", text("uses the barrier ", number, " for ", count, " threads"),
            "The barriers are 0 to 15, and each is for some whole warps of the block.");
  }
  if (number == 0 && waits && count >= thread_count) count = 0;  // as __syncthreads() is
  self().named = {number, count, waits}, self().site = kAnywhere, self().value = 0;
  wait(count ? State::AtNamedBarrier : State::AtBarrier);
}

bool is_cooperative() {
  return running->config.is_cooperative;
}

void grid_barrier(Site site) {
  if (!is_cooperative()) {
    stop();
    fail_at(caller(), "launch", "calls grid.sync(), but the launch is not cooperative",
            "Launch the kernel with cudaLaunchCooperativeKernel.");
  }
  self().site = site, self().path = caller(), self().named = {kGridBarrier}, self().value = 0;
  wait(State::AtBarrier);
}

}  // namespace opwright
