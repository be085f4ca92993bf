"""For load_kernels: has each kernel of a source tell the runtime of itself. See bare.h."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Sequence

from opwright.emulator.cuda.functions import Declaration, declarations
from opwright.emulator.cuda.tokens import NO_FUNCTION, Code, is_name


def list_kernels(code: Code, place: Callable[[int], str], instances: Sequence[str]) -> str:
    """List the plain kernels after their bodies. Return the C++ that lists the `instances`."""
    found = [d for d in declarations(code) if "__global__" in d.head and code[d.end] == "{"]
    times, last = Counter(kernel.name for kernel in found), []

    def call(name: str, function: str, kernel: Declaration) -> str:
        file, _, line = place(kernel.first).rpartition(":")
        names = json.dumps(" ".join(_parameter_names(code, kernel)))
        arguments = f'{json.dumps(name)}, {names}, {function}, {{"{file}", {line}}}'
        return (
            f" static const bool __listed_{next(numbers)} = ::opwright::list_kernel({arguments});"
        )

    numbers = itertools.count()
    for kernel in found:
        is_plain = "template" not in kernel.head and times[kernel.name] == 1
        function = kernel.name if is_plain else "+[] {}"  # so that Python can say why it is missing
        name = kernel.name if is_plain else f"?{kernel.name}"
        code.append(code.partner(kernel.end), call(name, function, kernel))
    for instance in instances:
        name = instance.partition("<")[0].rpartition("::")[2].strip()
        if not (named := [each for each in found if each.name == name]):
            raise ValueError(f"the source defines no kernel for the instance {instance!r}")
        last.append(call(instance, instance, named[0]))
    return "\n".join(last)


def _parameter_names(code: Code, kernel: Declaration) -> list[str]:
    head = code.outside_templates(kernel.first, kernel.end)
    opening = next(k for k in head if code[k] == "(" and code[k - 1] not in NO_FUNCTION)
    parts: list[list[str]] = [[]]
    for k in code.outside_templates(opening + 1, code.partner(opening)):
        if code[k] == ",":
            parts.append([])
        elif "=" not in parts[-1]:  # for `float (*rows)[4]`, take the name in the parentheses
            parts[-1].append(code[code.partner(k) - 1] if code[k] == "(" else code[k])
    words = [[word for word in part if is_name(word)] for part in parts]
    return [each[-1] if len(each) > 1 else "?" for each in words]
