// Thrust's tuples, function objects, pointers and iterators.
#pragma once

#include <cuda/functional>
#include <iterator>
#include <tuple>

#include "../opwright/runtime.h"

#define THRUST_VERSION 300001

namespace thrust {

using ::cuda::maximum, ::cuda::minimum;
using std::advance, std::distance, std::max, std::min, std::swap;
using std::divides, std::minus, std::modulus, std::multiplies, std::negate, std::plus;
using std::equal_to, std::greater, std::greater_equal, std::less, std::less_equal;
using std::get, std::make_pair, std::make_tuple, std::pair, std::tie, std::tuple;
using std::iterator_traits, std::make_reverse_iterator, std::reverse_iterator;
using std::logical_and, std::logical_not, std::logical_or, std::not_equal_to;
using std::tuple_element, std::tuple_size;

// clang-format off
template <class T = void> struct identity : std::identity {};
template <class A, class R> struct unary_function {};
template <class A, class B, class R> struct binary_function {};
struct use_default;

namespace detail {

// Whose memory an iterator goes through. Of two, the greater counts.
enum Side { Either, Host, Device };
template <class T> constexpr Side side_of() {
  if constexpr (requires { T::kSide; }) return T::kSide;
  else if constexpr (requires(T reverse) { typename T::iterator_type; reverse.base(); }) return side_of<typename T::iterator_type>();
  else return std::input_or_output_iterator<T> ? Host : Either;
}

struct Anything { template <class T> void operator=(const T&) const {} };

// An iterator that has gone `offset` steps. `Self` says what lies there, with at(offset), and may
// say with origin() where it started.
template <class Self, class Value, class Reference, Side kWhere>
struct Iterator {
  using value_type = std::remove_cv_t<Value>;
  using reference = Reference;
  using pointer = void;
  using difference_type = ptrdiff_t;
  using iterator_category = std::random_access_iterator_tag;
  static constexpr Side kSide = kWhere;
  ptrdiff_t offset = 0;

  Reference operator[](ptrdiff_t i) const { return static_cast<const Self&>(*this).at(offset + i); }
  Reference operator*() const { return (*this)[0]; }
  Self& operator+=(ptrdiff_t n) { return offset += n, static_cast<Self&>(*this); }
  Self& operator-=(ptrdiff_t n) { return *this += -n; }
  Self& operator++() { return *this += 1; }
  Self& operator--() { return *this -= 1; }
  Self operator++(int) { return ++*this - 1; }
  Self operator--(int) { return --*this + 1; }
  friend Self operator+(Self a, ptrdiff_t n) { return a += n; }
  friend Self operator+(ptrdiff_t n, Self a) { return a += n; }
  friend Self operator-(Self a, ptrdiff_t n) { return a -= n; }
  friend ptrdiff_t operator-(const Self& a, const Self& b) { return a.origin() - b.origin() + a.offset - b.offset; }
  friend bool operator==(const Self& a, const Self& b) { return a - b == 0; }
  friend auto operator<=>(const Self& a, const Self& b) { return a - b <=> 0; }
  int origin() const { return 0; }
};

template <class It> using ValueOf = typename std::iterator_traits<It>::value_type;
template <class It> using ReferenceOf = typename std::iterator_traits<It>::reference;
template <class Given, class Usual> using Or = std::conditional_t<std::is_same_v<Given, use_default>, Usual, Given>;

}  // namespace detail

// The host may use an element, which on a GPU is copied for it.
template <class T>
struct device_ptr : detail::Iterator<device_ptr<T>, T, T&, detail::Device> {
  T* start = nullptr;
  device_ptr() = default;
  explicit device_ptr(T* start) : start(start) {}
  template <class U> requires std::is_convertible_v<U*, T*> device_ptr(device_ptr<U> other) : start(other.start + other.offset) {}
  T* get() const { return opwright::forget_fetched_elements(), start + this->offset; }  // a raw one is not the host's
  explicit operator bool() const { return start; }
  T* origin() const { return start; }
  T& at(ptrdiff_t i) const { return opwright::fetch_element(start + i, sizeof(T)), start[i]; }
};
template <class T> device_ptr<T> device_pointer_cast(T* p) { return device_ptr<T>(p); }
template <class T> device_ptr<T> device_pointer_cast(device_ptr<T> p) { return p; }
template <class T> T* raw_pointer_cast(device_ptr<T> p) { return p.get(); }
template <class T> T* raw_pointer_cast(T* p) { return p; }

template <class T>
struct counting_iterator : detail::Iterator<counting_iterator<T>, T, T, detail::Either> {
  T first{};
  counting_iterator() = default;
  explicit counting_iterator(T first) : first(first) {}
  ptrdiff_t origin() const { return first; }
  T at(ptrdiff_t i) const { return first + i; }
};

template <class T>
struct constant_iterator : detail::Iterator<constant_iterator<T>, T, T, detail::Either> {
  T value{};
  constant_iterator() = default;
  explicit constant_iterator(T value, ptrdiff_t offset = 0) : value(value) { this->offset = offset; }
  T at(ptrdiff_t) const { return value; }
};

template <class System = use_default>
struct discard_iterator : detail::Iterator<discard_iterator<System>, detail::Anything, detail::Anything, detail::Either> {
  detail::Anything at(ptrdiff_t) const { return {}; }
};

template <class Function, class It, class Reference = use_default, class Value = use_default,
          class Result = detail::Or<Reference, std::invoke_result_t<Function&, detail::ReferenceOf<It>>>>
struct transform_iterator : detail::Iterator<transform_iterator<Function, It, Reference, Value>, std::remove_reference_t<Result>, Result, detail::side_of<It>()> {
  It from;
  mutable Function function;
  transform_iterator(It from, Function function) : from(from), function(function) {}
  transform_iterator(const transform_iterator&) = default;
  transform_iterator& operator=(const transform_iterator& other) { return *new (this) transform_iterator(other); }  // a lambda has no `=`
  It origin() const { return from; }
  It base() const { return from + this->offset; }
  Result at(ptrdiff_t i) const { return function(from[i]); }
};

template <class It, class Indices>
struct permutation_iterator : detail::Iterator<permutation_iterator<It, Indices>, detail::ValueOf<It>, detail::ReferenceOf<It>, std::max(detail::side_of<It>(), detail::side_of<Indices>())> {
  It from;
  Indices indices;
  permutation_iterator(It from, Indices indices) : from(from), indices(indices) {}
  Indices origin() const { return indices; }
  detail::ReferenceOf<It> at(ptrdiff_t i) const { return from[indices[i]]; }
};

template <class Tuple> struct zip_iterator;
template <class... Its>
struct zip_iterator<tuple<Its...>> : detail::Iterator<zip_iterator<tuple<Its...>>, tuple<detail::ValueOf<Its>...>, tuple<detail::ReferenceOf<Its>...>, std::max({detail::side_of<Its>()...})> {
  tuple<Its...> all;
  zip_iterator() = default;
  zip_iterator(tuple<Its...> all) : all(all) {}
  auto origin() const { return get<0>(all); }
  auto get_iterator_tuple() const { return std::apply([&](auto... each) { return tuple(each + this->offset...); }, all); }
  auto at(ptrdiff_t i) const { return std::apply([=](auto... each) { return tuple<detail::ReferenceOf<Its>...>(each[i]...); }, all); }
};

template <class T> auto make_counting_iterator(T first) { return counting_iterator<T>(first); }
template <class T> auto make_constant_iterator(T value, ptrdiff_t offset = 0) { return constant_iterator<T>(value, offset); }
inline auto make_discard_iterator() { return discard_iterator<>(); }
template <class It, class F> auto make_transform_iterator(It from, F f) { return transform_iterator<F, It>(from, f); }
template <class It, class I> auto make_permutation_iterator(It from, I indices) { return permutation_iterator<It, I>(from, indices); }
template <class... Its> auto make_zip_iterator(tuple<Its...> all) { return zip_iterator<tuple<Its...>>(all); }
template <class... Its> auto make_zip_iterator(Its... all) { return make_zip_iterator(tuple(all...)); }
// clang-format on

}  // namespace thrust
