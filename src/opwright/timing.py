"""Times functions against each other, and gives no figure that a busy machine has spoilt."""

import contextlib
import random
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

__all__ = ["TOO_BUSY", "Ratio", "Timings", "compare"]

TOO_BUSY = "no figure, because other programs were using the machine. Run this again to get one"

TURN_SECONDS = 0.004
MAX_SPREAD = 0.12  # half the interquartile range of a rival's turns, over their median
MAX_WAITING = 0.2  # the time that this process's threads waited for a core, over the time passed


@dataclass(frozen=True)
class Ratio:
    """One median over another, with the quartiles of the rounds' own ratios."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Timings:
    """What `compare` measured. It is true if every rival was steady.

    `rounds` has the seconds that one call took in each round, and `page_faults` has those of one
    call, both by name. A rival that was not steady is missing from `rounds` and from `seconds`.
    """

    rounds: dict[str, list[float]]
    page_faults: dict[str, float]

    def __bool__(self) -> bool:
        return self.rounds.keys() == self.page_faults.keys()

    @property
    def seconds(self) -> dict[str, float]:
        """The median time of one call, by name."""
        return {name: statistics.median(times) for name, times in self.rounds.items()}

    def ratio(self, ours: str, theirs: str) -> Ratio | None:
        """The time of `ours` over that of `theirs`, or None if either was not steady."""
        for name in (ours, theirs):
            if name not in self.page_faults:
                raise KeyError(f"{name!r} is none of the rivals: {', '.join(self.page_faults)}")
        if ours not in self.rounds or theirs not in self.rounds:
            return None
        pairs = zip(self.rounds[ours], self.rounds[theirs], strict=True)
        low, _, high = statistics.quantiles([a / b for a, b in pairs])
        return Ratio(self.seconds[ours] / self.seconds[theirs], low, high)

    def text(self, ours: str, theirs: str) -> str:
        """That ratio as a sentence, or the reason that there is none."""
        if not (ratio := self.ratio(ours, theirs)):
            return f"{ours} against {theirs}: {TOO_BUSY}"
        digits = 0 if ratio.value >= 10 else 1 if ratio.value >= 2 else 2
        return f"{ours} takes {ratio.value:.{digits}f} times as long as {theirs}"


def compare(
    rivals: Mapping[str, Callable[[], object]],
    *,
    device: str = "cpu",
    rounds: int = 15,
    attempts: int = 4,
    pause: float = 0.0,
) -> Timings:
    """Time each of `rivals`, which are functions with no arguments, by name.

    In each round every rival has one turn, in a new order, so that drift hits them all alike. If
    the turns of one spread widely, or other programs took the cores, all are measured again.

    :param device: where the work is queued. On "cuda", a turn is timed with device events.
    :param attempts: how many times to measure, at most. The steadiest attempt is returned.
    :param pause: seconds to sleep before each turn. A thread pool spins for a while after its work,
        so this is needed if the rivals use different pools.
    """
    if not rivals or rounds < 3 or attempts < 1:
        raise ValueError("compare needs at least one rival, three rounds and one attempt")
    for name, rival in rivals.items():
        if not callable(rival):
            raise TypeError(f"{name!r} is a {type(rival).__name__}: pass `lambda: f(x)`, not f(x)")
    on_gpu = str(device).startswith("cuda")
    tried = []
    for attempt in range(attempts):
        time.sleep(0.25 * attempt)  # whatever disturbed the last one may pass
        tried.append(_attempt(rivals, on_gpu, rounds, pause))
        if tried[-1]:
            break
    return max(tried, key=lambda timings: len(timings.rounds))


def _attempt(
    rivals: Mapping[str, Callable[[], object]], on_gpu: bool, rounds: int, pause: float
) -> Timings:
    calls = {
        name: max(1, round(TURN_SECONDS / min(_turn(rival, 1, on_gpu)[0] for _ in range(3))))
        for name, rival in rivals.items()
    }
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in rivals}
    waited, began = _seconds_waited(), time.perf_counter()
    for seed in range(rounds):
        for name in random.Random(seed).sample(list(rivals), len(rivals)):
            time.sleep(pause)
            rivals[name]()  # so that it does not pay for what the last rival left in the cache
            turns[name].append(_turn(rivals[name], calls[name], on_gpu))
    awake = time.perf_counter() - began - pause * rounds * len(rivals)
    # A steady neighbour gives steady times that are wrong, so their spread alone is not enough.
    crowded = _seconds_waited() - waited > MAX_WAITING * awake
    times = {name: [seconds for seconds, _ in each] for name, each in turns.items()}
    return Timings(
        {name: each for name, each in times.items() if not crowded and _is_steady(each)},
        {name: statistics.median(faults for _, faults in each) for name, each in turns.items()},
    )


def _is_steady(times: list[float]) -> bool:
    low, median, high = statistics.quantiles(times)
    return (high - low) / 2 <= MAX_SPREAD * median


def _turn(rival: Callable[[], object], calls: int, on_gpu: bool) -> tuple[float, float]:
    """Return the seconds and the page faults of one call, as the mean of `calls`."""
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    stop = _gpu_clock() if on_gpu else _cpu_clock()
    for _ in range(calls):
        rival()
    seconds = max(stop(), 1e-9)
    return seconds / calls, (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / calls


def _cpu_clock() -> Callable[[], float]:
    began = time.perf_counter()
    return lambda: time.perf_counter() - began


def _gpu_clock() -> Callable[[], float]:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def stop() -> float:
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    start.record()
    return stop


def _seconds_waited() -> float:
    """How long this process's threads have been ready to run but had no core. Only Linux says."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9
