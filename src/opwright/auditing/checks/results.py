"""Is the result right, and the same in every layout and grad mode?"""

import torch

from opwright.auditing.calls import Call, Outputs
from opwright.auditing.compare import metadata_mismatch
from opwright.auditing.differentiation import functional, with_grad
from opwright.auditing.layouts import contiguous, relayouts
from opwright.auditing.subject import Subject
from opwright.auditing.values import generator, vary
from opwright.auditing.verdicts import Failed, NotRun, Unsupported, Verdict, refusal


def against_reference(subject: Subject, call: Call) -> None:
    got, expected = subject.run(call), subject.run_reference(call)
    dtypes = not _answers_in_float64(call, got, expected)
    if not subject.compare.plainly(got, expected, call, dtypes):
        return
    if subject.random:
        mismatch = metadata_mismatch(got, expected, dtypes)
        if not mismatch or _shape_is_random(subject, call, got):
            raise NotRun("the operator is random, and draws other numbers than the reference")
    else:
        mismatch = subject.compare(got, subject.run_reference, call, dtypes)
    if mismatch:
        raise Failed("the result differs from the reference's", call, mismatch)


def _answers_in_float64(call: Call, got: Outputs, expected: Outputs) -> bool:
    """A reference may work in float64 to be exact, and not round its answer."""
    inputs = {t.dtype for t in call.floats.values()}
    pairs = zip(got.values(), expected.values(), strict=False)
    return all(
        a.dtype == b.dtype or (a.dtype in inputs and b.dtype == torch.float64) for a, b in pairs
    )


def _shape_is_random(subject: Subject, call: Call, got: Outputs) -> bool:
    return any(metadata_mismatch(subject.run(call, subject.seed + n), got) for n in range(1, 8))


def reference(subject: Subject) -> str:
    if subject.reference is None:
        raise NotRun("no reference was given")
    subject.search(subject.samples, lambda call: against_reference(subject, call))
    return "equals the reference on the samples"


def layouts(subject: Subject) -> str:
    subject.need_repeatable()
    tried = 0

    def probe(base: Call) -> None:
        nonlocal tried
        if not any(t.numel() for t in base.tensors.values()):
            raise NotRun("no argument is a tensor with elements")
        refused: Verdict | None = None
        for call in relayouts(base):
            try:
                _same_as_contiguous(subject, call)
                tried += 1
            except Unsupported as verdict:
                refused = refused or verdict
        if refused:
            raise refused

    # Varied values as well, since a constant sample reads the same in any order.
    varied = [vary(sample, generator(subject.seed)) for sample in subject.samples]
    bases = subject.bases if len(subject.bases) > len(varied) else subject.samples + varied
    if subject.random:
        return _random_layouts(subject)
    subject.search(bases, probe)
    if not tried:
        raise NotRun("the operator refuses the derived values")
    return f"the same result in {tried} layouts"


def _same_as_contiguous(subject: Subject, call: Call) -> None:
    dense = contiguous(call)
    try:
        subject.run(dense)
    except Exception:
        return  # Expanding changed the values, and they left the operator's domain.
    with refusal("another layout", call):
        got = subject.run(call)
    if mismatch := subject.compare(got, subject.run, dense):
        usable = subject.reference is not None and subject.in_domain(call)
        if usable and not subject.compare(got, subject.run_reference, call):
            return  # The reference depends on the layout in the same way.
        raise Failed("the result changes with the memory layout of the input", call, mismatch)


def _random_layouts(subject: Subject) -> str:
    """A random kernel may draw in memory order, so only agreement proves anything."""
    calls = [call for sample in subject.samples for call in relayouts(sample)]
    try:
        for call in calls:
            _same_as_contiguous(subject, call)
    except Failed:
        subject.need_deterministic()
    if not calls:
        raise NotRun("no argument is a tensor with elements")
    return f"the same result from the same seed in {len(calls)} layouts"


def inference_mode(subject: Subject) -> str:
    subject.need_repeatable()

    def probe(call: Call) -> None:
        with refusal("inference mode", call), torch.inference_mode():
            got = subject.run(call)
        if mismatch := subject.compare({k: t.clone() for k, t in got.items()}, subject.run, call):
            raise Failed("the result changes under inference mode", call, mismatch)
        try:
            got = functional(subject.invoke)(with_grad(call, list(call.floats)))
        except Exception:
            return  # The backward check reports this.
        # Some operators return what their backward needs only when there will be one.
        expected = subject.run(call)
        if subject.random or metadata_mismatch(got, expected):
            return
        if mismatch := subject.compare(got, subject.run, call):
            raise Failed("the result changes when an input requires grad", call, mismatch)

    subject.search(subject.samples, probe)
    return "the same result with and without autograd"
