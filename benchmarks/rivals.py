"""For each operator: its inputs, and the other ways to get the same result."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases import Case

Step = Callable[[], tuple[Tensor, ...]]
PAGE = 16  # slots in a page of the cache


@dataclass
class Work:
    args: tuple[Any, ...]  # for our function. The floating-point ones get gradients.
    eager: Callable[..., Tensor]  # takes the same arguments
    others: dict[str, Callable[[], Tensor]] = field(default_factory=dict)  # for the forward alone


def _random(case: Case, device: str, *shape: int) -> Tensor:
    if case.transposed and not shape:
        return _random(case, device, *reversed(case.shape)).t()
    return torch.randn(shape or case.shape, dtype=case.dtype, device=device)


def mymuladd(case: Case, device: str) -> Work:
    a, b = _random(case, device), _random(case, device)
    limit = {} if case.needs_grad else {"limit": lambda: torch.mul(a, b)}
    return Work((a, b, 0.5), lambda a, b, c: a * b + c, limit)


def rms_norm(case: Case, device: str) -> Work:
    x, weight = _random(case, device), _random(case, device, case.shape[1])
    others: dict[str, Callable[[], Tensor]] = {"limit": x.clone}
    # On a CPU, ONNX Runtime has no bfloat16 kernel. It takes no strides anywhere.
    if device == "cpu" and case.dtype == torch.float32 and x.is_contiguous():
        others |= _onnx_runtime(x, weight, case.threads)
    return Work((x, weight, 1e-6), lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), others)


def _onnx_runtime(x: Tensor, weight: Tensor, threads: int) -> dict[str, Callable[[], Tensor]]:
    if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")):
        return {}
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 23]>'
        "g (float[r, n] x, float[n] w) => (float[r, n] y)"
        "{ y = RMSNormalization<epsilon = 1e-6>(x, w) }"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would otherwise spin through the next rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": x.numpy(), "w": weight.numpy()}
    return {"onnxruntime": lambda: torch.from_numpy(session.run(None, feed)[0])}


def segment_softmax(case: Case, device: str) -> Work:
    x, (rows, width), length = _random(case, device), case.shape, case.segment or 16
    first = 0 if case.segment else rows // 2
    cuts = torch.randint(first, rows, ((rows - first) // length,)).sort().values
    offsets = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=rows).to(device)
    # The rival is given each row's segment, so it does not pay to work that out.
    segment = torch.repeat_interleave(offsets.diff())

    def scatters(x: Tensor, offsets: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        zeros, index = wide.new_zeros(len(offsets) - 1, width), segment[:, None].expand_as(x)
        largest = zeros.scatter_reduce(0, index, wide.detach(), "amax", include_self=False)
        e = (wide - largest[segment]).exp()
        return (e / zeros.index_add(0, segment, e)[segment]).to(x.dtype)

    dense = x[: rows // length * length].view(-1, length, width)
    others = {"dense": lambda: dense.squeeze(2).softmax(1), "limit": x.clone}
    return Work((x, offsets), scatters, others)


def scatter_add(case: Case, device: str) -> Work:
    rows, width = case.shape
    size = rows // case.segment
    args = (_random(case, device), torch.randint(size, (rows,), device=device), size)
    return Work(args, lambda src, index, size: src.new_zeros(size, width).index_add_(0, index, src))


def kv_cache_write(case: Case, device: str) -> Work:
    tokens, width = case.shape
    pages = 4 * tokens // PAGE + 1
    cache = torch.zeros(pages, PAGE, width, dtype=case.cache or case.dtype, device=device)
    slots = torch.randperm(pages * PAGE, device=device)[:tokens]
    scale = torch.tensor(2.0**-5, device=device) if case.cache else None

    def write(cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None) -> Tensor:
        if scale is not None:
            x = values.float() / scale
            values = x.round().clamp(-128, 127) if cache.dtype == torch.int8 else x.clamp(-448, 448)
        cache.view(-1, width)[slots] = values.to(cache.dtype)
        return cache

    return Work((cache, _random(case, device), slots, scale), write)


def attention(case: Case, device: str) -> Work:
    args = (*(_random(case, device) for _ in "qkv"), True)
    return Work(args, lambda q, k, v, c: F.scaled_dot_product_attention(q, k, v, is_causal=c))


def templates(case: Case, device: str) -> dict[str, Callable[..., Tensor]]:
    """Our function for the case, from each template that has one for this device."""
    names = ["extension_cpp"]
    if device == "cuda" and importlib.util.find_spec("triton"):
        names.append("extension_triton")
    if device == "cpu" and case.aten:
        names.append("extension_aten")
    found = {
        name: getattr(importlib.import_module(name).ops, case.operator, None) for name in names
    }
    return {name: function for name, function in found.items() if function}


def rivals(case: Case, device: str) -> tuple[dict[str, Step], tuple[Tensor, ...]]:
    """Return a function to time for each rival, and the results that they must give."""
    works = (mymuladd, rms_norm, segment_softmax, scatter_add, kv_cache_write, attention)
    work = {each.__name__: each for each in works}[case.operator](case, device)
    grad = _random(case, device, *case.shape)

    def step(function: Callable[..., Tensor | None], dtype: torch.dtype = case.dtype) -> Step:
        args = list(work.args)
        data = [i for i, a in enumerate(args) if torch.is_tensor(a) and a.dtype == case.dtype]
        for i in data:
            args[i] = args[i].to(dtype).detach().requires_grad_(case.backward or case.needs_grad)
        if case.operator == "kv_cache_write":
            args[0] = args[0].clone()
            return lambda: (function(*args), args[0])[1:]
        g, inputs = grad.to(dtype), [args[i] for i in data]

        def run() -> tuple[Tensor, ...]:
            result = function(*args)
            assert result is not None
            return (result, *torch.autograd.grad(result, inputs, g)) if case.backward else (result,)

        return run

    steps = {name: step(function) for name, function in templates(case, device).items()}
    steps["eager"] = step(work.eager)
    if case.inductor:
        torch.compiler.reset()  # Inductor at its best: a kernel for this shape and thread count
        steps["inductor"] = step(torch.compile(work.eager, dynamic=False))
    if not case.backward:
        steps |= {name: _as_step(other) for name, other in work.others.items()}
    return steps, step(work.eager, torch.float64)()


def _as_step(function: Callable[[], Tensor]) -> Step:
    return lambda: (function(),)
