"""Turn the caller's samples into calls, or say what is wrong with them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Slot
from opwright.auditing.inputs.roles import with_roles
from opwright.auditing.state import seed_everything
from opwright.auditing.target import STATE, Target
from opwright.auditing.verdicts import brief
from opwright.internals import pytree

MAX_ELEMENTS = 2**20
"""The most that the tensors of one input may hold together."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Maker:
    """The caller's function that makes a sample for given sizes."""

    function: Callable[..., Any]
    sizes: dict[str, int]
    target: Target
    seed: int
    origin: str

    def __call__(self, sizes: Mapping[str, int]) -> Call:
        """Return the sample, or raise ValueError if the function declines these sizes."""
        sizes = {**self.sizes, **sizes}
        origin = f"{self.origin} with " + ", ".join(f"{k}={v}" for k, v in sizes.items())
        seed_everything(self.seed)
        try:
            sample = self.function(**sizes)
        except Exception as error:
            raise ValueError(f"making {origin} raises {brief(error, 500)}") from error
        if sample is None:
            raise ValueError(f"making {origin} returns None")
        return _bind(self.target, sample, origin)


def bind_all(target: Target, samples: Any, seed: int) -> list[tuple[Call, Maker | None]]:
    if callable(samples):
        samples = [samples]
    if isinstance(samples, Tensor | Mapping | str) or not isinstance(samples, Iterable):
        raise TypeError(
            f"samples must be a list of argument tuples, such as [(x,)], "
            f"but got a {type(samples).__name__}"
        )
    bound: list[tuple[Call, Maker | None]] = []
    for number, sample in enumerate(samples):
        origin = f"sample {number}"
        if callable(sample):
            maker = Maker(sample, _size_parameters(sample, origin), target, seed, origin)
            bound.append((maker({}), maker))
        else:
            bound.append((_bind(target, sample, origin), None))
    if not bound:
        raise ValueError("samples is empty: audit needs at least one argument tuple, as in [(x,)]")
    return bound


def _size_parameters(function: Callable[..., Any], origin: str) -> dict[str, int]:
    parameters = inspect.signature(function).parameters.values()
    if missing := [p.name for p in parameters if p.default is p.empty]:
        raise TypeError(
            f"{origin} is a function, so each of its parameters needs a default, as in "
            f"`def sample(rows=5, width=8)`, but {missing[0]} has none"
        )
    return {p.name: p.default for p in parameters if type(p.default) is int}


def _bind(target: Target, sample: Any, origin: str) -> Call:
    args, kwargs = pytree.tree_map_only(
        torch.Size, tuple, _split(target, sample, origin), lambda v: isinstance(v, torch.Size)
    )
    return _flatten(target, args, kwargs, origin)


def by_name(target: Target, call: Call) -> dict[str, Any]:
    """Return the arguments that the call gives, in their order."""
    args, kwargs = call.arguments()
    kwargs.pop(STATE, None)
    names = (slot.name for slot in _describe(target, (args, kwargs), call.origin))
    return dict(zip(names, (*args, *kwargs.values()), strict=True))


def with_arguments(target: Target, call: Call, new: dict[str, Any]) -> Call:
    """Return the call with whole arguments replaced, or added if it left them to their defaults."""
    given, positional = by_name(target, call) | new, len(call.arguments()[0])
    if target.is_autograd_function and target.signature and given.keys() - by_name(target, call):
        bound = target.signature.bind(**given)  # `apply` takes no keywords.
        bound.apply_defaults()
        given, positional = bound.arguments, len(bound.arguments)
    items = list(given.items())
    args = tuple(value for _, value in items[:positional])
    result = _flatten(target, args, dict(items[positional:]), call.origin)
    known = {slot.name: slot for slot in call.slots}
    slots = tuple(known.get(slot.name, slot) for slot in result.slots)
    return replace(result, slots=slots, changes=call.changes, guess=call.guess)


def _flatten(target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], origin: str) -> Call:
    values, slots = [], []
    arguments = _describe(target, (args, kwargs), origin)
    for slot, value in zip(arguments, (*args, *kwargs.values()), strict=True):
        for position, leaf in enumerate(pytree.tree_leaves(value)):
            listed = isinstance(value, list | tuple | Mapping)
            name = f"{slot.name}[{position}]" if listed else slot.name
            slots.append(Slot(name, slot.type or type(leaf).__name__, slot.written, slot.aliased))
            values.append(leaf)
    if target.module is not None:
        kwargs[STATE] = state = target.state()
        slots += [Slot(name, no_grad=not t.requires_grad, state=True) for name, t in state.items()]
        values += state.values()

    values = [_plain(v, f"{slot.name} in {origin}") for slot, v in zip(slots, values, strict=True)]
    call = Call(tuple(values), tuple(slots), pytree.tree_structure((args, kwargs)), origin)
    if (count := sum(max(t.numel(), _span(t) // 4) for t in call.tensors.values())) > MAX_ELEMENTS:
        raise ValueError(
            f"{origin} is too large: its tensors hold or span {count:,} elements, and the limit is "
            f"{MAX_ELEMENTS:,}. Give a small sample, from which the audit derives the large ones"
        )
    return with_roles(call.swap({i: _trimmed(t) for i, t in call.tensors.items()}).copy())


def _describe(target: Target, arguments: Arguments, origin: str) -> list[Slot]:
    return (_by_schema if target.op else _by_signature)(target, arguments, origin)


def _by_schema(target: Target, arguments: Arguments, origin: str) -> list[Slot]:
    (args, kwargs), schema = arguments, target.schema
    positional = [a for a in schema.arguments if not a.kwarg_only]
    declared = {a.name: a for a in schema.arguments}
    given = [a.name for a in positional[: len(args)]] + list(kwargs)

    problems = [f"unknown keyword {name!r}" for name in kwargs if name not in declared]
    if len(args) > len(positional):
        problems.append(f"{len(args)} positional arguments, but it takes {len(positional)}")
    for name, argument in declared.items():
        if given.count(name) > 1:
            problems.append(f"{name!r} is given twice")
        elif name not in given and not argument.has_default_value():
            problems.append(f"{name!r} is missing")
    if problems:
        raise ValueError(f"{origin} does not fit the schema {schema}: {'; '.join(problems)}")
    return [
        Slot(a.name, str(a.real_type), bool(a.alias_info and a.is_write), bool(a.alias_info))
        for a in map(declared.__getitem__, given)
    ]


def _by_signature(target: Target, arguments: Arguments, origin: str) -> list[Slot]:
    args, kwargs = arguments
    names = []
    if target.signature is not None:
        try:
            target.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"{origin} does not fit {target.name}: {error}") from error
        parameters = target.signature.parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"arg{position}" for position in range(len(names), len(args))]
    return [Slot(name, type="") for name in (*names[: len(args)], *kwargs)]


def _split(target: Target, sample: Any, origin: str) -> Arguments:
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
        takes_list = target.op and any("List" in str(a.type) for a in target.schema.arguments[:1])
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


def _span(t: Tensor) -> int:
    """The number of elements in memory from the tensor's first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return last + 1 if t.numel() else 0


def _trimmed(t: Tensor) -> Tensor:
    """Cut a small view loose from a large storage, which every copy of the call would clone."""
    if t.untyped_storage().nbytes() <= 4 * MAX_ELEMENTS * t.itemsize:
        return t
    return t.as_strided([_span(t)], [1]).clone().as_strided(t.shape, t.stride())
