// __half and __half2.
#pragma once

#include "opwright/small_float.h"

struct __nv_bfloat16;

#define __H1 __half
#define __H2 __half2
#define __H_TYPE(after) __half##after
#define __H_NAME(before, after) before##half##after
#define __H_FORMAT opwright::Float16
#define __H_OTHER __nv_bfloat16
#ifndef __CUDA_NO_HALF_CONVERSIONS__
#define __H_CONVERSIONS
#endif
#ifndef __CUDA_NO_HALF_OPERATORS__
#define __H1_OPERATORS
#endif
#ifndef __CUDA_NO_HALF2_OPERATORS__
#define __H2_OPERATORS
#endif
#include "opwright/float16.h"

using half = __half;
using half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;

OPWRIGHT_INLINE __half2 __half2half2(__half a) {
  return {a, a};
}

#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(1)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
