"""Turn what the caller gave into an overload and calls, or say what is wrong with it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree

from opwright.auditing.calls import Call, Slot


def resolve(op: Any) -> OpOverload:
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if isinstance(op, OpOverload):
        return op
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) == 1 or set(overloads) == {"default", "out"}:
            return getattr(op, "default" if "default" in overloads else overloads[0])
        raise TypeError(
            f"torch.ops.{op} has several overloads: add one of "
            + ", ".join(f".{name}" for name in overloads)
        )
    what = f"the plain function {op.__name__}" if hasattr(op, "__code__") else repr(op)
    raise TypeError(
        "audit needs an operator (a custom_op, a triton_op, or an overload such as "
        f"torch.ops.aten.sin.default), but got {what}. If it wraps an operator, pass "
        "torch.ops.<namespace>.<name>.default"
    )


def bind_all(op: OpOverload, samples: Any) -> list[Call]:
    if isinstance(samples, Tensor | Mapping | str) or not isinstance(samples, Iterable):
        raise TypeError(
            f"samples must be a list of argument tuples, such as [(x,)], "
            f"but got a {type(samples).__name__}"
        )
    calls = [_bind(op, sample, f"sample {number}") for number, sample in enumerate(samples)]
    if not calls:
        raise ValueError("samples is empty: audit needs at least one argument tuple, as in [(x,)]")
    return calls


def _bind(op: OpOverload, sample: Any, origin: str) -> Call:
    schema = op._schema
    args, kwargs = _split(op, sample, origin)
    positional = [a for a in schema.arguments if not a.kwarg_only]
    by_name = {a.name: a for a in schema.arguments}
    given = [a.name for a in positional[: len(args)]] + list(kwargs)

    problems = [f"unknown keyword {name!r}" for name in kwargs if name not in by_name]
    if len(args) > len(positional):
        problems.append(f"{len(args)} positional arguments, but it takes {len(positional)}")
    for name, argument in by_name.items():
        if given.count(name) > 1:
            problems.append(f"{name!r} is given twice")
        elif name not in given and not argument.has_default_value():
            problems.append(f"{name!r} is missing")
    if problems:
        raise ValueError(f"{origin} does not fit the schema {schema}: {'; '.join(problems)}")

    args, kwargs = pytree.tree_map_only(
        torch.Size, tuple, (args, kwargs), is_leaf=lambda value: isinstance(value, torch.Size)
    )
    values, slots = [], []
    for name, value in zip(given, (*args, *kwargs.values()), strict=True):
        alias = by_name[name].alias_info
        kind = str(by_name[name].real_type)
        for position, leaf in enumerate(pytree.tree_leaves(value)):
            label = f"{name}[{position}]" if isinstance(value, list | tuple) else name
            slots.append(Slot(label, kind, bool(alias and alias.is_write), alias is not None))
            values.append(_plain(leaf, f"{label} in {origin}"))
    return Call(tuple(values), tuple(slots), pytree.tree_structure((args, kwargs)), origin).copy()


def _split(op: OpOverload, sample: Any, origin: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Read `(a, b)`, `(a, b, {"name": c})`, `((a, b), {"name": c})` or `{"name": c}`."""
    if isinstance(sample, Mapping):
        return (), dict(sample)
    if not isinstance(sample, tuple | list):
        raise TypeError(
            f"{origin} is a {type(sample).__name__}, not a tuple of arguments: "
            "for one argument write [(x,)]"
        )
    if not sample or not isinstance(sample[-1], Mapping):
        return tuple(sample), {}
    *args, kwargs = sample
    if len(args) == 1 and isinstance(args[0], tuple):
        takes_list = any("List" in str(a.type) for a in op._schema.arguments[:1])
        if not takes_list or not args[0] or isinstance(args[0][0], list | tuple):
            args = list(args[0])
    return tuple(args), dict(kwargs)


def _plain(value: Any, where: str) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    odd = value.is_meta or value.is_nested or value.is_quantized or value.layout != torch.strided
    if odd or type(value) is not Tensor:
        raise ValueError(
            f"{where} is not a plain dense tensor with data: audit cannot use meta, fake, sparse, "
            "nested or quantized tensors, or tensor subclasses"
        )
    return value.resolve_conj().resolve_neg()
