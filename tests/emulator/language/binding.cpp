// One operator, which launches any of the test kernels by name.

// Not a flag of the build, since ATen/cuda/Atomic.cuh refuses it.
#define TORCH_TARGET_VERSION 0x020a000000000000

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <map>

#include "harness.h"

static auto& launches() {
  static std::map<std::string, void (*)(Arguments)> all;
  return all;
}

bool add_launch(const char* name, void (*launch)(Arguments)) {
  return launches().emplace(name, launch).second;
}

static void launch(std::string name, std::vector<torch::stable::Tensor> tensors) {
  Arguments arguments{{}, tensors[0].numel()};
  for (size_t i = 0; i < tensors.size(); ++i) arguments.data[i] = tensors[i].data_ptr();
  launches().at(name)(arguments);
}

// The emulated library and the GPU's may be in one process, so each has a namespace of its own.
#define DEFINE(space)                                              \
  STABLE_TORCH_LIBRARY(space, m) {                                 \
    m.def("launch(str name, Tensor(a!)[] tensors) -> ()");         \
  }                                                                \
  STABLE_TORCH_LIBRARY_IMPL(space, CompositeExplicitAutograd, m) { \
    m.impl("launch", TORCH_BOX(&launch));                          \
  }
DEFINE(NAMESPACE)
