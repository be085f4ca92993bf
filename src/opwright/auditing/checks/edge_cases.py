"""Is the result right for the values that break kernels?"""

from dataclasses import replace

from opwright.auditing.calls import INDICES, Call, Change, Outputs
from opwright.auditing.checks.contracts import stale_state
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.results import reference
from opwright.auditing.checks.sizes import sizes
from opwright.auditing.inputs.casts import in_float64
from opwright.auditing.inputs.edges import Edge, Kind
from opwright.auditing.oracles.compare import metadata_mismatch, not_finite
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, Mismatch, NotRun, Refused
from opwright.internals import poisoned_memory

_OVERFLOW = (
    "An intermediate overflows or loses its digits. Subtract the maximum before exp and the mean "
    "before squaring, mask with -inf, compute narrow types in float32, and saturate before a cast."
)
_HINTS: dict[Kind, str] = {
    "large": _OVERFLOW,
    "huge": _OVERFLOW,
    "small": "Put epsilon, or the floor of a scale, where the reference has it and at its size.",
    "zeros": "A norm, a sum or a scale is 0 here. Give it the floor that the reference gives it.",
    "mask": "Handle a row of which nothing is kept: its maximum is -inf, and its sum is 0.",
    "index": "Add, atomically, where an index can repeat. Give a row that no index names, or an "
    "empty segment, its value too.",
    "negative": "Treat a negative index as the reference does, or raise an error.",
    "marker": "Skip an entry that holds the marker, and leave it out of any count.",
    "size 1": "Broadcast the operand as the reference does, or check the shapes and refuse it.",
    "member": "Skip an empty member of the list, and keep its place among the results.",
}
_OR_NARROW = " If the operator is not meant to take this input, have the reference raise an error."
_MAY_TIE: tuple[Kind, ...] = ("large", "huge", "small", "zeros", "mask")


@check(
    "edge_cases",
    "Give what the reference gives for this input, or raise an error.",
    owns=Change.EDGE,
    follows=(reference, sizes, stale_state),
)
def edge_cases(trial: Trial) -> str:
    if trial.subject.reference is None:
        raise NotRun("only a reference can say which unusual values are valid")
    trial.need_deterministic()
    edges = {edge.call: edge for edge in trial.inputs.edges}
    if not edges:
        raise Inapplicable("no unusual value follows from the samples")
    refused = set()

    def probe(call: Call) -> None:
        try:
            mismatch = wrong_result(trial, edges[call])
            if not mismatch and edges[call].kind == "index":  # Repeats tell the two modes apart.
                with poisoned_memory(False):
                    mismatch = wrong_result(trial, edges[call])
        except Refused:
            refused.add(call)
            raise
        if mismatch:
            message = "the result is wrong for an unusual input that the reference takes"
            raise Failed(message, call, mismatch, _HINTS[edges[call].kind] + _OR_NARROW)

    right = trial.search(edges, probe, optional=True) or trial.search(edges, probe)
    return f"right for {right} unusual inputs" + f", refuses {len(refused)}" * bool(refused)


def wrong_result(trial: Trial, edge: Edge) -> Mismatch | None:
    subject, call = trial.subject, edge.call
    compare = replace(trial.compare, strict=edge.kind == "index")
    got, expected = subject.run(call, what="an unusual input"), subject.run_reference(call)
    if mismatch := metadata_mismatch(got, expected, dtypes=False):
        # A size that depends on the values may hang on a tie, or on rounding.
        return None if edge.kind in _MAY_TIE and edge.kind != "mask" else mismatch
    # Among equal values, any position is as right as any other.
    kept = [t.dtype not in INDICES or edge.kind not in _MAY_TIE for t in got.values()]

    def values(outputs: Outputs) -> Outputs:
        pairs = zip(got, outputs.values(), kept, strict=True)
        return {name: t for name, t, keep in pairs if keep}

    def oracle(call: Call) -> Outputs:
        outputs = subject.run_reference(call)
        return values(outputs) if len(outputs) == len(got) else outputs

    ours, theirs = values(got), values(expected)
    if not compare.plainly(ours, theirs, call, dtypes=False):
        return None
    if mismatch := not_finite(ours, theirs):
        return mismatch
    exact = subject.expected(in_float64(call))
    if exact and not metadata_mismatch(exact, expected, dtypes=False):
        # A reference that disagrees with itself in more digits has broken down too.
        agree = [not compare.plainly(x, values(exact), call, dtypes=False) for x in (ours, theirs)]
        if agree != [False, True]:
            return None
    quantised = any(t.itemsize == 1 for t in ours.values())
    move_zeros = edge.kind == "zeros" and not quantised
    mismatch = compare(ours, oracle, call, dtypes=False, move_zeros=move_zeros)
    if mismatch and edge.kind in ("small", "zeros"):
        lenient = replace(compare, atol=max(compare.atol or 0.0, 1e-5))
        if not lenient(ours, oracle, call, dtypes=False, move_zeros=move_zeros):
            what = f"expected {mismatch.expected}, got {mismatch.actual}"
            if not call.guess and not trial.notes:
                trial.note(f"If an error below 1e-5 matters, look at {call}: {what}")
            return None
    return mismatch
