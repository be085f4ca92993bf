// The intrinsics over cp.async. The last `zeros` bytes are not read.
#pragma once

#include "cuda_runtime.h"

OPWRIGHT_INLINE void __pipeline_memcpy_async(void* to, const void* from, size_t bytes,
                                             size_t zeros = 0) {
  opwright::copy_async(to, opwright::from_global(uintptr_t(from)), bytes, bytes - zeros);
}

OPWRIGHT_INLINE void __pipeline_commit() {
  opwright::commit_copies();
}

OPWRIGHT_INLINE void __pipeline_wait_prior(size_t groups) {
  opwright::wait_for_copies(groups);
}
