// Checks each access against the bounds, and against the earlier accesses to the same bytes.
#pragma once

namespace opwright {
namespace {

// The history of a few bytes. Two readers are enough, if they are as far apart as possible: one of
// them then differs from whichever thread writes next. Atomic operations count as readers.
struct Cell {
  Access write, readers[2];
};

// The cells for 512 bytes, made when the first is touched, and as coarse as the accesses allow.
constexpr uintptr_t kPageBytes = 512;
struct Page {
  Region region;  // the last one that was found here
  unsigned shift = 4;
  uint32_t block = 0;
  std::vector<Cell> cells;
};

std::unordered_map<uintptr_t, Page> pages;
std::pair<uintptr_t, Page*> recent_pages[1024];
Trace traces[1 << 16];  // a hash table, so that an Access can name its trace in two bytes
std::vector<uint16_t> used_traces;

// For moving.h. A tensor is known by its first address.
uintptr_t last_tensor[1 << 16];                                 // that each trace has used
std::map<std::pair<uint16_t, uintptr_t>, uint64_t> first_uses;  // when a trace first used a tensor

// Four findings must wait, because what comes next decides whether they are faults:
// 1. A write beside another thread's write is sound if it turns out to store the same value.
struct Rewrite {
  uintptr_t address;
  size_t bytes;
  char before[16];
  Access earlier, later;
};
std::vector<Rewrite> rewrites;
// 2. A read beside an atomic operation is sound if that line only peeks before one of its own.
std::map<uint16_t, Fault> reads_beside_atomics;
std::bitset<1 << 16> peeks;
// 3. A read of unwritten shared memory is a race if another thread writes before the next barrier.
std::optional<Fault> unwritten_read;
std::map<uint16_t, Fault> unwritten_reads;  // in its place, if the launch goes on
// 4. An index past its dimension gets a better report if the access also leaves its variable.
std::map<Trace, Fault> bad_indices;

inline uint16_t number_of(const Trace& trace) {
  const uint64_t mixed = trace[0] + 31 * trace[1] + 961 * trace[2] + 29791 * trace[3];
  for (uint16_t i = mixed * 0x9e3779b97f4a7c15 >> 48;; ++i) {
    if (traces[i][0] == trace[0] && traces[i][1] == trace[1] && traces[i][2] == trace[2] &&
        traces[i][3] == trace[3]) {
      return i;
    }
    if (used_traces.size() > std::size(traces) - 8) return i;  // full: a report's line may be off
    if (traces[i][0]) continue;
    const Busy busy;
    traces[i] = trace, used_traces.push_back(i);
    return i;
  }
}

const char* verb(Kind kind) {
  if (kind >= Kind::InFlight) return "asynchronously writes";
  return kind >= Kind::Write ? "writes" : kind == Kind::Atomic ? "atomically updates" : "reads";
}

std::string place_of(uintptr_t address) {
  const Region& region = *find_region(address, 1);
  if (region.is_variable()) return region.name;
  return text("byte ", address - region.begin, " of ", region.name);
}

const char* remedy_for(const Access& a, const Access& b) {
  if (a.block != b.block) {
    return "Blocks run in any order. Use an atomic operation, or a second launch.";
  }
  if (a.kind == Kind::InFlight && a.thread != b.thread) {
    return "That cp.async has not been waited for. If the other thread wants the new data, wait "
           "for the copy, and put __syncthreads() after that wait. If it wants the old, put "
           "__syncthreads() before the refill.";
  }
  if (a.kind == Kind::InFlight) {
    return "That cp.async has not been waited for. Commit it, and then wait for its group.";
  }
  if (a.kind == Kind::Landed) {
    return "A thread waits only for its own cp.async. Put __syncthreads() after the wait.";
  }
  if (b.kind == Kind::InFlight) {
    return "A cp.async can land as soon as it is issued. Put __syncthreads() between the last use "
           "of a stage and its refill, and again between the wait and the next use.";
  }
  if (a.kind == Kind::Atomic || b.kind == Kind::Atomic) {
    return "An atomic operation is safe only beside other atomic ones. Put __syncthreads() between "
           "the two.";
  }
  if (same_warp(a.thread, b.thread)) {
    return "Even the lanes of one warp do not run in step. Put __syncthreads() or __syncwarp() "
           "between the two, or use an atomic operation.";
  }
  return "Put __syncthreads() between the two, or use an atomic operation.";
}

Fault race(uintptr_t address, const Access& a, const Access& b) {
  const bool is_one = a.block == b.block && a.thread == b.thread;
  const auto draw = [=](const Access& one) {
    const size_t bytes = size_t{1} << pages[address / kPageBytes].shift;
    return drawn(*find_region(address, 1), address, bytes, one.block, one.thread, verb(one.kind));
  };
  return {"race",
          text(draw(a), draw(b), is_one ? "a thread and its copy use " : "two threads use ",
               place_of(address), ", and nothing orders them.\n", who(a.block, a.thread), " ",
               verb(a.kind), " it", where(traces[a.trace]), "\n", who(b.block, b.thread), " ",
               verb(b.kind), " it", where(traces[b.trace]), "\n", remedy_for(a, b))};
}

[[gnu::cold]] void found_race(uintptr_t address, const Access& a, const Access& b) {
  found({"race", traces[a.trace], traces[b.trace]}, [&] {
    // If a copy was never waited for, a read of it shows that better than the next write does.
    for (const auto& [place, number] : doubtful_places) {
      const bool is_of_this_copy =
          a.kind == Kind::InFlight && std::get<1>(place) == traces[a.trace];
      if (is_of_this_copy) return undefined[number].fault.detail + ".";
    }
    return race(address, a, b).detail;
  });
}

// One of the two only reads these bytes. See tiles.h.
[[gnu::cold]] void found_racing_read(uintptr_t address, size_t bytes, const Access& a,
                                     const Access& b) {
  const bool is_plain = (b.kind >= Kind::Write ? a : b).kind == Kind::Read;
  if (!loads_tiles || !is_plain || pages[address / kPageBytes].region.space != Space::Shared) {
    return found_race(address, a, b);
  }
  const FaultPlace place{"race", traces[a.trace], traces[b.trace]};
  doubt(address, bytes, b.kind >= Kind::Write, place, [&] { return race(address, a, b); });
}

// We are called before a store, so its value can be seen only later.
inline void check_stored_values() {
  end_bad_store();
  for (const Rewrite& r : rewrites) {
    if (std::memcmp(reinterpret_cast<void*>(r.address), r.before, r.bytes)) {
      found_race(r.address, r.earlier, r.later);
    }
  }
  rewrites.clear();
}

[[gnu::cold]] void note_rewrite(uintptr_t address, size_t bytes, Access earlier, Access later) {
  const Busy busy;
  rewrites.push_back({address, bytes, {}, earlier, later});
  std::memcpy(rewrites.back().before, reinterpret_cast<void*>(address), bytes);
}

[[gnu::cold]] void note_read_beside_atomic(uintptr_t address, const Access& a, const Access& b) {
  const Busy busy;
  const uint16_t read = (a.kind == Kind::Read ? a : b).trace;
  if (!peeks[read] && !reads_beside_atomics.contains(read)) {
    reads_beside_atomics[read] = race(address, a, b);
  }
}

[[gnu::cold]] void note_doubtful_read(uintptr_t address, const Access& read, const Access& write) {
  const Busy busy;
  const Trace& trace = traces[read.trace];
  const std::pair key{trace, write.thread - read.thread};
  if (repetition || doubtful_reads.contains(key)) return;
  doubtful_reads[key] = {
      read, trace, address, race(address, read, write), shuffled, checked_accesses - first_access};
}

[[gnu::cold]] void note_unwritten(uintptr_t address, size_t bytes, const Access& access) {
  const Busy busy;
  // Shared memory starts as zeros, so anything else was written by code that has no checks.
  if (unwritten_read || *reinterpret_cast<char*>(address)) return;
  const auto describe = [&] {
    return text(who(), " ", verb(access.kind), " ", place_of(address),
                ", which no thread of the block has written", where(traces[access.trace]),
                "\nOn a GPU, shared memory starts with whatever was left in it.");
  };
  if (loads_tiles && access.kind == Kind::Read) {
    const FaultPlace place{"uninitialized", traces[access.trace], {}};
    doubt(address, bytes, false, place, [&] { return Fault{"uninitialized", describe()}; });
  } else if (!python.goes_on) {
    unwritten_read = {"uninitialized", describe()};
  } else if (!unwritten_reads.contains(access.trace)) {
    unwritten_reads[access.trace] = {"uninitialized", describe()};
  }
}

inline void add_reader(Cell& cell, const Access& access) {
  auto& [a, b] = cell.readers;
  if (!a || synchronised(a)) {
    a = access;
  } else if (!b || synchronised(b) || a.block != block_number) {
    b = access;
  } else {
    const bool a_is_nearer =
        b.block != block_number || (same_warp(a.thread, current) && !same_warp(b.thread, current));
    (a_is_nearer ? a : b) = access;
  }
}

inline bool is_own(const Access& a, Kind kind) {
  return a.kind == kind && a.block == block_number && a.thread == current;
}

inline void check_read(Cell& cell, uintptr_t address, size_t bytes, const Access& access,
                       bool may_follow_peek) {
  if (unordered(cell.write)) found_racing_read(address, bytes, cell.write, access);
  const Kind rival = access.kind == Kind::Read ? Kind::Atomic : Kind::Read;
  for (const Access& other : cell.readers) {
    if (other.kind != rival || access.kind == Kind::Load) continue;
    if (may_follow_peek && is_own(other, Kind::Read)) peeks[other.trace] = true;
    if (!unordered(other)) continue;
    if (!may_be_shuffled(other)) {
      note_read_beside_atomic(address, other, access);
    } else if (!may_follow_peek) {
      note_doubtful_read(address, other, access);
    }
  }
  add_reader(cell, access);
}

inline void check_write(Cell& cell, uintptr_t address, size_t bytes, Access access) {
  if (cell.write.kind == Kind::InFlight)
    note_rewrite(address, bytes, std::exchange(cell.write, {}), access);
  const bool beside_write = unordered(cell.write);
  Access earlier = beside_write ? cell.write : Access{};
  // The thread whose atomic operation came last may reset the counter.
  const bool resets =
      is_own(cell.readers[0], Kind::Atomic) || is_own(cell.readers[1], Kind::Atomic);
  for (const Access& other : cell.readers) {
    if (!unordered(other) || (resets && other.kind == Kind::Atomic)) continue;
    if (may_be_shuffled(other)) {
      note_doubtful_read(address, other, access);
      continue;
    }
    if (!beside_write && cell.write.kind != Kind::Agreed) {
      found_racing_read(address, bytes, other, access);
      if (loads_tiles) continue;
    }
    if (!earlier) earlier = other;
  }
  if (earlier) {
    note_rewrite(address, bytes, earlier, access);
    if (beside_write) add_reader(cell, cell.write);  // a later, different value races with it too
    if (access.kind == Kind::Write) access.kind = Kind::Agreed;
  } else {
    cell.readers[0] = cell.readers[1] = {};
  }
  cell.write = access;
}

// atomicAdd_block and its kin are atomic only among the threads of one block.
void check_scope(const Cell& cell, uintptr_t address, const Access& access) {
  for (const Access& other : cell.readers) {
    if (other.kind != Kind::Atomic || other.block == block_number || !unordered(other)) continue;
    found({"race", traces[other.trace], traces[access.trace]}, [&] {
      return race(address, other, access).detail + " One whose name ends in _block is not enough.";
    });
  }
}

void check_owner(const Region& region, uintptr_t address, const Access& access) {
  if (Use* use = use_at(address)) use->kernel = kernel_name;
  if (region.owner < kHost || region.owner == current_device()) return;
  const std::string what = text(who(), " ", verb(access.kind), " ", region.name, " that is on ");
  if (region.owner == kHost) {
    fail({"wrong_device", text(what, "the CPU", where(traces[access.trace]),
                               "\nMove it to the GPU. If the launcher makes it, name the device, "
                               "as in at::zeros({n}, x.options()).")});
  }
  fail({"wrong_device", text(what, "cuda:", region.owner, ", but the kernel runs on cuda:",
                             current_device(), where(traces[access.trace]),
                             "\nCheck that all tensors are on one GPU, and make that the current "
                             "one with a device guard before the launch.")});
}

// A kernel may read between a view's elements, as a wide load does, but those bytes are not its
// own.
[[gnu::noinline]] void check_gaps(uintptr_t address, uintptr_t end, const Access& access) {
  const auto is_outside = [](uintptr_t at) {
    const auto has_it = [=](const Allocation& known) { return known.has_element_at(at); };
    return std::none_of(allocations.rbegin(), allocations.rend(), has_it);
  };
  size_t outside = 0;
  for (uintptr_t at = address; at != end; ++at) outside += is_outside(at);
  // An atomic operation on a narrow type takes a whole word, and leaves the rest as it is.
  if (outside == 0 || (access.kind == Kind::Atomic && outside < end - address)) return;
  found({"out_of_bounds", traces[access.trace], {}}, [&] {
    return text(who(), " writes ", place_of(address), ", which lies between that view's elements",
                where(traces[access.trace]),
                "\nUse the tensor's strides, or check that it is contiguous.");
  });
  hold_back(address, end - address, is_outside);
}

// Returns null for an access out of bounds after which the launch goes on.
[[gnu::noinline]] Page* find_page(uintptr_t address, size_t bytes, const Access& access) {
  const Busy busy;
  const uintptr_t number = address / kPageBytes;
  const auto [entry, is_new] = pages.try_emplace(number);
  Page& page = entry->second;
  if (is_new) idle = vain_polls = 0;
  recent_pages[number % std::size(recent_pages)] = {number, &page};
  if (page.region.holds(address, bytes)) return &page;

  const auto has_it = [=](auto& known) { return known.holds(address, bytes); };
  const Region* region = find_region(address, bytes);
  if (!region && std::ranges::any_of(allocations, has_it)) {  // its pointer may be from a table
    for (const auto& [other, seen] : pages) {
      follow_pointers(std::max(other * kPageBytes, seen.region.begin),
                      std::min((other + 1) * kPageBytes, seen.region.end));
    }
    region = find_region(address, bytes);
  }
  if (!region) {
    found({"out_of_bounds", traces[access.trace], {}}, [&] {
      return text(who(), " ", verb(access.kind), " ", bytes, " bytes ",
                  describe_stray(address, bytes, verb(access.kind)), where(traces[access.trace]));
    });
    return nullptr;
  }
  check_owner(*region, address, access);
  page.region = {region->begin, region->end, region->space, {}, region->owner, region->has_gaps};
  if (region->space == Space::Global) {
    take_snapshot(std::max(number * kPageBytes, region->begin),
                  std::min((number + 1) * kPageBytes, region->end));
  }
  return &page;
}

[[gnu::noinline]] void prepare_cells(Page& page, unsigned shift) {
  const Busy busy;
  if (page.region.space == Space::Shared && page.block != block_number) page.cells.clear();
  page.block = block_number;
  shift = std::min(shift, page.shift);
  if (page.cells.empty()) {
    page.cells.resize(kPageBytes >> shift);
  } else if (shift < page.shift) {
    std::vector<Cell> finer(kPageBytes >> shift);
    for (size_t i = 0; i < finer.size(); ++i) finer[i] = page.cells[i >> (page.shift - shift)];
    page.cells = std::move(finer);
  }
  page.shift = shift;
}

void check(uintptr_t address, size_t bytes, Kind kind, const Trace& trace,
           Update update = Update::Adds, Scope scope = Scope::Device) {
  if (kind >= Kind::Atomic) check_stored_values();
  ++self().checks;
  if (repetition && !doubtful_bytes.empty()) cover_doubtful_bytes(address, bytes, kind);
  const Access access{block_number, now, number_of(trace), uint16_t(current), kind};
  for (uintptr_t at = address, end = address + bytes; at != end;) {
    const auto [number, recent] = recent_pages[at / kPageBytes % std::size(recent_pages)];
    const bool known = recent && number == at / kPageBytes && recent->region.holds(at, end - at);
    Page* const found = known ? recent : find_page(at, end - at, access);
    if (!found) {
      const auto is_outside = [](uintptr_t byte) { return !find_region(byte, 1); };
      return hold_back(at, kind >= Kind::Atomic ? end - at : 0, is_outside);
    }
    Page& page = *found;
    if (page.region.space == Space::Unchecked) return;
    if (kind >= Kind::Atomic && page.region.has_gaps) check_gaps(at, end, access);
    if (repetition && !suspect) {  // a repetition, of which only the results matter
      const bool is_tried = !tried_reads.empty() && kind < Kind::Atomic && at == address;
      if (is_tried) cover_with_garbage(at, bytes, trace);
      at = std::min(end, (at / kPageBytes + 1) * kPageBytes);
      continue;
    }
    if (uintptr_t& last = last_tensor[access.trace]; last != page.region.begin) {
      const Busy busy;
      last = page.region.begin;
      first_uses.try_emplace({access.trace, last}, checked_accesses - first_access);
    }
    const unsigned shift = std::countr_zero(address | bytes);
    if (page.block != block_number || shift < page.shift) prepare_cells(page, shift);

    const size_t step = size_t{1} << page.shift;
    do {
      Cell& cell = page.cells[at % kPageBytes >> page.shift];
      if (kind >= Kind::Write) {
        check_write(cell, at, step, access);
      } else {
        if (!cell.write && kind == Kind::Atomic && update == Update::Replaces) {
          cell.write.kind = Kind::Initial;
        }
        // Only the first byte counts, since a copy of a struct also reads its padding.
        if (!cell.write && (at == address || loads_tiles) && page.region.space == Space::Shared) {
          note_unwritten(at, step, access);
        }
        if (scope == Scope::Block) check_scope(cell, at, access);
        check_read(cell, at, step, access, update == Update::Compares);
      }
      at += step;
    } while (at != end && at % kPageBytes);
  }
  if (counting) count_access(address, bytes, access, trace);
}

// Call this when all blocks have run.
void judge_what_waited() {
  for (const auto& [trace, bad_index] : bad_indices) {
    if (!fault || fault->kind != "out_of_bounds") found_later(bad_index);
  }
  for (const auto& [read, race] : reads_beside_atomics) {
    if (!fault && !peeks[read]) found_later(race);
  }
  for (const auto& [read, unwritten] : unwritten_reads) {
    const auto is_its_race = [&trace = traces[read]](const auto& passed) {
      return std::get<0>(passed.first) == "race" && std::get<1>(passed.first) == trace;
    };
    if (std::ranges::none_of(passed_places, is_its_race)) found_later(unwritten);
  }
}

void forget_accesses() {
  pages = decltype(pages)();
  std::ranges::fill(recent_pages, std::pair<uintptr_t, Page*>{});
  for (const uint16_t i : used_traces) traces[i] = {}, peeks[i] = false, last_tensor[i] = 0;
  used_traces.clear(), rewrites.clear(), reads_beside_atomics.clear(), unwritten_read.reset();
  first_uses.clear(), unwritten_reads.clear(), bad_indices.clear();
}

}  // namespace
}  // namespace opwright
