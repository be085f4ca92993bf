// The launch that is running: its threads, how they take turns, and how a fault ends it.
//
// One block runs at a time. Each thread of a block is a fiber, which is a stack of its own on the
// caller's CPU thread. It runs until it must wait for others, and then returns to the scheduler.
#pragma once

[[gnu::visibility("default")]] uint3 threadIdx, blockIdx;
[[gnu::visibility("default")]] dim3 blockDim, gridDim;

namespace opwright {
namespace {

constexpr size_t kStackBytes = 1 << 20;

enum class State {
  Ready,
  Yielded,
  AtWarp,
  AtActiveMask,
  AtBarrier,
  AtNamedBarrier,
  InNamedBarrier,
  Done
};

// What atomic operations have handed on: the releases up to a time, at some addresses. See
// ordering.h.
struct Received {
  uint32_t time;
  uint64_t addresses;  // one bit for each, which several may share
  void add(const Received& more) { time = std::max(time, more.time), addresses |= more.addresses; }
};

// The latest fences that a thread did, and what it received, itself or from those that it waited
// for.
struct Known {
  uint32_t block_fence, device_fence;
  Received received;
  void add(const Known& more) {
    block_fence = std::max(block_fence, more.block_fence);
    device_fence = std::max(device_fence, more.device_fence);
    received.add(more.received);
  }
};

// The addresses of an instruction and of the calls that led to it, back to the kernel.
using Trace = std::array<uintptr_t, 4>;

struct ArrayOnStack {
  uintptr_t begin, end;
  const char* name;
};

// One of cp.async's that its thread has not yet waited for.
struct Copy {
  uintptr_t address;
  size_t bytes, group;
  const void* source;
  size_t source_bytes;
  std::array<char, 16> data;
  Trace trace;
};

struct BarrierName {
  unsigned number, count;
  bool waits = true;
  bool operator==(const BarrierName&) const = default;
};
constexpr unsigned kGridBarrier = 16;
constexpr Site kAnywhere("", 0, 0);  // PTX lets threads meet at different barriers of one number
constexpr int kWholeWarp = -2;       // as a `source`: the instruction needs all 32 lanes

struct Thread {
  jmp_buf start, resume;
  uintptr_t stack, kernel_frame;
  State state;
  uint3 index;
  bool watched;  // it has entered the kernel, and so has copied its arguments
  unsigned spins;
  std::vector<ArrayOnStack> arrays;  // those that are in scope
  std::vector<Copy> copies;
  size_t groups;    // of copies, that it has committed
  uint32_t checks;  // of its accesses, so far
  uint64_t turn;    // a hash of the loops that it is in, and of their turns. See counts.h
  bool room;        // which of its warp's two it used last

  // What it waits at, and what it gets there.
  Site site;
  Trace path;
  const char* name;
  unsigned mask;
  int source;
  uint64_t value;
  Exchange exchange;
  BarrierName named;

  // See ordering.h.
  Known known;
  uint32_t released, release, flushed, met[kWarpSize];
};

struct Fault {
  std::string kind, detail;
};

Thread first_threads[kMaxThreads];
Thread* threads = first_threads;  // those of the running block
jmp_buf scheduler;
const Launch* running;
const char* kernel_name;
uintptr_t kernel_address;  // of some code in it
unsigned thread_count, current;
uint32_t block_number;  // counts from 1 in the order of running, so 0 can mean none
uint64_t first_block;
bool reversed;
uintptr_t watched_stack;  // that of the running thread while it is in the kernel, and otherwise 0
std::optional<Fault> fault;
uint64_t checked_accesses;  // so far, as a measure of work that no clock affects
uint64_t first_access;      // the count at which the running launch began
uint64_t last_access;       // and that at which it is cut short
uint64_t idle;              // polls, since a polled value last changed or new memory was touched
// Polls that saw no change, since the block last touched new memory or was set aside.
uint64_t vain_polls;

Thread& self() {
  return threads[current];
}

// False in host code, also on another CPU thread.
[[gnu::always_inline]] inline bool in_kernel() {
  return uintptr_t(__builtin_frame_address(0)) - watched_stack < kStackBytes;
}

// A signal may end a thread at any point, except while this is set. See signals.h.
volatile sig_atomic_t busy, interruption;

// A store out of bounds cannot be skipped, since we are only told of it. If the launch is to go on,
// these bytes are put back before anything else can use them.
struct HeldByte {
  volatile char* address;
  char value;
};
HeldByte held[256];
size_t held_count;

inline void undo_bad_store() {
  for (const auto [address, value] : std::span(held, held_count)) {
    if (*address != value) *address = value;
  }
}

inline void end_bad_store() {
  undo_bad_store(), held_count = 0;
}

struct Busy {
  const sig_atomic_t before = busy;
  Busy() {
    busy = 1, std::atomic_signal_fence(std::memory_order_seq_cst);
    if (!before) undo_bad_store();
  }
  ~Busy() {
    // The store may be still to come, and the bytes may be the allocator's, which we have used.
    for (HeldByte& byte : std::span(held, before ? 0 : held_count)) byte.value = *byte.address;
    std::atomic_signal_fence(std::memory_order_seq_cst), busy = before;
    if (interruption && !busy) _longjmp(scheduler, 1);
  }
};

// Call this before describing a fault that ends the launch.
void stop() {
  if (!std::exchange(busy, 1)) undo_bad_store();
  held_count = 0;
}

// Abandons the running thread. The scheduler finds the fault, and ends the launch.
[[noreturn]] void fail(Fault found) {
  stop();
  fault = std::move(found);
  _longjmp(scheduler, 1);
}

uint3 unravel(uint64_t i, dim3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

uint3 block_index(uint32_t number) {
  return unravel(reversed ? first_block - (number - 1) : first_block + (number - 1), gridDim);
}

// ---- Words for a report. reports.py turns each <<library|place>> into lines of source. ----

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

std::string triple(uint3 v) {
  return text("(", v.x, ", ", v.y, ", ", v.z, ")");
}

std::string who(uint32_t block = block_number, unsigned thread = current) {
  return text("thread ", triple(unravel(thread, blockDim)), " of block ",
              triple(block_index(block)));
}

Dl_info library_of(const void* address) {
  Dl_info info{};
  dladdr(address, &info);
  return info;
}

bool same_library(const void* a, const void* b) {
  return library_of(a).dli_fbase == library_of(b).dli_fbase;
}

std::string where(Site site) {
  const char* library = library_of(site.file).dli_fname;
  return text("<<", library ? library : "", "|", site.file, ":", site.line, ">>");
}

[[gnu::always_inline]] inline Trace trace_from(uintptr_t code, uintptr_t frame) {
  Trace trace{code};
  for (size_t i = 1; i < trace.size() && self().stack < frame && frame < self().kernel_frame; ++i) {
    trace[i] = reinterpret_cast<uintptr_t*>(frame)[1];
    frame = reinterpret_cast<uintptr_t*>(frame)[0];
  }
  return trace;
}

// For the caller of the function that this is inlined into.
[[gnu::always_inline]] inline Trace caller() {
  return trace_from(uintptr_t(__builtin_return_address(0)),
                    *static_cast<uintptr_t*>(__builtin_frame_address(0)));
}

// Those of these return addresses that lie in the same library as `inside`.
std::string where(const void* inside, std::span<const uintptr_t> trace) {
  const Dl_info library = library_of(inside);
  std::string places;
  for (const uintptr_t code : trace) {
    if (!same_library(reinterpret_cast<void*>(code), inside)) continue;
    places += text(" 0x", std::hex, code - 1 - uintptr_t(library.dli_fbase));
  }
  return text("<<", library.dli_fname, "|", places, ">>");
}

// The lines of host code that have led here.
std::string where_in_host_code() {
  void* frames[24];
  const int count = backtrace(frames, std::size(frames));
  const auto is_ours = [](void* code) { return same_library(code, first_threads); };
  void** first = std::find_if_not(frames, frames + count, is_ours);
  return where(*first,
               {reinterpret_cast<uintptr_t*>(first), reinterpret_cast<uintptr_t*>(frames + count)});
}

std::string where(const Trace& trace) {
  return where(reinterpret_cast<const void*>(running->run), trace);
}

}  // namespace
}  // namespace opwright
