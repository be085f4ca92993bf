// segment_softmax takes the softmax down each column of each segment. Segment i is the rows from
// offsets[i] up to offsets[i + 1].
#include "segment_softmax.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <limits>
#include <utility>

#include "cpu/allocate.h"
#include "cpu/segment_softmax_strips.h"
#include "layout.h"

namespace extension_cpp {
namespace {

// [forward]
template <typename T>
struct Forward {
  const T* x;
  T* y;

  template <typename S, typename V>
  Summary<V> summarise(Strip<T, S> strip, V* kept) const {
    // Subtracting the largest value changes no result, and keeps exp from overflowing. It starts
    // finite, or a piece that is all -inf would get NaN from -inf - -inf.
    V largest = V{} + std::numeric_limits<Acc<T>>::lowest(), other = largest;
    strip.each([&](auto step) {
      const V value = kept[step.number] = step.load(x, -INFINITY);
      // Two maxima take turns, so that a step does not wait for the one before it.
      largest = std::exchange(other, larger(value, largest));
    });
    largest = strip.fold(larger(largest, other), [](V a, V b) { return larger(a, b); });
    return {largest, strip.sum([=, *this](auto step) {
              strip.prefetch_next(x, step);
              strip.prefetch_next(y, step);
              return kept[step.number] = exp_nonpositive(kept[step.number] - largest);
            })};
  }

  template <typename S, typename V, typename Kept>
  void write(Strip<T, S> strip, Summary<V> summary, Kept kept) const {
    const V scale = 1 / summary.total;
    strip.each([=, *this](auto step) {
      if constexpr (std::is_null_pointer_v<Kept>) {
        strip.prefetch_next(x, step);
        strip.prefetch_next(y, step);
        step.store(y, exp_nonpositive(step.load(x, -INFINITY) - summary.largest) * scale);
      } else {
        step.store(y, kept[step.number] * scale);
      }
    });
  }
};
// [/forward]

// [backward]
// grad_x = y * (grad - sum(grad * y)). It needs the forward's result y, and not its input.
template <typename T>
struct Backward {
  const T *grad, *y;
  T* grad_x;

  template <typename S, typename V>
  Summary<V> summarise(Strip<T, S> strip, V* /*kept*/) const {
    return {V{}, strip.sum([=, *this](auto step) {
              strip.prefetch_next(grad, step);
              strip.prefetch_next(y, step);
              return step.load(grad, 0) * step.load(y, 0);
            })};
  }

  template <typename S, typename V, typename Kept>
  void write(Strip<T, S> strip, Summary<V> dot, Kept /*kept*/) const {
    strip.each([=, *this](auto step) {
      strip.prefetch_next(grad_x, step);
      step.store(grad_x, step.load(y, 0) * (step.load(grad, 0) - dot.total));
    });
  }
};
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
  Tensor y = new_contiguous(x);
  if (x.numel() == 0) return y;
  EXTENSION_CPP_DISPATCH(x.scalar_type(), kSegmentSoftmax, [&] {
    for_each_strip<scalar_t>(
        dense_offsets.const_data_ptr<int64_t>(), offsets.numel() - 1, x.numel() / x.size(0),
        Forward<scalar_t>{dense_x.const_data_ptr<scalar_t>(), y.mutable_data_ptr<scalar_t>()});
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
  Tensor grad_x = new_contiguous(y);
  if (y.numel() == 0) return grad_x;
  EXTENSION_CPP_DISPATCH(y.scalar_type(), kSegmentSoftmaxBackward, [&] {
    for_each_strip<scalar_t>(dense_offsets.const_data_ptr<int64_t>(), offsets.numel() - 1,
                             y.numel() / y.size(0),
                             Backward<scalar_t>{dense_grad.const_data_ptr<scalar_t>(),
                                                dense_y.const_data_ptr<scalar_t>(),
                                                grad_x.mutable_data_ptr<scalar_t>()});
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
