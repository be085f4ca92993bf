// Uses mymuladd from C++, with no Python in the process.
//
//     mymuladd [PACKAGE.pt2]
//
// Calls the operator and its backward. Given an AOTInductor package of a model that takes two
// float32 vectors, it also runs that on the same inputs.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

namespace {

void print(const char* label, const at::Tensor& vector) {
  std::cout << label << ":";
  for (int64_t i = 0; i < vector.size(0); ++i) std::cout << " " << vector[i].item<float>();
  std::cout << "\n";
}

}  // namespace

int main(int argc, char** argv) try {
  // [program]
  // Linking the library has registered the operator. Find it by name.
  const auto mymuladd = c10::Dispatcher::singleton()
                            .findSchemaOrThrow("extension_aten::mymuladd", "")
                            .typed<at::Tensor(const at::Tensor&, const at::Tensor&, double)>();

  const at::Tensor a = at::tensor({1.0f, 2.0f, 3.0f}).requires_grad_();
  const at::Tensor b = at::tensor({4.0f, 5.0f, 6.0f});
  const at::Tensor result = mymuladd.call(a, b, 0.5);
  result.sum().backward();
  print("result", result);
  print("gradient", a.grad());

  if (argc > 1) {
    // The package holds the operator's name, not its code: it finds that in the dispatcher too.
    torch::inductor::AOTIModelPackageLoader model(argv[1]);
    print("package", model.run({a.detach(), b})[0]);
  }
  // [/program]
  return 0;
} catch (const c10::Error& error) {
  std::cerr << "error: " << error.what_without_backtrace() << "\n";
  return 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
