"""Find the other sizes at which an operator takes a sample, and keep its first call at each."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opwright import events
from opwright.auditing.calls import INDICES, Call, Change
from opwright.auditing.inputs.binding import MAX_ELEMENTS, Maker
from opwright.auditing.inputs.resizing import resized, shapes_at, sizes_of
from opwright.auditing.inputs.roles import integers
from opwright.auditing.inputs.values import generator, same_results, vary, widen
from opwright.auditing.inputs.work import BUDGET, work_of
from opwright.auditing.state import several_threads
from opwright.auditing.subject import Run, Subject
from opwright.auditing.verdicts import Avoided, Fault, Refused
from opwright.emulator.news import Effort

GRAIN = 32768
"""PyTorch gives a thread at least this many elements."""
_FEW_PROGRAMS = 64

Axis = Any
"""A size that can change: a parameter of the sample's function, or else the size itself."""
Sizes = Mapping[Axis, int]


@dataclass(frozen=True, eq=False)
class Variant:
    sizes: Sizes
    first: Run
    cost: float = 0
    """The emulator's share of the work of one call. See work.py."""

    @property
    def is_cheap(self) -> bool:
        """Whether it costs so little that more checks than need it may run it."""
        return self.cost <= BUDGET // 4

    @property
    def call(self) -> Call:
        return self.first.call

    @property
    def largest(self) -> int:
        """The number of elements in its largest input or output."""
        return max(_counts(self.first), default=0)


class Survey:
    """The variants of one sample that the operator, and the reference if any, accept."""

    def __init__(
        self, subject: Subject, first: Run, maker: Maker | None, is_valid: Callable[[Call], bool]
    ) -> None:
        self.subject, self.sample, self.maker, self.is_valid = subject, first.call, maker, is_valid
        self.axes: dict[Axis, int] = maker.sizes if maker else {n: n for n in sizes_of(first.call)}
        self.refusals: list[Refused] = []
        self.faults: list[Fault] = []
        self._tried: dict[frozenset[tuple[Axis, int]], Variant | None] = {}
        self._small: list[Variant] = []
        self._counts = _counts(first)
        self._powers: dict[Axis, list[int]] = {}
        """For each size, the power of it with which each input and output was seen to grow."""

        self.by_chance = not maker and all(map(self._runs_without_following, self.axes))
        """Whether an integer that equals a size, and is not named like one, does so by chance."""
        self.free = []
        for axis, size in self.axes.items():
            if [odd for odd in (7, 67) if self._add({axis: odd if odd != size else odd + 2})]:
                self.free.append(axis)
                self._add({axis: 1})
                self._add({axis: 32})
            else:
                self._add({axis: 2 * size})
        if len(self.free) < len(self.axes):  # Sizes may be tied by a ratio.
            for factor in (2, 3):
                self._add({axis: factor * size for axis, size in self.axes.items()})
        self.free.sort(key=self.axes.__getitem__)

        self._add(dict.fromkeys(self.free, 1))
        self.tiny = self._together(2, step=1)
        odd = self._together(5, step=2)
        self.medium = (
            self._affordable(35 if len(self.free) < 3 else 9)
            or self._add({axis: self.axes[axis] + 3 | 1 for axis in self.free})
            or odd
        )
        """The sample at odd sizes that are past a vector's width."""
        self.small = sorted(self._small, key=lambda variant: variant.call.numel)

    @cached_property
    def large(self) -> list[Variant]:
        """Each size alone, and all together: just past the usual largest block, and two grains."""
        found = [variant for axis in self.free for variant in self._along(axis)]
        found += self._grow(self.free, {}) if len(self.free) > 1 else []
        for axis in self.axes.keys() - self.free if not found else ():  # It may need a multiple.
            found += self._grow([axis], {}, multiple=self.axes[axis])
        return sorted(dict.fromkeys(found), key=lambda variant: variant.call.numel)

    @cached_property
    def empty(self) -> list[Call]:
        """Each size alone at 0. The operator has not been given these."""
        return [call for axis in self.free if (call := next(self.derive({axis: 0}), None))]

    def _along(self, axis: Axis) -> list[Variant]:
        # Many short rows take another path through a kernel than many long ones.
        others = [other for other in self.free if other != axis]
        short = {other: 5 + 2 * n for n, other in enumerate(others) if self.axes[other] > 16}
        grown = self._grow([axis], short) or self._grow([axis], {})
        for total in others if not grown else ():  # More segments need more rows.
            if len(together := self._grow([axis, total], {})) > 1:
                return together
        # One very long row, unless the budget ran out sooner.
        if grown and grown[-1].sizes[axis] < 2 * GRAIN < grown[-1].largest and grown[-1].is_cheap:
            longest = self._grow([axis], dict.fromkeys(others, 1))
            grown += [variant for variant in longest if variant.sizes[axis] > 2 * GRAIN]
        return grown

    def thin(self, axis: Axis, size: int) -> Variant | None:
        """The sample with this one size, and with the others small where that is accepted."""
        others = {other: min(self.axes[other], 2) for other in self.free if other != axis}
        variant = self.attempt({**others, axis: size}) or self.attempt({axis: size})
        return variant and replace(variant, cost=work_of(self.subject, variant.call).emulated)

    def derive(self, sizes: Sizes) -> Iterator[Call]:
        """Yield the valid calls at these sizes, without running the operator."""
        if self.maker:
            try:
                made = self.maker(sizes)
            except ValueError:
                return
            if made.spec == self.sample.spec:
                kind = Change.SIZE if all(sizes.values()) else Change.EMPTY
                call = replace(made, slots=self.sample.slots, changes=(kind,))
                yield from filter(self.is_valid, [call])
        elif sum(map(math.prod, shapes_at(self.sample, sizes).values())) <= 2 * MAX_ELEMENTS:
            for call in filter(
                self.is_valid, resized(self.sample, sizes, self.subject.seed, self.by_chance)
            ):
                yield call if self.subject.reference else self._unconfirmed(call)

    def _runs_without_following(self, size: Axis) -> bool:
        """Whether a larger tensor needs no larger integer, which then equals a size by chance."""
        likeliest = next(resized(self.sample, {size: 2 * size}, self.subject.seed), None)
        if likeliest is None or (call := likeliest.rival) is None:
            return True
        try:
            outputs = self.subject.run(call) if self.is_valid(call) else None
        except (Refused, Fault, Avoided):
            return False
        if self.subject.reference is not None:
            return same_results(outputs, self.subject.expected(call), rtol=0.05)
        return outputs is not None and not any(widen(t).isnan().any() for t in outputs.values())

    def _unconfirmed(self, call: Call) -> Call:
        """Without a reference, nothing says that the integers still mean what they should."""
        sample = self.sample
        moved = [i for i, value in integers(sample).items() if call.values[i] != value]
        moved = moved if call.rival and sample.tensors else []
        moved += [
            i
            for i, t in sample.operands.items()
            if t.dtype in INDICES and sample.slots[i].role != "data" and not t.equal(call.values[i])
        ]
        if not moved or not sample.inexact:
            return call
        return replace(call, guess=f"the derived values of {call.names(moved)} are valid")

    def attempt(self, sizes: Sizes) -> Variant | None:
        """Return the sample at these sizes, if it is accepted."""
        key = frozenset((axis, new) for axis, new in sizes.items() if self.axes[axis] != new)
        if key and key not in self._tried and not self._is_too_large(sizes):
            variant = self._tried[key] = self._attempt(sizes)
            if variant and len(key) == 1:
                self._learn(*next(iter(key)), _counts(variant.first))
        return self._tried.get(key)

    def _learn(self, axis: Axis, size: int, counts: list[int]) -> None:
        if size > self.axes[axis] > 0:
            pairs = zip(self._counts, counts, strict=False)
            growth = [max(new, 1) / max(old, 1) for old, new in pairs]
            self._powers[axis] = [round(math.log(g, size / self.axes[axis])) for g in growth]

    def _is_too_large(self, sizes: Sizes) -> bool:
        """An output can grow much faster than the inputs, and the call must not be made to see."""
        counts: list[float] = list(self._counts)
        for axis in sizes.keys() & self._powers.keys():
            factors = ((sizes[axis] / self.axes[axis]) ** power for power in self._powers[axis])
            counts = [count * factor for count, factor in zip(counts, factors, strict=False)]
        return max(counts, default=0) > max([MAX_ELEMENTS, *(2 * n for n in self._counts)])

    def _attempt(self, sizes: Sizes) -> Variant | None:
        refused, fault = None, None
        for call in self.derive(sizes):
            try:
                with several_threads() if call.numel > GRAIN else nullcontext():
                    return Variant(sizes, self.subject.record(call, what="another size"))
            except Refused as refusal:
                refused = refusal
                self.subject.confirm_alive()
            except Fault as found:
                fault = fault or found
            except Avoided:
                return None
        if fault:
            self.faults.append(fault)
        elif refused:
            self.refusals.append(refused)
        return None

    def _add(self, sizes: Sizes) -> Call | None:
        variant = self.attempt(sizes)
        if variant and variant not in self._small:
            self._small.append(variant)
        return variant.call if variant else None

    def _affordable(self, first: int) -> Call | None:
        """Most checks run this call many times. If it has many Triton programs, the smallest sizes,
        which are usually those of a batch, keep their values."""
        for kept in range(max(len(self.free) - 2, 1)):
            with events.collected(Effort) as efforts:
                call = self._together(first, step=2, kept=kept)
            if sum(effort.programs for effort in efforts) <= _FEW_PROGRAMS:
                break
        return call

    def _together(self, first: int, step: int, kept: int = 0) -> Call | None:
        """Change every free size at once, keeping them distinct and in order."""
        sizes = {axis: first + step * rank for rank, axis in enumerate(self.free) if rank >= kept}
        if all(self.axes[axis] == new for axis, new in sizes.items()):
            return vary(self.sample, generator(self.subject.seed))
        return self._add(sizes)

    def _grow(self, group: list[Axis], others: Sizes, multiple: int = 0) -> list[Variant]:
        """Measure two small sizes, and from them tell how far the budget reaches."""

        def at(power: int) -> Variant | None:
            sizes = {axis: power + 3 + 2 * rank for rank, axis in enumerate(group)}
            if multiple:
                sizes = {group[0]: (power // multiple + 1) * multiple}
            return self.attempt({**others, **sizes})

        power = 128 if len(group) == 1 else 16 if len(group) == 2 else 8
        low, high = at(power // 2), at(power)
        if low is None or high is None:
            return [variant for variant in (low, high) if variant]
        works = [work_of(self.subject, variant.call) for variant in (low, high)]
        work, emulated = (_extrapolation(*pair) for pair in zip(*works, strict=True))
        largest = _extrapolation(low.largest, high.largest)
        doublings = 0
        while power << doublings < 2 * GRAIN:
            past_a_block = power << doublings >= 1024
            if work(doublings + 1) > BUDGET * (1 if past_a_block else 4):
                break
            # A square grows too fast to wait for a long side, and its work faster still.
            enough = past_a_block or largest(doublings + 1) > 3 * largest(doublings)
            if largest(doublings) > (2 * GRAIN if enough else MAX_ELEMENTS // 4):
                break
            doublings += 1
        # The operator may refuse a size above its limit, so look for the largest that it takes.
        while at(power << doublings) is None:
            doublings -= 1
        steps = {doublings, min(doublings, (1024 // power).bit_length() - 1)}
        variants = {step: at(power << step) for step in sorted(steps)}
        return [replace(v, cost=emulated(n)) for n, v in variants.items() if v]


def _counts(run: Run) -> list[int]:
    return [t.numel() for t in (*run.call.operands.values(), *run.outputs.values())]


def _extrapolation(low: int, high: int) -> Callable[[int], float]:
    """Return a count after some doublings of a size, given it before and after one doubling."""
    growth = max(high - low, 0)
    # The part that grows is at least linear. A fixed part, such as overhead, hides a higher power.
    ratio = 2 ** math.ceil(math.log2(max(high / max(low, 1), 2)) - 0.1)
    return lambda doublings: high + growth * ratio * (ratio**doublings - 1) / (ratio - 1)
