# Support file: `opwright update` replaces it, unless you have edited it.
"""Gives `torch.ops` operators two features of built-ins like `torch.sin`, which C++ cannot add.

The operator can be pickled. And a `float` argument rejects a tensor that needs a derivative:
PyTorch would convert the tensor to a number before our C++ runs, and so drop the derivative.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.forward_ad import unpack_dual


def improve(values: Iterable[object]) -> None:
    """Add both features to each operator in `values`, by modifying its `torch.ops` object."""
    for value in values:
        packet: Any = value.overloadpacket if isinstance(value, OpOverload) else value
        if not isinstance(packet, OpOverloadPacket):
            continue
        overloads = [getattr(packet, name) for name in packet.overloads()]
        # A packet (`torch.ops.ns.name`) may call any of its overloads, so it checks only the
        # arguments that are floats in all of them.
        shared = set.intersection(*map(_floats, overloads))
        op: Any
        for op in (packet, *overloads):
            floats = shared if op is packet else _floats(op)
            op.__class__ = _Packet if op is packet else _Overload
            op.float_arguments = sorted(floats)


def _floats(op: OpOverload) -> set[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return {(i, a.name) for i, a in arguments if str(a.type) in ("float", "Optional[float]")}


def _find(name: str) -> Any:
    namespace, operator, *overload = name.split(".")
    packet = getattr(getattr(torch.ops, namespace), operator)
    return getattr(packet, overload[0]) if overload else packet


def _subclass(base: Any) -> type:
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        for i, name in op.float_arguments:
            value = args[i] if i < len(args) else kwargs.get(name)
            if isinstance(value, torch.Tensor) and (
                (value.requires_grad and torch.is_grad_enabled())
                or unpack_dual(value).tangent is not None
            ):
                raise TypeError(
                    f"{op}: expected {name} to have type float, but got a Tensor that needs a "
                    "derivative, and a float has none. Detach it if you want none."
                )
        return base.__call__(op, *args, **kwargs)

    def reduce(op: Any) -> tuple[Any, ...]:
        return _find, (str(op),)  # unpickling imports this package, which loads the library

    return type(base.__name__, (base,), {"__call__": call, "__reduce__": reduce})


_Overload, _Packet = _subclass(OpOverload), _subclass(OpOverloadPacket)
