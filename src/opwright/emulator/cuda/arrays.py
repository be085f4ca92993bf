"""Moves each array of device code between two margins, in which the runtime allows no access.

The array is declared under another name and copied, and its own name then refers to the copy. The
same is done for a struct that a pointer is taken into.
"""

import itertools

from opwright.emulator.cuda.statements import declarators, statements
from opwright.emulator.cuda.subscripts import is_a_value
from opwright.emulator.cuda.tokens import Code

_NO_STRUCT = {"const", "constexpr", "volatile", "int", "unsigned", "float", "double", "bool", "*"}


def guard_locals(code: Code, first: int, end: int, members: set[str]) -> None:
    """Guard those that this statement declares. `members` has the names of member arrays."""
    arrays, structs = _arrays(code, first, end, may_be_static=False), _structs(code, first, end)
    if not (rest := list(code.outermost(end)) if arrays or structs else []):
        return
    block = code.partner(rest[-1]) if code[rest[-1]] == "{" else rest[-1]
    arrays += [at for at in structs if _is_pointed_into(code, code[at], range(end, block), members)]
    if not arrays:
        return
    # C++ lets a jump pass the declaration of an array, but not that of a reference.
    label = next((k for k in rest if _is_reached_from_outside(code, k, range(end, block))), None)
    if label and not _enclose(code, first, label, block):
        return
    for at in arrays:
        if declared := _rename(code, at, range(end, block)):
            room = f"::opwright::LocalArray<decltype({declared})> {declared}_({declared}, "
            code.append(end, f' {room}"{code[at]}"); auto& {code[at]} = *{declared}_.value;')


def guard_globals(code: Code, first: int, end: int) -> None:
    """The same for a `__constant__` or `__device__` declaration outside any function."""
    for at in _arrays(code, first, end, may_be_static=True):
        if declared := _rename(code, at, range(len(code))):
            name = code[at]
            code.append(
                end,
                f" static ::opwright::Shared<decltype({declared})> {declared}_ = {{}};"
                f" static constexpr auto& {name} = {declared}_.in.value;"
                f" static const bool {declared}_is_copied = ::opwright::declare_device_array("
                f'&{name}, &{declared}, sizeof {name}, "{name}");',
            )


def _arrays(code: Code, first: int, end: int, may_be_static: bool) -> list[int]:
    parts = declarators(code, first, end, may_be_static)
    words = [code[k] for k in range(first, end)] if parts else []
    names = [at for at, *_ in parts if code[at + 1] == "[" and words.count(code[at]) == 1]
    return [] if "constexpr" in words else names


def _structs(code: Code, first: int, end: int) -> list[int]:
    """The variables that may be structs. For any other, LocalArray does nothing."""
    parts = declarators(code, first, end)
    words = [code[k] for k in range(first, end)] if parts else []
    if not parts or not _NO_STRUCT.isdisjoint(
        code[k] for k in code.outside_templates(first, parts[0][0])
    ):
        return []
    names = (at for at, *_ in parts if code[at + 1] in ";,={" and code[at - 1] not in "*&")
    return [at for at in names if words.count(code[at]) == 1]


def _is_pointed_into(code: Code, name: str, scope: range, members: set[str]) -> bool:
    for use in (k for k in scope if code[k] == name and code[k - 1] not in (".", "->")):
        last = use
        while code[last + 1] == ".":
            last += 2
        if code[use - 1] == "&" or (last > use and code[last] in members and code[last + 1] != "["):
            return True
    return False


def _is_reached_from_outside(code: Code, k: int, scope: range) -> bool:
    if code[k + 1] != ":" or code[k - 1] not in (";", "}") or code[k] == "default":
        return code[k] in ("case", "default")
    return any(code.reads(i, "goto", code[k]) and i not in scope for i in range(len(code)))


def _enclose(code: Code, first: int, label: int, block: int) -> bool:
    """Put braces round the statements before a label, unless what they declare is used after it."""
    before = itertools.takewhile(lambda each: each[1] < label, statements(code, first - 1))
    names = {code[part[0]] for each in before for part in declarators(code, *each)}
    if not names.isdisjoint(code[k] for k in range(label, block)):
        return False
    code.append(first - 1, " {")
    code.replace(label, "} " + code.spelled(label, label + 1))
    return True


def _rename(code: Code, at: int, scope: range) -> str | None:
    """Return the new name, or None if the array is `extern`, or a constant may need it whole.

    A reference will not do in `constexpr int n = std::size(a)`, so such a use is renamed too.
    """
    name, at_compile_time = code[at], []
    for use in (k for k in scope if code[k] == name and code[k - 1] not in (".", "->")):
        backwards = (code[k] for k in itertools.count(use - 1, -1))
        before = set(itertools.takewhile(lambda word: word not in ("", ";", "{", "}"), backwards))
        is_alone = code[use - 1] == "(" and code[use + 1] == ")"
        is_measured = code[use - 2] in ("decltype", "__typeof__") or code.reads(
            use - 4, "std", "::", "size"
        )
        before -= {"constexpr"} if "if" in before and not _is_in_a_condition(code, use) else set()
        is_constant = code[use + 1] != "[" and not before.isdisjoint({"constexpr", "static_assert"})
        may_be_a_size = is_alone and code[use - 3] in ("[", "<")
        if is_alone and is_measured:
            at_compile_time.append(use)
        elif "extern" in before or (code[use - 2] != "sizeof" and (is_constant or may_be_a_size)):
            return None
    if at_compile_time and _is_declared_again(code, at, scope):
        return None
    for use in (at, *at_compile_time):
        code.replace(use, f"__declared_{name}_{at}")
    return f"__declared_{name}_{at}"


def _is_declared_again(code: Code, at: int, scope: range) -> bool:
    others = (k for k in scope if code[k] == code[at] and k != at)
    return not all(code[k - 1] in ("(", ".", "->") or is_a_value(code, k, k + 1) for k in others)


def _is_in_a_condition(code: Code, use: int) -> bool:
    """For a use that has an `if` before it in its statement."""
    opening = next(k for k in range(use, 0, -1) if code[k] == "if") + 1
    return code[opening] == "constexpr" and code.partner(opening + 1) > use
