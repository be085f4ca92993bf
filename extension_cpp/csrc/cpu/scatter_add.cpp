// scatter_add adds row i of `src` to row index[i] of a result that has `size` rows.
#include "scatter_add.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "layout.h"

namespace extension_cpp {
namespace {

// [loop]
// T is the C++ type of the dtype. Acc<T> is float for half precision, and otherwise T itself.
template <typename T>
void add_rows(const T* src, const int64_t* index, Acc<T>* sums, int64_t rows, int64_t width,
              int64_t size) {
  // Threads that shared out `src` could add to one element at once, and lose an addition. So they
  // share out the result: each gets its rows from `begin` to `end`, and skips all others.
  const auto add_to_rows = [=](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < rows; ++row) {
      if (index[row] < begin || index[row] >= end) continue;
      const T* from = src + row * width;
      Acc<T>* to = sums + index[row] * width;
      for (int64_t column = 0; column < width; ++column) to[column] += Acc<T>(from[column]);
    }
  };
  // Skipping a narrow row takes as long as adding it, so more threads would not help with those.
  const bool is_worth_threads = width >= 64 && rows * width >= 65536;
  if (is_worth_threads) {
    torch::stable::parallel_for(0, size, /*grain_size=*/1, add_to_rows);
  } else {
    add_to_rows(0, size);
  }
}
// [/loop]

// [kernel]
// Each sum is made by one thread, in order. So only the CUDA kernel has a use for `deterministic`.
Tensor scatter_add_cpu(const Tensor& src, const Tensor& index, int64_t size,
                       [[maybe_unused]] bool deterministic) {
  check_scatter_add(src, index, size);

  // The loop knows no strides and no int32, so an input that has those is copied.
  const Tensor dense_src = contiguous_as(src, src.scalar_type());
  const Tensor dense_index = contiguous_as(index, ScalarType::Long);
  const int64_t* targets = dense_index.const_data_ptr<int64_t>();
  const int64_t rows = src.size(0), width = row_width(src);

  // A bad index would write to memory that is not ours.
  for (int64_t row = 0; row < rows; ++row) {
    if (targets[row] < 0 || targets[row] >= size) {
      fail(kScatterAdd, "index", "values in [0, " + std::to_string(size) + ")",
           std::to_string(targets[row]) + " at position " + std::to_string(row));
    }
  }

  // The lambda is compiled once for each dtype, with scalar_t set to its C++ type.
  const Tensor sums = scatter_add_zeros(src, size);
  EXTENSION_CPP_DISPATCH(src.scalar_type(), kScatterAdd, [&] {
    add_rows(dense_src.const_data_ptr<scalar_t>(), targets, sums.mutable_data_ptr<Acc<scalar_t>>(),
             rows, width, size);
  });
  return contiguous_as(sums, src.scalar_type());  // half precision is rounded once, here
}
// [/kernel]

}  // namespace

// [register]
// The schema declares the operator, for every device. The kernel gets a SymInt as an int64_t, but
// torch.compile can keep it as a symbol. With `int` it would compile again for each size.
STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def(
      "scatter_add(Tensor src, Tensor index, SymInt size, *, bool deterministic=False) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("scatter_add", TORCH_BOX(&scatter_add_cpu));
}
// [/register]

}  // namespace extension_cpp
