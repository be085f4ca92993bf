#include "rms_norm.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <tuple>
#include <utility>

#include "cpu/simd.h"
#include "cpu/transpose.h"
#include "layout.h"

namespace extension_cpp {
namespace {

// Less work than this, in elements, is not worth waking a thread for.
constexpr int64_t kGrain = 16384;

// [forward_row]
template <typename T, typename S>
double inverse_rms(S simd, const T* x, int64_t n, double eps) {
  const double squares = sum<T>(simd, n, [=](auto lanes, int64_t i) {
    const auto value = lanes.load(x + i);
    return value * value;
  });
  return std::sqrt(n / (squares + n * eps));  // 1 / sqrt(squares / n + eps), with one division
}

// The second pass over the row finds it in the cache, so there is one trip to memory.
template <typename T, typename S>
void scale_row(S simd, const T* x, Acc<T> r, const Acc<T>* weight, T* y, int64_t n) {
  for_each<T>(simd, n, [=](auto lanes, int64_t i) {
    prefetch(x, 2 * n + i);  // the next row to be summed, so that memory is not idle meanwhile
    prefetch(y, n + i);
    lanes.store(y + i, lanes.load(x + i) * r * lanes.load(weight + i));
  });
}
// [/forward_row]

// [forward]
template <typename T>
void forward(const T* x, const Acc<T>* weight, T* y, int64_t rows, int64_t n, double eps) {
  torch::stable::parallel_for(0, rows, 1 + kGrain / n, [&](int64_t begin, int64_t end) {
    vectorized_for<T>(n, [=](auto simd) {
      // The sums run one row ahead, so that scaling never waits for a square root.
      double r = 0;
      for (int64_t row = begin; row <= end; ++row) {
        const double next = row < end ? inverse_rms(simd, x + row * n, n, eps) : 0;
        if (row > begin) scale_row(simd, x + (row - 1) * n, r, weight, y + (row - 1) * n, n);
        r = next;
      }
    });
  });
}
// [/forward]

// [backward_row]
// With r = 1 / rms(x), z = x * r and h = grad * weight:
//   grad_x = (h - z * mean(h * z)) * r,  and the row adds grad * z to grad_weight.
// r is computed again here, so the forward has nothing to save but its inputs.
template <typename T, typename S>
void backward_row(S simd, const T* grad, const T* x, const Acc<T>* weight, T* grad_x,
                  Acc<T>* grad_weight, int64_t n, double eps) {
  const double exact_r = inverse_rms(simd, x, n, eps);
  const double dot = sum<T>(simd, n, [=](auto lanes, int64_t i) {
    return lanes.load(grad + i) * lanes.load(weight + i) * lanes.load(x + i);
  });
  const Acc<T> r = exact_r, mean = dot * (1.0 / n) * exact_r;
  for_each<T>(simd, n, [=](auto lanes, int64_t i) {
    prefetch(x, n + i);
    prefetch(grad, n + i);
    const auto g = lanes.load(grad + i);
    const auto z = lanes.load(x + i) * r;
    lanes.store(grad_x + i, (g * lanes.load(weight + i) - z * mean) * r);
    lanes.store(grad_weight + i, lanes.load(grad_weight + i) + g * z);
  });
}
// [/backward_row]

// [backward]
// grad_weight is a sum over all rows. The rows are cut into chunks, each with its own partial
// sum, and the partial sums are added in order. The cut depends on the shape alone, so every run
// and every thread count gives the same bits; and the scratch is at most kMaxChunks rows.
constexpr int64_t kMaxChunks = 64;
// A chunk adds this many rows in Acc<T>, which is fast, then moves them to its sum in double.
constexpr int64_t kRowsPerFlush = 16;

int64_t count_chunks(int64_t rows, int64_t n) {
  int64_t chunks = rows > 1 && rows * n > kGrain ? 2 : 1;
  const int64_t rows_per_chunk = std::max(2 * kRowsPerFlush, kGrain / n);
  while (chunks < kMaxChunks && 2 * chunks * rows_per_chunk <= rows) chunks *= 2;
  return chunks;
}

// `partials` and `recents` are scratch, with one row for each chunk.
template <typename T>
void backward(const T* grad, const T* x, const Acc<T>* weight, T* grad_x, Acc<T>* grad_weight,
              double* partials, Acc<T>* recents, int64_t rows, int64_t n, double eps) {
  const int64_t chunks = count_chunks(rows, n);
  torch::stable::parallel_for(0, chunks, 1, [&](int64_t begin, int64_t end) {
    Acc<T>* recent = recents + begin * n;
    std::fill_n(recent, n, 0);
    vectorized_for<T>(n, [=](auto simd) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        double* partial = partials + chunk * n;
        std::fill_n(partial, n, 0.0);
        const int64_t first = rows * chunk / chunks, last = rows * (chunk + 1) / chunks - 1;
        for (int64_t row = first; row <= last; ++row) {
          backward_row(simd, grad + row * n, x + row * n, weight, grad_x + row * n, recent, n, eps);
          if ((last - row) % kRowsPerFlush != 0) continue;
          for (int64_t i = 0; i < n; ++i) partial[i] += std::exchange(recent[i], 0);
        }
      }
    });
  });
  torch::stable::parallel_for(0, n, 1 + kGrain / chunks, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      for (int64_t i = begin; i < end; ++i) partials[i] += partials[chunk * n + i];
    }
    std::copy(partials + begin, partials + end, grad_weight + begin);
  });
}
// [/backward]

// [adapter]
Tensor rms_norm_cpu(const Tensor& x, const Tensor& weight, double eps) {
  check_rms_norm(kRmsNorm, x, weight);
  Tensor y = torch::stable::new_empty(x, x.sizes());
  if (y.numel() == 0) return y;

  // The weight is widened once, not once a row. That also serves a weight of any dtype.
  const Tensor wide = contiguous_as(weight, acc_dtype(x.scalar_type()));
  const int64_t n = weight.numel();
  EXTENSION_CPP_DISPATCH(x.scalar_type(), kRmsNorm, [&] {
    const auto* w = wide.const_data_ptr<Acc<scalar_t>>();
    scalar_t* out = y.mutable_data_ptr<scalar_t>();
    if (const auto layout = as_transposed(x)) {
      // Each tile of rows is copied into y, and normalised there before it leaves the cache.
      untranspose(x.const_data_ptr<scalar_t>(), *layout, out,
                  [=](scalar_t* tile, int64_t rows) { forward(tile, w, tile, rows, n, eps); });
    } else {
      const Tensor input = contiguous_as(x, x.scalar_type());
      forward(input.const_data_ptr<scalar_t>(), w, out, x.numel() / n, n, eps);
    }
  });
  return y;
}
// [/adapter]

std::tuple<Tensor, Tensor> rms_norm_backward_cpu(const Tensor& grad, const Tensor& x,
                                                 const Tensor& weight, double eps) {
  check_rms_norm(kRmsNormBackward, x, weight);
  check_like(kRmsNormBackward, "grad", grad, x);
  Tensor grad_x = torch::stable::new_empty(x, x.sizes());
  if (x.numel() == 0) return {grad_x, torch::stable::new_zeros(weight, weight.sizes())};

  const Tensor wide = contiguous_as(weight, acc_dtype(x.scalar_type()));
  const Tensor grad_weight = torch::stable::new_empty(wide, wide.sizes());
  const int64_t n = weight.numel(), rows = x.numel() / n, chunks = count_chunks(rows, n);
  const Tensor partials = torch::stable::new_empty(wide, {chunks, n}, ScalarType::Double);
  const Tensor recents = torch::stable::new_empty(wide, {chunks, n});
  EXTENSION_CPP_DISPATCH(x.scalar_type(), kRmsNormBackward, [&] {
    // Autograd hands over any strides: the gradient of sum() is one element, expanded.
    const Tensor grad_y = contiguous_rows<scalar_t>(grad), input = contiguous_rows<scalar_t>(x);
    backward(grad_y.const_data_ptr<scalar_t>(), input.const_data_ptr<scalar_t>(),
             wide.const_data_ptr<Acc<scalar_t>>(), grad_x.mutable_data_ptr<scalar_t>(),
             grad_weight.mutable_data_ptr<Acc<scalar_t>>(), partials.mutable_data_ptr<double>(),
             recents.mutable_data_ptr<Acc<scalar_t>>(), rows, n, eps);
  });
  return {grad_x, contiguous_as(grad_weight, weight.scalar_type())};
}

}  // namespace

// [register]
STABLE_TORCH_LIBRARY_FRAGMENT(extension_cpp, m) {
  m.def("rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor");
  m.def("rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(extension_cpp, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm_cpu));
  m.impl("rms_norm_backward", TORCH_BOX(&rms_norm_backward_cpu));
}
// [/register]

}  // namespace extension_cpp
