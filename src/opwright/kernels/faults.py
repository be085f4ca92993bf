"""Makes a kernel's output wrong on purpose, to learn whether a test would notice."""

import contextlib
from typing import Any

import torch

from opwright import internals
from opwright.internals import overload, pytree
from opwright.kernels.watch import Run

_NUMBERS = ("float", "int", "SymInt", "bool", "number", "str")


def outputs(operator: str) -> list[str]:
    """The names of what an operator returns, and of the arguments that it writes to."""
    schema = internals.schema(overload(operator))
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return [*_results(schema), *written]


def numbers(operator: str) -> list[str]:
    """The names of an operator's arguments that are single numbers, flags or strings."""
    arguments = internals.schema(overload(operator)).arguments
    return [
        a.name
        for a in arguments
        if str(a.real_type).removeprefix("Optional[").rstrip("]") in _NUMBERS
    ]


def spoil(run: Run, output: str) -> None:
    """Change every element of one output: a zero to one, and anything else to zero."""
    schema = internals.schema(overload(run.kernel.name))
    index = _results(schema).get(output)
    if index is None:
        _spoiled(run.arguments[output])
    elif len(schema.returns) == 1:
        run.result = _spoiled(run.result)
    else:
        run.result = tuple(_spoiled(r) if i == index else r for i, r in enumerate(run.result))


def _results(schema: Any) -> dict[str, int]:
    """The position of each result, but for one that is a written argument again, as `out` is."""
    return {
        result.name or ("result" if len(schema.returns) == 1 else f"result[{i}]"): i
        for i, result in enumerate(schema.returns)
        if not (result.alias_info and result.alias_info.is_write)
    }


def _spoiled(output: Any) -> Any:
    def change(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            data = value.data  # so that the version counter does not give the change away
            # An error here would fail the test, and so pass for a test that noticed.
            with contextlib.suppress(RuntimeError):
                data.copy_(data == 0)
        elif isinstance(value, bool | int | float):
            return type(value)(value == 0)
        return value

    return pytree.tree_map(change, output)
