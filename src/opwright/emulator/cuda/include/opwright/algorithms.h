// How CUB's device-wide algorithms and Thrust's run: as kernels, so that they get the same checks.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>

#include "../cuda_runtime.h"

namespace opwright {

template <class Body>
void launch_body(const char* name, Config config, const Body& body) {
  const auto run = [](const void* given) { (*static_cast<const Body*>(given))(); };
  launch({config, name, {}, nullptr, run, &body, sizeof body, true});
}

// One thread does all the work. `body` must capture by value.
template <class Body>
auto run_once(const char* name, cudaStream_t stream, Body body) {
  std::optional<decltype(body())> result;
  launch_body(name, {1, 1, 0, stream}, [=, answer = &result]() __attribute__((flatten)) {
    auto [own, place] = std::pair(body, answer);
    enter_kernel(name);
    const auto value = own();
    leave_kernel();
    if (!*place) place->emplace(value);  // the launch may be repeated with other pointers
  });
  return result.value_or(decltype(body()){});  // it has none after a fault that was excused
}

// A thread for each index, so that races between them are found.
template <class Body>
void run_each(const char* name, cudaStream_t stream, int64_t count, Body body) {
  if (count <= 0) return;
  launch_body(name, {(count + 255) / 256, 256, 0, stream}, [=]() __attribute__((flatten)) {
    auto [own, end] = std::pair(body, count);
    enter_kernel(name);
    if (const int64_t i = int64_t{blockIdx.x} * 256 + threadIdx.x; i < end) own(i);
  });
}

template <class Iterator>
using ValueOf = std::remove_cv_t<typename std::iterator_traits<Iterator>::value_type>;

template <class T>
struct Scratch {
  T* const at;
  explicit Scratch(size_t count) : at(static_cast<T*>(scratch(count * sizeof(T)))) {}
  template <class Iterator>
  Scratch(Iterator from, size_t count) : Scratch(count) {
    for (size_t i = 0; i < count; ++i) new (at + i) T(from[i]);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { free_scratch(at); }
};

// A stable sort. Without values, pass nullptr twice.
template <class Keys, class NewKeys, class Values, class NewValues, class Less>
void sort_into(Keys keys, NewKeys new_keys, Values values, NewValues new_values, int64_t count,
               Less less) {
  const Scratch<ValueOf<Keys>> old(keys, count);
  const Scratch<int64_t> order(count);
  std::iota(order.at, order.at + count, 0);
  std::sort(order.at, order.at + count, [&](int64_t a, int64_t b) {
    return a < b ? !less(old.at[b], old.at[a]) : a != b && less(old.at[a], old.at[b]);
  });
  for (int64_t i = 0; i < count; ++i) new_keys[i] = old.at[order.at[i]];
  if constexpr (!std::is_null_pointer_v<Values>) {
    const Scratch<ValueOf<Values>> old_values(values, count);
    for (int64_t i = 0; i < count; ++i) new_values[i] = old_values.at[order.at[i]];
  }
}

// With a `start`, it is exclusive. Returns the end of the output, which may be the input.
template <class Sum, class In, class Out, class Operation>
Out scan_into(In in, Out out, int64_t count, Operation operation, std::optional<Sum> start = {}) {
  std::optional<Sum> sum = start;
  for (int64_t i = 0; i < count; ++i) {
    const Sum next = sum ? Sum(operation(*sum, in[i])) : Sum(in[i]);
    out[i] = start ? *sum : next;
    sum = next;
  }
  return out + count;
}

// Folds the values of each run of equal keys, and returns the number of runs.
template <class Sum, class Keys, class NewKeys, class Values, class Sums, class Equal,
          class Operation>
int64_t fold_runs(Keys keys, NewKeys new_keys, Values values, Sums sums, int64_t count, Equal equal,
                  Operation operation) {
  int64_t runs = 0;
  for (int64_t i = 0; i < count; ++runs) {
    const ValueOf<Keys> key = keys[i];
    Sum sum = values[i];
    while (++i < count && equal(key, keys[i])) sum = operation(sum, values[i]);
    new_keys[runs] = key, sums[runs] = sum;
  }
  return runs;
}

}  // namespace opwright
