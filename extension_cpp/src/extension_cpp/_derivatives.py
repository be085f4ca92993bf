# Support file: `opwright update` replaces it, unless you have edited it.
"""Autograd kernels. Every private PyTorch name that this package uses is in this file.

With `torch.library.register_autograd` alone, `torch.func.grad` raises and forward mode gives zeros
without a warning. The kernels here do what those of built-in operators do: record the derivative
for the transform that is running, then pass the call down to the next transform or to the backend.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.autograd import forward_ad

try:  # torch.func needs these. A torch without them gets a warning, and errors in place of zeros.
    # An autograd.Function that records for one transform only, and the permission to use it.
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction

    # Forward mode's counterparts of set_grad_enabled and is_grad_enabled.
    _set_forward_enabled = forward_ad._set_fwd_grad_enabled
    _is_forward_enabled = torch._C._is_fwd_grad_enabled
    _in_transform = torch._C._are_functorch_transforms_active
    _MISSING = None
except (ImportError, AttributeError) as error:
    _MISSING = str(error)

# These only save work. Calls under the guards skip the Autograd key, or the version counter's key
# too, or are left out of a trace.
_below_autograd: Any = getattr(torch._C, "_AutoDispatchBelowAutograd", nullcontext)
_below_version_counter: Any = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)
_untraced: Any = getattr(torch._C, "_DisableTorchDispatch", nullcontext)
_any_requires_grad: Any = getattr(torch._C, "_any_requires_grad", lambda *args: True)
_unpack_dual: Any = getattr(torch, "_unpack_dual", forward_ad.unpack_dual)

_AUTOGRAD = torch.DispatchKeySet(DispatchKey.AutogradFunctionality)
_AUTOGRAD = _AUTOGRAD.add(DispatchKey.AutogradOther).add(DispatchKey.AutogradNestedTensor)
_caller = threading.local()  # what the kernel tells `forward`, which takes the arguments alone
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def call(op: Any, *args: Any) -> Any:
    """Return `op(*args)`, but have the dispatcher skip the Autograd kernel when plain eager code
    has nothing to differentiate. That kernel is Python, and costs more than a small C++ one."""
    if (
        torch.compiler.is_compiling()
        or _MISSING
        or (_any_requires_grad(*args) and torch.is_grad_enabled())
        or getattr(forward_ad, "_current_level", 0) >= 0
        or _in_transform()
        or torch.overrides.has_torch_function(args)
    ):
        return op(*args)
    with _below_autograd():
        return op(*args)


def register_derivatives(
    op: Any,
    backward: Callable[..., Any],
    jvp: Callable[[tuple[Any, ...], tuple[Any, ...]], Any] | None = None,
    *,
    setup_context: Callable[..., None] | None = None,
    keys: tuple[str, ...] = ("Autograd",),
) -> None:
    """`torch.library.register_autograd`, with forward mode and all of `torch.func`.

    `backward` and `setup_context` are as there, except that the gradient of an unused output is
    None. `jvp(inputs, tangents)` returns the outputs' tangents; an input without one has None.
    Without a `jvp`, forward mode raises an error.
    """
    if not isinstance(op, torch._ops.OpOverload):
        raise TypeError(f"expected an overload, such as torch.ops.my_ops.name.default, got {op!r}")
    name, arguments, results = op.name(), op._schema.arguments, len(op._schema.returns)
    defaults = tuple(a.default_value for a in arguments if not a.kwarg_only)
    keywords = {a.name: a.default_value for a in arguments if a.kwarg_only}
    # Most operators have no lists, and their calls need not pay for looking into any.
    types = " ".join(str(a.type) for a in (*arguments, *op._schema.returns))
    lists = "List" in types or "Any" in types
    no_lists_in, no_lists_out = [None] * len(arguments), [None] * results
    no_jvp = None if jvp else "register_derivatives was given no jvp"
    if _MISSING:
        no_jvp = f"torch {torch.__version__} lacks a private name ({_MISSING})"
        warning = f"{name}: {no_jvp}, so forward mode and torch.func will raise errors."
        warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def save(ctx: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if setup_context and keywords:
            setup_context(ctx=ctx, inputs=args, keyword_only_inputs=kwargs, output=output)
        elif setup_context:
            setup_context(ctx, args, output)

    # [function]
    def forward(ctx: Any, *flat: Any) -> Any:
        ctx.call, _caller.call = _caller.call, None
        below, args, kwargs, ctx.input_lengths, output_lengths, modes = ctx.call
        if modes:  # `apply` has turned both modes off, but the transforms below this one need them
            with torch.set_grad_enabled(modes[0]), _set_forward_enabled(modes[1]):
                output = below()
        else:
            output = below()
        ctx.set_materialize_grads(False)  # a made-up zero times an infinite input would be NaN
        if not lists:
            save(ctx, args, kwargs, output)
            ctx.output_lengths = no_lists_out
            return output
        _with_lists(save, ctx, args, kwargs, output)
        outputs = (output,) if results == 1 else output
        ctx.output_lengths = _lengths(outputs)
        output_lengths += ctx.output_lengths
        return _spread(outputs, ctx.output_lengths)

    def pull(ctx: Any, *grads: Tensor | None) -> Any:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        found = _with_lists(backward, ctx, *_regroup(grads, ctx.output_lengths))
        found = found if isinstance(found, tuple) else (found,)
        if keywords and len(found) == len(defaults):
            # Keyword-only arguments may be left out, unless one of them needs a gradient.
            given = len(_spread(found, ctx.input_lengths[: len(found)], f"{name}: the backward"))
            found += () if any(ctx.needs_input_grad[given:]) else (None,) * len(keywords)
        return _spread(found, ctx.input_lengths, f"{name}: the backward")

    def push(ctx: Any, *tangents: Tensor | None) -> Any:
        if no_jvp or not jvp:
            raise NotImplementedError(f"{name} has no forward-mode derivative, because {no_jvp}")
        # Drop this level's tangents but keep the outer ones, or jacfwd(jacfwd(f)) would be zero.
        _, args, kwargs, *_ = ctx.call
        flat = _spread((*args, *kwargs.values()), ctx.input_lengths)
        inputs = [_unpack_dual(x, level=0)[0] if isinstance(x, Tensor) else x for x in flat]
        with _set_forward_enabled(True):
            found = jvp(_regroup(inputs, ctx.input_lengths), _regroup(tangents, ctx.input_lengths))
        return _spread((found,) if results == 1 else found, ctx.output_lengths, f"{name}: the jvp")

    def function(base: type) -> Any:
        methods = {"forward": forward, "backward": pull, "jvp": push}
        grad_fn = name.replace("::", "_").replace(".", "_")
        return type(grad_fn, (base,), {key: staticmethod(f) for key, f in methods.items()})

    ordinary = function(torch.autograd.Function)
    single_level = None if _MISSING else function(_SingleLevelFunction)

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = functools.partial(_pass_down, op, keyset, args, kwargs)
        # The dispatcher leaves out the arguments that equal their defaults.
        args, kwargs = args + defaults[len(args) :], keywords | kwargs
        flat = (*args, *kwargs.values())
        lengths = _lengths(flat) if lists else no_lists_in
        if not _differentiated(flat := _spread(flat, lengths) if lists else flat):
            return below()
        output_lengths: list[int | None] = []
        _caller.call = this_call = [below, args, kwargs, lengths, output_lengths, None]
        if single_level and _in_transform():
            this_call[-1] = torch.is_grad_enabled(), _is_forward_enabled()
            with enable_single_level_autograd_function():
                outputs = single_level.apply(*flat)
        else:
            outputs = ordinary.apply(*flat)
        this_call.clear()  # `push` has run by now, and the graph must not keep the inputs alive
        if not lists:
            return outputs
        outputs = _regroup(outputs, output_lengths)
        return outputs[0] if results == 1 else outputs
        # [/function]

    for key in keys:
        _register(op, key, kernel)


def register_out_rules(op: Any) -> None:
    """Treat an operator that writes to its arguments as autograd treats `out=` functions."""
    names = [a.name for a in op._schema.arguments]
    written = {a.name for a in op._schema.arguments if a.is_write}

    def refuse_derivatives(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _differentiated(_tensors((*args, *kwargs.values()))):
            raise RuntimeError(
                f"{op.name()}: functions that write to an argument don't support automatic "
                "differentiation, but one of the arguments requires grad or has a tangent. "
                "Detach it, or call the operator under torch.no_grad()."
            )
        return _pass_down(op, keyset, args, kwargs)

    def bump_versions(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        outputs = _tensors([given.get(name) for name in written])
        if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in outputs):
            raise RuntimeError(
                f"{op.name()}: cannot write to an inference tensor outside inference mode"
            )
        if any(isinstance(t.storage_offset(), torch.SymInt) for t in outputs):
            _teach_inductor_offsets()
        with _below_version_counter():
            result = op.redispatch(keyset.remove(DispatchKey.ADInplaceOrView), *args, **kwargs)
        # This is how a backward that saved one of them learns that it has changed.
        torch.autograd.graph.increment_version(outputs)
        return result

    _register(op, "Autograd", refuse_derivatives)
    _register(op, "ADInplaceOrView", bump_versions)


@functools.cache
def _teach_inductor_offsets() -> None:
    """Inductor has no rule for a view's offset when that depends on dynamic sizes, and takes it for
    0. A write to `caches[layer]` would go to `caches[0]`. This adds the rule if it is missing."""
    try:
        from torch._inductor.lowering import V, lowerings

        def offset(view: Any) -> Any:
            traced = V.graph.current_node.meta["val"]
            return traced.node.expr if isinstance(traced, torch.SymInt) else traced

        lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, offset)
    except ImportError as error:
        warning = f"With dynamic sizes, a compiled write to a view may miss its place: {error}"
        warnings.warn(warning, RuntimeWarning, stacklevel=2)


def _register(op: Any, key: str, kernel: Callable[..., Any]) -> None:
    _libraries.append(torch.library.Library(op.namespace, "FRAGMENT"))
    _libraries[-1].impl(op.name(), kernel, key, with_keyset=True)


def _pass_down(op: Any, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Go on to the kernel that comes after autograd's."""
    with _below_autograd():
        return op.redispatch(keyset - _AUTOGRAD, *args, **kwargs)


def _differentiated(values: Sequence[Any]) -> bool:
    for x in values if torch.is_grad_enabled() else ():
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    # Look for the tangents themselves, since a compiled graph does not say that it has any.
    with _untraced():
        tensors = (x for x in values if isinstance(x, Tensor))
        dense = (t for t in tensors if t.layout is torch.strided and not t.is_nested)
        return any(_unpack_dual(t, level=0)[1] is not None for t in dense)


# Autograd does not look into lists. So a list of tensors is spread out among its neighbours, and
# `lengths` has, for each value, the length of such a list or else None.
def _lengths(values: Sequence[Any]) -> list[int | None]:
    return [
        len(v) if isinstance(v, list) and all(x is None or torch.is_tensor(x) for x in v) else None
        for v in values
    ]


def _spread(values: Sequence[Any], lengths: Sequence[int | None], source: str = "") -> Any:
    if len(values) != len(lengths):
        raise RuntimeError(f"{source} returned {len(values)} values, but {len(lengths)} are needed")
    flat: list[Any] = []
    for value, n in zip(values, lengths, strict=True):
        if n is not None and value is not None and (torch.is_tensor(value) or len(value) != n):
            raise RuntimeError(f"{source} must return a list of {n} for a list of {n} tensors")
        flat += [value] if n is None else value or [None] * n
    return tuple(flat)


def _regroup(flat: Sequence[Any], lengths: Sequence[int | None]) -> tuple[Any, ...]:
    rest = iter(flat)
    return tuple([next(rest) if n is None else [next(rest) for _ in range(n)] for n in lengths])


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in _spread(values, _lengths(values)) if isinstance(x, Tensor)]


def _with_lists(function: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    """Call `function(ctx, *args)` while `ctx.needs_input_grad` has one entry for each argument."""
    if all(n is None for n in ctx.input_lengths):
        return function(ctx, *args)
    flat = ctx.needs_input_grad
    ctx.needs_input_grad = _regroup(flat, ctx.input_lengths)
    try:
        return function(ctx, *args)
    finally:
        ctx.needs_input_grad = flat
