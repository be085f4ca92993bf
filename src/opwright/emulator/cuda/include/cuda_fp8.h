// The 8-bit floats e4m3 and e5m2, alone and in packs of two and four.
#pragma once

#include "cuda_bf16.h"

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

// clang-format off
#define OPWRIGHT_TO_FP8(one, two, One, Two, value)                                                 \
  OPWRIGHT_INLINE __nv_fp8_storage_t one(One a, __nv_saturation_t saturate,                        \
                                         __nv_fp8_interpretation_t format) {                       \
    return format == __NV_E4M3 ? opwright::E4M3::encode(value, FE_TONEAREST, saturate)             \
                               : opwright::E5M2::encode(value, FE_TONEAREST, saturate);            \
  }                                                                                                \
  OPWRIGHT_INLINE __nv_fp8x2_storage_t two(Two a, __nv_saturation_t saturate,                      \
                                           __nv_fp8_interpretation_t format) {                     \
    return one(One{a.x}, saturate, format) | one(One{a.y}, saturate, format) << 8;                 \
  }
OPWRIGHT_TO_FP8(__nv_cvt_float_to_fp8, __nv_cvt_float2_to_fp8x2, float, float2, a)
OPWRIGHT_TO_FP8(__nv_cvt_double_to_fp8, __nv_cvt_double2_to_fp8x2, double, double2, a)
OPWRIGHT_TO_FP8(__nv_cvt_halfraw_to_fp8, __nv_cvt_halfraw2_to_fp8x2, __half_raw, __half2_raw,
                __half2float(a))
OPWRIGHT_TO_FP8(__nv_cvt_bfloat16raw_to_fp8, __nv_cvt_bfloat16raw2_to_fp8x2, __nv_bfloat16_raw,
                __nv_bfloat162_raw, __bfloat162float(a));
// clang-format on

OPWRIGHT_INLINE __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t a,
                                                   __nv_fp8_interpretation_t format) {
  return __float2half(format == __NV_E4M3 ? opwright::E4M3::decode(a) : opwright::E5M2::decode(a));
}

OPWRIGHT_INLINE __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t a,
                                                       __nv_fp8_interpretation_t format) {
  return {__nv_cvt_fp8_to_halfraw(a, format).x, __nv_cvt_fp8_to_halfraw(a >> 8, format).x};
}

namespace opwright {

// The constructors of the types saturate.
template <class Format, class T>
OPWRIGHT_INLINE unsigned pack_fp8(T a) {
  if constexpr (requires { a.w; }) {
    return pack_fp8<Format>(double2{a.x, a.y}) | pack_fp8<Format>(double2{a.z, a.w}) << 16;
  } else if constexpr (requires { a.y; }) {
    return pack_fp8<Format>(a.x) | pack_fp8<Format>(a.y) << 8;
  } else if constexpr (requires { typename T::Raw; }) {
    return pack_fp8<Format>(opwright_value(a));
  } else {
    return Format::encode(a, FE_TONEAREST, true);
  }
}

}  // namespace opwright

// clang-format off
#define OPWRIGHT_FP8_FROM(name, Format, T)                                                         \
  OPWRIGHT_INLINE explicit name(T a) : __x(opwright::pack_fp8<Format>(a)) {}
#define OPWRIGHT_FP8_TO(T, ...) OPWRIGHT_INLINE explicit operator T() const { return __VA_ARGS__; }
#define OPWRIGHT_FP8(One, Two, Four, Format)                                                       \
  struct One {                                                                                     \
    __nv_fp8_storage_t __x;                                                                        \
    One() = default;                                                                               \
    OPWRIGHT_FP8_FROM(One, Format, float)   OPWRIGHT_FP8_FROM(One, Format, double)                 \
    OPWRIGHT_FP8_FROM(One, Format, __half)  OPWRIGHT_FP8_FROM(One, Format, __nv_bfloat16)          \
    template <class T> requires std::is_integral_v<T> OPWRIGHT_FP8_FROM(One, Format, T)            \
    template <class T> requires std::is_integral_v<T>                                              \
    OPWRIGHT_FP8_TO(T, opwright::to_integer<T>(Format::decode(__x), FE_TOWARDZERO))                \
    OPWRIGHT_FP8_TO(bool, __x & 0x7f)                                                              \
    OPWRIGHT_FP8_TO(float, Format::decode(__x))                                                    \
    OPWRIGHT_FP8_TO(double, Format::decode(__x))                                                   \
    OPWRIGHT_FP8_TO(__half, __float2half(Format::decode(__x)))                                     \
    OPWRIGHT_FP8_TO(__nv_bfloat16, __float2bfloat16(Format::decode(__x)))                          \
  };                                                                                               \
  struct Two {                                                                                     \
    __nv_fp8x2_storage_t __x;                                                                      \
    Two() = default;                                                                               \
    OPWRIGHT_FP8_FROM(Two, Format, float2)   OPWRIGHT_FP8_FROM(Two, Format, double2)               \
    OPWRIGHT_FP8_FROM(Two, Format, __half2)  OPWRIGHT_FP8_FROM(Two, Format, __nv_bfloat162)        \
    OPWRIGHT_FP8_TO(float2, {Format::decode(__x), Format::decode(__x >> 8)})                       \
    OPWRIGHT_FP8_TO(__half2, __float22half2_rn(operator float2()))                                 \
  };                                                                                               \
  struct Four {                                                                                    \
    __nv_fp8x4_storage_t __x;                                                                      \
    Four() = default;                                                                              \
    OPWRIGHT_FP8_FROM(Four, Format, float4)  OPWRIGHT_FP8_FROM(Four, Format, double4)              \
    OPWRIGHT_INLINE explicit Four(__half2 a, __half2 b) : __x(Two(a).__x | Two(b).__x << 16) {}    \
    OPWRIGHT_INLINE explicit Four(__nv_bfloat162 a, __nv_bfloat162 b)                              \
        : __x(Two(a).__x | Two(b).__x << 16) {}                                                    \
    OPWRIGHT_FP8_TO(float4, {Format::decode(__x), Format::decode(__x >> 8),                        \
                             Format::decode(__x >> 16), Format::decode(__x >> 24)})                \
  };
OPWRIGHT_FP8(__nv_fp8_e4m3, __nv_fp8x2_e4m3, __nv_fp8x4_e4m3, opwright::E4M3)
OPWRIGHT_FP8(__nv_fp8_e5m2, __nv_fp8x2_e5m2, __nv_fp8x4_e5m2, opwright::E5M2);
// clang-format on
