// What compiled CUDA source asks of the emulator's runtime, which is in ../../runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>

#pragma GCC visibility push(default)

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

using cudaStream_t = struct CUstream_st*;

namespace opwright {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kSharedBytes = 48 << 10, kOptInSharedBytes = 163 << 10;  // those of sm_80
constexpr size_t kSharedMargin = 256 << 10;  // unused, on each side of each piece of shared memory
constexpr size_t kLocalMargin = 128;         // and of each local array

// As a default argument, `Site site = {}` is the place of the call.
struct Site {
  const char* file;
  int line, column;
  constexpr Site(const char* file = __builtin_FILE(), int line = __builtin_LINE(),
                 int column = std::source_location::current().column())
      : file(file), line(line), column(column) {}
  bool operator==(const Site& other) const {
    return line == other.line && column == other.column &&
           (file == other.file || !__builtin_strcmp(file, other.file));
  }
};

// ---- For a kernel's threads ----

unsigned thread_rank();  // the thread's number in its block; its lane is that modulo 32

// Waits for every thread of the block that has not returned. Counts those, and the true votes.
struct Votes {
  unsigned threads, yes;
};
#ifdef __clang__
[[clang::nomerge]]  // each call must keep its own line
#endif
Votes block_barrier(bool vote, Site site);

// Waits for each lane in `mask` that has not returned, which must call it with the same `name`.
// The result says what they brought, and is valid until this thread's next call.
struct Exchange {
  unsigned lanes;
  uint64_t values[kWarpSize];
};
const Exchange& warp_exchange(const char* name, unsigned mask, uint64_t value, Site site);
// The same, but returns only the value of lane `source`. If that lane takes no part, the value
// is undefined, and no result may depend on it.
uint64_t warp_shuffle(const char* name, unsigned mask, uint64_t value, unsigned source, Site site);
[[noreturn]] void bad_shuffle_width(const char* name, int width, Site site);
unsigned active_lanes(Site site);  // the lanes that reach this line together

enum class Scope { Block, Device };
void fence(Scope scope);
void let_others_run();

// Call this before an atomic operation, and then do the operation in a function that is marked
// OPWRIGHT_UNCHECKED. A plain read beside one that Adds is always a race, whereas it may soundly
// lead to one that Compares, as a maximum does. One that Replaces may be the first write to its
// memory.
enum class Update { Adds, Compares, Replaces };
void atomic_access(const volatile void* address, size_t bytes, Update update, Scope scope);
#define OPWRIGHT_UNCHECKED __attribute__((no_sanitize("thread", "alignment"), noinline))

// Ends the launch with a RuntimeError, as a failed `assert` or `__trap()` does.
[[noreturn]] void trap(const char* what, Site site);

bool is_cooperative();
void grid_barrier(Site site);

// ---- For PTX and wmma ----

bool is_shared(const void* pointer);
uint32_t to_shared(const void* pointer);
char* from_shared(uint64_t address);  // these two end the launch if it is no such address
char* from_global(uint64_t address);
void expect_alignment(const void* pointer, size_t alignment, const char* what);
void expect_leading_dimension(size_t bytes);
void read_tile(void* to, const void* from, size_t bytes);   // only `from` is checked
void write_tile(void* to, const void* from, size_t bytes);  // only `to` is checked
void copy_async(void* to, const void* from, size_t bytes, size_t source_bytes);
void commit_copies();
void wait_for_copies(size_t groups_left);
void named_barrier(unsigned number, unsigned count, bool waits);

// Waits for all 32 lanes, which must be at the same instruction. To share more than the `value`,
// each lane first asks for the warp's room and writes there. The room holds that until its next use
// but one.
#ifdef __clang__
[[clang::nomerge]]
#endif
const Exchange& warp_instruction(const char* name, uint64_t value, bool orders_memory);
constexpr size_t kWarpRoomBytes = 12 << 10;
void* warp_room();
void expect_same_in_warp(const Exchange& exchange, const char* what);

// ---- For the code that rewrite.py inserts ----

void enter_kernel(const char* name, unsigned max_threads = kMaxThreads, ...);
bool declare_shared(const volatile void* address, size_t bytes, size_t itemsize, const char* name);
bool declare_device_array(const volatile void* address, const volatile void* declared, size_t bytes,
                          const char* name);
// Returns `room`, which includes the margins. Clang checks no access that it can trace to a
// variable.
[[gnu::alloc_size(2)]] char* enter_local_array(char* room, size_t bytes, const char* name);
void leave_local_array();
void bad_index(const char* name, int64_t index, size_t length);
uint64_t enter_turn(unsigned loop);  // returns what `leave_turn` needs
void leave_turn(uint64_t outer);
bool points_into_itself(const void* array, size_t bytes);
extern char dynamic_memory[3 * kSharedMargin];  // of which the middle is used
// An at::Tensor, whose memory kernels may now use.
void saw_tensor(const void* tensor, bool on_cpu, const char* name = nullptr);
void enter_host_function(const char* name, Site site = {});
void host_code_tests_architecture(Site site);
bool runs_on_device();
// The bits of a variable that is not set. The compiler drops the call if nothing can read them.
[[gnu::const]] uint64_t unset_bits(const char* name, const char* file, int line, bool is_integer);
const char* unless_repeated(const char* format);  // for printf. See runtime/undefined.h
const char* private_namespace(const char* name);
bool defer_registration(void (*run)());

struct Config {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  bool is_cooperative = false;
};

struct Launch {
  Config config;
  const char* name;
  Site site;
  const void* function;  // null if only the arguments say which kernel it is
  void (*run)(const void* launch_arguments);
  const void* arguments;
  size_t argument_bytes;
  bool is_library = false;  // it stands for the kernels of CUB or Thrust, and has no `site`
};
void launch(const Launch& launch);

struct BareKernel {
  const char *name, *parameters, *types;
  const void* function;
  void (*start)(const BareKernel& kernel, void** arguments, Config config);
  Site site;
};
bool list_kernel(const BareKernel& kernel);

// ---- For the stand-ins of CUB, Thrust and cuRAND ----

void leave_kernel();          // the thread's next accesses are not checked
void* scratch(size_t bytes);  // memory that needs no checks
void free_scratch(void* memory);
void fetch_element(const volatile void* element, size_t bytes);  // the host may now use it
void forget_fetched_elements();

inline void step_xorwow(unsigned* v) {
  const unsigned t = v[0] ^ v[0] >> 2;
  for (int i = 0; i < 4; ++i) v[i] = v[i + 1];
  v[4] ^= v[4] << 4 ^ t ^ t << 1;
}
void skip_xorwow(unsigned* state, uint64_t steps, int shift);  // by steps * 2**shift

// ---- For the host API ----

[[noreturn]] void refuse(const char* kind, const char* detail);  // a fault of the calling line
void* allocate(size_t bytes, bool for_both = false);             // for the host as well as the GPU
bool release(void* address);
void opt_in_to_shared_memory(const void* function, size_t bytes);
int device_count();
int current_device();
int exchange_device(int index);  // returns the one before. A negative index changes nothing
cudaStream_t& current_stream(int device = -1);
void wait_for_gpu();

// A copy, or with no `from` a memset.
struct Transfer {
  const char* name;
  const void *to, *from;
  size_t bytes;
  enum { Other, ToHost, BlockingFromHost } way;
  cudaStream_t stream;
  Site site;
};
void transfer(const Transfer& transfer, int byte = 0);

}  // namespace opwright

// They never change as one thread sees them, and the compiler inserts no check for a constant.
#ifndef OPWRIGHT_RUNTIME
extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
namespace opwright {
extern const bool counting;
}
#endif
#pragma GCC visibility pop
