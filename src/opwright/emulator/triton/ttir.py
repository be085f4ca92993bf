"""Reads the text of Triton's intermediate representation, TTIR, into operations and values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import triton

Lines = tuple[tuple[str, int], ...]  # a place in the user's source, and the calls that led there

_STRING = r'"(?:[^"\\]|\\.)*"'
_LOCATION = re.compile(rf" loc\(((?:{_STRING}|[^()\"]|\((?:{_STRING}|[^()\"])*\))*)\)")
_NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+)|\b|(?=!))(!tt\.ptr<)?(i\d+|b?f\d+\w*)\b")
_TRITON = f"{Path(triton.__file__).parent}/"


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...] = ()
    element: str = ""  # such as i32 or bf16. For a pointer, that of what it points to
    is_pointer: bool = False

    def take_type(self, other: "Value") -> None:
        vars(self).update(vars(other))


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str  # such as arith.addi
    text: str  # all that follows the name, with the attributes
    operands: list[Value]
    results: list[Value]
    regions: list[list[Block]] = field(default_factory=list)
    lines: Lines = ()

    def attribute(self, name: str) -> str:
        found = re.search(rf"\b{name} = ({_STRING}|array<[^>]*>|[\w-]+)", self.text)
        return found[1].strip('"') if found else ""

    def walk(self) -> Iterator["Operation"]:
        yield self
        for block in (block for region in self.regions for block in region):
            for operation in block.operations:
                yield from operation.walk()


def parse(text: str) -> list[Operation]:
    """Return the functions of a module. The kernel is the first."""
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
    module = Operation("module", "", [], [], [[Block()]])
    values: dict[str, Value] = {}
    inside = [module]

    def define(names: list[str]) -> list[Value]:
        for name in names:  # a block may use a value that is written further down
            values[name] = values[name] if name in values and not values[name].element else Value()
        return [values[name] for name in names]

    def arguments(line: str) -> list[Value]:
        defined = define(_NAME.findall(line))
        for value, typed in zip(defined, _types(line), strict=False):
            value.take_type(typed)
        return defined

    for whole in re.findall(r"^ +(\S.*)", text, re.MULTILINE):
        line, owner = _LOCATION.sub("", whole), inside[-1]
        if line.startswith("^"):
            if not owner.regions[-1][0].operations:  # it only names the first block's arguments
                owner.regions[-1].clear()
            owner.regions[-1].append(Block(re.split("[:(]", line)[0], arguments(line)))
        elif line.startswith("}") and line.endswith("{"):  # `else`, or a while loop's `do`
            owner.regions.append([Block()])
        elif line.startswith("}"):
            inside.pop().text += line
            _finish(owner, whole, aliases)
        else:
            defined, name, rest = re.findall(r'^(?:(%.*?) = )?"?([\w.]+)"?(.*)', line)[0]
            used = _NAME.findall(re.sub(_STRING, "", rest))
            carried = re.findall(r"(%\S+?) = ", rest) if name.startswith("scf.") else []
            operands = [values.setdefault(n, Value()) for n in used if n not in carried]
            operation = Operation(name, rest, operands, define(_result_names(defined)))
            owner.regions[-1][-1].operations.append(operation)
            if not line.endswith("{"):
                _finish(operation, whole, aliases)
                continue
            if name == "tt.func":
                operation.operands, entry = [], arguments(rest)
            else:
                entry = define(carried)
                for value, start in zip(entry[::-1], operands[::-1], strict=False):
                    value.take_type(start)  # a loop's counter takes the type of its step
            operation.regions.append([Block("", entry)])
            inside.append(operation)
    return sorted(module.regions[0][0].operations, key=lambda f: not f.text.startswith(" public"))


def _result_names(text: str) -> list[str]:
    names = []
    for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", text):
        names += [f"{name}#{i}" for i in range(int(count))] if count else [name]
    return names


def _types(text: str) -> list[Value]:
    text = re.sub(rf"{_STRING}|\{{[^{{}}]* = [^{{}}]*\}}|[%@][\w.$-]+", "", text)
    return [
        Value(tuple(map(int, sizes.split("x")[:-1])), element, bool(pointer))
        for sizes, pointer, element in _TYPE.findall(text)
    ]


def _finish(operation: Operation, last_line: str, aliases: dict[str, str]) -> None:
    """Give the results their types, and the operation its place in the source."""
    name, parts = operation.name, re.split(" -> | to (?!%)", re.sub(_STRING, "", operation.text))
    types = _types(parts[-1])
    if name.startswith("arith.cmp"):
        types = [Value(types[-1].shape, "i1")]
    elif name == "tt.load":
        types = [Value(types[-1].shape, types[-1].element)]
    elif len(parts) == 1 and name != "tt.addptr":
        types = types[-1:] or [Value((), "i1")]  # as for `true`
    for value, typed in zip(operation.results, types * (1 + (name == "tt.split")), strict=False):
        value.take_type(typed)
    place = "".join(_LOCATION.findall(last_line)[-1:])
    while "#loc" in place:
        place = re.sub(r"#loc\d*", lambda alias: aliases.get(alias[0], ""), place)
    found = ((unquoted(file), int(line)) for file, line in re.findall(rf"({_STRING}):(\d+)", place))
    operation.lines = tuple(dict.fromkeys(at for at in found if not at[0].startswith(_TRITON)))


def unquoted(string: str) -> str:
    """MLIR writes an unusual byte as a backslash and two hexadecimal digits."""
    escape = re.compile(rb"\\(\\|\w\w)")
    data = escape.sub(
        lambda m: m[1] if m[1] == b"\\" else bytes.fromhex(m[1].decode()), string[1:-1].encode()
    )
    return data.decode(errors="replace")


def first_string(operation: Operation) -> str:
    return unquoted(re.findall(_STRING, operation.text)[0])


def place(lines: Lines) -> str:
    return ", called from ".join(f"{file}:{line}" for file, line in lines)
