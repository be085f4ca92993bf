"""Makes and moves tensors for "cuda" on the CPU, and tells the program that they are on a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.parameter import is_lazy
from torch.utils._device import DeviceContext, _device_constructors

from opwright.emulator.program import places
from opwright.emulator.program.patching import Call, answer, replace, returning
from opwright.emulator.program.places import GPU, HOST

_FACTORIES = """
    arange bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
    from_numpy full full_like hamming_window hann_window kaiser_window linspace logspace normal ones
    ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor
    sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
"""
_METHODS = """
    new_empty new_empty_strided new_full new_ones new_tensor new_zeros
    __deepcopy__ bfloat16 bool clone contiguous double float half int long
"""


def pretend() -> None:
    _device_constructors()  # it caches the functions, and needs the originals
    replace(torch, _FACTORIES, _make)
    replace(torch.fft, "fftfreq rfftfreq", _make)
    replace(Tensor, _METHODS, _make)
    replace(torch, "as_tensor asarray", _convert)
    replace(torch.nested, "nested_tensor as_nested_tensor", _make)

    replace(Tensor, "to", _to)
    replace(Tensor, "cuda", _cuda)
    replace(FunctionalTensor, "cuda", _cuda)
    replace(Tensor, "cpu", _cpu)
    replace(Tensor, "type", _type)
    replace(Tensor, "pin_memory", lambda call, x, device=None: _pin(x.clone()))
    answer(Tensor, "is_pinned", lambda x, device=None: hasattr(places.storage(x), "_is_pinned"))
    replace(Tensor, "record_stream", returning(None))
    replace(torch._C._nn, "_parse_to", _parse_to)
    replace(torch.serialization, "_get_restore_location", _get_restore_location)
    replace(torch.serialization, "default_restore_location", _restore)
    replace(DeviceContext, "__init__", _set_default)
    answer(torch, "get_default_device", lambda: _default() or torch.empty(0).device)
    torch.Generator = _Generator  # type: ignore[misc]

    tell_place(Tensor, "device", GPU)
    tell_place(Tensor, "is_cuda", True)
    tell_place(Tensor, "is_cpu", False)
    tell_place(Tensor, "get_device", 0)
    # The parameters of a lazy module refuse any method that is not in this list.
    allowed = torch.nn.UninitializedParameter._allowed_methods  # type: ignore[attr-defined]
    allowed += [getattr(Tensor, method.__name__, method) for method in allowed]


def tell_place(owner: type, name: str, on_gpu: Any) -> None:
    def handler(call: Call, x: Tensor) -> Any:
        if call.by_program and x.is_cpu and places.said(x) is GPU:
            return on_gpu
        return call.original(x)

    replace(owner, name, handler)


def _default() -> torch.device | None:
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, DeviceContext):
            return getattr(mode, "place", None)
    return HOST


def _set_default(call: Call, context: Any, device: Any) -> None:
    call.original(context, places.real(device))
    context.place = places.named(device)


def _target(call: Call, device: Any) -> torch.device | None:
    """When torch's own code says "cpu", it may have read that from a tensor on the GPU."""
    place = places.named(device)
    return place if place is GPU or call.for_program else None


def _make(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """A new tensor is where it was asked for, or else where the tensor is that it is made from."""
    like = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    if kwargs.get("device") is not None:
        place = _target(call, kwargs["device"])
        kwargs["device"] = places.real(kwargs["device"])
    elif call.original.__name__ == "from_numpy":
        place = HOST
    elif like is None or (call.original.__name__ == "tensor" and _default() is GPU):
        place = _default()
    else:
        place = places.known(like)
    is_pinned = kwargs.pop("pin_memory", False)
    result = places.mark(call.original(*args, **kwargs), place)
    return _pin(result) if is_pinned else result


def _pin(x: Tensor) -> Tensor:
    if (storage := places.storage(x)) is not None:
        storage._is_pinned = True
    return places.mark(x, HOST)


def _convert(call: Call, /, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    """Unlike other factories, these may share memory with their argument."""
    result = call.original(*args, device=places.real(device), **kwargs)
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    place = _default() if device is None else _target(call, device)
    if not isinstance(data, Tensor):
        if place is GPU:
            result = result.detach().clone().requires_grad_(result.requires_grad)
        return places.mark(result, place)
    return _arrive(data, result, None if device is None and place is HOST else place)


def _arrive(x: Tensor, result: Tensor, place: torch.device | None) -> Tensor:
    """Finish moving `x` to `place`. So far `result` has the right dtype, and may be `x` itself."""
    if is_lazy(x):
        return result
    origin = places.known(x) or (HOST if places.assumed() is HOST else None)
    if place and place is not origin and places.storage(result) is places.storage(x):
        result = result.clone()
    return places.mark(result, place or origin)


def _to(call: Call, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    place = None
    if "device" in kwargs:
        place, kwargs["device"] = _target(call, kwargs["device"]), places.real(kwargs["device"])
    elif args and isinstance(args[0], Tensor):
        place = places.known(args[0])
    elif args:
        place, args = _target(call, args[0]), (places.real(args[0]), *args[1:])
    return _arrive(x, call.original(x, *args, **kwargs), place)


def _parse_to(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """`Module.to` reads its arguments with this. Without an accelerator, 0 is no device."""
    if args and isinstance(args[0], Tensor) and args[0].is_cpu:
        args = (places.said(args[0]), args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (places.named(args[0]), *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs["device"] = places.named(kwargs["device"])
    return call.original(*args, **kwargs)


def _cuda(call: Call, x: Tensor, device: Any = None, non_blocking: bool = False, **kw: Any) -> Any:
    return x.to(GPU if device is None else device, **kw)


def _cpu(call: Call, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return _arrive(x, call.original(x, *args, **kwargs), _target(call, HOST))


def _type(call: Call, x: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = call.original(x)
        on_gpu = call.by_program and x.is_cpu and places.said(x) is GPU
        return name.replace("torch.", "torch.cuda.") if on_gpu else name
    place = None
    if not isinstance(dtype, torch.dtype):  # such as torch.cuda.FloatTensor, or its name
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        place = _target(call, GPU if ".cuda." in name else HOST)
        dtype = name.replace(".cuda.", ".")
    return _arrive(x, call.original(x, dtype, *args, **kwargs), place)


def _get_restore_location(call: Call, map_location: Any) -> Any:
    """Every file saved here says "cpu", so only `map_location` shows that the host is meant."""
    restore = call.original(map_location)
    if places.named(map_location) is HOST:
        return lambda storage, location: places.mark(restore(storage, location), HOST)
    return restore


def _restore(call: Call, storage: Any, location: Any) -> Any:
    if str(location).startswith("cuda"):
        return places.mark(call.original(storage, "cpu"), GPU)
    return call.original(storage, location)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(places.real(device))
