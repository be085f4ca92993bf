// The stable ABI's calls for devices and streams, under the names that opwright/tensors.h gives
// them. Each launch has ended when it returns. Each call returns success.
#include <cstdlib>
#include <cstring>
#include <string>

#include "opwright/runtime.h"

using opwright::current_stream, opwright::exchange_device;

#pragma GCC visibility push(default)
extern "C" {

// clang-format off
int32_t opwright_create_guard(int32_t index, int** guard) { return *guard = new int(exchange_device(index)), 0; }
int32_t opwright_delete_guard(int* guard) { return exchange_device(*guard), delete guard, 0; }
int32_t opwright_set_guard(int*, int32_t index) { return exchange_device(index), 0; }
int32_t opwright_create_cuda_guard(int32_t index, int** guard) { return opwright_create_guard(index, guard); }
int32_t opwright_delete_cuda_guard(int* guard) { return opwright_delete_guard(guard); }
int32_t opwright_set_cuda_guard(int* guard, int32_t index) { return opwright_set_guard(guard, index); }
int32_t opwright_current_device(int32_t* index) { return *index = opwright::current_device(), 0; }
int32_t opwright_current_cuda_stream(int32_t index, void** stream) { return *stream = current_stream(index), 0; }
int32_t opwright_current_stream(int32_t index, void** stream) { return *stream = current_stream(index), 0; }
int32_t opwright_delete_stream(void*) { return 0; }
int32_t opwright_stream_id(void* stream, int64_t* id) { return *id = intptr_t(stream), 0; }
int32_t opwright_native_stream(void* stream, void** native) { return *native = stream, 0; }
int32_t opwright_synchronize(void*, int32_t) { return opwright::wait_for_gpu(), 0; }
void opwright_free_message(char* message) { std::free(message); }
// clang-format on

int32_t opwright_check_message(int32_t error, const char*, const char*, uint32_t, bool,
                               char** message) {
  *message = error ? strdup(("CUDA error " + std::to_string(error)).c_str()) : nullptr;
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop
