// The maths library.
#include "harness.h"

// Each is called with its own suffix for a float, and without for either type.
#define EITHER(name, ...) (sizeof(T) == 4 ? name##f(__VA_ARGS__) : name(__VA_ARGS__))

// x is in (0, 1), y in (-12, 12), and z is positive and may be tiny.
ROWS(special) {
  ROW(EITHER(rsqrt, z)), ROW(EITHER(rcbrt, y)), ROW(EITHER(exp10, y));
  ROW(EITHER(sinpi, y)), ROW(EITHER(cospi, y));
  ROW(EITHER(erfinv, x)), ROW(erfinv(-z)), ROW(EITHER(erfcinv, z)), ROW(erfcinv(2 * x));
  ROW(EITHER(erfcx, -x)), ROW(erfcx(8 * fabs(y)));
  ROW(EITHER(normcdf, y)), ROW(EITHER(normcdfinv, x)), ROW(normcdfinv(z));
  ROW(EITHER(cyl_bessel_i0, y)), ROW(EITHER(cyl_bessel_i1, y));
  ROW(EITHER(rhypot, x, y)), ROW(EITHER(norm3d, x, y, z)), ROW(EITHER(rnorm3d, x, y, z));
  ROW(EITHER(norm4d, x, y, z, x)), ROW(EITHER(rnorm4d, x, y, z, x));
}
ROWS_FOR(special, float)
ROWS_FOR(special, double)

// x is in (0.5, 1.5).
ROWS(fast) {
  ROW(__expf(x)), ROW(__exp10f(x)), ROW(__logf(x)), ROW(__log2f(x)), ROW(__log10f(x));
  ROW(__sinf(x)), ROW(__cosf(x)), ROW(__tanf(x / 2)), ROW(__powf(x, y));
  ROW(__fdividef(x, y)), ROW(fdividef(x, y)), ROW(__frsqrt_rn(x)), ROW(__saturatef(x));
}
ROWS_FOR(fast, float)

static_assert(same_type<decltype(exp(1.0f)), float> && same_type<decltype(pow(1.0f, 2.0f)), float>);
static_assert(same_type<decltype(abs(1.0f)), float> && same_type<decltype(abs(1ll)), long long>);
static_assert(same_type<decltype(rsqrt(1.0f)), float> && same_type<decltype(rsqrt(1.0)), double>);

CHECKS(extremes, 1, 1) {
  CHECK(min(-1, 2) == -1 && max(-1, 2) == 2 && min(-1l, 2l) == -1 && max(-1ll, 2ll) == 2);
  CHECK(min(-1, 2u) == 2 && max(2u, -1) == ~0u && min(-1l, 2ul) == 2 && max(2ull, -1ll) == ~0ull);
  CHECK(min(0.1f, 0.1) == 0.1 && max(0.1, 0.1f) == 0.1f && sizeof(max(1.0f, 2.0f)) == 4);
  CHECK(min(NAN, 1.0f) == 1 && min(1.0f, NAN) == 1 && max(NAN, 1.0) == 1 && max(1.0, NAN) == 1);
  CHECK(umin(1, 2) == 1 && umax(1, 2) == 2 && llmin(-1, 2) == -1 && ullmax(1, 2) == 2);
}

CHECKS(edges, 1, 1) {
  CHECK(isnan(NAN) && isinf(-INFINITY) && isfinite(1.0f) && signbit(-0.0f));
  CHECK(erfinvf(1) == INFINITY && erfinv(-1.0) == -INFINITY && isnan(erfinvf(2)) && !erfinvf(0));
  CHECK(erfcinvf(0) == INFINITY && erfcinvf(2) == -INFINITY && isnan(erfcinvf(-1)));
  CHECK(normcdff(INFINITY) == 1 && normcdff(-INFINITY) == 0 && normcdfinvf(0) == -INFINITY);
  CHECK(erfcxf(INFINITY) == 0 && erfcxf(-INFINITY) == INFINITY && rsqrtf(0) == INFINITY);
  CHECK(sinpif(1e10f) == 0 && cospif(2.5f) == 0 && cospif(3) == -1);
  CHECK(__saturatef(NAN) == 0 && __saturatef(-1) == 0);
  CHECK(__fdividef(2e38f, 1e38f + threadIdx.x) == 0);
  CHECK(isnan(__powf(-2.0f + threadIdx.x, 3.0f + threadIdx.x)));
  float s, c, sides[] = {3, 4};
  sincospif(0.5f, &s, &c);
  CHECK(s == 1 && c == 0);
  __sincosf(1, &s, &c);
  CHECK(fabsf(s - 0.841471f) < 1e-6f && fabsf(c - 0.540302f) < 1e-6f);
  CHECK(fabsf(normf(2, sides) - 5) < 1e-5f && fabsf(rnormf(2, sides) - 0.2f) < 1e-6f);
}

// The exact result lies between two neighbours, and `nearest` is one of them.
template <class T>
__device__ bool brackets(T nearest, T rn, T rz, T rd, T ru) {
  const bool neighbours = nextafter(rd, T(INFINITY)) == ru;
  return neighbours && rn == nearest && (rn == rd || rn == ru) && rz == (rd < 0 ? ru : rd);
}
#define MODES(nearest, f, ...)                                                     \
  brackets(nearest, f##_rn(__VA_ARGS__), f##_rz(__VA_ARGS__), f##_rd(__VA_ARGS__), \
           f##_ru(__VA_ARGS__))

CHECKS(rounding_modes, 1, 2) {
  const float a = threadIdx.x ? 0.1f : -0.1f, b = 7;
  CHECK(MODES(a + b, __fadd, a, b) && MODES(a - b, __fsub, a, b) && MODES(a * b, __fmul, a, b));
  CHECK(MODES(a / b, __fdiv, a, b) && MODES(1 / b, __frcp, b) && MODES(sqrtf(b), __fsqrt, b));
  CHECK(MODES(fmaf(a, a, b), __fmaf, a, a, b) && MODES(fmaf(a, a, b), __fmaf_ieee, a, a, b));
  const double x = threadIdx.x ? 0.1 : -0.1, y = 7;
  CHECK(MODES(x + y, __dadd, x, y) && MODES(x - y, __dsub, x, y) && MODES(x * y, __dmul, x, y));
  CHECK(MODES(x / y, __ddiv, x, y) && MODES(1 / y, __drcp, y) && MODES(sqrt(y), __dsqrt, y));
  CHECK(MODES(fma(x, x, y), __fma, x, x, y) && MODES(float(x), __double2float, x));
  const long long n = (threadIdx.x ? 1 : -1) * 0x1234567812345679;
  CHECK(MODES(float(n), __ll2float, n) && MODES(double(n), __ll2double, n));
  CHECK(MODES(0x1p64f, __ull2float, ~0ull) && MODES(0x1p64, __ull2double, ~0ull));
  CHECK(MODES(float(int(n)), __int2float, n) && MODES(0x1p32f, __uint2float, ~0u));
  CHECK(__fadd_ru(b, 0) == b && __fadd_rd(b, 0) == b && !signbit(__ull2double_rd(0)));
}
