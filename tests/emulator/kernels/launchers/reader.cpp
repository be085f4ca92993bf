#include <ATen/core/Tensor.h>

float second_in_cpp(const at::Tensor& x) {
  return x.accessor<float, 1>()[1];
}
