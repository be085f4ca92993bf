// A reduction over a tile or a coalesced group, and the operations that it takes.
#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

// clang-format off
#define OPWRIGHT_GROUP_OPERATION(name, result)                                                     \
  template <class T> struct name { T operator()(T a, T b) const { return result; } };
OPWRIGHT_GROUP_OPERATION(plus, a + b)             OPWRIGHT_GROUP_OPERATION(bit_and, a & b)
OPWRIGHT_GROUP_OPERATION(less, b < a ? b : a)     OPWRIGHT_GROUP_OPERATION(bit_or, a | b)
OPWRIGHT_GROUP_OPERATION(greater, a < b ? b : a)  OPWRIGHT_GROUP_OPERATION(bit_xor, a ^ b);
// clang-format on

template <class T, class Operation>
OPWRIGHT_INLINE auto reduce(const coalesced_group& group, T value, Operation operation,
                            OPWRIGHT_SITE) {
  decltype(operation(value, value)) result = value;
  result = group.lanes.reduce("reduce", result, operation, group.size(), site);
  return group.lanes.read("reduce", result, 0, site);
}

}  // namespace cooperative_groups
