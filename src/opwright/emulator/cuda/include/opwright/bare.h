// Lets bare.py launch a kernel that has no launcher.
#pragma once

#include <string>

#include "opwright/language.h"

namespace opwright {

// bare.py reads a parameter's type from these words.
template <typename T>
std::string words_for() {
  if constexpr (std::is_pointer_v<T>) {
    using Element = std::remove_cv_t<std::remove_all_extents_t<std::remove_pointer_t<T>>>;
    return "* " + (std::is_pointer_v<Element> ? "int64" : words_for<Element>());
  } else if constexpr (std::is_enum_v<T>) {
    return words_for<std::underlying_type_t<T>>();
  } else if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_arithmetic_v<T>) {
    const char* kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
    return kind + std::to_string(8 * sizeof(T));
  } else {
    return __PRETTY_FUNCTION__;  // which holds the name of the type
  }
}

// Python hands over the bytes of each argument.
template <typename... Parameters>
bool list_kernel(const char* name, const char* names, void (*kernel)(Parameters...), Site site) {
  const std::string types = ((words_for<Parameters>() + "\n") + ... + std::string());
  const auto start = [](const BareKernel& kernel, void** arguments, Config config) {
    const Configured configured{config, kernel.site, kernel.name};
    Address::starters()[kernel.function](kernel.function, arguments, configured);
  };
  return list_kernel({name, names, types.c_str(), Address(kernel), start, site});
}

}  // namespace opwright
