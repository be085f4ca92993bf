# Support file: `opwright update` replaces it, unless you have edited it.
"""Derivative and in-place rules that `torch.library` lacks. Standalone; uses private PyTorch APIs.

With `torch.library.register_autograd` alone, `torch.func.grad` raises and forward mode gives zeros
without a warning. The Autograd kernels here work like PyTorch's own: they record the derivative
for the transform that is running, then pass the call down to the next transform or to the backend.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch import DispatchKey, Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad

try:  # torch.func needs these. If torch lacks them, we warn, and raise rather than return zeros.
    # An autograd.Function that records for one transform only, and the guard that enables it.
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction

    # Forward mode's counterparts of set_grad_enabled and is_grad_enabled.
    _set_forward_enabled = forward_ad._set_fwd_grad_enabled
    _is_forward_enabled = torch._C._is_fwd_grad_enabled
    _in_transform = torch._C._are_functorch_transforms_active
    _MISSING = None
except (ImportError, AttributeError) as error:
    _MISSING = str(error)

# Optional speed-ups. The first three are guards. Calls under them skip the Autograd dispatch key,
# skip both Autograd and ADInplaceOrView (the version counter's key), or are left out of a trace.
_below_autograd: Any = getattr(torch._C, "_AutoDispatchBelowAutograd", nullcontext)
_below_version_counter: Any = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext)
_untraced: Any = getattr(torch._C, "_DisableTorchDispatch", nullcontext)
_any_requires_grad: Any = getattr(torch._C, "_any_requires_grad", lambda *args: True)
_unpack_dual: Any = getattr(torch, "_unpack_dual", forward_ad.unpack_dual)

_AUTOGRAD = torch.DispatchKeySet(DispatchKey.AutogradFunctionality)
_AUTOGRAD = _AUTOGRAD.add(DispatchKey.AutogradOther).add(DispatchKey.AutogradNestedTensor)
_caller = threading.local()  # passes state from `kernel` to `forward`, outside the arguments
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library
_writers: dict[str, dict[int, str]] = {}  # the arguments that each operator writes to


def call(op: Any, *args: Any) -> Any:
    """Return `op(*args)`, skipping the Autograd kernel in plain eager code that has nothing to
    differentiate. That kernel is written in Python, and takes longer than a small C++ kernel."""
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

    `backward` and `setup_context` work as in `register_autograd`, except that the gradient of an
    unused output is None. `jvp(inputs, tangents)` returns the outputs' tangents. `tangents` holds
    None for each input that has no tangent. Without a `jvp`, forward mode raises an error.
    """
    if not isinstance(op, torch._ops.OpOverload):
        raise TypeError(f"expected an overload, such as torch.ops.my_ops.name.default, got {op!r}")
    name, arguments, results = op.name(), op._schema.arguments, len(op._schema.returns)
    defaults = tuple(a.default_value for a in arguments if not a.kwarg_only)
    keywords = {a.name: a.default_value for a in arguments if a.kwarg_only}
    # Most operators neither take nor return lists, so their calls can skip the list handling.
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
        if modes:  # `apply` turned off grad mode and forward mode; the transforms below need them
            with torch.set_grad_enabled(modes[0]), _set_forward_enabled(modes[1]):
                output = below()
        else:
            output = below()
        ctx.set_materialize_grads(False)  # keep None: zeros times an infinite input would be NaN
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
            # `backward` may omit the keyword-only arguments' gradients, unless one is needed.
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
    """Make an operator that writes to its arguments behave like a built-in `out=` function.

    Autograd rejects tensors that need a derivative, and is told of each write. Compiled code writes
    to the same memory as eager code, even through a view, or else compiling raises an error.
    """

    def refuse_derivatives(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _differentiated(_tensors((*args, *kwargs.values()))):
            raise RuntimeError(
                f"{op.name()}: functions that write to an argument don't support automatic "
                "differentiation, but one of the arguments requires grad or has a tangent. "
                "Detach it, or call the operator under torch.no_grad()."
            )
        return _pass_down(op, keyset, args, kwargs)

    def bump_versions(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = _written(op, args, kwargs)
        if not torch.is_inference_mode_enabled() and any(t.is_inference() for t in outputs):
            raise RuntimeError(
                f"{op.name()}: cannot write to an inference tensor outside inference mode"
            )
        with _below_version_counter():
            result = op.redispatch(keyset.remove(DispatchKey.ADInplaceOrView), *args, **kwargs)
        # Bump the version counters, so a backward that saved one of these tensors sees the change.
        torch.autograd.graph.increment_version(outputs)
        return result

    _register(op, "Autograd", refuse_derivatives)
    _register(op, "ADInplaceOrView", bump_versions)
    # A triton_op already has a functionalization rule, which ours wraps. PyTorch allows a second
    # rule only for a triton_op or custom_op, so register others once, even if a notebook reruns.
    made_in_python = torch._library.custom_ops._maybe_get_opdef(op)
    if made_in_python or op.name() not in _writers:
        rule = made_in_python and made_in_python._torch_dispatch_fns.get(FunctionalTensorMode)
        ours = functools.partial(_functionalize, rule or FunctionalTensorMode.__torch_dispatch__)
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, ours)
    _writers[op.name()] = {i: a.name for i, a in enumerate(op._schema.arguments) if a.is_write}


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    places = _writers[op.name()].items()
    return _tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


def _functionalize(rule: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Functionalize a call, recording each written view's offset from the start of its base tensor.

    The compiler turns a write to a view into a write to its base, and records the view's offset
    from the start of the storage. That fails if the base is an input such as `caches[layer]`,
    which starts at a different offset in each call.
    """
    from torch._higher_order_ops import auto_functionalize as hop

    _repair_compiler()
    if fake_mode := torch._guards.detect_fake_mode():
        # Record storage sizes for `refuse_overlap`. After a write, only size identifies a storage.
        for t in _written(op, args, kwargs):
            if isinstance(t, FunctionalTensor):
                size = torch._functionalize_get_storage_size(t.elem, True)  # type: ignore[attr-defined]
                vars(fake_mode).setdefault("writes", []).append((size, op.name()))
    if torch.compiler.is_exporting():  # a saved program must not depend on our relative offsets
        with torch._export.config.patch(enable_auto_functionalized_v2_for_export=False):
            return rule(mode, op, types, args, kwargs)
    describe = hop.write_view_information_to_args

    def describe_from_base(names: Any, kinds: Any, found: Any, bases: Any) -> None:
        describe(names, kinds, found, bases)
        for name in names:
            is_list = isinstance(found[name], list | tuple)
            for i, view in enumerate(found[name] if is_list else [found[name]]):
                key = f"_{name}_{i}" if is_list else f"_{name}"
                if f"{key}_slice_dim" in found or f"{key}_storage_offset" in found:
                    for part in ("dim", "start", "end"):
                        found.pop(f"{key}_slice_{part}", None)
                    # Use the current tensors: an earlier write may have changed their layouts.
                    base, view = hop.get_base(view).from_functional(), view.from_functional()
                    found[f"{key}_size"], found[f"{key}_stride"] = view.size(), view.stride()
                    found[f"{key}_storage_offset"] = _offset_in(op, base, view)

    with mock.patch.object(hop, "write_view_information_to_args", describe_from_base):
        return rule(mode, op, types, args, kwargs)


def _offset_in(op: Any, base: Tensor, view: Tensor) -> Any:
    """Return the view's offset from its base, in a list that marks the offset as relative."""
    from torch.fx.experimental import proxy_tensor, symbolic_shapes
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    offset, tracing = view.storage_offset() - base.storage_offset(), proxy_tensor.get_proxy_mode()
    # Backends disagree on what a data-dependent offset is counted from.
    if symbolic_shapes.free_unbacked_symbols(offset):
        if symbolic_shapes.statically_known_true(base.storage_offset() == 0):
            return view.storage_offset()
        raise RuntimeError(
            f"{op.name()}: cannot compile a write to a view whose place depends on a tensor's "
            "value, inside an input that is itself a view. Pass the whole tensor, and index that."
        )
    if isinstance(offset, torch.SymInt) and tracing:
        # The graph would read the view's offset at run time, but might treat the base's offset as
        # a constant. So compute the difference from the graph's symbolic sizes.
        values = [*base.shape, *(node.meta.get("val") for node in tracing.tracer.graph.nodes)]
        sizes = {value.node.expr: value for value in values if isinstance(value, torch.SymInt)}
        if offset.node.expr.free_symbols <= sizes.keys():
            offset = sympy_interp(PythonReferenceAnalysis, sizes, offset.node.expr)
    return [offset]


@functools.cache
def _repair_compiler() -> None:
    """Patch how torch.compile handles our writes to arguments. Runs when it first traces one."""
    from torch._functorch._aot_autograd import runtime_wrappers
    from torch._higher_order_ops import auto_functionalize as hop
    from torch._inductor import ir, lowering, pattern_matcher
    from torch._prims_common import compute_required_storage_length

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def make_view(original: Any, view: Any, bases: list[Tensor]) -> Tensor:
        if not isinstance(view.storage_offset, list | tuple):
            return original(view, bases)
        # as_strided counts an offset from the start of the storage, not of the base. So add a
        # dimension whose stride is our offset, and take index 1 along it.
        strides = [*view.storage_offset, *view.stride]
        return bases[view.base_index].as_strided([2, *view.size], strides)[1]

    def copy_of_base(base: Tensor) -> Tensor:
        start, layout = base.storage_offset(), (base.shape, base.stride())
        flat = base.as_strided([compute_required_storage_length(*layout, 0)], [1])
        return torch.constant_pad_nd(flat, [start, 0]).as_strided(*layout, start)

    def write(original: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        # To keep the old contents, PyTorch would copy from the storage's start, not the base's.
        copy = copy_of_base if op.name() in _writers else hop.clone_preserve_strides
        with mock.patch.object(hop, "clone_preserve_strides", copy):
            return original(op, *args, **kwargs)

    def refuse_overlap(original: Any, config: Any, inputs: Any, aliased: list[int]) -> set[int]:
        # PyTorch would merge overlapping inputs, and reuse the first call's offsets in later calls.
        overlapping, first = original(config, inputs, aliased), inputs[aliased[0]]
        writes = getattr(torch._guards.detect_fake_mode(), "writes", [])
        writers = {str(size): name for size, name in writes}
        if len(overlapping) > 1 and (name := writers.get(str(first.untyped_storage().nbytes()))):
            raise RuntimeError(
                f"{name}: the compiled function writes to one of several inputs or buffers that "
                "are interleaved or overlapping views of one tensor, such as kv[layer, :, 0] and "
                "kv[layer, :, 1]. PyTorch would send later calls' writes to the first call's "
                "place. Pass one tensor, such as kv[layer], and make the views inside the "
                "function, with no graph break before the write."
            )
        return overlapping

    def is_unsupported(original: Any, node: Any, *args: Any, **kwargs: Any) -> bool:
        # Inductor rejects a write of a dtype that it cannot compute in, such as float8 before
        # sm_89. Allow it for our operators, since Inductor only has to call our kernel.
        is_ours = node.target is hop.auto_functionalized_v2 and node.args[0].name() in _writers
        return not is_ours and original(node, *args, **kwargs)

    def offset(view: Any) -> Any:
        # Inductor has no rule for an offset that depends on dynamic sizes, and assumes it is 0.
        traced = lowering.V.graph.current_node.meta["val"]
        return traced.node.expr if isinstance(traced, torch.SymInt) else traced

    def as_strided(x: Any, size: Any, stride: Any, start: Any = None) -> Any:
        # Given no offset, as_strided keeps that of its input. Older releases of Inductor drop it.
        result = lowering.as_strided(x, size, stride, start)
        if start is None and isinstance(x.data, ir.BaseView) and (layout := x.maybe_get_layout()):
            result.get_layout().offset = layout.offset
        return result

    if torch.__version__ < "2.13":  # TorchVersion compares by number, not as a string
        lowering.lowerings[torch.ops.aten.as_strided.default] = as_strided
    wrap(hop.AsStridedViewInfo, "regenerate_view", make_view)
    wrap(hop, "auto_functionalized_v2_dense", write)
    wrap(runtime_wrappers, "compute_overlapping_inputs", refuse_overlap)
    wrap(pattern_matcher, "fallback_node_due_to_unsupported_type", is_unsupported)
    lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, offset)


def _register(op: Any, key: str, kernel: Callable[..., Any]) -> None:
    _libraries.append(torch.library.Library(op.namespace, "FRAGMENT"))
    _libraries[-1].impl(op.name(), kernel, key, with_keyset=True, allow_override=True)


def _pass_down(op: Any, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Redispatch the call to the next kernel after the Autograd dispatch key."""
    with _below_autograd():
        return op.redispatch(keyset - _AUTOGRAD, *args, **kwargs)


def _differentiated(values: Sequence[Any]) -> bool:
    for x in values if torch.is_grad_enabled() else ():
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    # Check each tensor for a tangent, since a compiled graph does not signal that it has tangents.
    with _untraced():
        tensors = (x for x in values if isinstance(x, Tensor))
        dense = (t for t in tensors if t.layout is torch.strided and not t.is_nested)
        return any(_unpack_dual(t, level=0)[1] is not None for t in dense)


# Autograd does not see tensors inside lists. So `_spread` flattens each list of tensors into the
# other values, and `_regroup` undoes that. `lengths` has each list's length, and None for the rest.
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
