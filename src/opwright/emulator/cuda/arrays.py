"""Moves each array of device code between two margins, in which the runtime allows no access.

The array is declared under another name and copied, and its own name then refers to the copy.
"""

import itertools

from opwright.emulator.cuda.statements import declarators
from opwright.emulator.cuda.tokens import Code

# A reference cannot stand for an array in these.
_AT_COMPILE_TIME = {"constexpr", "static_assert", "decltype", "__typeof__", "extern"}


def guard_locals(code: Code, first: int, end: int) -> None:
    """Guard those that this statement declares."""
    arrays = _arrays(code, first, end, may_be_static=False)
    rest = list(code.outermost(end)) if arrays else []
    # C++ lets a jump pass the declaration of an array, but not that of a reference.
    if not rest or any(code[k] in ("case", "default") or _is_label(code, k) for k in rest):
        return
    block = code.partner(rest[-1]) if code[rest[-1]] == "{" else rest[-1]
    for at in arrays:
        if not _needs_its_own_name(code, code[at], range(end, block)):
            name, declared = _rename(code, at)
            room = f"::opwright::LocalArray<decltype({declared})> {declared}_({declared}, "
            code.append(end, f' {room}"{name}"); auto& {name} = *{declared}_.value;')


def guard_globals(code: Code, first: int, end: int) -> None:
    """The same for a `__constant__` or `__device__` declaration outside any function."""
    for at in _arrays(code, first, end, may_be_static=True):
        if not _needs_its_own_name(code, code[at], range(len(code))):
            name, declared = _rename(code, at)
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


def _rename(code: Code, at: int) -> tuple[str, str]:
    code.replace(at, declared := f"__declared_{code[at]}_{at}")
    return code[at], declared


def _is_label(code: Code, k: int) -> bool:
    return code[k + 1] == ":" and code[k - 1] in (";", "}")


def _needs_its_own_name(code: Code, name: str, scope: range) -> bool:
    """As in `constexpr int n = std::size(a)`, or if it is declared `extern` for other files."""
    for use in (k for k in scope if code[k] == name):
        backwards = (code[k] for k in itertools.count(use - 1, -1))
        before = set(itertools.takewhile(lambda word: word not in ("", ";", "{", "}"), backwards))
        is_whole = code[use + 1] != "[" or "extern" in before
        is_in_a_size = code[use - 1] == "(" and code[use - 3] in ("[", "<") and code[use + 1] == ")"
        if is_in_a_size or (is_whole and not _AT_COMPILE_TIME.isdisjoint(before)):
            return True
    return False
