"""Follows each value of a kernel back to the pointers and the loads that it was computed from.

The checks need that: an access must stay in the tensor of its pointer, a store may follow a sum of
what it overwrites, and an atomic operation orders programs only if its result decides something.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from opwright.emulator.triton.ttir import Block, Operation, Value

ACCESSES = ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas")
# These move elements from one position in a block to another.
_EXCHANGES = "trans reshape split join cat gather histogram dot dot_scaled reduce scan"
EXCHANGES = {f"tt.{name}" for name in _EXCHANGES.split()}
WARP = 32
UNKNOWN = 1  # the base of a pointer that was made from an integer


class Flow:
    """A set is an integer here, with a bit for each of the kernel's parameters or accesses."""

    def __init__(self, functions: list[Operation]) -> None:
        operations = [op for function in functions for op in function.walk()]
        self.bits = {op: 1 << i for i, op in enumerate(o for o in operations if o.name in ACCESSES)}
        self.sources = defaultdict[Value, int](int)
        self.bases = defaultdict[Value, int](int)
        for i, parameter in enumerate(functions[0].regions[0][0].arguments):
            self.bases[parameter] = (UNKNOWN << 1 + i) * parameter.is_pointer
        for op in operations:
            for result in op.results:
                self.sources[result] = self.bits.get(op, 0)
                self.bases[result] = UNKNOWN * (op.name == "tt.int_to_ptr")
        by_symbol = {symbol(function): function for function in functions}
        edges = [edge for op in operations for edge in _edges(op, by_symbol)]
        before = None
        while before != (now := (sum(self.sources.values()), sum(self.bases.values()))):
            before = now  # a loop carries values back to earlier lines
            for start, end in edges:
                self.sources[end] |= self.sources[start]
                self.bases[end] |= self.bases[start] * end.is_pointer

        self.deciding = self.sources_of([v for op in operations for v in _deciders(op)])
        # An atomic addition whose result gives an address claims a task, or a place for a result.
        additions = sum(bit for op, bit in self.bits.items() if re.match(r"\W*add\b", op.text))
        self.claims = additions & self.sources_of([op.operands[0] for op in self.bits])
        large = [op for op in operations if op.results and math.prod(op.results[0].shape) > WARP]
        spread = {op.operands[0] for op in large if op.name in ("tt.splat", "tt.broadcast")}
        tests = {v for op in operations if large and op.name not in ACCESSES for v in _deciders(op)}
        # The accesses whose result every warp uses, to compute with it or to branch on it.
        self.spread, self.tested = (self._behind(v, operations, edges) for v in (spread, tests))

    def _behind(
        self, values: set[Value], operations: list[Operation], edges: list[tuple[Value, Value]]
    ) -> int:
        """The accesses that each thread with one of these values must do itself."""
        handed_round = {v for op in operations if op.name in EXCHANGES for v in op.results}
        own = [(start, end) for start, end in edges if end not in handed_round]
        while more := {start for start, end in own if end in values} - values:
            values = values | more
        return sum(bit for op, bit in self.bits.items() if values & {*op.results})

    def sources_of(self, values: list[Value]) -> int:
        sources = 0
        for value in values:
            sources |= self.sources[value]
        return sources


def symbol(op: Operation) -> str:
    """The name of a function, or of the one that a call calls."""
    return str(re.findall(r'@("[^"]*"|[^(]*)', op.text)[0])


def jumps(op: Operation, region: list[Block]) -> Iterator[tuple[Block, list[Value]]]:
    """Where a branch may go, and with which arguments."""
    given = op.operands[op.name == "cf.cond_br" :]
    for label in re.findall(r"\^\w+", op.text):
        block = next(block for block in region if block.label == label)
        yield block, given[: len(block.arguments)]
        given = given[len(block.arguments) :]


def _deciders(op: Operation) -> list[Value]:
    if op.name in ACCESSES:
        return [op.operands[0], *(value for value in op.operands if value.element == "i1")]
    count = {"scf.if": 1, "scf.condition": 1, "cf.cond_br": 1, "scf.for": 3}.get(op.name, 0)
    return op.operands[:count]


def _edges(op: Operation, functions: dict[str, Operation]) -> Iterator[tuple[Value, Value]]:
    """Pairs in which the second value is computed from the first."""
    entries = [region[0].arguments for region in op.regions]
    exits = [
        region[-1].operations[-1].operands if region[-1].operations else [] for region in op.regions
    ]
    moves: list[tuple[list[Value], list[Value]]]
    if op.name == "scf.for":
        carried = entries[0][1:]
        moves = [(op.operands[3:], carried), (exits[0], carried), (carried, op.results)]
    elif op.name == "scf.while":
        moves = [(op.operands, entries[0]), (exits[1], entries[0])]
        moves += [(exits[0][1:], entries[1]), (entries[1], op.results)]
    elif op.name == "scf.if":
        moves = [(values, op.results) for values in exits]
    elif op.name == "tt.call":
        callee = functions[symbol(op)]
        moves = [(op.operands, callee.regions[0][0].arguments)]
        moves += [(end.operands, op.results) for end in callee.walk() if end.name == "tt.return"]
    else:
        moves = [([operand] * len(op.results), op.results) for operand in op.operands]
    for region in op.regions:
        for branch in (o for block in region for o in block.operations if o.name[:3] == "cf."):
            moves += [(given, block.arguments) for block, given in jumps(branch, region)]
    for starts, ends in moves:
        yield from zip(starts, ends, strict=False)
