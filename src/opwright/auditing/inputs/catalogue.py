"""All the inputs of one audit. Each kind is derived when a check first asks for it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import torch

from opwright.auditing import errors, messages
from opwright.auditing.calls import FLOATS, Call
from opwright.auditing.fake import Fake
from opwright.auditing.inputs.arguments import Other, others
from opwright.auditing.inputs.binding import Maker
from opwright.auditing.inputs.casts import main_dtype, run_in
from opwright.auditing.inputs.edges import Edge, edges
from opwright.auditing.inputs.layouts import relayouts
from opwright.auditing.inputs.survey import Survey, Variant
from opwright.auditing.inputs.values import widen
from opwright.auditing.subject import Run, Subject
from opwright.auditing.verdicts import Avoided, Fault, Refused


class Catalogue:
    def __init__(
        self,
        subject: Subject,
        first_runs: list[Run],
        makers: list[Maker | None],
        is_valid: Callable[[Call], bool],
        fake: Fake,
    ) -> None:
        self._fake = fake
        self.subject, self.makers, self.is_valid = subject, makers, is_valid
        self.samples = subject.samples
        self.first_runs = first_runs
        """The very first call of each sample."""
        self.refused_by_the_fake: dict[str, str] = {}
        """Why some arguments are missing from `others`."""
        self.refusals: list[Refused] = []
        """What the operator said to the forms that it does not take."""

    @cached_property
    def surveys(self) -> list[Survey]:
        pairs = zip(self.first_runs, self.makers, strict=True)
        return [Survey(self.subject, run, maker, self.is_valid) for run, maker in pairs]

    @property
    def bases(self) -> list[Call]:
        """Each sample, and the same at odd sizes that are past a vector's width."""
        return self.samples + [survey.medium for survey in self.surveys if survey.medium]

    @property
    def tiny(self) -> list[Call]:
        return [survey.tiny for survey in self.surveys if survey.tiny]

    @property
    def small(self) -> list[Variant]:
        return _by_size([variant for survey in self.surveys for variant in survey.small])

    @property
    def large(self) -> list[Variant]:
        return _by_size([variant for survey in self.surveys for variant in survey.large])

    @property
    def variants(self) -> list[Variant]:
        return _by_size(self.small + self.large)

    @property
    def faults(self) -> list[Fault]:
        """What the emulator found at the sizes that are missing from `variants`."""
        _ = self.large
        return [fault for survey in self.surveys for fault in survey.faults]

    @property
    def empty(self) -> list[Call]:
        return [call for survey in self.surveys for call in survey.empty]

    @cached_property
    def edges(self) -> list[Edge]:
        """Unusual values, for which the reference, or else the operator, has a finite answer."""
        return [edge for s in self.surveys for edge in edges(self.subject, s)]

    @cached_property
    def others(self) -> dict[Call, Other]:
        """Each base with other flags, optional arguments and scalars, where those are valid."""
        derived = (other for base in self.bases for other in others(self.subject.target, base))
        return {other.call: other for other in derived if other.is_default or self._may_take(other)}

    @cached_property
    def large_others(self) -> dict[Call, Other]:
        """The large sizes with other flags and defaults, which may choose another loop."""
        bases = (variant.call for variant in self.large if variant.is_cheap)
        derived = (other for base in bases for other in others(self.subject.target, base))
        switched = (other for other in derived if other.is_flag or other.is_default)
        return {other.call: other for other in switched if self.is_valid(other.call)}

    def _may_take(self, other: Other) -> bool:
        """Ask the reference, or the fake if the reference lacks the argument."""
        if self.subject.reference is not None:
            try:
                now, before = map(self.subject.run_reference, (other.call, other.base))
            except Avoided:
                return False
            except Refused as refusal:
                if not messages.WRONG_ARGUMENTS.search(str(refusal.error)):
                    return False
            else:
                nans = [any(widen(t).isnan().any() for t in r.values()) for r in (now, before)]
                return nans != [True, False]
        try:
            if self._fake.exists:
                self._fake.trace(other.call)
        except Avoided:
            return False
        except Refused as refusal:
            if not errors.is_typo(refusal.error):
                self.refused_by_the_fake[other.names] = refusal.message
                return False
        return True

    @cached_property
    def forms(self) -> list[Run]:
        """A run of each sample as it is, in each other dtype, and in each other layout."""
        return [run for sample in self.samples for run in self._forms(sample)]

    def _forms(self, sample: Call) -> Iterator[Run]:
        own = main_dtype(sample)
        dtypes = [dtype for dtype in FLOATS if own and dtype != own]
        forms: list[Call | torch.dtype] = [sample, *dtypes, *relayouts(sample)]
        for form in forms:
            # The checks of layouts and dtypes report a fault in one of these.
            with suppress(Avoided, Fault):
                try:
                    if isinstance(form, Call):
                        yield self.subject.record(form)
                    else:
                        yield run_in(self.subject, sample, form)
                except Refused as refusal:
                    self.refusals.append(refusal)


def _by_size(variants: list[Variant]) -> list[Variant]:
    return sorted({v.call: v for v in variants}.values(), key=lambda variant: variant.call.numel)
