"""Find out what a function writes and returns, since only an operator has a schema that says so."""

from collections.abc import Iterable

from opwright.auditing.calls import Call, memory_of
from opwright.auditing.subject import Run, Subject, named


def changed_tensors(call: Call, live: Call) -> list[int]:
    return [i for i, t in live.tensors.items() if not memory_of(t).equal(memory_of(call.values[i]))]


def discover(subject: Subject, run: Run, declared: Iterable[str] | None) -> Run:
    """Return the first run of a sample, with the writes marked that are there on purpose."""
    call, live = run.call, run.live
    results = named(run.result)
    addresses = {t.data_ptr() for t in results.values() if t.numel()}
    changed = changed_tensors(call, live)
    returned = [i for i in changed if live.values[i].data_ptr() in addresses]
    written = [i for i in changed if call.slots[i].state]
    if declared is not None:
        written += [i for i in call.operands if call.slots[i].argument in declared]
    elif results and subject.reference is not None:
        # A write beside the results may be an accident. The reference says whether it is one.
        theirs = call.copy()
        returns_it = len(named(subject.reference_result(theirs))) > len(results)
        written += changed if returns_it else returned + changed_tensors(call, theirs)
    else:
        written += changed

    operands = {i for i in written if not call.slots[i].state}
    subject.returns = len(results)
    subject.returns_what_it_writes = bool(operands) and operands <= set(returned)
    call, live = (c.relabel(written, written=True, aliased=True) for c in (call, live))
    return Run(call, live, run.result, subject.keep(run.result, live))
