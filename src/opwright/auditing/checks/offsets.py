"""Does an offset wrap at 32 bits? Only the emulator makes such large inputs cheap."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opwright import events
from opwright.auditing import messages
from opwright.auditing.calls import Call, Change, Outputs
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.emulated import need_the_emulator
from opwright.auditing.checks.results import against_reference, reference
from opwright.auditing.inputs import far
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.subject import named
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import (
    Failed,
    Fault,
    Inapplicable,
    Mismatch,
    NotRun,
    Unsupported,
    Verdict,
)
from opwright.emulator.news import Effort, Reached
from opwright.emulator.state import far_end, stopping_after

Growth = Callable[[int, bool], Call]
"""Grows a sample until a tensor has so many elements, or for a second try a few more."""

_NEAR_THE_END = 0.85
_LITTLE = 2**15
"""A last block that loads and stores more at a trial size is never run to its end."""
_MUCH = 2**20
"""One that does more with 2**31 elements is cut short there."""


@check(
    "large_offsets",
    "Compute offsets in 64 bits: int64_t in CUDA, and tl.program_id(0).to(tl.int64) in Triton, "
    "before any multiplication. Mind that blockIdx.x has 32 bits. Or raise an error for a tensor "
    "that reaches 2**31 elements.",
    owns=Change.FAR,
    follows=(reference,),
)
def large_offsets(trial: Trial) -> str:
    need_the_emulator(trial)
    samples = [contiguous(sample) for sample in trial.samples]
    controls: dict[Call, Call] = {}
    for sample in samples:
        controls |= zip(far.far_apart(sample), far.far_apart(sample, 2**12), strict=True)
    tried = trial.search(controls, lambda c: _strided(trial, c, controls[c]), optional=True)
    sizes = 0
    for survey in trial.inputs.surveys:
        others = [trial.inputs.others[call] for call in trial.others_for_derivatives]
        flagged = [other.call for other in others if other.is_flag and other.base is survey.sample]
        for call in map(contiguous, [survey.sample, *flagged]):
            passes = (False, True) if trial.trains and not call.written else (False,)
            for size in far.leading_sizes(call):
                if grow := _growth(trial, call, size, survey.by_chance):
                    sizes += 1
                    tried += sum(_contiguous(trial, grow, backward) for backward in passes)
    if not tried:
        raise NotRun(next(iter(trial.unchecked), "no valid input of such a size follows"))
    if not sizes:
        trial.leave("a contiguous tensor of 2**31 elements, as none follows from the samples")
    return f"no fault in {tried} call{'s' * (tried > 1)} with offsets past 2**31"


@contextmanager
def _past_the_limit(call: Call, bits: int = 31) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        detail = fault.mismatch.actual
        if _is_grid_limit(fault) or (bits == 32 and messages.GRID_TOO_LONG.search(detail)):
            raise Unsupported("a GPU refuses its grid at this size", call) from None
        raise Failed(f"past 2**{bits} elements, {fault.message}", call, fault.mismatch) from None


def _is_grid_limit(fault: Fault) -> bool:
    return fault.kind == "launch" and bool(messages.GRID_LIMIT.search(fault.mismatch.actual))


def _strided(trial: Trial, call: Call, control: Call) -> None:
    subject = trial.subject
    try:
        expected = subject.run(control)
    except Fault:
        raise NotRun("it goes wrong at small strides too") from None
    if trial.random or trial.compare.plainly(expected, subject.run(contiguous(control)), control):
        raise NotRun("it goes wrong at small strides too")
    with _past_the_limit(call), far.untouched():
        result = subject.result(call, what="a huge input")
    got = subject.keep(result, call)
    if mismatch := trial.compare.plainly(got, expected, control):
        raise Failed("the result changes when a row lies past 2**31 elements", call, mismatch)


def _growth(trial: Trial, sample: Call, size: int, by_chance: bool) -> Growth | None:
    doubled = partial(far.grown, sample, size, 2 * size, by_chance=by_chance)
    shifts = (n for n in far.index_shifts(sample, size) if _is_right(trial, doubled(n)))
    if (shift := next(shifts, None)) is None:
        return None
    guess = f"its indices point into the size {size}" * bool(shift and not trial.subject.reference)

    def grow(elements: int, again: bool) -> Call:
        rows = far.rows_for(sample, size, elements) + size * again
        return far.grown(sample, size, rows, shift, by_chance).swap({}, guess=guess)

    return grow


def _contiguous(trial: Trial, grow: Growth, backward: bool) -> int:
    """Run only the last block, first at trial sizes and then at huge ones, and compare its work."""
    what = f"the {'backward' if backward else 'forward'} on a contiguous tensor of"
    try:
        trials = [_last_block(trial, grow(n, False), backward, _LITTLE) for n in (2**16, 2**22)]
        if is_long := trials[-1].cuts > 0:  # At this size, a loop that is cut short gets nowhere.
            trials.append(_last_block(trial, grow(2**28, False), backward, _LITTLE))
    except Inapplicable:
        return 0
    except (Fault, NotRun, Unsupported) as verdict:  # It may need the blocks that were left out.
        if isinstance(verdict, Fault) and _is_grid_limit(verdict):
            trial.note("If the number of rows can exceed 65,535, put it on the grid's x axis")
        trial.leave(f"{what} 2**31 elements, since at a smaller size {verdict.message}")
        return 0
    usual, limit, tried = trials[-1], _LITTLE if is_long else _MUCH, 0
    if not any(block.accesses for block in trials):  # This pass is made of built-in operators.
        return 0
    if not any(share > _NEAR_THE_END for shares in usual.reach.values() for share in shares):
        trial.leave(f"{what} 2**31 elements, since its last block does not soon get that far")

    def probe(call: Call, bits: int, n: int) -> None:
        nonlocal limit
        with _past_the_limit(call, bits):
            block = _last_block(trial, call, backward, limit)
            if block.cuts > usual.cuts:
                if bits == 32 and not is_long:  # It took a sixteenth of this at 2**31.
                    seen = Mismatch("a loop that ends", "one whose index wraps round")
                    raise Failed("past 2**32 elements, a loop never ends", call, seen)
                raise NotRun("its last block does too much work")
            limit = limit if is_long else 16 * block.accesses + _MUCH
            # Once may be a grid that has a block to spare.
            if names := _stops_short(usual, block):
                names &= _stops_short(usual, _last_block(trial, grow(n, True), backward, limit))
        if names:
            seen = Mismatch(f"accesses near the end of {min(names)}", "none in its second half")
            message = f"past 2**{bits} elements, the kernel does not reach the end of a tensor"
            raise Failed(message, call, seen)

    for bits, n in ((31, far.FAR), (32, far.FARTHER)):
        try:
            tried += trial.search([grow(n, False)], partial(probe, bits=bits, n=n))
        except (NotRun, Unsupported) as verdict:
            trial.leave(f"{what} 2**{bits} elements, since {verdict.message}")
            break
    return tried


class _Block(NamedTuple):
    accesses: int
    cuts: int
    """How many launches were cut short."""
    reach: dict[str, list[float]]
    """For each launch that used a large tensor, how far into it the launch came, from 0 to 1."""


def _stops_short(usual: _Block, huge: _Block) -> set[str]:
    """Whatever the grid's size, the last block of a loop over a tensor gets past its middle.

    An unsigned offset wraps to a place inside the tensor, so this is all that shows it.
    """
    return {
        name
        for name, shares in huge.reach.items()
        if sum(s > 0.48 for s in shares) < sum(s > _NEAR_THE_END for s in usual.reach.get(name, ()))
    }


def _last_block(trial: Trial, call: Call, backward: bool, limit: int) -> _Block:
    """Run the last block of each launch, and observe those of one pass."""
    subject, wanted = trial.subject, call.differentiable if backward else []
    call = call.swap({i: call.values[i].detach().requires_grad_() for i in wanted})
    with (
        far.untouched(),
        far_end(),
        stopping_after(limit),
        events.collected(Effort) as efforts,
        events.collected(Reached) as launches,
    ):
        outputs = named(subject.result(call, what="a huge input"))
        used = {call.slots[i].name: t for i, t in call.tensors.items()} | outputs
        if backward:
            efforts.clear()
            launches.clear()
            used |= _backward(trial, call, outputs)
    addresses = [address for launch in launches for address in launch.addresses]
    reach = {name: _reach(t, addresses) for name, t in used.items() if t.numel() > 2**14}
    cuts = sum(launch.is_cut for launch in launches)
    return _Block(sum(effort.accesses for effort in efforts), cuts, reach)


def _backward(trial: Trial, call: Call, outputs: Outputs) -> Outputs:
    """Return the gradients that go in, and those that come out."""
    if not (tracked := {name: t for name, t in outputs.items() if t.requires_grad}):
        raise Inapplicable("no output is differentiable")
    weights = {f"grad of {name}": far.zeros(t, list(t.shape)) for name, t in tracked.items()}
    inputs = [call.values[i] for i in call.differentiable]
    with trial.subject.trying("the backward", call):
        grads = torch.autograd.grad(
            [*tracked.values()], inputs, [*weights.values()], allow_unused=True
        )
    pairs = zip(call.differentiable, grads, strict=True)
    return weights | {f"{call.slots[i].name}.grad": t for i, t in pairs if t is not None}


def _reach(t: Tensor, addresses: list[int]) -> list[float]:
    shares = ((address - t.data_ptr()) / t.nbytes for address in addresses)
    return [share for share in shares if 0 <= share < 1]


def _is_right(trial: Trial, call: Call) -> bool:
    """Whether the sample grows in this way at all."""
    with suppress(Verdict):
        if trial.inputs.is_valid(call):
            got = trial.subject.run(call)
            if trial.subject.reference:
                against_reference(trial, call, got)
            return True
    return False
