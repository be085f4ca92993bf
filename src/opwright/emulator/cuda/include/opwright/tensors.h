// What torch's headers must do differently. Every source file gets this first, C++ or CUDA.
#pragma once

#include <stdexcept>
#include <string>

#include "opwright/runtime.h"

// The stable ABI's calls for devices and streams go to runtime/shims.cpp.
#define aoti_torch_create_device_guard opwright_create_guard
#define aoti_torch_delete_device_guard opwright_delete_guard
#define aoti_torch_device_guard_set_index opwright_set_guard
#define aoti_torch_create_cuda_guard opwright_create_cuda_guard
#define aoti_torch_delete_cuda_guard opwright_delete_cuda_guard
#define aoti_torch_cuda_guard_set_index opwright_set_cuda_guard
#define aoti_torch_get_current_device_index opwright_current_device
#define aoti_torch_get_current_cuda_stream opwright_current_cuda_stream
#define aoti_torch_get_current_stream opwright_current_stream
#define aoti_torch_delete_stream opwright_delete_stream
#define aoti_torch_stream_id opwright_stream_id
#define torch_stream_native_handle opwright_native_stream
#define torch_cuda_stream_synchronize opwright_synchronize
#define torch_c10_cuda_check_msg opwright_check_message
#define torch_c10_cuda_free_error_msg opwright_free_message

// Whether this library takes CPU tensors for the GPU's. units.py defines it, after the headers that
// both kinds of library share.
[[gnu::weak, gnu::visibility("hidden")]] extern const bool opwright_on_cpu;

namespace opwright {

// headers.py gives Tensor::data_ptr<T>() a body that calls this.
template <typename ScalarType>
void expect_dtype(ScalarType found, ScalarType expected) {
  if (found == expected || (isQIntType(found) && toUnderlying(found) == expected)) return;
  throw std::runtime_error(std::string("expected scalar type ") + toString(expected) +
                           " but found " + toString(found));
}

}  // namespace opwright

// A TORCH_LIBRARY block, which runs when the runtime says so. `...` makes the library.
#define OPWRIGHT_LIBRARY(Library, m, ...) OPWRIGHT_NUMBERED(__COUNTER__, Library, m, __VA_ARGS__)
#define OPWRIGHT_NUMBERED(...) OPWRIGHT_BLOCK(__VA_ARGS__)
#define OPWRIGHT_BLOCK(n, Library, m, ...)                                        \
  static void opwright_block_##n(Library&);                                       \
  static const bool opwright_deferred_##n = ::opwright::defer_registration(       \
      [] { opwright_block_##n(*new Library(__VA_ARGS__, __FILE__, __LINE__)); }); \
  void opwright_block_##n(Library& m)
#define OPWRIGHT_PRIVATE(ns) ::opwright::private_namespace(C10_STRINGIZE(ns))
