// Thrust's device_vector and host_vector.
#pragma once

#include <vector>

#include "iterators.h"

namespace thrust {

// An element of a vector. Its address is a device_ptr.
template <class T>
struct device_reference {
  device_ptr<T> at;
  operator T&() const { return *at; }
  device_ptr<T> operator&() const { return at; }
  device_reference& operator=(const device_reference& other) { return *at = *other.at, *this; }
  // clang-format off
#define OPWRIGHT_UPDATE(op) device_reference& operator op(const T& value) { return *at op value, *this; }
  OPWRIGHT_UPDATE(=) OPWRIGHT_UPDATE(+=) OPWRIGHT_UPDATE(-=) OPWRIGHT_UPDATE(*=) OPWRIGHT_UPDATE(/=);
  // clang-format on
};

template <class T, class Allocator = void>
class device_vector {
 public:
  using value_type = T;
  using iterator = device_ptr<T>;
  using const_iterator = device_ptr<const T>;
  using pointer = iterator;

  device_vector() = default;
  explicit device_vector(size_t size, const T& value = T()) { resize(size, value); }
  template <std::input_iterator It>
  device_vector(It first, It last) {
    assign(first, last);
  }
  device_vector(std::initializer_list<T> all) : device_vector(all.begin(), all.end()) {}
  device_vector(const device_vector& other) : device_vector(other.begin(), other.end()) {}
  device_vector(device_vector&& other) noexcept { swap(other); }
  template <class U, class A>
  device_vector(const std::vector<U, A>& other) : device_vector(other.begin(), other.end()) {}
  device_vector& operator=(device_vector other) { return swap(other), *this; }
  ~device_vector() { opwright::release(memory_); }

  template <class It>
  void assign(It first, It last) {
    device_vector fresh(last - first);
    std::copy(first, last, fresh.begin());
    swap(fresh);
  }

  // It has no spare room until it shrinks, so that an overrun is found.
  void resize(size_t size, T value = T()) {
    if (size <= size_) return void(size_ = size);
    device_vector old = std::move(*this);
    memory_ = static_cast<T*>(opwright::allocate(size * sizeof(T))), size_ = size;
    for (size_t i = 0; i < size; ++i) new (&begin()[i]) T(i < old.size_ ? old.begin()[i] : value);
  }

  // clang-format off
  void swap(device_vector& other) { std::swap(memory_, other.memory_), std::swap(size_, other.size_); }
  void push_back(const T& value) { resize(size_ + 1, value); }
  void clear() { resize(0); }
  void reserve(size_t) {}
  void shrink_to_fit() {}
  iterator erase(iterator first, iterator last) {
    const size_t at = first - begin();
    return resize(std::copy(last, end(), first) - begin()), begin() + at;
  }
  size_t size() const { return size_; }
  bool empty() const { return !size_; }
#define OPWRIGHT_ELEMENTS(qualifier)                                                               \
  device_ptr<qualifier T> data() qualifier { return device_ptr<qualifier T>(memory_); }            \
  device_ptr<qualifier T> begin() qualifier { return data(); }                                     \
  device_ptr<qualifier T> end() qualifier { return data() + size_; }                               \
  auto rbegin() qualifier { return std::make_reverse_iterator(end()); }                            \
  auto rend() qualifier { return std::make_reverse_iterator(begin()); }                            \
  device_reference<qualifier T> operator[](size_t i) qualifier { return {data() + i}; }            \
  auto front() qualifier { return (*this)[0]; }                                                    \
  auto back() qualifier { return (*this)[size_ - 1]; }
  OPWRIGHT_ELEMENTS() OPWRIGHT_ELEMENTS(const)
  const_iterator cbegin() const { return begin(); }
  const_iterator cend() const { return end(); }
  // clang-format on

 private:
  T* memory_ = nullptr;
  size_t size_ = 0;
};

template <class T>
struct host_vector : std::vector<T> {
  using std::vector<T>::vector;
  host_vector(const std::vector<T>& other) : std::vector<T>(other) {}
  host_vector(const device_vector<T>& other) : std::vector<T>(other.begin(), other.end()) {}
};

}  // namespace thrust
