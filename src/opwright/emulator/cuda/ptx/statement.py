"""Turns an `asm` statement into a lambda, which is called with the statement's operands."""

import codecs
import re
from collections.abc import Iterator

from opwright.emulator.cuda.ptx import instructions, parsing
from opwright.emulator.cuda.ptx.operands import OURS, Scope
from opwright.emulator.cuda.ptx.parsing import Declaration, Instruction, Refused
from opwright.emulator.cuda.tokens import Code

_WRAPPERS = {"=": "output", "+": "update", "": "input"}


def translate(code: Code, first: int, opening: int) -> None:
    """The statement starts at `first`. Nothing is edited if this raises `Refused`."""
    close, end = code.partner(opening), opening + 1
    while code[end].endswith('"'):
        end += 1
    if code[end] not in (":", "::", ")"):
        raise Refused("an asm statement whose text is not a string literal")
    text = "".join(_content(code[k]) for k in range(opening + 1, end))
    operands = list(_operands(code, end))
    if not (text or operands):  # it only keeps the compiler from moving accesses
        return
    outputs = sum(bool(mode) for _, mode in operands)
    scope = Scope(outputs, len(operands) - outputs)
    lines = list(body_of(text, scope))
    body = " ".join(lines)

    parameters = (
        f"{OURS}Register{'&' * (i < outputs)} {name}" for i, name in enumerate(scope.parameters)
    )
    kept = {k for at, _ in operands for k in range(at + 1, code.partner(at + 1) + 1)}
    for k in set(range(first, close)) - kept:
        code.remove(k, k + 1)
    code.replace(first, f"[]({', '.join(parameters)}) __attribute__((always_inline)) {{ {body} }}(")
    for i, (at, mode) in enumerate(operands):
        is_doubtful = mode == "=" and not _is_set_first(scope.parameters[i], lines)
        code.replace(at, f"{', ' * (i > 0)}{OURS}{'doubtful_' * is_doubtful}{_WRAPPERS[mode]}")


def _is_set_first(variable: str, lines: list[str]) -> bool:
    first = next((line for line in lines if re.search(rf"\b{variable}\b", line)), "if ")
    return not first.startswith("if ") and not re.search(rf"\b{variable}\b(?! =)", first)


def body_of(text: str, scope: Scope) -> Iterator[str]:
    for statement in parsing.statements(text):
        if isinstance(statement, Instruction):
            yield instructions.translated(statement, scope)
        elif isinstance(statement, Declaration):
            yield scope.declare(statement)
        else:
            scope.enter() if statement == "{" else scope.leave()
            yield statement


def _content(literal: str) -> str:
    if raw := re.fullmatch(r'R"([^(]*)\((.*)\)\1"', literal, re.DOTALL):
        return raw[2]
    return codecs.decode(literal[1:-1].encode("ascii", "replace"), "unicode_escape")


def _operands(code: Code, i: int) -> Iterator[tuple[int, str]]:
    """Where each constraint stands, and its `=` or `+`. After the third colon come no operands."""
    colons = 0
    for k in code.outermost(i):
        colons += code[k].count(":") * (code[k] in (":", "::"))
        if code[k] == "[":
            raise Refused("an operand that has a name")
        if code[k] == "(" and colons < 3:
            found = re.fullmatch(r'"([=+]?)&?[hrlfdn]"', code[k - 1])
            if not found or bool(found[1]) != (colons == 1):
                raise Refused(f"the constraint {code[k - 1]} there")
            yield k - 1, found[1]
