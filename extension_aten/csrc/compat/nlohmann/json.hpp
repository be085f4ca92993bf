// Support file: `opwright update` replaces it, unless you have edited it.
// torch's vmap headers include this JSON library, which torch's wheels do not ship. They name it
// only in functions that we never call, so these declarations are enough.
// If your project uses the real library, delete this file.

#pragma once

#include <string>

namespace nlohmann {

struct json {
  json();
  template <typename T>
  explicit json(const T& value);
  static json parse(const std::string& text);
  std::string dump() const;
  template <typename T>
  T get() const;
};

}  // namespace nlohmann
