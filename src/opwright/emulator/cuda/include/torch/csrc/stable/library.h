// torch's header, with blocks that register in a private namespace. See operators.py.
#pragma once

#include_next <torch/csrc/stable/library.h>

#undef STABLE_TORCH_LIBRARY
#undef STABLE_TORCH_LIBRARY_FRAGMENT
#undef STABLE_TORCH_LIBRARY_IMPL

#define OPWRIGHT_STABLE(kind, ns, key, m)                   \
  OPWRIGHT_LIBRARY(torch::stable::detail::StableLibrary, m, \
                   torch::stable::detail::StableLibrary::Kind::kind, OPWRIGHT_PRIVATE(ns), key)
#define STABLE_TORCH_LIBRARY STABLE_TORCH_LIBRARY_FRAGMENT
#define STABLE_TORCH_LIBRARY_FRAGMENT(ns, m) OPWRIGHT_STABLE(FRAGMENT, ns, nullptr, m)
#define STABLE_TORCH_LIBRARY_IMPL(ns, key, m) OPWRIGHT_STABLE(IMPL, ns, C10_STRINGIZE(key), m)
