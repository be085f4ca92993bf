"""Installs the emulated GPUs, and puts `torch.cuda` on top of them.

`torch.accelerator` needs little help, since it asks the device that device.cpp makes. `torch.cuda`
calls CUDA itself, through the functions of `torch._C` that are replaced here.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, Self, cast
from unittest import mock

import torch
from torch import _C, accelerator, cuda
from torch.autograd.profiler import profile

from opwright.emulator.cuda import linking
from opwright.emulator.device import operators
from opwright.emulator.state import STATE

# The limits are those of compute capability 8.0.
PROPERTIES = SimpleNamespace(
    name="Opwright emulator on the CPU, not a GPU",
    gcnArchName="",
    uuid=uuid.UUID(int=0),
    major=8,
    minor=0,
    total_memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
    multi_processor_count=4,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=163 * 1024,
    shared_memory_per_multiprocessor=164 * 1024,
    L2_cache_size=40 * 2**20,
    is_integrated=0,
    is_multi_gpu_board=0,
)


def posing_as_sm_89(shared: int) -> contextlib.AbstractContextManager[object]:
    """Inside the block, a launcher that asks about its GPU is told of this smaller one."""
    return mock.patch.multiple(
        PROPERTIES,
        minor=9,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + 1024,
    )


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Self:
        if identity:
            return super().__new__(cls, **identity)  # type: ignore[call-arg]
        index = cuda._utils._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)  # type: ignore[call-arg]

    cuda_stream = property(lambda self: _raw_stream(self.device_index))
    priority, priority_range = 0, staticmethod(lambda: (0, 0))

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Any) -> None: ...

    def wait_stream(self, stream: Any) -> None: ...


class Event(torch.Event):
    """torch's own methods refuse a subclass as their argument, so this keeps its own time."""

    _time: float | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, "cuda")  # type: ignore[call-arg]

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._time - self._time)


def install(count: int) -> None:
    device = ctypes.CDLL(str(linking.device()))
    device.opwright_install(count)
    for name in operators.strict_about_devices():
        device.opwright_add_strict_operator(name.encode())
    STATE.gpus = count
    atexit.register(_wait_for_autograd)
    free = PROPERTIES.total_memory, PROPERTIES.total_memory
    cuda.Stream = cuda.streams.Stream = Stream  # type: ignore[misc, assignment]
    cuda.Event = cuda.streams.Event = Event  # type: ignore[misc, assignment]
    _set(torch.backends.cudnn, "is_available is_acceptable", _returning(False))
    _set(torch.backends.cudnn, "version", _returning(None))
    _set(cuda, "ExternalStream", lambda address, device=None: cuda.current_stream(device))
    _set(cuda, "_initialized", True)
    _set(cuda, "_cached_device_count", count)
    _set(cuda, "_exchange_device", _exchange)
    _set(cuda, "_maybe_exchange_device", _exchange_back)
    _set(cuda, "_get_device_properties", _returning(PROPERTIES))
    _set(cuda, "get_arch_list", _returning(["sm_80"]))
    _set(cuda, "memory_summary", _returning("Memory is not counted by the emulator."))
    _set(cuda, "memory_stats", lambda device=None: defaultdict(int))
    _set(cuda, "mem_get_info", _returning(free))
    _set(cuda.nvtx, "range_push range_pop range_start range_end mark", _returning(0))
    _set(cuda.profiler, "start stop", _returning(None))

    _set(_C, "_cuda_getDeviceCount", _returning(count))
    _set(_C, "_cuda_getDevice", accelerator.current_device_index)
    _set(_C, "_cuda_setDevice", accelerator.set_device_index)
    _set(_C, "_cuda_getCurrentStream", _current_stream)
    _set(_C, "_cuda_getDefaultStream", lambda index: (0, *_current_stream(index)[1:]))
    _set(_C, "_cuda_getCurrentRawStream", _raw_stream)
    _set(_C, "_cuda_setStream", lambda **identity: accelerator.set_stream(Stream(**identity)))
    _set(_C, "_cuda_memoryStats _accelerator_getDeviceStats", lambda index: {})
    _set(_C, "_accelerator_getMemoryInfo", _returning(free))
    _set(_C, "_accelerator_isAllocatorInitialized _cuda_canDeviceAccessPeer", _returning(False))
    _set(cuda.graphs, "_cuda_isCurrentStreamCapturing", _returning(False))
    idle = "synchronize emptyCache ipc_collect sleep set_sync_debug_mode setMemoryFraction "
    idle += "resetPeakMemoryStats resetAccumulatedMemoryStats clearCublasWorkspaces"
    _set(_C, " ".join(f"_cuda_{name}" for name in idle.split()), _returning(None))
    _set(_C, "_accelerator_resetPeakStats _accelerator_resetAccumulatedStats", _returning(None))
    _set(torch.UntypedStorage, "__new__", staticmethod(_new_storage))
    _set(torch.UntypedStorage, "resize_", _resize_storage)
    _set(_C, "_scatter", _scatter)  # this and the next two are for DataParallel
    _set(
        _C,
        "_gather",
        lambda ts, dim, to: torch.cat([t.to("cpu" if to == -1 else to) for t in ts], dim),
    )
    _set(_C, "_broadcast_coalesced", lambda ts, gpus, size: [[t.to(i) for t in ts] for i in gpus])
    _set(profile, "__init__", _on_the_cpu_only(profile.__init__))
    _C._jit_override_can_fuse_on_gpu(False)
    _set(cuda, "default_generators", tuple(torch.Generator(f"cuda:{i}") for i in range(count)))
    for generator in cast(Any, cuda.default_generators):
        device.opwright_add_default_generator(ctypes.c_void_p(generator._cdata))

    for owner, names, what in [
        (cuda.CUDAGraph, "__new__", "CUDA graphs are"),
        (cuda, "graph_pool_handle make_graphed_callables", "CUDA graphs are"),
        (cuda, "cudart current_blas_handle caching_allocator_alloc", "CUDA's libraries are"),
        (_C, "_cuda_jiterator_compile_and_launch_kernel", "The jiterator is"),
        (torch.UntypedStorage, "_share_cuda_", "Sharing a GPU's memory between processes is"),
        (cuda, "memory_snapshot utilization temperature power_draw", "A GPU's counters are"),
    ]:
        _set(owner, names, functools.partial(refuse, what))


def _wait_for_autograd() -> None:
    """A GPU's autograd thread tidies up after a backward has returned. If Python ends first, the
    process aborts. Once that thread has done another backward, it is through with the program's."""
    with contextlib.suppress(RuntimeError), torch.enable_grad():  # a fork has no such thread
        for index in range(STATE.gpus):
            torch.zeros((), device=index, requires_grad=True).neg().backward()
    time.sleep(0.01)


def refuse(what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{what} not emulated: this part of the program needs a real GPU")


def _set(owner: Any, names: str, value: Any) -> None:
    for name in names.split():
        setattr(owner, name, value)


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _exchange(index: int) -> int:
    before = accelerator.current_device_index()
    accelerator.set_device_index(index)  # which ignores a negative one
    return before if index >= 0 else -1


def _exchange_back(index: int) -> int:
    return _exchange(index)  # Dynamo needs two functions


def _current_stream(index: int) -> tuple[int, int, int]:
    stream = accelerator.current_stream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _raw_stream(index: int) -> int:
    """To C++, all of a GPU's streams are its current one. See `current_stream` in the runtime."""
    return 256 + index


def _scatter(t: torch.Tensor, gpus: list[int], sizes: Any, dim: int, streams: Any) -> list[Any]:
    parts = t.split(sizes, dim) if sizes else t.chunk(len(gpus), dim)
    return [part.to(gpu) for part, gpu in zip(parts, gpus, strict=False)]


def _on_the_cpu_only(start: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, use_device=None, use_cuda=False, **kwargs: start(*args, **kwargs)


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Loading and copying make storages, for which torch would use CUDA's allocator."""
    if (device := kwargs.get("device")) is not None and torch.device(device).type == "cuda":
        return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()
    return _C.StorageBase.__new__(cls, *args, **kwargs)


def _resize_storage(storage: Any, size: int) -> Any:
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    refuse("Resizing a storage on the GPU is")
