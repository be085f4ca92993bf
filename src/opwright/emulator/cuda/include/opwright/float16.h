// A 16-bit float and its pair. cuda_fp16.h and cuda_bf16.h each include this, after they define:
//   __H1, __H2                  the two types
//   __H_TYPE(after)           the name of a related type
//   __H_NAME(before, after)   the name of a function, with "half" or "bfloat16" in the middle
//   __H_FORMAT, __H_OTHER       the SmallFloat, and the other 16-bit type
//   __H_CONVERSIONS, __H1_OPERATORS, __H2_OPERATORS   unless the build has switched those off

// clang-format off
struct alignas(2) __H_TYPE(_raw) { unsigned short x; };
struct alignas(4) __H_TYPE(2_raw) { unsigned short x, y; };

struct alignas(2) __H1 {
  using Raw = __H_TYPE(_raw);
  __H1() = default;
  OPWRIGHT_INLINE constexpr __H1(const Raw& raw) : __x(raw.x) {}
  OPWRIGHT_INLINE __H1& operator=(const Raw& raw) { __x = raw.x; return *this; }
  OPWRIGHT_INLINE void operator=(const Raw& raw) volatile { __x = raw.x; }
  OPWRIGHT_INLINE void operator=(const volatile Raw& raw) volatile { __x = raw.x; }
  OPWRIGHT_INLINE operator Raw() const { return {__x}; }
  OPWRIGHT_INLINE operator Raw() const volatile { return {__x}; }
#ifdef __H_CONVERSIONS
#define __H_FROM(T) OPWRIGHT_INLINE __H1(T x) : __x(__H_FORMAT::encode(x)) {}
#define __H_TO(T) OPWRIGHT_INLINE operator T() const {                                             \
    return opwright::to_integer<T>(__H_FORMAT::decode(__x), FE_TOWARDZERO);                        \
  }
#define __H_BOTH(T) __H_FROM(T) __H_FROM(unsigned T) __H_TO(T) __H_TO(unsigned T)
  __H_FROM(float)  __H_FROM(double)  __H_TO(char)    __H_TO(signed char)  __H_TO(unsigned char)
  __H_BOTH(short)  __H_BOTH(int)     __H_BOTH(long)  __H_BOTH(long long)
  template <class T> requires std::is_same_v<T, __H_OTHER>
  OPWRIGHT_INLINE explicit __H1(T x) : __H1(opwright_value(x)) {}
  OPWRIGHT_INLINE operator float() const { return __H_FORMAT::decode(__x); }
  OPWRIGHT_INLINE constexpr operator bool() const { return __x & 0x7fff; }
#endif
  unsigned short __x;
};

struct alignas(4) __H2 {
  using Raw = __H_TYPE(2_raw);
  __H2() = default;
  OPWRIGHT_INLINE constexpr __H2(const __H1& x, const __H1& y) : x(x), y(y) {}
  OPWRIGHT_INLINE __H2(const Raw& raw) : x(__H1::Raw{raw.x}), y(__H1::Raw{raw.y}) {}
  OPWRIGHT_INLINE operator Raw() const { return {x.__x, y.__x}; }
  __H1 x, y;
};

// ---- Conversions ----

// These call no constructor, whose `this` would be checked: that is slow to compile and to run.
#define __H_BITS(bits) __builtin_bit_cast(__H1, static_cast<unsigned short>(bits))
#define __H_PAIR(low, high) __builtin_bit_cast(__H2, (low).__x | unsigned((high).__x) << 16)
#define __H_ROUND(...) __H_BITS(__H_FORMAT::encode(__VA_ARGS__))
OPWRIGHT_INLINE float opwright_value(__H1 a) { return __H_FORMAT::decode(a.__x); }

#define __H_DEFINE(R, name, takes, ...) OPWRIGHT_INLINE R name takes { return __VA_ARGS__; }
__H_DEFINE(short, __H_NAME(__, _as_short), (__H1 a), a.__x)
__H_DEFINE(unsigned short, __H_NAME(__, _as_ushort), (__H1 a), a.__x)
__H_DEFINE(__H1, __H_NAME(__short_as_, ), (short a), __H_BITS(a))
__H_DEFINE(__H1, __H_NAME(__ushort_as_, ), (unsigned short a), __H_BITS(a))
__H_DEFINE(__H1, __H_NAME(__float2, ), (float a), __H_ROUND(a))
__H_DEFINE(__H1, __H_NAME(__double2, ), (double a), __H_ROUND(a))
__H_DEFINE(float, __H_NAME(__, 2float), (__H1 a), opwright_value(a))
__H_DEFINE(float, __low2float, (__H2 a), opwright_value(a.x))
__H_DEFINE(float, __high2float, (__H2 a), opwright_value(a.y))
__H_DEFINE(float2, __H_NAME(__, 22float2), (__H2 a), {opwright_value(a.x), opwright_value(a.y)})
__H_DEFINE(__H2, __H_NAME(__float2, 2_rn), (float a), __H_PAIR(__H_ROUND(a), __H_ROUND(a)))
__H_DEFINE(__H2, __H_NAME(__floats2, 2_rn), (float a, float b),
           __H_PAIR(__H_ROUND(a), __H_ROUND(b)))
__H_DEFINE(__H2, __H_NAME(__float22, 2_rn), (float2 a), __H_PAIR(__H_ROUND(a.x), __H_ROUND(a.y)))
__H_DEFINE(__H1, __H_NAME(__low2, ), (__H2 a), a.x)
__H_DEFINE(__H1, __H_NAME(__high2, ), (__H2 a), a.y)
__H_DEFINE(__H2, __H_NAME(make_, 2), (__H1 a, __H1 b), __H_PAIR(a, b))
__H_DEFINE(__H2, __H_NAME(__halves2, 2), (__H1 a, __H1 b), __H_PAIR(a, b))
__H_DEFINE(__H2, __H_NAME(__low2, 2), (__H2 a), __H_PAIR(a.x, a.x))
__H_DEFINE(__H2, __H_NAME(__high2, 2), (__H2 a), __H_PAIR(a.y, a.y))
__H_DEFINE(__H2, __H_NAME(__lows2, 2), (__H2 a, __H2 b), __H_PAIR(a.x, b.x))
__H_DEFINE(__H2, __H_NAME(__highs2, 2), (__H2 a, __H2 b), __H_PAIR(a.y, b.y))
__H_DEFINE(__H2, __lowhigh2highlow, (__H2 a), __H_PAIR(a.y, a.x))

#define __H_CONVERT_FROM(suffix, mode, name, T)                                                    \
  __H_DEFINE(__H1, __H_NAME(__##name##2, suffix), (T a), __H_ROUND(a, mode))
#define __H_CONVERT_TO(suffix, mode, name, T)                                                      \
  __H_DEFINE(T, __H_NAME(__, 2##name##suffix), (__H1 a),                                           \
             opwright::to_integer<T>(opwright_value(a), mode))
#define __H_INTEGER(name, T)                                                                       \
  OPWRIGHT_EACH_MODE(__H_CONVERT_FROM, name, T) OPWRIGHT_EACH_MODE(__H_CONVERT_TO, name, T)
OPWRIGHT_EACH_MODE(__H_CONVERT_FROM, float, float)
__H_CONVERT_TO(_rz, FE_TOWARDZERO, char, signed char)
__H_CONVERT_TO(_rz, FE_TOWARDZERO, uchar, unsigned char)
__H_INTEGER(short, short)   __H_INTEGER(ushort, unsigned short)
__H_INTEGER(int, int)       __H_INTEGER(uint, unsigned)
__H_INTEGER(ll, long long)  __H_INTEGER(ull, unsigned long long)

// ---- Arithmetic and maths. `result` is worked out from the doubles x and y, and rounded. ----

#define __H_UNARY(one, two, result)                                                                \
  OPWRIGHT_INLINE __H1 one(__H1 a) { double x = opwright_value(a); return __H_ROUND(result); }     \
  __H_DEFINE(__H2, two, (__H2 a), __H_PAIR(one(a.x), one(a.y)))
#define __H_BINARY(one, two, result)                                                               \
  OPWRIGHT_INLINE __H1 one(__H1 a, __H1 b) {                                                       \
    double x = opwright_value(a), y = opwright_value(b);                                           \
    return __H_ROUND(result);                                                                      \
  }                                                                                                \
  __H_DEFINE(__H2, two, (__H2 a, __H2 b), __H_PAIR(one(a.x, b.x), one(a.y, b.y)))
#define __H_FUSED(one, two, result)                                                                \
  OPWRIGHT_INLINE __H1 one(__H1 a, __H1 b, __H1 c) {                                               \
    double x = opwright::sticky_fma(opwright_value(a), opwright_value(b), opwright_value(c));      \
    return __H_ROUND(result);                                                                      \
  }                                                                                                \
  __H_DEFINE(__H2, two, (__H2 a, __H2 b, __H2 c), __H_PAIR(one(a.x, b.x, c.x), one(a.y, b.y, c.y)))
#define __H_SATURATE(x) (x > 0 ? min(x, 1.0) : 0.0)
#define __H_ARITHMETIC(name, result) __H_BINARY(name, name##2, result)                             \
  __H_BINARY(name##_rn, name##2_rn, result)                                                        \
  __H_BINARY(name##_sat, name##2_sat, __H_SATURATE(result))
#define __H_EXTREME(name, pick) __H_BINARY(name, name##2, pick(x, y))                              \
  __H_BINARY(name##_nan, name##2_nan, x != x || y != y ? NAN : pick(x, y))
#define __H_MATH(name) __H_UNARY(h##name, h2##name, name(x))

__H_ARITHMETIC(__hadd, x + y)  __H_ARITHMETIC(__hsub, x - y)  __H_ARITHMETIC(__hmul, x * y)
__H_BINARY(__hdiv, __h2div, x / y)
__H_UNARY(__hneg, __hneg2, -x)        __H_UNARY(__habs, __habs2, abs(x))
__H_EXTREME(__hmin, opwright::least)  __H_EXTREME(__hmax, opwright::greatest)
__H_FUSED(__hfma, __hfma2, x)         __H_FUSED(__hfma_sat, __hfma2_sat, __H_SATURATE(x))
__H_FUSED(__hfma_relu, __hfma2_relu, x <= 0 ? 0 : x)
__H_DEFINE(__H2, __hcmadd, (__H2 a, __H2 b, __H2 c),
           __H_PAIR(__hfma(__hneg(a.y), b.y, __hfma(a.x, b.x, c.x)),
                    __hfma(a.y, b.x, __hfma(a.x, b.y, c.y))))
__H_MATH(ceil)  __H_MATH(floor)  __H_MATH(rint)  __H_MATH(trunc)  __H_MATH(sqrt)  __H_MATH(rsqrt)
__H_MATH(exp)   __H_MATH(exp2)   __H_MATH(log)   __H_MATH(log2)   __H_MATH(log10)
__H_MATH(sin)   __H_MATH(cos)    __H_MATH(tanh)  __H_UNARY(htanh_approx, h2tanh_approx, tanh(x))
__H_UNARY(hrcp, h2rcp, 1 / x)  __H_UNARY(hexp10, h2exp10, pow(10, x))

// ---- Comparisons. Those that end in u are also true if either side is a NaN. ----

#define __H_COMPARE(name, result)                                                                  \
  OPWRIGHT_INLINE bool __h##name(__H1 a, __H1 b) {                                                 \
    float x = opwright_value(a), y = opwright_value(b);                                            \
    return result;                                                                                 \
  }                                                                                                \
  __H_DEFINE(bool, __hb##name##2, (__H2 a, __H2 b), __h##name(a.x, b.x) && __h##name(a.y, b.y))    \
  __H_DEFINE(__H2, __h##name##2, (__H2 a, __H2 b),                                                 \
           __H_PAIR(__H_ROUND(__h##name(a.x, b.x)), __H_ROUND(__h##name(a.y, b.y))))               \
  __H_DEFINE(unsigned, __h##name##2_mask, (__H2 a, __H2 b),                                        \
           __h##name(a.x, b.x) * 0xffffu | __h##name(a.y, b.y) * 0xffff0000u)
__H_COMPARE(eq, x == y)  __H_COMPARE(equ, !(x < y || x > y))  __H_COMPARE(ne, x < y || x > y)
__H_COMPARE(lt, x < y)   __H_COMPARE(ltu, !(x >= y))          __H_COMPARE(neu, x != y)
__H_COMPARE(le, x <= y)  __H_COMPARE(leu, !(x > y))
__H_COMPARE(gt, x > y)   __H_COMPARE(gtu, !(x <= y))
__H_COMPARE(ge, x >= y)  __H_COMPARE(geu, !(x < y))
__H_DEFINE(bool, __hisnan, (__H1 a), __hneu(a, a))
__H_DEFINE(__H2, __hisnan2, (__H2 a), __hneu2(a, a))
__H_DEFINE(int, __hisinf, (__H1 a), isinf(opwright_value(a)) ? (a.__x >> 15 ? -1 : 1) : 0)

// ---- Operators ----

#define __H_OPERATOR(T, op, name) __H_DEFINE(T, operator op, (const T& a, const T& b), name(a, b)) \
  __H_DEFINE(T&, operator op##=, (T& a, const T& b), a = name(a, b))
#define __H_STEP(T, op, name, one) __H_DEFINE(T&, operator op, (T& a), a = name(a, one))           \
  OPWRIGHT_INLINE T operator op(T& a, int) { T old = a; op a; return old; }
#define __H_RELATION(T, op, name)                                                                  \
  __H_DEFINE(bool, operator op, (const T& a, const T& b), name(a, b))
#define __H_OPERATORS(T, n, all, divide, one)                                                      \
  __H_OPERATOR(T, +, __hadd##n)      __H_OPERATOR(T, -, __hsub##n)                                 \
  __H_OPERATOR(T, *, __hmul##n)      __H_OPERATOR(T, /, divide)                                    \
  __H_STEP(T, ++, __hadd##n, one)    __H_STEP(T, --, __hsub##n, one)                               \
  __H_RELATION(T, ==, all##eq##n)    __H_RELATION(T, !=, all##neu##n)                              \
  __H_RELATION(T, <, all##lt##n)     __H_RELATION(T, <=, all##le##n)                               \
  __H_RELATION(T, >, all##gt##n)     __H_RELATION(T, >=, all##ge##n)                               \
  __H_DEFINE(T, operator+, (T a), a) __H_DEFINE(T, operator-, (T a), __hneg##n(a))
#ifdef __H1_OPERATORS
__H_OPERATORS(__H1, , __h, __hdiv, __H_ROUND(1))
#endif
#ifdef __H2_OPERATORS
__H_OPERATORS(__H2, 2, __hb, __h2div, __H2(__H_ROUND(1), __H_ROUND(1)))
#endif

OPWRIGHT_SHUFFLES(__H1)  OPWRIGHT_ATOMIC(atomicAdd, Device, __H1, Adds, __hadd(old, value), __H1 value)
OPWRIGHT_SHUFFLES(__H2)  OPWRIGHT_ATOMIC(atomicAdd, Device, __H2, Adds, __hadd2(old, value), __H2 value);
// clang-format on

#undef __H1
#undef __H2
#undef __H_TYPE
#undef __H_NAME
#undef __H_FORMAT
#undef __H_OTHER
#undef __H_CONVERSIONS
#undef __H1_OPERATORS
#undef __H2_OPERATORS
