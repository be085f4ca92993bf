"""How it is timed: check first, then interleave the rivals, and compare their medians."""

import itertools
import random
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import MB, Case, Step, rivals

RIVALS = ("eager", "inductor", "limit")
TURN_SECONDS = 0.004


def check(name: str, results: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    """Compare with float64. The bound is relative to the largest value, since sums cancel."""
    for actual, exact in zip(results, expected, strict=True):
        bound = 16 * torch.finfo(actual.dtype).eps if actual.dtype == torch.float32 else 2**-6
        error = ((actual - exact).abs().max() / exact.abs().max().clamp(min=1)).item()
        if not error <= (bound if name not in RIVALS else 10 * bound):
            raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}")


def seconds_per_call(step: Step, calls: int, device: str) -> float:
    if device == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls
    began = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - began) / calls


def peak_bytes(step: Step, device: str) -> int:
    """The most that one call holds in PyTorch's allocator, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.kineto_results.events() if profile.kineto_results else []
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


def interleave(steps: dict[str, Step], rounds: int, device: str) -> dict[str, list[float]]:
    """In each round every rival has one turn, in a new order, so drift hits them all alike."""
    calls = {
        name: max(2, round(TURN_SECONDS / min(seconds_per_call(step, 2, device) for _ in range(3))))
        for name, step in steps.items()
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for seed in range(rounds):
        for name in random.Random(seed).sample(list(steps), len(steps)):
            steps[name]()  # so that it does not pay for what the last rival left in the cache
            times[name].append(seconds_per_call(steps[name], calls[name], device))
    return times


def measure(case: Case, device: str, rounds: int) -> list[dict[str, Any]]:
    """Return one result for each template that has the case's operator on this device."""
    torch.manual_seed(0)
    torch.set_num_threads(case.threads)
    steps, expected = rivals(case, device)
    for name in steps.keys() - {"limit"}:
        check(name, steps[name](), expected)
    del expected
    times = interleave(steps, rounds, device)

    def ratio(ours: list[float], theirs: list[float]) -> dict[str, float]:
        low, _, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
        return {
            "ratio": statistics.median(ours) / statistics.median(theirs),
            "low": low,
            "high": high,
        }

    return [
        {
            "template": name,
            "operator": case.operator,
            "work": "forward and backward" if case.backward else "forward",
            "dtype": str(case.dtype).removeprefix("torch."),
            "shape": case.shape,
            "transposed": case.transposed,
            "threads": case.threads,
            "output_mb": case.output_bytes / MB,
            "microseconds": statistics.median(ours) * 1e6,
            "gb_per_second": case.bytes_moved / statistics.median(ours) / 1e9,
            "versus": {rival: ratio(ours, times[rival]) for rival in RIVALS if rival in times},
            "peak_mb": peak_bytes(steps[name], device) / MB,
            "eager_peak_mb": peak_bytes(steps["eager"], device) / MB,
        }
        for name, ours in times.items()
        if name not in RIVALS
    ]
