// Half, bfloat16 and fp8, with the operators and conversions that PyTorch's flags switch off.
#undef __CUDA_NO_HALF_OPERATORS__
#undef __CUDA_NO_HALF2_OPERATORS__
#undef __CUDA_NO_HALF_CONVERSIONS__
#undef __CUDA_NO_BFLOAT16_CONVERSIONS__
#include <cuda_fp8.h>

#include "harness.h"

// clang-format off
__device__ double widen(half x) { return __half2float(x); }
__device__ double widen(nv_bfloat16 x) { return __bfloat162float(x); }
__device__ double widen(__nv_fp8_e4m3 x) { return float(x); }
__device__ double widen(__nv_fp8_e5m2 x) { return float(x); }
__device__ half2 pair(half x, half y) { return make_half2(x, y); }
__device__ nv_bfloat162 pair(nv_bfloat16 x, nv_bfloat16 y) { return make_bfloat162(x, y); }
// clang-format on

ROWS(decoded) {
  ROW(x);
}
ROWS_FOR(decoded, half)
ROWS_FOR(decoded, nv_bfloat16)
ROWS_FOR(decoded, __nv_fp8_e4m3)
ROWS_FOR(decoded, __nv_fp8_e5m2)

ROWS(to_half) {
  ROW(__float2half_rn(x)), ROW(__float2half_rz(x)), ROW(__float2half_rd(x));
  ROW(__float2half_ru(x)), ROW(__float2half(x)), ROW(half(x));
}
ROWS_FOR(to_half, float)

ROWS(to_nv_bfloat16) {
  ROW(__float2bfloat16_rn(x)), ROW(__float2bfloat16_rz(x)), ROW(__float2bfloat16_rd(x));
  ROW(__float2bfloat16_ru(x)), ROW(__float2bfloat16(x)), ROW(nv_bfloat16(x));
}
ROWS_FOR(to_nv_bfloat16, float)

template <class T>
__device__ T overflowing(float x, __nv_fp8_interpretation_t format) {
  T result;
  result.__x = __nv_cvt_float_to_fp8(x, __NV_NOSAT, format);
  return result;
}

ROWS(to_fp8) {
  ROW(__nv_fp8_e4m3(x)), ROW(overflowing<__nv_fp8_e4m3>(x, __NV_E4M3));
  ROW(__nv_fp8_e5m2(x)), ROW(overflowing<__nv_fp8_e5m2>(x, __NV_E5M2));
}
ROWS_FOR(to_fp8, float)

// A function of pairs must agree with the function of single numbers, or the row is 12345.
template <class T, class Pair>
__device__ double agreed(T first, T second, Pair both) {
  const auto same = [](double a, double b) { return a == b || (isnan(a) && isnan(b)); };
  return same(widen(first), widen(both.x)) && same(widen(second), widen(both.y)) ? widen(first)
                                                                                 : 12345;
}
#define F1(one, two) agreed(one(x), one(y), two(pair(x, y)))
#define F2(one, two) agreed(one(x, y), one(y, z), two(pair(x, y), pair(y, z)))
#define F3(one, two) agreed(one(x, y, z), one(y, z, x), two(pair(x, y), pair(y, z), pair(z, x)))
#define OP(op) agreed(x op y, y op z, pair(x, y) op pair(y, z))

ROWS(arithmetic) {
  ROW(F2(__hadd, __hadd2)), ROW(F2(__hadd_rn, __hadd2_rn)), ROW(F2(__hadd_sat, __hadd2_sat));
  ROW(F2(__hsub, __hsub2)), ROW(F2(__hsub_rn, __hsub2_rn)), ROW(F2(__hsub_sat, __hsub2_sat));
  ROW(F2(__hmul, __hmul2)), ROW(F2(__hmul_rn, __hmul2_rn)), ROW(F2(__hmul_sat, __hmul2_sat));
  ROW(F3(__hfma, __hfma2)), ROW(F3(__hfma_sat, __hfma2_sat)), ROW(F3(__hfma_relu, __hfma2_relu));
  ROW(F2(__hmin, __hmin2)), ROW(F2(__hmin_nan, __hmin2_nan));
  ROW(F2(__hmax, __hmax2)), ROW(F2(__hmax_nan, __hmax2_nan));
  ROW(F1(__hneg, __hneg2)), ROW(F1(__habs, __habs2)), ROW(OP(+)), ROW(OP(-)), ROW(OP(*));
  ROW(F1(hceil, h2ceil)), ROW(F1(hfloor, h2floor)), ROW(F1(hrint, h2rint)),
      ROW(F1(htrunc, h2trunc));
}
ROWS_FOR(arithmetic, half)
ROWS_FOR(arithmetic, nv_bfloat16)

ROWS(maths) {
  ROW(hsqrt(x)), ROW(h2sqrt(pair(y, x)).y);
  ROW(hrsqrt(x)), ROW(h2rsqrt(pair(y, x)).y);
  ROW(hrcp(x)), ROW(h2rcp(pair(y, x)).y);
  ROW(hexp(x)), ROW(h2exp(pair(y, x)).y);
  ROW(hexp2(x)), ROW(h2exp2(pair(y, x)).y);
  ROW(hexp10(x)), ROW(h2exp10(pair(y, x)).y);
  ROW(hlog(x)), ROW(h2log(pair(y, x)).y);
  ROW(hlog2(x)), ROW(h2log2(pair(y, x)).y);
  ROW(hlog10(x)), ROW(h2log10(pair(y, x)).y);
  ROW(hsin(x)), ROW(h2sin(pair(y, x)).y);
  ROW(hcos(x)), ROW(h2cos(pair(y, x)).y);
  ROW(__hdiv(x, y)), ROW(__h2div(pair(z, x), pair(z, y)).y), ROW(x / y);
}
ROWS_FOR(maths, half)
ROWS_FOR(maths, nv_bfloat16)

// The four forms of a comparison must agree, or the row is 12345.
#define COMPARE(name)                                                              \
  compared(__h##name(x, y), __h##name(y, z), __h##name##2(pair(x, y), pair(y, z)), \
           __hb##name##2(pair(x, y), pair(y, z)), __h##name##2_mask(pair(x, y), pair(y, z)))
template <class Pair>
__device__ double compared(bool first, bool second, Pair each, bool both, unsigned mask) {
  const bool right = both == (first && second) && mask == first * 0xffffu + second * 0xffff0000u;
  return right ? agreed(first, second, each) : 12345;
}

ROWS(comparisons) {
  ROW(COMPARE(eq)), ROW(COMPARE(ne)), ROW(COMPARE(lt)), ROW(COMPARE(le)), ROW(COMPARE(gt));
  ROW(COMPARE(ge)), ROW(COMPARE(equ)), ROW(COMPARE(neu)), ROW(COMPARE(ltu)), ROW(COMPARE(leu));
  ROW(COMPARE(gtu)), ROW(COMPARE(geu)), ROW(F1(__hisnan, __hisnan2)), ROW(__hisinf(x));
}
ROWS_FOR(comparisons, half)
ROWS_FOR(comparisons, nv_bfloat16)

template <class Pair>
__device__ bool is(Pair pair, float x, float y) {
  return __low2float(pair) == x && __high2float(pair) == y;
}

template <class T>
__device__ void operators(Arguments arguments) {
  T a = 1, b = 2.0, nan = NAN;
  CHECK(a < b && a <= a && b > a && b >= b && a == a && a != b && nan != nan && !(nan == nan));
  CHECK(float(a += b) == 3 && float(a *= b) == 6 && float(a -= b) == 4 && float(a /= b) == 2);
  CHECK(float(a++) == 2 && float(++a) == 4 && float(a--) == 4 && float(--a) == 2 && -a < +a);
  CHECK(int(T(-2.5f)) == -2 && (unsigned char)T(300) == 255 && bool(a) && !bool(T(-0.0f)));
  CHECK(signbit(float(__hmin(T(0.0f), T(-0.0f)))) && !signbit(float(__hmax(T(-0.0f), T(0.0f)))));
  auto p = pair(T(1), T(2)), q = pair(T(3), T(4));
  CHECK(p < q && p == p && p != q && !(p < pair(T(3), T(0))) && is(-p, -1, -2));
  CHECK(is(__hcmadd(p, q, p), -4, 12) && is(__lowhigh2highlow(p), 2, 1));
  CHECK(is(p += q, 4, 6) && is(++p, 5, 7));
  static_assert(sizeof(T) == 2 && alignof(T) == 2 && sizeof(p) == 4 && alignof(decltype(p)) == 4);
}

// The names that differ between the types. `odd` is the first integer that T cannot hold.
#define NAMED(name, T, odd)                                                                        \
  const auto p = __floats2##name##2_rn(1, 2), q = __float22##name##2_rn(make_float2(3, 4));        \
  const T one = __low2##name(p), two = __high2##name(p);                                           \
  const T x = -2.5f;                                                                               \
  const bool pairs = is(__halves2##name##2(two, one), 2, 1) &&                                     \
                     is(__##name##2##name##2(two), 2, 2) && is(__low2##name##2(p), 1, 1) &&        \
                     is(__high2##name##2(p), 2, 2) && is(__lows2##name##2(p, q), 1, 3) &&          \
                     is(__highs2##name##2(p, q), 2, 4) && is(__float2##name##2_rn(5), 5, 5) &&     \
                     __##name##22float2(q).y == 4;                                                 \
  const bool bits = __##name##_as_ushort(two) == 0x4000 && __##name##_as_short(-two) == -0x4000 && \
                    __ushort_as_##name(0x4000) == two && __short_as_##name(-0x4000) == -two;       \
  const bool to_integers =                                                                         \
      __##name##2int_rn(x) == -2 && __##name##2short_rd(x) == -3 && __##name##2ll_ru(x) == -2 &&   \
      __##name##2uint_rz(x) == 0 && __##name##2ushort_ru(-x) == 3 && __##name##2ull_rd(-x) == 2 && \
      __##name##2int_rz(T(NAN)) == 0 && __##name##2short_rn(T(1e9f)) == 32767;                     \
  const bool from_integers =                                                                       \
      float(__int2##name##_rn(odd)) == odd - 1 && float(__short2##name##_rd(-odd)) == -odd - 1 &&  \
      float(__uint2##name##_ru(odd)) == odd + 1 && float(__ll2##name##_rz(-odd)) == 1 - odd &&     \
      float(__ushort2##name##_rn(odd + 2)) == odd + 3;                                             \
  const bool rounds_once = float(__double2##name(odd + 1e-9)) == odd + 1

CHECKS(half_functions, 1, 1) {
  operators<half>(arguments);
  NAMED(half, half, 2049);
  CHECK(pairs && bits);
  CHECK(to_integers && from_integers && rounds_once);
  CHECK(__half_raw(one).x == 0x3c00 && half(__half_raw{0x4000}) == two);
  CHECK(half(nv_bfloat16(2)) == two);
  CHECK(__half2_raw(p).y == 0x4000 && is(half2(__half2_raw{0x3c00, 0x4000}), 1, 2));
  CHECK(float(CUDART_MAX_NORMAL_FP16) == 65504 && __ull2half_rz(~0ull) == CUDART_MAX_NORMAL_FP16);
}

CHECKS(bfloat16_functions, 1, 1) {
  operators<nv_bfloat16>(arguments);
  NAMED(bfloat16, nv_bfloat16, 257);
  CHECK(pairs && bits);
  CHECK(to_integers && from_integers && rounds_once);
  CHECK(__nv_bfloat16_raw(one).x == 0x3f80 && nv_bfloat16(half(2)) == two);
  CHECK(CUDART_ONE_BF16 == one);
  // These are so little past a tie that a double cannot tell.
  CHECK(float(__ll2bfloat16_rn((257ll << 54) + 1)) == 258 * 0x1p54f);
  CHECK(float(__hfma(nv_bfloat16(7), nv_bfloat16(37), nv_bfloat16(-1e-30f))) == 258);
}

CHECKS(fp8_functions, 1, 1) {
  CHECK(__nv_fp8_e4m3(half(2)).__x == 0x40 && __nv_fp8_e4m3(nv_bfloat16(-2)).__x == 0xc0);
  CHECK(__nv_fp8_e4m3(1000).__x == 0x7e && __nv_fp8_e5m2(1.125 + 1e-12).__x == 0x3d);
  const __nv_fp8_e4m3 x(-2.5f);
  CHECK(int(x) == -2 && unsigned(x) == 0 && bool(x) && double(x) == -2.5);
  CHECK(float(half(x)) == -2.5f && float(nv_bfloat16(x)) == -2.5f);
  const __nv_fp8x2_e4m3 two(make_float2(1, 2));
  CHECK(two.__x == 0x4038 && two.operator float2().y == 2 && is(half2(two), 1, 2));
  const __nv_fp8x4_e5m2 four(make_float4(1, 2, -2, 0.5f));
  const float4 numbers = four.operator float4();
  CHECK(four.__x == 0x38c0403c && numbers.z == -2 && numbers.w == 0.5f);
  const half2 halves = __floats2half2_rn(1, 2);
  const nv_bfloat162 brains = __floats2bfloat162_rn(1, 2);
  CHECK(__nv_fp8x4_e4m3(halves, -halves).__x == 0xc0b84038);
  CHECK(__nv_fp8x2_e4m3(brains).__x == 0x4038);
  CHECK(__nv_cvt_float2_to_fp8x2(make_float2(1, 1e9f), __NV_SATFINITE, __NV_E5M2) == 0x7b3c);
  CHECK(__nv_cvt_double2_to_fp8x2(make_double2(1, 1e9), __NV_NOSAT, __NV_E5M2) == 0x7c3c);
  CHECK(__nv_cvt_halfraw2_to_fp8x2(halves, __NV_SATFINITE, __NV_E4M3) == 0x4038);
  CHECK(__nv_cvt_bfloat16raw2_to_fp8x2(brains, __NV_SATFINITE, __NV_E4M3) == 0x4038);
  CHECK(is(half2(__nv_cvt_fp8x2_to_halfraw2(0x4038, __NV_E4M3)), 1, 2));
}

// The rest are run by the emulator alone.

KERNEL(reads_one_half_too_many, 1, 128) {
  const half* x = static_cast<const half*>(arguments.data[0]);
  if (__half2float(x[threadIdx.x + 1]) > 0) __trap();
}

KERNEL(adds_halves_without_atomics, 1, 2) {
  half2* sum = static_cast<half2*>(arguments.data[0]);
  *sum = __hadd2(*sum, __float2half2_rn(1));
}
