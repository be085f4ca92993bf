# Support file: `opwright update` replaces it, unless you have edited it.
"""Two things that `torch.sin` has and an object under `torch.ops` lacks, and C++ cannot give it.

It can be pickled. And it does not take a tensor that needs a derivative in the place of a `float`:
PyTorch would pass on its value before any C++ of ours runs, and so drop the derivative.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd.forward_ad import unpack_dual


def improve(values: Iterable[object]) -> None:
    """Do so for each operator among `values`. They stay the very objects under `torch.ops`."""
    for value in values:
        packet: Any = value.overloadpacket if isinstance(value, OpOverload) else value
        if not isinstance(packet, OpOverloadPacket):
            continue
        overloads = [getattr(packet, name) for name in packet.overloads()]
        # A call of the packet may mean any overload, so it checks what is a float in all of them.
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
        return _find, (str(op),)  # loading imports this package, which loads the library

    return type(base.__name__, (base,), {"__call__": call, "__reduce__": reduce})


_Overload, _Packet = _subclass(OpOverload), _subclass(OpOverloadPacket)
