"""Finds the user's functions, tells host code from device code, and adds the checks of each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from opwright.emulator.cuda.tokens import Code, is_name

# What `__host__` and `__device__` are defined as, so that no string holds them by chance.
HOST, DEVICE = "__opwright_host", "__opwright_device"
_CLASSES = {"struct", "class", "union", "enum"}
_NO_FUNCTION = {"__attribute__", "alignas", "decltype", "__typeof__", "__launch_bounds__"}
_NO_FUNCTION |= {"requires", "explicit", "noexcept", "sizeof", "static_assert"}
_NO_VARIABLE = {"return", "goto", "using", "typedef", "delete", "throw", "else", "do", "case"}
_NO_VARIABLE |= {"static", "extern", "__shared__", "namespace", "new", "sizeof", *_CLASSES}


@dataclass(frozen=True)
class Declaration:
    """One outside any function. It may declare a variable, or declare or define a function."""

    name: str
    head: frozenset[str]  # the words before its body or its semicolon
    first: int
    end: int  # its body's `{`, or its semicolon
    is_function: bool
    is_member: bool

    @property
    def is_constant(self) -> bool:
        """torch has nvcc allow such a function on both sides."""
        return not self.head.isdisjoint({"constexpr", "consteval"})

    @property
    def is_device_code(self) -> bool:
        return not self.head.isdisjoint({DEVICE, "__global__"})


def declarations(code: Code, first: int = 0, is_member: bool = False) -> Iterator[Declaration]:
    for end in code.outermost(first):
        if code[end] not in (";", "{"):
            continue
        head = list(_outside_templates(code, first, end))
        words, (name, is_function) = frozenset(code[k] for k in head), _name(code, head)
        if code[end] == "{" and not is_function:
            if "=" not in words and not words.isdisjoint({"namespace", "extern", *_CLASSES}):
                yield from declarations(code, end + 1, not words.isdisjoint(_CLASSES))
                first = code.partner(end) + 1
            elif is_name(code[code.partner(end) + 1]):
                first = code.partner(end) + 1
        elif code[end] == ";" or code[code.partner(end) + 1] not in (",", "{", "."):  # not `: x{0}`
            yield Declaration(name, words, first, end, is_function, is_member)
            first = (end if code[end] == ";" else code.partner(end)) + 1


def _outside_templates(code: Code, first: int, end: int) -> Iterator[int]:
    depth = 0
    for k in code.outermost(first):
        if k >= end:
            return
        if code[k] == "<" and code[k + 1] not in ("<", "=") and code[k - 1] != "operator":
            follows_name = is_name(code[k - 1]) or code.reads(k - 3, "operator", "(", ")")
            depth += follows_name and any(code[later] == ">" for later in range(k, end))
        if not depth:
            yield k
        depth -= depth > 0 and code[k] == ">" and code.spelled(k, k + 2) != ">="


def _name(code: Code, head: list[int]) -> tuple[str, bool]:
    """What these tokens declare, and whether that is a function."""
    words = [code[k] for k in head]
    has_several = "," in words and ":" not in words  # as in `dim3 grid(4), block{32}`
    for before, k in itertools.pairwise(head):
        if code[before] == "operator":
            return f"operator{code[k]}", True
        if code[k] in ("=", "(") and is_name(code[before]) and code[before] not in _NO_FUNCTION:
            is_pointer = code[k + 1] in ("*", "&")
            is_function = code[k] == "(" and not (is_pointer or has_several)
            return "~" * (code[before - 1] == "~") + code[before], is_function
    return "", False


def host_functions(code: Code, found: list[Declaration]) -> list[Declaration]:
    """The definitions that only the host may call. A definition need not repeat `__device__`."""
    marked = {
        each.name
        for each in found
        if each.is_device_code and (code[each.end] == ";" or "template" in each.head)
    }
    return [
        each
        for each in found
        if code[each.end] == "{"
        and not (each.is_device_code or each.is_constant or each.name in marked)
    ]


def add_checks(code: Code) -> None:
    found = list(declarations(code))
    on_the_host = set(host_functions(code, found))
    for function in (each for each in found if code[each.end] == "{"):
        bodies = [function.end]
        if function in on_the_host:
            bodies = list(device_lambdas(code, function.end))
            if function.name[0] != "~":  # we destroy a kernel's arguments in its threads
                code.append(function.end, f' ::opwright::enter_host_function("{function.name}");')
        for body in bodies:
            for i in range(body, code.partner(body)):
                _check_device_code(code, i)


def device_lambdas(code: Code, body: int) -> Iterator[int]:
    """The `{` of each `__device__` lambda in the body of a host function."""
    i, end = body, code.partner(body)
    while (i := i + 1) < end:
        if code[i] == DEVICE:
            yield (i := next(k for k in code.outermost(i) if code[k] == "{"))
            i = code.partner(i)


def _check_device_code(code: Code, i: int) -> None:
    if code.reads(i, "printf", "(") and code[i - 1] not in (".", "->"):
        end = next((k for k in code.outermost(i + 2) if code[k] == ","), code.partner(i + 1))
        code.append(i + 1, "::opwright::unless_repeated(")
        code.append(end - 1, ")")
    elif code.reads(i, "for", "("):
        end = next((k for k in code.outermost(i + 2) if code[k] == ";"), i)
        if (name := code[end - 1]) in _unset_variables(code, i + 2, end):
            code.append(end - 1, f' = ::opwright::unset_value<decltype({name})>("{name}")')
    elif code[i] == "{" and _holds_statements(code, i):
        first = i + 1
        for k in code.outermost(first):
            if code[k] == ";":
                for name in _unset_variables(code, first, k):
                    code.append(k, f' ::opwright::unset({name}, "{name}");')
            if code[k] == ";" or (code[k] == "{" and code[code.partner(k) + 1] not in (",", ";")):
                first = (k if code[k] == ";" else code.partner(k)) + 1


def _holds_statements(code: Code, opening: int) -> bool:
    """False for a class, and for an expression of the form `({ ... })`."""
    k = opening - 1
    while code[k] not in ("", ";", "{", "}", "(", *_CLASSES):
        k = code.partner(k) - 1 if code[k] == ")" else k - 1
    is_parameter = code[k - 1] in ("<", ",")  # as in `template <class T>`
    return code[opening - 1] != "(" and (code[k] not in _CLASSES or is_parameter)


def _unset_variables(code: Code, first: int, end: int) -> list[str]:
    """If this statement declares variables, those that it gives no initial value."""
    parts: list[list[str]] = [[]]
    for k in _outside_templates(code, first, end):
        is_attribute = code[k] in ("__attribute__", "alignas") or code[k - 1] in _NO_FUNCTION
        if code[k] == ",":
            parts.append([])
        elif code[k] not in ("[", "*", "struct") and not is_attribute:
            parts[-1].append(code[k])
    start = list(itertools.takewhile(lambda word: word not in ("=", "(", "{"), parts[0]))
    is_type = all(word == "::" or (is_name(word) and word not in _NO_VARIABLE) for word in start)
    if code[first] == "*" or not (is_type and len(start) > 1 and is_name(start[-2])):
        return []
    names = [part[0] for part in [parts[0][len(start) - 1 :], *parts[1:]] if len(part) == 1]
    # One that is named again may be set there, as in `float whole, rest = modff(x, &whole)`.
    words = [code[k] for k in range(first, end)]
    return [name for name in names if is_name(name) and words.count(name) == 1]
