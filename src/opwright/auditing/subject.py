"""Calls the operator and its reference. What their code raises leaves here as a `Verdict`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opwright import events, internals
from opwright.auditing import messages
from opwright.auditing.calls import Call, Change, Changed, Outputs, cloned
from opwright.auditing.state import seed_all_but_torch, seed_everything
from opwright.auditing.target import Target
from opwright.auditing.verdicts import Avoided, Crashed, Fault, Refused, Verdict, brief
from opwright.emulator.faults import BuildError, KernelFault
from opwright.emulator.news import Warned
from opwright.internals import pytree

Step = Literal["kernel", "reference", "check"]
"""What comes next: a plain call of the operator, a call of the reference, or anything else."""


class Stepping(NamedTuple):
    """An event, sent before each step in case that takes the process down."""

    subject: "Subject"
    call: Call
    step: Step


class Run(NamedTuple):
    """One call of the operator."""

    call: Call
    live: Call
    """The copy that it was given, as it left it."""
    result: Any
    outputs: Outputs
    """Copies of what it returned and wrote."""


class Subject:
    def __init__(
        self, target: Target, samples: list[Call], reference: Callable[..., Any] | None, seed: int
    ) -> None:
        self.target = target
        self.samples = samples
        self.reference = None if reference is None else target.adapt(reference)
        self.seed = seed
        self.avoided: set[Changed] = set()
        returns = target.schema.returns if target.op else []
        self.returns = len(returns)
        self.returns_what_it_writes = any(r.alias_info and r.alias_info.is_write for r in returns)
        self.current = samples[0]
        """The input that the running check works on."""
        self.warnings: dict[Warned, Call] = {}
        """What the emulator has warned of, each with the first input for which it did."""
        self._calling = False
        self._suspected: Crashed | None = None

    @property
    def mutates(self) -> bool:
        return any(sample.written.keys() & sample.operands.keys() for sample in self.samples)

    def announce(self, call: Call) -> None:
        """Say which input the check works on from now on."""
        self.current = call
        self._tell(call, "check")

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

    @contextmanager
    def trying(self, what: str, call: Call, by_reference: bool = False) -> Iterator[None]:
        """Run code that is not the audit's. An error in it is a refusal of `what`, or a fault."""
        if self.avoided.intersection(call.changes):
            raise Avoided("an input of this kind crashed the process in another check", call)

        def keep(warning: Warned) -> None:
            if not by_reference:
                self.warnings.setdefault(warning, call if _is_plain(call) else self.current)

        try:
            with events.listening(Warned, keep):
                yield
            if torch.cuda.is_initialized():  # A GPU reports an error only when it is waited for.
                torch.cuda.synchronize()
        except Refused as refusal:
            raise self._explain(refusal.error, what, call, by_reference) from refusal.error
        except (Verdict, Crashed, BuildError):
            raise
        except SystemExit as error:
            shown = call if _is_plain(call) else self.current
            raise Crashed(shown, RuntimeError(repr(error)), by_reference, self._calling) from error
        except Exception as error:
            if messages.COMPILER_MISSING.search(brief(error, 2000)):
                raise  # The machine failed, not the operator, and nothing was checked.
            raise self._explain(error, what, call, by_reference) from error

    def _explain(self, error: Exception, what: str, call: Call, by_reference: bool) -> Exception:
        plain = _is_plain(call)
        shown, in_forward = call if plain else self.current, plain and self._calling
        fault = None if by_reference else _kernel_fault(error)
        # Triton's compiler may refuse another dtype, as any operator may.
        is_cast = any(isinstance(c, torch.dtype) or c is Change.MIXED_DTYPES for c in call.changes)
        if fault and not (fault.kind == "compile" and is_cast):
            return Fault(fault.kind, fault.kernel, fault.detail, shown)
        trap = None if by_reference else messages.EMULATOR_TRAP.search(str(error))
        if trap and _only_its_form_differs(shown):
            return Fault("assertion", trap[1], trap[2], shown)
        crash = Crashed(shown, error, by_reference, in_forward)
        if messages.GPU_LOST.search(str(error)):
            return crash
        self._suspected = self._suspected or crash
        return Refused(what, shown, error, by_rule=not (by_reference or in_forward))

    def confirm_alive(self) -> None:
        """If the last call was refused, make sure that the sample is not now refused too."""
        if (crash := self._suspected) and not self.accepts(self.samples[0]):
            raise crash

    def result(self, live: Call, seed: int | None = None, what: str = "the operator") -> Any:
        """Call the operator on these very tensors, and return what it returns."""
        args, kwargs = self.prepare(live, seed).arguments()
        with self._step(live, "kernel"), self.trying(what, live):
            result = self.target.function(*args, **kwargs)
        if _is_plain(live):
            self._suspected = None
        return result

    def invoke(self, live: Call, seed: int | None = None, what: str = "the operator") -> Outputs:
        """The same, but return its results and what it wrote, by name."""
        return self.collect(self.result(live, seed, what), live)

    def record(self, call: Call, seed: int | None = None, what: str = "the operator") -> Run:
        """Call the operator on a copy, and keep all that there is to see."""
        live = call.copy()
        try:
            result = self.result(live, seed, what)
        except Verdict as verdict:
            verdict.call = call  # The copy may have been half written.
            raise
        return Run(call, live, result, self.keep(result, live))

    def keep(self, result: Any, live: Call) -> Outputs:
        return cloned(self.collect(result, live))

    def run(self, call: Call, seed: int | None = None, what: str = "the operator") -> Outputs:
        return self.record(call, seed, what).outputs

    def run_on(self, call: Call, times: int) -> Iterator[Outputs]:
        """Seed only torch's generators as usual, and only once. Then call again and again."""
        seeded = self.prepare(call)
        seed_all_but_torch(self.seed + 1)
        for _ in range(times):
            args, kwargs = (live := seeded.copy()).arguments()
            with self._step(live, "kernel"), self.trying("the operator", live):
                result = self.target.function(*args, **kwargs)
            yield self.keep(result, live)

    def accepts(self, call: Call) -> bool:
        try:
            self.run(call)
        except (Refused, Avoided):
            return False
        return True

    def collect(self, result: Any, live: Call) -> Outputs:
        return named(result) | ({} if self.returns_what_it_writes else _written(live))

    def reference_result(self, live: Call) -> Any:
        assert self.reference is not None
        args, kwargs = self.prepare(live).arguments()
        with self._step(live, "reference"), self.trying("the reference", live, by_reference=True):
            return self.reference(*args, **kwargs)

    def invoke_reference(self, live: Call) -> Outputs:
        """Call the reference. It may write what the operator writes, or return it instead."""
        result, written = self.reference_result(live), _written(live)
        if self.returns_what_it_writes and result is None:
            result = list(written.values())
        outputs = named(result)
        if not written or self.returns_what_it_writes:
            return outputs
        own = self.returns
        if len(outputs) == own + len(written):
            values = list(outputs.values())
            return named(values[:own]) | dict(zip(written, values[own:], strict=True))
        return (outputs if own else {}) | written

    def run_reference(self, call: Call) -> Outputs:
        return self.invoke_reference(call.copy())

    def expected(self, call: Call) -> Outputs | None:
        """Return the reference's answer, or None if there is none or it refuses this input."""
        try:
            return self.run_reference(call) if self.reference else None
        except (Refused, Avoided):
            return None

    @contextmanager
    def _step(self, call: Call, step: Step) -> Iterator[None]:
        plain = events.is_heard(Stepping) and _is_plain(call)
        self._tell(call if plain else self.current, step if plain or step != "kernel" else "check")
        self._calling = True
        try:
            yield
        finally:
            self._calling = False
            self._tell(self.current, "check")

    def _tell(self, call: Call, step: Step) -> None:
        events.send(Stepping(self, call, step))


def _is_plain(call: Call) -> bool:
    """Whether neither autograd nor a transform nor a tracer takes part in the call."""
    return not any(
        type(t) is not Tensor or t.requires_grad or internals.is_transformed(t)
        for t in call.tensors.values()
    )


def _only_its_form_differs(call: Call) -> bool:
    """Whether it is a sample at another size, in another layout or in another dtype. A device
    assertion may refuse unusual values, but it must not end the process for such an input."""
    changes = set(call.changes) - {Change.VALUES}
    return bool(changes) and not changes & {Change.EDGE, Change.ARGUMENT, Change.MIXED_DTYPES}


def _kernel_fault(error: BaseException | None) -> KernelFault | None:
    """Find the emulator's fault, which a compiler or a wrapper may have put inside another."""
    if error is None or isinstance(error, KernelFault):
        return error
    if inner := _kernel_fault(error.__cause__):
        return inner
    match = messages.EMULATOR_FAULT.search(str(error))
    return KernelFault(*match.groups("")) if match else None  # type: ignore[arg-type]


def _written(live: Call) -> Outputs:
    return {live.slots[i].name: t for i, t in live.written.items() if not live.slots[i].state}


def named(result: Any) -> Outputs:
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
