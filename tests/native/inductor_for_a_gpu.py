"""Has Inductor compile graphs with our Triton operators for an sm_90 GPU that is not there,
and then a write to a float8 cache for sm_80.

Run as a script, since what it replaces stays replaced. It prints the kernels that were built, as
JSON. Nothing is launched.
"""

import contextlib
import json
import os
from types import SimpleNamespace
from unittest import mock

os.environ |= {"TRITON_INTERPRET": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
os.environ |= {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "CUDA_VISIBLE_DEVICES": ""}

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, lowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from triton.backends.compiler import GPUTarget

import extension_cpp
from extension_triton import ops

CARD = SimpleNamespace(
    name="a stand-in",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
built = []


def compile_only(autotuner, *args, **kwargs):
    """Inductor's step that compiles a kernel, without the next one, which loads it on the GPU."""
    for tile in autotuner.configs:
        code = autotuner._precompile_config(tile).kernel.asm
        built.append(
            {"name": autotuner.fn.__name__, "ptx": code["ptx"], "cubin": len(code["cubin"])}
        )


def pretend():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * CARD.major, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = lambda device=None: CARD
        owner.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: (CARD.major, 0)
    torch.cuda.is_bf16_supported = CudaInterface.is_bf16_supported = lambda **_: True
    CudaInterface.is_available = lambda: True
    CudaInterface.device = lambda index: contextlib.nullcontext()
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = compile_only
    # Each of these would make a real tensor on the GPU, or ask its driver.
    config.joint_graph_constant_folding = config.pattern_matcher = False
    config.use_static_cuda_launcher = False


def model(x, weight, grad):
    """Each operator between built-in ones, for which Inductor writes kernels of its own."""
    y = ops.mymuladd(x.sin(), x, 0.5).relu()
    z = ops.rms_norm(y, weight).tanh()
    grad_y, grad_weight = torch.ops.extension_triton.rms_norm_backward(grad * z, y, weight, 1e-6)
    return z, grad_y.cos(), grad_weight


def attend(q, k, v):
    out, logsumexp = torch.ops.extension_triton.attention(q, k, v, True)
    return torch.ops.extension_triton.attention_backward(out, q, k, v, logsumexp, -logsumexp, True)


def store(values, cache, slots, scale):
    extension_cpp.ops.kv_cache_write(cache[:, 1], values.sin(), slots, scale)
    return (values.cos(),)


def kernels_of(function, shapes, dtype, *others):
    with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()):
        specs = [*((shape, dtype) for shape in shapes), *others]
        inputs = [torch.empty(shape, dtype=dtype, device="cuda:0") for shape, dtype in specs]
        graph = make_fx(function)(*inputs)
    built.clear()
    torch._inductor.compile(graph, inputs)
    return built[:]


pretend()
results = {}
for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
    results[str(dtype)] = kernels_of(model, [(48, 1024), (1024,), (48, 1024)], dtype)
torch.set_float32_matmul_precision("high")
results["attention"] = kernels_of(attend, [(1, 2, 1, 9), (1, 2, 7, 9), (1, 2, 7, 1)], torch.float32)

CARD.major = 8
if asks := getattr(lowering, "is_triton_fp8_dtype_supported", None):  # it looks for a GPU first
    lowering.is_triton_fp8_dtype_supported = mock.patch("torch.cuda.is_available", lambda: True)(
        asks
    )
rest = ((4, 2, 4, 8), torch.float8_e4m3fn), ((2,), torch.int64), ((), torch.float32)
results["float8"] = kernels_of(store, [(2, 8)], torch.float32, *rest)
print(json.dumps(results))
