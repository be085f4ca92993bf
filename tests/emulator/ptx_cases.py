"""Instructions, each with what the PTX manual says that it gives, written in Python.

`a`, `b` and `c` are 32-bit inputs, `d` is the result, and the rest are declared in test_ptx.py.
"""

import math
import struct

import torch


def signed(x, bits=32):
    return (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def real(x):
    return struct.unpack("f", struct.pack("I", x))[0]


def bits(x, dtype=torch.float32):
    code = torch.tensor([x], dtype=torch.float64).to(dtype).view(torch.uint8).tolist()
    return int.from_bytes(bytes(code), "little")


def pair(x, dtype=torch.float16):
    return torch.tensor([signed(x)], dtype=torch.int32).view(dtype).tolist()


def packed(values, dtype=torch.float16):
    return sum(bits(value, dtype) << 8 * dtype.itemsize * i for i, value in enumerate(values))


def on_pairs(function, dtype=torch.float16):
    return lambda *abc: packed(map(function, *(pair(x, dtype) for x in abc)), dtype)


def field(a, start, length, is_signed):
    start, length = start & 255, length & 255
    sign = is_signed and length and a >> min(start + length - 1, 31) & 1
    inside = [i < length and start + i <= 31 for i in range(32)]
    return sum((a >> start + i & 1 if inside[i] else sign) << i for i in range(32))


def permuted(a, b, c):
    chosen = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
    return sum((255 * (x >> 7) if sign else x) << 8 * i for i, (x, sign) in enumerate(chosen))


def inserted(a, b, c):
    mask = (1 << (c >> 8 & 63)) - 1 << (c & 63)
    return b & ~mask | a << (c & 63) & mask


def clamp(x, low, high):
    return max(low, min(x, high))


def towards_zero(x):
    return bits(x) - (abs(real(bits(x))) > abs(x))


SMALL = "and.b32 t, c, 63; bfe.u32 u, c, 8, 6; "
INTEGERS = {
    "add.sat.s32 d, a, b;": lambda a, b, c: clamp(signed(a) + signed(b), -(2**31), 2**31 - 1),
    "sub.u32 d, a, 0x10U;": lambda a, b, c: a - 16,
    "mul.hi.s32 d, a, b;": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mad.hi.u32 d, a, b, c;": lambda a, b, c: (a * b >> 32) + c,
    "mul.wide.s32 w, a, b; mov.b64 {_, d}, w;": lambda a, b, c: signed(a) * signed(b) >> 32,
    "rem.s32 d, a, -7;": lambda a, b, c: int(math.fmod(signed(a), 7)),
    "min.s32 t, a, b; max.u32 d, t, c;": lambda a, b, c: max(min(a, b, key=signed), c),
    "abs.s32 d, a;": lambda a, b, c: abs(signed(a)),
    "lop3.b32 d, a, b, c, (0xf0 & 0xcc) | 0xaa;": lambda a, b, c: a & b | c,
    "lop3.b32 d, a, b, c, 0x1a;": lambda a, b, c: (a & b | c) ^ a,
    "prmt.b32 d, a, b, c;": permuted,
    SMALL + "bfe.u32 d, a, t, u;": lambda a, b, c: field(a, c & 63, c >> 8 & 63, False),
    SMALL + "bfe.s32 d, a, t, u;": lambda a, b, c: field(a, c & 63, c >> 8 & 63, True),
    SMALL + "bfi.b32 d, a, b, t, u;": inserted,
    SMALL + "shl.b32 d, a, t;": lambda a, b, c: a << (c & 63),
    SMALL + "shr.s32 d, a, t;": lambda a, b, c: signed(a) >> (c & 63),
    SMALL + "shf.l.clamp.b32 d, a, b, t;": lambda a, b, c: (b << 32 | a) << min(c & 63, 32) >> 32,
    "shf.r.wrap.b32 d, a, b, c;": lambda a, b, c: (b << 32 | a) >> c % 32,
    "bfind.s32 d, a;": lambda a, b, c: max(signed(a), ~signed(a)).bit_length() - 1,
    "clz.b32 t, a; popc.b32 u, b; mad.lo.u32 d, t, 64, u;": (
        lambda a, b, c: 64 * (32 - a.bit_length()) + b.bit_count()
    ),
    "brev.b32 d, a;": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "dp4a.u32.s32 d, a, b, c;": (
        lambda a, b, c: c + sum((a >> i & 255) * signed(b >> i, 8) for i in (0, 8, 16, 24))
    ),
    "setp.lt.s32 p|q, a, b; @p mov.b32 d, 1; @q mov.b32 d, c;": (
        lambda a, b, c: 1 if signed(a) < signed(b) else c
    ),
    "setp.hi.u32 p, a, b; setp.ne.b32 q, c, 0; and.pred p, p, q; not.pred p, p; selp.b32 d, a, b, p;": (  # noqa: E501
        lambda a, b, c: b if a > b and c else a
    ),
    "mov.b32 {h0, h1}, a; mov.b32 d, {h1, h0};": lambda a, b, c: a >> 16 | a << 16,
    "cvt.sat.s8.s32 h0, a; cvt.s32.s16 d, h0;": lambda a, b, c: clamp(signed(a), -128, 127),
    "cvt.rn.f32.s32 d, a;": lambda a, b, c: bits(signed(a)),
    "cvt.rz.f32.u32 d, a;": lambda a, b, c: towards_zero(a),
    "mov.b32 t, 1; { .reg .b32 t; mov.b32 t, 2; mov.b32 u, t; } mad.lo.s32 d, t, 10, u;": (
        lambda a, b, c: 12
    ),
}
FLOATS = {
    "fma.rn.f32 d, a, b, c;": lambda a, b, c: bits(real(a) * real(b) + real(c)),
    "mul.rz.f32 d, a, b;": lambda a, b, c: towards_zero(real(a) * real(b)),
    "add.sat.f32 d, a, 0f3F000000;": lambda a, b, c: bits(clamp(real(a) + 0.5, 0, 1)),
    "div.rn.f32 d, a, -1.5e1;": lambda a, b, c: bits(real(a) / -15),
    "mul.ftz.f32 t, a, 0f00000100; abs.f32 d, t;": lambda a, b, c: 0,
    "max.f32 d, a, 0f7FC00000;": lambda a, b, c: a,
    "setp.geu.f32 p, a, b; selp.f32 d, 1.0, 0f00000000, p;": lambda a, b, c: bits(
        real(a) >= real(b)
    ),
    "cvt.rni.sat.s8.f32 h0, a; cvt.s32.s8 d, h0;": lambda a, b, c: clamp(round(real(a)), -128, 127),
    "cvt.rmi.u32.f32 d, a;": lambda a, b, c: max(0, math.floor(real(a))),
    "cvt.rpi.f32.f32 t, a; abs.f32 d, t;": lambda a, b, c: bits(abs(math.ceil(real(a)))),
    "cvt.rna.tf32.f32 d, a;": lambda a, b, c: a + 0x1000 & ~0x1FFF,
    "cvt.rn.f16x2.f32 d, a, b;": lambda a, b, c: packed([real(b), real(a)]),
    "cvt.rn.relu.bf16x2.f32 d, a, b;": (
        lambda a, b, c: packed([max(0, real(b)), max(0, real(a))], torch.bfloat16)
    ),
    "cvt.f64.f32 w, a; add.f64 w, w, 0.1; cvt.rn.f32.f64 d, w;": lambda a, b, c: bits(
        real(a) + 0.1
    ),
}
HALVES = {
    "sub.f16x2 d, a, b;": on_pairs(lambda x, y, z: x - y),
    "fma.rn.f16x2 d, a, b, c;": on_pairs(lambda x, y, z: x * y + z),
    "max.f16x2 t, a, b; neg.f16x2 d, t;": on_pairs(lambda x, y, z: -max(x, y)),
    "fma.rn.relu.bf16x2 d, a, b, c;": on_pairs(lambda x, y, z: max(0, x * y + z), torch.bfloat16),
    "mov.b32 {h0, h1}, a; mul.f16 h0, h0, h1; cvt.f32.f16 d, h0;": (
        lambda a, b, c: bits(pair(packed([math.prod(pair(a))]))[0])
    ),
}
APPROXIMATE = {
    "ex2.approx.ftz.f32 d, a;": lambda x: 2**x,
    "abs.f32 t, a; lg2.approx.f32 d, t;": lambda x: math.log2(abs(x)),
    "abs.f32 t, a; rsqrt.approx.f32 d, t;": lambda x: abs(x) ** -0.5,
    "rcp.approx.ftz.f32 d, a;": lambda x: 1 / x,
    "tanh.approx.f32 d, a;": math.tanh,
    "sin.approx.f32 d, a;": math.sin,
}
# These get every lane's `a`, and this lane's number.
WARPS = {
    "shfl.sync.bfly.b32 d, a, 5, 0x1f, -1;": lambda a, i: a[i ^ 5],
    "shfl.sync.idx.b32 d, a, 3, 0x181f, 0xffffffff;": lambda a, i: a[i // 8 * 8 + 3],
    "shfl.sync.up.b32 d|p, a, 2, 0x1000, -1; @!p mov.b32 d, 7;": (
        lambda a, i: a[i - 2] if i % 16 >= 2 else 7
    ),
    "shfl.sync.down.b32 d, a, 9, 31, -1;": lambda a, i: a[i + 9] if i < 23 else a[i],
    "setp.lt.s32 p, a, 0; vote.sync.ballot.b32 d, !p, -1;": (
        lambda a, i: sum((x < 2**31) << k for k, x in enumerate(a))
    ),
    "redux.sync.min.s32 d, a, -1;": lambda a, i: min(a, key=signed),
    "mov.u32 t, %%laneid; mov.u32 u, %lanemask_lt; add.u32 d, t, u;": lambda a, i: i + 2**i - 1,
}

# For mma.sync: which element of a matrix each lane's values are. These are the layouts of CUTLASS's
# cute/atom/mma_traits_sm80.hpp, a second source beside the PTX manual. Each has the strides of
# lane % 4 and lane / 4, and then a size and a stride for each digit of a value's number. They give
# an index into a column-major matrix of M by K, N by K, or M by N.
C16, C8 = ((32, 1), (2, 16), (2, 8)), ((16, 1), (2, 8))
ROW8, ROW16, ROW32 = ((8, 1), (1, 0)), ((32, 1), (4, 8)), ((64, 1), (8, 8))
K16 = ((32, 1), (2, 16), (2, 8), (2, 128)), ((16, 1), (2, 8), (2, 64)), C16
K32 = ((64, 1), (4, 16), (2, 8), (2, 256)), ((32, 1), (4, 8), (2, 128)), C16
MMA = {
    "m16n8k8.f16.f16.f16.f16": (C16, C8, C16),
    "m16n8k8.f32.bf16.bf16.f32": (C16, C8, C16),
    "m16n8k16.f16.f16.f16.f16": K16,
    "m16n8k16.f32.f16.f16.f32": K16,
    "m16n8k16.f32.bf16.bf16.f32": K16,
    "m16n8k4.f32.tf32.tf32.f32": (((16, 1), (2, 8)), ROW8, C16),
    "m16n8k8.f32.tf32.tf32.f32": (((16, 1), (2, 8), (2, 64)), ((8, 1), (2, 32)), C16),
    "m8n8k4.f64.f64.f64.f64": (ROW8, ROW8, C8),
    "m8n8k16.s32.s8.u8.s32": (ROW16, ROW16, C8),
    "m16n8k16.s32.u8.s8.s32": (((64, 1), (4, 16), (2, 8)), ROW16, C16),
    "m16n8k32.s32.s8.s8.s32": K32,
    "m8n8k32.s32.s4.u4.s32": (ROW32, ROW32, C8),
    "m16n8k64.s32.s4.s4.s32": (
        ((128, 1), (8, 16), (2, 8), (2, 512)),
        ((64, 1), (8, 8), (2, 256)),
        C16,
    ),
}
