// segment_softmax takes the softmax down each column of each segment. Segment i is the rows from
// offsets[i] up to offsets[i + 1].
#include "segment_softmax.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>

#include "layout.h"

namespace extension_cpp {
namespace {

// Columns are taken this many at a time, so that their maxima and sums fit on the stack.
constexpr int64_t kTile = 64;
// Less work than this, in elements, is not worth waking a thread for.
constexpr int64_t kGrain = 4096;

// [forward]
// One tile: `rows` x `columns` elements, in a matrix that is `width` wide.
template <typename T>
void forward(const T* x, T* y, int64_t rows, int64_t columns, int64_t width) {
  using A = Acc<T>;
  A largest[kTile];
  double sums[kTile];  // in float, the error would grow with the segment's length
  for (int64_t c = 0; c < columns; ++c) largest[c] = -INFINITY, sums[c] = 0;

  // Subtracting the largest value changes no result, and keeps exp from overflowing.
  for (int64_t i = 0; i < rows * width; i += width) {
    for (int64_t c = 0; c < columns; ++c) largest[c] = std::max(largest[c], A(x[i + c]));
  }
  constexpr bool exact = std::is_same_v<T, A>;  // whether y can hold a value without rounding it
  for (int64_t i = 0; i < rows * width; i += width) {
    for (int64_t c = 0; c < columns; ++c) {
      const A e = std::exp(A(x[i + c]) - largest[c]);
      sums[c] += e;
      if constexpr (exact) y[i + c] = e;
    }
  }
  for (int64_t i = 0; i < rows * width; i += width) {
    for (int64_t c = 0; c < columns; ++c) {
      y[i + c] = T((exact ? A(y[i + c]) : std::exp(A(x[i + c]) - largest[c])) / A(sums[c]));
    }
  }
}
// [/forward]

// [backward]
// grad_x = y * (grad - sum(grad * y)). It needs the forward's result y, and not its input.
template <typename T>
void backward(const T* grad, const T* y, T* grad_x, int64_t rows, int64_t columns, int64_t width) {
  using A = Acc<T>;
  double dots[kTile];
  std::fill_n(dots, columns, 0.0);
  for (int64_t i = 0; i < rows * width; i += width) {
    for (int64_t c = 0; c < columns; ++c) dots[c] += A(grad[i + c]) * A(y[i + c]);
  }
  for (int64_t i = 0; i < rows * width; i += width) {
    for (int64_t c = 0; c < columns; ++c) {
      grad_x[i + c] = T(A(y[i + c]) * (A(grad[i + c]) - A(dots[c])));
    }
  }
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

// Calls `body(first element, rows, columns, width)` for each tile of each segment of `x`.
template <typename Body>
void for_each_tile(const Tensor& x, const Tensor& dense_offsets, Body body) {
  if (x.numel() == 0) return;
  const int64_t rows = x.size(0), width = x.numel() / rows;
  const int64_t* offsets = dense_offsets.const_data_ptr<int64_t>();
  const int64_t* last = offsets + dense_offsets.numel() - 1;
  // The threads share out rows, since segments differ in length. Each takes the segments that
  // start in its rows.
  torch::stable::parallel_for(0, rows, 1 + kGrain / width, [&](int64_t begin, int64_t end) {
    for (const int64_t* start = std::lower_bound(offsets, last, begin); *start < end; ++start) {
      for (int64_t column = 0; column < width; column += kTile) {
        body(*start * width + column, start[1] - *start, std::min(kTile, width - column), width);
      }
    }
  });
}
// [/offsets]

Tensor segment_softmax_cpu(const Tensor& x, const Tensor& offsets) {
  check_segment_softmax(kSegmentSoftmax, "x", x, offsets);
  const Tensor dense_offsets = checked_offsets(kSegmentSoftmax, offsets, x.size(0));
  const Tensor dense_x = contiguous_as(x, x.scalar_type());
  Tensor y = torch::stable::new_empty(x, x.sizes());
  EXTENSION_CPP_DISPATCH(x.scalar_type(), kSegmentSoftmax, [&] {
    const scalar_t* in = dense_x.const_data_ptr<scalar_t>();
    scalar_t* out = y.mutable_data_ptr<scalar_t>();
    for_each_tile(x, dense_offsets, [=](int64_t at, int64_t rows, int64_t columns, int64_t width) {
      forward(in + at, out + at, rows, columns, width);
    });
  });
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
  EXTENSION_CPP_DISPATCH(y.scalar_type(), kSegmentSoftmaxBackward, [&] {
    const scalar_t* g = dense_grad.const_data_ptr<scalar_t>();
    const scalar_t* saved = dense_y.const_data_ptr<scalar_t>();
    scalar_t* out = grad_x.mutable_data_ptr<scalar_t>();
    for_each_tile(y, dense_offsets, [=](int64_t at, int64_t rows, int64_t columns, int64_t width) {
      backward(g + at, saved + at, out + at, rows, columns, width);
    });
  });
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
