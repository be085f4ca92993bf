"""What a check works with: the operator, the inputs, the oracles, and the loop that tries them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from opwright.auditing import errors
from opwright.auditing.calls import Call, Change, Outputs
from opwright.auditing.fake import Fake
from opwright.auditing.inputs.binding import Maker
from opwright.auditing.inputs.catalogue import Catalogue
from opwright.auditing.inputs.values import draw, free_values, generator
from opwright.auditing.oracles.compare import Comparer
from opwright.auditing.subject import Run, Subject
from opwright.auditing.verdicts import Broken, Failed, NotRun, Refused, Unsupported, Verdict

_MAX_NOTES = 3
_TYPO_HINT = (
    "This is a mistake in the rule's own code, and every caller that needs the rule meets it. To "
    "refuse something on purpose, raise NotImplementedError."
)
_TRACING_HINT = (
    "torch.compile and torch.export need a fake kernel (register_fake) for the operator and for "
    "each one that its backward calls. A fake kernel must repeat the schema's defaults, and it "
    "cannot read a tensor's values. A backward must call operators, not raw kernels. If the "
    "operator is never compiled or exported, pass eager_only=True."
)


class Trial:
    def __init__(
        self,
        subject: Subject,
        makers: list[Maker | None],
        compare: Comparer,
        first_runs: list[Run],
        trains: bool,
        compiles: bool,
        emulated: bool,
    ) -> None:
        self.subject, self.target, self.compare = subject, subject.target, compare
        self.samples = subject.samples
        self.trains = trains
        """Whether gradients matter."""
        self.compiles = compiles
        """Whether compiling and exporting matter."""
        self.emulated = emulated
        """Whether the samples' kernels ran in the emulator."""
        self.fake = Fake(subject)
        self.inputs = Catalogue(subject, first_runs, makers, self._is_valid, self.fake)
        self.begin(traces=False)

    def begin(self, traces: bool) -> None:
        """Start on another check."""
        self.notes: list[str] = []
        self.unchecked: list[str] = []
        self._traces = traces

    def _is_valid(self, call: Call) -> bool:
        """Ask the reference, or else the fake, before a kernel gets a size it may not take."""
        if self.subject.reference is not None:
            return self.subject.expected(call) is not None
        return not self.fake.exists or self.fake.takes(call)

    @cached_property
    def repeatable(self) -> bool:
        """Whether the same seed gives the same result."""
        return not any(self.varies(sample, [self.subject.seed] * 3) for sample in self.samples)

    @cached_property
    def random(self) -> bool:
        seeds = range(self.subject.seed, self.subject.seed + 8)
        return any(self.varies(sample, seeds) for sample in self.samples)

    def varies(self, call: Call, seeds: Iterable[int]) -> bool:
        results = (self.subject.run(call, seed) for seed in seeds)
        first = next(results)
        return any(self.compare.plainly(result, first, call) for result in results)

    @cached_property
    def steady_others(self) -> list[Call]:
        """The calls with other arguments that the operator takes, and that are not random."""
        steady = []
        for call in self.inputs.others:
            with suppress(Verdict):
                steady += [] if self.varies(call, (0, 1)) else [call]
        return steady

    @cached_property
    def others_for_derivatives(self) -> list[Call]:
        """The same, without a flag by which the caller says what gradient there is to be."""
        return [call for call in self.steady_others if not self.inputs.others[call].sets_gradients]

    def small_others(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if self.inputs.others[call].base in self.samples]

    def large_others(self, calls: list[Call]) -> list[Call]:
        """Return the same changes at large sizes, where only a reference can judge them."""
        if self.subject.reference is None:
            return []
        changes = {self.inputs.others[call].change for call in calls}
        return [call for call, other in self.inputs.large_others.items() if other.change in changes]

    def need_repeatable(self) -> None:
        if not self.repeatable:
            raise NotRun("the result changes from call to call, whatever the seed")

    def need_deterministic(self) -> None:
        if self.random:
            raise NotRun("the operator is random, so its values cannot be compared")

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(text)

    def leave(self, text: str) -> None:
        """Say what the running check cannot judge, although it may go on to pass."""
        if text not in self.unchecked and len(self.unchecked) < _MAX_NOTES:
            self.unchecked.append(text)

    @contextmanager
    def rules(self, tracing: bool = False) -> Iterator[None]:
        """Inside the block, an error that refuses nothing on purpose is a failure."""
        try:
            yield
        except Refused as refusal:
            changes = refusal.call.changes if refusal.call else ()
            if not refusal.by_rule or self.target.builtin or Change.EDGE in changes:
                raise
            must_trace = (tracing or self._traces) and self.target.op
            # A fake kernel may narrow what it takes on purpose, but not so as to refuse the sample.
            may_narrow = changes and refusal.what.startswith("the fake kernel")
            if must_trace and not (may_narrow and errors.is_deliberate(refusal.error)):
                raise Broken(refusal, _TRACING_HINT) from None
            if errors.is_typo(refusal.error):
                raise Broken(refusal, _TYPO_HINT) from None
            raise

    def signs_may_be_free(self, got: Outputs, expected: Outputs, call: Call) -> bool:
        """Note two results of the operator that differ only as those of a factorisation may."""
        if self.compare.but_for_signs(got, expected, call):
            if not self.notes:
                self.note(f"If the sign of a row or column is not free, look at {call}")
            return True
        return False

    def search(
        self,
        calls: Iterable[Call],
        probe: Callable[[Call], object],
        *,
        shrink: bool = False,
        optional: bool = False,
    ) -> int:
        """Probe each call and count those that pass. Raise the worst verdict, if there is one.

        A failure that rests on a guess becomes a note. A call that cannot be probed matters only
        if none can, and a refusal at another size only leaves that size unchecked.

        :param shrink: Report a failure at the smallest size that shows it.
        :param optional: These calls are extras, so only a failure matters.
        """
        passed = 0
        worst: Verdict | None = None
        gaps: list[Unsupported] = []
        probe = self.rules()(probe)
        for call in calls:
            self.subject.announce(call)
            try:
                probe(call)
                passed += 1
            except Failed as failure:
                if not self.is_doubtful(failure, call, probe):
                    raise self._smallest(failure, call, probe) if shrink else failure from None
                worst = worst or NotRun("what it saw rests on a guess: see the note")
            except (Unsupported, NotRun) as verdict:
                if isinstance(verdict, Unsupported) and _leaves_a_gap(call, verdict):
                    gaps.append(verdict)
                elif not worst or (isinstance(verdict, Unsupported) and isinstance(worst, NotRun)):
                    worst = verdict
            self.subject.confirm_alive()
        if not optional and (isinstance(worst, Unsupported) or not passed):
            raise worst or next(iter(gaps), NotRun("the samples give it nothing to try"))
        self.leave_refused(gaps)
        return passed

    def leave_refused(self, refusals: Sequence[Unsupported]) -> None:
        if refusals:
            more = f", and on {len(refusals) - 1} more" * (len(refusals) > 1)
            self.leave(f"{refusals[0].message}, on {refusals[0].call}{more}")

    def is_doubtful(
        self, failure: Failed, call: Call, probe: Callable[[Call], object] | None = None
    ) -> bool:
        """Note a failure that rests on a guess, and return whether this one does."""
        guess = call.guess or (failure.call.guess if failure.call else "")
        if not guess and call.rival and probe and _passes(probe, call.rival):
            guess = "an integer argument that equals a size is that size"
        if not guess and Change.VALUES in failure.changes and self._left_out_by_reference:
            guess = f"{self._left_out_by_reference} need not be computed from the other arguments"
        if guess:
            expected, actual = failure.mismatch
            detail = f": expected {expected}, got {actual}" * bool(expected)
            self.note(f"If {guess}, then {failure.message}, on {failure.call or call}{detail}")
        return bool(guess)

    @cached_property
    def _left_out_by_reference(self) -> str:
        """Name an argument that only the operator reads. It is then a saved result, or the like."""
        subject = self.subject
        for sample in self.samples if subject.reference and not self.random else ():
            for i, t in free_values(sample).items():
                call = sample.swap({i: draw(t, t.shape, generator(subject.seed))})
                with suppress(Verdict):
                    moves = [
                        bool(self.compare.plainly(run(call), run(sample), call))
                        for run in (subject.run, subject.run_reference)
                    ]
                    if moves == [True, False] and not sample.slots[i].written:
                        return sample.slots[i].name
        return ""

    def _smallest(self, failure: Failed, call: Call, probe: Callable[[Call], object]) -> Failed:
        for variant in self.inputs.small:
            if variant.call.numel < call.numel and not (variant.call.guess or variant.call.rival):
                self.subject.announce(variant.call)
                try:
                    probe(variant.call)
                except Failed as smaller:
                    if type(smaller) is type(failure):
                        smaller.changes = failure.changes
                        return smaller
                except Verdict:
                    continue
        return failure


def _leaves_a_gap(call: Call, verdict: Unsupported) -> bool:
    """What the kernel itself says to other arguments is reported once, by their own check."""
    if call.changes[-1:] == (Change.ARGUMENT,):
        return not (isinstance(verdict, Refused) and verdict.what == "the operator")
    return call.changes[-1:] == (Change.SIZE,)


def _passes(probe: Callable[[Call], object], call: Call) -> bool:
    try:
        probe(call)
    except Verdict:
        return False
    return True
