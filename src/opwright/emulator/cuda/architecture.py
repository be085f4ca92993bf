"""Gives host code the text that it has with nvcc, which defines `__CUDA_ARCH__` only for the GPU.

nvcc preprocesses a file twice, and takes the kernels from one result and the host code from the
other. We compile one text, so we put the host code of the second result into the first.
"""

import json
from collections import Counter
from collections.abc import Iterator

from opwright.emulator.cuda import functions
from opwright.emulator.cuda.functions import Declaration
from opwright.emulator.cuda.rewrite import UsersCode

Key = tuple[str, str, int]  # a declaration's line and name, and which of those it is


def merged(for_device: str, for_host: str) -> str:
    device, host = UsersCode(for_device), UsersCode(for_host)
    ours, theirs = _declarations(device), _declarations(host)
    varying = _varying_constants(device, ours, host, theirs)
    absent = {each.name for each in theirs.values()} - {each.name for each in ours.values()}
    on_the_host = set(functions.host_functions(device, list(ours.values())))
    for key, function in ours.items():
        twin = theirs.get(key)
        # The host's text may use what is declared only where the macro is undefined.
        fits = twin and absent.isdisjoint(_words(host, twin))
        if function in on_the_host:
            if twin and fits:
                _use_hosts_text(device, function, host, twin, varying)
            else:
                _refuse(device, function, function.end)
        elif twin and fits and device[function.end] == "{" and functions.HOST in function.head:
            _use_both_texts(device, function, host, twin)
    return device.edited()


def _declarations(code: UsersCode) -> dict[Key, Declaration]:
    found, seen = {}, Counter[tuple[str, str]]()
    for each in functions.declarations(code):
        seen[line := (code.place(each.end), each.name)] += 1
        found[*line, seen[line]] = each
    return found


def _words(code: UsersCode, each: Declaration) -> list[str]:
    end = code.partner(each.end) if code[each.end] == "{" else each.end
    return [code[k] for k in range(each.first, end)]


def _varying_constants(
    device: UsersCode, ours: dict[Key, Declaration], host: UsersCode, theirs: dict[Key, Declaration]
) -> set[str]:
    """The names of those that the host sees with another value than the kernels do."""
    constants = [
        (each.name, _words(device, each))
        for each in ours.values()
        if each.name
        and not each.owner
        and (not each.is_function or (each.is_constant and device.reads(each.end - 2, "(", ")")))
    ]
    same = {tuple(_words(host, each)) for each in theirs.values()}
    declared, varying = {each.name for each in theirs.values()}, set[str]()
    for name, words in constants:  # each can be made only of earlier ones
        if name in declared and (tuple(words) not in same or not varying.isdisjoint(words)):
            varying.add(name)
    return varying


def _host_parts(code: UsersCode, function: Declaration) -> Iterator[range]:
    """The tokens of a host function's body, between its `__device__` lambdas."""
    first = function.end
    for body in functions.device_lambdas(code, function.end):
        yield range(first, body + 1)
        first = code.partner(body)
    yield range(first, code.partner(function.end) + 1)


def _refuse(device: UsersCode, function: Declaration, token: int) -> None:
    file, _, line = device.place(token).rpartition(":")
    site = f"{{{json.dumps(file)}, {line}}}"
    device.append(function.end, f" ::opwright::host_code_tests_architecture({site});")


def _use_hosts_text(
    device: UsersCode, function: Declaration, host: UsersCode, twin: Declaration, varying: set[str]
) -> None:
    ours, theirs = list(_host_parts(device, function)), list(_host_parts(host, twin))
    lines = {host.place(k) for part in theirs for k in part}
    # Such a line never runs, or sees another constant than the kernels do. Neither can be meant.
    for k in (k for part in ours for k in part):
        uses_constant = device[k] in varying and device[k - 1] not in (".", "->")
        if uses_constant or device.place(k) not in lines or len(ours) != len(theirs):
            return _refuse(device, function, k)
    for mine, other in zip(ours, theirs, strict=True):
        device.replace_between(mine[0], mine[-1], host.between(other[0], other[-1]))


def _use_both_texts(
    device: UsersCode, function: Declaration, host: UsersCode, twin: Declaration
) -> None:
    if "auto" not in function.head and _words(device, function) != _words(host, twin):
        file, _, line = host.place(twin.end).rpartition(":")
        test = "__builtin_is_constant_evaluated() || ::opwright::runs_on_device()"
        device.append(function.end, f" if ({test}) {{")
        text = host.between(twin.end, host.partner(twin.end))
        device.replace(device.partner(function.end), f'}} else {{\n# {line} "{file}"\n{text}}} }}')
