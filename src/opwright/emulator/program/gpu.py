"""What the program finds in `torch.cuda` and `torch.accelerator`."""

import contextlib
import os
import time
import warnings
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch

from opwright.emulator.program import places
from opwright.emulator.program.patching import Call, answer, replace, returning

# The limits are those of compute capability 8.0.
PROPERTIES = SimpleNamespace(
    name="Opwright emulator on the CPU, not a GPU",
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
_CONSTANTS = {
    "is_initialized is_bf16_supported is_tf32_supported": True,
    "device_count": 1,
    "current_device current_device_index current_device_idx": 0,
    "current_accelerator": torch.device("cuda"),
    "get_device_name": PROPERTIES.name,
    "get_device_properties": PROPERTIES,
    "is_current_stream_capturing": False,
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
    "memory_stats": defaultdict(int),
    "memory_summary": "Memory is not counted by the emulator.",
    "mem_get_info get_memory_info": (PROPERTIES.total_memory, PROPERTIES.total_memory),
    "init set_stream empty_cache ipc_collect set_per_process_memory_fraction": None,
    "reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats": None,
    "seed seed_all set_sync_debug_mode _sleep": None,
}
_NOT_EMULATED = {
    "graph_pool_handle make_graphed_callables": "CUDA graphs are",
    "cudart current_blas_handle caching_allocator_alloc _compile_kernel": "CUDA's libraries are",
    "memory_snapshot utilization temperature power_draw clock_rate": "A GPU's counters are",
}


class Event:
    """Work is done when its call returns, so an event only notes the CPU's time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._time - self._time)

    query = returning(True)
    synchronize = wait = returning(None)


class Stream:
    """All streams are one: work runs in the order in which it is given."""

    device, device_index, cuda_stream, priority = places.GPU, 0, 0, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        _streams.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _streams.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query = returning(True)
    synchronize = wait_event = wait_stream = returning(None)


_streams = [Stream()]


def pretend() -> None:
    cuda = torch.cuda
    for module in (cuda, torch.accelerator):
        replace(module, "is_available", _is_available)
        replace(module, "synchronize", returning(None))  # for all: a compiled graph may call it
        for names, value in _CONSTANTS.items():
            answer(module, names, returning(value))
        answer(module, "set_device set_device_index set_device_idx", _check_device)
        answer(module, "current_stream", lambda device=None: _streams[-1])
    replace(cuda, "get_device_capability", returning((PROPERTIES.major, PROPERTIES.minor)))
    answer(cuda, "default_stream", returning(_streams[0]))
    answer(cuda, "stream", lambda stream: stream or contextlib.nullcontext())
    cuda.Stream, cuda.Event = Stream, Event  # type: ignore[misc, assignment]
    # The classes `device` and `device_index` switch with these.
    replace(cuda, "_exchange_device _maybe_exchange_device", lambda call, index: _exchange(index))
    replace(cuda.device, "__init__", _choose_device)
    replace(torch.accelerator.device_index, "__enter__ __exit__", returning(None))

    # There is one generator, the CPU's.
    generator = torch.default_generator
    answer(cuda, "manual_seed manual_seed_all", lambda seed: generator.manual_seed(int(seed)))
    answer(cuda, "initial_seed", generator.initial_seed)
    answer(cuda, "get_rng_state", lambda device=None: generator.get_state())
    answer(cuda, "get_rng_state_all", lambda: [generator.get_state()])
    answer(cuda, "set_rng_state", lambda new_state, device=None: generator.set_state(new_state))
    answer(cuda, "set_rng_state_all", lambda new_states: generator.set_state(new_states[0]))

    replace(cuda.nvtx, "range_push range_pop range_start range_end mark", returning(0))
    replace(cuda.profiler, "start stop", returning(None))
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
    for names, what in _NOT_EMULATED.items():
        answer(cuda, names, lambda *args, what=what, **kwargs: refuse(what))
    replace(cuda.CUDAGraph, "__new__", lambda *args, **kwargs: refuse("CUDA graphs are"))


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} not emulated: this part of the program needs a real GPU")


def _is_available(call: Call) -> bool:
    # A template's tests report "ran on a GPU" on the word of its `kernel_device()`.
    is_deceived = call.by_program and call.frame.f_code.co_name != "kernel_device"
    return is_deceived or call.original()


def _check_device(device: Any) -> None:
    if device != -1:
        places.named(device)


def _choose_device(call: Call, context: Any, device: Any) -> None:
    _check_device(device)
    call.original(context, -1)  # which switches to no device


def _exchange(index: int) -> int:
    _check_device(index)
    return -1
