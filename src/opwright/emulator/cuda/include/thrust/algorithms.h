// Thrust's everyday algorithms. Each of its other headers leads here.
#pragma once

#include "../opwright/algorithms.h"
#include "vectors.h"

// clang-format off
namespace thrust {
namespace detail {

struct Policy {
  Side side;
  cudaStream_t stream = nullptr;
  Policy on(cudaStream_t chosen) const { return {side, chosen}; }
  template <class Allocator> Policy operator()(Allocator&&) const { return *this; }

  // In a kernel, the calling thread does the work.
  bool launches() const { return side != Host && !opwright::runs_on_device(); }
  auto once(const char* name, auto body) const { return launches() ? opwright::run_once(name, stream, body) : body(); }
  void each(const char* name, int64_t count, auto body) const {
    if (launches()) return opwright::run_each(name, stream, count, body);
    for (int64_t i = 0; i < count; ++i) body(i);
  }
};

// For an algorithm that returns an iterator, which lies some steps after `first`.
template <class It> auto steps(Policy policy, const char* name, It first, auto body) {
  return first + policy.once(name, [=]() mutable { return ptrdiff_t(body() - first); });
}

}  // namespace detail

constexpr detail::Policy device{detail::Device}, host{detail::Host}, seq{detail::Host};
namespace cuda { constexpr detail::Policy par = device, par_nosync = device; }
namespace system { namespace cuda = ::thrust::cuda; }

#define OPWRIGHT_POLICY detail::Policy policy
#define OPWRIGHT_EACH(name, count, ...) policy.each("thrust::" #name, count, [=](int64_t i) mutable { __VA_ARGS__; })
#define OPWRIGHT_ONCE(name, ...) policy.once("thrust::" #name, [=]() mutable { return __VA_ARGS__; })
#define OPWRIGHT_UP_TO(name, first, ...) detail::steps(policy, "thrust::" #name, first, [=]() mutable { return __VA_ARGS__; })

// ---- A thread for each element ----
template <class It> It for_each(OPWRIGHT_POLICY, It first, It last, auto f) { return OPWRIGHT_EACH(for_each, last - first, f(first[i])), last; }
template <class It> It for_each_n(OPWRIGHT_POLICY, It first, int64_t n, auto f) { return thrust::for_each(policy, first, first + n, f); }
template <class It> void fill(OPWRIGHT_POLICY, It first, It last, auto value) { OPWRIGHT_EACH(fill, last - first, first[i] = value); }
template <class It> It fill_n(OPWRIGHT_POLICY, It first, int64_t n, auto value) { return thrust::fill(policy, first, first + n, value), first + n; }
template <class It> void tabulate(OPWRIGHT_POLICY, It first, It last, auto f) { OPWRIGHT_EACH(tabulate, last - first, first[i] = f(i)); }
template <class It, class T = int> void sequence(OPWRIGHT_POLICY, It first, It last, T start = 0, T step = 1) { OPWRIGHT_EACH(sequence, last - first, first[i] = start + step * i); }
template <class It> void reverse(OPWRIGHT_POLICY, It first, It last) {
  OPWRIGHT_EACH(reverse, (last - first) / 2, const opwright::ValueOf<It> own = first[i]; first[i] = last[-1 - i], last[-1 - i] = own);
}
template <class It, class T> void replace(OPWRIGHT_POLICY, It first, It last, T old, T value) { OPWRIGHT_EACH(replace, last - first, if (first[i] == old) first[i] = value); }
template <class It> auto copy(OPWRIGHT_POLICY, It first, It last, auto out) { return OPWRIGHT_EACH(copy, last - first, out[i] = first[i]), out + (last - first); }
template <class It> auto transform(OPWRIGHT_POLICY, It first, It last, auto out, auto f) { return OPWRIGHT_EACH(transform, last - first, out[i] = f(first[i])), out + (last - first); }
template <class It> auto transform(OPWRIGHT_POLICY, It first, It last, auto second, auto out, auto f) { return OPWRIGHT_EACH(transform, last - first, out[i] = f(first[i], second[i])), out + (last - first); }
template <class It> auto gather(OPWRIGHT_POLICY, It map, It last, auto from, auto out) { return OPWRIGHT_EACH(gather, last - map, out[i] = from[map[i]]), out + (last - map); }
template <class It> void scatter(OPWRIGHT_POLICY, It first, It last, auto map, auto out) { OPWRIGHT_EACH(scatter, last - first, out[map[i]] = first[i]); }
#define OPWRIGHT_SEARCH(name)                                                                      \
  template <class It, class Less = less<>> It name(OPWRIGHT_POLICY, It first, It last, auto value, Less less = {}) { \
    return OPWRIGHT_UP_TO(name, first, std::name(first, last, value, less));                       \
  }                                                                                                \
  template <class It, class Values, class Less = less<>> auto name(OPWRIGHT_POLICY, It first, It last, Values values, Values end, auto out, Less less = {}) { \
    return OPWRIGHT_EACH(name, end - values, out[i] = std::name(first, last, values[i], less) - first), out + (end - values); \
  }
OPWRIGHT_SEARCH(lower_bound) OPWRIGHT_SEARCH(upper_bound)

// ---- One thread for all ----
template <class It, class T = opwright::ValueOf<It>, class Op = plus<>> T reduce(OPWRIGHT_POLICY, It first, It last, T start = {}, Op op = {}) { return OPWRIGHT_ONCE(reduce, std::accumulate(first, last, start, op)); }
template <class It> auto transform_reduce(OPWRIGHT_POLICY, It first, It last, auto f, auto start, auto op) {
  return thrust::reduce(policy, make_transform_iterator(first, f), make_transform_iterator(last, f), start, op);
}
template <class It> auto inner_product(OPWRIGHT_POLICY, It first, It last, auto second, auto start) { return OPWRIGHT_ONCE(inner_product, std::inner_product(first, last, second, start)); }
template <class It> bool equal(OPWRIGHT_POLICY, It first, It last, auto second) { return OPWRIGHT_ONCE(equal, std::equal(first, last, second)); }
#define OPWRIGHT_ANSWER(name) template <class It> auto name(OPWRIGHT_POLICY, It first, It last, auto... rest) { return OPWRIGHT_ONCE(name, std::name(first, last, rest...)); }
OPWRIGHT_ANSWER(count) OPWRIGHT_ANSWER(count_if) OPWRIGHT_ANSWER(all_of) OPWRIGHT_ANSWER(any_of) OPWRIGHT_ANSWER(none_of) OPWRIGHT_ANSWER(is_sorted)
#define OPWRIGHT_PLACE(name) template <class It> It name(OPWRIGHT_POLICY, It first, It last, auto... rest) { return OPWRIGHT_UP_TO(name, first, std::name(first, last, rest...)); }
OPWRIGHT_PLACE(min_element) OPWRIGHT_PLACE(max_element) OPWRIGHT_PLACE(find) OPWRIGHT_PLACE(find_if)
OPWRIGHT_PLACE(remove) OPWRIGHT_PLACE(remove_if) OPWRIGHT_PLACE(unique)
template <class It> auto copy_if(OPWRIGHT_POLICY, It first, It last, auto stencil, auto out, auto keeps) {
  return detail::steps(policy, "thrust::copy_if", out, [=]() mutable {
    auto end = out;
    for (int64_t i = 0; i < last - first; ++i) if (keeps(stencil[i])) *end++ = first[i];
    return end;
  });
}
template <class It> auto copy_if(OPWRIGHT_POLICY, It first, It last, auto out, auto keeps) { return thrust::copy_if(policy, first, last, first, out, keeps); }
template <class It> It remove_if(OPWRIGHT_POLICY, It first, It last, auto stencil, auto removes) { return thrust::copy_if(policy, first, last, stencil, first, std::not_fn(removes)); }
template <class It, class Op = plus<>> auto inclusive_scan(OPWRIGHT_POLICY, It first, It last, auto out, Op op = {}) {
  return OPWRIGHT_UP_TO(inclusive_scan, out, opwright::scan_into<opwright::ValueOf<It>>(first, out, last - first, op));
}
template <class It, class T = opwright::ValueOf<It>, class Op = plus<>> auto exclusive_scan(OPWRIGHT_POLICY, It first, It last, auto out, T start = {}, Op op = {}) {
  return OPWRIGHT_UP_TO(exclusive_scan, out, opwright::scan_into<T>(first, out, last - first, op, start));
}
template <class It, class Equal = equal_to<>, class Op = plus<>>
auto reduce_by_key(OPWRIGHT_POLICY, It first, It last, auto values, auto keys, auto sums, Equal equal = {}, Op op = {}) {
  const int64_t runs = OPWRIGHT_ONCE(reduce_by_key, opwright::fold_runs<opwright::ValueOf<decltype(values)>>(first, keys, values, sums, last - first, equal, op));
  return pair(keys + runs, sums + runs);
}
template <class It, class Equal = equal_to<>> auto unique_by_key(OPWRIGHT_POLICY, It first, It last, auto values, Equal equal = {}) {
  return thrust::reduce_by_key(policy, first, last, values, first, values, equal, [](auto kept, auto) { return kept; });
}
#define OPWRIGHT_SORT(name)                                                                        \
  template <class It, class Less = less<>> void name##_by_key(OPWRIGHT_POLICY, It first, It last, auto values, Less less = {}) { \
    OPWRIGHT_ONCE(name, (opwright::sort_into(first, first, values, values, last - first, less), 0)); \
  }                                                                                                \
  template <class It, class Less = less<>> void name(OPWRIGHT_POLICY, It first, It last, Less less = {}) { thrust::name##_by_key(policy, first, last, nullptr, less); }
OPWRIGHT_SORT(sort) OPWRIGHT_SORT(stable_sort)

// ---- With no policy, the iterators say where it runs ----
template <class It, class Out> auto copy(It first, It last, Out out) {
  const bool uses_host = detail::side_of<It>() == detail::Host || detail::side_of<Out>() == detail::Host;
  return thrust::copy(uses_host ? host : device, first, last, out);
}
template <class It> auto copy_n(It first, int64_t n, auto out) { return thrust::copy(first, first + n, out); }
template <class It> auto copy_n(OPWRIGHT_POLICY, It first, int64_t n, auto out) { return thrust::copy(policy, first, first + n, out); }
#define OPWRIGHT_ANYWHERE(name)                                                                    \
  template <class First, class... Rest> requires(!std::is_same_v<First, detail::Policy>) auto name(First first, Rest... rest) { \
    return thrust::name(detail::Policy{std::max({detail::side_of<First>(), detail::side_of<Rest>()...})}, first, rest...); \
  }
#define OPWRIGHT_FOUR(a, b, c, d) OPWRIGHT_ANYWHERE(a) OPWRIGHT_ANYWHERE(b) OPWRIGHT_ANYWHERE(c) OPWRIGHT_ANYWHERE(d)
OPWRIGHT_FOUR(for_each, for_each_n, fill, fill_n)  OPWRIGHT_FOUR(tabulate, sequence, reverse, replace)
OPWRIGHT_FOUR(transform, gather, scatter, copy_if)  OPWRIGHT_FOUR(lower_bound, upper_bound, find, find_if)
OPWRIGHT_FOUR(reduce, transform_reduce, inner_product, equal)  OPWRIGHT_FOUR(count, count_if, min_element, max_element)
OPWRIGHT_FOUR(all_of, any_of, none_of, is_sorted)  OPWRIGHT_FOUR(remove, remove_if, unique, unique_by_key)
OPWRIGHT_FOUR(sort, stable_sort, sort_by_key, stable_sort_by_key)
OPWRIGHT_ANYWHERE(inclusive_scan) OPWRIGHT_ANYWHERE(exclusive_scan) OPWRIGHT_ANYWHERE(reduce_by_key)

}  // namespace thrust
// clang-format on
