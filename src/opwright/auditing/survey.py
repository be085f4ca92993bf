"""Find the other sizes at which an operator takes a sample."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opwright.auditing.calls import Call
from opwright.auditing.resizing import Sizes, integers, resize, sizes_of
from opwright.auditing.values import generator, vary
from opwright.auditing.verdicts import Unsupported, brief

if TYPE_CHECKING:
    from opwright.auditing.subject import Subject

GRAIN = 32768
"""PyTorch gives a thread at least this many elements."""

_SLOW_CALL_SECONDS = 0.1
_MAX_ELEMENTS = 2**20


@dataclass
class Variant:
    call: Call
    sizes: Sizes
    largest: int
    """The number of elements in its largest input or output."""
    slow: bool


class Survey:
    """The variants of one sample that the operator, and the reference if any, accept."""

    def __init__(self, subject: "Subject", sample: Call) -> None:
        self.subject = subject
        self.sample = sample
        self.refusals: list[Unsupported] = []
        self.variants: list[Variant] = []
        self._tried: dict[tuple[tuple[int, int], ...], Variant | None] = {}

        # A factory's sizes are integer arguments.
        self.sizes = sizes_of(sample)
        if not sample.tensors:
            self.sizes = sorted({value for value in integers(sample).values() if 1 < value < 1024})

        self.free = []
        for size in self.sizes:
            if [odd for odd in (7, 67) if self._add({size: odd if odd != size else odd + 2})]:
                self.free.append(size)
                self._add({size: 1})
                self._add({size: 32})
            else:
                self._add({size: 2 * size})
        if self.free != self.sizes:  # Sizes may be tied by a ratio.
            for factor in (2, 3):
                self._add({size: factor * size for size in self.sizes})

        self._add(dict.fromkeys(self.free, 1))
        self.tiny = self._together(2, step=1)
        self.odd = self._together(5, step=2)
        self.medium = self._together(35 if len(self.free) < 3 else 9, step=2) or self.odd
        self.small = sorted((v.call for v in self.variants), key=lambda call: call.numel)
        self._grown = False

    def grow(self) -> list[Variant]:
        """Add variants past two thread grains, and return every variant, smallest first."""
        if not self._grown:
            self._grown = True
            groups = [[size] for size in self.free] + [self.free] * (len(self.free) > 1)
            for group in groups:
                self._grow(group)
            self.variants.sort(key=lambda variant: variant.call.numel)
        return self.variants

    def attempt(self, sizes: Sizes) -> Variant | None:
        """Return the sample at these sizes, if it is accepted."""
        key = tuple(sorted((old, new) for old, new in sizes.items() if old != new))
        if key and key not in self._tried:
            self._tried[key] = self._attempt(sizes)
        return self._tried.get(key)

    def _attempt(self, sizes: Sizes) -> Variant | None:
        if "sizes" in self.subject.crashed:
            return None
        elements = 0
        for t in self.sample.tensors.values():
            elements += t.new_empty([sizes.get(n, n) for n in t.shape], device="meta").numel()
        if elements > max(_MAX_ELEMENTS, 2 * self.sample.numel):
            return None
        refused = None
        for follow in (True, False) if integers(self.sample) else (False,):
            call = resize(self.sample, sizes, generator(self.subject.seed), follow)
            if call is None:
                continue
            self.subject.announce(call, "sizes")
            if not self.subject.valid_size(call):
                continue
            start = time.process_time()
            try:
                outputs = self.subject.invoke(call.copy())
            except Exception as error:
                refused = Unsupported(f"another size raises {brief(error)}", call)
                continue
            slow = time.process_time() - start > _SLOW_CALL_SECONDS
            counts = [t.numel() for t in (*call.tensors.values(), *outputs.values())]
            return Variant(call, sizes, max(counts, default=0), slow)
        if refused and all(sizes.values()):
            self.refusals.append(refused)
        return None

    def _add(self, sizes: Sizes) -> Call | None:
        variant = self.attempt(sizes)
        if variant and all(variant is not other for other in self.variants):
            self.variants.append(variant)
        return variant.call if variant else None

    def _together(self, first: int, step: int) -> Call | None:
        """Change every free size at once, keeping them distinct and in order."""
        sizes = {size: first + step * rank for rank, size in enumerate(self.free)}
        if all(old == new for old, new in sizes.items()):
            return vary(self.sample, generator(self.subject.seed))
        return self._add(sizes)

    def _grow(self, group: list[int]) -> None:
        reached = None
        power = 256 if len(group) == 1 else 16
        while power <= 4 * GRAIN:
            variant = self.attempt({size: power + 3 + 2 * rank for rank, size in enumerate(group)})
            if variant is None:
                break
            reached = variant
            if power == 1024:  # Just past the usual largest block.
                self._add(variant.sizes)
            if variant.slow or variant.largest > 2 * GRAIN:
                break
            power *= 2
        if reached:
            self._add(reached.sizes)
