// With --keep-going or a waiver, a launch goes on after most faults. Python then judges each.
#pragma once

namespace opwright {
namespace {

std::vector<Fault> passed_faults;
using FaultPlace = std::tuple<std::string_view, Trace, Trace>;  // with its kind
struct Passed {
  Fault first;
  uint64_t times = 1;
};
std::map<FaultPlace, Passed> passed_places;
bool passes_in_a_repetition;  // see moving.h

// For a fault of the running thread. This returns only if the launch goes on.
template <typename Describe>
[[gnu::cold, gnu::noinline]] void found(const FaultPlace& place, Describe describe) {
  const Busy busy;
  if (const auto known = passed_places.find(place); known != passed_places.end()) {
    known->second.times += !repetition || passes_in_a_repetition;
    return;
  }
  Fault fault{std::string(std::get<0>(place)), describe()};
  if (!python.goes_on || (repetition && !passes_in_a_repetition)) fail(std::move(fault));
  passed_places[place] = {fault};
  if (!repetition) passed_faults.push_back(std::move(fault));
}

// For a fault that shows when no thread is running. Says whether the launch goes on.
bool found_later(Fault found) {
  const bool goes_on = python.goes_on && !repetition;
  goes_on ? passed_faults.push_back(std::move(found)) : void(fault = std::move(found));
  return goes_on;
}

// Has the store that is about to happen undone, in each of its bytes that `is_outside`.
template <typename Test>
void hold_back(uintptr_t address, size_t bytes, Test is_outside) {
  for (uintptr_t at = address; at != address + bytes; ++at) {
    if (const Busy busy; !is_outside(at)) continue;
    if (held_count == std::size(held)) {
      stop();
      fail({"out_of_bounds", text(who(), " writes more bytes at once than can be held back")});
    }
    const auto byte = reinterpret_cast<volatile char*>(at);
    const char value = *byte;  // not while we are busy, since it may crash
    held[held_count++] = {byte, value};
  }
}

}  // namespace
}  // namespace opwright
