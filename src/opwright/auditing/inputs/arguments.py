"""A sample with each flag's other value, an optional argument left out, and other float scalars."""

import inspect
import math
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from opwright.auditing.calls import Call, Change, show
from opwright.auditing.inputs.binding import by_name, with_arguments
from opwright.auditing.target import Target

_NO_DEFAULT = inspect.Parameter.empty
# Such a flag is the caller's promise about the other arguments, or lets a function overwrite them.
_A_PROMISE = re.compile(
    r"assume|sorted|unique|coalesced|unsafe|check|validate|contiguous|aligned|in_?place", re.I
)
_ABOUT_GRADIENTS = re.compile(r"train|infer|grad|save|detach|stop|hard|straight", re.I)


class Parameter(NamedTuple):
    name: str
    type: str
    """As the schema or the annotation spells it, or "" if nothing does."""
    default: Any

    def holds(self, kind: str) -> bool:
        """Whether its type is that one, or that one or None."""
        words = set(re.findall(r"\w+", self.type)) - {"typing", "Optional", "None", "class"}
        return words == {kind}

    @property
    def may_be_none(self) -> bool:
        return self.default is None or bool(re.match(r"(typing\.)?Optional|.*\| None$", self.type))


class Other(NamedTuple):
    call: Call
    base: Call
    names: str
    change: str
    """The names with their new values."""
    is_default: bool
    """Whether the operator itself declares this value, which must then be valid."""
    is_flag: bool

    @property
    def sets_gradients(self) -> bool:
        return self.is_flag and bool(_ABOUT_GRADIENTS.search(self.names))


def parameters(target: Target, call: Call) -> list[Parameter]:
    if target.op:
        return [
            Parameter(
                a.name, str(a.type), a.default_value if a.has_default_value() else _NO_DEFAULT
            )
            for a in target.schema.arguments
        ]
    found = {name: Parameter(name, "", _NO_DEFAULT) for name in by_name(target, call)}
    for p in target.signature.parameters.values() if target.signature else ():
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            found[p.name] = Parameter(
                p.name, str(p.annotation) * (p.annotation is not p.empty), p.default
            )
    return list(found.values())


def others(target: Target, base: Call) -> Iterator[Other]:
    given, declared = by_name(target, base), parameters(target, base)
    values = {p.name: given.get(p.name, p.default) for p in declared}
    written = {base.slots[i].argument for i in base.written}

    def other(new: dict[str, Any], is_default: bool = False) -> Other:
        note = "with " + ", ".join(f"{name}={show(value)}" for name, value in new.items())
        call = with_arguments(target, base, new).swap({}, note, Change.VALUES, Change.ARGUMENT)
        is_flag = all(type(value) is bool for value in new.values())
        return Other(call, base, ", ".join(new), note, is_default, is_flag)

    def keeps_order(new: dict[str, Any]) -> bool:
        """A lower bound must stay below an upper one."""
        moved = values | new
        pairs = combinations((p.name for p in declared if _is_scalar(p, moved[p.name])), 2)
        known = ((a, b) for a, b in pairs if None not in (values[a], values[b]))
        return all((values[a] - values[b]) * (moved[a] - moved[b]) >= 0 for a, b in known)

    floats: dict[str, Any] = {}
    for p in declared:
        value = values[p.name]
        if _A_PROMISE.search(p.name) or (p.name in written and not target.op):
            continue
        if type(value) is bool or (value is None and p.holds("bool")):
            yield other({p.name: not value}, p.default is (not value))
        elif value is None and p.holds("float"):
            yield other({p.name: 0.4})
        elif _is_scalar(p, value):
            floats[p.name] = _moved(value)
        elif type(value) in (tuple, list) and value and all(_is_scalar(p, v) for v in value):
            floats[p.name] = type(value)(map(_moved, value))
        if value is not None and p.may_be_none:
            yield other({p.name: None}, is_default=True)
        is_plain = type(p.default) in (int, float, str, list, tuple) and type(value) is type(
            p.default
        )
        if is_plain and value != p.default and keeps_order({p.name: p.default}):
            yield other({p.name: p.default}, is_default=True)

    # Each alone, and all together, since a product of two small ones hides an error in either.
    changes = [{name: value} for name, value in floats.items()] + [floats] * (len(floats) > 1)
    yield from map(other, filter(keeps_order, changes))


def never_tried(target: Target, samples: list[Call]) -> list[str]:
    """Name the optional tensors that no sample has, and the promises that all samples share."""
    given, names = [by_name(target, sample) for sample in samples], []
    for p in parameters(target, samples[0]):
        values = [arguments.get(p.name, p.default) for arguments in given]
        if ("Tensor" in p.type or not p.type) and all(value is None for value in values):
            names.append(f"a value for {p.name}")
        elif _A_PROMISE.search(p.name) and all(type(v) is bool and v is values[0] for v in values):
            names.append(f"{p.name}={not values[0]}")
    return names


def _is_scalar(p: Parameter, value: Any) -> bool:
    is_float = type(value) is float or (
        type(value) is int and (p.holds("float") or p.holds("number"))
    )
    return is_float and math.isfinite(value)


def _moved(value: float) -> float:
    """Return a value that is large enough to matter. It keeps its sign and its side of 1, as a
    probability must, and a whole number above 1 stays whole, as an exponent may have to."""
    size = abs(value)
    if type(value) is int or (size > 1 and size == int(size)):
        return type(value)(math.copysign(size + 1 if size < 4 else size * 3 // 4, value))
    return round(math.copysign(0.45 + 0.35 * size if size <= 1 else 0.3 + 0.7 * size, value), 4)
