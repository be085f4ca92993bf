"""Gives each variable of device code that has no initial value a value that the runtime can vary.

runtime/undefined.h says how that shows whether a result depends on it.
"""

import itertools

from opwright.emulator.cuda.statements import ACCESS, declarators, statements
from opwright.emulator.cuda.tokens import Code, is_name


def mark_loop_variable(code: Code, loop: int) -> None:
    end = next((k for k in code.outermost(loop + 2) if code[k] == ";"), loop)
    if (name := code[end - 1]) in _unset_names(code, loop + 2, end):
        code.append(end - 1, f' = ::opwright::unset_value<decltype({name})>("{name}")')
    _mark_own_initial_values(code, loop + 2, end)


def mark_variables(code: Code, first: int, end: int) -> None:
    """Mark those that this statement declares."""
    for name in _unset_names(code, first, end):
        code.append(end, f' ::opwright::unset({name}, "{name}");')
    _mark_own_initial_values(code, first, end)


def mark_members(
    code: Code, members: range, aliases: set[str], methods: set[str], constructor: range
) -> None:
    """Mark the members that a constructor's list leaves out.

    `members` is the head of its class, which has the names in `aliases`. Each head ends at a `{`.
    """
    body = constructor.stop
    head = itertools.dropwhile(
        lambda k: code[k] != "(", code.outside_templates(constructor.start, body)
    )
    listed = list(itertools.dropwhile(lambda k: code[k] != ":", head))
    initialised = {code[k] for k in listed}
    if not aliases.isdisjoint(initialised):  # it delegates to another constructor
        return
    names, used = [], {code[k] for k in range(min(listed, default=body), body) if k not in listed}
    for first, end in statements(code, members.stop):
        names += [name for name in _unset_names(code, first, end) if name not in initialised]
        for _, *value in declarators(code, first, end):
            if value and code[value[0]] != "(":  # a member's own initial value
                used |= {code[k] for k in range(value[0], end)}
    marks = [f'::opwright::unset_member<decltype(this->{n})>(&this->{n}, "{n}")' for n in names]
    if not marks or used.isdisjoint({"this", *methods, *names}):
        code.append(body, "".join(f" {mark};" for mark in marks))
        return
    # An initialiser may read or set them, so they are marked before it, by an empty first base.
    base = f"::opwright::first::OpwrightBase<{members.stop}>"
    if base not in code.spelled(members.start, members.stop + 1):
        colons = [k for k in members if code[k] == ":" and code[k - 1] not in ACCESS]
        _put_first(code, colons, members.stop, base)
    _put_first(code, listed, body, f"{base}(({', '.join(marks)}, 0))")


def _put_first(code: Code, colons: list[int], body: int, item: str) -> None:
    """Put this at the start of a list of bases or of initialisers, which may be absent."""
    if colons:
        code.append(colons[0], f" {item},")
    else:
        code.replace(body, f": {item} {code.spelled(body, body + 1)}")


def _mark_own_initial_values(code: Code, first: int, end: int) -> None:
    """As in `float sum = sum + x`, `float sum(sum + x)` and `float sum{sum + x}`."""
    for at, *rest in declarators(code, first, end):
        if not rest or code[rest[-1]] == "=":
            continue
        name, start = code[at], rest[code.reads(rest[0], "=", "{")]
        last = code.partner(rest[-1]) if code[rest[-1]] in ("(", "[", "{") else rest[-1]
        if code[start] != "=":
            last -= 1
            is_list = any(code[k] == "," for k in code.outside_templates(start + 1, last + 1))
            if is_list or code[start + 1] in ("{", "."):
                continue
        uses = [k for k in range(start + 1, last + 1) if code[k] == name]
        if any(code[k - 1] not in (".", "->", "::") for k in uses):
            # Braces may have filled the rest of an array or a struct with zeros by then.
            function = "unset_if_scalar" if code[start] == "{" else "unset"
            code.append(start, f' (::opwright::{function}({name}, "{name}"),')
            code.append(last, ")")


def _unset_names(code: Code, first: int, end: int) -> list[str]:
    names = [code[part[0]] for part in declarators(code, first, end) if len(part) == 1]
    # One that is named again may be set there, as in `float whole, rest = modff(x, &whole)`.
    words = [code[k] for k in range(first, end)]
    return [name for name in names if is_name(name) and words.count(name) == 1]
