// Did a line reach its tensor through that tensor's pointer, or by overrunning another? We run the
// launch again with copies of the tensors, and an overrun then misses them.
#pragma once

namespace opwright {
namespace {

// A word that may point into a tensor. It is an argument, or the kernel has read it from a table.
struct Pointer {
  uintptr_t* word;
  uintptr_t value;
};
struct Pointers {
  std::vector<Pointer> all;             // the arguments come first
  std::map<uintptr_t, size_t> movable;  // for each tensor that can be moved, its first pointer
};

std::set<std::pair<Trace, size_t>> trusted;  // lines that passed, each with its tensor's argument
std::vector<std::unique_ptr<void, void (*)(void*)>> copies;

// The tensor that has a byte at this address, or else null.
const Region* tensor_at(uintptr_t address) {
  const auto next = usable.upper_bound(address);
  if (next == usable.begin()) return nullptr;
  const Region& region = std::prev(next)->second;
  const bool is_tensor = region.space == Space::Global && !region.is_variable();
  return is_tensor && region.holds(address, 1) ? &region : nullptr;
}

Pointers find_pointers() {
  Pointers found;
  if (usable.empty()) return found;
  const uintptr_t low = usable.begin()->first - kPageBytes;
  const uintptr_t high = usable.rbegin()->second.end + kPageBytes;
  const auto arguments = static_cast<uintptr_t*>(const_cast<void*>(running->arguments));
  for (uintptr_t& word : std::span(arguments, running->argument_bytes / 8)) {
    found.all.push_back({&word, word});
  }
  for (const auto& [number, page] : pages) {
    if (page.cells.empty() || page.region.space != Space::Global) continue;
    for (uintptr_t at = 0; at < kPageBytes; at += 8) {
      const Cell& cell = page.cells[at >> page.shift];
      if (cell.write || !cell.readers[0]) continue;
      const auto word = reinterpret_cast<uintptr_t*>(number * kPageBytes + at);
      if (low <= *word && *word <= high) found.all.push_back({word, *word});
    }
  }

  // A pointer just outside a tensor may belong to it, and one between two views to either.
  std::set<uintptr_t> ambiguous, between_views;
  for (size_t i = 0; i < found.all.size(); ++i) {
    const uintptr_t value = found.all[i].value;
    const Region *tensor = tensor_at(value), *before = tensor_at(value - 1);
    if (tensor) found.movable.try_emplace(tensor->begin, i);
    if (tensor && before && before != tensor && !between_views.insert(value).second) {
      ambiguous.insert({tensor->begin, before->begin});
    }
    if (tensor || value < low || value > high) continue;
    for (const auto& [begin, region] : usable) {
      if (value + kPageBytes > begin && value < region.end + kPageBytes) ambiguous.insert(begin);
    }
  }
  for (const uintptr_t begin : ambiguous) found.movable.erase(begin);
  return found;
}

// How many accesses it takes to see each line use each tensor that it is not yet trusted with.
std::optional<uint64_t> accesses_to_check_uses(const Pointers& pointers, decltype(trusted)& lines) {
  std::optional<uint64_t> accesses;
  for (const auto& [use, when] : first_uses) {
    const auto [trace, begin] = use;
    const auto tensor = pointers.movable.find(begin);
    if (tensor == pointers.movable.end()) continue;
    const bool has_several = last_tensor[trace] != begin;
    if (trusted.contains({traces[trace], tensor->second}) && !has_several) continue;
    accesses = std::max(accesses.value_or(0), when);
    if (tensor->second < running->argument_bytes / 8) lines.insert({traces[trace], tensor->second});
  }
  return accesses;
}

// A pointer between two views moves with the second, or with the first if `as_ends`.
auto overruns_of_copies(const Pointers& pointers, uint64_t accesses, bool as_ends) {
  std::map<uintptr_t, uintptr_t> shifts;
  for (const auto& [begin, pointer] : pointers.movable) {
    // Only what the launch has touched is copied, so the rest of a huge room takes no memory.
    const size_t bytes = usable[begin].end - begin + 3 * kPageBytes;
    const auto room = uintptr_t(copies.emplace_back(std::calloc(bytes, 1), std::free).get());
    if (room) shifts[begin] = (room / kPageBytes + 2 - begin / kPageBytes) * kPageBytes;
  }
  const auto shift_at = [&](uintptr_t address) {
    const Region* tensor = tensor_at(address);
    return tensor && shifts.contains(tensor->begin) ? shifts[tensor->begin] : 0;
  };
  restore(&Snapshot::before);
  for (const auto [word, value] : pointers.all) {
    const uintptr_t as_end = as_ends ? shift_at(value - 1) : 0;
    if (const uintptr_t shift = as_end ? as_end : shift_at(value)) *word = value + shift;
  }
  for (const auto& [begin, snapshot] : snapshots) {
    if (const uintptr_t shift = shift_at(begin)) {
      const auto from = reinterpret_cast<char*>(begin);
      std::memcpy(from + shift, from, snapshot.before.size());
    }
  }
  const auto originals = usable;
  for (const auto [begin, shift] : shifts) {
    Region copy = usable.extract(begin).mapped();
    copy.begin += shift, copy.end += shift, copy.has_gaps = false;
    allow(copy);
  }

  // If the launch goes on after faults, this run counts them all afresh.
  auto overruns = std::exchange(passed_places, {});
  for (const auto& [place, passed] : overruns) {
    if (std::get<0>(place) != "out_of_bounds") passed_places[place] = passed;
  }
  passes_in_a_repetition = true;
  if (const auto last = run_again(accesses)) passed_places[{}] = {*last};
  passes_in_a_repetition = false;
  std::swap(overruns, passed_places), usable = originals;
  for (const auto [word, value] : pointers.all) {
    if (*word != value) *word = value;
  }
  std::erase_if(overruns, [](const auto& each) {
    const auto before = passed_places.find(each.first);
    const bool is_known =
        before != passed_places.end() && each.second.times <= before->second.times;
    return is_known || each.second.first.kind != "out_of_bounds";
  });
  return overruns;
}

void move_tensors(const Pointers& pointers, uint64_t accesses) {
  const auto overruns = overruns_of_copies(pointers, accesses, false);
  const auto also = overruns.empty() ? overruns : overruns_of_copies(pointers, accesses, true);
  for (const auto& [place, passed] : overruns) {
    if (!also.contains(place)) continue;
    Fault overrun = passed.first;
    overrun.detail += "\nIn this call, that lands in another tensor.";
    const bool only_reads = overrun.detail.find(") reads ") != size_t(-1);
    only_reads ? void(found_later(overrun)) : void(fault = overrun);  // which undoes the launch
  }
}

}  // namespace
}  // namespace opwright
