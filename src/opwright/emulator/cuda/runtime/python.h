// What the runtime and runtime.py tell each other.
#pragma once

namespace opwright {
namespace {

struct Counts;

// runtime.py has the same struct.
struct Link {
  bool reverse, far_end, count, has_gpus;
  uint64_t most_accesses, launches, accesses;
  // Tells Python of a fault or warning, and returns its message. It takes the GIL.
  const char* (*report)(const char* kind, const char* kernel, const char* detail);
  void (*counted)(const char* kernel, const Counts* counts);  // it takes the GIL too
  int (*has_gil)();
  void* (*release_gil)();
  void (*take_gil)(void*);
};

Link python;

}  // namespace
}  // namespace opwright
