// Support file: `opwright update` replaces it, unless you have edited it.
// A fast contiguous copy of a transposed tensor, for kernels that work along the last dimension.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "cpu/simd.h"
#include "cpu/vector_math.h"
#include "layout.h"

namespace extension_cpp {

// A batch of matrices, each with `rows` rows of `n` elements, whose columns are contiguous.
// `x.t()`, `x.transpose(1, 2)` and `x.permute(0, 2, 3, 1)` of a contiguous `x` are all like this.
struct Transposed {
  int64_t batches, batch_stride, rows, n, column_stride;
};

inline std::optional<Transposed> as_transposed(const Tensor& t) {
  if (t.is_contiguous()) return std::nullopt;
  const auto sizes = t.sizes(), strides = t.strides();
  Transposed found{1, 0, 1, sizes.back(), strides.back()};
  int64_t d = t.dim() - 2;
  for (; d >= 0 && (sizes[d] == 1 || strides[d] == found.rows); --d) found.rows *= sizes[d];
  if (d >= 0) found.batch_stride = strides[d];
  for (; d >= 0; found.batches *= sizes[d--]) {
    if (sizes[d] > 1 && strides[d] != found.batches * found.batch_stride) return std::nullopt;
  }
  return found.rows > 1 ? std::optional(found) : std::nullopt;
}

// Takes lanes from `a` and `b` in turn, starting at lane First of each.
template <int First, typename V, int... I>
V interleave(V a, V b, std::integer_sequence<int, I...>) {
  return shuffle<(First + I / 2 + I % 2 * kLanes<V>)...>(a, b);
}

// Transposes a square tile, 16 bytes a side, in registers. It only moves bits, so any dtype works.
template <typename T>
void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  constexpr int side = 16 / sizeof(T);
  constexpr auto lanes = std::make_integer_sequence<int, side>();
  typename Vector<Bits, 16>::Type v[side], next[side];
  for (int i = 0; i < side; ++i) std::memcpy(&v[i], from + i * from_stride, 16);
  for (int round = 1; round < side; round *= 2) {
    for (int i = 0; i < side / 2; ++i) {
      next[2 * i] = interleave<0>(v[i], v[i + side / 2], lanes);
      next[2 * i + 1] = interleave<side / 2>(v[i], v[i + side / 2], lanes);
    }
    for (int i = 0; i < side; ++i) v[i] = next[i];
  }
  for (int i = 0; i < side; ++i) std::memcpy(static_cast<void*>(to + i * to_stride), &v[i], 16);
}

// to[row * n + column] = from[column * stride + row]. It takes one cache line's worth of columns
// at a time, so that each cache line of `to` is written in one go.
template <typename T>
void transpose(const T* from, int64_t stride, T* to, int64_t rows, int64_t n) {
  constexpr int64_t side = 16 / sizeof(T), line = 64 / sizeof(T);
  const int64_t whole_rows = rows / side * side, whole_n = n / side * side;
  for (int64_t first = 0; first < whole_n; first += line) {
    for (int64_t row = 0; row < whole_rows; row += side) {
      for (int64_t i = 0; i < side; ++i) {
        prefetch(from, (first + line + row % line + i) * stride + row);
        prefetch(to, (row + i) * n + first + line);
      }
      for (int64_t column = first; column < std::min(first + line, whole_n); column += side) {
        transpose_square(from + column * stride + row, stride, to + row * n + column, n);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {  // the edges
    for (int64_t column = row < whole_rows ? whole_n : 0; column < n; ++column) {
      to[row * n + column] = from[column * stride + row];
    }
  }
}

// Copies `from` to contiguous rows, a tile of rows at a time and on all threads. It calls
// `then(tile, rows)` for each tile, while the tile is still in the cache.
template <typename T, typename Then>
void untranspose(const T* from, Transposed layout, T* to, Then then) {
  constexpr int64_t line = 64 / sizeof(T), cache = 512 * 1024 / sizeof(T), grain = 16384;
  const int64_t n = layout.n, lines = (layout.rows + line - 1) / line;
  const int64_t lines_in_tile = std::clamp<int64_t>(cache / (line * n), 1, 8);
  const int64_t all = layout.batches * lines;
  torch::stable::parallel_for(0, all, 1 + grain / (line * n), [&](int64_t begin, int64_t end) {
    for (int64_t count; begin < end; begin += count) {
      count = std::min({lines_in_tile, end - begin, lines - begin % lines});
      const int64_t batch = begin / lines, row = begin % lines * line;
      const int64_t rows = std::min(count * line, layout.rows - row);
      T* tile = to + (batch * layout.rows + row) * n;
      transpose(from + batch * layout.batch_stride + row, layout.column_stride, tile, rows, n);
      then(tile, rows);
    }
  });
}

// `contiguous_as(t, t.scalar_type())`, but faster if `t` is transposed. T is its element type.
template <typename T>
Tensor contiguous_rows(const Tensor& t) {
  const std::optional<Transposed> layout = as_transposed(t);
  if (!layout) return contiguous_as(t, t.scalar_type());
  const Tensor copy = torch::stable::new_empty(t, t.sizes());
  untranspose(t.const_data_ptr<T>(), *layout, copy.mutable_data_ptr<T>(), [](T*, int64_t) {});
  return copy;
}

}  // namespace extension_cpp
