"""Has each index of device code checked against its own dimension, if that is an array's.

There are two sound exceptions. One is `tile[0][i]`, which treats all rows as one. The other is an
address that is only prepared, and may never be used. Their accesses are checked against the whole
variable.
"""

import json
import re

from opwright.emulator.cuda.statements import holds_statements
from opwright.emulator.cuda.tokens import CLASSES, NO_FUNCTION, Code, is_name

_BEFORE_A_VALUE = {"return", "else", "do"}
_BEFORE_A_CONDITION = {"if", "for", "while", "switch", "constexpr"}
_AFTER_PARAMETERS = {"{", "->", "mutable", "const", "noexcept", "__attribute__"}
_TAKE_A_TYPE = {*NO_FUNCTION, "alignof", "__alignof__", "__builtin_offsetof", "typeid"}
_NO_VALUE = {"operator", "auto", "const", "delete", "new", "void", "float", "double", "int", "char"}
_NO_VALUE |= {"short", "long", "unsigned", "bool", "case", *_BEFORE_A_VALUE}


def check_indices(code: Code, first: int) -> None:
    """For an expression such as `a.b[i][j]`, if one starts at `first`."""
    if not is_name(code[first]) or code[first] in _NO_VALUE or code[first - 1] in (".", "->", "::"):
        return
    if code.is_removed(first):
        return
    subscripts, end = [], first + 1
    while (code[end] == "[" and code[end + 1] not in ("[", "]", "{")) or (
        code[end] in (".", "->", "::") and is_name(code[end + 1]) and code[end + 1] != "operator"
    ):
        subscripts += [end] * (code[end] == "[")
        end = code.partner(end) + 1 if code[end] == "[" else end + 2
    if not subscripts or not is_a_value(code, first, end) or _is_only_prepared(code, first, end):
        return
    for k in subscripts:
        words = [code[i] for i in range(first, k)]
        is_flat = code[k - 3] == "[" and code[k - 2].rstrip("uUlL") == "0" and code[k - 1] == "]"
        if not is_flat and "{" not in words:
            close, shown = code.partner(k), json.dumps("".join(words)[:60])
            kind = f"decltype({' '.join(words)}), {close + 1 == end:d}, {code[k - 2] == '->':d}"
            code.append(k, f"::opwright::within<{kind}>({shown}, (")
            code.replace(close, f")){code.spelled(close, close + 1)}")


def is_a_value(code: Code, first: int, end: int) -> bool:
    """False for what a declaration declares, and for a type such as `T[4]`."""
    before = code[first - 1]
    if is_name(before) or before == "<" and code[end] in (">", ","):
        return before in _BEFORE_A_VALUE
    if before == "(" and (code[first - 2] in _TAKE_A_TYPE or code.reads(end, ")", "{")):
        return code[first - 2] in _BEFORE_A_CONDITION
    k, is_in_a_list = first - 1, False
    while code[k] not in ("", ";", ":", "(", "[", "{") and (code[k] != "}" or code[k + 1] == ","):
        if code[k] == "<" and before == "," and code[end] in (">", ","):
            return False
        if code[k] == "return" or (code[k] == "=" and not is_in_a_list):
            return code[k - 2] != "using"
        is_in_a_list |= code[k] == ","
        k = code.partner(k) - 1 if code[k] in (")", "]", "}") else k - 1
    if code[k] == "(":  # unless these are parameters, or the start of a `for` loop
        is_head = code[code.partner(k) + 1] in _AFTER_PARAMETERS
        is_parameter = is_head and code[k - 1] not in _BEFORE_A_CONDITION
        return k + 1 == first or not (is_parameter or code[k - 1] in ("for", *_TAKE_A_TYPE))
    if code[k] == "}" and not holds_statements(code, code.partner(k)):
        return False
    start, second = code[k + 1], code[k + 2]
    is_typed = is_name(start) and (is_name(second) or second in ("*", "&", "<", "::"))
    return k + 1 == first or not (is_typed or start in ("::", "[", *NO_FUNCTION, *CLASSES))


def _is_only_prepared(code: Code, first: int, end: int) -> bool:
    """Whether the expression's address is taken, and is not used at once."""
    at = first - 1
    while code[at] == "(" and code[end] == ")" and not is_name(code[at - 1]):
        at, end = at - 1, end + 1
    is_binary = code[at - 1] in ("&", "]") or code[at - 1][-1:].isalnum()
    is_binary |= code[at - 1] == ")" and not re.fullmatch(r"\*|const|long|\w+_t", code[at - 2])
    if code[at] != "&" or (is_binary and code[at - 1] != "return"):
        return False
    while code[at - 1] in ("(", ")") and code[end] not in ("[", "->"):  # walk back over casts
        if "tomic" in code[at - 2]:
            return False
        if code[at - 1] == ")":
            at = code.partner(at - 1)
        elif code[at - 2] == ">" and code[end] == ")":
            casts = (k for k in range(at, max(at - 20, 0), -1) if code[k].endswith("_cast"))
            at, end = next(casts, 0), end + 1
        elif is_name(code[at - 2]) or code[end] != ")":
            return True
        else:
            at, end = at - 1, end + 1
    return code[at - 1] != "*" and code[end] not in ("[", "->")
