// segment_softmax takes the softmax down each column of each segment. Segment i is the rows from
// offsets[i] up to offsets[i + 1].
#include "segment_softmax.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "cpu/simd.h"
#include "cpu/vector_math.h"
#include "layout.h"

namespace extension_cpp {
namespace {

// [loop]
// Column number `index` of segment number `segment`. It has `rows` elements, which may be none.
struct Column {
  int64_t segment, index, first_row, rows, width;

  int64_t at(int64_t row) const { return (first_row + row) * width + index; }
};

// Calls `body(lanes, column)` for the columns of every segment, empty ones too. `lanes` loads and
// stores `column` together with as many of the next columns as fit in a vector. To divide such
// a vector by an integer, convert that first, as in `Acc<T>(column.rows)`.
template <typename T, typename Body>
void for_each_column(const Tensor& x, const Tensor& offsets, Body body) {
  const int64_t* starts = offsets.const_data_ptr<int64_t>();
  const int64_t segments = offsets.numel() - 1, width = row_width(x);
  // A thread takes whole segments. Less work than about 8,192 elements is not worth waking one.
  const int64_t grain = 1 + 8192 * segments / (x.numel() + 1);
  torch::stable::parallel_for(0, segments, grain, [&](int64_t begin, int64_t end) {
    vectorized_widest([=](auto simd) {
      for (int64_t segment = begin; segment < end; ++segment) {
        const int64_t first_row = starts[segment], rows = starts[segment + 1] - first_row;
        for_each<T>(simd, width, [=](auto lanes, int64_t index) {
          EXTENSION_CPP_INLINE body(lanes, Column{segment, index, first_row, rows, width});
        });
      }
    });
  });
}
// [/loop]

// [forward]
template <typename T>
void forward(const Tensor& input, const Tensor& offsets, const Tensor& output) {
  const T* x = input.const_data_ptr<T>();
  T* y = output.mutable_data_ptr<T>();
  for_each_column<T>(input, offsets, [=](auto lanes, Column column) {
    const auto load = [=](int64_t row) { return lanes.load(x + column.at(row)); };

    // Subtracting the largest value changes no result, and keeps exp from overflowing.
    // `larger` skips a NaN, which reaches this result through the sum.
    auto largest = decltype(load(0)){} - INFINITY;
    for (int64_t row = 0; row < column.rows; ++row) largest = larger(load(row), largest);

    const auto term = [=](int64_t row) { return exp_nonpositive(load(row) - largest); };
    const auto scale = 1 / sum_each_lane(column.rows, term);
    for (int64_t row = 0; row < column.rows; ++row) {
      lanes.store(y + column.at(row), term(row) * scale);
    }
  });
}
// [/forward]

// [backward]
// grad_x = y * (grad - sum(grad * y)). It needs the forward's result y, and not its input.
template <typename T>
void backward(const Tensor& grad_output, const Tensor& output, const Tensor& offsets,
              const Tensor& grad_input) {
  const T *grad = grad_output.const_data_ptr<T>(), *y = output.const_data_ptr<T>();
  T* grad_x = grad_input.mutable_data_ptr<T>();
  for_each_column<T>(grad_input, offsets, [=](auto lanes, Column column) {
    const auto dot = sum_each_lane(column.rows, [=](int64_t row) {
      return lanes.load(grad + column.at(row)) * lanes.load(y + column.at(row));
    });
    for (int64_t row = 0; row < column.rows; ++row) {
      const int64_t i = column.at(row);
      lanes.store(grad_x + i, lanes.load(y + i) * (lanes.load(grad + i) - dot));
    }
  });
}
// [/backward]

// [offsets]
// Returns the offsets as contiguous int64, once it is sure that they divide up the rows.
Tensor checked_offsets(const char* op, const Tensor& given, int64_t rows) {
  const Tensor dense = contiguous_as(given, ScalarType::Long);
  const int64_t* offsets = dense.const_data_ptr<int64_t>();
  const int64_t last = dense.numel() - 1;
  for (int64_t i = 0; i <= last; ++i) {
    const bool falls = i == 0 ? offsets[i] != 0 : offsets[i] < offsets[i - 1];
    if (falls || (i == last ? offsets[i] != rows : offsets[i] > rows)) {
      fail(op, "offsets", "values that run from 0 to " + std::to_string(rows) + " and never fall",
           std::to_string(offsets[i]) + " at position " + std::to_string(i));
    }
  }
  return dense;
}
// [/offsets]

Tensor segment_softmax_cpu(const Tensor& x, const Tensor& offsets) {
  check_segment_softmax(kSegmentSoftmax, "x", x, offsets);
  const Tensor dense_offsets = checked_offsets(kSegmentSoftmax, offsets, x.size(0));
  const Tensor dense_x = contiguous_as(x, x.scalar_type());
  Tensor y = torch::stable::new_empty(x, x.sizes());
  EXTENSION_CPP_DISPATCH(x.scalar_type(), kSegmentSoftmax,
                         [&] { forward<scalar_t>(dense_x, dense_offsets, y); });
  return y;
}

Tensor segment_softmax_backward_cpu(const Tensor& grad, const Tensor& y, const Tensor& offsets) {
  check_segment_softmax(kSegmentSoftmaxBackward, "y", y, offsets);
  check_like(kSegmentSoftmaxBackward, "grad", grad, y);
  const Tensor dense_offsets = checked_offsets(kSegmentSoftmaxBackward, offsets, y.size(0));
  // Autograd hands over any strides: the gradient of sum() is one element, expanded.
  const Tensor dense_grad = contiguous_as(grad, y.scalar_type());
  const Tensor dense_y = contiguous_as(y, y.scalar_type());
  Tensor grad_x = torch::stable::new_empty(y, y.sizes());
  EXTENSION_CPP_DISPATCH(y.scalar_type(), kSegmentSoftmaxBackward,
                         [&] { backward<scalar_t>(dense_grad, dense_y, dense_offsets, grad_x); });
  return grad_x;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def("segment_softmax(Tensor x, Tensor offsets) -> Tensor");
  m.def("segment_softmax_backward(Tensor grad, Tensor y, Tensor offsets) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("segment_softmax", TORCH_BOX(&segment_softmax_cpu));
  m.impl("segment_softmax_backward", TORCH_BOX(&segment_softmax_backward_cpu));
}

}  // namespace extension_cpp
