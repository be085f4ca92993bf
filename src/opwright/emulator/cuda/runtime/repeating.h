// Faults that show only when a launch is run again, from the same memory, with something changed.
#pragma once

namespace opwright {
namespace {

void run_blocks() {
  forget_order();
  static_shared_bytes = shuffled = 0;
  const uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  first_block = reversed || python.far_end ? blocks - 1 : 0;
  for (block_number = 1;; ++block_number) {
    run_block();
    if (stopped() || python.far_end || block_number == blocks) break;
  }
}

// Returns the fault of this run, if it has one. It is cut short some way after that many accesses.
std::optional<Fault> run_again(uint64_t accesses, const Garbage& garbage = kFirst) {
  forget_accesses();
  repetition = &garbage;
  ++launch_number, last_access = checked_accesses + accesses + 1000;
  run_blocks();
  return std::exchange(fault, std::nullopt);
}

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
    if (!difference_with(kFirst, accesses).empty()) return;  // as when it stores the time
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

// Does each doubtful read go into a shuffle? See shuffled_reads.h.
void vary_doubtful_reads(uint64_t accesses) {
  for (const auto& read : doubtful_reads) {
    tried_read = &read;
    const auto changes_a_shuffle = [&](const Garbage& garbage) {
      restore(&Snapshot::before);
      garbage_byte = garbage.bits, shuffles_are_the_same = false;
      run_again(read.second.accesses);
      return !shuffles_are_the_same;
    };
    const auto changes_a_result = [&](const Garbage& garbage) {
      garbage_byte = garbage.bits;
      return !difference_with(kFirst, accesses).empty();
    };
    if (std::ranges::any_of(kGarbage, changes_a_shuffle)) continue;
    if (std::ranges::any_of(kGarbage, changes_a_result)) fault = read.second.fault;
    if (stopped()) return;
  }
}

// Did a line reach its tensor through that tensor's pointer, or by overrunning another? We give the
// kernel copies of the tensors instead, and an overrun then misses them.
constexpr size_t kMostBytesMoved = 64 << 20;
std::vector<std::vector<char>> copies;
std::set<std::pair<Trace, size_t>> trusted;  // lines that passed, each with its tensor's argument

std::span<uintptr_t> argument_words() {
  return {static_cast<uintptr_t*>(const_cast<void*>(running->arguments)),
          running->argument_bytes / sizeof(uintptr_t)};
}

// The first word of the arguments that points into this tensor, if the tensor can be moved.
std::optional<size_t> word_for(const Region& region) {
  const auto words = argument_words();
  const auto found = std::ranges::find_if(words, [&](auto word) { return region.holds(word, 1); });
  // A kernel may be given a tensor's end too, and that can be the start of the next view.
  const bool is_ambiguous = std::ranges::any_of(words, [&](auto word) {
    const bool is_edge = word == region.begin || word == region.end;
    const bool is_near = word + kPageBytes > region.begin && word < region.end + kPageBytes;
    return (is_edge && std::ranges::count(words, word) > 1) || (is_near && !find_region(word, 1));
  });
  const bool is_large = region.end - region.begin > kMostBytesMoved;
  if (found == words.end() || is_ambiguous || is_large) return std::nullopt;
  return found - words.begin();
}

// How many accesses it takes to see each line use each tensor that it is not yet trusted with.
std::optional<uint64_t> accesses_to_check_uses(decltype(trusted)& lines) {
  std::optional<uint64_t> accesses;
  for (const auto& [use, when] : first_uses) {
    const auto [trace, begin] = use;
    const auto tensor = usable.find(begin);
    const auto word = tensor == usable.end() ? std::nullopt : word_for(tensor->second);
    const bool has_several = last_tensor[trace] != begin;
    if (!word || (trusted.contains({traces[trace], *word}) && !has_several)) continue;
    accesses = std::max(accesses.value_or(0), when);
    lines.insert({traces[trace], *word});
  }
  return accesses;
}

// A pointer between two views moves with the second, or with the first if `as_ends`.
std::optional<Fault> overrun_of_copies(uint64_t accesses, bool as_ends) {
  const auto words = argument_words();
  const std::vector given(words.begin(), words.end());
  const auto originals = usable;
  restore(&Snapshot::before);
  std::vector<Region> movable;
  for (const auto& [begin, region] : originals) {
    if (word_for(region)) movable.push_back(region);
  }
  for (Region& region : movable) {
    const uintptr_t begin = region.begin, bytes = region.end - begin;
    const auto room = uintptr_t(copies.emplace_back(bytes + 3 * kPageBytes).data());
    const uintptr_t shift = (room / kPageBytes + 2 - begin / kPageBytes) * kPageBytes;
    std::memcpy(reinterpret_cast<void*>(begin + shift), reinterpret_cast<void*>(begin), bytes);
    for (size_t i = 0; i < given.size(); ++i) {
      if (words[i] == given[i] && given[i] - begin < bytes + as_ends) words[i] += shift;
    }
    usable.erase(begin);
    region.begin += shift, region.end += shift, region.has_gaps = false;
    allow(region);
  }
  const auto found = run_again(accesses);
  std::ranges::copy(given, words.begin()), usable = originals;
  return found && found->kind == "out_of_bounds" ? found : std::nullopt;
}

void move_tensors(uint64_t accesses) {
  const auto found = overrun_of_copies(accesses, false);
  if (found && overrun_of_copies(accesses, true)) {
    fault = {found->kind, found->detail + "\nIn this call, that lands in another tensor."};
  }
}

void repeat_if_in_doubt() {
  if (stopped() || python.far_end) return;
  decltype(trusted) lines;
  const auto to_check_uses = accesses_to_check_uses(lines);
  if (undefined.empty() && doubtful_reads.empty() && !to_check_uses) return;
  const uint64_t before = checked_accesses;
  const bool was_counting = std::exchange(counting, false);
  for (auto& [begin, snapshot] : snapshots) {
    snapshot.after.assign(reinterpret_cast<char*>(begin), snapshot.before.size());
  }
  if (!undefined.empty()) vary_undefined_values(before - first_access);
  suspect.reset();
  if (!stopped()) vary_doubtful_reads(before - first_access);
  tried_read = nullptr;
  if (to_check_uses && !stopped()) move_tensors(*to_check_uses);
  if (!stopped()) trusted.merge(lines);
  restore(fault ? &Snapshot::before : &Snapshot::after);
  repetition = nullptr, copies.clear();
  counting = was_counting, checked_accesses = before;
}

}  // namespace
}  // namespace opwright
