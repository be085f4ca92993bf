// CUDA's maths library. Results are the host's, so they may differ from a GPU's in the last bits.
#pragma once

#include <cfenv>
#include <cmath>
#include <cstdlib>

#include "vectors.h"

// clang-format off
using std::abs, std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh,
    std::cbrt, std::ceil, std::copysign, std::cos, std::cosh, std::erf, std::erfc, std::exp,
    std::exp2, std::expm1, std::fabs, std::fdim, std::floor, std::fma, std::fmax, std::fmin,
    std::fmod, std::frexp, std::hypot, std::ilogb, std::isfinite, std::isinf, std::isnan,
    std::ldexp, std::lgamma, std::llrint, std::llround, std::log, std::log10, std::log1p,
    std::log2, std::logb, std::lrint, std::lround, std::modf, std::nearbyint, std::nextafter,
    std::pow, std::remainder, std::remquo, std::rint, std::round, std::scalbln, std::scalbn,
    std::signbit, std::sin, std::sinh, std::sqrt, std::tan, std::tanh, std::tgamma, std::trunc;

// ---- min and max. Of a NaN and a number they give the number. ----

#define OPWRIGHT_MIN_MAX(prefix, R, A, B)                                                          \
  OPWRIGHT_INLINE R prefix##min(A a, B b) { R x = a, y = b; return x < y || y != y ? x : y; }      \
  OPWRIGHT_INLINE R prefix##max(A a, B b) { R x = a, y = b; return x > y || y != y ? x : y; }
#define OPWRIGHT_MIXED(A, B) OPWRIGHT_MIN_MAX(, A, A, A) OPWRIGHT_MIN_MAX(, B, A, B)               \
                             OPWRIGHT_MIN_MAX(, B, B, A) OPWRIGHT_MIN_MAX(, B, B, B)
OPWRIGHT_MIXED(int, unsigned)                  OPWRIGHT_MIXED(long, unsigned long)
OPWRIGHT_MIXED(long long, unsigned long long)  OPWRIGHT_MIXED(float, double)
OPWRIGHT_MIN_MAX(u, unsigned, unsigned, unsigned)
OPWRIGHT_MIN_MAX(ll, long long, long long, long long)
OPWRIGHT_MIN_MAX(ull, unsigned long long, unsigned long long, unsigned long long);
// clang-format on

// ---- What the host's library lacks. Newer ones declare some of these, as noexcept. ----

namespace opwright {

inline double sin_pi(double x) {
  double r = remainder(x, 2.0);
  return sin(M_PI * (fabs(r) > 0.5 ? copysign(1.0, r) - r : r));
}

inline double scaled_erfc(double x) {
  if (x < -26.7) return INFINITY;
  if (x < 26) return exp(x * x) * (1 + fma(x, x, -x * x)) * erfc(x);
  double series = 1;
  for (int k = 15; k > 0; k -= 2) series = 1 - series * k / (2 * x * x);
  return series * M_2_SQRTPI / 2 / x;
}

// Solves erf(x) = y >= 0 by Newton's method. `rest` is 1 - y, which keeps the digits of the tail.
inline double inverse_erf(double y, double rest) {
  if (rest == 0) return INFINITY;
  double x = y < 0.5 ? y : sqrt(-log(rest));
  for (int step = 0; step < 6; ++step) {
    if (y < 0.5) {
      x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;
    } else {
      x += (log(scaled_erfc(x)) - x * x - log(rest)) * scaled_erfc(x) / M_2_SQRTPI;
    }
  }
  return x;
}

// The tail is so steep that what x / sqrt(2) loses to rounding has to be put back.
inline double normal_cdf(double x) {
  double t = -x * M_SQRT1_2, lost = fma(-x, M_SQRT1_2, -t) + x * 4.833646656726457e-17;
  return (erfc(t) - (isinf(x) ? 0 : lost * M_2_SQRTPI * exp(-t * t))) / 2;
}

inline double bessel_i(int order, long double x) {
  long double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; term / sum > 1e-18; ++k) sum += term *= x * x / (4 * k * (k + order));
  return sum;
}

}  // namespace opwright

// clang-format off
#define OPWRIGHT_MATH(name, result)                                                                \
  inline double name(double x) noexcept { return result; }                                         \
  inline float name(float x) noexcept { return name(double(x)); }                                  \
  inline float name##f(float x) noexcept { return name(double(x)); }
OPWRIGHT_MATH(rsqrt, 1 / sqrt(x))
OPWRIGHT_MATH(rcbrt, 1 / cbrt(x))
OPWRIGHT_MATH(sinpi, opwright::sin_pi(x))
OPWRIGHT_MATH(cospi, opwright::sin_pi(0.5 - fabs(remainder(x, 2.0))))
OPWRIGHT_MATH(erfcx, opwright::scaled_erfc(x))
OPWRIGHT_MATH(erfinv, copysign(opwright::inverse_erf(fabs(x), 1 - fabs(x)), x))
OPWRIGHT_MATH(erfcinv, copysign(opwright::inverse_erf(fabs(1 - x), min(x, 2 - x)), 1 - x))
OPWRIGHT_MATH(normcdf, opwright::normal_cdf(x))
OPWRIGHT_MATH(normcdfinv, -M_SQRT2 * erfcinv(2 * x))
OPWRIGHT_MATH(cyl_bessel_i0, opwright::bessel_i(0, x))
OPWRIGHT_MATH(cyl_bessel_i1, opwright::bessel_i(1, x))

#define OPWRIGHT_NORMS(T, f)                                                                       \
  inline T rhypot##f(T a, T b) { return 1 / hypot(a, b); }                                         \
  inline T norm3d##f(T a, T b, T c) { return hypot(hypot(a, b), c); }                              \
  inline T norm4d##f(T a, T b, T c, T d) { return hypot(hypot(a, b), hypot(c, d)); }               \
  inline T rnorm3d##f(T a, T b, T c) { return 1 / norm3d##f(a, b, c); }                            \
  inline T rnorm4d##f(T a, T b, T c, T d) { return 1 / norm4d##f(a, b, c, d); }                    \
  inline T norm##f(int n, const T* p) { T r = 0; while (n-- > 0) r = hypot(r, *p++); return r; }   \
  inline T rnorm##f(int n, const T* p) { return 1 / norm##f(n, p); }                               \
  OPWRIGHT_INLINE void sincospi##f(T x, T* s, T* c) { *s = sinpi(x), *c = cospi(x); }
OPWRIGHT_NORMS(float, f) OPWRIGHT_NORMS(double, )

inline float exp10(float x) { return pow(10.0, x); }
inline float fdividef(float a, float b) { return a / b; }
OPWRIGHT_INLINE void sincos(float x, float* s, float* c) { *s = sin(x), *c = cos(x); }
OPWRIGHT_INLINE void sincospi(float x, float* s, float* c) { sincospif(x, s, c); }

// ---- The fast functions. They are macros where the C library keeps the name for itself. ----

#define __cosf cosf
#define __exp10f exp10f
#define __expf expf
#define __log10f log10f
#define __log2f log2f
#define __logf logf
#define __powf opwright_powf
#define __sincosf opwright_sincosf
#define __sinf sinf
#define __tanf tanf
#define __tanhf tanhf
inline float opwright_powf(float x, float y) { return exp2(y * log2(double(x))); }  // NaN if x < 0
OPWRIGHT_INLINE void opwright_sincosf(float x, float* s, float* c) { sincos(x, s, c); }
inline float __fdividef(float a, float b) { return fabs(b) > 0x1p126f ? a * (1 / b * 0) : a / b; }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.0f) : 0; }
inline float __frsqrt_rn(float x) { return rsqrt(x); }
// clang-format on

// ---- Arithmetic with a rounding mode ----

namespace opwright {

// The volatile variables keep the arithmetic between the two changes of mode.
template <class T, class Operation>
OPWRIGHT_UNCHECKED auto in_mode(int mode, Operation operation, T a, T b, T c) {
  std::fesetround(mode);
  volatile T x = a, y = b, z = c;
  volatile auto result = operation(x, y, z);
  std::fesetround(FE_TONEAREST);
  return result;
}

template <class T, class Operation>
OPWRIGHT_INLINE auto rounded(int mode, Operation operation, T a, T b = 0, T c = 0) {
  return mode == FE_TONEAREST ? operation(a, b, c) : in_mode(mode, operation, a, b, c);
}

}  // namespace opwright

// clang-format off
#define OPWRIGHT_EACH_MODE(define, ...)                                                            \
  define(_rn, FE_TONEAREST, __VA_ARGS__) define(_rz, FE_TOWARDZERO, __VA_ARGS__)                   \
  define(_ru, FE_UPWARD, __VA_ARGS__) define(_rd, FE_DOWNWARD, __VA_ARGS__)
// These are templates only so that the compiler spends no time on the unused ones.
#define OPWRIGHT_ROUNDED(suffix, mode, T, name, parameters, result, ...)                           \
  template <int = 0> T name##suffix parameters {                                                   \
    return opwright::rounded(mode, [](T a, T b, T c) { return result; }, __VA_ARGS__);             \
  }
#define OPWRIGHT_ARITHMETIC(T, prefix, fused)                                                      \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, prefix##add, (T x, T y), a + b, x, y)                    \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, prefix##sub, (T x, T y), a - b, x, y)                    \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, prefix##mul, (T x, T y), a * b, x, y)                    \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, prefix##div, (T x, T y), a / b, x, y)                    \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, prefix##rcp, (T x), 1 / a, x)                            \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, prefix##sqrt, (T x), sqrt(a), x)                         \
  OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, T, fused, (T x, T y, T z), fma(a, b, c), x, y, z)
OPWRIGHT_ARITHMETIC(float, __f, __fmaf) OPWRIGHT_ARITHMETIC(double, __d, __fma)
OPWRIGHT_EACH_MODE(OPWRIGHT_ROUNDED, float, __fmaf_ieee, (float x, float y, float z),
                   fma(a, b, c), x, y, z);
// clang-format on
