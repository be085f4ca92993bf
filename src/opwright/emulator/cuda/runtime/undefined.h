// Finds out whether a result depends on an undefined value: a local variable that was never set, or
// a shuffle's value from a lane that takes no part. Only such a use of it is a fault.
//
// The launch first runs with small numbers for these values. If it had any, it runs again from the
// same memory with other values, and must then store the same results.
#pragma once

namespace opwright {
namespace {

// For each run, the bits of an undefined value. As floats they are 0, huge, hugely negative and
// NaN. An integer is 1 in the first run, since a CPU cannot divide by 0. It then gets a small value
// before any large one, since it may be the number of turns of a loop.
struct Garbage {
  uint64_t bits, integer;
};
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr Garbage kFirst = {0, 1};
constexpr Garbage kGarbage[] = {{0x77 * kEachByte, 0x77},
                                {0, 0},
                                {0xf6 * kEachByte, 0xf6 * kEachByte},
                                {0xff * kEachByte, 0x77 * kEachByte}};

struct Undefined {
  const char* name;
  Site site;
  Fault fault;  // if it reaches a result
};

std::vector<Undefined> undefined;  // the places that such a value has come from in this launch
const Garbage* repetition;         // null in the first run
std::optional<size_t> suspect;     // if set, only this place gets the garbage

template <typename Describe>
Garbage undefined_value(const char* name, Site site, Describe describe) {
  const auto is_it = [&](auto& known) { return known.name == name && known.site == site; };
  const size_t i = std::ranges::find_if(undefined, is_it) - undefined.begin();
  if (i == undefined.size()) {
    const Busy busy;
    undefined.push_back({name, site, describe()});
  }
  return repetition && suspect.value_or(i) == i ? *repetition : kFirst;
}

// The global memory that the launch has touched, in pieces, before it and after its first run.
struct Snapshot {
  std::string before, after;
};
std::map<uintptr_t, Snapshot> snapshots;

void take_snapshot(uintptr_t begin, uintptr_t end) {
  if (Snapshot& snapshot = snapshots[begin]; snapshot.before.size() < end - begin) {
    const size_t known = snapshot.before.size();
    snapshot.before.append(reinterpret_cast<char*>(begin) + known, end - begin - known);
    if (repetition) snapshot.after.append(snapshot.before, known);
  }
}

void restore(std::string Snapshot::* version) {
  for (const auto& [begin, snapshot] : snapshots) {
    const std::string& bytes = snapshot.*version;
    char* memory = reinterpret_cast<char*>(begin);
    // A constant may not be written, even with the value that it has.
    if (bytes.compare(0, bytes.size(), memory, bytes.size())) bytes.copy(memory, bytes.size());
  }
}

// The first address that holds something else than after the first run, or 0.
uintptr_t first_difference() {
  for (const auto& [begin, snapshot] : snapshots) {
    const char* memory = reinterpret_cast<char*>(begin);
    const auto [expected, found] =
        std::mismatch(snapshot.after.begin(), snapshot.after.end(), memory);
    if (expected != snapshot.after.end()) return uintptr_t(found);
  }
  return 0;
}

}  // namespace

uint64_t unset_bits(const char* name, const char* file, int line, bool is_integer) {
  if (!in_kernel()) return 0;
  const Site site(file, line, 0);
  const Garbage garbage = undefined_value(name, site, [&] {
    return Fault{"uninitialized",
                 text(who(), " reads the variable `", name, "` before it is set", where(site),
                      "\nOn a GPU it starts with whatever was left in its register")};
  });
  return is_integer ? garbage.integer : garbage.bits;
}

const char* unless_repeated(const char* format) {
  return in_kernel() && repetition ? "" : format;
}

}  // namespace opwright
