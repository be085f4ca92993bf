"""Makes the preprocessor's output for a CUDA file fit for a host compiler.

After preprocessing, launches in macros and headers are in plain sight. Line markers tell the
user's code from the libraries', and no edit moves a line, so errors point into the user's files.
"""

import bisect
import contextlib
import itertools
import os
import re
from dataclasses import dataclass

from opwright.emulator.cuda import functions, listing, syntax
from opwright.emulator.cuda.ptx import statement
from opwright.emulator.cuda.ptx.parsing import Refused
from opwright.emulator.cuda.tokens import Code, is_name
from opwright.emulator.faults import BuildError

_MARKER = re.compile(r'^# (\d+) "(.*)"((?: \d)*)\n', re.MULTILINE)
_BREAK = re.compile("\n")
REFUSAL = "opwright refuses "  # in an error of the assembler, before a message in hexadecimal
# Each pattern matches names in the source, and the start of a header's path.
FEATURES = {
    "CUTLASS": r"cutlass|cute",
    "cuBLAS": r"cublas(?!Handle_t)[A-Z]\w+|getCurrentCUDABlas\w+",
    "cuDNN": r"cudnn[A-Z]\w+",
    "cuRAND's host API": r"curand(Create|Generat|Set)\w+",
    "cuFFT": r"cufft[A-Z]\w+",
    "cuSPARSE": r"cusparse[A-Z]\w+",
    "cuSOLVER": r"cusolver[A-Z]\w+",
    "memcpy_async and its barriers": r"memcpy_async|__pipeline_arrive_on|__mbarrier_\w+",
    "textures": r"cudaTextureObject_t|cudaSurfaceObject_t|tex[123]D\w*",
}
_ANY_FEATURE = re.compile("|".join(FEATURES.values()))
_NAMESPACES = ("cutlass", "cute")  # which could also be a variable's name


def feature_of(name: str) -> str | None:
    if not _ANY_FEATURE.fullmatch(name):
        return None
    return next(feature for feature, names in FEATURES.items() if re.fullmatch(names, name))


def unsupported(place: str, feature: str) -> BuildError:
    return BuildError(
        f"{place}: the emulator does not support {feature}. Test this kernel on a GPU, or keep "
        "this part from the emulator with `#ifndef __OPWRIGHT_EMULATOR__`."
    )


@dataclass
class Stretch:
    """The text between two line markers."""

    file: str
    line: int
    start: int
    end: int
    is_users: bool


def stretches(text: str) -> list[Stretch]:
    markers = list(_MARKER.finditer(text))
    # Flag 1 means that a file is entered, and 3 that it is a system header.
    libraries = {marker[2] for marker in markers if marker[3].startswith(" 1 3")}
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    return [
        Stretch(m[2], int(m[1]), m.end(), end, m[2] not in libraries and m[2][:1] != "<")
        for m, end in zip(markers, ends, strict=True)
    ]


class UsersCode(Code):
    """The tokens of the preprocessor's output that come from the user's files."""

    def __init__(self, text: str) -> None:
        self.own = [stretch for stretch in stretches(text) if stretch.is_users]
        super().__init__(text, [(stretch.start, stretch.end) for stretch in self.own])
        self._breaks = [m.start() for s in self.own for m in _BREAK.finditer(text, s.start, s.end)]

    def place(self, i: int) -> str:
        at = self.tokens[i].start
        stretch = self.own[bisect.bisect(self.own, at, key=lambda s: s.start) - 1]
        breaks = bisect.bisect(self._breaks, at) - bisect.bisect_left(self._breaks, stretch.start)
        return f"{stretch.file}:{stretch.line + breaks}"


def rewrite(
    text: str,
    is_cuda: bool = True,
    on_cpu: bool = True,
    is_relocatable: bool = False,
    instances: tuple[str, ...] | None = None,
) -> tuple[str, set[str]]:
    """Return the C++, and the user's files that it came from."""
    code = UsersCode(text)
    steps = [
        _keep_private,
        *[_move_to_cpu] * on_cpu,
        _refuse,
        *[_translate_ptx, _translate] * is_cuda,
    ]
    for step in steps:
        for i in range(len(code)):
            try:
                step(code, i)
            except SyntaxError as error:
                raise BuildError(f"{code.place(i)}: error: {error}") from None
    ending = ""
    if is_cuda:
        with contextlib.suppress(SyntaxError):  # the compiler has better words for a lost bracket
            for body in functions.add_checks(code, is_relocatable):
                _tell_calls_apart(code, body)
            if instances is not None:
                ending = listing.list_kernels(code, code.place, instances)
    if any(
        token.text in ("cudaLaunchKernel", "cudaLaunchCooperativeKernel") for token in code.tokens
    ):
        for i in range(len(code)):
            syntax.cast_to_address(code, i)
    text = code.edited().replace(functions.HOST, "").replace(functions.DEVICE, "")
    return text + ending, {stretch.file for stretch in code.own}


def _tell_calls_apart(code: UsersCode, body: int) -> None:
    """Two calls that lead to a barrier are told apart by their lines, but a macro is all one line.

    So where a line calls a function twice, each statement of it gets the file under another name.
    """
    for _, group in itertools.groupby(range(body, code.partner(body) + 1), code.place):
        line = list(group)
        ends = [k for k in line[:-1] if code[k] in (";", "else", ":")]
        calls = [code[k] for k in line if is_name(code[k]) and code[k + 1] in ("(", "<")]
        if ends and len(set(calls)) < len(calls):
            file, _, number = code.place(line[0]).rpartition(":")
            folder, name = os.path.split(file)
            for times, k in enumerate(ends, 1):
                code.append(k, f'\n# {number} "{os.path.join(folder, *"." * times, name)}"\n')
            code.append(line[-1], f'\n# {number} "{file}"\n')


def _refuse(code: UsersCode, i: int) -> None:
    is_variable = code[i] in _NAMESPACES and code[i + 1] != "::" and code[i - 1] != "namespace"
    if not is_variable and (feature := feature_of(code[i])):
        raise unsupported(code.place(i), feature)


def _translate_ptx(code: UsersCode, i: int) -> None:
    if code[i] not in ("asm", "__asm", "__asm__"):
        return
    opening = next((k for k in range(i, i + 4) if code[k] == "("), None)
    if opening is None:
        raise SyntaxError("expected `(` after `asm`")
    try:
        statement.translate(code, i, opening)
    except Refused as what:
        # Headers often hold PTX that no kernel calls. The assembler sees only what is called.
        refusal = unsupported(code.place(i), f"{what}, in inline PTX")
        code.remove(opening + 1, code.partner(opening))
        code.replace(opening, f'(".error \\"{REFUSAL}{str(refusal).encode().hex()}\\""')


def _move_to_cpu(code: Code, i: int) -> None:
    """Outside `opwright emulate`, the CPU stands for the GPU, except in a registration."""
    is_call = code[i - 1] in (".", "->") and code[i + 1] == "("
    if is_call and code[i] in ("is_cuda", "cuda"):
        code.replace(i, code[i].replace("cuda", "cpu"))
        if code.reads(i - 5, ".", "type", "(", ")"):  # the old x.type().is_cuda()
            code.remove(i - 5, i - 1)
    elif is_call and code[i] == "is_cpu" and _chooses_a_branch(code, i):
        code.replace(i, "is_cuda")  # which is false
    elif (code[i] == "kCPU" or code.reads(i - 2, "DeviceType", "::", "CPU")) and _selects(code, i):
        code.replace(i, code[i].replace("CPU", "Meta"))  # which is false
    elif code[i] == "checkAllSameGPU":
        code.replace(i, "checkAllDefined")
    elif code[i] == "kCUDA" or code.reads(i - 2, "DeviceType", "::", "CUDA"):
        if code.spelled(i, i + 1) == code[i]:
            code.replace(i, code[i].replace("CUDA", "CPU"))
    elif re.fullmatch(r'"cuda(:0)?"', code[i]) and code[i - 2] in ("device", "Device", "to"):
        code.replace(i, '"cpu"')


def _chooses_a_branch(code: Code, i: int) -> bool:
    """True in `if (x.is_cpu())` and `!x.is_cpu()`, but not in the check of a host's tensor."""
    first = i - 6 if code.reads(i - 4, "device", "(", ")") else i - 2
    return code[first - 1] == "!" or (code.reads(first - 2, "if", "(") and code[i + 3] == ")")


def _selects(code: Code, i: int) -> bool:
    """True in `case kCPU:` and `if (device == kCPU)`, but not in the check of a host's tensor."""
    k = i
    while code[k - 1] == "::":
        k -= 2
    if code.reads(k - 2, "=", "=") and code[i + 1] == ")":
        return code[code.partner(i + 1) - 1] == "if"
    return code[k - 1] == "case"


def _keep_private(code: Code, i: int) -> None:
    """The arguments of `m.def` or `m.impl`, which registers in a private namespace."""
    if not (code[i - 1] in (".", "->") and code[i] in ("def", "impl") and code[i + 1] == "("):
        return
    named = False
    for k in range(i + 2, code.partner(i + 1)):
        if code[k] == "{" or code[k] == "[":
            break  # a lambda
        if code[k] in ("kCUDA", "CUDA"):
            code.replace(k, code[k] + " ")  # being edited, it is left alone
        elif not named and code[k].startswith('"'):
            code.replace(k, re.sub(r'^"\w+::', '"', code[k]))
        named |= code[k] == ","


def _translate(code: Code, i: int) -> None:
    if code.reads(i, "<", "<", "<") and code[i - 1] != "operator":
        syntax.launch(code, i)
    elif code[i] == "__global__":
        syntax.kernel(code, i)
    elif code[i] == "__shared__":
        syntax.shared(code, i)
    elif code[i] == "__noinline__" and code[i - 1] not in ("(", "::"):
        code.replace(i, "")
