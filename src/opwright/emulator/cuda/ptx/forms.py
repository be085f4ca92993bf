"""The instructions that are emulated, with the modifiers and the types that each may have."""

import re
from typing import NamedTuple

from opwright.emulator.cuda.ptx.parsing import Refused

# Each name stands for some words. In a form, `a|b` takes one of them, and `?` makes that optional.
_WORDS = {
    "INT": "u16|u32|u64|s16|s32|s64",
    "ANYINT": "u8|s8|u16|u32|u64|s16|s32|s64",
    "BITS": "b16|b32|b64",
    "HALF": "f16|f16x2|bf16|bf16x2",
    "FLOAT": "f16|bf16|f32|f64",
    "STORED": "b8|b16|b32|b64|u8|u16|u32|u64|s8|s16|s32|s64|f32|f64",
    "ROUND": "rn|rz|rm|rp",
    "WHOLE": "rni|rzi|rmi|rpi",
    "SHARED": "shared|shared::cta",
    "SCOPE": "cta|gpu|sys",
    "KEEP": "L1::evict_normal|L1::evict_unchanged|L1::evict_first|L1::evict_last|L1::no_allocate",
    "AHEAD": "L2::64B|L2::128B|L2::256B",
    "HINT": "L2::cache_hint",
    "EVICT": "L2::evict_normal|L2::evict_unchanged|L2::evict_first|L2::evict_last",
    "ORDER": "eq|ne|lt|le|gt|ge",
    "FP8": "e4m3|e5m2",
}
# The opcodes, the number of their operands, their modifiers in any order, and their types in order.
_FORMS = """
mov              2   :                                                  : pred|BITS|INT|f32|f64
selp             4   :                                                  : BITS|INT|f32|f64
add,sub          3   : sat?                                             : INT
mul              3   : lo|hi|wide                                       : INT
mad              4   : lo|hi|wide                                       : INT
div,rem,min,max  3   :                                                  : INT
abs,neg          2   :                                                  : s16|s32|s64
and,or,xor       3   :                                                  : pred|BITS
not              2   :                                                  : pred|BITS
shl              3   :                                                  : BITS
shr              3   :                                                  : BITS|INT
shf              4   : l|r wrap|clamp                                   : b32
lop3             5   :                                                  : b32
prmt             4   :                                                  : b32
bfe              4   :                                                  : u32|u64|s32|s64
bfi              5   :                                                  : b32|b64
bfind            2   : shiftamt?                                        : u32|u64|s32|s64
popc,clz,brev    2   :                                                  : b32|b64
dp4a             4   :                                                  : u32|s32 u32|s32
add,sub,mul      3   : ROUND? ftz? sat?                                 : f32
add,sub,mul      3   : rn? ftz? sat?                                    : HALF|f64
fma,mad          4   : ROUND ftz? sat?                                  : f32
fma,mad          4   : rn ftz? sat|relu?                                : HALF|f64
div              3   : ROUND|approx|full ftz?                           : f32
div              3   : rn                                               : f64
rcp,sqrt         2   : ROUND|approx ftz?                                : f32
rcp,sqrt         2   : rn|approx ftz?                                   : f64
rsqrt            2   : approx ftz?                                      : f32|f64
lg2,sin,cos      2   : approx ftz?                                      : f32
ex2,tanh         2   : approx ftz?                                      : f32|HALF
abs,neg          2   : ftz?                                             : f32|f64|HALF
min,max          3   : ftz? NaN?                                        : f32|f64|HALF
copysign         3   :                                                  : f32|f64
setp             3   : ORDER|lo|ls|hi|hs                                : BITS|INT
setp             3   : ORDER|equ|neu|ltu|leu|gtu|geu|num|nan ftz?       : FLOAT
cvt              2   : sat?                                             : ANYINT ANYINT
cvt              2   : WHOLE ftz? sat?                                  : ANYINT FLOAT
cvt              2   : ROUND ftz? sat?                                  : FLOAT ANYINT
cvt              2   : ROUND|WHOLE? ftz? sat|satfinite? relu?           : FLOAT FLOAT
cvt              2   : rna                                              : tf32 f32
cvt              3   : rn|rz relu? satfinite?                           : f16x2|bf16x2 f32
cvt              3   : rn satfinite relu?                               : e4m3x2|e5m2x2 f32
cvt              2   : rn satfinite relu?                               : e4m3x2|e5m2x2 f16x2
cvt              2   : rn relu?                                         : f16x2 e4m3x2|e5m2x2
cvta             2   : to? global|SHARED                                : u64
ld               2   : ACCESS weak|volatile? nc? ca|cg|cs|lu|cv? AHEAD? : STORED
ld               2   : ACCESS relaxed|acquire SCOPE AHEAD?              : STORED
st               2   : ACCESS weak|volatile? wb|cg|cs|wt?               : STORED
st               2   : ACCESS relaxed|release SCOPE                     : STORED
atom             3   : ATOMIC add noftz?                                : u32|s32|u64|f32|f64|HALF
atom             3   : ATOMIC min|max|inc|dec                           : u32|s32|u64|s64
atom             3   : ATOMIC and|or|xor|exch                           : b32|b64
atom             4   : ATOMIC cas                                       : BITS
red              2   : ATOMIC add noftz?                                : u32|s32|u64|f32|f64|HALF
red              2   : ATOMIC min|max|inc|dec                           : u32|s32|u64|s64
red              2   : ATOMIC and|or|xor                                : b32|b64
fence            0   : sc|acq_rel? SCOPE                                :
membar           0   : cta|gl|sys                                       :
prefetch         1   : global? L1|L2|EVICT                              :
createpolicy     1,2 : fractional EVICT EVICT?                          : b64
cp               3,4 : async ca|cg SHARED global AHEAD? HINT?           :
cp               0   : async commit_group|wait_all                      :
cp               1   : async wait_group                                 :
bar,barrier      1,2 : cta? sync aligned?                               :
bar,barrier      2   : cta? arrive aligned?                             :
bar              1   : warp sync                                        :
shfl             5   : sync up|down|bfly|idx                            : b32
vote             3   : sync all|any|uni                                 : pred
vote             3   : sync ballot                                      : b32
redux            3   : sync add|min|max|and|or|xor                      : u32|s32|b32
activemask       1   :                                                  : b32
nanosleep        1   :                                                  : u32
trap             0   :                                                  :
ldmatrix         2   : sync aligned m8n8 x1|x2|x4 trans? SHARED?        : b16
movmatrix        2   : sync aligned m8n8 trans                          : b16
mma              4   : MMA m16n8k8|m16n8k16                             : f16 f16 f16 f16
mma              4   : MMA m16n8k8|m16n8k16                             : f32 f16 f16 f32
mma              4   : MMA m16n8k8|m16n8k16                             : f32 bf16 bf16 f32
mma              4   : MMA m16n8k4|m16n8k8                              : f32 tf32 tf32 f32
mma              4   : MMA m8n8k4                                       : f64 f64 f64 f64
mma              4   : MMA m16n8k32                                     : f32 FP8 FP8 f32
mma              4   : MMA m8n8k16|m16n8k16|m16n8k32 satfinite?         : s32 s8|u8 s8|u8 s32
mma              4   : MMA m8n8k32|m16n8k32|m16n8k64 satfinite?         : s32 s4|u4 s4|u4 s32
"""
_FORMS = _FORMS.replace("ATOMIC", "global|SHARED? relaxed|acquire|release|acq_rel? SCOPE? HINT?")
_FORMS = _FORMS.replace("ACCESS", "global|SHARED? KEEP? HINT? v2|v4?")
_FORMS = _FORMS.replace("MMA", "sync aligned row col")
_TYPE = re.compile(r"[bus]\d+|(b?f|tf)\d+(x2)?|e\dm\d(x2)?|pred")


class Form(NamedTuple):
    counts: set[int]
    modifiers: list[tuple[set[str], bool]]  # each with whether it may be left out
    types: list[set[str]]

    def takes(self, modifiers: list[str], types: list[str]) -> bool:
        rest = list(modifiers)
        for choices, is_optional in self.modifiers:
            if found := next((word for word in rest if word in choices), None):
                rest.remove(found)
            elif not is_optional:
                return False
        is_typed = len(types) == len(self.types) and all(map(set.__contains__, self.types, types))
        return is_typed and not rest


class Opcode(NamedTuple):
    name: str
    modifiers: list[str]
    types: list[str]


def _choices(text: str) -> set[str]:
    words = (_WORDS.get(word, word) for word in text.rstrip("?").split("|"))
    return set("|".join(words).split("|"))


FORMS: dict[str, list[Form]] = {}
for _line in _FORMS.strip().splitlines():
    _head, _modifiers, _types = (part.split() for part in re.split(r" :(?: |$)", _line))
    _form = Form(
        set(map(int, _head[1].split(","))),
        [(_choices(word), word.endswith("?")) for word in _modifiers],
        list(map(_choices, _types)),
    )
    for _name in _head[0].split(","):
        FORMS.setdefault(_name, []).append(_form)


def checked(opcode: str, operands: int) -> Opcode:
    """`operands` does not count the one for a cache hint."""
    name, *words = opcode.split(".")
    types = [word for word in words if _TYPE.fullmatch(word)]
    modifiers = [word for word in words if word not in types]
    forms = [form for form in FORMS.get(name, ()) if form.takes(modifiers, types)]
    if not forms or (name == "mma" and modifiers.index("row") > modifiers.index("col")):
        raise Refused(f"the instruction `{opcode}`")
    if not any(operands in form.counts for form in forms):
        raise Refused(f"`{opcode}` with {operands} operands")
    return Opcode(name, [word.partition("::cta")[0] for word in modifiers], types)
