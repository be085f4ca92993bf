"""Runs the programs of one launch, one after another."""

import dataclasses
import itertools
import operator
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl  # noqa: F401  (see `body`)
from triton.language import core  # noqa: F401
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from opwright import events
from opwright.emulator.faults import KernelFault
from opwright.emulator.news import Effort, Reached
from opwright.emulator.state import STATE, CutShort
from opwright.emulator.triton import arguments, builder, language, shortcuts
from opwright.emulator.triton.bounds import Bounds

GRID_LIMITS = {"x": 2**31 - 1, "y": 65_535, "z": 65_535}

_lock = threading.RLock()  # the interpreter keeps the running program's state in globals


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    kernel = language.as_jit(kernel)
    given = arguments.bind(kernel, args, kwargs)
    sizes = _sizes(kernel.__name__, grid(given) if callable(grid) else grid)
    # As on a GPU, `device_assert` and the checks for overflow run only in debug mode.
    debug = bool(kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    options = dataclasses.replace(interpreter_builder.options, debug=debug, sanitize_overflow=debug)
    bounds, programs, is_cut = Bounds(kernel.__name__), 0, False

    def body() -> None:
        nonlocal programs, is_cut
        with ExitStack() as stack:
            language.install(stack)
            shortcuts.install(stack)
            builder.install(stack, bounds)
            stack.enter_context(mock.patch.object(interpreter_builder, "options", options))
            values = [arguments.convert(p, given[p.name]) for p in kernel.params]
            interpreter_builder.set_grid_dim(*sizes)
            for program in _programs(sizes):
                programs += 1
                interpreter_builder.set_grid_idx(*program)
                try:
                    kernel(*values)
                except CutShort:
                    is_cut = True
                    break

    # Triton takes `body` for a kernel of one program. While that runs, it makes the functions of
    # `tl` and `core` compute, because it finds those two modules among the globals of this file.
    carrier = InterpretedFunction(kernel.fn)
    carrier.rewrite = lambda: body
    with _lock, np.errstate(all="ignore"):  # a GPU does not warn about NaN either
        try:
            return InterpretedFunction.run(carrier, grid=(1,), warmup=False)
        except InterpreterError as wrapped:
            error = wrapped.__cause__ or wrapped
        finally:
            events.send(Effort("Triton", 1, bounds.accesses, programs))
            if STATE.far_end:
                events.send(Reached(tuple(bounds.reached.values()), is_cut))
    raise error


def _sizes(kernel: str, grid: Any) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, grid))
    if not 1 <= len(sizes) <= 3:
        raise KernelFault("launch", kernel, f"a grid has 1 to 3 axes, but this one is {sizes}")
    for size, (axis, limit) in zip(sizes, GRID_LIMITS.items(), strict=False):
        if not 0 <= size <= limit:
            detail = f"the grid is {sizes}, but a GPU takes 0 to {limit:,} programs on axis {axis}"
            raise KernelFault("launch", kernel, detail)
    return (*sizes, 1, 1)[:3]


def _programs(sizes: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
    axes = [range(size)[-1:] if STATE.far_end else range(size) for size in sizes]
    x, y, z = (axis[::-1] if STATE.reverse else axis for axis in axes)
    return ((i, j, k) for k, j in itertools.product(z, y) for i in x)
