"""The operator under audit: how to call it and its reference, and what is known about it."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from opwright.auditing.calls import Call, Outputs
from opwright.auditing.compare import Comparer
from opwright.auditing.state import seed_everything
from opwright.auditing.survey import Survey
from opwright.auditing.verdicts import Failed, NotRun, Unsupported, Verdict

Watcher = Callable[[Call, str | None], None]
"""Is told each input, and the check to blame for it if that is not the running one."""


class Subject:
    def __init__(
        self,
        op: OpOverload,
        samples: list[Call],
        reference: Callable[..., Any] | None,
        seed: int,
        comparer: Comparer,
    ) -> None:
        self.op = op
        self.samples = samples
        self.reference = reference
        self.seed = seed
        self.compare = comparer
        self.watcher: Watcher | None = None
        self.crashed: set[str] = set()
        """The checks whose inputs crashed an earlier process, and that other checks avoid."""
        self.builtin = op.namespace in ("aten", "prims")
        self.mutates = any(sample.written for sample in samples)
        # Such an operator is replaced by those that it calls, so their schemas and tags apply.
        self.composite = self.has_kernel("CompositeImplicitAutograd")

    def has_kernel(self, key: str) -> bool:
        name = self.op.name()
        return torch._C._dispatch_has_kernel(name) and (
            torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        )

    def announce(self, call: Call, check: str | None = None) -> None:
        """Say which input comes next, in case the kernel takes the process down."""
        if self.watcher:
            self.watcher(call, check)

    def prepare(self, call: Call, seed: int | None = None) -> Call:
        """Seed the generators, and stand in for those that the call holds."""
        seed = self.seed if seed is None else seed
        seed_everything(seed)
        generators = {
            i: torch.Generator(value.device).manual_seed(seed)
            for i, value in enumerate(call.values)
            if isinstance(value, torch.Generator)
        }
        return call.swap(generators) if generators else call

    def invoke(self, live: Call, seed: int | None = None) -> Outputs:
        """Call the operator on these very tensors. Return its results and what it wrote."""
        args, kwargs = self.prepare(live, seed).arguments()
        return self.collect(self.op(*args, **kwargs), live)

    def run(self, call: Call, seed: int | None = None) -> Outputs:
        """Call the operator on a copy."""
        self.announce(call)
        return self.invoke(call.copy(), seed)

    def collect(self, result: Any, live: Call) -> Outputs:
        outputs = _named(result)
        if self.returns_what_it_writes:
            return outputs
        return outputs | {live.slots[i].name: t for i, t in live.written.items()}

    def invoke_reference(self, live: Call) -> Outputs:
        """Call the reference. It may write what the operator writes, or return it instead."""
        assert self.reference is not None
        args, kwargs = self.prepare(live).arguments()
        result = self.reference(*args, **kwargs)
        if self.returns_what_it_writes and result is None:
            result = list(live.written.values())
        outputs = _named(result)
        if not live.written or self.returns_what_it_writes:
            return outputs
        written = {live.slots[i].name: t for i, t in live.written.items()}
        own = len(self.op._schema.returns)
        if len(outputs) == own + len(written):
            values = list(outputs.values())
            return _named(values[:own]) | dict(zip(written, values[own:], strict=True))
        return (outputs if own else {}) | written

    def run_reference(self, call: Call) -> Outputs:
        return self.invoke_reference(call.copy())

    def in_domain(self, call: Call) -> bool:
        """Return False if the reference refuses a derived input, which is then no valid input."""
        if self.reference is not None:
            try:
                self.run_reference(call)
            except Exception:
                return False
        return True

    def valid_size(self, call: Call) -> bool:
        """Ask the reference, or else the fake, before a kernel gets a size it may not take."""
        if self.reference is not None:
            return self.in_domain(call)
        return not self.has_fake or self.traces(call)

    def trace(self, call: Call) -> list[Any]:
        """Return what the fake kernel returns, flattened."""
        mode = self._fake_mode
        fakes = {i: mode.from_tensor(t, static_shapes=True) for i, t in call.copy().tensors.items()}
        args, kwargs = self.prepare(call).swap(fakes).arguments()
        with mode:
            return pytree.tree_leaves(self.op(*args, **kwargs))

    def traces(self, call: Call) -> bool:
        try:
            self.trace(call)
        except Exception:
            return False
        return True

    @cached_property
    def has_fake(self) -> bool:
        return all(self.traces(sample) for sample in self.samples)

    @cached_property
    def _fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv())

    @cached_property
    def returns_what_it_writes(self) -> bool:
        return any(r.alias_info and r.alias_info.is_write for r in self.op._schema.returns)

    @cached_property
    def surveys(self) -> list[Survey]:
        return [Survey(self, sample) for sample in self.samples]

    @property
    def bases(self) -> list[Call]:
        """Each sample, and the same at odd sizes that are past a vector's width."""
        return self.samples + [survey.medium for survey in self.surveys if survey.medium]

    @cached_property
    def repeatable(self) -> bool:
        """Whether the same seed gives the same result."""
        return not any(self.varies(sample, [self.seed] * 3) for sample in self.samples)

    @cached_property
    def random(self) -> bool:
        seeds = range(self.seed, self.seed + 8)
        return any(self.varies(sample, seeds) for sample in self.samples)

    def varies(self, call: Call, seeds: Iterable[int]) -> bool:
        # Cloned, because an operator may hand out the same memory twice.
        results = ({k: t.clone() for k, t in self.run(call, seed).items()} for seed in seeds)
        first = next(results)
        return any(self.compare.plainly(result, first, call) for result in results)

    def need_repeatable(self) -> None:
        if not self.repeatable:
            raise NotRun("the result changes from call to call, whatever the seed")

    def need_deterministic(self) -> None:
        if self.random:
            raise NotRun("the operator is random, so its values cannot be compared")

    def search(self, calls: Iterable[Call], probe: Callable[[Call], object]) -> int:
        """Probe each call and count those that pass. Raise the worst verdict, if there is one.

        A failure is reported on the smallest input that shows it. A call that cannot be probed
        matters only if none can.
        """
        passed = 0
        unsupported: Verdict | None = None
        not_run: Verdict | None = None
        for call in calls:
            self.announce(call)
            try:
                probe(call)
                passed += 1
            except Failed as failure:
                raise self._shrink(failure, call, probe) from None
            except Unsupported as verdict:
                unsupported = unsupported or verdict
            except NotRun as verdict:
                not_run = not_run or verdict
        if unsupported:
            raise unsupported
        if not passed:
            raise not_run or NotRun("the samples give it nothing to try")
        return passed

    def _shrink(self, failure: Failed, call: Call, probe: Callable[[Call], object]) -> Failed:
        smaller = [c for survey in self.surveys for c in survey.small if c.numel < call.numel]
        for candidate in sorted(smaller, key=lambda c: c.numel):
            self.announce(candidate)
            try:
                probe(candidate)
            except Failed as smaller_failure:
                return smaller_failure
            except Exception:
                continue
        return failure


def _named(result: Any) -> Outputs:
    leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
    outputs = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, bool | int | complex):
            leaf = torch.tensor(leaf)
        elif isinstance(leaf, float):
            leaf = torch.tensor(leaf, dtype=torch.float64)
        elif hasattr(leaf, "__array_interface__") and not isinstance(leaf, Tensor):
            leaf = torch.tensor(leaf.copy())  # A reference may answer in NumPy.
        if isinstance(leaf, Tensor):
            if leaf.is_quantized:
                leaf = leaf.dequantize()
            elif leaf.layout != torch.strided:
                leaf = leaf.to_dense()
            outputs["output" if len(leaves) == 1 else f"output[{position}]"] = leaf
    return outputs
