"""Global state: what the audit sets while it runs, and puts back afterwards."""

import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import torch

from opwright.auditing.lazy_cuda import without_starting_cuda
from opwright.internals import allow_tf32_in_cudnn, poisoned_memory

T = TypeVar("T")

# The settings belong to the whole process, so audits in several threads take turns.
_turn = threading.RLock()


def seed_everything(seed: int) -> None:
    """Seed each global generator that a kernel is likely to draw from."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    seed_all_but_torch(seed)


def seed_all_but_torch(seed: int) -> None:
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed % 2**32)


def quietly(work: Callable[[], T]) -> T:
    """Return `work()`, run in isolation and with warnings from C++ silenced too.

    Under `torch.ops` those go straight to stderr. A tensor method turns them into Python warnings
    for as long as it runs, so the work is done inside a callback of one.
    """
    results = []

    def callback(element: float) -> float:
        results.append(work())
        return element

    with isolated():
        torch.zeros(1, device="cpu").apply_(callback)
    return results[0]


@contextmanager
def isolated() -> Iterator[None]:
    """Run under known settings, quietly, and leave the caller's as they were."""
    with _turn, ExitStack() as stack:
        stack.enter_context(without_starting_cuda())
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for gpu in range(gpus):
            stack.enter_context(_keeping_generator(gpu))
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())

        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # That does not reach the compiler's trace, which pytest would print as empty lines.
        trace = logging.getLogger("torch.__trace")
        stack.callback(setattr, trace, "disabled", trace.disabled)
        trace.disabled |= "TORCH_TRACE" not in os.environ

        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        _without_tf32(stack)
        stack.enter_context(poisoned_memory(True))
        yield


@contextmanager
def _keeping_generator(gpu: int) -> Iterator[None]:
    state = torch.cuda.get_rng_state(gpu)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # After a crash on the GPU, the report must still come out.
            torch.cuda.set_rng_state(state, gpu)


def _without_tf32(stack: ExitStack) -> None:
    """TF32, which is cuDNN's default, rounds far more than the float32 tolerance allows."""
    with suppress(RuntimeError):  # These getters raise once `fp32_precision` has been set.
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        if torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32:
            stack.callback(allow_tf32_in_cudnn, True)
            allow_tf32_in_cudnn(False)


@contextmanager
def several_threads() -> Iterator[None]:
    """Make sure that a kernel's parallel loop is really split."""
    if torch.get_num_threads() > 1:
        yield
        return
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(1)
