// What the runtime and runtime.py tell each other.
#pragma once

namespace opwright {
namespace {

// runtime.py has the same struct.
struct Link {
  bool reverse, far_end, count, has_gpus, goes_on;
  uint64_t most_accesses, launches, accesses;
  // These tell Python of a fault or warning, and return the message to throw, if any. They take the
  // GIL. The second is for a fault that has ended its launch, and the third always has a message.
  using Report = const char*(const char* kind, const char* kernel, const char* detail);
  Report *report, *report_ending, *report_fatal;
  void (*counted)(const char* kernel, const char* counts);  // it takes the GIL too
  int (*has_gil)();
  void* (*release_gil)();
  void (*take_gil)(void*);
};

Link python;

}  // namespace
}  // namespace opwright
