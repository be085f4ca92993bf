// __nv_bfloat16 and __nv_bfloat162.
#pragma once

#include "cuda_fp16.h"

#define __H1 __nv_bfloat16
#define __H2 __nv_bfloat162
#define __H_TYPE(after) __nv_bfloat16##after
#define __H_NAME(before, after) before##bfloat16##after
#define __H_FORMAT opwright::BrainFloat16
#define __H_OTHER __half
#ifndef __CUDA_NO_BFLOAT16_CONVERSIONS__
#define __H_CONVERSIONS
#endif
#ifndef __CUDA_NO_BFLOAT16_OPERATORS__
#define __H1_OPERATORS
#endif
#ifndef __CUDA_NO_BFLOAT162_OPERATORS__
#define __H2_OPERATORS
#endif
#include "opwright/float16.h"

using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

OPWRIGHT_INLINE __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 a) {
  return {a, a};
}

#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_NEG_ZERO_BF16 __ushort_as_bfloat16(0x8000)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MIN_DENORM_BF16 __ushort_as_bfloat16(1)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
