"""What the program finds of a GPU in `cpp_extension`, in Triton and in `torch.compile`."""

import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._triton

from opwright import emulator
from opwright.emulator.device import gpu
from opwright.emulator.program.startup.opwright_imports import after_import


def install() -> None:
    # A run on a real GPU must not find these graphs in the cache.
    tag = os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", "").removesuffix("+emulated") + "+emulated"
    torch.compiler.config.cache_key_tag = os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = tag
    torch.utils._triton.has_triton = lambda *args, **kwargs: False  # type: ignore[assignment]
    after_import("torch.utils.cpp_extension", _emulate_extensions)
    after_import("triton", _answer_for_the_driver)
    after_import("torch._inductor.graph", _generate_cpp)


def _emulate_extensions(cpp_extension: Any) -> None:
    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        sources = given.get("sources", [])
        sources = sources if isinstance(sources, list | tuple) else [sources]
        has_cuda = any(str(path).endswith((".cu", ".cuh")) for path in sources)
        if has_cuda or given.get("cuda_sources") or given.get("with_cuda"):
            original = getattr(emulator, original.__name__)
        return original(*args, **kwargs)

    for original in (cpp_extension.load, cpp_extension.load_inline):
        wrapper = functools.wraps(original)(functools.partial(load, original))
        setattr(cpp_extension, original.__name__, wrapper)


def _generate_cpp(graph: Any) -> None:
    """Have Inductor write C++ for the GPU, as it does for the CPU. The memory is the same."""
    from torch._inductor import config, scheduler, utils
    from torch._inductor.codegen.common import register_backend_for_device
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen as Wrapper

    class CppWrapper(Wrapper):
        create = functools.partial(gpu.refuse, "AOTInductor for a GPU is")  # type: ignore[assignment]

    register_backend_for_device("cuda", CppScheduling, Wrapper, CppWrapper)
    call_on_cpu = functools.partialmethod(Wrapper.generate_kernel_call, device=torch.device("cpu"))
    Wrapper.generate_kernel_call = call_on_cpu  # type: ignore[method-assign, assignment]
    scheduler.BaseSchedulerNode.is_cpu = lambda self: True  # type: ignore[method-assign]
    scheduler.device_need_guard = lambda device: device == "cuda"
    utils.GPU_TYPES.remove("cuda")
    config.cuda_backend = "cpp"  # type: ignore[assignment]
    config.shape_padding = False  # which would time the CPU to choose
    torch._C._dynamo.guards._empty_strided_cuda = (  # type: ignore[attr-defined]
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda")
    )


def _answer_for_the_driver(triton: Any) -> None:
    from triton.backends.compiler import GPUTarget

    properties = gpu.PROPERTIES

    class Driver:
        utils = property(lambda self: self)
        get_current_device = staticmethod(torch.cuda.current_device)

        def get_active_torch_device(self) -> torch.device:
            return torch.device("cuda", self.get_current_device())

        def get_current_target(self) -> Any:
            return GPUTarget("cuda", 10 * properties.major + properties.minor, properties.warp_size)

        def get_device_properties(self, device: int) -> dict[str, int]:
            return {
                "multiprocessor_count": properties.multi_processor_count,
                "max_num_regs": properties.regs_per_multiprocessor,
                "max_shared_mem": properties.shared_memory_per_block_optin,
                "warpSize": properties.warp_size,
            }

    triton.runtime.driver.set_active(Driver())
    triton.testing.do_bench = _do_bench
    triton.testing.do_bench_cudagraph = functools.partial(gpu.refuse, "CUDA graphs are")


def _do_bench(
    fn: Callable[[], object],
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
