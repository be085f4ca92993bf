"""A gradient is right if the reference's agrees with it, or else if finite differences do."""

from contextlib import suppress

import torch
from torch import Tensor

from opwright.auditing.inputs.values import widen
from opwright.auditing.oracles.compare import Comparer
from opwright.auditing.oracles.gradients import Pullback
from opwright.auditing.oracles.slopes import SlopeTest
from opwright.auditing.verdicts import Mismatch, NotRun, Refused

_MAX_GRADCHECK_ELEMENTS = 64


def wrong_gradient(
    compare: Comparer,
    ours: Pullback,
    theirs: Pullback | None,
    random: bool,
    closely: bool = False,
) -> Mismatch | None:
    """Return how `ours` is wrong, if it is. With `closely`, ask `gradcheck` where to look."""
    call = ours.call
    grads = ours.first or ours(call)
    disagreement = None
    if theirs is not None:
        if theirs.first and not compare.plainly(grads, theirs.first, call, dtypes=False):
            return None
        with suppress(Refused):
            disagreement = compare(grads, theirs, call, dtypes=False)
            if disagreement is None:
                return None
    each_element = closely and _gradcheck_objects(ours)
    inconclusive = []
    for i, (name, grad) in zip(ours.inputs, grads.items(), strict=True):

        def claim(direction: Tensor, grad: Tensor = grad) -> float:
            return (widen(grad) * direction)[direction != 0].sum().item()

        test = SlopeTest(lambda c: ours.function(c.copy()), call, i, ours.weights(call))
        try:
            if mismatch := test.refute(claim, ours.subject.seed, each_element):
                return mismatch
        except NotRun as verdict:  # Then nothing speaks against the reference.
            if theirs and disagreement and not random:
                own = compare({name: grad}, theirs.only(name), call, dtypes=False)
                if own:
                    return own
            inconclusive.append(verdict)
    if len(inconclusive) == len(grads):
        raise inconclusive[0]
    return None


def _gradcheck_objects(gradients: Pullback) -> bool:
    """Ask PyTorch's checker about the whole Jacobian, where that is affordable.

    It also objects to kinks and to float32 arithmetic, so an objection only starts a closer look.
    """
    call = gradients.call
    if call.numel > _MAX_GRADCHECK_ELEMENTS:
        return False
    if any(call.values[i].dtype != torch.float64 for i in gradients.inputs):
        return False

    def function(*inputs: Tensor) -> tuple[Tensor, ...]:
        live = call.copy().swap(dict(zip(gradients.inputs, inputs, strict=True)))
        outputs = gradients.function(live)
        return tuple(outputs[name] for name in gradients.outputs)

    inputs = tuple(call.values[i].clone().requires_grad_() for i in gradients.inputs)
    try:
        with gradients.subject.trying("gradcheck", call):
            return not torch.autograd.gradcheck(
                function, inputs, raise_exception=False, check_undefined_grad=False
            )
    except Refused:
        return True
