# Support file: `opwright update` replaces it, unless you have edited it.
"""Autograd kernels. Every private PyTorch name that this package uses is in this file.

With `torch.library.register_autograd` alone, `torch.func.grad` raises and forward mode gives zeros
without a warning. The kernels here do what those of built-in operators do: record the derivative
for the transform that is running, then pass the call down to the next transform or to the backend.
That has no public API, so a torch without the names below gets the public one and a warning.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

try:
    # An autograd.Function that records for one transform only, and the permission to use it.
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction

    # Calls made under these guards skip the Autograd key, or that and the version counter's key.
    _below_autograd = torch._C._AutoDispatchBelowAutograd
    _below_version_counter = torch._C._AutoDispatchBelowADInplaceOrView
    # Forward mode's counterparts of set_grad_enabled and is_grad_enabled.
    _set_forward_enabled = forward_ad._set_fwd_grad_enabled
    _is_forward_enabled = torch._C._is_fwd_grad_enabled
    # Quick answers to "is anything being differentiated?"
    _any_requires_grad = torch._C._any_requires_grad
    _in_transform = torch._C._are_functorch_transforms_active
    _unpack_dual = torch._unpack_dual
    _untraced = torch._C._DisableTorchDispatch
    from torch.autograd.forward_ad import _current_level  # noqa: F401  (it changes: see `call`)

    _MISSING = None
except (ImportError, AttributeError) as error:
    _MISSING = str(error)

_caller = threading.local()


def call(op: Any, *args: Any) -> Any:
    """Return `op(*args)`, but have the dispatcher skip the Autograd kernel when plain eager code
    has nothing to differentiate. That kernel is Python, and costs more than a small C++ one."""
    if (
        torch.compiler.is_compiling()
        or _MISSING
        or (_any_requires_grad(*args) and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        or _in_transform()
        or torch.overrides.has_torch_function(args)
    ):
        return op(*args)
    with _below_autograd():
        return op(*args)


def _differentiated(args: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled() and _any_requires_grad(*args):
        return True
    # Look for the tangents themselves, since a compiled graph does not set `_current_level`.
    # Looking makes a view, which must not end up in a trace.
    with _untraced():
        for x in args:
            if isinstance(x, Tensor) and x.layout is torch.strided:
                _, tangent = _unpack_dual(x, 0)
                if tangent is not None:
                    return True
    return False


def register_derivatives(
    op: Any,
    backward: Callable[..., Any],
    jvp: Callable[[tuple[Any, ...], tuple[Any, ...]], Any],
    *,
    setup_context: Callable[..., None],
    keys: tuple[str, ...] = ("Autograd",),
) -> None:
    """`torch.library.register_autograd`, with forward mode and all of `torch.func`.

    `backward` and `setup_context` are as there, except that the gradient of an unused output is
    None. `jvp(inputs, tangents)` returns the outputs' tangents; an input without one has None.
    """
    if _MISSING:
        _warn(op, "forward mode will give zeros, and torch.func.grad, jacrev and hessian raise")
        torch.library.register_autograd(op, backward, setup_context=setup_context)
        return
    if not isinstance(op, torch._ops.OpOverload):
        raise TypeError(f"expected an overload, such as torch.ops.my_ops.name.default, got {op!r}")
    arguments = op._schema.arguments
    if any(a.kwarg_only or "List[Tensor]" in str(a.type) for a in arguments):
        raise TypeError(f"{op.name()}: keyword-only arguments and tensor lists are not supported")
    defaults = tuple(a.default_value for a in arguments)

    # [function]
    def below(*args: Any) -> Any:
        with _below_autograd():
            return op(*args)

    def forward(*args: Any) -> Any:
        if not _in_transform():
            return below(*args)
        # `apply` has turned both modes off, but the transforms below this one need them.
        with torch.set_grad_enabled(_caller.reverse), _set_forward_enabled(_caller.forward):
            return below(*args)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)  # a made-up zero times an infinite input would be NaN
        ctx.save_for_forward(*[x if isinstance(x, Tensor) else None for x in inputs])
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
        setup_context(ctx, inputs, output)

    def pull(ctx: Any, *grads: Tensor | None) -> Any:
        if all(grad is None for grad in grads):
            return (None,) * len(defaults)
        return backward(ctx, *grads)

    def push(ctx: Any, *tangents: Tensor | None) -> Any:
        # Drop this level's tangents but keep the outer ones, or jacfwd(jacfwd(f)) would be zero.
        inputs = tuple(
            constant if t is None else _unpack_dual(t, 0)[0]
            for t, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        )
        with _set_forward_enabled(True):
            return jvp(inputs, tangents)

    methods = {"forward": forward, "setup_context": save, "backward": pull, "jvp": push}
    function: Any = type(
        op.name().replace("::", "_"),  # what grad_fn is called
        (_SingleLevelFunction,),
        {name: staticmethod(method) for name, method in methods.items()},
    )

    def kernel(*args: Any) -> Any:
        if not _differentiated(args):
            return below(*args)
        args += defaults[len(args) :]  # the dispatcher leaves out those that equal their defaults
        if not _in_transform():
            return function.apply(*args)
        _caller.reverse, _caller.forward = torch.is_grad_enabled(), _is_forward_enabled()
        with enable_single_level_autograd_function():
            return function.apply(*args)

    for key in keys:
        torch.library.impl(op.name(), key, kernel)
    # [/function]


def register_out_rules(op: Any) -> None:
    """Treat an operator that writes to its arguments as autograd treats `out=` functions."""
    if _MISSING:
        _warn(op, "autograd will not notice its writes, so gradients may be silently wrong")
        return
    written = [i for i, a in enumerate(op._schema.arguments) if a.is_write]

    def refuse_derivatives(*args: Any) -> Any:
        if _differentiated(args):
            raise RuntimeError(
                f"{op.name()}: functions with out= arguments don't support automatic "
                "differentiation, but one of the arguments requires grad or has a tangent"
            )
        with _below_autograd():
            return op(*args)

    def bump_versions(*args: Any) -> Any:
        outputs = [args[i] for i in written]
        if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in outputs):
            raise RuntimeError(
                f"{op.name()}: cannot write to an inference tensor outside inference mode"
            )
        with _below_version_counter():
            result = op(*args)
        # This is how a backward that saved one of them learns that it has changed.
        torch.autograd.graph.increment_version(outputs)
        return result

    torch.library.impl(op.name(), "Autograd", refuse_derivatives)
    torch.library.impl(op.name(), "ADInplaceOrView", bump_versions)


def _warn(op: Any, lost: str) -> None:
    warnings.warn(
        f"{op.name()}: torch {torch.__version__} lacks a private name ({_MISSING}). "
        f"Falling back to register_autograd and the public API: {lost}.",
        RuntimeWarning,
        stacklevel=3,
    )
