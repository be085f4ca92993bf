// Scans over a tile or a coalesced group.
#pragma once

#include "reduce.h"

namespace cooperative_groups {

template <class T, class Operation = plus<T>>
OPWRIGHT_INLINE auto inclusive_scan(const coalesced_group& group, T value, Operation operation = {},
                                    OPWRIGHT_SITE) {
  return group.lanes.scan<decltype(operation(value, value))>("scan", value, operation, site);
}

// The first thread gets a zero, whatever the operation.
template <class T, class Operation = plus<T>>
OPWRIGHT_INLINE auto exclusive_scan(const coalesced_group& group, T value, Operation operation = {},
                                    OPWRIGHT_SITE) {
  auto before = group.shfl_up(inclusive_scan(group, value, operation, site), 1, site);
  return group.thread_rank() ? before : decltype(before){};
}

}  // namespace cooperative_groups
