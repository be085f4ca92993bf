"""Runs the programs of one launch."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpretedFunction

from opwright import events
from opwright.emulator.counting import Launch
from opwright.emulator.faults import KernelFault
from opwright.emulator.news import Effort, Interpreted, Reached
from opwright.emulator.state import STATE, CutShort
from opwright.emulator.triton import adapter
from opwright.emulator.triton.arguments import converted, flattened, span_of
from opwright.emulator.triton.compiler import Specialisation
from opwright.emulator.triton.run import Run
from opwright.emulator.triton.traffic import Tally

GRID_LIMITS = {"x": 2**31 - 1, "y": 65_535, "z": 65_535}
MOST_WARPS = 32


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    kernel = adapter.as_jit(kernel)
    name, given = kernel.__name__, Specialisation(kernel, args, kwargs)
    code, warps = given.translation(), given.options.get("num_warps") or 4
    if warps > MOST_WARPS:
        raise KernelFault("launch", name, f"num_warps is {warps}, but a GPU takes {MOST_WARPS}")
    sizes = _sizes(name, grid(given.arguments) if callable(grid) else grid)
    each = map(flattened, given.arguments, given.arguments.values(), given.types)
    passed = list(itertools.chain.from_iterable(each))
    values = [converted(v, p) for (_, v), p in zip(passed, code.parameters, strict=True)]
    run = Run(name, sizes, warps, [*code.sites.values()], [span_of(*pair) for pair in passed])
    run.traffic, is_cut = Tally() if events.is_heard(Launch) else None, False

    def run_programs() -> None:
        nonlocal is_cut
        try:
            run.run_all(_programs(sizes), lambda: code.function(run, *values))
        except CutShort:
            is_cut = True

    # The launch passes through Triton's interpreter, since that is where tests watch for launches.
    carrier = InterpretedFunction(kernel.fn)
    carrier.rewrite = lambda: run_programs
    try:
        InterpretedFunction.run(carrier, grid=(1,), warmup=False)
    finally:
        events.send(Effort("Triton", 1, run.accesses, run.programs))
        if STATE.far_end:
            events.send(Reached(tuple(run.bounds.reached.values()), is_cut))
    events.send(Interpreted(kernel.fn, code.rounds_to_tf32, given.shared_memory))
    if run.traffic:
        events.send(Launch.of(name, sizes, (32 * warps, 1, 1), run.traffic.lines(), None))


def execute(interpret: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the interpreter's own loop over the programs."""
    if executor.fn.__module__ != __name__:
        return interpret(executor, *args, **kwargs)
    with adapter.LOCK, np.errstate(all="ignore"):  # a GPU does not warn about NaN either
        return executor.fn()


def _sizes(kernel: str, grid: Any) -> tuple[int, int, int]:
    sizes = tuple(map(operator.index, grid))
    if not 1 <= len(sizes) <= 3:
        raise KernelFault("launch", kernel, f"a grid has 1 to 3 axes, but this one is {sizes}")
    for size, (axis, limit) in zip(sizes, GRID_LIMITS.items(), strict=False):
        if not 0 <= size <= limit:
            detail = f"the grid is {sizes}, but a GPU takes 0 to {limit:,} programs on axis {axis}"
            raise KernelFault("launch", kernel, detail)
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def _programs(sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    axes = [range(size)[-1:] if STATE.far_end else range(size) for size in sizes]
    x, y, z = (axis[::-1] if STATE.reverse else axis for axis in axes)
    return ((i, j, k) for k, j in itertools.product(z, y) for i in x)
