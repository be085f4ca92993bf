"""Splits the text of an `asm` statement into declarations, braces and instructions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass


class Refused(Exception):
    """The text has something that is not emulated, or that is no PTX. The argument names it."""


@dataclass(frozen=True)
class Declaration:
    type: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Instruction:
    guard: str  # such as `p` or `!p`, or empty
    opcode: str  # with its modifiers
    operands: tuple[str, ...]  # with no spaces


Statement = Declaration | Instruction | str  # the last is `{` or `}`

NAME = r"[%$_a-zA-Z][\w$]*"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DECLARATION = re.compile(r"\.reg\s*\.(\w+)\s+(.+)", re.DOTALL)
_INSTRUCTION = re.compile(
    rf"(?:@\s*(!?\s*{NAME})\s+)?([a-z]\w*(?:\s*\.\w+(?:::\w+)*)*)(.*)", re.DOTALL
)
_CLOSING = {"{": "}", "[": "]", "(": ")"}


def statements(text: str) -> Iterator[Statement]:
    text, depth = _COMMENT.sub(" ", text).replace("%%", "%"), 0
    while text := text.strip():
        if text[0] in "{};":
            depth += (text[0] == "{") - (text[0] == "}")
            if depth < 0:
                break
            yield from text[0].strip(";")
            text = text[1:]
        else:
            first, semicolon, text = text.partition(";")
            statement = _statement(first.strip())
            if not semicolon:
                raise Refused(f"`{_short(first)}` with no semicolon")
            yield statement
    if depth:
        raise Refused("a brace whose partner is in another asm statement")


def _statement(text: str) -> Statement:
    if declared := _DECLARATION.fullmatch(text):
        return Declaration(declared[1], tuple(_names(declared[2])))
    if re.match(rf"{NAME}\s*:(?!:)", text):
        raise Refused(f"the label `{text.partition(':')[0].strip()}`")
    if not (found := _INSTRUCTION.fullmatch(text)):
        raise Refused(f"`{_short(text)}`")
    guard, opcode, operands = ("".join(part.split()) for part in found.groups(""))
    if re.search(r"\w\s+[\w%]", found[3]):
        raise Refused(f"`{_short(text)}`, which lacks a comma or a semicolon")
    return Instruction(guard, opcode, tuple(split(operands)))


def _names(text: str) -> Iterator[str]:
    """`r<3>` declares r0, r1 and r2."""
    for part in text.split(","):
        if not (found := re.fullmatch(rf"\s*({NAME})\s*(?:<\s*(\d{{1,3}})\s*>)?\s*", part)):
            raise Refused(f"the declaration of `{_short(part)}`")
        yield from (f"{found[1]}{i}" for i in range(int(found[2]))) if found[2] else [found[1]]


def split(text: str) -> list[str]:
    """At the commas that are outside all brackets."""
    parts, awaited = [""], list[str]()
    for character in text:
        if character in _CLOSING:
            awaited.append(_CLOSING[character])
        elif character in _CLOSING.values() and (not awaited or awaited.pop() != character):
            raise Refused(f"the brackets in `{_short(text)}`")
        if character == "," and not awaited:
            parts.append("")
        else:
            parts[-1] += character
    if awaited or (text and not all(parts)):
        raise Refused(f"the operands `{_short(text)}`")
    return parts if text else []


def _short(text: str) -> str:
    return " ".join(text.split())[:80]
