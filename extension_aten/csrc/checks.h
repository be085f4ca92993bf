// Support file: `opwright update` replaces it, unless you have edited it.
// Checks of arguments. The CPU and Meta kernels share them, so both raise the same errors.

#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

namespace extension_aten {

inline void check_floating(const char* op, c10::ScalarType dtype) {
  TORCH_CHECK(dtype == c10::kFloat || dtype == c10::kDouble || dtype == c10::kHalf ||
                  dtype == c10::kBFloat16,
              op, ": expected dtype float32, float64, float16 or bfloat16, but got ", dtype);
}

}  // namespace extension_aten
