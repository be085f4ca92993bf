"""Moves each array of device code between two margins, in which the runtime allows no access.

The array is declared under another name and copied, and its own name then refers to the copy.
"""

import itertools

from opwright.emulator.cuda.statements import declarators, statements
from opwright.emulator.cuda.tokens import Code, is_name


def guard_locals(code: Code, first: int, end: int) -> None:
    """Guard those that this statement declares."""
    arrays = _arrays(code, first, end, may_be_static=False)
    rest = list(code.outermost(end)) if arrays else []
    if not rest:
        return
    block = code.partner(rest[-1]) if code[rest[-1]] == "{" else rest[-1]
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
    """Return the new name, or None if the array is declared `extern` for other files.

    A reference will not do in `constexpr int n = std::size(a)`, so such a use is renamed too.
    """
    name, at_compile_time = code[at], []
    for use in (k for k in scope if code[k] == name and code[k - 1] not in (".", "->")):
        backwards = (code[k] for k in itertools.count(use - 1, -1))
        before = set(itertools.takewhile(lambda word: word not in ("", ";", "{", "}"), backwards))
        is_alone = code[use - 1] == "(" and code[use + 1] == ")"
        if "extern" in before:
            return None
        is_constant = code[use + 1] != "[" and not before.isdisjoint({"constexpr", "static_assert"})
        if is_constant or (is_alone and code[use - 2] in ("decltype", "__typeof__", "size")):
            at_compile_time.append(use)
        elif is_alone and code[use - 3] in ("[", "<") and code[use - 2] != "sizeof":
            return None  # this call may or may not give a size
    if at_compile_time and _is_declared_again(code, at, scope):
        return None
    for use in (at, *at_compile_time):
        code.replace(use, f"__declared_{name}_{at}")
    return f"__declared_{name}_{at}"


def _is_declared_again(code: Code, at: int, scope: range) -> bool:
    others = (k for k in scope if code[k] == code[at] and k != at)
    return any(is_name(code[k - 1]) or code[k - 1] in ("*", "&", ">") for k in others)
