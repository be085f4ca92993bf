#include <torch/csrc/utils/pybind.h>  // test_manual.py has torch/extension.h, which takes longer
#include <torch/library.h>

#include "launchers.h"

torch::Tensor polynomial_on_cpu(torch::Tensor x, std::vector<double>) {
  return torch::full_like(x, -1);
}

// clang-format off
TORCH_LIBRARY(everyday, m) {
  m.def("everyday::write_cache(Tensor(a!) cache, Tensor rows, Tensor slots) -> ()");
  m.impl("write_cache", torch::kCUDA, &write_cache);
  m.def("polynomial(Tensor x, float[] coefficients) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.impl(TORCH_SELECTIVE_NAME("everyday::polynomial"), torch::dispatch(c10::DeviceType::CUDA, &polynomial));
  m.impl("polynomial", torch::kCPU, &polynomial_on_cpu);
  m.impl("polynomial", c10::DispatchKey::Meta, &polynomial_on_cpu);
  m.def("cpu_only(Tensor x, float[] coefficients) -> Tensor");
  m.impl("cpu_only", torch::kCPU, &polynomial_on_cpu);
}
// clang-format on

struct Plan {
  torch::Tensor run(torch::Tensor x) { return from_host_memory(x); }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("bin_sums", &bin_sums);
  m.def("sum_of_list", &sum_of_list);
  m.def("fill_at", &fill_at);
  m.def("from_a_freed_copy", &from_a_freed_copy);
  pybind11::class_<Plan>(m, "Plan").def(pybind11::init<>()).def("run", &Plan::run);
}
