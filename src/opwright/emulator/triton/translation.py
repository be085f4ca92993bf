"""Turns a kernel's TTIR into a Python function that runs one program."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

from opwright.emulator.triton import arithmetic, blocks, ttir
from opwright.emulator.triton.flow import ACCESSES, EXCHANGES, WARP, Flow, jumps, symbol
from opwright.emulator.triton.sites import Site
from opwright.emulator.triton.ttir import Block, Operation, Value


class Translation:
    """`function` takes the `Run` of run.py, and then a value for each of `parameters`."""

    def __init__(self, text: str) -> None:
        functions = ttir.parse(text)
        self._flow = Flow(functions)
        self._names: dict[object, str] = defaultdict(lambda: f"v{len(self._names)}")
        self._scope: dict[str, Any] = {}
        self.parameters = functions[0].regions[0][0].arguments
        self.sites = {op: Site.of(op, self._flow) for op in self._flow.bits}
        operations = [op for function in functions for op in function.walk()]
        self.rounds_to_tf32 = any(map(blocks.rounds_to_tf32, operations))
        self._functions = {symbol(function): function for function in functions}
        lines = []
        for each in functions:
            lines += self._function(self._names[symbol(each)], each.regions[0], "run, ")
        exec(compile("\n".join(lines), "<a Triton kernel>", "exec"), self._scope)
        self.function = self._scope[self._names[symbol(functions[0])]]

    def _may_pause(self, op: Operation) -> bool:
        """If so, the Python function that holds it is a generator. See `Run.run_all`."""
        if op.name == "tt.call":
            return any(map(self._may_pause, self._functions[symbol(op)].walk()))
        return op in self.sites and self.sites[op].listens

    def _list(self, values: list[Value]) -> str:
        return "".join(f"{self._names[value]}, " for value in values)

    def _assign(self, targets: list[Value], values: list[Value]) -> list[str]:
        return [f"{self._list(targets)}= {self._list(values)}"] * bool(targets)

    def _known(self, value: Any) -> str:
        """A name by which the code can use this object."""
        self._scope[name := f"k{len(self._scope)}"] = value
        return name

    def _function(self, name: str, region: list[Block], first: str = "") -> list[str]:
        body = list(self._body(region[0], region))
        body += ["while True:"] * (len(region) > 1)  # an early `return` makes more blocks
        for block in region[1:]:
            body += _indented(
                [f"if label == {block.label!r}:", *_indented(self._body(block, region))]
            )
        return [f"def {name}({first}{self._list(region[0].arguments)}):", *_indented(body)]

    def _body(
        self, block: Block, region: list[Block], yields: list[Value] | None = None
    ) -> Iterator[str]:
        yield "pass"
        for op in block.operations:
            if op.name.endswith("return"):
                yield f"return ({self._list(op.operands)})"
            elif op.name == "scf.yield":
                yield from self._assign(yields or [], op.operands)
            elif op.name == "scf.condition":
                yield from self._assign(yields or [], op.operands[1:])
                yield f"if not {self._names[op.operands[0]]}: break"
            elif op.name.startswith("cf."):
                tests = (
                    [f"if {self._names[op.operands[0]]}:", "else:"]
                    if "cond" in op.name
                    else ["if 1:"]
                )
                for test, (target, given) in zip(tests, jumps(op, region), strict=True):
                    go = [*self._assign(target.arguments, given), f"label = {target.label!r}"]
                    yield from [test, *_indented(go)]
            elif op.name.startswith("scf."):
                yield from self._structured(op)
            else:
                yield from self._plain(op)

    def _structured(self, op: Operation) -> Iterator[str]:
        first, last = op.regions[0][0], op.regions[-1][0]
        if op.name == "scf.if":
            yield f"if {self._names[op.operands[0]]}:"
            yield from _indented(self._body(first, [], op.results))
            if last is not first:
                yield from ["else:", *_indented(self._body(last, [], op.results))]
        elif op.name == "scf.for":
            counter, *carried = first.arguments
            yield from self._assign(carried, op.operands[3:])
            yield f"for {self._names[counter]} in run.turns({self._list(op.operands[:3])}):"
            yield from _indented(self._body(first, [], carried))
            yield from self._assign(op.results, carried)
        else:
            yield from [*self._assign(first.arguments, op.operands), "while True:"]
            yield from _indented(self._body(first, [], last.arguments))
            yield from _indented(self._body(last, [], first.arguments))
            yield from self._assign(op.results, last.arguments)

    def _plain(self, op: Operation) -> Iterator[str]:
        given, targets = self._list(op.operands), self._list(op.results)
        if (value := arithmetic.constant(op)) is not None:
            self._scope[self._names[op.results[0]]] = value
            return
        if op.name == "tt.gather":
            yield f"run.bounds.check_gather({self._known(op)}, {self._names[op.operands[1]]})"
        if op.name in ("tt.splat", "tt.broadcast"):
            call = self._names[op.operands[0]]
        elif op.name in ("tt.get_program_id", "tt.get_num_programs"):
            call = f"run.{'index' if 'id' in op.name else 'grid'}[{'xyz'.index(op.text[1])}]"
        elif op.name in ACCESSES:
            method, site = re.sub(r"^tt\.|_...$", "", op.name), self._known(self.sites[op])
            yield from [f"yield {site}"] * self._may_pause(op)
            call = f"run.{method}({site}, {given})"
        elif op.name.endswith(".barrier"):
            call = "run.races.barrier()"
        elif op.name in ("tt.assert", "llvm.intr.assume", "tt.print"):
            call = (
                f"run.{'show' if op.name == 'tt.print' else 'require'}({self._known(op)}, {given})"
            )
        elif op.name == "tt.call":
            call = f"{self._names[symbol(op)]}(run, {given})"
            call = f"(yield from {call})" if self._may_pause(op) else call
            call += "[0]" * (len(op.results) == 1)
        else:
            for region in op.regions:
                yield from self._function(name := self._names[op], region)
                if any(
                    each.regions or each.name[:3] == "cf." or each.name == "tt.call"
                    for each in list(op.walk())[1:]
                ):
                    elements = [result.element for result in op.results]
                    name = f"{self._known(blocks.one_by_one)}({name}, {elements})"
                given += name
            function = op.results and (arithmetic.elementwise(op) or blocks.on_blocks(op))
            call = f"{self._known(function or functools.partial(_refuse, op))}({given})"
        yield f"{targets.removesuffix(', ')} = {call}" if targets else call
        yield from self._ordering(op)

    def _ordering(self, op: Operation) -> Iterator[str]:
        """Tell the race checks where the threads of a program must wait for each other."""
        if op.name not in EXCHANGES:
            return
        before, after = ([n for n in v[0].shape if n > 1] for v in (op.operands, op.results))
        # One warp reduces a small block without the others, which matters if they have work too.
        largest = max((site.size for site in self.sites.values()), default=0)
        involves_all = math.prod(before) > WARP or largest <= WARP
        if op.name == "tt.reduce" and math.prod(after) == 1 and involves_all:
            yield "run.races.barrier()"
        elif (sources := self._flow.sources_of(op.operands)) and (
            op.name != "tt.reshape" or before != after
        ):
            yield f"run.races.exchange({sources:#x})"


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _refuse(op: Operation, *operands: Any) -> NoReturn:
    what = "inline assembly" if "asm" in op.name else f"Triton's operation {op.name}"
    raise NotImplementedError(f"{ttir.place(op.lines)}: {what} is not emulated")
