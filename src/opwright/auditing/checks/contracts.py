"""Does the operator do only what its schema and tags say, and keep nothing between calls?"""

from collections.abc import Callable
from contextlib import suppress
from itertools import combinations

from torch import Tensor

from opwright import internals
from opwright.auditing import messages
from opwright.auditing.calls import Call, memory_of
from opwright.auditing.checks.declaring import TRAINING, check
from opwright.auditing.checks.results import against_reference, reference
from opwright.auditing.discovery import changed_tensors
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.values import edited, generator
from opwright.auditing.subject import Run, named
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, Mismatch, Refused, brief

_DRAW_FROM_TORCH = (
    "A random operator must draw its seed from torch's generator, so that torch.manual_seed and "
    "activation checkpointing repeat it. If the seed is in a tensor, the kernel must load it."
)


def _in_every_run(trial: Trial, inspect: Callable[[Run], None]) -> None:
    """Inspect a run in each form, and the first run at each size."""
    runs = {run.call: run for run in trial.inputs.forms}
    runs |= {variant.call: variant.first for variant in trial.inputs.variants}

    def probe(call: Call) -> None:
        inspect(runs.get(call) or trial.subject.record(call))

    trial.search(runs, probe)
    # What a function means to write is known for its samples only.
    guess = "" if trial.target.op else "these arguments are not meant to change what it writes"
    others = [call.swap({}, guess=guess) for call in trial.inputs.others]
    trial.search(others, probe, optional=True)


@check(
    "mutation",
    "Name each argument that the kernel writes in mutates_args (Tensor(a!) in a schema), or "
    "work on a copy. Mind that .contiguous() and .numpy() may share the input's memory.",
    function_hint="Work on a copy, and mind that .contiguous() and .numpy() may share the input's "
    "memory. If the write is meant, name the argument in mutates=.",
)
def mutation(trial: Trial) -> str:
    if not any(sample.tensors for sample in trial.samples):
        raise Inapplicable("no argument is a tensor")
    declared = {call.slots[i].argument for call in trial.samples for i in call.written}
    written: set[str] = set()

    def inspect(run: Run) -> None:
        _only_declared_writes(run.call, run.live)
        written.update(run.call.slots[i].argument for i in changed_tensors(run.call, run.live))

    _in_every_run(trial, inspect)
    if unwritten := ", ".join(sorted(declared - written)):
        trial.note(
            f"If no input makes it write to {unwritten}, do not declare that write: it costs a "
            "copy under torch.compile, and register_autograd refuses an operator that writes"
        )
        return f"makes no undeclared write, but never changed {unwritten}, which it declares"
    if declared and not trial.target.op:
        return f"writes only to {', '.join(sorted(declared))}"
    return "writes only what its schema declares" if declared else "writes to no input"


def _only_declared_writes(call: Call, live: Call) -> None:
    # Repeat the declared writes on a fresh copy. Any byte that still differs was not declared.
    replay = call.copy()
    for i, t in live.written.items():
        before = replay.values[i]
        if (t.shape, t.stride()) != (before.shape, before.stride()):
            return  # It was resized or restrided, which a declared write may do.
        if any(size > 1 and not step for size, step in zip(t.shape, t.stride(), strict=True)):
            return  # The sample's own tensor overlaps itself.
        before.copy_(t.detach())
    for i, t in live.tensors.items():
        name = call.slots[i].name
        if t.shape != replay.values[i].shape or not memory_of(t).equal(memory_of(replay.values[i])):
            if call.slots[i].written:
                mismatch = Mismatch(f"the memory around {name}'s elements unchanged", "changed")
                hint = "Write with the tensor's strides and offset, and stop at its last element."
                raise Failed(f"it writes outside {name}", call, mismatch, hint)
            mismatch = Mismatch(f"{name} unchanged", f"{name} was overwritten")
            raise Failed(f"it writes to {name}, and does not declare that", call, mismatch)


@check(
    "version_counter",
    "Call register_out_rules(op), from your project's _derivatives.py. It calls "
    "torch.autograd.graph.increment_version on each written tensor from an ADInplaceOrView "
    "kernel. custom_op does so for its mutates_args.",
    function_hint="Call torch.autograd.graph.increment_version on each written tensor. If it is "
    'never used in training, pass purpose="inference".',
    level=TRAINING,
)
def version_counter(trial: Trial) -> str:
    if not trial.subject.mutates:
        raise Inapplicable("the operator writes to no argument")

    def probe(call: Call) -> None:
        live = call.copy()
        versions = {i: internals.version(t) for i, t in live.written.items()}
        trial.subject.invoke(live)
        for i in versions.keys() & changed_tensors(call, live) & call.operands.keys():
            if internals.version(live.values[i]) == versions[i]:
                name = call.slots[i].name
                raise Failed(
                    f"it writes to {name} without telling autograd, so a backward that saved "
                    f"{name} silently uses the new values",
                    call,
                    Mismatch(f"the version of {name} to go up", "it stayed the same"),
                )

    trial.search(trial.inputs.bases, probe)
    return "autograd is told of each write"


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Compare addresses, because NumPy can wrap the same memory in another storage."""
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    x, y = a.untyped_storage(), b.untyped_storage()
    return x.data_ptr() < y.data_ptr() + y.nbytes() and y.data_ptr() < x.data_ptr() + x.nbytes()


def aliasing_failure(refusal: Refused) -> Failed | None:
    """`custom_op` notices an alias itself, and raises."""
    if not messages.ALIASED_OUTPUT.search(str(refusal.error)):
        return None
    mismatch = Mismatch("outputs in new memory", brief(refusal.error))
    return Failed("an output aliases another tensor", refusal.call, mismatch)


@check(
    "aliasing",
    "Return new memory from every call: clone() a result that may be an input, a NumPy view "
    "of one, or a cached buffer.",
    about_values=False,
)
def aliasing(trial: Trial) -> str:
    subject, target, inputs = trial.subject, trial.target, trial.inputs
    if not subject.returns:
        raise Inapplicable("the operator returns nothing")
    declared = target.op and any(result.alias_info for result in target.schema.returns)

    def shared(run: Run) -> str:
        returned = named(run.result)
        for name, t in returned.items():
            for i, argument in run.live.tensors.items():
                allowed = run.call.slots[i].aliased and (declared or not target.op)
                if _overlap(t, argument) and not allowed:
                    return f"{name} shares memory with {run.call.slots[i].name}"
        for (first, a), (second, b) in combinations(returned.items(), 2):
            if _overlap(a, b) and target.op and not declared and not target.builtin:
                return f"{first} shares memory with {second}"
        return ""

    def reference_shares(run: Run) -> bool:
        """A function may return a view. It must not do so where its reference makes a copy."""
        live = run.call.copy()
        with suppress(Refused):
            return not subject.reference or bool(
                shared(run._replace(live=live, result=subject.reference_result(live)))
            )
        return True

    def inspect(run: Run) -> None:
        mismatch = Mismatch("outputs in new memory", "shared memory")
        if (message := shared(run)) and not target.composite:
            if target.op or not reference_shares(run):
                raise Failed(message, run.call, mismatch)
            if not subject.reference:
                trial.note(f"If it is not meant to return a view: {message}")
        if run.call not in costly:
            again = named(subject.result(run.call.copy()))
            for name, t in named(run.result).items():
                if any(_overlap(t, other) for other in again.values()):
                    message = f"{name} shares memory with the result of the next call"
                    raise Failed(message, run.call, mismatch)

    def probe(call: Call) -> None:
        try:
            inspect(subject.record(call))
        except Refused as refusal:
            raise aliasing_failure(refusal) or refusal from None

    costly = {variant.call for variant in inputs.large if not variant.is_cheap}
    _in_every_run(trial, inspect)
    refusals = inputs.refusals + [r for survey in inputs.surveys for r in survey.refusals]
    for failure in filter(None, map(aliasing_failure, refusals)):
        raise failure
    unusual = [edge.call for edge in inputs.edges if edge.kind in ("mask", "size 1", "member")]
    unusual += inputs.others if target.op else []
    trial.search(inputs.empty + unusual, probe, optional=True)
    if not target.op:
        return "no alias that its reference lacks" if subject.reference else "reuses no memory"
    return "no alias beyond those that its schema declares" if declared else "returns new memory"


@check(
    "randomness",
    "If it is random, define it with tags=(torch.Tag.nondeterministic_seeded,). If not, look "
    "for uninitialised memory, a race, or state kept between calls.",
)
def randomness(trial: Trial) -> str:
    subject, target = trial.subject, trial.target
    needs_the_tag = bool(target.op) and not (target.composite or target.tagged_random)
    message = "two calls on one input give different results"
    untagged = (
        ", but the operator is not tagged as random, so compiled code may merge or repeat calls"
    )

    def probe(call: Call) -> None:
        if not needs_the_tag:
            return _follows_the_generator(trial, call)
        first = subject.run(call)
        for seed in range(subject.seed + 1, subject.seed + (8 if call in trial.samples else 2)):
            if mismatch := trial.compare.plainly(subject.run(call, seed), first, call):
                raise Failed(message + untagged, call, mismatch)

    if trial.random or target.tagged_random:
        trial.search(trial.samples, probe, shrink=True)
        if needs_the_tag or not trial.repeatable:
            seen = Mismatch("the same result from every call", "another, once")
            raise Failed(
                "the result changed between two calls on one input", trial.samples[0], seen
            )
    # A flag such as `training` may be what makes it random.
    trial.search(trial.inputs.others, probe, optional=True)
    if not trial.random:
        never = len(trial.steady_others) == len(trial.inputs.others)
        if target.tagged_random and never and not target.builtin:
            trial.note("If it is meant to be random, as its tag says, it ignores the seed")
        return "the same result from every call"
    return "random, and the same seed gives the same result"


def _follows_the_generator(trial: Trial, call: Call) -> None:
    """The same seed must give the same numbers, and the next call other ones."""
    subject = trial.subject
    first, held = subject.run(call), []
    for _ in range(2 if trial.random else 1):
        # Take the memory that has just been freed, in case an address serves as the seed.
        held += [t.new_empty(2**n) for t in first.values() for n in range(5) for _ in range(8)]
        if mismatch := trial.compare.plainly(subject.run(call), first, call):
            hint = "Look for a race, uninitialised memory, or state kept between calls. "
            hint += _DRAW_FROM_TORCH
            message = "two calls on one input give different results, even from the same seed"
            raise Failed(message, call, mismatch, hint)
    seeds = range(subject.seed + 1, subject.seed + 7)
    if not all(trial.compare.plainly(subject.run(call, seed), first, call) for seed in seeds):
        return  # It is not random, or so little that two results may be equal by chance.
    again, *later = subject.run_on(call, times=6)
    if mismatch := trial.compare.plainly(again, first, call):
        message = (
            "it draws from Python's or NumPy's generator, which torch.manual_seed leaves alone"
        )
        raise Failed(message, call, mismatch, _DRAW_FROM_TORCH)
    if not any(trial.compare.plainly(result, first, call) for result in later):
        seen = Mismatch("other numbers from each call", "the same ones, until the next seed")
        hint = "Advance the generator: draw the kernel's seed from it, or add to its offset."
        raise Failed("it reads the generator's seed, but does not advance it", call, seen, hint)


@check(
    "stale_state",
    "Do not keep a prepared copy of an argument between calls. Neither its address nor its version "
    "shows an edit through .data, which loaders and optimisers make. Take the prepared tensor as "
    "the argument instead.",
    follows=(reference, mutation),
)
def stale_state(trial: Trial) -> str:
    trial.need_repeatable()
    subject, edits = trial.subject, 0

    def probe(base: Call) -> None:
        nonlocal edits
        call = contiguous(base)
        for i in list(call.tensors)[:8]:
            live, name = call.copy(), call.slots[i].name
            subject.invoke(live)
            live.values[i].data.copy_(edited(call, i, generator(subject.seed)))
            now = live.copy().swap({}, f"{name} edited in place after an earlier call")
            try:
                got = subject.keep(subject.result(live), live)
                expected = subject.run(now)
            except Refused:
                continue
            edits += bool(got)
            message = f"after an edit of {name}, the result still comes from its old values"
            if trial.compare.plainly(got, expected, now) and (
                mismatch := trial.compare(got, subject.run, now)
            ):
                raise Failed(message, now, mismatch)
            # A copy that is kept for every tensor of this shape makes both calls wrong alike.
            unchanged = not trial.compare.plainly(got, subject.run(call), now)
            if unchanged and not trial.random and subject.expected(now):
                try:
                    against_reference(trial, now, got)
                except Failed as failure:
                    raise Failed(message, now, failure.mismatch) from None

    trial.search(trial.samples, probe)
    if not edits:
        raise Inapplicable("it takes no tensor that can be edited, or gives no result")
    return f"follows {edits} edit{'s' * (edits > 1)} between two calls"
