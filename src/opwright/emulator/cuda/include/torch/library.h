// torch's header, with blocks that register in a private namespace. See operators.py.
#pragma once

#include_next <torch/library.h>

#undef TORCH_LIBRARY
#undef TORCH_LIBRARY_FRAGMENT
#undef TORCH_LIBRARY_IMPL
#undef TORCH_SELECTIVE_NAME
#undef TORCH_SELECTIVE_SCHEMA

#define TORCH_LIBRARY TORCH_LIBRARY_FRAGMENT
#define TORCH_LIBRARY_FRAGMENT(ns, m) \
  OPWRIGHT_LIBRARY(torch::Library, m, torch::Library::FRAGMENT, OPWRIGHT_PRIVATE(ns), std::nullopt)
#define TORCH_LIBRARY_IMPL(ns, key, m)                                            \
  OPWRIGHT_LIBRARY(torch::Library, m, torch::Library::IMPL, OPWRIGHT_PRIVATE(ns), \
                   c10::DispatchKey::key)
#define TORCH_SELECTIVE_NAME(name) name
#define TORCH_SELECTIVE_SCHEMA(schema) schema
