"""Does the operator do only what its schema and tags say?"""

from collections.abc import Callable
from contextlib import suppress
from itertools import combinations

import torch
from torch import Tensor

from opwright.auditing.calls import FLOATS, Call, Outputs, dtype_name
from opwright.auditing.checks.dtypes import main_dtype
from opwright.auditing.layouts import relayouts
from opwright.auditing.subject import Subject
from opwright.auditing.values import cast
from opwright.auditing.verdicts import Failed, Mismatch, NotRun


def forms(subject: Subject, base: Call) -> list[Call]:
    """Return the call as it is, in each other dtype, and in each other layout."""
    calls = [base]
    own = main_dtype(base)
    for dtype in FLOATS:
        if own and dtype != own and f"dtype_{dtype_name(dtype)}" not in subject.crashed:
            calls.append(cast(base, dtype, only=own))
    return calls if "layouts" in subject.crashed else [*calls, *relayouts(base)]


def _in_every_form(subject: Subject, inspect: Callable[[Call, Call, Outputs], None]) -> None:
    """Run `inspect(call, live copy, outputs)` on each form and small size that is accepted."""

    def probe_one(call: Call) -> None:
        subject.announce(call)
        live = call.copy()
        try:
            outputs = subject.invoke(live)
        except Exception as error:
            if "may not alias any inputs" in str(error) and inspect is not _only_declared_writes:
                mismatch = Mismatch("outputs in new memory", "custom_op's error about an alias")
                raise Failed("an output aliases another tensor", call, mismatch) from error
            return
        inspect(call, live, outputs)

    def probe(base: Call) -> None:
        for call in forms(subject, base):
            probe_one(call)

    subject.search(subject.samples, probe)
    for survey in subject.surveys:
        for call in survey.small:
            probe_one(call)


def _bytes(t: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage())


def mutation(subject: Subject) -> str:
    if not any(sample.tensors for sample in subject.samples):
        raise NotRun("no argument is a tensor")
    _in_every_form(subject, _only_declared_writes)
    return "writes only what its schema declares" if subject.mutates else "writes to no input"


def _only_declared_writes(call: Call, live: Call, outputs: Outputs) -> None:
    # Repeat the declared writes on a fresh copy. Any byte that still differs was not declared.
    replay = call.copy()
    for i, t in live.written.items():
        before = replay.values[i]
        if (t.shape, t.stride()) != (before.shape, before.stride()):
            return  # It was resized or restrided, which a declared write may do.
        try:
            before.copy_(t)
        except RuntimeError:
            return  # The sample's own tensor overlaps itself.
    for i, t in live.tensors.items():
        name = call.slots[i].name
        if t.shape != replay.values[i].shape or not _bytes(t).equal(_bytes(replay.values[i])):
            if call.slots[i].written:
                mismatch = Mismatch(f"the memory around {name}'s elements unchanged", "changed")
                hint = "Write with the tensor's strides and offset, and stop at its last element."
                raise Failed(f"it writes outside {name}", call, mismatch, hint)
            mismatch = Mismatch(f"{name} unchanged", f"{name} was overwritten")
            raise Failed(f"it writes to {name}, which its schema does not declare", call, mismatch)


def version_counter(subject: Subject) -> str:
    if not subject.mutates:
        raise NotRun("the operator writes to no argument")

    def probe(call: Call) -> None:
        live = call.copy()
        versions = {i: t._version for i, t in live.written.items()}
        subject.invoke(live)
        for i, t in live.written.items():
            changed = not _bytes(t).equal(_bytes(call.values[i]))
            if changed and t._version == versions[i]:
                name = call.slots[i].name
                raise Failed(
                    f"it writes to {name} without telling autograd, so a backward that saved "
                    f"{name} silently uses the new values",
                    call,
                    Mismatch(f"{name}._version to go up", "it stayed the same"),
                )

    subject.search(subject.bases, probe)
    return "autograd is told of each write"


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Compare addresses, because NumPy can wrap the same memory in another storage."""
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    x, y = a.untyped_storage(), b.untyped_storage()
    return x.data_ptr() < y.data_ptr() + y.nbytes() and y.data_ptr() < x.data_ptr() + x.nbytes()


def aliasing(subject: Subject) -> str:
    declared = any(result.alias_info for result in subject.op._schema.returns)
    if not subject.op._schema.returns:
        raise NotRun("the operator returns nothing")

    def inspect(call: Call, live: Call, outputs: Outputs) -> None:
        written = {call.slots[i].name for i in call.written}
        returned = {name: t for name, t in outputs.items() if name not in written}

        def fail(message: str) -> Failed:
            return Failed(message, call, Mismatch("outputs in new memory", "shared memory"))

        if not subject.composite:
            for name, t in returned.items():
                for i, argument in live.tensors.items():
                    if _overlap(t, argument) and not (declared and call.slots[i].aliased):
                        raise fail(f"{name} shares memory with {call.slots[i].name}")
            for (first, a), (second, b) in combinations(returned.items(), 2):
                if _overlap(a, b) and not declared and not subject.builtin:
                    raise fail(f"{first} shares memory with {second}")
        again: Outputs = {}
        with suppress(Exception):
            again = subject.run(call)
        for name, t in returned.items():
            if any(_overlap(t, other) for other in again.values()):
                raise fail(f"{name} shares memory with the result of the next call")

    _in_every_form(subject, inspect)
    return "no alias beyond those that its schema declares" if declared else "returns new memory"


def randomness(subject: Subject) -> str:
    if torch.Tag.nondeterministic_seeded in subject.op.tags:
        return "tagged as random"
    if not subject.random:
        return "the same result from every call"
    if subject.composite and subject.repeatable:
        return "random through the operators that it calls"

    def probe(call: Call) -> None:
        first = {name: t.clone() for name, t in subject.run(call).items()}
        for seed in range(subject.seed + 1, subject.seed + 8):
            if mismatch := subject.compare.plainly(subject.run(call, seed), first, call):
                raise Failed(
                    "two calls on one input give different results, but the operator is not "
                    "tagged as random, so compiled code may merge or repeat calls",
                    call,
                    mismatch,
                )

    subject.search(subject.samples, probe)
    raise NotRun("the result changed between calls once, and not again")
