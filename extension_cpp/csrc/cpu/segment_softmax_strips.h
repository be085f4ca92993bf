// How the CPU kernels walk a ragged matrix: in strips that are one vector wide, shared out among
// the threads. The arithmetic is in the .cpp file beside this one.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "cpu/simd.h"
#include "cpu/vector_math.h"

namespace extension_cpp {
namespace {

// No strip has more steps than this, so a kernel can keep a vector for each on the stack.
constexpr int64_t kMaxSteps = 1024;

// One step down a strip: the vector that starts at element `at`. Unless it is Whole, only the first
// `count` lanes belong to the strip. The others load as `fill`, and are not stored.
template <typename T, typename S, bool Whole>
struct Step {
  using Vec = typename S::template Vec<T>;
  int64_t number, at, count, numel;

  Vec load(const T* data, Acc<T> fill) const {
    if constexpr (Whole) return S{}.load(data + at);
    T padded[kLanes<Vec>] = {};
    const bool at_the_end = at + kLanes<Vec> > numel;
    if (at_the_end) std::copy_n(data + at, count, padded);
    Vec lane;
    for (int i = 0; i < kLanes<Vec>; ++i) lane[i] = i;
    return lane < Acc<T>(count) ? S{}.load(at_the_end ? padded : data + at) : Vec{} + fill;
  }
  void store(T* data, Vec v) const {
    if constexpr (Whole) return S{}.store(data + at, v);
    T padded[kLanes<Vec>];
    S{}.store(padded, v);
    std::copy_n(padded, count, data + at);
  }
};

// Some rows of as many columns as a vector has lanes. If the matrix is narrower than that, the
// strip is all of its columns; and if its width divides the lanes, a step takes several rows.
template <typename T, typename S>
struct Strip {
  using Vec = typename S::template Vec<T>;
  static constexpr int64_t kWidth = kLanes<Vec>;
  int64_t row, rows, column, width, numel;

  bool packed() const { return width < kWidth && (width & (width - 1)) == 0; }

  // Asks for a part of the rows below. All the steps of all the strips ask for all of them, in the
  // order of memory, which is faster than the order in which the strips will read them.
  template <typename Step>
  void prefetch_next(const T* data, Step step) const {
    prefetch(data, (row + rows) * width + column * rows + step.number * kWidth);
  }

  template <typename Body>
  void each(Body body) const {
    const int64_t stride = packed() ? kWidth : width, lanes = std::min(stride, kWidth);
    const int64_t end = (row + rows - 1) * width + column + std::min(width, kWidth);
    int64_t number = 0, at = row * width + column;
    if (lanes == kWidth) {
      for (; at + kWidth <= end; at += stride) body(Step<T, S, true>{number++, at, kWidth, numel});
    }
    for (; at < end; at += stride) {
      body(Step<T, S, false>{number++, at, std::min(lanes, end - at), numel});
    }
  }

  // Combines the lanes that hold the same column.
  template <typename Combine>
  Vec fold(Vec v, Combine combine) const {
    return packed() ? fold_lanes(v, width, combine) : v;
  }

  // Each column's sum of `term(step)`. Adding in two levels keeps the rounding errors small.
  template <typename Term>
  Vec sum(Term term) const {
    Vec total{}, recent{};
    each([&](auto step) {
      recent += term(step);
      if (step.number % 32 == 31) total += std::exchange(recent, Vec{});
    });
    return fold(total + recent, [](Vec a, Vec b) { return a + b; });
  }
};

// What a kernel must know of a whole column before it writes any of it: a sum, which is to be
// read as total * exp(largest). A plain sum has 0 for `largest`.
template <typename V>
struct Summary {
  V largest, total;
};

// Rows [begin, end) of a segment that is too long for one strip, and the number of its first piece.
struct Piece {
  int64_t begin, end;
  size_t first;
};

// The cuts depend on the shape and the offsets alone, so every thread count gives the same bits.
std::vector<Piece> cut_long_segments(const int64_t* offsets, int64_t segments, int64_t longest) {
  std::vector<Piece> pieces;
  for (int64_t i = 0; i < segments; ++i) {
    if (offsets[i + 1] - offsets[i] <= longest) continue;
    const size_t first = pieces.size();
    for (int64_t row = offsets[i]; row < offsets[i + 1]; row += longest) {
      pieces.push_back({row, std::min(row + longest, offsets[i + 1]), first});
    }
  }
  return pieces;
}

// Gives the first piece of each segment the summaries of the whole segment.
template <typename A>
void merge_pieces(const std::vector<Piece>& pieces, A* largest, A* total, int64_t pitch) {
  torch::stable::parallel_for(0, pitch, 1 + 2048 / pieces.size(), [&](int64_t begin, int64_t end) {
    for (size_t first = 0, stop; first < pieces.size(); first = stop) {
      for (stop = first; stop < pieces.size() && pieces[stop].first == first;) ++stop;
      for (int64_t column = begin; column < end; ++column) {
        const size_t head = first * pitch + column;
        A top = largest[head];
        double sum = 0;
        for (size_t i = head; i < stop * pitch; i += pitch) top = std::max(top, largest[i]);
        for (size_t i = head; i < stop * pitch; i += pitch) {
          sum += double(total[i]) * std::exp(largest[i] - top);
        }
        largest[head] = top, total[head] = sum;
      }
    }
  });
}

// Runs a kernel over every segment. For each strip it calls `kernel.summarise(strip, kept)`, and
// then `kernel.write(strip, summary, kept)`. The first may leave a vector for each step in `kept`.
// For a piece of a long segment the second gets no `kept`, and the summary of the whole segment.
template <typename T, typename Kernel>
void for_each_strip(const int64_t* offsets, int64_t segments, int64_t width, Kernel kernel) {
  constexpr int64_t grain = 8192;  // less work than this is not worth waking a thread for
  const int64_t rows = offsets[segments];
  // A very wide matrix is cut into bands of columns, which the threads share out as they do rows.
  const int64_t bands = 1 + width / 16384, band_width = width / bands;
  const int64_t longest = std::clamp<int64_t>(65536 / width, 128, kMaxSteps);  // fits the cache
  const std::vector<Piece> pieces = cut_long_segments(offsets, segments, longest);
  const int64_t pitch = std::max<int64_t>(width, 8);
  std::vector<Acc<T>> largest(pieces.size() * pitch), total(largest.size());

  // The last strip of a band overlaps the one before it, so that it is a whole vector too.
  const auto strips = [=](auto simd, int64_t band, int64_t begin, int64_t end, auto body) {
    using Each = Strip<T, decltype(simd)>;
    const int64_t stop = band + 1 == bands ? width : (band + 1) * band_width;
    const int64_t last = std::max<int64_t>(0, stop - Each::kWidth);
    for (int64_t column = band * band_width; column < stop; column += Each::kWidth) {
      body(Each{begin, end - begin, std::min(column, last), width, rows * width});
    }
  };

  // The threads share out rows, since segments differ in length. Each takes the short segments and
  // the pieces that start in its rows.
  torch::stable::parallel_for(0, bands * rows, 1 + grain / band_width, [&](auto from, auto to) {
    vectorized([&, kernel](auto simd) {
      typename decltype(simd)::template Vec<T> kept[kMaxSteps];
      for (int64_t band = from / rows; band * rows < to; ++band) {
        const int64_t begin = from - band * rows, end = std::min(rows, to - band * rows);
        for (auto at = std::lower_bound(offsets, offsets + segments, begin); *at < end; ++at) {
          if (at[1] == at[0] || at[1] - at[0] > longest) continue;
          strips(simd, band, at[0], at[1],
                 [&](auto strip) { kernel.write(strip, kernel.summarise(strip, kept), kept); });
        }
        for (size_t i = 0; i < pieces.size(); ++i) {
          if (pieces[i].begin < begin || pieces[i].begin >= end) continue;
          strips(simd, band, pieces[i].begin, pieces[i].end, [&](auto strip) {
            const auto summary = kernel.summarise(strip, kept);
            simd.store(&largest[i * pitch + strip.column], summary.largest);
            simd.store(&total[i * pitch + strip.column], summary.total);
          });
        }
      }
    });
  });
  if (pieces.empty()) return;

  merge_pieces(pieces, largest.data(), total.data(), pitch);
  torch::stable::parallel_for(0, bands * pieces.size(), 1, [&](int64_t from, int64_t to) {
    vectorized([&, kernel](auto simd) {
      for (int64_t i = from; i < to; ++i) {
        const Piece piece = pieces[i % pieces.size()];
        strips(simd, i / pieces.size(), piece.begin, piece.end, [&](auto strip) {
          const size_t at = piece.first * pitch + strip.column;
          using Vec = typename decltype(strip)::Vec;
          kernel.write(strip, Summary<Vec>{simd.load(&largest[at]), simd.load(&total[at])},
                       nullptr);
        });
      }
    });
  });
}

}  // namespace
}  // namespace extension_cpp
