"""Gives each variable of device code that has no initial value a value that the runtime can vary.

runtime/undefined.h says how that shows whether a result depends on it.
"""

import itertools
from collections.abc import Iterator

from opwright.emulator.cuda.tokens import CLASSES, NO_FUNCTION, Code, is_name

_NO_VARIABLE = {"return", "goto", "using", "typedef", "delete", "throw", "else", "do", "case"}
_NO_VARIABLE |= {"static", "extern", "__shared__", "namespace", "new", "sizeof", "friend"}
_NO_VARIABLE |= {"template", "auto", *CLASSES}
_LABELS = {"case", "default", "public", "protected", "private"}


def mark_variables(code: Code, i: int) -> None:
    """If a `for` loop or a block starts at `i`, mark the variables that it declares."""
    if code.reads(i, "for", "("):
        end = next((k for k in code.outermost(i + 2) if code[k] == ";"), i)
        if (name := code[end - 1]) in _unset_names(code, i + 2, end):
            code.append(end - 1, f' = ::opwright::unset_value<decltype({name})>("{name}")')
        _mark_own_initial_values(code, i + 2, end)
    elif code[i] == "{" and _holds_statements(code, i):
        for first, end in _statements(code, i):
            code.append(
                end, "".join(f" {_unset(name)};" for name in _unset_names(code, first, end))
            )
            _mark_own_initial_values(code, first, end)


def mark_members(code: Code, members: int, methods: set[str], constructor: int, body: int) -> None:
    """Mark the members that a constructor's list leaves out. `members` is its class's `{`."""
    head = itertools.dropwhile(lambda k: code[k] != "(", code.outside_templates(constructor, body))
    colon = next((k for k in head if code[k] == ":"), body)
    named, names = {code[k] for k in range(colon, body)}, []
    for first, end in _statements(code, members):
        names += _unset_names(code, first, end)
        for _, *value in _declarators(code, first, end):
            if value and code[value[0]] != "(":  # a member's own initial value
                named |= {code[k] for k in range(value[0], end)}
    if named.isdisjoint({"this", *methods}):  # a call may have set any member
        for name in (name for name in names if name not in named):
            member = f"this->{name}"
            code.append(
                body, f' ::opwright::unset_member<decltype({member})>(&{member}, "{name}");'
            )


def _unset(name: str) -> str:
    return f'::opwright::unset({name}, "{name}")'


def _mark_own_initial_values(code: Code, first: int, end: int) -> None:
    """As in `float sum = sum + x`."""
    for name, *rest in _declarators(code, first, end):
        if len(rest) < 2 or code[rest[0]] != "=" or code[rest[1]] == "{":
            continue
        last = code.partner(rest[-1]) if code[rest[-1]] in ("(", "[", "{") else rest[-1]
        uses = [k for k in range(rest[1], last + 1) if code[k] == code[name]]
        if any(code[k - 1] not in (".", "->", "::") for k in uses):
            code.append(rest[0], f" ({_unset(code[name])},")
            code.append(last, ")")


def _holds_statements(code: Code, opening: int) -> bool:
    """False for a class, and for an expression of the form `({ ... })`."""
    k = opening - 1
    while code[k] not in ("", ";", "{", "}", "(", *CLASSES):
        k = code.partner(k) - 1 if code[k] == ")" else k - 1
    is_parameter = code[k - 1] in ("<", ",")  # as in `template <class T>`
    return code[opening - 1] != "(" and (code[k] not in CLASSES or is_parameter)


def _statements(code: Code, opening: int) -> Iterator[tuple[int, int]]:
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


def _declarators(code: Code, first: int, end: int) -> list[list[int]]:
    """If this statement declares variables, the outermost tokens of each, from its name on."""
    parts: list[list[int]] = [[]]
    tokens = list(code.outside_templates(first, end))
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


def _unset_names(code: Code, first: int, end: int) -> list[str]:
    names = [code[part[0]] for part in _declarators(code, first, end) if len(part) == 1]
    # One that is named again may be set there, as in `float whole, rest = modff(x, &whole)`.
    words = [code[k] for k in range(first, end)]
    return [name for name in names if is_name(name) and words.count(name) == 1]
