// The emulator's runtime: launches, and what the host code and runtime.py call.
//
// It is one translation unit, so that the checks are inlined. Read the parts in the order below.
#define OPWRIGHT_RUNTIME
#include "opwright/runtime.h"

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <sstream>
#include <unordered_map>
#include <vector>

// clang-format off
#include "python.h"
#include "threads.h"
#include "devices.h"
#include "streams.h"
#include "memory.h"
#include "ordering.h"
#include "undefined.h"
#include "counts.h"
#include "going_on.h"
#include "shuffled_reads.h"
#include "tiles.h"
#include "accesses.h"
#include "named_barriers.h"
#include "scheduler.h"
#include "blocks.h"
#include "signals.h"
#include "hooks.h"
#include "ptx.h"
#include "moving.h"
#include "repeating.h"
#include "libraries.h"
#include "bare.h"
// clang-format on

namespace opwright {

namespace {

std::mutex mutex;  // one launch at a time
std::map<const void*, size_t> opted_in;
std::vector<void (*)()> registrations;
std::string namespace_suffix;

std::string too_much_shared_memory(size_t static_bytes) {
  size_t dynamic_limit = 0;
  for (const auto [function, bytes] : opted_in) {
    if (!running->function || function == running->function) {
      dynamic_limit = std::max(dynamic_limit, bytes);
    }
  }
  const size_t dynamic = running->config.shared_bytes, total = static_bytes + dynamic;
  if (total <= kSharedBytes) return "";
  if (dynamic <= dynamic_limit && static_bytes <= kSharedBytes && total <= kOptInSharedBytes) {
    return "";
  }
  return text("a block needs ", total, " bytes of shared memory, but may have ", kSharedBytes,
              ". cudaFuncSetAttribute can allow dynamic shared memory of up to ",
              kOptInSharedBytes);
}

std::string refusal(const Config& config) {
  const dim3 grid = config.grid, block = config.block;
  const std::string sizes = text("the grid is ", triple(grid), " and the block ", triple(block));
  if (!(grid.x && grid.y && grid.z && block.x && block.y && block.z)) {
    return sizes + ", but no size may be 0. Return before the launch if there is nothing to do";
  }
  if (double(block.x) * block.y * block.z > kMaxThreads || block.z > 64) {
    return sizes + ", but a block may have at most 1024 threads, and 64 along z";
  }
  if (grid.x > INT32_MAX) return sizes + ". Was the number of blocks negative, after an overflow?";
  if (grid.y > 65535 || grid.z > 65535) return sizes + ", but a grid's y and z stop at 65535";
  return too_much_shared_memory(0);
}

void run_grid(const Launch& launch, std::string& counts) {
  if (const std::string reason = refusal(launch.config); !reason.empty()) {
    fault = {"launch", reason + where(launch.site)};
    return;
  }
  gridDim = launch.config.grid, blockDim = launch.config.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  make_fibers();
  choose_usable_memory(launch);

  first_access = checked_accesses;
  reversed = python.reverse;
  last_access = python.most_accesses ? checked_accesses + python.most_accesses : UINT64_MAX;
  const Signals signals;
  run_blocks();
  if (std::exchange(counting, false)) counts = take_counts();
  judge_what_waited();
  repeat_if_in_doubt();
  if (interruption) {
    fault = {"trap", text("interrupted in ", who(), interrupted_at ? where(*interrupted_at) : "")};
  }
}

// For each tensor that the launch used, an address in the last page that it touched.
std::string reach() {
  std::map<uintptr_t, uintptr_t> highest;
  for (const auto& [number, page] : pages) {
    uintptr_t& address = highest[page.region.begin];
    address = std::max({address, number * kPageBytes, page.region.begin});
  }
  std::string addresses;
  for (const auto [begin, address] : highest) addresses += text(address, " ");
  return addresses;
}

}  // namespace

void launch(const Launch& launch) {
  if (in_kernel()) trap("a launch from a kernel is not emulated", launch.site);
  std::unique_ptr<void, void (*)(void*)> gil(python.has_gil() ? python.release_gil() : nullptr,
                                             python.take_gil);
  std::unique_lock lock(mutex);
  running = &launch, kernel_name = launch.name, counting = python.count && !launch.is_library;
  std::string counts;
  run_grid(launch, counts);
  const std::string reached = python.far_end ? reach() : "";
  const bool is_cut = fault && fault->kind == "cut";
  if (is_cut) fault.reset();
  forget_accesses();
  undefined.clear(), snapshots.clear(), doubtful_reads.clear(), passed_places.clear();
  doubtful_bytes.clear(), doubtful_places.clear(), loads_tiles = false;
  if (call) call->has_waited = false;
  running = nullptr, ++launch_number, ++python.launches, python.accesses = checked_accesses;
  const char* name = kernel_name;
  const auto found = std::exchange(fault, std::nullopt);
  const auto passed = std::exchange(passed_faults, {});
  const auto warnings = std::exchange(differences, {});
  const auto paths = std::exchange(paths_to_a_barrier, {});
  const int signal = interruption;
  interruption = 0;
  lock.unlock();  // another thread may hold the GIL and wait for this lock
  gil.reset();

  std::fflush(stdout);
  const auto caller = [&] { return launch.is_library ? where_in_host_code() : where(launch.site); };
  if (launch.config.stream != current_stream()) {
    python.report(launch.is_library ? "library_stream" : "stream", name, caller().c_str());
  }
  const char* message = nullptr;  // of the first fault that is not excused
  const auto report = [&](auto tell, const std::string& kind, std::string detail) {
    if (launch.is_library) detail += "\nThe host has called it" + caller();
    if (!message) message = tell(kind.c_str(), name, detail.c_str());
  };
  for (const auto& [code, warning] : warnings) report(python.report, "differs", warning);
  for (const Fault& each : passed) report(python.report, each.kind, each.detail);
  for (const auto& [both, detail] : paths) {
    if (!found) report(python.report, "paths", detail);
  }
  if (!reached.empty()) python.report(is_cut ? "cut" : "reached", name, reached.c_str());
  if (!counts.empty() && !found && !message) python.counted(name, counts.c_str());
  if (found) report(python.report_ending, found->kind, found->detail);
  const std::runtime_error error(message ? message : "");
  if (signal) raise(signal);  // now for Python's handler
  if (message) throw error;
}

void opt_in_to_shared_memory(const void* function, size_t bytes) {
  const std::lock_guard lock(mutex);
  opted_in[function] = bytes;
}

bool declare_device_array(const volatile void* address, const volatile void* declared, size_t bytes,
                          const char* name) {
  std::memcpy(const_cast<void*>(address), const_cast<void*>(declared), bytes);
  const std::lock_guard lock(mutex);
  const auto begin = uintptr_t(address);
  const std::string what = text("`", name, "`, a __constant__ or __device__ variable");
  variables[begin] = {{begin, begin + bytes, Space::Global, what}};
  return true;
}

void* allocate(size_t bytes, bool for_both) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes + 256)) return nullptr;  // the rest is a gap
  Allocation made;
  made.begin = uintptr_t(memory), made.end = made.begin + bytes, made.name = "an allocation";
  made.owner = for_both ? kBoth : current_device();
  if (call && bytes) new_use({made.begin, made.end, {}, made.owner, made.name});
  const std::lock_guard lock(mutex);
  remember(std::move(made));
  return memory;
}

bool release(void* address) {
  const std::lock_guard lock(mutex);
  const auto is_it = [=](auto& known) {
    return !known.storage && known.begin == uintptr_t(address);
  };
  if (!std::erase_if(allocations, is_it)) return false;
  if (call) forget_uses(uintptr_t(address), uintptr_t(address) + 1);
  std::free(address);
  return true;
}

void saw_tensor(const void* tensor, bool on_cpu, const char* name) {
  const std::lock_guard lock(mutex);
  remember(**static_cast<const c10::TensorImpl* const*>(tensor), on_cpu,
           name);  // what a Tensor holds
}

void fetch_element(const volatile void* element, size_t bytes) {
  if (in_kernel()) return;
  const auto address = uintptr_t(element);
  const auto has_it = [=](auto& known) { return known.holds(address, bytes) && known.exists(); };
  if (std::unique_lock lock(mutex); std::ranges::none_of(allocations, has_it)) {
    lock.unlock();
    refuse("out_of_bounds", "a thrust::device_ptr points outside the GPU's memory");
  }
  if (!call) return;
  std::shift_right(call->fetched.begin(), call->fetched.end(), 1);
  call->fetched[0] = {address, bytes};
}

void forget_fetched_elements() {
  if (call) call->fetched = {};
}

// A library's TORCH_LIBRARY blocks run after it is loaded, since an error while loading would
// abort the process. They register under a private name, which operators.py then serves from.
bool defer_registration(void (*run)()) {
  registrations.push_back(run);
  return true;
}

const char* private_namespace(const char* name) {
  static std::string result;
  return (result = name + namespace_suffix).c_str();
}

#pragma GCC visibility push(default)
extern "C" {

void* opwright_link() {
  return &python;
}

void opwright_begin_call(bool on_cpu) {
  ++call_number, call = new Call;
  if (on_cpu) follow_operators();
}

// Returns null, or what the host code did wrong.
const char* opwright_end_call() {
  thread_local std::string fault;
  if (call->observer) at::removeCallback(call->observer);
  forget_uses(0, UINTPTR_MAX);
  fault = call->fault;
  delete std::exchange(call, nullptr);
  return fault.empty() ? nullptr : fault.c_str();
}

void opwright_saw_tensor(const c10::TensorImpl* tensor, bool on_cpu, const char* name) {
  saw_tensor(&tensor, on_cpu, name);
}

void opwright_give_to_both(const c10::TensorImpl* tensor) {
  if (Use* use = use_of(*tensor)) use->owner = kBoth;
}

// Returns null, or the error.
const char* opwright_register(const char* suffix) {
  static std::string error;
  namespace_suffix = suffix;
  try {
    for (const auto run : std::exchange(registrations, {})) run();
    return nullptr;
  } catch (const c10::Error& e) {
    return (error = e.what_without_backtrace()).c_str();
  } catch (const std::exception& e) {
    return (error = e.what()).c_str();
  }
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace opwright
