"""Gives host code the text that it has with nvcc, which defines `__CUDA_ARCH__` only for the GPU.

nvcc preprocesses a file twice, and takes the kernels from one result and the host code from the
other. We compile one text, so we put the host code of the second result into the first.
"""

import json
import re
from collections.abc import Iterator

from opwright.emulator.cuda import functions
from opwright.emulator.cuda.functions import Declaration
from opwright.emulator.cuda.rewrite import UsersCode


def merged(for_device: str, for_host: str) -> str:
    device, host = UsersCode(for_device), UsersCode(for_host)
    found, theirs = list(functions.declarations(device)), list(functions.declarations(host))
    twins = {(host.place(each.end), each.name): each for each in theirs}
    values = {(each.name, host.spelled(each.first, each.end)) for each in theirs}
    varying = {
        each.name
        for each in found
        if each.name
        and not each.is_function
        and each.name in dict(values)
        and (each.name, device.spelled(each.first, each.end)) not in values
    }
    known, on_the_host = (
        set(re.findall(r"\w+", for_device)),
        functions.host_functions(device, found),
    )
    for function in found:
        twin = twins.get((device.place(function.end), function.name))
        if not twin or device[function.end] != "{":
            continue
        # The host's text may use what is declared only where the macro is undefined.
        fits = known.issuperset(re.findall(r"\w+", host.spelled(twin.end, host.partner(twin.end))))
        if function in on_the_host:
            _use_hosts_text(device, function, host, twin, varying, fits)
        elif functions.HOST in function.head and "auto" not in function.head and fits:
            _use_both_texts(device, function, host, twin)
    return device.edited()


def _host_parts(code: UsersCode, function: Declaration) -> Iterator[range]:
    """The tokens of a host function's body, between its `__device__` lambdas."""
    first = function.end
    for body in functions.device_lambdas(code, function.end):
        yield range(first, body + 1)
        first = code.partner(body)
    yield range(first, code.partner(function.end) + 1)


def _use_hosts_text(
    device: UsersCode,
    function: Declaration,
    host: UsersCode,
    twin: Declaration,
    varying: set[str],
    fits: bool,
) -> None:
    ours, theirs = list(_host_parts(device, function)), list(_host_parts(host, twin))
    lines = {host.place(k) for part in theirs for k in part}
    # Such a line never runs, or sees another constant than the kernels do. Neither can be meant.
    for k in (k for part in ours for k in part):
        if device.place(k) not in lines or device[k] in varying:
            file, _, line = device.place(k).rpartition(":")
            site = f"{{{json.dumps(file)}, {line}}}"
            device.append(function.end, f" ::opwright::host_code_tests_architecture({site});")
            return
    if fits and len(ours) == len(theirs):
        for mine, other in zip(ours, theirs, strict=True):
            device.replace_between(mine[0], mine[-1], host.between(other[0], other[-1]))


def _use_both_texts(
    device: UsersCode, function: Declaration, host: UsersCode, twin: Declaration
) -> None:
    close, their_close = device.partner(function.end), host.partner(twin.end)
    if device.spelled(function.end, close) != host.spelled(twin.end, their_close):
        file, _, line = host.place(twin.end).rpartition(":")
        test = "__builtin_is_constant_evaluated() || ::opwright::runs_on_device()"
        device.append(function.end, f" if ({test}) {{")
        text = host.between(twin.end, their_close)
        device.replace(close, f'}} else {{\n# {line} "{file}"\n{text}}} }}')
