// Vector types, casts, conversions, integer intrinsics, loads and stores.
#include "harness.h"

template <class T>
constexpr bool layout(size_t bytes, size_t alignment) {
  return sizeof(T) == bytes && alignof(T) == alignment;
}
#define LAYOUTS(name, n)                                                  \
  static_assert(layout<name##1>(n, n) && layout<name##2>(2 * n, 2 * n) && \
                layout<name##3>(3 * n, n) && layout<name##4>(4 * n, n < 4 ? 4 * n : 16))
LAYOUTS(char, 1);
LAYOUTS(uchar, 1);
LAYOUTS(short, 2);
LAYOUTS(ushort, 2);
LAYOUTS(int, 4);
LAYOUTS(uint, 4);
LAYOUTS(float, 4);
LAYOUTS(long, 8);
LAYOUTS(ulong, 8);
LAYOUTS(longlong, 8);
LAYOUTS(ulonglong, 8);
LAYOUTS(double, 8);

CHECKS(vectors, 1, 1) {
  const float4 v = make_float4(1, 2, 3, 4);
  CHECK(v.x == 1 && v.y == 2 && v.z == 3 && v.w == 4);
  CHECK(make_char1(-1).x == -1 && make_double2(1, 2).y == 2 && make_uint3(1, 2, 3).z == 3);
}

CHECKS(casts, 1, 1) {
  CHECK(__float_as_int(-2) == -0x40000000 && __float_as_uint(-2) == 0xc0000000);
  CHECK(__int_as_float(0x3f800000) == 1 && __uint_as_float(0xbf800000) == -1);
  CHECK(__double_as_longlong(2) == 1ll << 62 && __longlong_as_double(1ll << 62) == 2);
  CHECK(__double2hiint(0.1) == 0x3fb99999 && __double2loint(0.1) == int(0x9999999a));
  CHECK(__hiloint2double(0x3fb99999, int(0x9999999a)) == 0.1);
  CHECK(__int2double_rn(-3) == -3 && __uint2double_rn(~0u) == 4294967295.0);
}

#define GIVES(f, x, rn, rz, rd, ru) \
  (f##_rn(x) == rn && f##_rz(x) == rz && f##_rd(x) == rd && f##_ru(x) == ru)

CHECKS(conversions, 1, 1) {
  CHECK(GIVES(__float2int, 2.5f, 2, 2, 2, 3) && GIVES(__float2int, -3.5f, -4, -3, -4, -3));
  CHECK(GIVES(__double2int, 2.5, 2, 2, 2, 3) && GIVES(__double2ll, -3.5, -4, -3, -4, -3));
  CHECK(GIVES(__float2uint, 3.5f, 4, 3, 3, 4) && GIVES(__float2ll, -0.5f, 0, 0, -1, 0));
  CHECK(GIVES(__double2uint, 3.5, 4, 3, 3, 4) && GIVES(__double2ull, 0.1, 0, 0, 0, 1));
  CHECK(GIVES(__float2ull, 1.5f, 2, 1, 1, 2) && GIVES(__float2uint, -1.5f, 0, 0, 0, 0));
  CHECK(__float2int_rn(0x1p31f) == 0x7fffffff && __float2int_rz(-INFINITY) == -0x7fffffff - 1);
  CHECK(__float2ull_rn(0x1p64f) == ~0ull && __double2uint_ru(4294967295.5) == ~0u);
  const float nan = __int_as_float(0x7fffffff - threadIdx.x);
  CHECK(__float2int_rn(nan) == 0 && __float2uint_rz(nan) == 0 && __float2ull_rn(nan) == 1ull << 63);
}

CHECKS(bits, 1, 1) {
  CHECK(__popc(0xf0000001) == 5 && __popcll(~0ull) == 64);
  CHECK(__clz(0) == 32 && __clz(1) == 31 && __clz(-1) == 0 && __clzll(0) == 64 && __clzll(2) == 62);
  CHECK(__ffs(0) == 0 && __ffs(12) == 3 && __ffsll(1ll << 40) == 41);
  CHECK(__brev(0x80000003) == 0xc0000001 && __brevll(6) == 3ull << 61);
  CHECK(__fns(0xaaaaaaaa, 3, 1) == 3 && __fns(0xaaaaaaaa, 2, 2) == 5 && __fns(2, 2, 1) == ~0u);
  CHECK(__fns(0xaaaaaaaa, 2, -1) == 1 && __fns(4, 2, 0) == 2 && __fns(4, 1, -1) == ~0u);
  const unsigned low = 0x33221100, high = 0x77665544;
  CHECK(__byte_perm(low, high, 0x0725) == 0x00772255);
  CHECK(__funnelshift_l(low, high, 40) == 0x66554433 && __funnelshift_lc(low, high, 40) == low);
  CHECK(__funnelshift_r(low, high, 40) == 0x44332211 && __funnelshift_rc(low, high, 40) == high);
  CHECK(__funnelshift_l(low, high, 0) == high && __funnelshift_r(low, high, 0) == low);
}

CHECKS(integers, 1, 1) {
  CHECK(__mulhi(-1, 1) == -1 && __umulhi(~0u, 4) == 3);
  CHECK(__mul64hi(-(1ll << 62), 8) == -2 && __umul64hi(~0ull, 4) == 3);
  CHECK(__mul24(0x01ffffff, 3) == -3 && __umul24(0x01000002, 3) == 6);
  CHECK(__hadd(0x7fffffff, 0x7ffffffe) == 0x7ffffffe && __hadd(-1, 0) == -1 && __rhadd(1, 2) == 2);
  CHECK(__uhadd(~0u, ~1u) == ~1u && __urhadd(~0u, ~1u) == ~0u);
  CHECK(__sad(-2, 3, 10) == 15 && __usad(1, ~0u, 1) == ~0u);
  CHECK(__dp4a(0x01020304, -1, 100) == 90 && __dp4a(0x01020304u, ~0u, 100u) == 2650);
  CHECK(__dp4a(make_char4(1, 2, 3, -4), make_char4(1, 10, 100, 1), 0) == 317);
  CHECK(__dp2a_lo(make_short2(300, -1), make_char4(1, 2, 3, -4), 5) == 303);
  CHECK(__dp2a_hi(make_short2(300, -1), make_char4(1, 2, 3, -4), 5) == 909);
  CHECK(__dp2a_lo(0xffff0001u, 0x04030201u, 0u) == 131071 && __dp2a_hi(1u, 0xff0000u, 0u) == 255);
}

CHECKS(parts_of_a_word, 1, 1) {
  const unsigned a = 0x7f80ff01, b = 0x01010101;
  CHECK(__vadd4(a, b) == 0x80810002 && __vadd2(a, b) == 0x80810002 && __vsub4(a, b) == 0x7e7ffe00);
  CHECK(__vaddss4(a, b) == 0x7f810002 && __vaddus4(a, b) == 0x8081ff02);
  CHECK(__vsubss4(a, b) == 0x7e80fe00 && __vsubus4(b, a) == 0 && __vaddss2(a, b) == 0x7fff0002);
  CHECK(__vcmpeq4(a, b) == 0xff && __vcmpne4(a, b) == 0xffffff00 && __vcmpeq2(a, b) == 0);
  CHECK(__vcmplts4(a, b) == 0x00ffff00 && __vcmpltu4(a, b) == 0 && __vcmpleu4(a, b) == 0xff);
  CHECK(__vcmpgts4(a, b) == 0xff000000 && __vcmpges4(a, b) == 0xff0000ff);
  CHECK(__vmaxs4(a, b) == 0x7f010101 && __vmaxu4(a, b) == a && __vmins2(a, b) == 0x0101ff01);
  CHECK(__vabsdiffs4(a, b) == 0x7e810200 && __vabsdiffu4(a, b) == 0x7e7ffe00);
}

// The third tensor is zeroed memory.
CHECKS(memory_and_time, 1, 1) {
  float4* vectors = static_cast<float4*>(arguments.data[2]);
  float* numbers = &vectors[1].x;
  CHECK(__ldg(vectors + 2).w == 0 && __ldg(numbers + 8) == 0);
  __stcs(vectors, make_float4(1, 2, 3, 4));
  __stcg(numbers, 5.0f), __stwb(numbers + 1, 6.0f), __stwt(numbers + 2, 7.0f);
  CHECK(__ldcs(vectors).z == 3 && __ldca(numbers) == 5 && __ldcg(numbers + 1) == 6);
  CHECK(__ldcv(numbers + 2) == 7 && __ldlu(numbers + 2) == 7);
  const long long start = clock64();
  __nanosleep(100);
  while (clock64() == start || clock() == 0) continue;
  CHECK(clock64() > start);
}

// This one is run by the emulator alone.
KERNEL(loads_a_misaligned_vector, 1, 1) {
  const auto* shifted = reinterpret_cast<float4*>(static_cast<float*>(arguments.data[0]) + 1);
  *static_cast<float4*>(arguments.data[0]) = __ldg(shifted);
}
