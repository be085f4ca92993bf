// What a kernel calls while it runs.
//
// Kernels are compiled with -fsanitize=thread,alignment, but linked with this file and not with the
// sanitizers' libraries. So the compiler calls us before every load and store.
#pragma once

namespace opwright {
namespace {

[[gnu::always_inline]] inline bool is_checked(const volatile void* address) {
  return in_kernel() && uintptr_t(address) - watched_stack >= kStackBytes;  // not its own variable
}

// If the launch goes on, a store lands in the array's margin.
[[gnu::cold]] void found_overrun(const ArrayOnStack& array, uintptr_t address, size_t bytes,
                                 Kind kind, const Trace& trace) {
  const auto describe = [&] {
    const Region region{array.begin, array.end, {}, text("`", array.name, "`")};
    return text(drawn(region, address, bytes, block_number, current, verb(kind)), who(), " ",
                verb(kind), " ", bytes, " bytes at byte ", intptr_t(address - array.begin), " of `",
                array.name, "`, which has ", array.end - array.begin, " bytes", where(trace));
  };
  if (address + bytes > array.end + kLocalMargin) stop(), fail({"out_of_bounds", describe()});
  found({"out_of_bounds", trace, {}}, describe);
}

[[gnu::always_inline]] inline void check_own(uintptr_t address, size_t bytes, Kind kind) {
  for (const ArrayOnStack& array : self().arrays) {
    if (address >= array.end + kLocalMargin || address < array.begin - kLocalMargin) continue;
    if (address >= array.begin && address + bytes <= array.end) return;
    return found_overrun(array, address, bytes, kind, caller());
  }
}

[[gnu::always_inline]] inline void plain(const volatile void* address, size_t bytes, Kind kind) {
  if (!in_kernel() && call) note_host_access(uintptr_t(address), kind == Kind::Write);
  if (!in_kernel()) return;
  if (!is_checked(address)) return check_own(uintptr_t(address), bytes, kind);
  if (++checked_accesses > last_access) fail({"cut", ""});
  // A loop that reads one address again and again may be waiting too, although that is a race.
  same_reads =
      std::exchange(last_read, uintptr_t(address)) == uintptr_t(address) ? same_reads + 1 : 0;
  if (same_reads == kMostSameReads && kind == Kind::Read) {
    idle += kMostSameReads, vain_polls += kMostSameReads, self().spins = kSpinsInATurn,
                                                          self().path = caller();
    wait(State::Yielded);
  }
  check(uintptr_t(address), bytes, kind, caller());
}

// The thread has done many atomic operations, and may be waiting for another.
[[gnu::noinline]] void note_poll(uintptr_t address, size_t bytes, const Trace& trace) {
  self().path = trace;
  if (self().spins % kSpinsInATurn == 0) wait(State::Yielded);
  const Busy busy;
  uint64_t value = 0;
  const auto page = pages.find(address / kPageBytes);
  if (page == pages.end() || !page->second.region.holds(address, bytes)) return;
  std::memcpy(&value, reinterpret_cast<void*>(address), std::min(bytes, sizeof value));
  const auto [known, is_new] = polled.try_emplace(address, value);
  const bool is_vain = !is_new && std::exchange(known->second, value) == value;
  idle = is_vain ? idle + 1 : 0, vain_polls += is_vain;
}

[[gnu::always_inline]] inline void atomic(const volatile void* address, size_t bytes, Kind kind,
                                          Update update = Update::Replaces,
                                          Scope scope = Scope::Device) {
  if (!is_checked(address)) return;
  last_read = 0;
  if (++self().spins >= kSpinsInATurn) note_poll(uintptr_t(address), bytes, caller());
  note_atomic(uintptr_t(address), bytes, kind == Kind::Atomic);
  check(uintptr_t(address), bytes, kind, caller(), update, scope);
}

// After a fence, a volatile store raises a flag. Without one it orders nothing.
[[gnu::always_inline]] inline void volatile_store(void* address, size_t bytes) {
  if (!is_checked(address)) return;
  self().known.block_fence ? atomic(address, bytes, Kind::Atomic)
                           : plain(address, bytes, Kind::Write);
}

// g++ reports a struct of 2 to 16 bytes as a range only if it is not aligned to its size.
void note_struct(const void* address, size_t bytes) {
  if (counting && in_kernel() && bytes <= kWidestAccess) note_alignment(uintptr_t(address), 0);
}

void found_misaligned(uintptr_t address, size_t alignment, const char* type, const Trace& trace) {
  found({"misaligned", trace, {}}, [&] {
    const std::string place = find_region(address, 1) ? "at " + place_of(address) + ", " : "";
    return text(who(), " uses ", type, " ", place, "whose address is ", address % alignment,
                " past a multiple of ", alignment, where(trace), "\nCheck the offset. ",
                "A view such as x[1:] has one, and so has a row of odd length.");
  });
}

void wait_for_lanes(State state, const char* name, unsigned mask, uint64_t value, int source,
                    Site site) {
  Thread& thread = self();
  thread.name = name, thread.mask = mask, thread.value = value;
  thread.source = source, thread.site = site;
  if (state == State::AtWarp && !(mask >> current % kWarpSize & 1)) {
    stop();
    fail({"barrier", text(who(), " calls ", name, " with mask 0x", std::hex, mask, std::dec,
                          ", which lacks its own lane", where(site))});
  }
  wait(state);
}

std::map<uintptr_t, std::string> differences;  // from a GPU, by the code that they are in

void differs(const char* how, const Trace& trace) {
  const Busy busy;
  if (!repetition && !differences.contains(trace[0]))
    differences[trace[0]] = text(who(), how, where(trace));
}

std::string too_much_shared_memory(size_t bytes);

}  // namespace

unsigned thread_rank() {
  return current;
}

Votes block_barrier(bool vote, Site site) {
  self().value = vote, self().site = site, self().path = caller(), self().named = {};
  wait(State::AtBarrier);
  return votes;
}

const Exchange& warp_exchange(const char* name, unsigned mask, uint64_t value, Site site) {
  wait_for_lanes(State::AtWarp, name, mask, value, -1, site);
  return self().exchange;
}

uint64_t warp_shuffle(const char* name, unsigned mask, uint64_t value, unsigned source, Site site) {
  wait_for_lanes(State::AtWarp, name, mask, value, source % kWarpSize, site);
  return self().value;
}

unsigned active_lanes(Site site) {
  wait_for_lanes(State::AtActiveMask, "__activemask", 0, 0, -1, site);
  return self().exchange.lanes;
}

void fence(Scope scope) {
  note_fence(scope);
}

void let_others_run() {
  wait(State::Yielded);
}

void atomic_access(const volatile void* address, size_t bytes, Update update, Scope scope) {
  if (in_kernel() && uintptr_t(address) % bytes) {
    found_misaligned(uintptr_t(address), bytes, "an atomic operation", caller());
  }
  atomic(address, bytes, Kind::Atomic, update, scope);
}

void trap(const char* what, Site site) {
  if (!in_kernel()) throw std::runtime_error(what);
  stop();
  fail({"trap", text(who(), ": ", what, where(site))});
}

void bad_shuffle_width(const char* name, int width, Site site) {
  stop();
  fail({"barrier", text(who(), " calls ", name, " with the width ", width,
                        ", but it must be a power of two from 1 to 32", where(site))});
}

void enter_host_function(const char* name, Site site) {
  if (!in_kernel()) return;
  stop();
  fail({"wrong_device", text(who(), " calls `", name, "`, which is host code", where(site),
                             "\nnvcc refuses that. Mark the function __device__.")});
}

void host_code_tests_architecture(Site site) {
  if (in_kernel()) return;
  const std::string detail = text("this line depends on __CUDA_ARCH__", where(site),
                                  "\nnvcc does not define that macro in host code. Ask the device ",
                                  "instead, with at::cuda::getCurrentDeviceProperties()->major.");
  throw std::runtime_error(python.report_fatal("wrong_device", "", detail.c_str()));
}

bool runs_on_device() {
  return in_kernel();
}

void enter_kernel(const char* name, unsigned max_threads, ...) {
  if (!running || uintptr_t(__builtin_frame_address(0)) - self().stack >= kStackBytes) {
    throw std::runtime_error(text("the kernel ", name, " was called without <<<grid, block>>>"));
  }
  kernel_address = uintptr_t(__builtin_return_address(0));
  kernel_name = name, self().watched = true, watched_stack = self().stack;
  self().kernel_frame = *static_cast<uintptr_t*>(__builtin_frame_address(0));
  if (thread_count > max_threads) {
    stop();
    fail({"launch", text("a block has ", thread_count, " threads, but __launch_bounds__ allows ",
                         max_threads, where(running->site))});
  }
}

bool declare_shared(const volatile void* address, size_t bytes, size_t itemsize, const char* name) {
  const Busy busy;
  const auto begin = uintptr_t(address);
  Variable& variable = variables[begin];
  if (!variable.end) variable = {{begin, begin + bytes, Space::Shared, text("__shared__ ", name)}};
  variable.itemsize = itemsize;
  if (!in_kernel() || (variable.launch == launch_number && variable.block == block_number)) {
    return true;
  }
  if (variable.launch != launch_number) static_shared_bytes += bytes;
  variable.launch = launch_number, variable.block = block_number;
  std::memset(const_cast<void*>(address), 0, bytes);
  const std::string refusal = too_much_shared_memory(static_shared_bytes);
  if (!refusal.empty()) fail({"launch", refusal + where(running->site)});
  return true;
}

char* enter_local_array(char* room, size_t bytes, const char* name) {
  if (!in_kernel()) return room;
  const Busy busy;
  const auto begin = uintptr_t(room);
  self().arrays.push_back({begin + kLocalMargin, begin + bytes - kLocalMargin, name});
  return room;
}

void leave_local_array() {
  if (in_kernel()) self().arrays.pop_back();
}

void bad_index(const char* name, int64_t index, size_t length) {
  if (!in_kernel() || repetition) return;
  const Busy busy;
  const Trace trace = caller();
  if (bad_indices.contains(trace)) return;
  const Region row{0, length, {}, text("`", name, "`"), kBoth, false, 1};
  bad_indices[trace] = {
      "out_of_bounds",
      text(drawn(row, index, 1, block_number, current, "uses it"), who(), " uses the index ", index,
           " in `", name, "`, which has ", length, " elements", where(trace))};
}

bool points_into_itself(const void* array, size_t bytes) {
  const std::span words(static_cast<const uintptr_t*>(array), bytes / sizeof(uintptr_t));
  return std::ranges::any_of(words, [=](auto word) { return word - uintptr_t(array) <= bytes; });
}

#pragma GCC visibility push(default)
extern "C" {

// clang-format off
#define ACCESSES(prefix, n) \
  void __tsan_##prefix##read##n(void* p) { plain(p, n, Kind::Read); } \
  void __tsan_##prefix##write##n(void* p) { plain(p, n, Kind::Write); } \
  void __tsan_##prefix##volatile_read##n(void* p) { atomic(p, n, Kind::Load); } \
  void __tsan_##prefix##volatile_write##n(void* p) { volatile_store(p, n); }
ACCESSES(, 1) ACCESSES(, 2) ACCESSES(, 4) ACCESSES(, 8) ACCESSES(, 16)
ACCESSES(unaligned_, 2) ACCESSES(unaligned_, 4) ACCESSES(unaligned_, 8) ACCESSES(unaligned_, 16)
void __tsan_read_range(void* p, size_t n) { note_struct(p, n), plain(p, n, Kind::Read); }
void __tsan_write_range(void* p, size_t n) { note_struct(p, n), plain(p, n, Kind::Write); }

// A compiler's own calls reach these through the linker's --wrap, or by the sanitizer's names.
#define COPIES(prefix) \
  void* prefix##memcpy(void* to, const void* from, size_t n) { \
    plain(from, n, Kind::Read), plain(to, n, Kind::Write); return std::memmove(to, from, n); } \
  void* prefix##memmove(void* to, const void* from, size_t n) { \
    plain(from, n, Kind::Read), plain(to, n, Kind::Write); return std::memmove(to, from, n); } \
  void* prefix##memset(void* to, int byte, size_t n) { \
    plain(to, n, Kind::Write); return std::memset(to, byte, n); }
COPIES(__tsan_) COPIES(__wrap_)

// C++'s own atomics, which the host code uses for reference counts.
#define FETCH(n, op) \
  uint##n##_t __tsan_atomic##n##_fetch_##op(uint##n##_t* p, uint##n##_t v, int) { return __atomic_fetch_##op(p, v, __ATOMIC_SEQ_CST); }
#define ATOMICS(n, T) \
  FETCH(n, add) FETCH(n, sub) FETCH(n, and) FETCH(n, or) FETCH(n, xor) \
  T __tsan_atomic##n##_load(T* p, int) { return __atomic_load_n(p, __ATOMIC_SEQ_CST); } \
  void __tsan_atomic##n##_store(T* p, T v, int) { __atomic_store_n(p, v, __ATOMIC_SEQ_CST); } \
  T __tsan_atomic##n##_exchange(T* p, T v, int) { return __atomic_exchange_n(p, v, __ATOMIC_SEQ_CST); } \
  T __tsan_atomic##n##_compare_exchange_val(T* p, T old, T v, int, int) { return __sync_val_compare_and_swap(p, old, v); } \
  int __tsan_atomic##n##_compare_exchange_weak(T* p, T* old, T v, int, int) { return __atomic_compare_exchange_n(p, old, v, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); } \
  int __tsan_atomic##n##_compare_exchange_strong(T* p, T* old, T v, int, int) { return __tsan_atomic##n##_compare_exchange_weak(p, old, v, 0, 0); }
ATOMICS(8, uint8_t) ATOMICS(16, uint16_t) ATOMICS(32, uint32_t) ATOMICS(64, uint64_t)
void __tsan_atomic_thread_fence(int) { std::atomic_thread_fence(std::memory_order_seq_cst); }
void __tsan_atomic_signal_fence(int) {}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __ubsan_handle_alignment_assumption() {}
// clang-format on

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const char* type;  // four bytes, and then its name
  unsigned char log_alignment;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* data, uintptr_t address) {
  if (!in_kernel()) return;
  const size_t alignment = size_t{1} << data->log_alignment;
  if (address % alignment) return found_misaligned(address, alignment, data->type + 4, caller());
  stop();
  fail({"out_of_bounds", text(who(), " goes past the end of an array", where(caller()))});
}

// C++ leaves these two undefined, and a CPU's answer is not a GPU's.
struct CastOverflow {
  Site place;
  const uint16_t *from, *to;  // a type's second number is twice the log of its bits, plus its sign
};

void __ubsan_handle_float_cast_overflow(const CastOverflow* data) {
  if (!in_kernel()) return;
  differs(data->to[1] / 2 < 5
              ? " casts a float to 8 or 16 bits that cannot hold it, where a GPU would wrap round"
              : " casts a float to an integer type that cannot hold it, where a GPU would saturate",
          caller());
}

void __ubsan_handle_shift_out_of_bounds() {
  if (!in_kernel()) return;
  differs(" shifts by the type's width or more, or by a negative amount", caller());
}

void __ubsan_handle_missing_return(const TypeMismatch* data) {
  trap("a function ends without the `return` that it needs", {data->file, int(data->line)});
}

// units.py has Clang call this.
void opwright_check_alignment(uintptr_t address, size_t alignment) {
  if (counting && in_kernel()) note_alignment(address, alignment);
  if (address % alignment && in_kernel())
    found_misaligned(address, alignment, "a struct", caller());
}

// `assert` calls this. See language.h.
[[noreturn]] void opwright_assert_fail(const char* test, const char* file, unsigned line,
                                       const char*) {
  if (!in_kernel()) std::fprintf(stderr, "%s:%u: `%s` failed\n", file, line, test), std::abort();
  stop();
  trap(text("device-side assert triggered: `", test, "` failed").c_str(), {file, int(line)});
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace opwright
