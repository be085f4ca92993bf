"""Finds the small edits that break the templates' own source, by rule."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opwright.new.manifest import Template
from scripts.sources import ROOT

Edit = tuple[str, int, int, str]
"""A rule's name, the start and the end of the text that it replaces, and the replacement."""
# Shared headers that hold a kernel's loop. Each is edited under the example that is named here.
_SHARED = {
    "mymuladd": ["csrc/cpu/elementwise.h", "csrc/cuda/elementwise.cuh"],
    "rms_norm": ["csrc/cuda/reduce.cuh"],
}
_OF_A_GRADIENT = re.compile(r"backward|grad|jvp|hessian|project")


class Mutant(NamedTuple):
    template: str
    example: str
    language: str
    file: str = ""
    """Empty for the original."""
    rule: str = ""
    line: int = 0
    new: str = ""
    """The first line that is edited, as it then reads."""
    text: str = ""
    """The whole file."""

    def __str__(self) -> str:
        if not self.file:
            return f"{self.template} {self.example} ({self.language}): original"
        return f"{self.file}:{self.line}: {self.rule}: {self.new}"


def _native_edits(text: str, is_cuda: bool) -> Iterator[Edit]:
    code = re.sub(r"//.*|#include.*|static_assert.*", lambda m: " " * len(m[0]), text)
    patterns = [
        ("barrier removed", r"__sync(threads|warp)\(\);", ";"),
        ("mask removed", r"(?<=if \()[\w. +]+ < [\w. ]+(?=\))", "true"),
        ("mask removed", r"(?<=if \()[\w. +]+ >= [\w. ]+(?=\) (return|break|continue))", "false"),
        ("contiguous removed", r"contiguous_as\((\w+), (?:[^()]|\(\))*\)", r"\1"),
        ("<= for <", r" < ", " <= "),
    ]
    for rule, pattern, replacement in patterns:
        for match in re.finditer(pattern, code):
            yield rule, *match.span(), match.expand(replacement)
    # A difference that is multiplied, as in `(g - z * mean) * r`, after the forward has ended.
    for match in re.finditer(r" - [a-z_]\w*( \* \w+|\[\w+\])?(?=\)( \*|\)*;))", code):
        line = code[code.rfind("\n", 0, match.start()) : match.end()]
        if "backward" in code[: match.start()] and re.search(r"\bg\b|grad", line):
            yield "term of a gradient dropped", *match.span(), ""
    # Nobody narrows one variable alone. A whole kernel is written with the wrong type.
    for match in re.finditer(r"__global__.*?\n}\n", code, re.S) if is_cuda else ():
        for narrow in ("int", "unsigned") if "int64_t" in match[0] else ():
            body = re.sub(r"int64_t\{(.*?)\}", rf"{narrow}(\1)", match[0])
            yield "32 bits for 64", *match.span(), re.sub(r"int64_t(?!\*)", narrow, body)


def _python_edits(text: str) -> Iterator[Edit]:
    starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def span(node: ast.expr | ast.stmt) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return starts[node.lineno - 1] + node.col_offset, starts[
            node.end_lineno - 1
        ] + node.end_col_offset

    for match in re.finditer(r"\.contiguous\(\)", text):
        yield "contiguous removed", *match.span(), ""
    for match in re.finditer(r"tl\.debug_barrier\(\)", text):
        yield "barrier removed", *match.span(), "pass"
    for function in ast.walk(ast.parse(text)):
        if not isinstance(function, ast.FunctionDef):
            continue
        start, end = span(function)
        is_kernel = "tl." in text[start:end]
        if is_kernel and function.name.endswith("kernel") and "tl.int64" in text[start:end]:
            yield "32 bits for 64", start, end, text[start:end].replace("tl.int64", "tl.int32")
        for node in ast.walk(function):
            if isinstance(node, ast.Compare) and is_kernel and isinstance(node.ops[0], ast.Lt):
                yield "<= for <", *span(node), ast.unparse(node).replace(" < ", " <= ", 1)
            elif isinstance(node, ast.Call) and (unmasked := _without_mask(node)):
                yield "mask removed", *span(node), unmasked
            elif isinstance(node, ast.BinOp) and _OF_A_GRADIENT.search(function.name):
                # In a kernel, nearly every sum is an address.
                is_sum = isinstance(node.op, ast.Sub if is_kernel else ast.Sub | ast.Add)
                if is_sum and not isinstance(node.right, ast.Constant | ast.Tuple | ast.List):
                    yield "term of a gradient dropped", *span(node), f"({ast.unparse(node.left)})"


def _without_mask(call: ast.Call) -> str:
    kept = {"tl.load": 1, "tl.store": 2}.get(ast.unparse(call.func), 0)
    if not kept or len(call.args) + len(call.keywords) == kept:
        return ""
    return ast.unparse(ast.Call(call.func, call.args[:kept], []))


def _language(file: Path) -> str:
    if file.suffix == ".py":
        return "Triton" if "kernels" in file.parts else "Python"
    return "CUDA" if "cuda" in file.parts else "C++"


def everything() -> Iterator[Mutant]:
    for template in ("cpp", "triton"):
        for stem, example in Template(template).examples.items():
            shared = _SHARED.get(stem, []) if template == "cpp" else []
            for file in [*example.files, *map(Path, shared)]:
                if file.parts[0] == "tests":
                    continue
                text = (ROOT / f"extension_{template}" / file).read_text()
                language = _language(file)
                is_python = file.suffix == ".py"
                edits = (
                    _python_edits(text) if is_python else _native_edits(text, language == "CUDA")
                )
                for rule, start, end, replacement in dict.fromkeys(edits):
                    edited = text[:start] + replacement + text[end:]
                    lines = enumerate(zip(text.splitlines(), edited.splitlines(), strict=False), 1)
                    line, new = next((n, new) for n, (old, new) in lines if old != new)
                    yield Mutant(
                        template, stem, language, file.as_posix(), rule, line, new.strip(), edited
                    )
