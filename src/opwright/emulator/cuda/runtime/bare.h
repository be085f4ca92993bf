// The kernels of load_kernels, which bare.py launches by their numbers.
#pragma once

namespace opwright {
namespace {

std::vector<BareKernel> bare_kernels;
std::string new_bare_kernels;  // a record for each, since Python last asked

}  // namespace

bool list_kernel(const BareKernel& kernel) {
  new_bare_kernels += text(bare_kernels.size(), "\x1f", kernel.name, "\x1f", kernel.parameters,
                           "\x1f", kernel.types, "\x1e");
  bare_kernels.push_back(kernel);
  return true;
}

#pragma GCC visibility push(default)
extern "C" {

const char* opwright_new_kernels() {
  static std::string records;
  return (records = std::exchange(new_bare_kernels, "")).c_str();
}

// Returns null, or the error.
const char* opwright_launch(int number, const dim3* sizes, size_t bytes, void** arguments) {
  thread_local std::string error;
  const BareKernel kernel = bare_kernels[number];
  opt_in_to_shared_memory(kernel.function, bytes);
  try {
    kernel.start(kernel, arguments, {sizes[0], sizes[1], bytes, current_stream(), true});
    return nullptr;
  } catch (const std::exception& e) {
    return (error = e.what()).c_str();
  }
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace opwright
