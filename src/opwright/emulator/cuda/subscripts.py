"""The compiler checks each index against its own dimension. This exempts the sound exceptions.

One is `tile[0][i]`, which treats all rows as one. The other is an address or a reference that is
only prepared, and may never be used. Their accesses are checked against the whole variable.
"""

from opwright.emulator.cuda.tokens import Code, is_name


def exempt(code: Code, first: int) -> None:
    """For an expression such as `a.b[i][j]`, if one starts at `first`."""
    if not is_name(code[first]) or code[first - 1] in (".", "->", "::"):
        return
    subscripts, end = [], first + 1
    while code[end] == "[" or (code[end] in (".", "->", "::") and is_name(code[end + 1])):
        subscripts += [end] * (code[end] == "[")
        end = code.partner(end) + 1 if code[end] == "[" else end + 2
    if not subscripts or code[first] in ("operator", "auto", "const", "return"):
        return
    if not _is_only_prepared(code, first, end):
        subscripts = [k for k in subscripts if code.reads(k - 3, "[", "0", "]")]
    for k in subscripts:
        code.replace(first, f"::opwright::unbounded({code.spelled(first, first + 1)}")
        code.replace(k, f"){code.spelled(k, k + 1)}")


def _is_only_prepared(code: Code, first: int, end: int) -> bool:
    if code[first - 1] == "=":  # as in `float* row = tile[i];`
        is_declared = is_name(code[first - 4]) or code[first - 4] in (">", "*")
        return is_declared and code[first - 3] in ("*", "&", "const") and code[end] in (";", ",")
    at = first - 1 - (code[first - 1] == "(" and code[end] == ")")
    if code[at] != "&" or code[at - 1] in ("&", "]") or _is_value(code[at - 1]):
        return False
    # An atomic operation uses the address at once, and so does a cast for a wide access.
    is_argument = code[at - 1] == "(" and (code[at - 2] == ">" or "tomic" in code[at - 2])
    is_whole_variable = code[first + 1] == "[" and code.partner(first + 1) + 1 == end
    return is_whole_variable or not (is_argument or code[at - 1] == ")")


def _is_value(word: str) -> bool:
    return word != "return" and word[-1:].isalnum()
