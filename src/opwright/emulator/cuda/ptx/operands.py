"""Turns the operands of an instruction into C++."""

import re
import struct

from opwright.emulator.cuda.ptx.parsing import NAME, Declaration, Refused, split

OURS = "::opwright::ptx::"
_LANE = "::opwright::lane()"
_SPECIAL = {
    "%laneid": _LANE,
    "%warpid": "(::opwright::thread_rank() / 32)",
    "%lanemask_eq": f"(1u << {_LANE})",
    "%lanemask_lt": f"((1u << {_LANE}) - 1)",
    "%lanemask_le": f"((2u << {_LANE}) - 1)",
    "%lanemask_gt": f"(~1u << {_LANE})",
    "%lanemask_ge": f"(~0u << {_LANE})",
    "%smid": "(::blockIdx.x % ::cudaDeviceProp{}.multiProcessorCount)",
    "%nsmid": "::cudaDeviceProp{}.multiProcessorCount",
    "WARP_SZ": "32",
    **dict.fromkeys(["%clock", "%clock64", "%globaltimer"], "::clock64()"),
}
_AXES = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_SPECIAL |= {f"%{ptx}.{axis}": f"::{cuda}.{axis}" for ptx, cuda in _AXES.items() for axis in "xyz"}
_INTEGER = r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,21}|[1-9]\d{0,18})U?"
_TERM = rf"[-~(]*(?:{_INTEGER}|%\d+)\)*"
_CONSTANT = re.compile(rf"{_TERM}(?:(?:[-+*&|^]|<<|>>){_TERM})*")
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


class Scope:
    """The registers that can be named: the statement's operands, and those that it declares."""

    def __init__(self, outputs: int, inputs: int) -> None:
        self.parameters = [f"__r{i}" for i in range(outputs + inputs)]
        self._levels = [{f"%{i}": (name, "") for i, name in enumerate(self.parameters)}]
        self._count = len(self.parameters)

    def enter(self) -> None:
        self._levels.append({})

    def leave(self) -> None:
        self._levels.pop()

    def declare(self, declaration: Declaration) -> str:
        variables = []
        for name in declaration.names:
            self._count += 1
            self._levels[-1][name] = (variable := f"__r{self._count}"), declaration.type
            variables.append(f'{variable} = {OURS}unset_register("{name}")')
        return f"{OURS}Register {', '.join(variables)};" if variables else ""

    def is_predicate(self, text: str) -> bool:
        return self._find(text.removeprefix("!"))[1] == "pred"

    def register(self, text: str) -> str:
        if variable := self._find(text)[0]:
            return variable
        if re.fullmatch(r"%\d+", text):
            raise Refused(f"the operand {text}, which the asm statement lacks")
        raise Refused(f"`{text}`, which is no register that this asm statement declares")

    def value(self, text: str, kind: str = "") -> str:
        """`kind` is the type that the instruction reads, which says what a literal means."""
        if text.startswith("!"):
            return f"(~{self.register(text[1:])})"
        if text in _SPECIAL:
            return f"{OURS}Register({_SPECIAL[text]})"
        if bits := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
            if kind != ("f64" if bits[1] else "f32"):
                return f"0x{bits[1] or bits[2]}ull"
            (number,) = struct.unpack(">f" if bits[1] else ">d", bytes.fromhex(bits[1] or bits[2]))
            return _real(number, kind)
        if _DECIMAL.fullmatch(text) and kind in ("f32", "f64"):
            return _real(float(text), kind)
        is_other = re.fullmatch(r"b?f\d.*", kind) or re.fullmatch(r"%\d+", text)
        if _CONSTANT.fullmatch(text) and not is_other:
            return "(" + re.sub(rf"%\d+|{_INTEGER}", self._term, text) + ")"
        if not re.fullmatch(rf"{NAME}(\.\w+)?|%\d+", text):
            raise Refused(f"the operand `{text}`")
        return self.register(text)

    def address(self, text: str) -> str:
        if not (found := re.fullmatch(r"\[([^-+]+)(?:\+?(.+))?\]", text)):
            raise Refused(f"the address `{text}`")
        return f"({self.value(found[1])} + {self.value(found[2] or '0')})"

    def vector(self, text: str, count: int, kind: str = "") -> str:
        values = ", ".join(self.value(part, kind) for part in parts(text, count))
        return f"{OURS}Registers<{count}>{{{{{values}}}}}"

    def assign(self, targets: list[str], call: str) -> str:
        """For a call that returns `Registers`. The target `_` takes nothing."""
        stores = (f"{self.register(t)} = __v.at[{i}];" for i, t in enumerate(targets) if t != "_")
        return f"{{ const auto __v = {call}; {' '.join(stores)} }}"

    def _term(self, term: re.Match[str]) -> str:
        return f"{term[1]}ull" if term[1] else self.register(term[0])

    def _find(self, name: str) -> tuple[str, str]:
        return next((level[name] for level in self._levels[::-1] if name in level), ("", ""))


def parts(text: str, count: int | None = None) -> list[str]:
    """Those of a vector in braces. One register needs none."""
    found = split(text[1:-1]) if text[0] + text[-1] == "{}" else [text]
    if not found or len(found) != (count or len(found)):
        raise Refused(f"`{text}` in place of {count or 'some'} registers")
    return found


def _real(number: float, kind: str) -> str:
    try:
        return f"0x{struct.pack('>f' if kind == 'f32' else '>d', number).hex()}ull"
    except OverflowError:
        raise Refused(f"the number {number} as a float") from None
