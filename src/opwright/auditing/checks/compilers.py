"""Does the operator mean the same to opcheck, torch.compile and torch.export as in eager mode?"""

import io
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from opwright.auditing.calls import Call, Function, Outputs
from opwright.auditing.compare import metadata_mismatch, widen
from opwright.auditing.differentiation import Pullback, pullback, with_grad
from opwright.auditing.layouts import contiguous, relayouts
from opwright.auditing.subject import Subject
from opwright.auditing.verdicts import (
    Failed,
    Mismatch,
    NotRun,
    Unsupported,
    Verdict,
    brief,
    refusal,
)

_NO_FAKE = re.compile(
    r"no fake impl|UnsupportedOperatorException|DynamicOutputShapeException"
    r"|DataDependentOutputException|no fake impl or Meta kernel|'Meta' backend",
    re.IGNORECASE,
)
_serial = itertools.count()


def _of_tensors(subject: Subject, call: Call) -> Callable[..., Any]:
    """Return the call as a function of its tensors alone, which a compiler can trace."""
    op, (args, kwargs) = subject.op, subject.prepare(call).swap(_markers(call)).arguments()

    def fill(value: Any, tensors: tuple[Tensor, ...]) -> Any:
        if isinstance(value, list | tuple):
            return [fill(item, tensors) for item in value]
        return tensors[value.start] if isinstance(value, slice) else value

    def function(*tensors: Tensor) -> Any:
        return op(*fill(args, tensors), **{k: fill(v, tensors) for k, v in kwargs.items()})

    # Dynamo keeps its graphs on the code object, and limits their number. A copy starts afresh,
    # without a reset that would throw away the caller's graphs too.
    code = function.__code__.replace(co_name=f"audited_{next(_serial)}")
    return FunctionType(code, function.__globals__, closure=function.__closure__)


def _markers(call: Call) -> dict[int, slice]:
    return {i: slice(position, None) for position, i in enumerate(call.tensors)}


def _as_function(subject: Subject, traced: Callable[..., Any]) -> Function:
    def function(live: Call) -> Outputs:
        subject.prepare(live)
        return subject.collect(traced(*live.tensors.values()), live)

    return function


@contextmanager
def _compiler_settings(backend: Any) -> Iterator[None]:
    import torch._dynamo
    import torch._functorch.config

    dynamo = torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True, suppress_errors=False
    )
    # The caches do not notice that a backward or a fake kernel was edited.
    with dynamo, torch._functorch.config.patch(enable_autograd_cache=False):
        if backend != "inductor":
            yield
            return
        import torch._inductor.config

        with torch._inductor.config.patch(fx_graph_cache=False, fallback_random=True):
            yield


def _compile(subject: Subject, call: Call, backend: Any) -> Function:
    traced = torch.compile(
        _of_tensors(subject, call), backend=backend, fullgraph=True, dynamic=False
    )
    return _as_function(subject, traced)


def _same_as_eager(subject: Subject, got: Outputs, call: Call, what: str) -> None:
    if subject.random:
        expected = subject.run(call)
        same_rank = [t.ndim for t in got.values()] == [t.ndim for t in expected.values()]
        mismatch = None if same_rank else metadata_mismatch(got, expected)
    else:
        mismatch = subject.compare({k: t.clone() for k, t in got.items()}, subject.run, call)
    if mismatch:
        raise Failed(f"{what} differs from eager mode", call, mismatch)


def _gradients(subject: Subject, call: Call) -> Pullback | None:
    with suppress(Verdict):
        return None if subject.mutates else pullback(subject, call)
    return None


def compiled(subject: Subject, backend: str) -> str:
    what = "torch.compile" + " with Inductor" * (backend == "inductor")
    differentiated = False

    def probe(call: Call) -> None:
        nonlocal differentiated
        if call not in calls:
            raise NotRun("compiling is too slow to search for a smaller input")
        function = _compile(subject, call, backend)
        gradients = None if subject.random else _gradients(subject, call)
        with _compiler_settings(backend), refusal(what, call), _assertions(call):
            got = function(with_grad(call, gradients.inputs if gradients else []))
            _same_as_eager(subject, got, call, what)
            if gradients is None:
                return
            size = len(call.values)
            ours = replace(
                gradients, function=lambda c: function(replace(c, values=c.values[:size]))
            )
            grads = ours(gradients.call)
        if mismatch := subject.compare(grads, gradients, gradients.call):
            raise Failed(f"the gradient under {what} differs from eager mode", call, mismatch)
        differentiated = True

    calls = list(subject.samples)
    if backend == "inductor":  # It alone relies on strides.
        for call in list(relayouts(subject.samples[0]))[:1]:
            with suppress(Exception):
                subject.run(call)
                calls.append(call)
    subject.search(calls, probe)
    if subject.random:
        return "one graph; values not compared, as the operator is random"
    return "one graph, equal to eager mode" + ", forward and backward" * differentiated


@contextmanager
def _assertions(call: Call) -> Iterator[None]:
    """Inductor's run-time assertion on an output is a broken contract, not a refusal."""
    try:
        yield
    except AssertionError as error:
        if not re.search(r"expected size|wrong number of dimensions|aligned", str(error)):
            raise
        mismatch = Mismatch("the output that the fake kernel describes", brief(error))
        raise Failed("compiled code finds that the fake kernel is wrong", call, mismatch) from error


def export(subject: Subject) -> str:
    def probe(call: Call) -> None:
        if call not in subject.samples:
            raise NotRun("exporting is too slow to search for a smaller input")
        function = _of_tensors(subject, call)

        class Audited(torch.nn.Module):
            def forward(self, *tensors: Tensor) -> Any:
                return function(*tensors)

        with refusal("torch.export", call):
            program = torch.export.export(Audited(), tuple(contiguous(call).tensors.values()))
        with refusal("saving and loading the exported program", call):
            file = io.BytesIO()
            torch.export.save(program, file)
            file.seek(0)
            got = _as_function(subject, torch.export.load(file).module())(call.copy())
        _same_as_eager(subject, got, call, "the exported program")

    subject.search(subject.samples, probe)
    if subject.random:
        return "saved, loaded and run; values not compared, as the operator is random"
    return "saved, loaded, and equal to eager mode"


def autocast(subject: Subject) -> str:
    def probe(call: Call) -> None:
        if not call.floats:
            raise NotRun("no argument is a floating-point tensor")
        device = next(iter(call.floats.values())).device.type
        dtype = torch.get_autocast_dtype(device)
        plain = subject.run(call)
        with refusal("autocast", call), torch.autocast(device):
            eager = subject.run(call)
        if not metadata_mismatch(eager, plain) and (
            subject.random or not subject.compare.plainly(eager, plain, call)
        ):
            return
        settings = _compiler_settings("aot_eager")
        with settings, refusal("compiling under autocast", call), torch.autocast(device):
            got = _compile(subject, call, "aot_eager")(call.copy())
        if mismatch := metadata_mismatch(got, eager):
            expected = f"{mismatch.expected}, as in eager mode"
            message = "under autocast, compiled code and eager mode give different dtypes"
            raise Failed(message, call, Mismatch(expected, mismatch.actual))
        if subject.random or not subject.compare.plainly(got, eager, call, precision=dtype):
            return
        if mismatch := subject.compare(eager, subject.run, call, dtypes=False, precision=dtype):
            raise Failed("the result is wrong under autocast", call, mismatch)

    subject.search(subject.samples, probe)
    return "eager mode and compiled code agree under autocast"


def side_effects(subject: Subject) -> str:
    if subject.op._schema.returns or subject.mutates:
        raise NotRun("its result or its declared write keeps it in a compiled graph")
    from torch._dynamo.backends.common import aot_autograd

    call = subject.samples[0]
    kept = False

    def inspect(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        nonlocal kept
        graph.graph.eliminate_dead_code()
        kept |= any(subject.op in (node.target, *node.args[:2]) for node in graph.graph.nodes)
        return graph.forward

    backend = aot_autograd(fw_compiler=inspect)
    with _compiler_settings(backend), refusal("torch.compile", call):
        _compile(subject, call, backend)(call.copy())
    if not kept and not subject.composite:
        raise Failed(
            "it returns nothing and writes to no argument, so torch.compile drops the call",
            call,
            Mismatch("the operator in the compiled graph", "a graph without it"),
        )
    return "torch.compile keeps the call"


def opcheck(subject: Subject) -> str:
    def probe(call: Call) -> None:
        if call not in subject.samples:
            raise NotRun("opcheck is too slow to search for a smaller input")
        if any("float8" in str(t.dtype) for t in call.tensors.values()):
            raise NotRun("opcheck rejects sound operators on float8")
        gradients = _gradients(subject, call)
        results = [*subject.run(call).values()]
        results += gradients(gradients.call).values() if gradients else []
        tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # This test counts NaN as a difference, and seeds only torch's generator.
        if not subject.random and not any(widen(t).isnan().any() for t in results):
            tests.append("test_aot_dispatch_dynamic")

        live = with_grad(call, gradients.inputs if gradients else [])
        args, kwargs = subject.prepare(live).arguments()
        outcomes = torch.library.opcheck(
            subject.op, args, kwargs, test_utils=tests, raise_exception=False
        )
        refused = None
        for test, error in outcomes.items():
            if not isinstance(error, Exception):
                continue
            if isinstance(error, ImportError):
                raise NotRun(f"opcheck needs a missing package: {brief(error)}")
            needs_fake = test in ("test_faketensor", "test_aot_dispatch_dynamic")
            untraceable = not subject.has_fake or _NO_FAKE.search(brief(error, 2000))
            if subject.builtin or (needs_fake and untraceable):
                refused = refused or Unsupported(f"{test} raises {brief(error)}", call)
            else:
                mismatch = Mismatch("SUCCESS", brief(error, 400))
                raise Failed(f"torch.library.opcheck fails {test}", call, mismatch)
        if refused:
            raise refused

    subject.search(subject.samples, probe)
    return "torch.library.opcheck passes"
