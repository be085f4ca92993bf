"""Compiles an operator's Triton kernels for real GPUs, with no GPU and no driver.

Triton cannot compile in a process that interprets, so this happens in a second one. There the
operator is traced on meta tensors, forward and backward, as `torch.compile` would trace it, and
each launch in the graphs is compiled with the arguments that the launcher gave it.
"""

import functools
import importlib
import multiprocessing
import os
import pickle
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

from opwright import internals
from opwright.auditing.session import Session
from opwright.internals import OpOverload, overload, pytree, tensors_in

TARGETS: dict[str, tuple[str, int | str, int]] = {
    **{f"sm_{arch}": ("cuda", arch, 32) for arch in (75, 80, 86, 90)},
    "gfx942": ("hip", "gfx942", 64),
}
# The most that one program may have, in KB.
SHARED_MEMORY = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "gfx942": 64}

Launch = tuple[Any, dict[str, Any], list[str]]  # see `internals.triton_launch`


class Build(NamedTuple):
    name: str  # the kernel's, with its module
    kernel: str
    constants: dict[str, Any]  # the constexpr arguments
    written: list[str]  # the arguments that PyTorch's analysis finds the kernel to write
    not_const: list[str]  # the tensor arguments that are not marked tl.const
    shared: int  # the bytes of shared memory that one program needs
    assembly: str
    binary: bytes


def build_samples(target: str, op: OpOverload, samples: Any, **options: Any) -> list[Build]:
    """`build` for each of an audit's samples. The audit's options say what has a gradient."""
    session, builds = Session(op, samples, **options), []
    for call in session.subject.samples:
        trains = session.options.purpose != "inference" and not call.written
        wanted = call.differentiable if trains else []
        leaves = {i: call.values[i].detach().requires_grad_() for i in wanted}
        builds += build(target, op, *call.swap(leaves).arguments())
    return builds


def build(
    target: str,
    op: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    every_config: bool = False,
) -> list[Build]:
    """Compile each launch of `op(*args, **kwargs)`, and of its backward if a tensor requires grad.

    Importing the package that is named like the operator's namespace must register the operator.
    Of an autotuner's configs, the first that fits the target's shared memory is returned, or with
    `every_config` all that do. It is an error if none fits.
    """
    if target not in TARGETS:
        raise ValueError(f"there is no target {target!r}. The targets are {', '.join(TARGETS)}")
    arguments = pickle.dumps(pytree.tree_map_only(torch.Tensor, _on_meta, (args, kwargs)))
    try:
        return _process().submit(_build, target, op.name(), arguments, every_config).result()
    except BrokenProcessPool as error:
        _process.cache_clear()  # so that the next operator gets a new process
        raise RuntimeError(f"compiling {op.name()} for {target} crashed the compiler") from error


@functools.cache
def _process() -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        process.submit(int).result()  # the process starts here, and inherits the environment
    return process


def _on_meta(t: torch.Tensor) -> torch.Tensor:
    meta = torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
    return meta.requires_grad_(t.requires_grad)


def _build(target: str, name: str, arguments: bytes, every_config: bool) -> list[Build]:
    import triton
    from triton.backends.compiler import GPUTarget

    importlib.import_module(name.partition("::")[0])
    # All that Triton asks of a driver until it launches. It keeps one cache for each "device".
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launches = _launches(overload(name), *pickle.loads(arguments))
    return [each for launch in launches for each in _compile(*launch, target, every_config)]


def _launches(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Launch]:
    launches: list[Launch] = []
    values, structure = pytree.tree_flatten((args, kwargs))
    tensors = tensors_in(values)

    def call(*traced: torch.Tensor) -> list[torch.Tensor]:
        given = iter(traced)
        replaced = [next(given) if torch.is_tensor(value) else value for value in values]
        args, kwargs = pytree.tree_unflatten(replaced, structure)
        return tensors_in(op(*args, **kwargs))

    def collect(graph: torch.fx.Graph) -> None:
        launches.extend(filter(None, map(internals.triton_launch, graph.nodes)))

    try:
        results = internals.with_graphs_shown(call, collect)(*tensors)
    except RuntimeError as error:
        if "no autograd formula was registered" not in str(error):
            raise
        results = internals.with_graphs_shown(call, collect)(*(t.detach() for t in tensors))
    if outputs := [t for t in results if t.requires_grad]:
        torch.autograd.backward(outputs, [torch.empty_like(t) for t in outputs])
    return launches


def _compile(
    kernel: Any, traced: dict[str, Any], written: list[str], target: str, every_config: bool
) -> Iterator[Build]:
    from triton.runtime import Autotuner

    configs: list[dict[str, Any]] = [{}]
    if isinstance(kernel, Autotuner):
        kernel, configs = kernel.fn, [config.all_kwargs() for config in kernel.configs]
    arguments = pytree.tree_map_only(torch.Tensor, _on_meta, traced)
    pointers = [p for p in kernel.params if torch.is_tensor(arguments.get(p.name))]
    limit, needs = SHARED_MEMORY[target] * 1024, []
    for config in configs:
        given = arguments | config
        compiled = kernel.run(**given, grid=(1,), warmup=True)
        code, shared = compiled.asm, compiled.metadata.shared
        needs.append(shared)
        if shared > limit:
            continue  # as an autotuner does
        text, binary = ("ptx", "cubin") if "ptx" in code else ("amdgcn", "hsaco")
        yield Build(
            f"{kernel.fn.__module__}.{kernel.__name__}",
            kernel.__name__,
            {p.name: given.get(p.name, p.default) for p in kernel.params if p.is_constexpr},
            written,
            sorted(p.name for p in pointers if not p.is_const),
            shared,
            code[text],
            code[binary],
        )
        if not every_config:
            break
    if min(needs) > limit:
        raise RuntimeError(
            f"{kernel.__name__} needs {min(needs):,} bytes of shared memory, but {target} has "
            f"{limit:,}. Use smaller tiles or fewer stages."
        )
