"""Finds the statements of device code, and the variables that they declare."""

import itertools
from collections.abc import Iterator

from opwright.emulator.cuda.tokens import CLASSES, NO_FUNCTION, Code, is_name

_NO_VARIABLE = {"return", "goto", "using", "typedef", "delete", "throw", "else", "do", "case"}
_NO_VARIABLE |= {"static", "extern", "__shared__", "namespace", "new", "sizeof", "friend"}
_NO_VARIABLE |= {"template", "auto", *CLASSES}
ACCESS = {"public", "protected", "private"}
_LABELS = {"case", "default", *ACCESS}


def holds_statements(code: Code, opening: int) -> bool:
    """False for a class, and for an expression of the form `({ ... })`."""
    k = opening - 1
    while code[k] not in ("", ";", "{", "}", "(", *CLASSES):
        k = code.partner(k) - 1 if code[k] == ")" else k - 1
    is_parameter = code[k - 1] in ("<", ",")  # as in `template <class T>`
    return code[opening - 1] != "(" and (code[k] not in CLASSES or is_parameter)


def statements(code: Code, opening: int) -> Iterator[tuple[int, int]]:
    """The first token and the semicolon of each plain statement in these braces."""
    first = opening + 1
    for k in code.outermost(first):
        if code[k] == ";":
            yield first, k
        if code[k] == ";" or (code[k] == ":" and code[first] in _LABELS):
            first = k + 1
        elif code[k] == "{" and code[code.partner(k) + 1] not in (",", ";"):
            is_class = any(code[word] in CLASSES for word in code.outside_templates(first, k))
            first = first if is_class else code.partner(k) + 1


def declarators(code: Code, first: int, end: int, may_be_static: bool = False) -> list[list[int]]:
    """If this statement declares variables, the outermost tokens of each, from its name on."""
    parts: list[list[int]] = [[]]
    tokens = list(code.outside_templates(first, end))
    tokens = [k for k in tokens if not (may_be_static and code[k] == "static")]
    if code[first] in CLASSES:  # as in `union { float f; int i; } u`, whose type the `}` stands for
        body = next((k for k in tokens if code[k] == "{"), None)
        tokens = [k for k in tokens if k > (body or first)]
        parts[0] += [first] if body else []
    for k in tokens:
        is_attribute = code[k] in ("__attribute__", "alignas") or code[k - 1] in NO_FUNCTION
        is_in_value = any(code[earlier] == "=" for earlier in parts[-1])
        if code[k] == ",":
            parts.append([])
        elif is_in_value or not (code[k] in ("[", "*", "struct") or is_attribute):
            parts[-1].append(k)
    words = ["type" if k == first and code[k] in CLASSES else code[k] for k in parts[0]]
    start = list(itertools.takewhile(lambda word: word not in ("=", "(", "{"), words))
    is_type = all(word == "::" or (is_name(word) and word not in _NO_VARIABLE) for word in start)
    if code[first] == "*" or not (is_type and len(start) > 1 and is_name(start[-2])):
        return []
    return [part for part in [parts[0][len(start) - 1 :], *parts[1:]] if part]
