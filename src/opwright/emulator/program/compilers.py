"""What the program finds of a GPU in `cpp_extension`, in Triton and inside `torch.compile`."""

import importlib.util
import inspect
import logging
import time
from typing import Any

import torch

from opwright import emulator
from opwright.emulator.program import gpu, operators, places, tensors
from opwright.emulator.program.patching import Call, Function, answer, is_program, replace


def pretend() -> None:
    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.addFilter(lambda record: "No CUDA runtime" not in record.getMessage())
    from torch.utils import cpp_extension

    replace(cpp_extension, "load_inline load", _load)
    if importlib.util.find_spec("triton"):
        _pretend_in_triton()
    _pretend_in_dynamo()


def _load(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(call.original).bind(*args, **kwargs).arguments
    sources = given.get("sources", [])
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if given.get("cuda_sources") or any(str(path).endswith((".cu", ".cuh")) for path in sources):
        with operators.keeping_cpu_kernels():
            return getattr(emulator, call.original.__name__)(*args, **kwargs)
    return call.original(*args, **kwargs)


def _pretend_in_dynamo() -> None:
    """Dynamo reads these attributes for the program, and would skip its branches for a GPU."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable
    from torch._subclasses import FakeTensor

    def tell(name: str, on_gpu: Any) -> None:
        def handler(call: Call, x: Any, tracer: Any) -> Any:
            is_shown = is_program(tracer.f_globals.get("__name__")) and x.device == places.HOST
            if is_shown and places.assumed() is places.GPU:
                return ConstantVariable.create(on_gpu)
            return call.original(x, tracer)

        replace(TensorVariable, f"method_attr_{name}", handler)

    tell("device", places.GPU)
    tell("is_cuda", True)
    tensors.tell_place(FakeTensor, "device", places.GPU)


def _pretend_in_triton() -> None:
    import triton.testing
    from triton.backends.compiler import GPUTarget

    properties = gpu.PROPERTIES

    class Driver:
        utils = property(lambda self: self)

        def get_active_torch_device(self) -> torch.device:
            return places.GPU

        def get_current_device(self) -> int:
            return 0

        def get_current_target(self) -> Any:
            return GPUTarget("cuda", 10 * properties.major + properties.minor, properties.warp_size)

        def get_device_properties(self, device: int) -> dict[str, int]:
            return {
                "multiprocessor_count": properties.multi_processor_count,
                "max_num_regs": properties.regs_per_multiprocessor,
                "max_shared_mem": properties.shared_memory_per_block_optin,
                "warpSize": properties.warp_size,
            }

    answer(type(triton.runtime.driver), "active", lambda config: Driver())
    answer(triton.testing, "do_bench", _do_bench)
    answer(triton.testing, "do_bench_cudagraph", lambda *a, **kw: gpu.refuse("CUDA graphs are"))


def _do_bench(
    fn: Function,
    warmup: int = 25,
    rep: int = 100,
    grad_to_none: Any = None,
    quantiles: Any = None,
    return_mode: str = "mean",
) -> Any:
    """Return the CPU's time in milliseconds. One run will do, for a number that means nothing."""
    from triton.testing import _summarize_statistics

    for x in grad_to_none or ():
        x.grad = None
    start = time.perf_counter()
    fn()
    return _summarize_statistics([1000 * (time.perf_counter() - start)], quantiles, return_mode)
