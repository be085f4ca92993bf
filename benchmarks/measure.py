"""How one case is measured: check each rival's result, then time them against each other."""

import itertools

import torch
from torch import Tensor

from benchmarks.cases import MB, Case
from benchmarks.rivals import Step, rivals
from benchmarks.tables import RIVAL_NAMES, Result
from opwright import timing


def check(name: str, results: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    """Compare with float64. The bound is relative to the largest value, since sums cancel."""
    for actual, exact in zip(results, expected, strict=True):
        bound = 16 * torch.finfo(actual.dtype).eps if actual.dtype == torch.float32 else 2**-6
        actual, exact = actual.double(), exact.double()
        error = ((actual - exact).abs().max() / exact.abs().max().clamp(min=1)).item()
        if not error <= (bound if name not in RIVAL_NAMES else 10 * bound):
            raise AssertionError(f"{name} is wrong: its relative error is {error:.2g}")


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
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def measure(case: Case, device: str, rounds: int) -> list[Result]:
    """Return one result for each template that has the case's operator on this device.

    A result has no "microseconds" if its own times were not steady. A rival whose times were not
    is named in "unsteady", and has no ratio.
    """
    torch.manual_seed(0)
    torch.set_num_threads(case.threads)
    steps, expected = rivals(case, device)
    for name in steps.keys() - {"limit", "dense"}:  # those two compute something else
        check(name, steps[name](), expected)
    del expected
    pause = 0.01 * ("onnxruntime" in steps)  # it has threads of its own
    timings = timing.compare(steps, device=device, rounds=rounds, pause=pause)

    def figures(name: str) -> Result:
        if not (seconds := timings.seconds.get(name)):
            return {}
        ratios = {rival: timings.ratio(name, rival) for rival in RIVAL_NAMES if rival in steps}
        return {
            "microseconds": seconds * 1e6,
            "gb_per_second": case.bytes_moved / seconds / 1e9,
            "versus": {
                rival: {"ratio": ratio.value, "low": ratio.low, "high": ratio.high}
                for rival, ratio in ratios.items()
                if ratio
            },
            "unsteady": [rival for rival, ratio in ratios.items() if not ratio],
            "page_faults": {each: timings.page_faults[each] for each in (name, *ratios)},
            "peak_mb": peak_bytes(steps[name], device) / MB,
            "eager_peak_mb": peak_bytes(steps["eager"], device) / MB,
        }

    return [
        {
            "template": name,
            "operator": case.operator,
            "work": "forward and backward" if case.backward else "forward",
            "dtype": str(case.dtype).removeprefix("torch."),
            "shape": case.shape,
            "transposed": case.transposed,
            "notes": case.notes,
            "threads": case.threads,
            "output_mb": case.output_bytes / MB,
            **figures(name),
        }
        for name in steps
        if name not in RIVAL_NAMES
    ]
