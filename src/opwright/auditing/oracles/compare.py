"""Decide whether two results differ by more than rounding explains."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from opwright.auditing.calls import FLOATS, Call, Function, Outputs, dtype_name
from opwright.auditing.inputs.values import bits, generator, magnitude, narrow, uniform, widen
from opwright.auditing.verdicts import Mismatch, NotRun, Refused

# For each dtype: the relative tolerance, and the absolute one for inputs of size 1 or more.
_TOLERANCES = {
    torch.float64: (1e-6, 1e-7),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (8e-3, 1e-3),
    torch.bfloat16: (3e-2, 4e-3),
}
_EIGHT_BITS = (0.13, 0.02)


def coarsest(tensors: Iterable[Tensor], default: torch.dtype = torch.float64) -> torch.dtype:
    """Return the floating dtype with the fewest digits."""
    dtypes = [t.dtype.to_real() if t.is_complex() else t.dtype for t in tensors if _is_inexact(t)]
    return max([default, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def _is_inexact(t: Tensor) -> bool:
    return t.is_complex() or (t.is_floating_point() and "_x2" not in str(t.dtype))


def metadata_mismatch(got: Outputs, expected: Outputs, dtypes: bool = True) -> Mismatch | None:
    if len(got) != len(expected):
        return Mismatch(f"{len(expected)} results", f"{len(got)} results")
    for (name, a), b in zip(got.items(), expected.values(), strict=True):
        if a.shape != b.shape:
            return Mismatch(f"{name} of shape {list(b.shape)}", f"shape {list(a.shape)}")
        if (dtypes and a.dtype != b.dtype) or a.is_complex() != b.is_complex():
            return Mismatch(f"{name} of dtype {dtype_name(b.dtype)}", dtype_name(a.dtype))
    return None


def _may_overflow(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """A narrow dtype's largest value is where a cast saturates, so it must be met exactly."""
    largest = torch.finfo(dtype).max
    saturated = (wanted.abs() == largest) & (dtype.itemsize <= 2)
    return ~(wanted.abs() < 0.99 * largest) & ~saturated


def not_finite(got: Outputs, expected: Outputs) -> Mismatch | None:
    """Find a NaN or an infinity in place of a number that fits. No rounding explains that."""
    for (name, a), b in zip(got.items(), expected.values(), strict=True):
        if _is_inexact(a):
            actual, wanted = widen(a), widen(b).to(a.device)
            wrong = ~actual.isfinite() & ~_may_overflow(wanted, a.dtype)
            if wrong.any():
                return _describe(name, actual, wanted, wrong)
    return None


@dataclass(frozen=True)
class Comparer:
    rtol: float | None = None
    atol: float | None = None
    strict: bool = False
    """Whether the tolerance shrinks with a small result, and with a small update in place."""

    def __call__(
        self,
        got: Outputs,
        oracle: Function,
        call: Call,
        dtypes: bool = True,
        precision: torch.dtype = torch.float64,
        move_zeros: bool = False,
    ) -> Mismatch | None:
        """Compare with `oracle(call)`, allowing for ties, jumps and ill conditioning.

        A zero has no rounding error, so ties between zeros are excused only with `move_zeros`.
        """
        expected = oracle(call)
        if not self.plainly(got, expected, call, dtypes, precision):
            return None
        if not metadata_mismatch(got, expected, dtypes):
            codes = [t.itemsize == 1 for t in got.values()]
            pick = (dict(compress(outputs.items(), codes)) for outputs in (got, expected))
            if mismatch := not_finite(*pick):  # No tie between two codes makes a NaN.
                return mismatch
        precision = coarsest(call.inexact.values(), precision)
        noise = _sensitivity(oracle, call, expected, precision, False, move_zeros)
        if noise is None:
            return None
        mismatch = self.plainly(got, expected, call, dtypes, precision, noise)
        if mismatch and precision.itemsize < 4:
            # A rounded intermediate can carry a few elements over a threshold that is farther off.
            wide = _sensitivity(oracle, call, expected, precision, True, move_zeros)
            if wide is None or not self.plainly(
                got, expected, call, dtypes, precision, noise, wide
            ):
                return None
        return mismatch

    def plainly(
        self,
        got: Outputs,
        expected: Outputs,
        call: Call,
        dtypes: bool = True,
        precision: torch.dtype = torch.float64,
        noise: Outputs | None = None,
        wide_noise: Outputs | None = None,
    ) -> Mismatch | None:
        """Compare within the tolerance of the coarsest dtype involved."""
        if mismatch := metadata_mismatch(got, expected, dtypes):
            return mismatch
        for (name, a), (key, b) in zip(got.items(), expected.items(), strict=True):
            b = b.to(a.device)
            if a.dtype == b.dtype and bits(a).equal(bits(b)):
                continue
            inexact = _is_inexact(a)
            actual, wanted = widen(a), widen(b)
            allowed = torch.zeros_like(wanted)
            if inexact:
                dtype = coarsest([a, b, *call.inexact.values()], precision)
                allowed = self._allowance(name, wanted, dtype, call)
            wrong = ~((actual - wanted).abs() <= allowed)
            if a.dtype == b.dtype and not inexact:  # float64 cannot hold every int64.
                wrong = bits(a) != bits(b)
            if inexact:
                wrong &= ~(_may_overflow(wanted, a.dtype) & ~actual.isfinite())
            if noise is not None and wrong.any():
                moves = noise[key].to(a.device)
                wrong &= ~((actual - wanted).abs() <= allowed + 4 * (moves + moves.median()))
                wrong &= moves.isfinite()
                # A few nudges do not find every element that a tie or a jump can reach.
                if wrong.sum() <= (moves > 10 * allowed).sum():
                    continue
                few = min(wrong.numel() // 2, max(2, wrong.numel() // 20))
                if wide_noise is not None and wrong.sum() <= few:
                    wrong &= ~((actual - wanted).abs() <= 2 * wide_noise[key].to(a.device))
            if wrong.any():
                return _describe(name, actual, wanted, wrong)
        return None

    def but_for_signs(self, got: Outputs, expected: Outputs, call: Call) -> bool:
        """Whether whole rows or columns have the other sign, and all else is roughly the same."""
        if metadata_mismatch(got, expected, dtypes=False):
            return False

        def roughly(a: Tensor, b: Tensor) -> bool:
            return magnitude(widen(a) - widen(b)) <= 0.05 * magnitude(b)

        flipped = False
        for a, b in zip(got.values(), expected.values(), strict=True):
            if roughly(a, b := b.to(a.device)):
                continue
            dims = (-1, -2) if a.ndim > 1 and a.dtype in FLOATS else ()
            signs = [(widen(a) * widen(b)).sum(dim, keepdim=True).sign() for dim in dims]
            if not any(roughly(a * sign, b) for sign in signs):
                return False
            flipped = True
        return flipped

    def _allowance(self, name: str, wanted: Tensor, dtype: torch.dtype, call: Call) -> Tensor:
        rtol, atol = _TOLERANCES.get(dtype, _EIGHT_BITS)
        if dtype == torch.float32:  # Rounding errors add up in a long sum.
            rtol *= max(1.0, math.sqrt(call.numel) / 64)
        scale = max((magnitude(t) for t in call.inexact.values()), default=1.0)
        size = wanted.abs().nan_to_num(0.0, 0.0)
        atol, typical = atol * min(1.0, scale), _typical(size)
        if self.strict and typical:  # Or it would swamp every weight of a long softmax.
            atol = min(atol, 0.01 * typical + torch.finfo(dtype).tiny)
        atol += rtol * typical
        allowed = max(atol, self.atol or 0.0) + max(rtol, self.rtol or 0.0) * size
        before = _before_the_write(name, wanted, call) if self.strict else None
        if before is None or not (step := (wanted - before).abs().nan_to_num(0.0, 0.0)).any():
            return allowed
        rounding = 4 * torch.finfo(dtype).eps * (size + typical)
        strict = rounding + rtol * (step + _typical(step)) + (self.atol or 0.0)
        return allowed.minimum(strict + (self.rtol or 0.0) * size)


def _typical(sizes: Tensor) -> float:
    """A few huge elements must not excuse errors in all the others."""
    return min(magnitude(sizes), 4 * sizes[sizes > 0].median().nan_to_num().item())


def _before_the_write(name: str, wanted: Tensor, call: Call) -> Tensor | None:
    """Return the old values of the argument that this output is, if it is one."""
    written = {call.slots[i].name: widen(t) for i, t in call.written.items()}
    alike = [t for key, t in written.items() if key == name or name not in written]
    alike = [t.to(wanted.device) for t in alike if t.shape == wanted.shape]
    # A function may return what it updates. The result then lies closest to that argument.
    return min(alike, key=lambda t: magnitude(wanted - t), default=None)


def _sensitivity(
    oracle: Function, call: Call, expected: Outputs, precision: torch.dtype, wide: bool, zeros: bool
) -> Outputs | None:
    """Return how far each element moves when the inputs move by a rounding error.

    Return None if even the shapes move.
    """
    step = torch.finfo(precision).eps * (4 if precision.itemsize >= 4 else 1)
    centre = {name: widen(t).clone() for name, t in expected.items()}
    noise = {name: torch.zeros_like(t) for name, t in centre.items()}
    inputs = {i: widen(t) for i, t in call.inexact.items()}
    reach = {i: t.abs().nan_to_num(0.0, 0.0) for i, t in inputs.items()}
    for i, t in inputs.items():
        if call.slots[i].role == "coordinates":  # A whole number there may be an index.
            reach[i] *= t != t.round()
        elif zeros:
            reach[i] += (t == 0) * (magnitude(t) or 1.0)
    if wide:
        reach = {i: 4 * (size + magnitude(size)) * (size > 0) for i, size in reach.items()}
    rng = generator(0)
    for _ in range(4):
        nudges = {i: step * reach[i] * (2 * uniform(t, rng) - 1) for i, t in inputs.items()}
        for sign in (1, -1):
            moved = {i: narrow(t + sign * nudges[i], call.values[i]) for i, t in inputs.items()}
            try:
                result = oracle(call.swap(moved))
            except (Refused, NotRun):
                continue
            if metadata_mismatch(result, expected):
                return None
            for name, t in result.items():
                now, then = widen(t), centre[name]
                move = (now - then).abs().nan_to_num(math.inf, math.inf)
                move = move.masked_fill(~now.isfinite() & ~then.isfinite(), 0)
                noise[name] = torch.maximum(noise[name], move)
    return noise


def _describe(name: str, actual: Tensor, wanted: Tensor, wrong: Tensor) -> Mismatch:
    errors = (actual - wanted).abs().nan_to_num(math.inf).masked_fill(~wrong, -1)
    where = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    place = f"{name}{list(where)}" if where else name
    return Mismatch(
        f"{place} = {wanted[where].item():.6g}",
        f"{actual[where].item():.6g} ({int(wrong.sum())} of {wrong.numel()} elements differ)",
    )
