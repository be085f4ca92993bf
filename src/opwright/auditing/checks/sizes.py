"""Is the result right at other sizes?"""

import torch
from torch import Tensor

from opwright.auditing.calls import FLOATS, Call, Outputs
from opwright.auditing.checks.results import against_reference
from opwright.auditing.compare import metadata_mismatch
from opwright.auditing.resizing import resize, sizes_of
from opwright.auditing.state import poisoned_memory, several_threads
from opwright.auditing.subject import Subject
from opwright.auditing.survey import GRAIN, Survey, Variant
from opwright.auditing.values import generator, permutation
from opwright.auditing.verdicts import Failed, Mismatch, NotRun, Unsupported, refusal


def sizes(subject: Subject) -> str:
    variants = [(survey, variant) for survey in subject.surveys for variant in survey.grow()]
    variants.sort(key=lambda pair: pair[1].call.numel)
    refusals = [verdict for survey in subject.surveys for verdict in survey.refusals]
    if not variants:
        raise refusals[0] if refusals else NotRun("no other valid size follows from the samples")

    compared = 0
    ordered: set[tuple[int, int]] = set()
    for survey, variant in variants:
        with several_threads() if variant.largest > GRAIN else poisoned_memory(True):
            _all_written(subject, variant.call)
            if subject.reference is not None:
                try:
                    against_reference(subject, variant.call)
                    compared += 1
                except NotRun:
                    continue
            elif not subject.random:
                _repeatable(subject, variant.call)
                compared += _order_free(survey, variant, ordered)
    for sample in subject.samples:
        _all_written(subject, sample)

    if refusals and subject.reference is not None:
        raise Unsupported(refusals[0].message, refusals[0].call)
    extent = f"{len(variants)} sizes, up to {max(v.largest for _, v in variants)} elements"
    if not compared:
        return f"runs at {extent}; values not compared"
    if subject.reference is None:
        return f"consistent with itself at {extent}"
    return f"equals the reference at {extent}"


def _all_written(subject: Subject, call: Call) -> None:
    """Find elements that are NaN only because new memory was filled with NaN."""
    if subject.builtin:  # Some leave an output unwritten by design, as `empty` does.
        return
    suspects = {name: _poisoned(t) for name, t in subject.run(call).items()}
    if not any(mask.any() for mask in suspects.values()) or not subject.repeatable:
        return
    with poisoned_memory(False):
        for _ in range(4):
            for name, t in subject.run(call).items():
                if t.shape != suspects[name].shape:
                    continue
                if (unwritten := suspects[name] & ~_poisoned(t)).any():
                    first = unwritten.nonzero()[0].tolist()
                    count = f"{int(unwritten.sum())} of {t.numel()} elements"
                    mismatch = Mismatch(
                        f"every element of {name} computed",
                        f"{count} hold whatever was in memory, from {name}{first}",
                    )
                    raise Failed("the result comes from uninitialised memory", call, mismatch)
                # The next call is likely to be given this memory again.
                t.zero_()


def _poisoned(t: Tensor) -> Tensor:
    if t.dtype in (torch.int64, torch.int32):
        return t == torch.iinfo(t.dtype).max
    return t.isnan() if t.dtype in FLOATS else torch.zeros_like(t, dtype=torch.bool)


def _repeatable(subject: Subject, call: Call) -> None:
    first = {name: t.clone() for name, t in subject.run(call).items()}
    mismatch = subject.compare.plainly(subject.run(call), first, call)
    if mismatch and torch.Tag.nondeterministic_seeded not in subject.op.tags:
        raise Failed("two calls on one input give different results", call, mismatch)


def _order_free(survey: Survey, variant: Variant, ordered: set[tuple[int, int]]) -> bool:
    """Test the result without a reference, and return whether that was possible.

    Most operators treat all positions along some dimension alike: shuffle the input, and the
    output is shuffled with it, or unchanged. If that holds at powers of two, which have no tail,
    it must hold at this size too. `ordered` collects the dimensions for which it does not.
    """
    call = variant.call
    if call.floats and any(t.dtype in (torch.int64, torch.int32) for t in call.tensors.values()):
        return False  # Shuffling would change what the indices point at.
    tested = False
    current = {size: variant.sizes.get(size, size) for size in survey.sizes}
    for old, size in current.items():
        if size < 2 or list(current.values()).count(size) > 1 or (id(survey), old) in ordered:
            continue
        mismatch = _shuffle_mismatch(survey.subject, call, size)
        if mismatch is None:
            tested = True
            continue
        below_grain = max(1, GRAIN // 2 * size // max(variant.largest, 1))
        large = max(
            128, min(2 ** (below_grain.bit_length() - 1), max(2048, 2 ** size.bit_length()))
        )
        for power in (64, large):
            witness = survey.attempt(current | {old: power})
            if witness is None or _shuffle_mismatch(survey.subject, witness.call, power):
                ordered.add((id(survey), old))
                break
            if _axes(survey.subject, witness.call, power) != _axes(survey.subject, call, size):
                break  # Some other dimension happens to have this size.
        else:
            raise Failed(
                f"the result depends on an element's position along the dimension of size {size}, "
                f"though at sizes 64 and {large} it does not",
                call,
                mismatch,
            )
    return tested


def _axes(subject: Subject, call: Call, size: int) -> list[list[bool]]:
    tensors = (*call.tensors.values(), *subject.run(call).values())
    return [[n == size for n in t.shape] for t in tensors]


def _shuffle_mismatch(subject: Subject, call: Call, size: int) -> Mismatch | None:
    if size not in sizes_of(call):
        return Mismatch("a dimension to shuffle", "none")
    cycle = permutation(size, generator(subject.seed))
    order = torch.empty_like(cycle)
    order[cycle] = cycle.roll(1)  # No position stays where it is.

    def shuffle(t: Tensor, order: Tensor) -> Tensor:
        for dim in range(t.ndim):
            if t.shape[dim] == size:
                t = t.index_select(dim, order.to(t.device))
        return t

    def values(outputs: Outputs) -> Outputs:
        return {k: t for k, t in outputs.items() if t.is_floating_point()} or outputs

    def shuffled_and_back(call: Call) -> Outputs:
        outputs = subject.run(call.swap({i: shuffle(t, order) for i, t in call.tensors.items()}))
        return {name: shuffle(t, order.argsort()) for name, t in values(outputs).items()}

    got = {name: t.clone() for name, t in values(subject.run(call)).items()}
    try:
        return subject.compare(got, shuffled_and_back, call)
    except Exception:
        return Mismatch("a result", "an error")


def empty(subject: Subject) -> str:
    calls = []
    for survey in subject.surveys:
        for size in survey.free:
            call = resize(survey.sample, {size: 0}, generator(subject.seed), follow=True)
            if call is not None and subject.valid_size(call):
                calls.append(call)
    if not calls:
        raise NotRun("no valid empty input follows from the samples")

    def probe(call: Call) -> None:
        with refusal("an empty input", call):
            got = subject.run(call)
        expected = subject.run_reference(call) if subject.reference else got
        if mismatch := metadata_mismatch(got, expected, dtypes=False):
            raise Failed("the result differs from the reference's", call, mismatch)

    count = subject.search(calls, probe)
    return f"takes {count} empty input{'s' * (count > 1)}"
