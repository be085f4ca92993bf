"""A sound operator of each kind, as the rules that a fault can be planted in."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Args = tuple[Any, ...]
"""A kind's tensors, followed by a float `scale` and a flag `negate`."""
Tensors = tuple[Tensor, ...]
SCALARS = {"scale": 0.5, "negate": False}


@dataclass(frozen=True)
class Kind:
    tensors: str
    """As a schema lists them."""
    formula: Callable[..., Any]
    """Of the signed scale, and the tensors."""
    tangent: Callable[..., Any] | None
    """For a scale of 1, of the tensors and the tangents of the floating-point ones."""
    sample: Callable[[], Args]
    outputs: int = 1

    @property
    def in_place(self) -> bool:
        return "!" in self.tensors

    @property
    def schema(self) -> str:
        returns = "" if self.in_place else ", ".join(["Tensor"] * self.outputs)
        return f"({self.tensors}, float scale=0.5, bool negate=False) -> ({returns})"

    def named(self, function: Callable[[Args], Any], defaults: bool = True) -> Callable[..., Any]:
        """Give a function of `Args` the signature that the schema has."""
        names = [tensor.split()[1].partition("=")[0] for tensor in self.tensors.split(", ")]
        values = {"bias": None, **SCALARS} if defaults else {}
        blank = inspect.Parameter.empty
        signature = inspect.Signature(
            [
                inspect.Parameter(
                    name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=values.get(name, blank)
                )
                for name in (*names, *SCALARS)
            ]
        )

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return function(bound.args)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    def compute(self, args: Args) -> Tensors:
        """Return the results. For an update in place, that is the new value."""
        *tensors, scale, negate = args
        with torch.autocast("cpu", enabled=False):
            result = self.formula(-scale if negate else scale, *tensors)
        return result if isinstance(result, tuple) else (result,)

    def returned(self, results: tuple[Any, ...]) -> Any:
        return results if self.outputs > 1 else results[0]


def _normal(*shapes: tuple[int, ...]) -> Callable[[], Args]:
    return lambda: tuple(map(torch.randn, shapes))


def _optional_tangent(x: Tensor, bias: Tensor | None, dx: Tensor, *dbias: Tensor) -> Tensor:
    return x.cos() * dx if bias is None else (x + bias).cos() * (dx + dbias[0])


KINDS = {
    "elementwise": Kind(
        "Tensor x, Tensor y",
        lambda s, x, y: s * x.sin() * y,
        lambda x, y, dx, dy: x.cos() * dx * y + x.sin() * dy,
        _normal((4, 8), (4, 8)),
    ),
    "broadcast": Kind(
        "Tensor x, Tensor weight",
        lambda s, x, w: s * x * w,
        lambda x, w, dx, dw: dx * w + x * dw,
        _normal((4, 8), (8,)),
    ),
    "reduction": Kind(
        "Tensor x",
        lambda s, x: s * x.square().sum(1),
        lambda x, dx: 2 * (x * dx).sum(1),
        _normal((4, 8)),
    ),
    "product": Kind(
        "Tensor x, Tensor weight",
        lambda s, x, w: s * x @ w,
        lambda x, w, dx, dw: dx @ w + x @ dw,
        _normal((4, 8), (8, 3)),
    ),
    "index": Kind(
        "Tensor x, Tensor index",
        lambda s, x, index: s * x.index_select(0, index).sin(),
        lambda x, index, dx: (x.cos() * dx).index_select(0, index),
        lambda: (torch.randn(4, 8), torch.tensor([3, 0, 2, 1, 3])),
    ),
    "several outputs": Kind(
        "Tensor x",
        lambda s, x: (s * x.sin(), s * x.square().sum(1)),
        lambda x, dx: (x.cos() * dx, 2 * (x * dx).sum(1)),
        _normal((4, 8)),
        outputs=2,
    ),
    "optional": Kind(
        "Tensor x, Tensor? bias=None",
        lambda s, x, bias: s * (x if bias is None else x + bias).sin(),
        _optional_tangent,
        _normal((4, 8), (8,)),
    ),
    "list": Kind(
        "Tensor[] xs",
        lambda s, xs: s * torch.cat(xs).sin(),
        lambda xs, *dxs: torch.cat(xs).cos() * torch.cat(dxs),
        lambda: ([torch.randn(4, 8), torch.randn(3, 8)],),
    ),
    "in place": Kind(
        "Tensor(a!) x, Tensor grad",
        lambda s, x, grad: x - 2e-3 * s * (grad + 0.02 * x),
        None,
        _normal((4, 8), (4, 8)),
    ),
}


@dataclass(frozen=True)
class Rules:
    kernel: Callable[[Args], Tensors]
    fake: Callable[[Args], Tensors] | None
    backward: Callable[[Args, Tensors], list[Any]] | None
    """From the outputs' gradients, those of the floating-point tensors."""
    jvp: Callable[[Args, Tensors], Tensors]
    vmap: Callable[[Callable[[Args], Tensors], int, Args, Args], Tensors]
    """From the operator, the batch's size, the batch dimensions and the arguments."""
    fake_has_defaults: bool = True
    saves_for_backward: bool = True
    tells_autograd: bool = True


def floats(args: Args) -> list[Tensor]:
    return [t for t in pytree.tree_leaves(args) if is_float(t)]


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def with_floats(args: Args, tensors: Any) -> Args:
    remaining = iter(tensors)
    return pytree.tree_map(lambda t: next(remaining) if is_float(t) else t, args)


def sound(kind: Kind) -> Rules:
    def kernel(args: Args) -> Tensors:
        return tuple(t.contiguous() for t in kind.compute(args))

    def backward(args: Args, grads: Tensors) -> list[Any]:
        pull = torch.func.vjp(lambda *ts: kind.compute(with_floats(args, ts)), *floats(args))[1]
        return list(pull(grads))

    def jvp(args: Args, tangents: Tensors) -> Tensors:
        assert kind.tangent is not None
        *tensors, scale, negate = args
        found = pytree.tree_leaves(kind.tangent(*tensors, *tangents))
        return tuple((-scale if negate else scale) * t for t in found)

    def vmap(op: Callable[[Args], Tensors], size: int, dims: Args, args: Args) -> Tensors:
        def member(i: int) -> Args:
            leaves, spec = pytree.tree_flatten(args)
            pairs = zip(leaves, pytree.tree_leaves(dims), strict=True)
            return pytree.tree_unflatten(
                [t if d is None else t.select(d, i) for t, d in pairs], spec
            )

        return tuple(map(torch.stack, zip(*(op(member(i)) for i in range(size)), strict=True)))

    return Rules(kernel, kernel, backward, jvp, vmap)
