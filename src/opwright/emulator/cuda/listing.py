"""For load_kernels: has each kernel of a source tell the runtime of itself. See bare.h."""

import itertools
import json
from collections.abc import Callable, Sequence

from opwright.emulator.cuda.functions import Declaration, declarations
from opwright.emulator.cuda.tokens import NO_FUNCTION, Code, is_name


def list_kernels(code: Code, place: Callable[[int], str], instances: Sequence[str]) -> str:
    """List the plain kernels after their bodies. Return the C++ that lists the `instances`."""
    found = [d for d in declarations(code) if "__global__" in d.head and code[d.end] == "{"]
    numbers, last = itertools.count(), []

    def call(name: str, kernel: Declaration, function: str) -> str:
        file, _, line = place(kernel.first).rpartition(":")
        names = json.dumps(" ".join(_name(code, each) for each in _parameters(code, kernel)[1]))
        arguments = f'{json.dumps(name)}, {names}, {function}, {{"{file}", {line}}}'
        return (
            f" static const bool __listed_{next(numbers)} = ::opwright::list_kernel({arguments});"
        )

    for kernel in found:
        if "template" in kernel.head:  # so that Python can say why it is missing
            listed = call(f"?{kernel.name}", kernel, "+[] {}")
        else:
            listed = call(kernel.name, kernel, _address(code, kernel))
        code.append(code.partner(kernel.end), listed)
    for instance in instances:
        name = instance.partition("<")[0].rpartition("::")[2].strip()
        if not (named := [each for each in found if each.name == name and "template" in each.head]):
            raise ValueError(f"the source defines no template for the instance {instance!r}")
        last.append(call(instance, named[0], instance))
    return "\n".join(last)


def _parameters(code: Code, kernel: Declaration) -> tuple[int, list[range]]:
    """Where the `(` stands, and the tokens of each parameter without its default."""
    head = code.outside_templates(kernel.first, kernel.end)
    opening = next(k for k in head if code[k] == "(" and code[k - 1] not in NO_FUNCTION)
    inside = list(code.outside_templates(opening + 1, close := code.partner(opening)))
    commas = [opening, *(k for k in inside if code[k] == ","), close]
    return opening, [
        range(before + 1, next((k for k in inside if before < k < end and code[k] == "="), end))
        for before, end in itertools.pairwise(commas)
    ]


def _address(code: Code, kernel: Declaration) -> str:
    """With its type, since another function may have the same name."""
    opening, parameters = _parameters(code, kernel)
    first = opening - 1
    while code[first - 1] == "::":
        first -= 2 if code[first - 2] != "void" else 1
    types = ", ".join(code.spelled(each.start, each.stop) for each in parameters)
    return f"static_cast<void (*)({types})>({code.spelled(first, opening)})"


def _name(code: Code, parameter: range) -> str:
    tokens = code.outside_templates(parameter.start, parameter.stop)
    words = [code[code.partner(k) - 1] if code[k] == "(" else code[k] for k in tokens]  # (*rows)[4]
    names = list(filter(is_name, words))
    return names[-1] if len(names) > 1 else "?"
