// What functions.py and its helpers add to the variables and the loops of device code.
#pragma once

#include <array>
#include <new>
#include <type_traits>

#include "opwright/runtime.h"

namespace opwright {

// Gives each byte of a variable this value, but not its padding, which may be stored with the rest.
template <typename T>
[[gnu::always_inline]] inline void fill(T* variable, int byte);

// Clang has no __builtin_clear_padding, but __builtin_dump_struct calls this for each member.
struct FillMember {
  int byte;
  using Text = const char*;
  template <typename T>
  [[gnu::always_inline]] void operator()(Text, Text, Text, Text, T&& member) const {
    if constexpr (std::is_lvalue_reference_v<T>) {
      __builtin_memset(const_cast<std::remove_cvref_t<T>*>(&member), byte, sizeof member);
    } else {  // it gives the address of a member that it cannot print
      fill(const_cast<std::remove_cv_t<std::remove_pointer_t<T>>*>(member), byte);
    }
  }
  [[gnu::always_inline]] void operator()(const auto&...) const {}
};

template <typename T>
inline void fill(T* variable, int byte) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_memset(variable, byte, sizeof(T));
  __builtin_clear_padding(variable);
#else
  if constexpr (std::is_scalar_v<std::remove_all_extents_t<T>>) {
    __builtin_memset(variable, byte, sizeof(T));
  } else if constexpr (std::is_array_v<T>) {
    for (auto& element : *variable) fill(__builtin_addressof(element), byte);
  } else if constexpr (std::is_class_v<T> || std::is_union_v<T>) {
    __builtin_memset(variable, 0, sizeof(T));
    __builtin_dump_struct(variable, FillMember{byte});
  }
#endif
}

// A struct that gives some of its members an initial value, and may be constructed twice.
template <typename T>
concept PartlySet = std::is_trivially_copyable_v<T> && !std::is_trivial_v<T> && requires {
  new T;
  typename std::bool_constant<(T{}, true)>;
};

// For a local variable that has no initial value.
template <typename T>
[[gnu::always_inline]] constexpr void unset(T& variable, const char* name, Site site = {}) {
  using Plain = std::remove_cv_t<T>;
  using Element = std::remove_all_extents_t<Plain>;
  if (std::is_constant_evaluated() || (std::is_const_v<T> && !std::is_scalar_v<T>)) return;
  auto* const plain = const_cast<Plain*>(__builtin_addressof(variable));
  if constexpr (std::is_integral_v<Element>) {
    const Element value = unset_bits(name, site.file, site.line, true);
    for (size_t i = 0; i < sizeof(T) / sizeof value; ++i)
      static_cast<Element*>(static_cast<void*>(plain))[i] = value;
  } else if constexpr (std::is_trivial_v<Plain> || PartlySet<Element>) {
    fill(plain, unset_bits(name, site.file, site.line, false));
    if constexpr (PartlySet<Element>) ::new (plain) Plain;
  }
}

template <typename T>
[[gnu::always_inline]] constexpr void unset_if_scalar(T& variable, const char* name,
                                                      Site site = {}) {
  if constexpr (std::is_scalar_v<T>) unset(variable, name, site);
}

// The same for a member, in a constructor. It takes an address, because a member may be packed.
template <typename T>
[[gnu::always_inline]] constexpr void unset_member(const volatile void* member, const char* name,
                                                   Site site = {}) {
  if constexpr (std::is_trivial_v<T> && !std::is_empty_v<T> && requires {
                  T{};
                  requires sizeof(T) > 0;
                }) {
    if (std::is_constant_evaluated()) return;
    std::remove_cv_t<T> value{};
    unset(value, name, site);
    __builtin_memcpy(const_cast<void*>(member), &value, sizeof(T));
  }
}

// The same as an initial value, for the head of a `for` loop.
template <typename T>
[[gnu::always_inline]] constexpr T unset_value(const char* name, Site site = {}) {
  T value;
  return unset(value, name, site), value;
}

// Its argument is evaluated before any initialiser of a class that derives from it. It has a
// namespace of its own, so that a call with such a class does not find our functions.
namespace first {
template <int>
struct OpwrightBase {
  OpwrightBase() = default;
  constexpr explicit OpwrightBase(int) {}
};
}  // namespace first

// Holds a local array or struct between two margins, unless its elements point at one another.
template <typename T>
struct LocalArray {
  alignas(kLocalMargin) char room[sizeof(T) + 2 * kLocalMargin];
  T *declared, *value;
  [[gnu::always_inline]] constexpr LocalArray(T& array, const char* name)
      : declared(__builtin_addressof(array)), value(declared) {
    if (std::is_constant_evaluated()) return;
    if (!std::is_trivial_v<T> && points_into_itself((const void*)declared, sizeof(T))) return;
    __builtin_memcpy(room + kLocalMargin, (const void*)declared, sizeof(T));
    value = reinterpret_cast<T*>(enter_local_array(room, sizeof room, name) + kLocalMargin);
  }
  [[gnu::always_inline]] constexpr ~LocalArray() {
    if (value == declared) return;
    if constexpr (!std::is_trivially_destructible_v<T>) {
      __builtin_memcpy((void*)declared, (const void*)value, sizeof(T));
    }
    leave_local_array();
  }
};

// For what is neither an array nor a plain struct.
template <typename T>
  requires(!std::is_array_v<T> && !(std::is_class_v<T> && std::is_trivially_copyable_v<T>))
struct LocalArray<T> {
  std::remove_reference_t<T>* value;
  [[gnu::always_inline]] constexpr LocalArray(T& declared, const char*)
      : value(__builtin_addressof(declared)) {}
};

template <typename T>
constexpr size_t kLength = std::extent_v<T>;
template <typename T, size_t kCount>
constexpr size_t kLength<std::array<T, kCount>> = kCount;

// What subscripts.py puts round an index. A row that is not indexed further is only an address. By
// an old convention, a member `rest[1]` behind a pointer stands for an array of any length.
template <typename Indexed, bool kIsLast, bool kIsBehindPointer, typename Index>
[[gnu::always_inline]] constexpr Index within(const char* name, Index index) {
  using Array = std::remove_cvref_t<Indexed>;
  constexpr bool kIsExempt =
      (kIsLast && std::rank_v<Array> > 1) || (kIsBehindPointer && kLength<Array> == 1);
  if constexpr (kLength<Array> && !kIsExempt && std::is_integral_v<Index>) {
    if (size_t(index) >= kLength<Array>) bad_index(name, index, kLength<Array>);
  }
  return index;
}

// It lives for one turn of a loop.
struct Turn {
  uint64_t outer = 0;
  [[gnu::always_inline]] constexpr explicit Turn(unsigned loop) {
    if (!std::is_constant_evaluated() && counting) outer = enter_turn(loop);
  }
  [[gnu::always_inline]] constexpr ~Turn() {
    if (!std::is_constant_evaluated() && counting) leave_turn(outer);
  }
};

}  // namespace opwright
