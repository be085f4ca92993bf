"""What is audited: an operator, or a function, an `autograd.Function` or a module."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opwright import internals
from opwright.internals import OpOverload, OpOverloadPacket

STATE = "module_state"
"""The keyword under which a call holds a module's parameters and buffers."""


@dataclass(frozen=True)
class Target:
    name: str
    function: Callable[..., Any]
    op: OpOverload | None = None
    """The operator, if it is one. Only an operator has a schema, tags and a fake kernel."""
    signature: inspect.Signature | None = None
    module: nn.Module | None = None

    @property
    def schema(self) -> Any:
        return None if self.op is None else internals.schema(self.op)

    @property
    def builtin(self) -> bool:
        return self.op is not None and self.op.namespace in ("aten", "prims")

    @property
    def composite(self) -> bool:
        """Such an operator is replaced by those that it calls, so their schemas and tags apply."""
        return self.has_kernel("CompositeImplicitAutograd")

    @property
    def is_autograd_function(self) -> bool:
        return _is_autograd_function(getattr(self.function, "__self__", None))

    @property
    def has_autograd_kernel(self) -> bool:
        return self.has_kernel("Autograd", "AutogradCPU", "AutogradCUDA")

    @property
    def tagged_random(self) -> bool:
        return self.op is not None and torch.Tag.nondeterministic_seeded in self.op.tags

    def has_kernel(self, *keys: str) -> bool:
        return self.op is not None and internals.has_kernel(self.op.name(), *keys)

    def state(self) -> dict[str, Tensor]:
        return {} if self.module is None else _state_of(self.module)

    def adapt(self, reference: Callable[..., Any]) -> Callable[..., Any]:
        """Return the reference as a function of the same arguments as `function`."""
        if _is_autograd_function(reference):
            reference = reference.apply  # type: ignore[attr-defined]
        if self.module is None:
            return reference
        # It may read the module's own tensors, or be a module that has copies of them.
        both, ours = _Both(self.module, reference), self.state()
        names = {f"module.{name}": name for name in ours}
        known = {id(t) for t in ours.values()}
        for name, t in _state_of(both).items():
            twins = [k for k, own in ours.items() if _is_copy(t, own)]
            same_name = name.removeprefix("reference.")
            if id(t) not in known and (same_name in twins or len(twins) == 1):
                names[name] = same_name if same_name in twins else twins[0]

        def function(*args: Any, **kwargs: Any) -> Any:
            state = kwargs.pop(STATE)
            buffers = {name: t.clone() for name, t in both.named_buffers() if name not in names}
            tensors = buffers | {name: state[own] for name, own in names.items()}
            return torch.func.functional_call(both, tensors, args, kwargs)

        return function


class _Both(nn.Module):
    def __init__(self, module: nn.Module, reference: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.reference = module, reference

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference(*args, **kwargs)


def resolve(op: Any) -> Target:
    if isinstance(op, torch.library.CustomOpDef):
        op = internals.overload_of(op)
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) > 1 and set(overloads) != {"default", "out"}:
            choices = ", ".join(f".{name}" for name in overloads)
            raise TypeError(f"torch.ops.{op} has several overloads: add one of {choices}")
        op = getattr(op, "default" if "default" in overloads else overloads[0])
    if isinstance(op, OpOverload):
        return Target(op.name(), op, op)
    if isinstance(op, nn.Module):
        return _of_module(op)
    if _is_autograd_function(getattr(op, "__self__", None)):
        op = op.__self__
    if _is_autograd_function(op):
        takes_ctx = op.setup_context is torch.autograd.Function.setup_context
        forward = partial(op.forward, None) if takes_ctx else op.forward
        return Target(op.__name__, op.apply, signature=_signature(forward))
    if type(op).__module__.startswith("triton."):
        raise TypeError(
            "audit got a Triton kernel, which has no grid and allocates no output. Pass the "
            "function that launches it"
        )
    if isinstance(op, type) or not callable(op):
        raise TypeError(
            "audit needs an operator, a function, an autograd.Function or a module, but got "
            + (f"the class {op.__name__}: pass an instance" if isinstance(op, type) else repr(op))
        )
    return Target(_name(op), op, signature=_signature(op))


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _of_module(module: nn.Module) -> Target:
    def function(*args: Any, **kwargs: Any) -> Any:
        state: Mapping[str, Tensor] = kwargs.pop(STATE)
        return torch.func.functional_call(module, dict(state), args, kwargs)

    return Target(type(module).__name__, function, None, _signature(module.forward), module)


def _state_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _is_copy(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and a.equal(b)


def _is_autograd_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):  # A pybind11 binding has none.
        return None
