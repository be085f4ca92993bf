"""Python's end of runtime/runtime.cpp: loads kernels, and turns their faults into exceptions."""

import ctypes
import functools
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

import torch

from opwright import events, internals
from opwright.emulator import alive, waiving
from opwright.emulator.counting import Launch
from opwright.emulator.cuda import counts, linking, reports
from opwright.emulator.faults import KernelFault, StreamWarning
from opwright.emulator.news import Effort, Reached, Warned
from opwright.emulator.state import STATE

_Report = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_char_p] * 3)
_Counted = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


class _Link(ctypes.Structure):
    _fields_ = (
        ("reverse", ctypes.c_bool),
        ("far_end", ctypes.c_bool),
        ("count", ctypes.c_bool),
        ("has_gpus", ctypes.c_bool),
        ("goes_on", ctypes.c_bool),
        ("most_accesses", ctypes.c_uint64),
        ("launches", ctypes.c_uint64),
        ("accesses", ctypes.c_uint64),
        ("reports", _Report * 3),
        ("counted", _Counted),
        ("gil_functions", ctypes.c_void_p * 3),
    )


class _Pending(threading.local):
    """What the runtime has reported. C++ can carry no Python exception, so it waits here."""

    def __init__(self) -> None:
        self.error: RuntimeError | None = None
        self.message = ctypes.create_string_buffer(1)
        self.warnings: dict[tuple[str, type[Warning]], None] = {}
        self.counts: list[tuple[str, str]] = []
        self.depth = 0


_PENDING = _Pending()
_totals, _totals_lock = (0, 0), threading.Lock()
_UNDEFINED = (
    "C++ leaves that undefined, and a GPU's answer is not the CPU's. Clamp the value first."
)
_WRONG_STREAM = "on PyTorch's current stream, so it is wrong on a side stream or in a CUDA graph."
_WARNINGS = {
    "differs": (RuntimeWarning, "kernel {} may give another result here than on a GPU: "),
    "stream": (
        StreamWarning,
        f"kernel {{}} is not launched {_WRONG_STREAM} Pass that stream, as in "
        "<<<grid, block, 0, at::cuda::getCurrentCUDAStream()>>>.",
    ),
    "library_stream": (
        StreamWarning,
        f"{{}} does not run {_WRONG_STREAM} Pass at::cuda::getCurrentCUDAStream(): to CUB as the "
        "last argument, and to Thrust as thrust::cuda::par.on(stream).",
    ),
    "transfer": (
        StreamWarning,
        f"{{0}} does not run {_WRONG_STREAM} Call {{0}}Async, with "
        "at::cuda::getCurrentCUDAStream() as its last argument.",
    ),
}


def _report(stage: Literal["went on", "ended", "fatal"], *texts: bytes) -> int:
    kind, kernel, detail = (text.decode(errors="replace") for text in texts)
    if kind in ("reached", "cut"):
        events.send(Reached(tuple(map(int, detail.split())), kind == "cut"))
        return 0
    if kind == "paths":
        if not reports.lines_differ(detail):
            return 0
        kind = "barrier"
    touches, detail = reports.touches(detail), reports.with_source(detail)
    if kind == "differs" and waiving.is_waived(KernelFault("undefined", kernel, detail)):
        return 0
    if kind == "differs" and not events.is_heard(Warned):
        kind, detail = "undefined", f"{detail}\n{_UNDEFINED}"
    if kind in _WARNINGS:
        category, text = _WARNINGS[kind]
        message = text.format(kernel) + detail
        _PENDING.warnings[message, category] = None
        events.send(Warned(kernel, message))
        return 0
    if kind == "trap":
        _PENDING.error = RuntimeError(f"kernel {kernel} stopped: {detail}")
    else:
        if stage == "ended" and STATE.goes_on:
            detail += "\nThe launch cannot go on after this fault, so its results are incomplete."
        fault = KernelFault(kind, kernel, detail, touches)  # type: ignore[arg-type]
        if stage != "fatal" and waiving.is_excused(fault, has_ended=stage == "ended"):
            return 0
        _PENDING.error = fault
    _PENDING.message = ctypes.create_string_buffer(str(_PENDING.error).encode())
    return ctypes.addressof(_PENDING.message)


@_Counted
def _counted(kernel: bytes, records: bytes) -> None:
    _PENDING.counts.append((kernel.decode(), os.fsdecode(records)))


@functools.cache
def library() -> tuple[ctypes.CDLL, _Link]:
    runtime = ctypes.CDLL(str(linking.runtime()))
    runtime.opwright_link.restype = ctypes.POINTER(_Link)
    for name in ("register", "end_call", "new_kernels", "launch"):
        getattr(runtime, f"opwright_{name}").restype = ctypes.c_char_p
    link = runtime.opwright_link().contents
    link.has_gpus = STATE.gpus > 0
    link.counted = _counted
    for i, stage in enumerate(["went on", "ended", "fatal"]):
        link.reports[i] = _Report(functools.partial(_report, stage))  # type: ignore[arg-type]
    for i, name in enumerate(["PyGILState_Check", "PyEval_SaveThread", "PyEval_RestoreThread"]):
        link.gil_functions[i] = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p)
    return runtime, link


@internals.never_traced
def call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], on_cpu: bool
) -> Any:
    """Call compiled code that may launch kernels, and that may take CPU tensors for the GPU's."""
    runtime, link = library()
    link.reverse, link.far_end, link.count = STATE.reverse, STATE.far_end, events.is_heard(Launch)
    link.most_accesses, link.goes_on = STATE.most_accesses, STATE.goes_on
    given = [*args, *kwargs.values()]
    values = [v for each in given for v in (each if isinstance(each, list | tuple) else [each])]
    hidden, repeated = _behind_pointers(values), _given_twice(values) if on_cpu else []
    if not _PENDING.depth:
        runtime.opwright_begin_call(on_cpu)
    _PENDING.depth += 1
    _PENDING.error = None
    try:
        for tensor in repeated:
            runtime.opwright_give_to_both(ctypes.c_void_p(internals.address_in_cpp(tensor)))
        for tensor in hidden:
            address = ctypes.c_void_p(internals.address_in_cpp(tensor))
            runtime.opwright_saw_tensor(address, on_cpu, None)
        result = function(*args, **kwargs)
    except RuntimeError:
        if _PENDING.error is None:
            raise
    finally:
        _PENDING.depth -= 1
        by_the_host = None if _PENDING.depth else runtime.opwright_end_call()
        events.send(_effort(link))
        while _PENDING.counts:
            events.send(counts.launch_of(*_PENDING.counts.pop(0)))
        error, _PENDING.error = _PENDING.error, None
        found, _PENDING.warnings = _PENDING.warnings, {}
        if by_the_host:  # on a GPU it crashes, whatever else went wrong after it
            detail = reports.with_source(by_the_host.decode())
            waiving.report(KernelFault("wrong_device", "", detail))
    if error:  # also if the C++ caught it
        error.args = ("\n".join([str(error), *(t for t, kind in found if kind is RuntimeWarning)]),)
        ctypes.pythonapi.PyErr_CheckSignals()  # raises KeyboardInterrupt, if that was the cause
        raise error
    for text, category in found:
        warnings.warn(text, category, stacklevel=1)  # the place that matters is in the text
    return result


def _effort(link: _Link) -> Effort:
    """What has been added to the runtime's totals since any thread last asked."""
    global _totals
    with _totals_lock:
        before, _totals = _totals, (link.launches, link.accesses)
        return Effort("CUDA", _totals[0] - before[0], _totals[1] - before[1])


def _given_twice(values: list[Any]) -> list[torch.Tensor]:
    """Those that share memory. With a GPU, one may be a copy on the host, as `x.cpu()` is."""
    tensors = [v for v in values if type(v) is torch.Tensor and internals.has_storage(v)]
    times = Counter(storages := [tensor.untyped_storage() for tensor in tensors])
    return [tensor for tensor, storage in zip(tensors, storages, strict=True) if times[storage] > 1]


def _behind_pointers(values: list[Any]) -> list[torch.Tensor]:
    """The tensors whose `data_ptr()` Python took, so that the C++ sees only an integer."""
    numbers = values + [number for value in values for number in _table_of_addresses(value)]
    addresses = set(filter(_is_address, numbers))
    return [t for t in alive.tensors() if t.data_ptr() in addresses] if addresses else []


def _is_address(value: Any) -> bool:
    return type(value) is int and 1 << 40 < value < 1 << 48


def _table_of_addresses(value: Any) -> list[int]:
    """The numbers in a tensor of 64-bit integers, if there is an address near its start."""
    if type(value) is not torch.Tensor or value.dtype not in (torch.int64, torch.uint64):
        return []
    is_here = value.is_cpu or (value.is_cuda and STATE.gpus)
    if not (is_here and internals.has_storage(value) and value.is_contiguous()):
        return []
    table = (ctypes.c_int64 * value.numel()).from_address(value.data_ptr())
    return list(table) if any(map(_is_address, table[:64])) else []
