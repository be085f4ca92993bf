"""Turns one instruction into a C++ statement."""

import re
from collections.abc import Callable

from opwright.emulator.cuda.ptx import forms
from opwright.emulator.cuda.ptx.forms import Opcode
from opwright.emulator.cuda.ptx.operands import OURS, Scope, parts
from opwright.emulator.cuda.ptx.parsing import Instruction, Refused

# The modifiers that registers.h has. The others change nothing here, or choose the function.
_FLAGS = """rz rm rp rna rni rzi rmi rpi ftz sat satfinite relu NaN hi wide l clamp shiftamt shared
    global to volatile cv wt relaxed acquire release acq_rel cta trans arrive"""
_CHOICES = """eq ne lt le gt ge lo ls hi hs equ neu ltu leu gtu geu num nan add min max and or xor
    exch cas inc dec up down bfly idx all any uni ballot"""
_CHOOSERS = ("setp", "atom", "red", "shfl", "vote", "redux")


def translated(instruction: Instruction, scope: Scope) -> str:
    operands = list(instruction.operands)
    if "L2::cache_hint" in instruction.opcode and operands:
        scope.value(operands.pop())
    op = forms.checked(instruction.opcode, len(operands))
    code = _SPECIAL.get(op.name, _plain)(op, operands, scope)
    return f"if ({scope.value(instruction.guard)} & 1) {{ {code} }}" if instruction.guard else code


def _function(op: Opcode, *more: object, name: str = "") -> str:
    chosen = [word for word in op.modifiers if op.name in _CHOOSERS and word in _CHOICES.split()]
    flags = [word for word in op.modifiers if word in _FLAGS.split() and word not in chosen]
    arguments = [" | ".join(f"{OURS}{flag}_" for flag in flags) or "0"]
    arguments += [f"{OURS}Choice::{word}_" for word in chosen]
    arguments += [*(OURS + kind for kind in op.types), *map(str, more)]
    return f"{OURS}{name or op.name}_<({arguments[0]}){''.join(f', {a}' for a in arguments[1:])}>"


def _call(op: Opcode, sources: list[str], scope: Scope) -> str:
    kinds = [op.types[-1]] * len(sources)
    return f"{_function(op)}({', '.join(map(scope.value, sources, kinds))})"


def _plain(op: Opcode, operands: list[str], scope: Scope) -> str:
    return f"{scope.register(operands[0])} = {_call(op, operands[1:], scope)};"


def _with_a_predicate(op: Opcode, operands: list[str], scope: Scope) -> str:
    """As in `shfl.sync d|p, ...`."""
    return scope.assign(operands[0].split("|", 1), _call(op, operands[1:], scope))


def _mov(op: Opcode, operands: list[str], scope: Scope) -> str:
    (target, source), kind = operands, OURS + op.types[0]
    targets, sources = parts(target), parts(source)
    if sorted([len(targets), len(sources)]) not in ([1, 1], [1, 2], [1, 4]):
        raise Refused(f"a mov from `{source}` to `{target}`")
    if len(targets) > 1:
        return scope.assign(targets, f"{OURS}unpack<{kind}, {len(targets)}>({scope.value(source)})")
    if len(sources) > 1:
        return (
            f"{scope.register(target)} = {OURS}pack<{kind}>({scope.vector(source, len(sources))});"
        )
    return _plain(op, [*targets, *sources], scope)


def _count(op: Opcode) -> int:
    return next((int(word[1]) for word in op.modifiers if re.fullmatch(r"[vx]\d", word)), 1)


def _load(op: Opcode, operands: list[str], scope: Scope) -> str:
    call = f"{_function(op, _count(op))}({scope.address(operands[1])})"
    return scope.assign(parts(operands[0], _count(op)), call)


def _store(op: Opcode, operands: list[str], scope: Scope) -> str:
    values = scope.vector(operands[1], _count(op), op.types[0])
    return f"{_function(op, _count(op))}({scope.address(operands[0])}, {values});"


def _atomic(op: Opcode, operands: list[str], scope: Scope) -> str:
    target, address, *sources = ["_", *operands] if op.name == "red" else operands
    arguments = [scope.address(address), *(scope.value(each, op.types[0]) for each in sources)]
    call = f"{_function(op, name='atom')}({', '.join(arguments)});"
    return call if target == "_" else f"{scope.register(target)} = {call}"


def _copy(op: Opcode, operands: list[str], scope: Scope) -> str:
    commit = "::opwright::commit_copies();"
    if not operands:
        return commit + " ::opwright::wait_for_copies(0);" * ("wait_all" in op.modifiers)
    if len(operands) == 1:
        return f"::opwright::wait_for_copies({scope.value(operands[0])});"
    size, read = scope.value(operands[2]), scope.value(operands[-1])
    if scope.is_predicate(operands[-1]):  # it says to read nothing
        read = f"{read} & 1 ? 0 : {size}"
    ends = ", ".join(map(scope.address, operands[:2]))
    return f"{OURS}cp_async_({ends}, {size}, {read}, {'cg' in op.modifiers:d});"


def _barrier(op: Opcode, operands: list[str], scope: Scope) -> str:
    function = "::__syncwarp" if "warp" in op.modifiers else _function(op, name="bar")
    return f"{function}({', '.join(map(scope.value, operands))});"


def _mma(op: Opcode, operands: list[str], scope: Scope) -> str:
    shape = next(word for word in op.modifiers if word[0] == "m")
    m, n, k = map(int, re.findall(r"\d+", shape))
    bits = [8 if kind[0] == "e" else int(re.sub(r"\D", "", kind)) for kind in op.types]
    sizes = zip([m * n, m * k, k * n, m * n], bits, strict=True)
    counts = [size // 32 * min(width, 32) // 32 for size, width in sizes]  # of registers
    elements = (f"{OURS}Element::{kind}" for kind in op.types)
    kinds = [kind if kind in ("f32", "f64") else "b32" for kind in op.types[1:]]
    sources = map(scope.vector, operands[1:], counts[1:], kinds)
    call = f"{_function(op._replace(types=[]), m, k, *elements)}({', '.join(sources)})"
    return scope.assign(parts(operands[0], counts[0]), call)


_SPECIAL: dict[str, Callable[[Opcode, list[str], Scope], str]] = {
    "mov": _mov,
    "mma": _mma,
    "cp": _copy,
    "st": _store,
    **dict.fromkeys(["ld", "ldmatrix"], _load),
    **dict.fromkeys(["atom", "red"], _atomic),
    **dict.fromkeys(["setp", "shfl"], _with_a_predicate),
    **dict.fromkeys(["bar", "barrier"], _barrier),
    **dict.fromkeys(["fence", "membar"], lambda op, *_: f"{_function(op, name='fence')}();"),
    "prefetch": lambda _, operands, scope: f"(void){scope.address(operands[0])};",
    "createpolicy": lambda _, operands, scope: f"{scope.register(operands[0])} = 0;",
    "activemask": lambda _, operands, scope: f"{scope.register(operands[0])} = ::__activemask();",
    "nanosleep": lambda _, operands, scope: f"::__nanosleep({scope.value(operands[0])});",
    "trap": lambda *_: "::__trap();",
}
