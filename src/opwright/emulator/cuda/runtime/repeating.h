// Two faults that show only when a launch is run again, from the same memory, with something
// changed.
#pragma once

namespace opwright {
namespace {

void run_blocks() {
  forget_order();
  static_shared_bytes = 0;
  const uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  first_block = reversed || python.far_end ? blocks - 1 : 0;
  for (block_number = 1;; ++block_number) {
    run_block();
    if (stopped() || python.far_end || block_number == blocks) break;
  }
}

// Returns the fault of this run, if it has one. The first run made that many `accesses`.
std::optional<Fault> run_again(uint64_t accesses) {
  forget_accesses();
  ++launch_number, last_access = checked_accesses + 4 * accesses + 1000;
  run_blocks();
  return std::exchange(fault, std::nullopt);
}

// Says what goes otherwise than in the first run, if anything does.
std::string difference_with(const Garbage& garbage, uint64_t accesses) {
  restore(&Snapshot::before);
  repetition = &garbage;
  if (const auto found = run_again(accesses)) {
    return found->kind == "cut" ? "a loop runs far longer" : found->detail;
  }
  const uintptr_t address = first_difference();
  if (!address) return "";
  const Page& page = pages[address / kPageBytes];
  const Cell cell = page.cells.empty() ? Cell{} : page.cells[address % kPageBytes >> page.shift];
  const Access& store = cell.write.kind >= Kind::Write ? cell.write : cell.readers[0];
  return text(place_of(address), " gets another result", store ? where(traces[store.trace]) : "");
}

// Does a result depend on an undefined value? See undefined.h.
void vary_undefined_values(uint64_t accesses) {
  for (const Garbage& garbage : kGarbage) {
    std::string change = difference_with(garbage, accesses);
    if (change.empty() || interruption) continue;
    if (!difference_with(kZeros, accesses).empty()) return;  // as when it stores the time
    size_t culprit = 0;
    for (suspect = 0; *suspect < undefined.size(); ++*suspect) {
      if (const std::string own = difference_with(garbage, accesses); !own.empty()) {
        change = own, culprit = *suspect;
        break;
      }
    }
    fault = undefined[culprit].fault;
    fault->detail += ". With another value there, " + change;
    return;
  }
}

constexpr size_t kMostBytesMoved = 64 << 20;
std::vector<std::vector<char>> copies;

// One line has used several tensors. Did it choose among their pointers, or overrun one of them
// into the next? We give the kernel copies instead, and an overrun then misses them.
void move_tensors(uint64_t accesses) {
  const std::span words(static_cast<uintptr_t*>(const_cast<void*>(running->arguments)),
                        running->argument_bytes / sizeof(uintptr_t));
  const std::vector given(words.begin(), words.end());
  restore(&Snapshot::before);
  for (const uintptr_t begin : used_by_one_line) {
    const auto found = usable.find(begin);
    if (found == usable.end() || found->second.end - begin > kMostBytesMoved) continue;
    Region region = found->second;
    const auto points_into = [&](uintptr_t word) { return region.holds(word, 1); };
    // The end of one view can be the start of the next, and a kernel may be given both.
    if (!std::ranges::any_of(given, points_into) || std::ranges::count(given, begin) > 1) continue;
    const auto room = uintptr_t(copies.emplace_back(region.end - begin + 3 * kPageBytes).data());
    const uintptr_t shift = (room / kPageBytes + 2 - begin / kPageBytes) * kPageBytes;
    std::memcpy(reinterpret_cast<void*>(begin + shift), reinterpret_cast<void*>(begin),
                region.end - begin);
    for (size_t i = 0; i < given.size(); ++i) words[i] += points_into(given[i]) ? shift : 0;
    usable.erase(found);
    region.begin += shift, region.end += shift, region.has_gaps = false;
    allow(region);
  }
  repetition = &kZeros, suspect.reset();
  const auto found = copies.empty() ? std::nullopt : run_again(accesses);
  if (found && found->kind == "out_of_bounds") {
    fault = {found->kind, found->detail + "\nIn this call, that lands in another tensor."};
  }
}

void repeat_if_in_doubt(uint64_t accesses) {
  if (stopped() || python.far_end || (undefined.empty() && used_by_one_line.empty())) return;
  const uint64_t before = checked_accesses;
  const bool was_counting = std::exchange(counting, false);
  for (auto& [begin, snapshot] : snapshots) {
    snapshot.after.assign(reinterpret_cast<char*>(begin), snapshot.before.size());
  }
  if (!undefined.empty()) vary_undefined_values(accesses);
  if (!used_by_one_line.empty() && !stopped()) move_tensors(accesses);
  restore(fault ? &Snapshot::before : &Snapshot::after);
  repetition = nullptr, suspect.reset(), copies.clear();
  counting = was_counting, checked_accesses = before;
}

}  // namespace
}  // namespace opwright
