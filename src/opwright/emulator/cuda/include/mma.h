// nvcuda::wmma. NVIDIA does not say which lane holds which element, and here it is as for mma.sync.
#pragma once

#include "cuda_bf16.h"
#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };
namespace precision {
struct tf32;
}

namespace emulated {

using opwright::ptx::Element, opwright::ptx::Role, opwright::ptx::Shape;

// clang-format off
template <class T> constexpr auto kElement = nullptr;
template <> inline constexpr auto kElement<__half> = Element::f16;
template <> inline constexpr auto kElement<__nv_bfloat16> = Element::bf16;
template <> inline constexpr auto kElement<precision::tf32> = Element::tf32;
template <> inline constexpr auto kElement<float> = Element::f32;
template <> inline constexpr auto kElement<double> = Element::f64;
template <> inline constexpr auto kElement<int> = Element::s32;
template <> inline constexpr auto kElement<signed char> = Element::s8;
template <> inline constexpr auto kElement<unsigned char> = Element::u8;
// clang-format on

constexpr bool exists(Role role, Shape s, Element e) {
  const bool sums = role == Role::C;
  if (s.m == 8 && s.n == 8 && s.k == 4) return e == Element::f64;
  if (s.m == 16 && s.n == 16 && s.k == 8) return e == (sums ? Element::f32 : Element::tf32);
  if (s.k != 16 || s.m * s.n != 256 || s.m < 8 || s.n < 8) return false;
  if (sums) return e == Element::f16 || e == Element::f32 || e == Element::s32;
  return e == Element::f16 || e == Element::bf16 || e == Element::s8 || e == Element::u8;
}

// A fragment's matrix, as it lies in memory.
struct Tile {
  Role role;
  Shape shape;
  Element element;
  int count;  // of a lane's elements
  bool is_col_major;
};

// Moves a tile between memory and the lanes, through the warp's room. With each access, eight
// groups of four lanes take a piece of eight rows, as ldmatrix does.
OPWRIGHT_UNCHECKED inline void transfer(Tile tile, char* elements, char* memory, size_t stride,
                                        bool stores) {
  using namespace opwright;
  const char* const name = stores ? "wmma::store_matrix_sync" : "wmma::load_matrix_sync";
  const int size = bits_of(tile.element) / 8, me = lane();
  const int rows = tile.role == Role::B ? tile.shape.k : tile.shape.m;
  const int columns = tile.role == Role::A ? tile.shape.k : tile.shape.n;
  const int width = size * (tile.is_col_major ? rows : columns), bytes = size * rows * columns;
  const int unit = tile.role == Role::C && size > 2 ? 8 : 4;
  const int across = min(width / unit, max(4, 32 * width / bytes)), pieces = width / unit / across;
  char* const room = static_cast<char*>(warp_room());
  const auto move_elements = [&]() OPWRIGHT_UNCHECKED {
    for (int i = 0; i < tile.count; ++i) {
      const auto [row, column] = place_of(tile.role, tile.shape, tile.element, me, i);
      char* at =
          room + (tile.is_col_major ? column * width + row * size : row * width + column * size);
      for (int k = 0; k < size; ++k)
        stores ? at[k] = elements[i * size + k] : elements[i * size + k] = at[k];
    }
  };

  if (stores) move_elements();
  expect_same_in_warp(warp_instruction(name, uintptr_t(memory), true), "the pointer");
  expect_same_in_warp(warp_instruction(name, stride, false), "the leading dimension");
  expect_leading_dimension(stride * size);
  expect_alignment(memory, width < 32 ? width : 32, "a tile for wmma");
  for (int i = 0; i < bytes / unit / 32; ++i) {
    const int row = i / pieces * (32 / across) + me / across;
    const int byte = (i % pieces * across + me % across) * unit;
    char *there = memory + row * stride * size + byte, *here = room + row * width + byte;
    stores ? write_tile(there, here, unit) : read_tile(here, there, unit);
  }
  if (!stores) warp_instruction(name, 0, true), move_elements();
}

}  // namespace emulated

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct alignas(8) fragment {
  using element_type = T;
  using storage_element_type = std::conditional_t<std::is_same_v<T, precision::tf32>, float, T>;
  using Role = emulated::Role;
  static constexpr Role kRole = std::is_same_v<Use, matrix_a>   ? Role::A
                                : std::is_same_v<Use, matrix_b> ? Role::B
                                                                : Role::C;
  static constexpr emulated::Element kElement = emulated::kElement<T>;
  static_assert(emulated::exists(kRole, {kM, kN, kK}, kElement) &&
                    std::is_void_v<Layout> == (kRole == Role::C),
                "wmma has no fragment of this shape, type and layout");
  enum {  // an operand of halves has 16, some of which are there twice
    num_elements = kRole == Role::C ? kM * kN / 32
    : std::is_same_v<T, __half>     ? 16
                                    : kK * (kRole == Role::A ? kM : kN) / 32,
    num_storage_elements = num_elements
  };
  storage_element_type x[num_elements];

  static constexpr emulated::Tile tile(bool is_col_major = std::is_same_v<Layout, col_major>) {
    return {kRole, {kM, kN, kK}, kElement, num_elements, is_col_major};
  }
};

template <class Fragment>
OPWRIGHT_INLINE void fill_fragment(Fragment& f,
                                   const typename Fragment::storage_element_type& value) {
  for (auto& element : f.x) element = value;
}

template <class Fragment>
  requires(Fragment::kRole != emulated::Role::C)
OPWRIGHT_INLINE void load_matrix_sync(Fragment& f,
                                      const typename Fragment::storage_element_type* from,
                                      unsigned stride) {
  emulated::transfer(f.tile(), (char*)f.x, (char*)from, stride, false);
}

template <int kM, int kN, int kK, class T>
OPWRIGHT_INLINE void load_matrix_sync(fragment<accumulator, kM, kN, kK, T>& f, const T* from,
                                      unsigned stride, layout_t layout) {
  emulated::transfer(f.tile(layout == mem_col_major), (char*)f.x, (char*)from, stride, false);
}

template <int kM, int kN, int kK, class T>
OPWRIGHT_INLINE void store_matrix_sync(T* to, const fragment<accumulator, kM, kN, kK, T>& f,
                                       unsigned stride, layout_t layout) {
  emulated::transfer(f.tile(layout == mem_col_major), (char*)f.x, (char*)to, stride, true);
}

template <int kM, int kN, int kK, class D, class T, class C, class LayoutA, class LayoutB>
OPWRIGHT_INLINE void mma_sync(fragment<accumulator, kM, kN, kK, D>& d,
                              const fragment<matrix_a, kM, kN, kK, T, LayoutA>& a,
                              const fragment<matrix_b, kM, kN, kK, T, LayoutB>& b,
                              const fragment<accumulator, kM, kN, kK, C>& c,
                              bool saturates = false) {
  static_assert(std::is_integral_v<T> == std::is_integral_v<D> &&
                    std::is_integral_v<T> == std::is_integral_v<C> &&
                    (std::is_same_v<T, __half> || (sizeof(D) > 2 && sizeof(C) > 2)),
                "wmma cannot add products of this type in that accumulator");
  opwright::ptx::multiply("wmma::mma_sync", {kM, kN, kK}, {a.x, a.kElement}, {b.x, b.kElement},
                          {c.x, c.kElement}, d.x, d.kElement, saturates);
}

OPWRIGHT_INLINE float __float_to_tf32(float x) {
  using namespace opwright::ptx;
  return __uint_as_float(cvt_<rna_, tf32, f32>(__float_as_uint(x)));
}

}  // namespace nvcuda::wmma
