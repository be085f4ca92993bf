// Faults that show only when a launch is run again, from the same memory, with something changed.
#pragma once

namespace opwright {
namespace {

// Says what goes otherwise than in the first run, if anything does.
std::string difference_with(const Garbage& garbage, uint64_t accesses) {
  restore(&Snapshot::before);
  if (const auto found = run_again(4 * accesses, garbage)) {
    if (found->detail.find(kDividesByZero) != size_t(-1)) return "";  // a GPU would go on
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
    if (!difference_with(kFirst, accesses).empty()) {  // as when it stores the time
      for (const auto& [place, number] : doubtful_places) {
        if (!fault) found_later(undefined[number].fault);
      }
      return;
    }
    const auto blame = [](Fault found, const std::string& change) {
      return found_later({found.kind, found.detail + ". With another value there, " + change});
    };
    bool has_culprit = false;
    std::vector<size_t> numbers(undefined.size());  // a race may explain an unwritten read
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::stable_partition(numbers,
                                  [](size_t i) { return undefined[i].fault.kind == "race"; });
    for (const size_t number : numbers) {
      suspect = number;
      const std::string own = difference_with(garbage, accesses);
      has_culprit |= !own.empty();
      if (!own.empty() && !blame(undefined[*suspect].fault, own)) return;
    }
    if (!has_culprit) blame(undefined[numbers[0]].fault, change);
    suspect.reset();
    if (stopped()) return;
  }
}

// Does each doubtful read go into a shuffle? See shuffled_reads.h.
void vary_doubtful_reads(uint64_t accesses) {
  const auto changes_a_shuffle = [&](const Garbage& garbage) {
    restore(&Snapshot::before);
    garbage_byte = garbage.bits, shuffles_are_the_same = false;
    run_again(tried_reads[0]->accesses);
    return !shuffles_are_the_same;
  };
  const auto changes_a_result = [&](const Garbage& garbage) {
    garbage_byte = garbage.bits;
    return !difference_with(kFirst, accesses).empty();
  };
  std::vector<const DoubtfulRead*> unshuffled;
  for (const auto& [key, read] : doubtful_reads) {
    tried_reads = {&read};
    if (std::ranges::none_of(kGarbage, changes_a_shuffle)) unshuffled.push_back(&read);
  }
  tried_reads = unshuffled;
  if (unshuffled.empty() || std::ranges::none_of(kGarbage, changes_a_result)) return;
  for (const DoubtfulRead* read : unshuffled) {
    tried_reads = {read};
    if (std::ranges::any_of(kGarbage, changes_a_result)) found_later(read->fault);
    if (stopped()) return;
  }
}

void repeat_if_in_doubt() {
  if (stopped() || python.far_end) return;
  decltype(trusted) lines;
  const Pointers pointers = find_pointers();
  auto to_check_uses = accesses_to_check_uses(pointers, lines);
  if (!passed_faults.empty()) to_check_uses = checked_accesses - first_access;
  if (undefined.empty() && doubtful_reads.empty() && !to_check_uses) return;
  const uint64_t before = checked_accesses;
  for (auto& [begin, snapshot] : snapshots) {
    snapshot.after.assign(reinterpret_cast<char*>(begin), snapshot.before.size());
  }
  if (!undefined.empty()) vary_undefined_values(before - first_access);
  suspect.reset();
  if (!stopped()) vary_doubtful_reads(before - first_access);
  tried_reads.clear();
  if (to_check_uses && !stopped()) move_tensors(pointers, *to_check_uses);
  if (!stopped() && passed_faults.empty()) trusted.merge(lines);
  restore(fault ? &Snapshot::before : &Snapshot::after);
  copies.clear();
  checked_accesses = before;
}

}  // namespace
}  // namespace opwright
