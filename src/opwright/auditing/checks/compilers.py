"""Does the operator mean the same to opcheck, torch.compile and torch.export as in eager mode?"""

import io
import itertools
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from opwright import internals
from opwright.auditing import messages
from opwright.auditing.calls import Call, Function, Outputs, cloned
from opwright.auditing.checks.backward import backward
from opwright.auditing.checks.backward_fakes import backward_fake
from opwright.auditing.checks.contracts import aliasing, mutation, randomness, stale_state
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.fakes import fake
from opwright.auditing.checks.results import reference
from opwright.auditing.checks.tape import backward_writes
from opwright.auditing.inputs.layouts import contiguous, relayouts
from opwright.auditing.inputs.values import widen
from opwright.auditing.oracles.compare import metadata_mismatch
from opwright.auditing.oracles.gradients import Pullback, pullback, with_grad
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import (
    Failed,
    Inapplicable,
    Mismatch,
    NotRun,
    Refused,
    Verdict,
    brief,
)
from opwright.internals import compiler_settings

# A compiler trusts these contracts, so breaking one of them is the cause of what it then does.
_CONTRACTS = (
    fake,
    mutation,
    aliasing,
    randomness,
    stale_state,
    reference,
    backward,
    backward_writes,
    backward_fake,
)
_COMPILES: dict[str, Any] = {"follows": _CONTRACTS, "compiles": True}
_TRACES: dict[str, Any] = _COMPILES | {"traces": True}
_serial = itertools.count()


def _of_tensors(trial: Trial, call: Call) -> Callable[..., Any]:
    """Return the call as a function of its tensors alone, which a compiler can trace."""
    markers = {i: slice(position, None) for position, i in enumerate(call.tensors)}
    op, (args, kwargs) = (
        trial.target.function,
        trial.subject.prepare(call).swap(markers).arguments(),
    )

    def fill(value: Any, tensors: tuple[Tensor, ...]) -> Any:
        if isinstance(value, dict):
            return {key: fill(item, tensors) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [fill(item, tensors) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        return tensors[value.start] if isinstance(value, slice) else value

    def function(*tensors: Tensor) -> Any:
        return op(*fill(args, tensors), **fill(kwargs, tensors))

    # Dynamo keeps its graphs on the code object, and limits their number. A copy starts afresh,
    # without a reset that would throw away the caller's graphs too.
    code = function.__code__.replace(co_name=f"audited_{next(_serial)}")
    return FunctionType(code, function.__globals__, closure=function.__closure__)


def _as_function(trial: Trial, traced: Callable[..., Any], what: str, call: Call) -> Function:
    def function(live: Call) -> Outputs:
        trial.subject.prepare(live)
        # Dynamo prints the graph so far when it gives up.
        with trial.subject.trying(what, call), redirect_stderr(io.StringIO()):
            result = traced(*(live.values[i] for i in call.tensors))
        return trial.subject.collect(result, live)

    return function


def _compile(
    trial: Trial, call: Call, backend: Any, what: str, like: Call | None = None
) -> Function:
    """The sizes that differ from those of `like` are symbolic, as they are in a second graph."""
    compiled = torch.compile(
        _of_tensors(trial, call), backend=backend, fullgraph=True, dynamic=False
    )

    def traced(*tensors: Tensor) -> Any:
        for t, usual in zip(tensors, (like or call).tensors.values(), strict=True):
            for dim, (size, old) in enumerate(zip(t.shape, usual.shape, strict=False)):
                if size != old:
                    internals.keep_symbolic(t, dim)
        return compiled(*tensors)

    return _as_function(trial, traced, what, call)


def _same_as_eager(trial: Trial, got: Outputs, call: Call, what: str) -> None:
    if trial.random:
        expected = trial.subject.run(call)
        same_rank = [t.ndim for t in got.values()] == [t.ndim for t in expected.values()]
        mismatch = None if same_rank else metadata_mismatch(got, expected)
    else:
        mismatch = trial.compare(cloned(got), trial.subject.run, call)
    if mismatch:
        raise Failed(f"{what} differs from eager mode", call, mismatch)


def _gradients(trial: Trial, call: Call) -> Pullback | None:
    with suppress(Verdict):
        return pullback(trial.subject, call) if trial.trains and not trial.subject.mutates else None
    return None


@check(
    "autocast",
    "Give it an autocast rule (torch.library.register_autocast), or run the kernel's body "
    "under torch.autocast(device_type, enabled=False).",
    function_hint="Use torch.amp.custom_fwd, or run the body with autocast switched off.",
    **_COMPILES,
)
def autocast(trial: Trial) -> str:
    subject = trial.subject

    def probe(call: Call) -> None:
        if not call.floats:
            raise Inapplicable("no argument is a floating-point tensor")
        device = next(iter(call.floats.values())).device.type
        dtype = torch.get_autocast_dtype(device)
        plain = subject.run(call)
        with torch.autocast(device):
            eager = subject.run(call, what="autocast")
        if not metadata_mismatch(eager, plain) and (
            trial.random or not trial.compare.plainly(eager, plain, call)
        ):
            return
        if trial.compiles:
            with compiler_settings(), torch.autocast(device), trial.rules(tracing=True):
                got = _compile(trial, call, "aot_eager", "compiling under autocast")(call.copy())
            if mismatch := metadata_mismatch(got, eager):
                expected = f"{mismatch.expected}, as in eager mode"
                message = "under autocast, compiled code and eager mode give different dtypes"
                raise Failed(message, call, Mismatch(expected, mismatch.actual))
            if not trial.compare.plainly(got, eager, call, precision=dtype):
                return
        if trial.random:
            return
        if mismatch := trial.compare(eager, subject.run, call, dtypes=False, precision=dtype):
            raise Failed("the result is wrong under autocast", call, mismatch)

    trial.search(trial.samples, probe)
    return ("eager mode and compiled code agree" if trial.compiles else "right") + " under autocast"


@check(
    "side_effects",
    "Make the effect visible: write to a tensor named in mutates_args, or return a value "
    "that the program goes on to use.",
    follows=(mutation, fake),
    operators_only=True,
    traces=True,
    compiles=True,
)
def side_effects(trial: Trial) -> str:
    if trial.subject.returns or trial.subject.mutates:
        raise Inapplicable("its result or its declared write keeps it in a compiled graph")
    call, kept = trial.samples[0], False

    def inspect(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        nonlocal kept
        graph.graph.eliminate_dead_code()
        kept |= any(trial.target.op in (node.target, *node.args[:2]) for node in graph.graph.nodes)
        return graph.forward

    with compiler_settings(), trial.rules():
        _compile(trial, call, internals.backend_that_shows(inspect), "torch.compile")(call.copy())
    if not kept and not trial.target.composite:
        raise Failed(
            "it returns nothing and writes to no argument, so torch.compile drops the call",
            call,
            Mismatch("the operator in the compiled graph", "a graph without it"),
        )
    return "torch.compile keeps the call"


@check(
    "opcheck",
    "Run torch.library.opcheck on this input for the whole traceback.",
    operators_only=True,
    **_TRACES,
)
def opcheck(trial: Trial) -> str:
    subject, target = trial.subject, trial.target

    def probe(call: Call) -> None:
        outputs = subject.run(call)
        if any("float8" in str(t.dtype) for t in (*call.tensors.values(), *outputs.values())):
            raise NotRun("opcheck rejects sound operators on float8")
        gradients = _gradients(trial, call)
        results = [*outputs.values(), *((gradients and gradients.first) or {}).values()]
        tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # This test counts NaN as a difference, and seeds only torch's generator.
        if not trial.random and not any(widen(t).isnan().any() for t in results):
            tests.append("test_aot_dispatch_dynamic")

        live = with_grad(call, gradients.inputs if gradients else [])
        args, kwargs = subject.prepare(live).arguments()
        assert target.op is not None
        outcomes = torch.library.opcheck(
            target.op, args, kwargs, test_utils=tests, raise_exception=False
        )
        refusals: list[Refused] = []
        for test, error in outcomes.items():
            if not isinstance(error, Exception):
                continue
            if isinstance(error, ImportError):
                raise NotRun(f"opcheck needs a missing package: {brief(error)}")
            try:
                with subject.trying(test, call):  # It may be a fault, or a crash.
                    raise error
            except Refused as refusal:
                refusals.append(refusal)
            if not target.builtin:
                mismatch = Mismatch("SUCCESS", brief(error, 400))
                raise Failed(f"torch.library.opcheck fails {test}", call, mismatch)
        if refusals:
            raise refusals[0]

    trial.search(trial.samples, probe)
    return "torch.library.opcheck passes"


def _compiled(trial: Trial, backend: str) -> str:
    differentiated = False

    def probe(call: Call, like: Call | None = None) -> None:
        nonlocal differentiated
        what = "torch.compile" + " with Inductor" * (backend == "inductor")
        what += " at a second size" * bool(like)
        function = _compile(trial, call, backend, what, like)
        gradients = None if trial.random else _gradients(trial, call)
        try:
            with compiler_settings(inductor=backend == "inductor"):
                got = function(with_grad(call, gradients.inputs if gradients else []))
                grads = gradients and replace(gradients, function=function)(gradients.call)
        except Refused as refusal:
            # Inductor's run-time assertion on an output is a broken contract, not a refusal.
            error = refusal.error
            if isinstance(error, AssertionError) and messages.COMPILED_ASSERTION.search(str(error)):
                seen = Mismatch("the output that the fake kernel describes", brief(error))
                raise Failed(
                    "compiled code finds that the fake kernel is wrong", call, seen
                ) from None
            raise
        _same_as_eager(trial, got, call, what)
        if gradients and grads and (mismatch := trial.compare(grads, gradients, gradients.call)):
            raise Failed(f"the gradient under {what} differs from eager mode", call, mismatch)
        differentiated |= bool(gradients)

    calls = list(trial.samples)
    if backend == "inductor":  # It alone relies on strides.
        calls += filter(trial.subject.accepts, itertools.islice(relayouts(calls[0]), 1))
    trial.search(calls, probe)
    # A second size makes the compiler trace both passes again, with symbols for sizes. For the
    # forward alone, the check of dynamic shapes has seen that, but not Inductor's code for it.
    second, again = trial.inputs.surveys[0].medium, 0
    is_traceable = second and (not trial.target.op or trial.fake.takes(second))
    if second and is_traceable and (differentiated or backend == "inductor"):
        again = trial.search([second], partial(probe, like=calls[0]), optional=True)
    if trial.random:
        return "one graph; values not compared, as the operator is random"
    passes = ", forward and backward" * differentiated
    return f"one graph, equal to eager mode{passes}" + ", at two sizes" * again


compile_ = check(
    "compile",
    "The schema and the fake kernel must describe the real kernel, and the backward must "
    "call only operators, not raw kernels.",
    function_hint="Register the kernel as an operator, so that the compiler knows what it does.",
    **_TRACES,
)(partial(_compiled, backend="aot_eager"))


@check(
    "export",
    "The schema and the fake kernel must describe the real kernel.",
    function_hint="Register the kernel as an operator, so that the exported program can name it.",
    **_TRACES,
)
def export(trial: Trial) -> str:
    subject = trial.subject

    def probe(call: Call) -> None:
        function = _of_tensors(trial, call)

        class Audited(torch.nn.Module):
            def forward(self, *tensors: Tensor) -> Any:
                return function(*tensors)

        tensors, file = tuple(contiguous(call).tensors.values()), io.BytesIO()
        with subject.trying("torch.export", call), redirect_stderr(io.StringIO()):
            # Only the strict way keeps a raw kernel from being given tensors that have no memory.
            program = torch.export.export(Audited(), tensors, strict=not trial.target.op)
        with subject.trying("saving and loading the exported program", call):
            torch.export.save(program, file)
            file.seek(0)
            loaded = torch.export.load(file).module()
        got = _as_function(trial, loaded, "the exported program", call)(call.copy())
        _same_as_eager(trial, got, call, "the exported program")

    trial.search(trial.samples, probe)
    if trial.random:
        return "saved, loaded and run; values not compared, as the operator is random"
    return "saved, loaded, and equal to eager mode"


inductor = check(
    "inductor",
    "Inductor trusts the fake kernel's shapes, strides and dtypes, and the schema's word on "
    "writes and aliases.",
    on_request=True,
    **_TRACES,
)(partial(_compiled, backend="inductor"))
