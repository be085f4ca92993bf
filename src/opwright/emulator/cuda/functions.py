"""Finds the user's functions, tells host code from device code, and adds the checks of each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opwright.emulator.cuda import arrays, casts, subscripts, unset
from opwright.emulator.cuda.statements import declarators, holds_statements, statements
from opwright.emulator.cuda.tokens import CLASSES, NO_FUNCTION, Code, is_name

# What `__host__` and `__device__` are defined as, so that no string holds them by chance.
HOST, DEVICE = "__opwright_host", "__opwright_device"


class Class(NamedTuple):
    name: str  # or "" for a union
    head: range  # up to its `{`


@dataclass(frozen=True)
class Declaration:
    """One outside any function. It may declare a variable, or declare or define a function."""

    name: str
    head: frozenset[str]  # the words before its body or its semicolon
    first: int
    end: int  # its body's `{`, or its semicolon
    is_function: bool
    owner: Class | None  # if it is a member

    @property
    def is_constant(self) -> bool:
        """torch has nvcc allow such a function on both sides."""
        return not self.head.isdisjoint({"constexpr", "consteval"})

    @property
    def is_device_code(self) -> bool:
        return not self.head.isdisjoint({DEVICE, "__global__"})


def declarations(code: Code, first: int = 0, owner: Class | None = None) -> Iterator[Declaration]:
    for end in code.outermost(first):
        if code[end] not in (";", "{"):
            continue
        head = list(code.outside_templates(first, end))
        words, (name, is_function) = frozenset(code[k] for k in head), _name(code, head)
        if code[end] == "{" and not is_function:
            if "=" not in words and not words.isdisjoint({"namespace", "extern", *CLASSES}):
                yield from declarations(code, end + 1, _class([code[k] for k in head], first, end))
                first = code.partner(end) + 1
            elif is_name(code[code.partner(end) + 1]):
                first = code.partner(end) + 1
        elif code[end] == ";" or code[code.partner(end) + 1] not in (",", "{", "."):  # not `: x{0}`
            yield Declaration(name, words, first, end, is_function, owner)
            first = (end if code[end] == ";" else code.partner(end)) + 1


def _class(head: list[str], first: int, body: int) -> Class | None:
    if CLASSES.isdisjoint(head):
        return None
    names = [word for word in itertools.takewhile(":".__ne__, head) if word != "final"]
    return Class("" if "union" in head else names[-1], range(first, body))


def _name(code: Code, head: list[int]) -> tuple[str, bool]:
    """What these tokens declare, and whether that is a function."""
    words = [code[k] for k in head]
    has_several = "," in words and ":" not in words  # as in `dim3 grid(4), block{32}`
    for before, k in itertools.pairwise(head):
        if code[before] == "operator":
            return f"operator{code[k]}", True
        if code[k] in ("=", "(") and is_name(code[before]) and code[before] not in NO_FUNCTION:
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


def add_checks(code: Code, is_relocatable: bool) -> list[int]:
    """Return the `{` of each body that is device code. With nvcc's -rdc, files share variables."""
    found = list(declarations(code))
    on_the_host, on_the_device = set(host_functions(code, found)), []
    for function in (each for each in found if code[each.end] == "{"):
        bodies = [function.end]
        if function in on_the_host:
            bodies = list(device_lambdas(code, function.end))
            if function.name[0] != "~":  # we destroy a kernel's arguments in its threads
                code.append(function.end, f' ::opwright::enter_host_function("{function.name}");')
        elif owner := _class_built_by(function, found):
            _mark_members(code, function, owner, found)
        on_the_device += bodies
    fields = (
        declarators(code, each.first, each.end)
        for each in found
        if each.owner and not each.is_function
    )
    member_arrays = {code[at] for parts in fields for at, *_ in parts if code[at + 1] == "["}
    for body in on_the_device:
        for i in range(body, code.partner(body)):
            _silence_repetitions(code, i)
            _mark_variables(code, i, member_arrays)
            casts.saturate(code, i)
            subscripts.check_indices(code, i)
            _mark_turns(code, i)
    for variable in (each for each in found if code[each.end] == ";" and DEVICE in each.head):
        if not (variable.is_function or variable.owner or is_relocatable):
            _keep_to_its_file(code, variable, found)
            arrays.guard_globals(code, variable.first, variable.end)
    return on_the_device


def _keep_to_its_file(code: Code, variable: Declaration, found: list[Declaration]) -> None:
    """nvcc lets two files each have a `__device__` variable of one name."""
    names = {code[part[0]] for part in declarators(code, variable.first, variable.end)}
    is_shared = any("extern" in each.head and not names.isdisjoint(each.head) for each in found)
    if names and not is_shared and variable.head.isdisjoint({"inline", "template", "__shared__"}):
        marker = next(k for k in range(variable.first, variable.end) if code[k] == DEVICE)
        code.replace(marker, "static")


def _mark_variables(code: Code, i: int, member_arrays: set[str]) -> None:
    """If a `for` loop, a block or a class starts at `i`, mark the variables that it declares."""
    if code.reads(i, "for", "("):
        unset.mark_loop_variable(code, i)
    elif code[i] == "{" and holds_statements(code, i):
        for first, end in statements(code, i):
            arrays.guard_locals(code, first, end, member_arrays)
            unset.mark_variables(code, first, end)
    elif code[i] in ("struct", "class") and code[i + 2] in ("{", ":") and code[i - 1] != "enum":
        owner = Class(code[i + 1], range(i, next(k for k in code.outermost(i) if code[k] == "{")))
        members = list(declarations(code, owner.head.stop + 1, owner))
        for each in members:
            if code[each.end] == "{" and _class_built_by(each, members) == owner:
                _mark_members(code, each, owner, members)


def device_lambdas(code: Code, body: int) -> Iterator[int]:
    """The `{` of each `__device__` lambda in the body of a host function."""
    i, end = body, code.partner(body)
    while (i := i + 1) < end:
        if code[i] == DEVICE:
            yield (i := next(k for k in code.outermost(i) if code[k] == "{"))
            i = code.partner(i)


def _mark_turns(code: Code, i: int) -> None:
    """Have a loop's body say when it starts and ends, so that counts.h can tell its turns apart."""
    if not (code[i] == "do" or code[i] in ("for", "while") and code[i + 1] == "("):
        return
    last = i if code[i] == "do" else code.partner(i + 1)
    body = list(code.outermost(last + 2)) if code[last + 1] == "{" else []
    # C++ lets no jump pass a variable that has a constructor.
    has_label = any(
        code[k] == "case" or (code[k + 1] == ":" and code[k - 1] in ";{}") for k in body
    )
    if code[last + 1] != ";" and not has_label:
        code.append(last, f" if (const ::opwright::Turn __turn({i}); false) {{}} else ")


def _silence_repetitions(code: Code, i: int) -> None:
    if code.reads(i, "printf", "(") and code[i - 1] not in (".", "->"):
        end = next((k for k in code.outermost(i + 2) if code[k] == ","), code.partner(i + 1))
        code.append(i + 1, "::opwright::unless_repeated(")
        code.append(end - 1, ")")


def _class_built_by(function: Declaration, found: list[Declaration]) -> Class | None:
    """If this is a constructor, its class."""
    if function.owner:
        return function.owner if function.owner.name == function.name else None
    classes = {each.owner for each in found if each.owner and each.owner.name == function.name}
    return classes.pop() if len(classes) == 1 and "::" in function.head else None


def _mark_members(
    code: Code, constructor: Declaration, owner: Class, found: list[Declaration]
) -> None:
    members = [each for each in found if each.owner == owner]
    methods = {each.name for each in members if each.is_function}
    aliases = {owner.name} | {
        each.name or code[each.end - 1]
        for each in members
        if owner.name in each.head and not each.head.isdisjoint({"using", "typedef"})
    }
    # `Outer()` fills a struct with zeros before it calls its members' default constructors.
    holders = (each for each in found if not each.is_function and owner.name in each.head)
    outers = {each.owner.name for each in holders if each.owner}
    outers -= {each.name for each in found if each.is_function}  # unless it has its own constructor
    is_zeroed = any(code.reads(i, outer, "(", ")") for outer in outers for i in range(len(code)))
    if not (is_zeroed and code.reads(constructor.end - 2, "(", ")")):
        head = range(constructor.first, constructor.end)
        unset.mark_members(code, owner.head, aliases, methods, head)
