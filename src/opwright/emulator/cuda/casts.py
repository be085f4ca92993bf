"""Has a cast to a 32-bit or 64-bit integer saturate, as on a GPU. Published kernels rely on that.

Any other conversion that overflows, such as one with no cast, is a fault.
"""

import re

from opwright.emulator.cuda.tokens import Code, is_name

_WORD = re.compile(r"int|unsigned|signed|long|uint|u?int(32|64)_t|size_t")
_BEFORE_A_VALUE = {"return", "else", *"=([,?:+-*/%|&^"}


def saturate(code: Code, i: int) -> None:
    """If such a type starts at `i`, and is that of a cast, have the value go through ours."""
    last = first = i + 2 * code.reads(i, "std", "::")
    if not _WORD.fullmatch(code[first]) or code[i - 1] == "::" or _WORD.fullmatch(code[i - 1]):
        return
    while _WORD.fullmatch(code[last + 1]):
        last += 1
    ours, after = f"::opwright::Saturated<{code.spelled(i, last + 1)}>", code[last + 2]
    if code[i - 1] == "(" and code[last + 1] == ")":  # (int)x, but not sizeof(int) or f(int) const
        is_called = code[i - 2] == "]" or (is_name(code[i - 2]) and code[i - 2] != "return")
        is_value = after in ("(", "-", "*", "::") or is_name(after)
        if is_value and not is_called and after not in ("const", "noexcept", "mutable"):
            code.append(last + 1, f"({ours})")
    elif code.reads(i - 2, "static_cast", "<") and code.reads(last + 1, ">", "("):
        _wrap(code, last + 2, ours)
    elif code[i - 1] in _BEFORE_A_VALUE and code[last + 1] == "(" and first == last:
        is_type = code[code.partner(last + 1) + 1] in ("(", "[")  # as in `int (*rows)[4]`
        if after != ")" and not is_type and code[i - 3] != "using":
            _wrap(code, last + 1, ours)


def _wrap(code: Code, opening: int, ours: str) -> None:
    if code[(closing := code.partner(opening)) - 1] != ".":  # as in `int(values...)`
        code.append(opening, f"({ours})(")
        code.append(closing - 1, ")")
