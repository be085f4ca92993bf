"""Judge a result without a reference, where the operator has shown that position does not matter.

Many operators treat all positions along some dimension alike: shuffle the input, and the output is
shuffled with it, or unchanged. That is never assumed. It is measured at two powers of two, which
have no tail, and only if it holds at both must it hold at other sizes.
"""

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Outputs
from opwright.auditing.inputs.survey import GRAIN, Survey, Variant
from opwright.auditing.inputs.values import bits, generator, permutation
from opwright.auditing.oracles.compare import Comparer
from opwright.auditing.verdicts import Failed, Mismatch, Refused


class Shuffler:
    def __init__(self, survey: Survey, compare: Comparer) -> None:
        self.survey, self.subject, self.compare = survey, survey.subject, compare
        # Shuffling would change what an index or a box points at.
        sample = survey.sample
        points = any(slot.role != "data" for slot in sample.slots) and bool(sample.inexact)
        self.candidates = set() if points or survey.maker else set(survey.axes)
        """The sizes along which position has not been seen to matter."""

    def test(self, variant: Variant) -> bool:
        """Return whether the result could be judged."""
        tested = False
        current = {**self.survey.axes, **variant.sizes}
        for old, size in current.items():
            if old not in self.candidates or size < 2 or list(current.values()).count(size) > 1:
                continue
            mismatch = self._mismatch(variant, size, strictly=False)
            if mismatch is None:
                tested = True
                continue
            below_grain = max(1, GRAIN // 2 * size // max(variant.largest, 1))
            reach = max(2048, 2 ** size.bit_length())
            large = max(128, min(2 ** (below_grain.bit_length() - 1), reach))
            for power in (64, large):
                witness = self.survey.attempt(current | {old: power})
                if witness is None or self._mismatch(witness, power, strictly=True):
                    self.candidates.remove(old)
                    break
                if _axes(witness, power) != _axes(variant, size):
                    break  # Some other dimension happens to have this size.
            else:
                raise Failed(
                    f"the result depends on an element's position along the dimension of size "
                    f"{size}, though at sizes 64 and {large} it does not",
                    variant.call,
                    mismatch,
                )
        return tested

    def _mismatch(self, variant: Variant, size: int, strictly: bool) -> Mismatch | None:
        call = variant.call
        if not any(size in t.shape for t in call.operands.values()):
            return Mismatch("a dimension to shuffle", "none")
        cycle = permutation(size, generator(self.subject.seed))
        order = torch.empty_like(cycle)
        order[cycle] = cycle.roll(1)  # No position stays where it is.

        def shuffle(t: Tensor, order: Tensor) -> Tensor:
            for dim in range(t.ndim):
                if t.shape[dim] == size:
                    t = bits(t).index_select(dim, order.to(t.device)).view(t.dtype)
            return t

        def values(outputs: Outputs) -> Outputs:
            return {k: t for k, t in outputs.items() if t.is_floating_point()} or outputs

        def shuffled_and_back(call: Call) -> Outputs:
            shuffled = call.swap({i: shuffle(t, order) for i, t in call.operands.items()})
            outputs = values(self.subject.run(shuffled))
            return {name: shuffle(t, order.argsort()) for name, t in outputs.items()}

        got = values(variant.first.outputs)
        try:
            if strictly:
                return self.compare.plainly(got, shuffled_and_back(call), call)
            mismatch = self.compare(got, shuffled_and_back, call)
            if mismatch and self.compare.but_for_signs(got, shuffled_and_back(call), call):
                return None
            return mismatch
        except Refused:
            return Mismatch("a result", "an error")


def _axes(variant: Variant, size: int) -> list[list[bool]]:
    tensors = (*variant.call.operands.values(), *variant.first.outputs.values())
    return [[n == size for n in t.shape] for t in tensors]
