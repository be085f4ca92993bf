"""Turns the syntax that CUDA adds into C++. include/opwright/language.h has what it calls."""

import json
from itertools import takewhile

from opwright.emulator.cuda.tokens import Code, is_name

_KEYWORDS = {"if", "else", "for", "while", "do", "switch", "return", "constexpr"}
_DYNAMIC = "::opwright::dynamic_memory + ::opwright::kSharedMargin"
_ATTRIBUTES = {"__attribute__", "alignas", "decltype", "__typeof__", "__launch_bounds__"}


def launch(code: Code, i: int) -> None:
    """`kernel<<<grid, block>>>`, whose first `<` is at `i`."""
    first, close = _start_of_callee(code, i - 1), _end_of_configuration(code, i + 3)
    kernel = code.spelled(first, i)
    # g++ 12 crashes on `[&]` inside another lambda, if a template's argument is a local constant.
    capture = "[=]" if "<" in kernel else "[&]"
    code.remove(first, i + 3)
    code.replace(
        first,
        "::opwright::launcher("
        f"{capture}(auto&... __a) -> decltype({kernel}(__a...)) {{ {kernel}(__a...); }}, "
        f"{capture}(auto __take) -> decltype(__take({kernel})) {{ return __take({kernel}); }}, "
        f"{json.dumps(kernel)}, ::opwright::configure({{}}, ",
    )
    code.remove(close, close + 3)
    code.replace(close, "))")
    for k in code.outermost(close + 4):
        if code[k] == "__null":  # NULL, which would become an integer on its way to the kernel
            code.replace(k, "nullptr")


def cast_to_address(code: Code, i: int) -> None:
    """A cast to `void*` hides a kernel's parameters, which `cudaLaunchKernel` needs to know."""
    if code[i] != "void":
        return
    first, last = i - 1 - (code[i - 1] == "const"), i + 2 + (code[i + 1] == "const")
    if code[last - 1] != "*":
        return
    if (code[first], code[last]) == ("(", ")") and not _ends_operand(code, first - 1):
        code.append(last, "(::opwright::Address)")
    elif code.reads(first - 1, "reinterpret_cast", "<") and code[last] == ">":
        code.replace(first - 1, "static_cast")
        code.append(last + 1, "(::opwright::Address)(")
        code.append(code.partner(last + 1) - 1, ")")


def _end_of_configuration(code: Code, i: int) -> int:
    for k in code.outermost(i):
        if code.reads(k, ">", ">", ">", "("):
            # Or it is a call such as `size<A<B<C>>>()`, and the true end is yet to come.
            if code[code.partner(k + 3) + 1] == ";" or not _closes_later(code, k + 3):
                return k
        elif code[k] == ";":
            break
    raise SyntaxError("expected `>>>(arguments)` after `<<<`")


def _closes_later(code: Code, i: int) -> bool:
    for k in code.outermost(i):
        if code[k] == ";" or code.reads(k, "<", "<", "<"):
            break
        if code.reads(k, ">", ">", ">", "("):
            return True
    return False


def _start_of_callee(code: Code, i: int) -> int:
    """Walk back over an expression such as `ns::table<T>[i].kernel`, whose last token is at `i`."""
    while True:
        if code[i] in (")", "]"):
            i = code.partner(i)
            if not _ends_operand(code, i - 1):
                return i
        elif code[i] == ">":
            i = _start_of_template_arguments(code, i)
        elif is_name(code[i]):
            i -= code[i - 1] == "template"
            if code[i - 1] not in ("::", ".", "->"):
                return i
            i -= 1
            if not _ends_operand(code, i - 1):
                return i
        else:
            raise SyntaxError("expected a kernel before `<<<`")
        i -= 1


def _ends_operand(code: Code, i: int) -> bool:
    if code[i] == ")":  # unless it ends the condition of an `if` or a loop
        return code[code.partner(i) - 1] not in _KEYWORDS
    return code[i] in ("]", ">") or (is_name(code[i]) and code[i] not in _KEYWORDS)


def _start_of_template_arguments(code: Code, i: int) -> int:
    depth = 0
    while code[i] not in ("", ";", "{", "("):
        if code[i] in (")", "]", "}"):
            i = code.partner(i)
        elif code.reads(i - 1, "<", "<"):
            i -= 1
        elif code[i + 1] != "=":
            # A template's name stands before its `<`, so `4 < N` opens nothing.
            depth += (code[i] == ">") - (code[i] == "<" and is_name(code[i - 1]))
            if depth == 0:
                return i
        i -= 1
    raise SyntaxError("cannot find the kernel's name: put its template arguments in parentheses")


def kernel(code: Code, i: int) -> None:
    """A declaration with `__global__` at `i`. Its body first reports to the runtime."""
    # g++ does not check a struct that a call copies, so `flatten` leaves no calls.
    code.replace(i, "__attribute__((noinline, flatten))")
    first = i
    while code[first - 1] not in ("", ";", "{", "}"):
        first = code.partner(first - 1) if code[first - 1] == ")" else first - 1
    bounds = ""
    for k in code.outermost(first):
        if code[k] == "__launch_bounds__":
            close = code.partner(k + 1)
            bounds = ", " + code.spelled(k + 2, close)
            code.remove(k, close + 1)
        elif code[k] == "{":
            code.append(k, f" ::opwright::enter_kernel(__func__{bounds});")
        if code[k] in ("{", ";"):
            return


def shared(code: Code, i: int) -> None:
    """A declaration with `__shared__` at `i`. In a struct, it yields each name's type."""
    first = i
    while code[first - 1] not in ("", ";", "{", "}", ":"):
        first = code.partner(first - 1) if code[first - 1] in (")", "]") else first - 1
    end = next((k for k in code.outermost(i) if code[k] == ";"), None)
    if end is None or not (names := _declared_names(code, first, end)):
        raise SyntaxError("expected the name of a __shared__ variable")
    dynamic = any(code[k] == "extern" for k in range(first, end))
    for k in takewhile(lambda k: k < end, code.outermost(first)):
        if code[k] in ("extern", "static", "__shared__"):
            code.replace(k, "")
        elif code.reads(k, "[", "]"):
            code.replace(k, "[1")
    struct = f"__shared_{i}"
    code.replace(first, f"struct {struct} {{ {code.spelled(first, first + 1)}")
    code.append(end, " };")
    for name in names:  # all is static, so that a lambda cannot capture a copy
        declared, room = f"decltype({struct}::{name})", f"{struct}_{name}"
        if dynamic:
            array = f"::std::remove_extent_t<{declared}>(*)[]"
            text = f"static auto& {name} = *reinterpret_cast<{array}>({_DYNAMIC});"
        else:
            text = (
                f"static ::opwright::Shared<{declared}> {room} = {{}}; "
                f"static constexpr auto& {name} = {room}.in.value; "
                f"const bool {room}_ = ::opwright::declare_shared("
                f"&{name}, sizeof {name}, "
                f'sizeof(::std::remove_all_extents_t<{declared}>), "{name}");'
            )
        code.append(end, " " + text)


def _declared_names(code: Code, first: int, end: int) -> list[str]:
    names, name, angles = [], "", 0
    for k in code.outermost(first):
        if code.reads(k, "<", "<") or code.reads(k - 1, "<", "<"):
            continue
        angles += (code[k] == "<") - (code[k] == ">")
        if k == end or (code[k] == "," and not angles):
            names.append(name)
            if k == end:
                break
        elif code[k] == "{":
            name = ""
        elif code.reads(k, "(", "*"):  # float (*rows)[4]
            name = code[code.partner(k) - 1]
        elif is_name(code[k]) and code[k] not in _ATTRIBUTES and code[k] != "__shared__":
            name = code[k]
    return names if all(map(is_name, names)) else []
