"""The faults that are planted. Each one changes a set of rules, whatever their kind."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks.mutants.kinds import KINDS, SCALARS, Args, Rules, Tensors, floats, with_floats

_FUNCTIONAL = KINDS.keys() - {"in place"}
_REGISTERED = ("operator",)
_TWO_FLOATS = {"elementwise", "broadcast", "product", "optional", "list"}


@dataclass(frozen=True)
class Fault:
    plant: Callable[[Rules], Rules]
    kinds: set[str]
    """Those that have the part which it breaks."""
    forms: tuple[str, ...] = ("operator", "function", "module")


def around(rule: str, wrapper: Callable[..., Any], kinds: set[str] | None = None) -> Fault:
    """Replace a rule by `wrapper(rule, *its arguments)`."""

    def plant(rules: Rules) -> Rules:
        sound = getattr(rules, rule)
        return replace(rules, **{rule: lambda *args: wrapper(sound, *args)})  # type: ignore[arg-type]

    usual = set(KINDS) if rule == "kernel" else _FUNCTIONAL
    fault = Fault(plant, kinds or usual)
    return replace(fault, forms=_REGISTERED) if rule == "fake" else fault


def reads(change: Callable[[Tensor], Tensor]) -> Fault:
    """The kernel sees its first tensor in this way."""

    def kernel(sound: Any, args: Args) -> Tensors:
        first, *rest = floats(args)
        return sound(with_floats(args, [change(first), *rest]))

    return around("kernel", kernel)


def gives(
    rule: str, change: Callable[[Tensor], Any], when: Callable[[Args], object] = bool
) -> Fault:
    """The rule's last result is changed in this way, for some arguments."""

    def wrapper(sound: Any, args: Args, *more: Any) -> Any:
        *others, last = results = sound(args, *more)
        return type(results)([*others, change(last) if when(args) else last])

    return around(rule, wrapper)


def ignores(rule: str, name: str) -> Fault:
    def wrapper(sound: Any, args: Args, *more: Any) -> Any:
        scalars = dict(zip(SCALARS, args[-2:], strict=True)) | {name: SCALARS[name]}
        return sound((*args[:-2], *scalars.values()), *more)

    return around(rule, wrapper)


def _as_if_contiguous(t: Tensor) -> Tensor:
    room = t.untyped_storage().nbytes() // t.itemsize - t.storage_offset()
    return t.as_strided(t.shape, t.new_empty(t.shape).stride()) if room >= t.numel() else t


def _without_tail(t: Tensor) -> Tensor:
    return torch.cat([t[: len(t) // 4 * 4], 0 * t[len(t) // 4 * 4 :]])


def _unwritten_tail(t: Tensor) -> Tensor:
    return torch.cat([t[:32], torch.empty_like(t[32:])])


def _overwrites_an_input(sound: Any, args: Args) -> Tensors:
    results = sound(args)
    if floats(args)[-1].is_contiguous():
        floats(args)[-1].data.mul_(2)
    return results


def _reuses_its_output(rules: Rules) -> Rules:
    buffers: dict[Any, Tensor] = {}

    def reuse(t: Tensor) -> Tensor:
        return buffers.setdefault((t.shape, t.dtype), t).data.copy_(t.detach())

    return gives("kernel", reuse).plant(rules)


def _keeps_a_copy(rules: Rules) -> Rules:
    copies: dict[Any, tuple[Tensor, Tensor]] = {}
    return reads(lambda t: copies.setdefault(id(t), (t, t.clone()))[1]).plant(rules)


def _overwrites_the_gradient(sound: Any, args: Args, grads: Tensors) -> list[Any]:
    found = sound(args, tuple(grad.clone() for grad in grads))
    if grads[0].is_contiguous():
        grads[0].data.mul_(2)
    return found


def _reads_flat(sound: Any, args: Args, grads: Tensors) -> list[Any]:
    saved = with_floats(args, map(_as_if_contiguous, floats(args)))
    return sound(saved, tuple(map(_as_if_contiguous, grads)))


def _needs_every_gradient(sound: Any, args: Args, grads: Tensors) -> list[Any]:
    wanted = {i: grad for i, grad in enumerate(sound(args, grads)) if floats(args)[i].requires_grad}
    return [wanted[i] for i in range(len(floats(args)))]


@torch.library.custom_op("mutants::finish", mutates_args=())
def _finish(grad: Tensor, like: Tensor) -> Tensor:
    return grad.clone(memory_format=torch.contiguous_format)


_finish.register_fake(lambda grad, like: torch.empty_like(like))  # wrong for a transposed `like`
_finish.register_autograd(lambda ctx, grad: (grad, None))


def _calls_a_wrong_fake(sound: Any, args: Args, grads: Tensors) -> list[Any]:
    first, *rest = sound(args, grads)
    return [_finish(first, floats(args)[0]), *rest]


def _first_tangent_only(sound: Any, args: Args, tangents: Tensors) -> Tensors:
    first, second = tangents
    return sound(args, (first, second * ~first.any()))


def _detached(args: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, args)


def _at_the_front(dims: Args) -> Args:
    return pytree.tree_map_only(int, lambda dim: 0, dims)


def _typo(sound: Any, *args: Any) -> Any:
    return floats(args)[0].shpae  # type: ignore[attr-defined]


def _first(args: Args) -> Tensor:
    return floats(args)[0]


def _has_an_empty(args: Args) -> bool:
    return any(isinstance(t, Tensor) and not t.numel() for t in pytree.tree_leaves(args))


def _off(t: Tensor) -> Tensor:
    return 1.05 * t


FAULTS = {
    "the result is off by 1%": gives("kernel", lambda t: 1.01 * t),
    "it ignores strides": reads(_as_if_contiguous),
    "it ignores the offset": reads(lambda t: t.as_strided(t.shape, t.stride(), 0)),
    "it drops a tail": reads(_without_tail),
    "it leaves a tail unwritten": gives("kernel", _unwritten_tail),
    "it is wrong at a large size": gives("kernel", _off, lambda a: _first(a).numel() > 8192),
    "it is wrong for one row": gives("kernel", _off, lambda a: len(_first(a)) == 1),
    "it has a row for no input": replace(
        gives("kernel", lambda t: t.new_zeros(1, *t.shape[1:]), _has_an_empty), kinds=_FUNCTIONAL
    ),
    "it reads bfloat16 as float16": reads(
        lambda t: t.view(torch.float16).to(t.dtype) if t.dtype == torch.bfloat16 else t
    ),
    "it rounds float64": gives("kernel", lambda t: t.float().to(t.dtype)),
    "it overflows": reads(lambda t: t.half().to(t.dtype) if t.abs().sum() > 1e5 else t),
    "it overwrites an input": around("kernel", _overwrites_an_input),
    "it reuses its output": Fault(_reuses_its_output, _FUNCTIONAL),
    "it keeps a copy of an input": Fault(_keeps_a_copy, set(KINDS)),
    "it draws from no seed": gives("kernel", lambda t: t + random.SystemRandom().random()),
    "it ignores the flag": ignores("kernel", "negate"),
    "it ignores the scalar": ignores("kernel", "scale"),
    "it is wrong without the optional": replace(
        gives("kernel", _off, lambda a: a[1] is None), kinds={"optional"}
    ),
    "it needs the optional": around(
        "kernel", lambda k, a: k((a[0], a[1].data, *a[2:])), {"optional"}
    ),
    "it leaves out a small term": around(
        "kernel", lambda k, a: k((a[0], a[1] - 0.02 * a[0], *a[2:])), {"in place"}
    ),
    "it hides its write": Fault(lambda r: replace(r, tells_autograd=False), {"in place"}),
    "there is no fake": Fault(lambda r: replace(r, fake=None), _FUNCTIONAL, _REGISTERED),
    "the fake has a typo": around("fake", _typo, set(KINDS)),
    "the fake lacks the defaults": Fault(
        lambda r: replace(r, fake_has_defaults=False), set(KINDS), _REGISTERED
    ),
    "the fake fixes the dtype": gives("fake", Tensor.float),
    "the fake is wrong with the flag": gives("fake", lambda t: t[None], lambda a: a[-1]),
    "the fake is wrong for a layout": gives(
        "fake",
        lambda t: t.new_empty(*t.shape, 2)[..., 0],
        lambda a: not _first(a).is_contiguous(),
    ),
    "the fake fixes a size": gives("fake", lambda t: t.new_empty([int(n) for n in t.shape])),
    "there is no gradient": Fault(lambda r: replace(r, backward=None), _FUNCTIONAL),
    "a gradient is off by 5%": gives("backward", _off),
    "a gradient is None": gives("backward", lambda t: None),
    "a gradient drops a tail": gives("backward", _without_tail, lambda a: len(_first(a)) > 4),
    "a gradient is wrong at a large size": gives(
        "backward", _off, lambda a: _first(a).numel() > 8192
    ),
    "the backward has a typo": around("backward", _typo),
    "the backward ignores the flag": ignores("backward", "negate"),
    "the backward ignores the scalar": ignores("backward", "scale"),
    "the backward ignores strides": around("backward", _reads_flat),
    # In the module, that gradient is a temporary which nothing else reads.
    "the backward overwrites its gradient": replace(
        around("backward", _overwrites_the_gradient), forms=("operator", "function")
    ),
    "the backward needs every gradient": around("backward", _needs_every_gradient, _TWO_FLOATS),
    "the backward calls a wrong fake": around("backward", _calls_a_wrong_fake),
    "the inputs are kept on ctx": Fault(
        lambda r: replace(r, saves_for_backward=False), _FUNCTIONAL
    ),
    "the second derivative is zero": around("backward", lambda b, a, g: b(_detached(a), g)),
    "the tangent is zero": gives("jvp", torch.zeros_like),
    "the jvp ignores the scalar": ignores("jvp", "scale"),
    "the jvp takes one tangent only": around("jvp", _first_tangent_only, _TWO_FLOATS),
    "the jvp has a typo": around("jvp", _typo),
    "vmap takes the batch to be first": around(
        "vmap", lambda v, op, size, dims, args: v(op, size, _at_the_front(dims), args)
    ),
    "vmap drops the flag": around(
        "vmap", lambda v, op, size, dims, args: v(op, size, dims, (*args[:-1], False))
    ),
    "the vmap rule has a typo": around("vmap", _typo),
}
