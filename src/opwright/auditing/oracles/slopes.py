"""Test a claimed derivative against finite differences, without being fooled by kinks or noise.

One random direction tests every element of an input at once. If the claim is off along it, the
direction is halved until one element is to blame. That element is reported only if several step
sizes, from both sides, agree with each other and not with the claim.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Function, Outputs
from opwright.auditing.inputs.values import (
    generator,
    impose,
    magnitude,
    matrix_structure,
    narrow,
    signed,
    widen,
)
from opwright.auditing.oracles.compare import coarsest, metadata_mismatch
from opwright.auditing.verdicts import Mismatch, NotRun, Refused

# Relative steps, by the size of the dtype. The best for smooth functions comes first.
_STEPS = {8: (1e-5, 1e-6, 1e-4, 1e-3, 1e-2), 4: (4e-3, 1e-3, 1.6e-2, 6.4e-2), 2: (0.1, 0.05, 0.2)}
_FLOAT32_EPS = torch.finfo(torch.float32).eps


class _Estimate(NamedTuple):
    step: float
    slope: float
    kink: float
    """How much the slopes on the two sides differ."""
    rounding: float


def weights_for(outputs: Outputs, seed: int) -> Outputs:
    """Return a random gradient for each output, 0 where the output is not finite."""
    rng = generator(seed + 1)
    return {
        name: narrow(signed(widen(t), rng) * widen(t).isfinite(), t).contiguous()
        for name, t in outputs.items()
    }


def weigh(outputs: Outputs, weights: Outputs) -> float:
    """Return the sum of the outputs, each element times its weight."""
    total = 0.0
    for name in weights.keys() & outputs.keys():
        w = widen(weights[name])
        total += (w * widen(outputs[name]))[w != 0].sum().item()
    return total


def random_direction(x: Tensor, seed: int) -> Tensor:
    """Return a direction for `widen(x)` in scale with it, that keeps a matrix's structure."""
    wide = widen(x)
    scale = wide.abs() + (magnitude(x) / 10 or 1.0)
    direction = torch.where(wide.isfinite(), scale * signed(wide, generator(seed + 2)), 0.0)
    return impose(matrix_structure(x), direction).contiguous()


class SlopeTest:
    """Finite differences of `weigh(function(call), weights)` in the argument at `index`."""

    def __init__(self, function: Function, call: Call, index: int, weights: Outputs) -> None:
        self.function = function
        self.call = call
        self.index = index
        self.x = call.values[index]
        self.weights = {name: widen(w) for name, w in weights.items()}
        self.centre = {name: t.detach().clone() for name, t in function(call).items()}
        outputs = [self.centre[name] for name in weights]
        self.finite = all(widen(t).isfinite().all() for t in (*outputs, *call.inexact.values()))
        dtype = coarsest([self.x, *outputs])
        self.eps = torch.finfo(dtype).eps
        self.steps = _STEPS[max(2, dtype.itemsize)]
        typical_slope = max(map(magnitude, outputs), default=0.0) / (magnitude(self.x) or 1.0)
        self.floor = max(1e-5, self.eps) * typical_slope + max(1e-7, min(100 * self.eps, 1e-2))

    def refute(
        self, claim: Callable[[Tensor], float], seed: int, each_element: bool = False
    ) -> Mismatch | None:
        """Look for an element at which `claim(direction)` is not the derivative."""
        direction = random_direction(self.x, seed)
        symmetric = matrix_structure(self.x) == "symmetric"
        elements = direction.flatten().nonzero().flatten()
        if not len(elements):
            return None
        pending = list(elements.split(1)) if each_element else [elements]
        budget = len(pending) + 24 + 3 * math.ceil(math.log2(len(elements)))
        confirmed = False
        while pending and budget:
            budget -= 1
            group = pending.pop()
            chosen = torch.zeros_like(direction, dtype=torch.bool)
            chosen.view(-1)[group] = True
            part = direction * (chosen | chosen.mT if symmetric else chosen)
            claimed = claim(part)
            estimates = self._estimates_unless(claimed, part)
            if estimates is None:
                confirmed = True
            elif len(group) > 1:
                pending += group.chunk(2)
            elif (slope := self._certain_slope(estimates, claimed, part)) is not None:
                length = direction.view(-1)[group].item()
                where = [int(i) for i in torch.unravel_index(group[0], direction.shape)]
                name = self.call.slots[self.index].name + (str(where) if where else "")
                return Mismatch(
                    f"derivative in {name} = {slope / length:.5g}, by finite differences",
                    f"{claimed / length + 0.0:.5g}",
                )
        if not confirmed:
            raise NotRun("finite differences are too noisy, or not finite, at these values")
        return None

    def _estimates_unless(self, claimed: float, direction: Tensor) -> list[_Estimate] | None:
        """Return an estimate for each step, or None as soon as one bears the claim out."""
        estimates = []
        for step in self.steps:
            if estimate := self._estimate(direction, step):
                allowed = 2e-4 * abs(estimate.slope) + estimate.rounding
                if abs(estimate.slope - claimed) <= allowed + 1e-9 * direction.norm().item():
                    return None
                estimates.append(estimate)
        return estimates

    def _estimate(self, direction: Tensor, step: float) -> _Estimate | None:
        sides = []
        for sign in (1, -1):
            moved = narrow(widen(self.x) + sign * step * direction, self.x)
            try:
                result = self.function(self.call.swap({self.index: moved}))
            except Refused:
                return None  # The step left the operator's domain.
            if metadata_mismatch(result, self.centre):
                return None
            sides.append({name: widen(result[name]).clone() for name in self.weights})
        up = down = squares = 0.0
        for name, w in self.weights.items():
            above, centre, below = sides[0][name], widen(self.centre[name]), sides[1][name]
            moved = (w != 0) & ((above != centre) | (below != centre))
            up += (w * (above - centre))[moved].sum().item() / step
            down += (w * (centre - below))[moved].sum().item() / step
            squares += (w * centre)[moved].square().sum().item()
        slope = (up + down) / 2
        rounding = self.eps / step * (math.sqrt(squares) + abs(slope))
        return _Estimate(step, slope, abs(up - down), rounding) if math.isfinite(slope) else None

    def _certain_slope(
        self, estimates: list[_Estimate], claimed: float, direction: Tensor
    ) -> float | None:
        """Return the slope if it is clear, and clearly not the claimed one."""
        if not math.isfinite(claimed) and not self.finite:
            return None
        if len(estimates) < len(self.steps) - 1:
            return None
        estimates = sorted(estimates)
        floor = self.floor * direction.norm().item()
        for position, (fine, coarse) in enumerate(pairwise(estimates)):
            gap = abs(fine.slope - claimed) if math.isfinite(claimed) else abs(fine.slope)
            spread = abs(fine.slope - coarse.slope)
            if spread + fine.kink > 0.1 * abs(fine.slope) + 4 * fine.rounding + floor:
                continue
            if (
                gap
                <= 10 * spread + 4 * (fine.kink + fine.rounding) + 2e-3 * abs(fine.slope) + floor
            ):
                continue
            # A finer step outranks these two, unless float32 arithmetic inside explains it.
            noise = 4 * fine.rounding * fine.step * max(1.0, _FLOAT32_EPS / self.eps)
            finer = estimates[:position]
            if all(abs(e.slope - fine.slope) <= gap / 2 + noise / e.step for e in finer):
                return fine.slope
        return None
